// The arrays that the transducer's kernels share. lattice.py draws the lattice. The kernels run in this order:
//
//   rnnt_loss         FindMoves -> Sweep; and for the backward pass, Gradient
//   rnnt_joint_loss   for each tile (Activate -> a product -> FindMoves) -> Sweep; and for the backward pass,
//                     for each tile (Activate -> a product -> Gradient -> two products -> FeatureGradients)
#pragma once

#include "_cuda/kernels/path_sums.cuh"
#include "_cuda/kernels/softmax.cuh"
#include "_cuda/kernels/wavefront.cuh"

namespace jax_cudnn::rnnt {

// The two ways out of a node.
template <typename Value>
struct alignas(2 * sizeof(Value)) Moves {
  Value blank, label;
};

// A row's frame t after u labels.
struct Node {
  int row, t, u;
};

// Its B rows are those of all groups, one group after another.
struct Batch {
  const int* labels;  // [B, max_labels]; the first `count` of a row are in 0..V-1.
  const int* frames;  // [B], in 0..T.
  const int* counts;  // [B], in 0..U; or -1 for a bad row, which has no frames and whose results are NaN.
  int max_frames, columns, max_labels, blank;  // T, U + 1, and U or at least 1.

  __device__ bool IsReal(Node node) const { return node.t < frames[node.row] && node.u <= counts[node.row]; }

  // After a row's last label, that is the blank.
  __device__ int NextLabel(Node node) const {
    return node.u < counts[node.row] ? labels[int64_t(node.row) * max_labels + node.u] : blank;
  }

  // In an array of [B, T, U + 1]. Each column is rotated by u, so that an anti-diagonal lies side by side.
  __device__ int Place(Node node) const {
    return (node.row * max_frames + (node.t + node.u) % max_frames) * columns + node.u;
  }
};

// The two classes below number the nodes whose logits are at hand. `Find` gives a row of -1 if there is no such node.

// Every node of [B, T, U + 1], padding included.
struct AllNodes {
  int size;

  __device__ Node Find(const Batch& batch, unsigned index) const {
    const unsigned frame = index / batch.columns;
    return {int(frame / batch.max_frames), int(frame % batch.max_frames), int(index % batch.columns)};
  }
};

// Each group's real nodes are numbered by row, frame and column. A tile has a stretch of them for every group.
struct Tile {
  int size;  // In all groups.
  int size_in_group, rows_in_group;
  const int* first;   // One number: where the stretches start.
  const int* starts;  // [groups, rows_in_group + 1]: the number of each row's first node, and then their total.

  __device__ const int* Starts(int group) const { return starts + group * (rows_in_group + 1); }

  __device__ Node Find(const Batch& batch, int index) const {
    const int group = index / size_in_group, number = *first + index % size_in_group;
    const int* start = Starts(group);
    if (number >= start[rows_in_group]) return {-1, 0, 0};
    int own = 0;
    for (int count = rows_in_group; count > 1; count -= count / 2)
      own += start[own + count / 2] <= number ? count / 2 : 0;
    const int row = group * rows_in_group + own, columns = batch.counts[row] + 1;
    return {row, (number - start[own]) / columns, (number - start[own]) % columns};
  }
};

}  // namespace jax_cudnn::rnnt
