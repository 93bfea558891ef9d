// One step of a sweep whose products are XLA's, for layers and batches past what stays on the chip.
//
// A thread has a few neighbouring units of one row. The state waits in h1 and c1 between launches.
#pragma once

#include "_cuda/kernels/team.cuh"
#include "_rnn/kernels/transfer.cuh"

namespace jax_cudnn::rnn {

struct OneStep {
  const int* first;  // The step's number is *first + later.
  int later;
  const void* sums;  // [G, D, B, sums, H]
  void* factors;     // [G, D, B, factors, H], for the next step
};

template <typename Units, typename Sum>
__global__ __launch_bounds__(kThreads) void SingleStep(const __grid_constant__ Sweep sweep,
                                                       const __grid_constant__ OneStep step) {
  using E = typename Units::E;
  using Real = typename Units::Real;
  constexpr int kHidden = Units::kHidden, kCount = Units::kCount, kSums = Units::kSums, kFactors = Units::kFactors;
  const int line = blockIdx.x * blockDim.y + threadIdx.y, unit = (blockIdx.y * blockDim.x + threadIdx.x) * kCount;
  if (line >= sweep.groups * sweep.directions * sweep.batch || unit >= kHidden) return;
  const int weight_set = line / sweep.batch;
  const Clock clock(sweep, weight_set, Units::kBackward, sweep.steps);
  const int n = *step.first + step.later;
  const Track<kHidden> track(sweep, weight_set, line % sweep.batch, unit);
  auto is_live = [&](int n) { return track.At(sweep, clock(n)).is_live; };

  Units units;
  units.Begin(sweep, weight_set, line % sweep.batch, unit, /*with_h=*/!is_live(n - 1) || !is_live(n));
  const auto input = Fetch(sweep, units, clock(n));
  const auto* const given =
      static_cast<const Pack<Sum, kCount>*>(step.sums) + (int64_t{line} * kSums * kHidden + unit) / kCount;
  Pack<Sum, kCount> by_sum[kSums];
#pragma unroll
  for (int i = 0; i < kSums; ++i) by_sum[i] = given[i * kHidden / kCount];
  const auto sums = Packed<Real, kCount * kSums>([&](int i) { return by_sum[i % kSums].at[i / kSums]; });

  Store(sweep, units, clock(n), Units::ResultsOf(units.Advance(sweep, clock(n), input, sums.at)));
  auto* const factors =
      static_cast<Pack<E, kCount>*>(step.factors) + (int64_t{line} * kFactors * kHidden + unit) / kCount;
#pragma unroll
  for (int i = 0; i < kFactors; ++i) {
    factors[i * kHidden / kCount] = Packed<E, kCount>([&](int u) { return units.FactorAt(u * kFactors + i); });
  }
  units.End(sweep, /*with_h=*/!is_live(n) || !is_live(n + 1));
}

}  // namespace jax_cudnn::rnn
