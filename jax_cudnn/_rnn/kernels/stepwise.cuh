// One step of a sweep whose products are XLA's, for layers and batches past what stays on the chip.
//
//   factors --> XLA's product --> sums --> this kernel --> the next step's factors
//
// A thread has a few neighbouring units of one row. The state waits in h1 and c1 between launches.
#pragma once

#include "_cuda/kernels/team.cuh"
#include "_rnn/kernels/transfer.cuh"

namespace jax_cudnn::rnn {

struct OneStep {
  const int* turn;  // Of XLA's loop. The step's number is *turn * unroll + later.
  int unroll, later;
  int rows;          // Of the product: B, or a few more.
  const void* sums;  // [G, D, parts, rows, sums, H], to be added up over the parts
  void* factors;     // [G, D, parts, rows, factors / parts, H], for the next step
};

template <typename Units, typename Sum, int kParts>
__global__ __launch_bounds__(kThreads) void SingleStep(const __grid_constant__ Sweep sweep,
                                                       const __grid_constant__ OneStep step) {
  using E = typename Units::E;
  using Real = typename Units::Real;
  constexpr int kHidden = Units::kHidden, kCount = Units::kCount, kSums = Units::kSums, kFactors = Units::kFactors;
  const int line = blockIdx.x * blockDim.y + threadIdx.y, unit = (blockIdx.y * blockDim.x + threadIdx.x) * kCount;
  if (line >= sweep.groups * sweep.directions * step.rows || unit >= kHidden) return;
  const int weight_set = line / step.rows, row = line % step.rows;
  // The index of this thread's pack, where a part has `each` for a row.
  auto place = [&](int i, int each) {
    return ((((int64_t{weight_set} * kParts + i / each) * step.rows + row) * each + i % each) * kHidden + unit) /
           kCount;
  };
  Pack<Sum, kCount> terms[kParts * kSums];
#pragma unroll
  for (int i = 0; i < kParts * kSums; ++i) terms[i] = static_cast<const Pack<Sum, kCount>*>(step.sums)[place(i, kSums)];

  const Clock clock(sweep, weight_set, Units::kBackward, sweep.steps);
  const int n = *step.turn * step.unroll + step.later;
  const Track<kHidden> track(sweep, weight_set, row, unit);
  auto is_live = [&](int n) { return track.At(sweep, clock(n)).is_live; };
  Units units;
  units.Begin(sweep, weight_set, row, unit, /*with_h=*/!is_live(n - 1) || !is_live(n));
  const auto input = Fetch(sweep, units, clock(n));
  const auto sums = Packed<Real, kCount * kSums>([&](int i) {
    Real sum = terms[i % kSums].at[i / kSums];
#pragma unroll
    for (int part = 1; part < kParts; ++part) sum += terms[part * kSums + i % kSums].at[i / kSums];
    return sum;
  });

  Store(sweep, units, clock(n), Units::ResultsOf(units.Advance(sweep, clock(n), input, sums.at)));
#pragma unroll
  for (int i = 0; i < kFactors; ++i) {
    static_cast<Pack<E, kCount>*>(step.factors)[place(i, kFactors / kParts)] =
        Packed<E, kCount>([&](int u) { return units.FactorAt(u * kFactors + i); });
  }
  units.End(sweep, /*with_h=*/!is_live(n) || !is_live(n + 1));
}

}  // namespace jax_cudnn::rnn
