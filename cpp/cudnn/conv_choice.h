// Chooses a convolution's engine. All GPUs of one model then keep it for the life of the process, so every call rounds
// alike.
#pragma once

#include "cudnn/conv_plan.h"

namespace jax_cudnn::conv {

// Works on a stream and in memory of its own, so the caller's stream may be recording a graph.
ffi::Error ChoosePlan(int device, const Convolution& convolution, Plan* plan);

}  // namespace jax_cudnn::conv
