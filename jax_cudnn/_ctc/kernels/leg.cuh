// The part of a row's lattice that one block walks, with a pair of states in each column. The grid is (rows, legs).
//
//   forward leg    . . . . 0 1 2 (3)     The frame at each step, for 7 frames and chunks of 8. A dot is padding, where
//   reversed leg   . . . . 6 5 4  3      only the blank is possible. Both end at frame `middle`.
#pragma once

#include "_ctc/kernels/batch.cuh"

namespace jax_cudnn::ctc {

// This block's leg. A reversed leg emits frame `middle`, and a forward one only arrives at it.
struct Leg {
  __device__ Leg(const Batch& batch, int chunk)
      : row(blockIdx.x),
        index(row * gridDim.y + blockIdx.y),
        labels(batch.labels + row * batch.max_labels),
        reversed(blockIdx.y),
        frames(batch.frames[row]),
        count(batch.counts[row]),
        middle(frames / gridDim.y),
        steps((frames / int(gridDim.y) / chunk + 1) * chunk),
        max_steps(batch.max_steps) {}

  __device__ int Frame(int step) const { return reversed ? middle + (steps - 1 - step) : middle - (steps - 1 - step); }

  // Where a pair's label stands in the row.
  __device__ int Position(int pair) const { return reversed ? count - 1 - pair : pair; }

  // Whether label `pair` may follow the one before it with no blank between them.
  __device__ bool MaySkip(int pair) const {
    return pair > 0 && pair < count && labels[Position(pair)] != labels[Position(pair - 1)];
  }

  int64_t row, index;  // The latter in [B, legs].
  const int* labels;
  bool reversed;
  int frames, count, middle, steps, max_steps;
};

}  // namespace jax_cudnn::ctc
