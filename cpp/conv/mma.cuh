// The PTX that the phases kernel uses. Addresses of type uint32_t are in shared memory.
#pragma once

#include <cuda_bf16.h>
#include <cuda_fp16.h>

#include <cstdint>
#include <type_traits>

namespace jax_cudnn::conv {

// Starts to copy 16 bytes, or to write zeros unless `present`.
__device__ inline void CopyAsync(uint32_t to, const void* from, bool present) {
  asm volatile("cp.async.cg.shared.global.L2::128B [%0], [%1], 16, %2;" ::"r"(to), "l"(from), "r"(present ? 16 : 0));
}

// Ends a group of copies, and waits until at most `pending` groups, 0 to 3, are left.
__device__ inline void CommitAndWait(int pending) {
  asm volatile("cp.async.commit_group;");
  if (pending == 0) asm volatile("cp.async.wait_group 0;" ::: "memory");
  if (pending == 1) asm volatile("cp.async.wait_group 1;" ::: "memory");
  if (pending == 2) asm volatile("cp.async.wait_group 2;" ::: "memory");
  if (pending == 3) asm volatile("cp.async.wait_group 3;" ::: "memory");
}

// Loads four matrices of 8 rows of 16 bytes. Each lane gives the address of one row.
template <typename T>
__device__ uint4 LoadFragments(uint32_t row) {
  uint4 v;
  asm volatile("ldmatrix.sync.aligned.m8n8.x4.shared.b16 {%0, %1, %2, %3}, [%4];"
               : "=r"(v.x), "=r"(v.y), "=r"(v.z), "=r"(v.w)
               : "r"(row));
  if constexpr (std::is_same_v<T, float>) {  // Left to itself, mma would truncate.
    const auto round = [](uint32_t& bits) {
      asm("cvt.rna.tf32.f32 %0, %1;" : "=r"(bits) : "f"(__uint_as_float(bits)));
    };
    round(v.x), round(v.y), round(v.z), round(v.w);
  }
  return v;
}

#define JAX_CUDNN_MMA(shape, type)                                           \
  asm("mma.sync.aligned." shape ".row.col.f32." type "." type                \
      ".f32 {%0, %1, %2, %3}, {%4, %5, %6, %7}, {%8, %9}, {%0, %1, %2, %3};" \
      : "+f"(sums[0]), "+f"(sums[1]), "+f"(sums[2]), "+f"(sums[3])           \
      : "r"(a.x), "r"(a.y), "r"(a.z), "r"(a.w), "r"(b0), "r"(b1))

// All three shapes sum over 32 bytes, and spread their 32-bit words over the lanes alike.
template <typename T>
__device__ void MultiplyAdd(float (&sums)[4], uint4 a, uint32_t b0, uint32_t b1) {
  if constexpr (std::is_same_v<T, float>) {
    JAX_CUDNN_MMA("m16n8k8", "tf32");
  } else if constexpr (std::is_same_v<T, __half>) {
    JAX_CUDNN_MMA("m16n8k16", "f16");
  } else {
    JAX_CUDNN_MMA("m16n8k16", "bf16");
  }
}

}  // namespace jax_cudnn::conv
