// One step of a sweep whose products are XLA's, for layers and batches past what stays on the chip. sweep.cuh has
// the words.
//
//   factors --> XLA's product --> sums --> this kernel --> the next step's factors
//
// A thread has a few neighbouring units of one row. The state waits in h1 and c1 between launches.
#pragma once

#include "_cuda/kernels/team.cuh"
#include "_rnn/kernels/transfer.cuh"

namespace jax_cudnn::rnn {

struct OneStep {
  const int* iteration;  // Of XLA's loop. The step's number is *iteration * unroll + offset.
  int unroll, offset;
  int rows;          // Of the product: B, or a few more.
  const void* sums;  // [G, D, slices, rows, sums, H], terms, to be added up over the slices of the depth
  void* factors;     // [G, D, slices, rows, factors / slices, H], for the next step
};

template <typename Units, typename Sum, int kSlices>
__global__ __launch_bounds__(kThreads) void SingleStep(const __grid_constant__ Sweep sweep,
                                                       const __grid_constant__ OneStep step) {
  using E = typename Units::E;
  using Real = typename Units::Real;
  constexpr int kHidden = Units::kHidden, kCount = Units::kCount, kSums = Units::kSums, kFactors = Units::kFactors;
  const int flat_row = blockIdx.x * blockDim.y + threadIdx.y, unit = (blockIdx.y * blockDim.x + threadIdx.x) * kCount;
  if (flat_row >= sweep.groups * sweep.directions * step.rows || unit >= kHidden) return;
  const int weight_set = flat_row / step.rows, row = flat_row % step.rows;
  // The index of this thread's pack, where a slice has `each` for a row.
  auto index_of = [&](int i, int each) {
    return ((((int64_t{weight_set} * kSlices + i / each) * step.rows + row) * each + i % each) * kHidden + unit) /
           kCount;
  };
  Pack<Sum, kCount> terms[kSlices * kSums];
#pragma unroll
  for (int i = 0; i < kSlices * kSums; ++i)
    terms[i] = static_cast<const Pack<Sum, kCount>*>(step.sums)[index_of(i, kSums)];

  const StepOrder order(sweep, weight_set, Units::kBackward, sweep.steps);
  const int n = *step.iteration * step.unroll + step.offset;
  const Indexer<kHidden> indexer(sweep, weight_set, row, unit);
  auto is_live = [&](int n) { return indexer.At(sweep, order.Time(n)).is_live; };
  Units units;
  units.Begin(sweep, weight_set, row, unit, /*with_h=*/!is_live(n - 1) || !is_live(n));
  const auto input = Fetch(sweep, units, order.Time(n));
  const auto sums = Packed<Real, kCount * kSums>([&](int i) {
    Real sum = terms[i % kSums].at[i / kSums];
#pragma unroll
    for (int slice = 1; slice < kSlices; ++slice) sum += terms[slice * kSums + i % kSums].at[i / kSums];
    return sum;
  });

  Store(sweep, units, order.Time(n), Units::ResultsOf(units.Advance(sweep, order.Time(n), input, sums.at)));
#pragma unroll
  for (int i = 0; i < kFactors; ++i) {
    static_cast<Pack<E, kCount>*>(step.factors)[index_of(i, kFactors / kSlices)] =
        Packed<E, kCount>([&](int u) { return units.FactorAt(u * kFactors + i); });
  }
  units.End(sweep, /*with_h=*/!is_live(n) || !is_live(n + 1));
}

}  // namespace jax_cudnn::rnn
