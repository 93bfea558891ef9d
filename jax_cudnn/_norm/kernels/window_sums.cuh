// Merges the sums of single rows, which a thread of the tiled kernels (tiled.cuh) has queued, into those of windows.
//
// Each sum is kept about a value near its terms, and moved to another such value when it is merged. So an offset that
// all values share never enters a square.
#pragma once

#include "_norm/kernels/tiling.cuh"

namespace jax_cudnn::norm {

// First moments of some values v with weights w. Add moves another's sums to this one's `about`.
struct Gaps {
  float about, weight, sum;  // The sums of w and of w * (v - about).

  __device__ float About(float value) const { return sum + weight * (about - value); }
  __device__ void Add(const Gaps& other) { weight += other.weight, sum += other.About(about); }
};

// Second moments, likewise.
struct Squares {
  float about, count, twice, sum;  // The sums of w, of 2 * w * (v - about) and of w * (v - about)^2.

  __device__ float About(float value) const { return sum + (about - value) * (twice + count * (about - value)); }
  __device__ void Add(const Squares& other) {
    const float gap = other.about - about;
    count += other.count, twice += other.twice + other.count * gap + other.count * gap, sum += other.About(about);
  }
};

// A queue's value in a row that exists and lies in the windows of all four rows to finish, if kReach is 4 or more.
template <int kReach>
__device__ float Middle(const Queue<2 * kReach>& queue, unsigned queued) {
  return queued >> (kReach + 1) & 1 ? queue.at[kReach + 1] : queue.at[kReach];
}

// The sums over the windows of the four rows to finish, each about its own value. row(i) gives the sums of queue
// index i. In long boxes, the rows that all four share are added only once, about `middle`.
template <Variant kVariant, bool kMirrored, typename Row>
__device__ Rows SumWindows(const Loops& loops, const Weights<kVariant>& weights, const Rows& about, float middle,
                           Row row) {
  constexpr int kReach = kVariant.reach, kLeast = Most(kReach - 2, 0);  // A shorter window would run a smaller kernel.
  const int back = kMirrored ? loops.ahead : loops.back, ahead = kMirrored ? loops.back : loops.ahead;
  using Sums = decltype(row(0));
  Sums own[kRows] = {{about.at[0]}, {about.at[1]}, {about.at[2]}, {about.at[3]}}, shared{middle};
  const auto add = [&](Sums& sums, int first, int last) {  // The rows count from the first to finish.
#pragma unroll
    for (int i = first; i <= last; ++i) sums.Add(row(kReach + i));
  };
  if constexpr (kReach < kRows || kVariant.weighs) {
#pragma unroll
    for (int step = -kReach; step <= kReach; ++step) {
      if ((step < -kLeast && step < -back) || (step > kLeast && step > ahead)) continue;
      const float weight = kVariant.weighs ? weights.OfRow(kMirrored ? -step : step) : 1;
#pragma unroll
      for (int r = 0; r < kRows; ++r) own[r].sum += weight * row(kReach + r + step).About(about.at[r]);
    }
  } else {
#pragma unroll
    for (int reach = kLeast; reach <= kReach; ++reach) {
      if (reach == back) {
        add(shared, kRows - 1 - reach, 1);
#pragma unroll
        for (int r = 0; r < kRows; ++r) add(own[r], r - reach, kRows - 2 - reach);
      }
      if (reach == ahead) {
        add(shared, 2, reach);
#pragma unroll
        for (int r = 0; r < kRows; ++r) add(own[r], reach + 1, reach + r);
      }
    }
#pragma unroll
    for (Sums& sums : own) sums.Add(shared);
  }
  return {own[0].sum, own[1].sum, own[2].sum, own[3].sum};
}

}  // namespace jax_cudnn::norm
