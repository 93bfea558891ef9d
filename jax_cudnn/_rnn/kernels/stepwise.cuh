// One step of a sweep whose products are XLA's, for layers and batches past what stays on the chip.
//
// A thread has a pair of units of one row. The state waits in h1 and c1 between launches. A GRU's gate of zeros is left
// out of the product, so its units have three sums or factors here.
#pragma once

#include "_cuda/kernels/team.cuh"
#include "_rnn/kernels/passes.cuh"

namespace jax_cudnn::rnn {

struct OneStep {
  const int* first;  // The step's number is *first + later.
  int later;
  const float* sums;  // [G, D, B, H, sums]
  void* factors;      // [G, D, B, H, factors], for the next step
};

template <typename Units, bool kSkipsThirdGate>
__global__ __launch_bounds__(kThreads) void SingleStep(const __grid_constant__ Sweep sweep,
                                                       const __grid_constant__ OneStep step) {
  using E = typename Units::E;
  constexpr int kSums = Least(Units::kSums, 4 - kSkipsThirdGate);
  constexpr int kFactors = Least(Units::kFactors, 4 - kSkipsThirdGate);
  auto gate_of = [](int i) { return kSkipsThirdGate && i == 2 ? 3 : i; };

  const int line = blockIdx.x * blockDim.y + threadIdx.y, unit = (blockIdx.y * blockDim.x + threadIdx.x) * 2;
  if (line >= sweep.groups * sweep.directions * sweep.batch || unit >= sweep.hidden) return;
  const int weight_set = line / sweep.batch;
  const int64_t pair = (int64_t{line} * sweep.hidden + unit) / 2;
  const Track track(sweep, weight_set, line % sweep.batch, unit);
  const Place place =
      track.At(sweep, Clock(sweep, weight_set, sweep.steps, Units::kBackward)(*step.first + step.later));

  Units units;
  units.Begin(sweep, track, weight_set, unit);
  typename Units::Input input = {};
  Units::Fetch(sweep, place, input, kLoad);
  const auto given = reinterpret_cast<const Pack<float, 2 * kSums>*>(step.sums)[pair];
  float sums[2 * Units::kSums] = {};
#pragma unroll
  for (int i = 0; i < 2 * kSums; ++i) sums[i / kSums * Units::kSums + gate_of(i % kSums)] = given.at[i];

  Units::Store(sweep, place, units.Advance(sweep, place, input, sums));
  units.End(sweep, track);
  float factors[2 * kFactors];
#pragma unroll
  for (int i = 0; i < 2 * kFactors; ++i)
    factors[i] = units.FactorAt(i / kFactors * Units::kFactors + gate_of(i % kFactors));
  StoreElements<E>(step.factors, pair * 2 * kFactors, factors);
}

}  // namespace jax_cudnn::rnn
