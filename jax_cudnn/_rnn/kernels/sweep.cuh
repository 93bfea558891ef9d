// The serial part of a recurrent layer: what fused.py hands to the kernels.
#pragma once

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
  const void* weights;  // forward [G, D, H*N, H]; backward its transpose. Each kernel says how it is padded.
  const float* bias;    // forward only, [G, D, H*N]

  //                     forward                         backward
  const void* input;     // projections [G, B, T, D, H, N]  dy [G, B, T, D, H]
  void* output;          // y, shaped like dy               the projections' gradient; may alias `slopes`
  void* slopes;          // written; may alias `input`; null  read; shaped like the projections
  void* carries;         // written, unless null            read; [G, B, T, D, H, 2]; null in a plain RNN
  const float *h0, *c0;  // the initial state [G, B, D, H]  the final state's gradient; c is null unless an LSTM
  float *h1, *c1;        // the final state                 the initial state's gradient
};

}  // namespace jax_cudnn::rnn
