// The basics that NVRTC leaves out. Kernels include no header of CUDA's or C++'s, so NVRTC is all that they need.
#pragma once

namespace jax_cudnn {

using int8_t = signed char;
using uint8_t = unsigned char;
using int16_t = short;
using uint16_t = unsigned short;
using int32_t = int;
using uint32_t = unsigned;
using int64_t = long;
using uint64_t = unsigned long;

constexpr float kInfinity = __builtin_bit_cast(float, 0x7f800000u);
constexpr float kNan = __builtin_bit_cast(float, 0x7fc00000u);

template <typename A, typename B>
constexpr bool kIsSame = false;
template <typename A>
constexpr bool kIsSame<A, A> = true;

template <bool kCondition, typename Then, typename Else>
struct Choose {
  using Type = Then;
};
template <typename Then, typename Else>
struct Choose<false, Then, Else> {
  using Type = Else;
};
template <bool kCondition, typename Then, typename Else>
using Conditional = typename Choose<kCondition, Then, Else>::Type;

// The type of sums: at least float.
template <typename T>
using SumOf = Conditional<kIsSame<T, double>, double, float>;

// CUDA's min is not constexpr.
template <typename T>
constexpr T Least(T a, T b) {
  return b < a ? b : a;
}
constexpr int Most(int a, int b) { return a < b ? b : a; }
constexpr int Gcd(int a, int b) { return b ? Gcd(b, a % b) : a; }

template <typename T>
constexpr T CeilDiv(T a, int b) {
  return (a + b - 1) / b;
}

// The 16-bit floats only store: they convert to and from float, rounding to the nearest.
struct Half {
  uint16_t bits;

  Half() = default;
  __device__ Half(float value) { asm("cvt.rn.f16.f32 %0, %1;" : "=h"(bits) : "f"(value)); }
  __device__ operator float() const {
    float value;
    asm("cvt.f32.f16 %0, %1;" : "=f"(value) : "h"(bits));
    return value;
  }
};

struct BFloat16 {
  uint16_t bits;

  BFloat16() = default;
  __device__ BFloat16(float value) {
#if __CUDA_ARCH__ >= 800
    asm("cvt.rn.bf16.f32 %0, %1;" : "=h"(bits) : "f"(value));
#else
    const uint32_t word = __float_as_uint(value);
    bits = value != value ? 0x7fff : (word + 0x7fff + (word >> 16 & 1)) >> 16;
#endif
  }
  __device__ operator float() const {
    float value;
#if __CUDA_ARCH__ >= 900
    asm("cvt.f32.bf16 %0, %1;" : "=f"(value) : "h"(bits));
#else
    asm("mov.b32 %0, {0, %1};" : "=f"(value) : "h"(bits));
#endif
    return value;
  }
};

// A float32 whose matrix products keep its accuracy, by splitting it into two TF32 (3xTF32).
struct Single {
  float value;

  Single() = default;
  __device__ Single(float value) : value(value) {}
  __device__ operator float() const { return value; }
};

// Neighbouring elements that move in as few loads or stores as their size allows.
template <typename T, int kCount>
struct alignas(Least(kCount & -kCount, int(16 / sizeof(T))) * sizeof(T)) Pack {
  T at[kCount];
};

// Describes an array to Hopper's tensor memory accelerator. The launch fills it in.
struct alignas(64) TensorMap {
  uint64_t opaque[16];
};

}  // namespace jax_cudnn
