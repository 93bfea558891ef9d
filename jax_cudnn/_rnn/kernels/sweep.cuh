// The serial part of a recurrent layer: what sweep.py hands to the kernels.
#pragma once

namespace jax_cudnn::rnn {

enum class Cell { kLstm, kGru, kTanh, kRelu };

// What a kernel is compiled for.
struct Layer {
  Cell cell;
  int hidden;  // H, a multiple of 8.
  int places;  // That a unit has in a product. Those past its N gates have weights of zero.
  bool clears, clips, saves;

  constexpr int Gates() const { return cell == Cell::kLstm ? 4 : cell == Cell::kGru ? 3 : 1; }
  constexpr int Carries() const { return Gates() > 1 ? 2 : 0; }
};

// G groups (an ensemble) of B rows of T steps, in D directions: fewer than 2^32 steps in all.
// States have at least 32 bits. The other arrays given as void hold the element type.
struct Sweep {
  int groups, batch, steps, directions;
  bool reverse;  // Of direction 0. Direction 1 always runs in reverse.
  double clip;

  const int* lengths;       // [G, B], or null if all are T
  const int* clear;         // [G, B, T, D], nonzero where a step is entered with a zero state
  const void* w_hh;         // [G, D, N, H, H]
  const void *b_ih, *b_hh;  // [G, D, N, H]

  //                    forward                              backward
  const void* input;    // x's share of the gates [G, B, T, D, N, H]  dy [G, B, T, D, H]
  void* output;         // y, shaped like dy                   that share's gradient; may alias `slopes`
  void* of_h;           // null                                in a GRU, the gradient of h's share
  void* slopes;         // written; may alias `input`          read; shaped like the shares
  void* carries;        // written                             read; [G, B, T, D, 2, H]; null in a plain RNN
  const void *h0, *c0;  // the initial state [G, B, D, H]      the final state's gradient; c is null unless an LSTM
  void *h1, *c1;        // the final state                     the initial state's gradient
};

}  // namespace jax_cudnn::rnn
