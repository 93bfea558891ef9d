// The two kernels of the fused data gradient. Both see three spatial axes; missing ones lead, with size 1.
#pragma once

#include <cuda_runtime_api.h>

#include <cstdint>

#include "common/float_type.h"

namespace jax_cudnn::conv {

// Tap w joins dy[o] to dx[o*stride + w*dilation - low]. Every such sum fits an int.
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
  const void* weights;     // As each kernel describes.
  void* dx;                // [batch, *size, groups, channels]
};

// How the phases kernel's weights are packed.
struct Packing {
  int taps[3];   // The window of the convolution over cells,
  int steps[3];  // and its dilation.
  int tiles;     // Tiles of 16 columns to a warp: 1, 2 or 4.
  int vector;    // Columns in one store: 1 or 2 * tiles.
  int panels;    // Warps needed for all columns.
  int chunks;    // Pieces of 64 bytes needed for all features.
};

cudaError_t LaunchPhases(const Params& params, const Packing& packing, cudaStream_t stream);
cudaError_t LaunchDirect(const Params& params, cudaStream_t stream);

}  // namespace jax_cudnn::conv
