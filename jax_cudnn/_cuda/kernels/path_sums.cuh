// The probabilities of a lattice's paths, which are far too small for float32, as a mantissa and an exponent.
#pragma once

#include "_cuda/kernels/approximate.cuh"
#include "_cuda/kernels/types.cuh"
#include "_cuda/kernels/warp.cuh"

namespace jax_cudnn {

constexpr double kLn2 = 0.693147180559945309417;

// mantissa * 2^exponent. The exponent is whole, or -inf.
struct alignas(8) Wide {
  float mantissa, exponent;
};

// logit * log2(e) in two, with no overflow. Up to 2^24 there is no rounding error of the size of the logit either.
struct Log2 {
  float whole, part;

  // What to take off all logits of a softmax first, so that the likely ones are within that range. Where it is not 0,
  // float32 has only whole numbers, and the differences are exact.
  static __device__ float Shift(float peak) { return fabsf(peak) < 0x1p23f ? 0 : peak; }

  static __device__ Log2 Of(float logit) {
    const float whole = rintf(__fmul_rz(logit, kLog2e));
    return {whole, fminf(fmaxf(fmaf(logit, kLog2e, -whole), -1), 1)};
  }
};

// exp(logit - peak)
__device__ inline Wide ExpBelow(float logit, Log2 peak) {
  const Log2 own = Log2::Of(logit);
  return {FastExp2(own.part - peak.part), own.whole - peak.whole};
}

// Probabilities as a mantissa and a power of two. Sums then need no exp or log, and keep float32's relative precision
// however small they get. The mantissa drifts by at most a factor of 12 a step, so once a chunk is enough to reset it.
struct PathSums {
  using Value = Wide;

  static __device__ Value Never() { return {1, -kInfinity}; }
  static __device__ Value Certain() { return {1, 0}; }

  // 2^e for a whole e <= 0; 0 below the normal range and for NaN. The sum's low bits are the biased exponent.
  static __device__ float PowerOfTwo(float e) {
    constexpr float kMagic = 1 << 23;
    return __uint_as_float(__float_as_uint(fmaxf(e + (kMagic + 127), kMagic)) << 23);
  }

  // The sum. `inflow` gets the part of it that enters.
  static __device__ Value Merge(Value stay, Value enter, float& inflow) {
    const float top = fmaxf(stay.exponent, enter.exponent);
    const float entering = enter.mantissa * PowerOfTwo(enter.exponent - top);
    const float sum = fmaf(stay.mantissa, PowerOfTwo(stay.exponent - top), entering);
    inflow = entering == sum ? 1 : __saturatef(entering * FastReciprocal(sum));  // A forced move must leak nothing.
    return {sum, top};
  }

  static __device__ Value Times(Value a, Value b) { return {a.mantissa * b.mantissa, a.exponent + b.exponent}; }

  static __device__ Value Reset(Value a) {
    const int bits = __float_as_int(a.mantissa);
    return {__int_as_float((bits & 0x7fffff) | 0x3f800000), a.exponent + ((bits >> 23) - 127)};
  }

  static __device__ Value FromLeft(Value a) {
    return {__shfl_up_sync(kAllLanes, a.mantissa, 1), __shfl_up_sync(kAllLanes, a.exponent, 1)};
  }
};

}  // namespace jax_cudnn
