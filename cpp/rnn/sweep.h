// The serial part of a recurrent layer: what the handlers hand to the kernels.
#pragma once

#include <cuda_runtime_api.h>

#include <cstddef>

#include "common/float_type.h"

namespace jax_cudnn::rnn {

enum class Cell { kLstm, kGru, kTanh, kRelu };

// G groups (an ensemble) of B rows of T steps, in D directions of H units. H is a multiple of 8. A unit has
// N gates side by side: 4, or 1 in a plain RNN. Arrays given as void hold the element type.
struct Sweep {
  int groups, batch, steps, directions, hidden;
  Cell cell;
  bool reverse;  // Of direction 0. Direction 1 always runs in reverse.
  float clip;    // Infinity for none.

  const int* lengths;   // [G, B]
  const int* clear;     // [G, B, T, D], nonzero where a step is entered with a zero state; or null
  const void* weights;  // forward [G, D, H, 4, H]; backward its transpose, [G, D, H, H*4]
  const float* bias;    // forward only, [G, D, H, 4]

  //                     forward                         backward
  const void* in;        // projections [G, B, T, D, H, N]  dy [G, B, T, D, H]
  void* out;             // y, shaped like dy               the projections' gradient; may alias `slopes`
  void* slopes;          // written; may alias `in`; null   read; shaped like the projections
  void* carries;         // written, unless null            read; [G, B, T, D, H, 2]; null in a plain RNN
  const float *h0, *c0;  // the initial state [G, B, D, H]  the final state's gradient; c is null unless an LSTM
  float *h1, *c1;        // the final state                 the initial state's gradient
};

struct Launch {
  cudaStream_t stream;
  bool backward, clustered;
  void* workspace;  // Not needed if clustered.
  size_t workspace_bytes;
};

// Returns cudaErrorNotSupported if this GPU cannot hold a whole team at once.
template <FloatType kType>
cudaError_t LaunchSweep(const Sweep& sweep, const Launch& launch);

}  // namespace jax_cudnn::rnn
