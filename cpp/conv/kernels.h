// The three kernels of the fused data gradient. All see three spatial axes; missing ones lead, with size 1.
#pragma once

#include <cuda_runtime_api.h>

#include <cstdint>

#include "common/float_type.h"

namespace jax_cudnn::conv {

// Tap w joins dy[o] to dx[o*stride + w*dilation - low]. Every such sum fits an int, as does the kernel's size.
struct Axis {
  int size, out, window, stride, dilation, low;
};

struct Params {
  FloatType type;
  int64_t batch;
  Axis axes[3];
  int groups;
  int channels, features;  // Of dx and of dy, in one group.
  const void* dy;          // [batch, *out, groups, features]
  const void* kernel;      // [*window, channels, groups, features]
  void* dx;                // [batch, *size, groups, channels]

  int Phases() const { return axes[0].stride * axes[1].stride * axes[2].stride; }
};

// On tensor cores, so float32 is rounded to TF32 and float64 refused. A group's features are a multiple of 16 bytes.
cudaError_t LaunchPhases(const Params& params, cudaStream_t stream);

// As LaunchPhases, where the current GPU HasBoxes. No stride is above kMaxBoxStride, a group's channels are a multiple
// of 16 bytes and, if there are several groups, its features are a multiple of 128 bytes.
constexpr int kMaxBoxStride = 16;
bool HasBoxes();
cudaError_t LaunchBoxes(const Params& params, cudaStream_t stream);

cudaError_t LaunchDirect(const Params& params, cudaStream_t stream);

}  // namespace jax_cudnn::conv
