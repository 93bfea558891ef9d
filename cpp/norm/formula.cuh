// The pointwise parts of the formulas in norm.h, which both families of kernels share.
#pragma once

#include <cuda_bf16.h>
#include <cuda_fp16.h>

#include <type_traits>

#include "common/approximate.cuh"
#include "norm/norm.h"

namespace jax_cudnn::norm {

template <typename T>
using SumOf = std::conditional_t<std::is_same_v<T, double>, double, float>;

__device__ inline float Log2(float x) { return FastLog2(x); }
__device__ inline float Exp2(float x) { return FastExp2(x); }
__device__ inline float Reciprocal(float x) { return FastReciprocal(x); }
__device__ inline double Log2(double x) { return log2(x); }
__device__ inline double Exp2(double x) { return exp2(x); }
__device__ inline double Reciprocal(double x) { return 1 / x; }

template <typename Sum>
struct Formula {
  Sum scale, beta, k, pull_scale;

  explicit Formula(const Problem& p) : scale(p.scale), beta(p.beta), k(p.k), pull_scale(2 * p.scale * p.beta) {}

  __device__ Sum Base(Sum squares) const { return k + scale * squares; }

  __device__ Sum Gain(Sum base) const { return Exp2(-beta * Log2(base)); }

  // Takes direct = dy * Gain(base). Dividing x first keeps the product in range when x is huge.
  __device__ Sum Pull(Sum x, Sum base, Sum direct) const { return pull_scale * direct * (x * Reciprocal(base)); }
};

// Calls launch(T{}) for the type of the data, which is not double.
template <typename Launch>
cudaError_t WithNarrowType(FloatType type, Launch launch) {
  if (type == FloatType::kF32) return launch(float{});
  if (type == FloatType::kBF16) return launch(__nv_bfloat16{});
  if (type == FloatType::kF16) return launch(__half{});
  return cudaErrorInvalidValue;
}

}  // namespace jax_cudnn::norm
