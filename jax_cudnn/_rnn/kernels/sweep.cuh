// A *sweep* is one pass, forward or backward, over the serial part of a recurrent layer. This file has what sweep.py
// hands to each kernel, and the words that they all use.
//
// Each step is a matrix product with w_hh, and then the cell's pointwise arithmetic:
//
//              factors ------- product -------> sums ------- cell -------> the next step's factors
//   forward    h                                h's share of the gates
//   backward   the gates' gradients             dh
//
//   row          One sequence of the batch.
//   unit         One of the H elements of h, with its gates.
//   weight set   The weights of one direction, in one member of an ensemble.
//   share        The part of the gates that comes from x, w_ih x, or from h, w_hh h.
//   depth        The axis that the product sums over: a GEMM's K. Its other axes are the rows and the *outputs*.
//   term         A partial sum, over a slice of the depth.
//   team         The blocks that serve some rows for the whole sequence (_cuda/kernels/team.cuh).
//
// narrow.cuh, teams.cuh, tiled.cuh, pipelined.cuh and stepwise.cuh differ only in how they divide the product. They
// share the cells (cells.cuh), a thread's work around them (passes.cuh), and its loads and stores (transfer.cuh).
#pragma once

namespace jax_cudnn::rnn {

enum class Cell { kLstm, kGru, kTanh, kRelu };

// What a kernel is compiled for.
struct Layer {
  Cell cell;
  int hidden;        // H, a multiple of 8.
  int padded_gates;  // Of a unit in the product. Those past its N gates have weights of zero.
  bool clears;       // Whether `Sweep::clear` is given.
  bool clips;        // Whether c is clamped to `Sweep::clip`.
  bool saves;        // Whether a forward sweep writes the slopes and carries (cells.cuh).

  constexpr int Gates() const { return cell == Cell::kLstm ? 4 : cell == Cell::kGru ? 3 : 1; }
  constexpr int Carries() const { return Gates() > 1 ? 2 : 0; }
};

// The sizes with which Python launches a kernel. The kernel asserts that its own layout needs just these.
struct Resources {
  int threads, shared_bytes;     // Of a block.
  int factor_bytes, term_bytes;  // What a team sends through global memory in one step.

  constexpr bool operator==(const Resources&) const = default;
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

  // Each of these has one meaning forward | and another backward.
  const void* input;    // x's share [G, B, T, D, N, H] | dy [G, B, T, D, H]
  void* output;         // y, shaped like dy            | the gradient of x's share; may alias `slopes`
  void* h_share;        // null                         | in a GRU, the gradient of h's share
  void* slopes;         // written; may alias `input`   | read; shaped like a share
  void* carries;        // written                      | read; [G, B, T, D, 2, H]; null in a plain RNN
  const void *h0, *c0;  // initial state [G, B, D, H]   | the final state's gradient; c is null unless an LSTM
  void *h1, *c1;        // final state                  | the initial state's gradient
};

}  // namespace jax_cudnn::rnn
