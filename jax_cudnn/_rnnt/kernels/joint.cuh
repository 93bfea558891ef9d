// The joint network's work on a tile, but for its matrix products. D is a multiple of 8.
//
//               predictor[0]  [1]  [2]
//   encoder[0]       .         .    #      A tile (#) is a stretch of real nodes. Activate adds a frame's features to a
//   encoder[1]       #         #    #      column's at each. FeatureGradients sums the other way: a block goes along
//   encoder[2]       #         .    .      one frame for the encoder, or down one column for the predictor.
#pragma once

#include "_rnnt/kernels/nodes.cuh"

namespace jax_cudnn::rnnt {

struct Tanh {
  static __device__ float Of(float x) { return tanhf(x); }
  static __device__ float PullBack(float x, float cotangent) { return cotangent * (1 - tanhf(x) * tanhf(x)); }
};

struct Relu {
  static __device__ float Of(float x) { return x < 0 ? 0 : x; }  // NaN stays NaN.
  static __device__ float PullBack(float x, float cotangent) { return x > 0 ? cotangent : 0; }
};

template <typename T>
struct Features {
  T* encoder;    // [B, T, D]
  T* predictor;  // [B, U + 1, D]
};

// Writes `hidden`, [nodes, D], with zeros past the last node. The threads along x share a node.
template <typename T, typename Activation>
__global__ void Activate(Batch batch, Tile tile, Features<const T> features, int width, T* hidden) {
  constexpr int kSize = 16 / sizeof(T);
  using Values = Pack<T, kSize>;
  const int index = blockIdx.x * blockDim.y + threadIdx.y, packs = width / kSize;
  if (index >= tile.size) return;
  const Node node = tile.Find(batch, index);
  Values* out = reinterpret_cast<Values*>(hidden) + int64_t(index) * packs;
  if (node.row < 0) {
    for (int pack = threadIdx.x; pack < packs; pack += blockDim.x) out[pack] = {};
    return;
  }
  const int64_t frame = node.row * batch.max_frames + node.t, column = node.row * batch.columns + node.u;
  for (int pack = threadIdx.x; pack < packs; pack += blockDim.x) {
    const Values of_frame = reinterpret_cast<const Values*>(features.encoder)[frame * packs + pack];
    const Values of_column = reinterpret_cast<const Values*>(features.predictor)[column * packs + pack];
    Values result;
#pragma unroll
    for (int k = 0; k < kSize; ++k) result.at[k] = Activation::Of(float(of_frame.at[k]) + float(of_column.at[k]));
    out[pack] = result;
  }
}

// The nodes that one vector of features goes into: a frame's for the encoder, or a column's for the predictor.
struct Line {
  bool is_column;
  int64_t vector, first_crossing;  // Its own features, and those of the other kind at its node 0.
  int origin, stride;              // Its node i has the number origin + i * stride.
  int size;                        // 0 for padding.

  __device__ Line(const Batch& batch, const Tile& tile, bool is_column, int vector)
      : is_column(is_column), vector(vector) {
    const int in_row = is_column ? batch.columns : batch.max_frames, row = vector / in_row, own = vector % in_row;
    const int frames = batch.frames[row], columns = batch.counts[row] + 1;
    first_crossing = row * (is_column ? batch.max_frames : batch.columns);
    origin = tile.Starts(row / tile.rows_in_group)[row % tile.rows_in_group] + (is_column ? own : own * columns);
    stride = is_column ? max(columns, 1) : 1;
    size = own >= (is_column ? columns : frames) ? 0 : is_column ? frames : columns;
  }

  // How many of its nodes come before this number.
  __device__ int CountBefore(int number) const { return min(CeilDiv(max(number - origin, 0), stride), size); }
};

// Adds a tile's part to the features' gradients, given those of its activations, [nodes, D]. A block sums one line at a
// time, and a thread four of its features. No atomics: every run gives the same bits.
template <typename T, typename Activation>
__global__ void FeatureGradients(Batch batch, Tile tile, Features<const T> features, int width, const float* d_hidden,
                                 Features<float> sums) {
  constexpr int kSize = 4, kInFlight = 8;
  using Values = Pack<T, kSize>;
  using Sums = Pack<float, kSize>;
  const int blocks = gridDim.x / (tile.size / tile.size_in_group), group = blockIdx.x / blocks;
  const int pack = blockIdx.y * blockDim.x + threadIdx.x, packs = width / kSize, base = group * tile.size_in_group;
  const int first = *tile.first, stop = min(first + tile.size_in_group, tile.Starts(group)[tile.rows_in_group]);
  if (first >= stop || pack >= packs) return;

  // The columns of the rows that the tile touches, and then its frames.
  const Node from = tile.Find(batch, base), to = tile.Find(batch, base + stop - first - 1);
  const int columns = (to.row - from.row + 1) * batch.columns;
  const int frames = (to.row - from.row) * batch.max_frames + to.t - from.t + 1;
  for (int i = blockIdx.x % blocks; i < columns + frames; i += blocks) {
    const Line line = i < columns ? Line(batch, tile, true, from.row * batch.columns + i)
                                  : Line(batch, tile, false, from.row * batch.max_frames + from.t + i - columns);
    const int begin = line.CountBefore(first), end = line.CountBefore(stop);
    if (begin == end) continue;
    const auto* encoder = reinterpret_cast<const Values*>(features.encoder) + pack;
    const auto* predictor = reinterpret_cast<const Values*>(features.predictor) + pack;
    const Values own = (line.is_column ? predictor : encoder)[line.vector * packs];
    const Values* crossing = (line.is_column ? encoder : predictor) + line.first_crossing * packs;
    const Sums* cotangents =
        reinterpret_cast<const Sums*>(d_hidden) + int64_t(base + line.origin - first) * packs + pack;
    Sums* out = reinterpret_cast<Sums*>(line.is_column ? sums.predictor : sums.encoder) + line.vector * packs + pack;
    Sums sum = *out;
    for (int start = begin; start < end; start += kInFlight) {
      Values other[kInFlight];
      Sums cotangent[kInFlight];
#pragma unroll
      for (int j = 0; j < kInFlight; ++j) {
        const int64_t node = min(start + j, end - 1);
        other[j] = crossing[node * packs], cotangent[j] = cotangents[node * line.stride * packs];
      }
#pragma unroll
      for (int j = 0; j < kInFlight; ++j) {
#pragma unroll
        for (int k = 0; k < kSize; ++k) {
          const float term = Activation::PullBack(float(own.at[k]) + float(other[j].at[k]), cotangent[j].at[k]);
          sum.at[k] += start + j < end ? term : 0;
        }
      }
    }
    *out = sum;
  }
}

}  // namespace jax_cudnn::rnnt
