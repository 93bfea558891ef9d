// The types that logits come in, and the arithmetic that turns them into probabilities.
#pragma once

#include <cuda_bf16.h>
#include <cuda_fp16.h>

#include "common/approximate.cuh"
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

constexpr float kLog2e = 1.44269504089f;

}  // namespace jax_cudnn::ctc
