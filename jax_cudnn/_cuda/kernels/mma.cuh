// A warp's tensor-core instruction (mma.sync), for all four float types. It needs capability 8.0.
#pragma once

#include "_cuda/kernels/types.cuh"

namespace jax_cudnn {

// Left alone, the tensor cores would truncate float32 rather than round it.
__device__ inline uint32_t RoundToTf32(uint32_t bits) {
#if __CUDA_ARCH__ >= 900
  // One instruction, where cvt.rna is four.
  asm("cvt.rn.tf32.f32 %0, %1;" : "=r"(bits) : "f"(__uint_as_float(bits)));
#else
  asm("cvt.rna.tf32.f32 %0, %1;" : "=r"(bits) : "f"(__uint_as_float(bits)));
#endif
  return bits;
}

// Readies 16 bytes of a factor.
template <typename T>
__device__ uint4 RoundFactors(uint4 v) {
  if constexpr (kIsSame<T, float>) v = {RoundToTf32(v.x), RoundToTf32(v.y), RoundToTf32(v.z), RoundToTf32(v.w)};
  return v;
}

// Loads four matrices of 8 rows of 16 bytes from shared memory (ldmatrix). Each lane gives the address of one row.
template <bool kTransposed>
__device__ Pack<uint32_t, 4> LoadMatrices(uint32_t row) {
  Pack<uint32_t, 4> m;
#define LDMATRIX(option)                                                                 \
  asm volatile("ldmatrix.sync.aligned.m8n8.x4" option ".shared.b16 {%0,%1,%2,%3}, [%4];" \
               : "=r"(m.at[0]), "=r"(m.at[1]), "=r"(m.at[2]), "=r"(m.at[3])              \
               : "r"(row))
  if constexpr (kTransposed) {
    LDMATRIX(".trans");
  } else {
    LDMATRIX("");
  }
#undef LDMATRIX
  return m;
}

// d += a b, for 16 by 8 sums. All three types sum over 32 bytes, and spread their 32-bit words over the lanes alike.
template <typename T>
__device__ void Mma(float& d0, float& d1, float& d2, float& d3, uint4 a, uint32_t b0, uint32_t b1) {
#define MMA(shape, type)                                           \
  asm("mma.sync.aligned." shape ".row.col.f32." type "." type      \
      ".f32 {%0,%1,%2,%3}, {%4,%5,%6,%7}, {%8,%9}, {%0,%1,%2,%3};" \
      : "+f"(d0), "+f"(d1), "+f"(d2), "+f"(d3)                     \
      : "r"(a.x), "r"(a.y), "r"(a.z), "r"(a.w), "r"(b0), "r"(b1))
  if constexpr (kIsSame<T, float>) {
    MMA("m16n8k8", "tf32");
  } else if constexpr (kIsSame<T, Half>) {
    MMA("m16n8k16", "f16");
  } else {
    MMA("m16n8k16", "bf16");
  }
#undef MMA
}

template <typename T>
__device__ void Mma(float4& sums, uint4 a, uint32_t b0, uint32_t b1) {
  Mma<T>(sums.x, sums.y, sums.z, sums.w, a, b0, b1);
}

struct alignas(16) FourDoubles {
  double x, y, z, w;
};

// The same in float64, where each two words are one factor.
template <typename T>
__device__ void Mma(FourDoubles& sums, uint4 a, uint32_t b0, uint32_t b1) {
  auto join = [](uint32_t low, uint32_t high) { return __hiloint2double(high, low); };
#if __CUDA_ARCH__ >= 900
  asm("mma.sync.aligned.m16n8k4.row.col.f64.f64.f64.f64 {%0,%1,%2,%3}, {%4,%5}, {%6}, {%0,%1,%2,%3};"
      : "+d"(sums.x), "+d"(sums.y), "+d"(sums.z), "+d"(sums.w)
      : "d"(join(a.x, a.y)), "d"(join(a.z, a.w)), "d"(join(b0, b1)));
#else
  auto half = [&](double& d0, double& d1, double weight) {
    asm("mma.sync.aligned.m8n8k4.row.col.f64.f64.f64.f64 {%0,%1}, {%2}, {%3}, {%0,%1};"
        : "+d"(d0), "+d"(d1)
        : "d"(weight), "d"(join(b0, b1)));
  };
  half(sums.x, sums.y, join(a.x, a.y)), half(sums.z, sums.w, join(a.z, a.w));
#endif
}

template <typename T>
__device__ void Mma(float (&sums)[4], uint4 a, uint32_t b0, uint32_t b1) {
  Mma<T>(sums[0], sums[1], sums[2], sums[3], a, b0, b1);
}

}  // namespace jax_cudnn
