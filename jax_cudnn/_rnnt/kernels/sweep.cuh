// A row's loss from its moves, one block to a row (see wavefront.cuh). A step is an anti-diagonal: at step s, the
// thread of column u is at frame s - u. Past the last frame, the last column goes on with certain blanks.
//
//           u = 0   1   2
//   t = 0       0   1   2      The step at which each node is reached. A blank moves down, and stays with its thread.
//       1       1   2   3      A label moves right, to the next thread.
//       2       2   3   4
//
// The sweep finds Graves's alpha, but stores only each node's inflow: the fraction of its probability that came by a
// label. For the gradient, one unit of probability is then sent from the end back through the inflows. What takes a
// move is that move's share: its posterior. Shares lie in 0..1, so plain floats serve, and they sum to 1 however the
// sweep rounded. No atomics: every run gives the same bits.
#pragma once

#include "_rnnt/kernels/nodes.cuh"

namespace jax_cudnn::rnnt {

// All but `losses` and `strip_edges` are [B, T, U + 1], by `Place`. Without a gradient, `inflows` and `shares` are
// null.
struct Lattice {
  const Moves<Wide>* moves;
  float* inflows;
  Moves<float>* shares;  // Written only where the loss is finite.
  float* losses;         // [B]
  Wide* strip_edges;     // [B, max_steps]: what a strip hands to the next.
  int max_steps;
};

// One thread's column.
template <int kChunk>
struct Column {
  __device__ Column(const Batch& batch, int u)
      : batch(batch), u(u), frames(batch.frames[blockIdx.x]), count(batch.counts[blockIdx.x]) {}

  __device__ bool IsReal(int step) const { return u <= count && unsigned(step - u) < frames; }

  // Calls `visit(k, place)` for a chunk of steps. Padding gets a place too, because a load with a condition would make
  // the thread wait for it.
  __device__ void ForEach(int start, auto visit) const {
    const int first = blockIdx.x * batch.max_frames * batch.columns + min(u, count);
    int line = start % batch.max_frames;
#pragma unroll
    for (int k = 0; k < kChunk; ++k) {
      visit(k, first + line * batch.columns);
      line = line + 1 < batch.max_frames ? line + 1 : 0;
    }
  }

  const Batch& batch;
  int u, frames, count;
};

// The row's loss, in every thread.
template <int kChunk, int kMaxWarps>
__device__ float SumPaths(const Batch& batch, const Lattice& lattice, int count, int chunks) {
  __shared__ Wide edges[2][kMaxWarps + 1][kChunk];  // What enters each warp from its left, at each step.
  __shared__ float loss;
  const int warp = WarpIndex(), lane = threadIdx.x % 32;
  Wide* strip_edge = lattice.strip_edges + int64_t(blockIdx.x) * lattice.max_steps;
  bool has_nan = false;

  for (int first = 0; first <= count; first += blockDim.x) {
    const Column<kChunk> column(batch, first + threadIdx.x);
    const int warps = BusyWarps(first, count);
    Wide reached = column.u == 0 ? PathSums::Certain() : PathSums::Never();
    Moves<Wide> next[kChunk];
    column.ForEach(0, [&](int k, int place) { next[k] = lattice.moves[place]; });
    Wide next_edge = strip_edge[lane % kChunk];  // Only the first warp of a later strip uses it.

    Wavefront(warp, warps, chunks, [&](int chunk) {
      const int start = chunk * kChunk;
      Wide(*edge)[kChunk] = edges[chunk % 2] + warp;
      if (threadIdx.x < kChunk) edge[0][lane] = first > 0 ? next_edge : PathSums::Never();
      next_edge = strip_edge[min(chunk + 1, chunks - 1) * kChunk + lane % kChunk];
      __syncwarp();
      float inflows[kChunk];
      column.ForEach(start + kChunk, [&](int k, int place_ahead) {
        const bool is_real = column.IsReal(start + k), is_last = column.u == count;
        has_nan |= is_real && isnan(next[k].blank.mantissa);
        const Wide blank = is_real ? next[k].blank : is_last ? PathSums::Certain() : PathSums::Never();
        const Wide leaving = PathSums::Times(reached, is_real && !is_last ? next[k].label : PathSums::Never());
        next[k] = lattice.moves[place_ahead];
        const Wide from_warp = edge[0][k], from_lane = PathSums::FromLeft(leaving);
        if (lane == 31) edge[1][k] = leaving;
        reached = PathSums::Merge(PathSums::Times(reached, blank), lane == 0 ? from_warp : from_lane, inflows[k]);
      });
      reached = PathSums::Reset(reached);
      if (lattice.inflows) {
        column.ForEach(start + 1, [&](int k, int place) {
          if (column.IsReal(start + 1 + k)) lattice.inflows[place] = inflows[k];
        });
      }
      __syncwarp();
      if (warp == warps - 1 && first + int(blockDim.x) <= count && lane < kChunk)
        strip_edge[start + lane] = edge[1][lane];
    });
    // Rounding must not make it negative.
    if (column.u == count) loss = fmaxf(-(reached.exponent * kLn2 + log(double(reached.mantissa))), 0);
  }
  return __syncthreads_or(has_nan) ? kNan : loss;
}

// Writes the shares. The wavefront runs the other way: from the last warp to the first, and from the last step.
template <int kChunk, int kMaxWarps>
__device__ void TraceBack(const Batch& batch, const Lattice& lattice, int count, int chunks) {
  __shared__ float edges[2][kMaxWarps + 1][kChunk];  // What leaves each warp to its left, at each step.
  const int warp = WarpIndex(), lane = threadIdx.x % 32, width = blockDim.x;
  Wide* strip_edge = lattice.strip_edges + int64_t(blockIdx.x) * lattice.max_steps;

  for (int first = count / width * width; first >= 0; first -= width) {
    const Column<kChunk> column(batch, first + threadIdx.x);
    const int warps = BusyWarps(first, count), lag = warps - 1 - warp;
    float passing = column.u == count, next[kChunk], next_edge;
    auto fetch = [&](int start) {
      column.ForEach(start + 1, [&](int k, int place) { next[k] = lattice.inflows[place]; });
      next_edge = strip_edge[start + lane % kChunk].mantissa;  // Only the last warp of an earlier strip uses it.
    };
    fetch((chunks - 1) * kChunk);

    Wavefront(lag, warps, chunks, [&](int done) {
      const int start = (chunks - 1 - done) * kChunk;
      float (*edge)[kChunk] = edges[done % 2] + warp;
      float inflows[kChunk];
#pragma unroll
      for (int k = 0; k < kChunk; ++k) inflows[k] = column.IsReal(start + 1 + k) ? next[k] : 0;
      if (lag == 0 && lane < kChunk) edge[1][lane] = first + width <= count ? next_edge : 0;
      fetch(max(start - kChunk, 0));
      __syncwarp();

      Moves<float> shares[kChunk];
#pragma unroll
      for (int k = kChunk - 1; k >= 0; --k) {
        const float leaving = passing * inflows[k];
        const float from_warp = edge[1][k], from_lane = __shfl_down_sync(kAllLanes, leaving, 1);
        if (lane == 0) edge[0][k] = leaving;
        shares[k] = {passing - leaving, lane == 31 ? from_warp : from_lane};
        passing = shares[k].blank + shares[k].label;
      }
      column.ForEach(start, [&](int k, int place) {
        if (column.IsReal(start + k)) lattice.shares[place] = shares[k];
      });
      __syncwarp();
      if (warp == 0 && first > 0 && lane < kChunk) strip_edge[start + lane].mantissa = edge[0][lane];
    });
  }
}

template <int kChunk, int kMaxWarps>
__global__ void __launch_bounds__(kMaxWarps * 32, 1) Sweep(Batch batch, Lattice lattice) {
  const int frames = batch.frames[blockIdx.x], count = batch.counts[blockIdx.x];
  const int chunks = CeilDiv(frames + count, kChunk);
  float loss = count < 0 ? kNan : count > 0 ? kInfinity : 0;
  if (frames > 0) loss = SumPaths<kChunk, kMaxWarps>(batch, lattice, count, chunks);
  if (threadIdx.x == 0) lattice.losses[blockIdx.x] = loss;
  if (frames > 0 && lattice.shares && isfinite(loss)) TraceBack<kChunk, kMaxWarps>(batch, lattice, count, chunks);
}

}  // namespace jax_cudnn::rnnt
