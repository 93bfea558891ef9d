// The normalization and its gradients (formula.cuh) as stencils with 2.5D blocking, each in one pass over memory.
//
// An array is seen as [planes, rows, depth, width, channels]. A thread streams down a segment of rows at one place of
// the cross-section [depth, width, channels]. A tile is the threads of one patch of the cross-section, with its halo; a
// block holds one or more (tiling.cuh).
//
//              halo |  a tile's own threads  | halo
//   row 0       .   |   #    #    #    #     |  .      # is finished in this step. Its window's rows are all in the
//   row 1       .   |   #    #    #    #     |  .      thread's queue.
//   row 2       +   |   #+   #+   #+   #+    |  +
//   row 3       +   |   #+   #+   #+   #+    |  +      + is staged in shared memory in this step, and summed across
//   row 4       +   |    +    +    +    +    |  +      threads. Drawn for a reach of 2.
//   row 5       +   |    +    +    +    +    |  +
//
// A thread takes four rows to a step (rows.cuh). In each step it
//
//   1. puts its four values in shared memory as one float4, and starts the next step's loads;
//   2. after the step's only barrier (two buffers alternate), sums over its neighbors in the cross-section, about its
//      own x;
//   3. adds those sums to a queue in registers, and from it finishes the four rows that lie kReach rows back
//      (window_sums.cuh).
//
// Threads in the halo write nothing. Rows outside the array load as zeros and count for nothing. No atomics: every run
// gives the same bits.
#pragma once

#include "_norm/kernels/window_sums.cuh"

namespace jax_cudnn::norm {

// The step's barrier, which half of each scheduler's warps pass before they load, and half after. The halves then read
// shared memory at different times, so one computes while the other waits. __syncthreads may not stand in a branch.
template <typename StartLoads>
__device__ void SyncAndLoad(StartLoads start_loads) {
  const bool syncs_first = threadIdx.x & 128;
  if (syncs_first) __barrier_sync(0);
  start_loads();
  if (!syncs_first) __barrier_sync(0);
}

// Reads the corrections of four rows. Without any, they are ones that the compiler sees.
template <Variant kVariant>
__device__ void LoadCorrections(Rows& corrections, const Column<kVariant>& column, const Loops& loops,
                                const Varying<float>& varying, int row, unsigned mask) {
  const int64_t at = column.correction_offset + row * loops.correction_stride;
  Load(corrections.at, varying.corrections, at, loops.correction_stride, kVariant.renormalizes ? mask : 0, 1.0f);
}

// kRowsPerStep and kSharedBytes are what the plan assumed.
template <typename T, Variant kVariant, int kRowsPerStep, int kSharedBytes>
__global__ void __launch_bounds__(kVariant.threads, kVariant.reach <= 2 ? 2 : 1)
    TiledForward(const Tiling tiling, const Loops loops, const __grid_constant__ Weights<kVariant> weights,
                 const Formula<float> formula, const Varying<float> varying, const Forward<T> io) {
  constexpr int kReach = kVariant.reach, kThreads = kVariant.threads;
  __shared__ Rows shared[2][kThreads];
  static_assert(kRowsPerStep == kRows && kSharedBytes == sizeof shared);
  const Column<kVariant> column(tiling, loops, weights, formula, varying);
  const int64_t stride = loops.row_stride, lag = kReach * stride;
  const unsigned has_means = io.means ? ~0u : 0;

  T next_x[kRows], next_means[kRows];
  Rows next_corrections;
  const auto load = [&](int row, int64_t at) {
    LoadCorrections(next_corrections, column, loops, varying, row - kReach, column.Writes(row - kReach));
    Load(next_x, io.x, at, stride, column.Reads(row));
    Load(next_means, io.means, at - lag, stride, column.Writes(row - kReach) & has_means);
  };
  int row = loops.first_step * kRows;
  int64_t at = column.offset + row * stride;
  load(row, at);

  Queue<2 * kReach> xs, sums, squares;  // Each row's sums of 2 * (x[q] - x) and of (x[q] - x)^2.
  for (int step = loops.first_step; step < loops.steps; ++step, row += kRows, at += kRows * stride) {
    Rows* const staged = &shared[step & 1][threadIdx.x];
    const Rows x = Widen(next_x), means = Widen(next_means), corrections = next_corrections;
    *staged = x;
    SyncAndLoad([&] { load(row + kRows, at + kRows * stride); });

    Rows sum = {}, square = {};
    loops.ForEach(column.window, staged, [&](const Rows* q, int tap) {
      const Rows neighbor = *q;
      const float w = kVariant.weighs ? weights.OfTap(tap) : 1;
#pragma unroll
      for (int r = 0; r < kRows; ++r) {
        const float gap = neighbor.at[r] - x.at[r];
        sum.at[r] += 2 * (w * gap), square.at[r] += w * gap * gap;
      }
    });
    xs.Push(x), sums.Push(sum), squares.Push(square);

    const unsigned queued = column.Reads(row - 2 * kReach), writes = column.Writes(row - kReach);
    // About one row's mean, since about an outlier the shared squares would cancel.
    const float middle = Middle<kReach>(xs, queued) + Middle<kReach>(sums, queued) * (Reciprocal(column.count) / 2);
    const Rows total = SumWindows<kVariant, false>(loops, weights, means, middle, [&](int i) {
      return Squares{xs.at[i], queued >> i & 1 ? column.count : 0, sums.at[i], squares.at[i]};
    });
    const Rows y =
        MakeRows([&](int r) { return column.formula.Output(xs.at[kReach + r], total.at[r], corrections.at[r]); });
    Store(y, io.y, at - lag, stride, writes);
    if (io.squares) Store(total, io.squares, at - lag, stride, writes);
  }
}

// Its registers leave room for kResident threads, at least a block, on a multiprocessor.
template <typename T, Variant kVariant, int kRowsPerStep, int kSharedBytes, int kResident>
__global__ void __launch_bounds__(kResident)
    TiledBackward(const Tiling tiling, const Loops loops, const __grid_constant__ Weights<kVariant> weights,
                  const Formula<float> formula, const Varying<float> varying, const Backward<T> io) {
  constexpr int kReach = kVariant.reach, kThreads = kVariant.threads;
  constexpr int kMeans = kThreads, kIndirect = 2 * kMeans;  // Where these follow x in a buffer.
  __shared__ Rows shared[2][3 * kThreads];
  static_assert(kRowsPerStep == kRows && kSharedBytes == sizeof shared);
  const Column<kVariant> column(tiling, loops, weights, formula, varying);
  const int64_t stride = loops.row_stride, lag = kReach * stride;
  const unsigned has_means = io.means ? ~0u : 0;

  T next_x[kRows], next_means[kRows], next_dy[kRows];
  Rows next_squares, next_corrections;
  const auto load = [&](int row, int64_t at) {
    const unsigned reads = column.Reads(row);
    LoadCorrections(next_corrections, column, loops, varying, row, reads);
    Load(next_squares.at, io.squares, at, stride, reads, 1.0f);
    Load(next_dy, io.dy, at, stride, reads);
    Load(next_x, io.x, at, stride, reads);
    Load(next_means, io.means, at, stride, reads & has_means);
  };
  int row = loops.first_step * kRows;
  int64_t at = column.offset + row * stride;
  load(row, at);

  // Each row's sums of x[q] - x, of indirect[p], and of indirect[p] * (means[p] - x).
  Queue<2 * kReach> xs, sums, weight_sums, moments;
  Queue<kReach> own_means, indirects, directs;
  Terms<float> terms = {};
  for (int step = loops.first_step; step < loops.steps; ++step, row += kRows, at += kRows * stride) {
    Rows* const staged = &shared[step & 1][threadIdx.x];
    const Rows x = Widen(next_x), means = Widen(next_means), dy = Widen(next_dy);
    Rows direct, indirect;
#pragma unroll
    for (int r = 0; r < kRows; ++r) {
      const auto own = column.formula.Differentiate(x.at[r], next_squares.at[r], next_corrections.at[r], dy.at[r]);
      direct.at[r] = own.direct, indirect.at[r] = own.indirect;
      if (kVariant.learns && column.Writes(row) >> r & 1) terms.Add(own.terms);
    }
    staged[0] = x, staged[kMeans] = means, staged[kIndirect] = indirect;
    SyncAndLoad([&] { load(row + kRows, at + kRows * stride); });
    const unsigned queued = column.Reads(row - 2 * kReach), writes = column.Writes(row - kReach);

    Rows weight = {}, moment = {};
    loops.ForEach(column.mirrored, staged, [&](const Rows* p, int tap) {
      const Rows its_means = p[kMeans], its_indirect = p[kIndirect];
      const float w = kVariant.weighs ? weights.OfTap(-tap) : 1;
#pragma unroll
      for (int r = 0; r < kRows; ++r) {
        const float share = w * its_indirect.at[r];
        weight.at[r] += share, moment.at[r] += share * (its_means.at[r] - x.at[r]);
      }
    });
    xs.Push(x), weight_sums.Push(weight), moments.Push(moment), directs.Push(direct);
    const float middle = Middle<kReach>(xs, queued);
    const Rows own_x = MakeRows([&](int r) { return xs.at[kReach + r]; });
    const Rows through_windows = SumWindows<kVariant, true>(
        loops, weights, own_x, middle, [&](int i) { return Gaps{xs.at[i], weight_sums.at[i], moments.at[i]}; });
    Store(MakeRows([&](int r) { return directs.at[r] + through_windows.at[r]; }), io.dx, at - lag, stride, writes);
    if (!has_means) continue;

    Rows sum = {};
    loops.ForEach(column.window, staged, [&](const Rows* q, int tap) {
      const Rows neighbor = *q;
      const float w = kVariant.weighs ? weights.OfTap(tap) : 1;
#pragma unroll
      for (int r = 0; r < kRows; ++r) sum.at[r] += w * (neighbor.at[r] - x.at[r]);
    });
    sums.Push(sum), own_means.Push(means), indirects.Push(indirect);
    const Rows centers = MakeRows([&](int r) { return own_means.at[r]; });
    const Rows total = SumWindows<kVariant, false>(loops, weights, centers, middle, [&](int i) {
      return Gaps{xs.at[i], queued >> i & 1 ? column.count : 0, sums.at[i]};
    });
    Store(MakeRows([&](int r) { return indirects.at[r] * total.at[r]; }), io.dmeans, at - lag, stride, writes);
  }
  if (kVariant.learns && column.results) terms.Store(io.terms + column.term, io.term_count);
}

}  // namespace jax_cudnn::norm
