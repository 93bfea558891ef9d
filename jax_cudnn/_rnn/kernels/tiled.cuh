// A sweep for wide layers and for many rows. A team's blocks cut the weights both ways, into *panels* of outputs and
// *slices* of the depth (split-K), so that what a block reads in a step is small beside what it multiplies. They keep
// them in registers and shared memory, and read anew in every step those that do not fit. sweep.cuh has the words.
//
//                 slice 0     slice 1        A block multiplies its slice of the factors, for all the team's rows,
//   panel 0     [ block 0 ] [ block 1 ]      and so makes one term of each sum in its panel.
//   panel 1     [ block 2 ] [ block 3 ]
//
//   receive factors --> multiply --> send terms --> receive own units' terms --> advance --> send their factors
//
// Apart from its tile, each block owns some units, and each thread a pair of them in a few rows, its *slots*. It adds
// their terms in a fixed order. Both messages go through the L2 cache (_cuda/kernels/polling.cuh), but one that has the
// same block at both ends stays in shared memory: the terms with one slice, the factors with one panel. With one slice,
// a block's warps may split the depth instead (sliced-K), so that each reads fewer factors.
#pragma once

#include "_cuda/kernels/polling.cuh"
#include "_cuda/kernels/team.cuh"
#include "_rnn/kernels/transfer.cuh"

namespace jax_cudnn::rnn {

// As tiled.py chose it.
struct Tiling {
  int width;  // H, rounded up to whole chunks.
  int rows;   // Of a team.
  int units;  // That a block owns.
  int panels, slices;
  int warp_slices;     // Into which a block's warps split its slice.
  int bands, chunks;   // Of a warp's weights (_cuda/kernels/product.cuh).
  int held, streamed;  // Its fragments that are in registers, and in global memory.
};

struct Workspace {
  int first_team;
  char *factors, *terms;  // For each team of the wave.
  char* weights;          // Those that are streamed, for each block of the wave.
};

template <typename Units, Tiling kTiling>
struct Tiled {
  using E = typename Units::E;
  static constexpr int kWidth = kTiling.width, kRows = kTiling.rows, kUnits = kTiling.units, kSlices = kTiling.slices;
  static constexpr int kWarpSlices = kTiling.warp_slices, kTerms = kSlices * kWarpSlices;  // Of each sum.
  static constexpr int kOutputs = kWarps / kWarpSlices * kTiling.bands * 16;
  static constexpr int kWarpDepth = kTiling.chunks * kChunkBytes / sizeof(E), kDepth = kWarpSlices * kWarpDepth;
  static constexpr int kPairs = kUnits / 2, kSlotRows = kThreads / kPairs, kSlots = (kRows + kSlotRows - 1) / kSlotRows;
  static constexpr int kSums = 2 * Units::kSums;  // Of a pair.
  static constexpr bool kKeepsTerms = kSlices == 1, kKeepsFactors = kTiling.panels == 1;
  static_assert(!kKeepsTerms || kUnits * Units::kSums == kOutputs);
  static_assert(!kKeepsFactors || kKeepsTerms || kUnits * Units::kFactors == kDepth);

  // Factors are [chunks, rows, 64 bytes], and terms [kTerms, rows, kPitch]. In shared memory the pitch is padded.
  static constexpr int kSliceBytes = kRows * kDepth * sizeof(E);
  static constexpr int kFactorBytes = kRows * kWidth * Units::kFactors * sizeof(E);
  static constexpr int kPitch = kKeepsTerms ? kOutputs + 4 : kTiling.panels * kOutputs;
  static constexpr int kTermBytes = kTerms * kRows * kPitch * sizeof(float);
  using Weights = WarpWeights<E, kTiling.bands, kTiling.chunks, kTiling.held, kThreads, kTiling.streamed>;
  static constexpr Resources kResources = {
      .threads = kThreads,
      .shared_bytes = kSliceBytes + kKeepsTerms * kTermBytes + Weights::kSharedBytes,
      .factor_bytes = kKeepsFactors ? 0 : kFactorBytes,
      .term_bytes = kKeepsTerms ? 0 : kTermBytes};

  __device__ static void Run(const Sweep& sweep, const Workspace& workspace, char* shared) {
    const int lane = threadIdx.x % 32, warp = threadIdx.x / 32;
    const int panel = blockIdx.x / kSlices, slice = blockIdx.x % kSlices;
    const int own_unit = threadIdx.x % kPairs * 2, unit = blockIdx.x * kUnits + own_unit;
    auto row_of = [&](int slot) { return slot * kSlotRows + int(threadIdx.x % kThreads / kPairs); };
    auto has_pair = [&](int slot) {
      return threadIdx.x % kThreads < kSlotRows * kPairs && row_of(slot) < kRows && unit < kWidth;
    };
    const TeamRows<kRows> team(workspace.first_team, sweep.batch);
    const StepOrder order(sweep, team.weight_set, Units::kBackward,
                          LongestRow(sweep, team.weight_set, team.first, kRows));

    char *const own_factors = shared, *const own_terms = shared + kSliceBytes;
    const Mailbox<FactorCode> factors{workspace.factors + size_t{FactorCode::kBuffers} * kFactorBytes * blockIdx.y,
                                      kFactorBytes};
    const Mailbox<TermCode> terms{workspace.terms + size_t{TermCode::kBuffers} * kTermBytes * blockIdx.y, kTermBytes};

    const int warp_slice = warp / (kWarps / kWarpSlices), term = slice * kWarpSlices + warp_slice;
    const int lane_output = warp % (kWarps / kWarpSlices) * kTiling.bands * 16 + lane / 4 * 2;
    Weights weights;
    auto fetch = [&](int band, unsigned depth) {
      const unsigned output = panel * kOutputs + lane_output + band * 16;
      return Units::Weights(sweep.w_hh, team.weight_set, output, term * kWarpDepth + depth);
    };
    char* const streamed = workspace.weights + size_t{Weights::kGlobalBytes} * (blockIdx.y * gridDim.x + blockIdx.x);
    weights.Load(own_terms + kKeepsTerms * kTermBytes, fetch, streamed);
    Units units[kSlots];
#pragma unroll
    for (int slot = 0; slot < kSlots; ++slot) {
      units[slot].Begin(sweep, team.weight_set, has_pair(slot) ? team.first + row_of(slot) : sweep.batch, unit);
    }
    ZeroShared(own_factors, kSliceBytes);
    __syncthreads();

    auto send_factors = [&](int n, int slot) {
      auto pack = FactorsOf(units[slot]);
      const int first = (kKeepsFactors ? own_unit : unit) * Units::kFactors * sizeof(E);
      const int offset = FactorOffset<kRows>(row_of(slot), unsigned(first));
      if (!has_pair(slot)) return;
      if constexpr (kKeepsFactors) {
        *reinterpret_cast<decltype(pack)*>(own_factors + offset) = pack;
      } else {
        factors.Send(n, offset, pack);
      }
    };
#pragma unroll
    for (int slot = 0; slot < kSlots; ++slot) send_factors(0, slot);
    if (!kKeepsFactors) factors.Publish(0);

    for (int n = 0; n < order.steps + Units::kBackward; ++n) {
      if constexpr (!kKeepsFactors) {
        const int first = slice * kSliceBytes;
        const int count = kSlices * kSliceBytes == kFactorBytes ? kSliceBytes : min(kSliceBytes, kFactorBytes - first);
        factors.ReceiveInto<kThreads, kSliceBytes>(own_factors, n, first, count);
      }
      typename Units::Input inputs[kSlots];  // They arrive during the product.
#pragma unroll
      for (int slot = 0; slot < kSlots; ++slot) inputs[slot] = Fetch(sweep, units[slot], order.Time(n));
      __syncthreads();

      const char* const warp_factors = own_factors + warp_slice * (kSliceBytes / kWarpSlices);
      weights.template MultiplyTiles<kRows>(warp_factors, [&](int band, int tile, float4 v) {
        const int row = term * kRows + tile * kTileRows + lane % 4 * 2;
        const int output = (kKeepsTerms ? 0 : panel * kOutputs) + lane_output + band * 16;
#pragma unroll
        for (int i = 0; i < 2; ++i) {
          const int offset = ((row + i) * kPitch + output) * sizeof(float);
          const float2 two = i ? float2{v.y, v.w} : float2{v.x, v.z};
          if constexpr (kKeepsTerms) {
            *reinterpret_cast<float2*>(own_terms + offset) = two;
          } else {
            terms.Send(n, offset, two);
          }
        }
      });
      __syncthreads();

      constexpr int kWords = Least(kSums, 4), kPieces = kSums / kWords;  // Of one term of a pair's sums.
      Words<kWords> pieces[kSlots * kTerms * kPieces];
      auto offset_of = [&](int i) {
        const int slot = i / kPieces / kTerms, from = i / kPieces % kTerms;
        const int output = (kKeepsTerms ? own_unit : unit) * Units::kSums + i % kPieces * kWords;
        return has_pair(slot) ? ((from * kRows + row_of(slot)) * kPitch + output) * 4 : -1;
      };
      if constexpr (!kKeepsTerms) terms.Receive(n, pieces, offset_of);

#pragma unroll
      for (int slot = 0; slot < kSlots; ++slot) {
        float sums[kSums];
#pragma unroll
        for (int j = 0; j < kTerms * kPieces; ++j) {
          const int i = slot * kTerms * kPieces + j;
          if (kKeepsTerms) pieces[i] = *reinterpret_cast<const Words<kWords>*>(own_terms + max(offset_of(i), 0));
#pragma unroll
          for (int word = 0; word < kWords; ++word) {
            float& sum = sums[j % kPieces * kWords + word];
            sum = j < kPieces ? __uint_as_float(pieces[i].at[word]) : sum + __uint_as_float(pieces[i].at[word]);
          }
        }
        const auto output = units[slot].Advance(sweep, order.Time(n), inputs[slot], sums);
        send_factors(n + 1, slot);
        if (slot + 1 == kSlots && !kKeepsFactors) factors.Publish(n + 1);
        Store(sweep, units[slot], order.Time(n), Units::ResultsOf(output));
        if (kSlots <= 4) Prefetch(sweep, units[slot], order.Time(n + 1));  // With more, it slows the stores.
      }
    }

#pragma unroll
    for (int slot = 0; slot < kSlots; ++slot) Finish(sweep, order, units[slot]);
  }
};

template <typename Kernel, Resources kGiven>
__global__ __launch_bounds__(kThreads, 1) void TiledSweep(const __grid_constant__ Sweep sweep,
                                                          const __grid_constant__ Workspace workspace) {
  static_assert(Kernel::kResources == kGiven);
  extern __shared__ uint4 shared[];
  Kernel::Run(sweep, workspace, reinterpret_cast<char*>(shared));
}

}  // namespace jax_cudnn::rnn
