// What the kernels use to find and move their elements.
#pragma once

#include <cstdint>

namespace jax_cudnn::conv {

// Divides by a number fixed at launch, with a multiplication and a shift.
struct Divisor {
  uint32_t value, multiplier, shift = 0;

  Divisor() = default;
  Divisor(uint32_t divisor) : value(divisor) {
    while ((uint64_t{1} << shift) < value) ++shift;
    multiplier = (((uint64_t{1} << shift) - value) << 32) / value + 1;
  }

  // Replaces n, which is not negative, by the quotient, and returns the remainder.
  __device__ int Split(int& n) const {
    const int whole = n;
    n = (__umulhi(whole, multiplier) + whole) >> shift;
    return whole - n * value;
  }
  __device__ int Split(int64_t& n) const {
    if (n >> 31) {
      const int remainder = n % value;
      n /= value;
      return remainder;
    }
    int narrow = n;
    const int remainder = Split(narrow);
    n = narrow;
    return remainder;
  }
};

// Neighbouring elements that move in one access, or in several of 16 bytes.
template <typename T, int kCount>
struct alignas(sizeof(T) * kCount < 16 ? sizeof(T) * kCount : 16) Vector {
  T values[kCount];
};

__device__ inline bool IsInside(int index, int size) { return static_cast<unsigned>(index) < size; }

template <typename T>
__host__ __device__ constexpr T CeilDiv(T a, int b) {
  return (a + b - 1) / b;
}

}  // namespace jax_cudnn::conv
