// The arrays that the CTC kernels share. The kernels run in this order:
//
//   loss       Normalizers -> Sweep -> Shares, and for the backward pass Gradient
//   alignment  Normalizers -> Sweep -> Path
//
// A row's lattice has count + 1 pairs of states: label j, and the blank before it. The loss cuts a row in two legs,
// which run at the same time: one forward from the start (Graves's alpha), and one from the end with time and labels
// reversed (his beta). They meet at the middle frame. An alignment is one forward leg: the Viterbi algorithm.
//
// Neither alpha nor beta is stored. The sweep records each state's inflow, the fraction of its probability that came
// from other states. Tracing those back from the middle gives each state's share: its posterior at that frame.
#pragma once

#include "_cuda/kernels/path_sums.cuh"
#include "_cuda/kernels/softmax.cuh"
#include "_cuda/kernels/wavefront.cuh"

namespace jax_cudnn::ctc {

struct Batch {
  const void* logits;  // [B, T, V] with the strides below; never read past a row's frames.
  const int* labels;   // [B, L]; the first `count` of a row are in 0..V-1.
  const int* frames;   // [B], in 0..T.
  const int* counts;   // [B], in 0..L; or -1 for a bad row, whose results are NaN.
  int64_t row_stride;
  int frame_stride;  // Below 2^30.
  int rows, max_frames, vocabulary, max_labels, blank;
  int max_steps;   // S: the steps of a leg in a row of T frames.
  bool normalize;  // Whether each frame goes through a softmax. If not, its normalizer is 0, or NaN as usual.
};

// Of the probability that reaches a pair's blank and its label at one frame, the fractions that come from other states.
struct alignas(8) Inflow {
  float blank, label;
};

template <typename Value>
struct Pair {
  Value blank, label;
};

// What a kernel does not use is null.
struct Workspace {
  const Normalizer* normalizers;  // [B, T]
  void* strip_edges;              // [B, legs, S] Wide or float: what a strip hands to the next, within a kernel.
  void* ends;                     // [B, legs, L + 1] Pair of Wide or float: the states after a leg's last step.
  Inflow* inflows;                // [B, 2, S, L + 2], or null if no gradient is wanted.
  uint32_t* pointers;             // [B, chunks, L + 1], two bits a step: whether the blank, and the label, was entered.
};

}  // namespace jax_cudnn::ctc
