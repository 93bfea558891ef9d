// What differs between float16, bfloat16 and float32: storage, the matrix instruction, and the activations.
#pragma once

#include <cuda_bf16.h>
#include <cuda_fp16.h>

#include <cstdint>
#include <type_traits>

namespace jax_cudnn::rnn {

template <typename E>
constexpr bool kIsWide = std::is_same_v<E, float>;

template <typename E, int kCount>
struct alignas(kCount * sizeof(E)) Pack {
  E at[kCount];
};

template <typename E>
__device__ Pack<E, 4> PackGates(float4 v) {
  return {{E(v.x), E(v.y), E(v.z), E(v.w)}};
}

// A factor of a matrix product. Left alone, the tensor cores would truncate float32 rather than round it.
template <typename E>
__device__ E Factor(float value) {
  if constexpr (kIsWide<E>) {
    uint32_t bits;
    asm("cvt.rna.tf32.f32 %0, %1;" : "=r"(bits) : "f"(value));
    return __uint_as_float(bits);
  } else {
    return E(value);
  }
}

// The weights of 16 outputs for 64 bytes of depth, in the registers of two matrix instructions. A lane holds
// 16 adjacent bytes of two outputs: the order along the depth is free, as long as both factors agree on it.
template <typename E>
class Fragment {
 public:
  // Outside the matrix, it holds zeros.
  __device__ void Load(bool inside, const E* upper, const E* lower) {
    const uint4 u = inside ? Fetch(upper) : uint4{}, l = inside ? Fetch(lower) : uint4{};
    first_ = {u.x, l.x, u.y, l.y};
    second_ = {u.z, l.z, u.w, l.w};
  }

  // Adds the product with 8 rows to two sums, whose chains of instructions then overlap.
  __device__ void MultiplyAdd(uint4 rows, float4 (&sums)[2]) const {
    Mma(sums[0], first_, rows.x, rows.y);
    Mma(sums[1], second_, rows.z, rows.w);
  }

 private:
  __device__ static uint4 Fetch(const E* source) {
    const uint4 v = __ldg(reinterpret_cast<const uint4*>(source));
    if constexpr (kIsWide<E>) {
      auto round = [](uint32_t bits) { return __float_as_uint(Factor<float>(__uint_as_float(bits))); };
      return {round(v.x), round(v.y), round(v.z), round(v.w)};
    } else {
      return v;
    }
  }

  __device__ static void Mma(float4& d, uint4 a, uint32_t b0, uint32_t b1) {
#define MMA(shape, type)                                           \
  asm("mma.sync.aligned." shape ".row.col.f32." type "." type      \
      ".f32 {%0,%1,%2,%3}, {%4,%5,%6,%7}, {%8,%9}, {%0,%1,%2,%3};" \
      : "+f"(d.x), "+f"(d.y), "+f"(d.z), "+f"(d.w)                 \
      : "r"(a.x), "r"(a.y), "r"(a.z), "r"(a.w), "r"(b0), "r"(b1))
    if constexpr (kIsWide<E>) {
      MMA("m16n8k8", "tf32");
    } else if constexpr (std::is_same_v<E, __half>) {
      MMA("m16n8k16", "f16");
    } else {
      MMA("m16n8k16", "bf16");
    }
#undef MMA
  }

  uint4 first_, second_;
};

__device__ inline float4 operator+(float4 a, float4 b) { return {a.x + b.x, a.y + b.y, a.z + b.z, a.w + b.w}; }

// The hardware's tanh is good to about 2^-11: enough for 16-bit types, not for float32.
template <typename E>
__device__ float Tanh(float x) {
  if constexpr (kIsWide<E>) {
    // Both forms are computed, as a branch would cost more. Each is good to about 1e-6 where it is used.
    const float square = x * x, series = x * fmaf(square, fmaf(square, 2.f / 15, -1.f / 3), 1);
    const float ratio = 1 - __fdividef(2, __expf(2 * x) + 1);
    return fabsf(x) < 0.125f ? series : ratio;
  } else {
    asm("tanh.approx.f32 %0, %0;" : "+f"(x));
    return x;
  }
}

template <typename E>
__device__ float Sigmoid(float x) {
  return kIsWide<E> ? __fdividef(1, 1 + __expf(-x)) : fmaf(Tanh<E>(0.5f * x), 0.5f, 0.5f);
}

}  // namespace jax_cudnn::rnn
