// What the kernels use to find their elements.
#pragma once

#include "_cuda/kernels/types.cuh"

namespace jax_cudnn::conv {

// Divides by a number fixed at launch, with a multiplication and a shift.
struct Divisor {
  uint32_t value, multiplier, shift;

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

__device__ inline bool IsInside(int index, int size) { return static_cast<unsigned>(index) < size; }

}  // namespace jax_cudnn::conv
