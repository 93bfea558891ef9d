// A sweep for narrow layers: one block serves four rows, with all weights in its registers and one barrier in a step.
//
// A warp has 8 units, and lane l has unit l / 4 of row l % 4. The matrix instruction leaves just those sums in that
// lane, if each row fills two of its 8 columns:
//
//   four sums for a unit   two bands hold the gates, and a row's second column repeats its first
//   one sum for a unit     one band holds the even and the odd chunks of the depth, and so do a row's two columns
#pragma once

#include "_cuda/kernels/async_copy.cuh"
#include "_rnn/kernels/passes.cuh"

namespace jax_cudnn::rnn {

// The weights are [G, D, kWidth * kSums, depth], padded with zeros.
template <typename Units, int kWidth, int kAhead>
struct Narrow {
  using E = typename Units::E;
  static constexpr int kRows = 4, kBlockThreads = kRows * kWidth;
  static constexpr int kHalves = Units::kSums == 1 ? 2 : 1, kBands = 2 / kHalves;
  static constexpr int kColumnBytes = kHalves * kChunkBytes;
  static constexpr int kChunks = (kWidth * Units::kFactors * sizeof(E) + kColumnBytes - 1) / kColumnBytes;
  static constexpr int kChunkDepth = kChunkBytes / sizeof(E), kDepth = kChunks * kHalves * kChunkDepth;

  struct Memory {
    uint4 factors[2][kChunks][kRows * kColumnBytes / 16];
    typename Units::Input inputs[kAhead][kBlockThreads];  // Each thread's own.
  };

  __device__ static void Run(const Sweep& sweep, Memory& memory) {
    const int lane = threadIdx.x % 32, unit = threadIdx.x / kRows, row = threadIdx.x % kRows;
    const int per_set = (sweep.batch + kRows - 1) / kRows;
    const int weight_set = blockIdx.x / per_set, first_row = blockIdx.x % per_set * kRows;
    const int steps = LongestRow(sweep, weight_set, first_row, kRows);
    const Clock clock(sweep, weight_set, steps, Units::kBackward);
    const Track track(sweep, weight_set, first_row + row, unit);

    auto fetch = [&](int n) {
      Units::Fetch(sweep, track.At(sweep, clock(n)), memory.inputs[unsigned(n) % kAhead][threadIdx.x],
                   [](auto& to, auto* from) { StartCopy(to, from); });
      CommitCopies();
    };
    for (int n = 0; n < kAhead - 1; ++n) fetch(n);

    WarpWeights<E, kBands, kChunks> weights;
    weights.Load([&](int band, int depth) {
      const int64_t output = (int64_t{weight_set} * kWidth + unit) * Units::kSums + 2 * band;
      const E* upper = static_cast<const E*>(sweep.weights) + output * kDepth + depth;
      upper += depth / kChunkDepth * (kHalves - 1) * kChunkDepth;
      return TwoOutputs<E>{upper, upper + (kHalves == 2 ? kChunkDepth : kDepth)};
    });
    Units units;
    units.Begin(sweep, track, weight_set, unit);

    const int own_factor = FactorOffset<kRows, kColumnBytes>(row, unit * Units::kFactors * sizeof(E));
    const int first_factor = kHalves == 2 ? lane : lane / 8 * 4 + lane % 4;
    auto share = [&](int n) {
      const auto factors = FactorsOf<1>(units);
      char* buffer = reinterpret_cast<char*>(memory.factors[n & 1]);
      *reinterpret_cast<Pack<E, Units::kFactors>*>(buffer + own_factor) = factors;
    };
    for (int i = threadIdx.x; i < sizeof memory.factors / 16; i += kBlockThreads) {
      reinterpret_cast<uint4*>(memory.factors)[i] = {};
    }
    __syncthreads();
    share(0);

    // A step is stored within the next, while that waits for its product.
    typename Units::Output output = {};
    Place before = {};
#pragma unroll 2
    for (int n = 0; n < steps + Units::kBackward; ++n) {
      AwaitCopies<kAhead - 2>();
      __syncthreads();
      const typename Units::Input input = memory.inputs[unsigned(n) % kAhead][threadIdx.x];
      float sums[Units::kSums];
      weights.Multiply([&](int chunk) { return memory.factors[n & 1][chunk][first_factor]; },
                       [&](int band, float4 v) {
                         if constexpr (kHalves == 2) {
                           sums[0] = v.x + v.w;
                         } else {
                           sums[2 * band] = v.x, sums[2 * band + 1] = v.z;
                         }
                       });
      fetch(n + kAhead - 1);
      Units::Store(sweep, before, output);
      before = track.At(sweep, clock(n));
      output = units.Advance(sweep, before, input, sums);
      share(n + 1);
    }
    Units::Store(sweep, before, output);
    AwaitCopies<0>();
    Finish(sweep, track, units, steps);
  }
};

template <typename Kernel, int kSharedBytes>
__global__ __launch_bounds__(Kernel::kBlockThreads, 1) void NarrowSweep(const __grid_constant__ Sweep sweep) {
  static_assert(sizeof(typename Kernel::Memory) == kSharedBytes);
  extern __shared__ uint4 shared[];
  Kernel::Run(sweep, *reinterpret_cast<typename Kernel::Memory*>(shared));
}

}  // namespace jax_cudnn::rnn
