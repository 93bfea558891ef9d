// What the boxes, phases and direct kernels are told. They see three spatial axes; missing ones lead, with
// size 1.
#pragma once

#include "_cuda/kernels/types.cuh"

namespace jax_cudnn::conv {

// Tap w joins dy[o] to dx[o*stride + w*dilation - low]. Every such sum fits an int, as does the kernel's size.
struct Axis {
  int size, out, window, stride, dilation, low;
};

template <typename T>
struct Params {
  int64_t batch;
  Axis axes[3];
  int groups;
  int channels, features;  // Of dx and of dy, in one group.
  const T* dy;             // [batch, *out, groups, features]
  const T* kernel;         // [*window, channels, groups, features]
  T* dx;                   // [batch, *size, groups, channels]
};

}  // namespace jax_cudnn::conv
