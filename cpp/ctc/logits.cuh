// The types that logits come in, and the arithmetic that turns them into probabilities.
#pragma once

#include <cuda_bf16.h>
#include <cuda_fp16.h>

#include "ctc/kernels.h"

namespace jax_cudnn::ctc {

// Calls `launch` with a value of the logits' type, and returns the launch's status.
template <typename Launch>
cudaError_t WithLogitType(FloatType type, Launch launch) {
  switch (type) {
    case FloatType::kF16:
      launch(__half{});
      break;
    case FloatType::kBF16:
      launch(__nv_bfloat16{});
      break;
    case FloatType::kF32:
      launch(float{});
      break;
    default:
      return cudaErrorInvalidValue;
  }
  return cudaGetLastError();
}

// These two take denormals for 0, and so are one instruction each.
__device__ inline float FastExp2(float x) {
  float y;
  asm("ex2.approx.ftz.f32 %0, %1;" : "=f"(y) : "f"(x));
  return y;
}

__device__ inline float FastReciprocal(float x) {
  float y;
  asm("rcp.approx.ftz.f32 %0, %1;" : "=f"(y) : "f"(x));
  return y;
}

constexpr float kLog2e = 1.44269504089f;

}  // namespace jax_cudnn::ctc
