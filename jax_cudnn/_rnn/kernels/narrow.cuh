// Sweeps for narrow layers. A team serves up to four rows, and each warp has all the weights of its 8 units in
// registers, so a step has only one wait. Loads and stores stay off the critical path. sweep.cuh has the words.
//
//   InBlock     The team is one block, and the wait a barrier. As many warps again only fetch and store.
//   InCluster   Each warp sends its factors to all blocks, and fetches and stores while they travel.
//
//                    +--> warp 0: product, and advance units 0..7 ---+
//   all factors -----+--> warp 1: product, and advance units 8..15 --+--> one wait --> all factors of the next step
//                    +--> ...                                      --+
//
// Lane l has unit l / 4 of row l % 4. Lanes whose row is past a team's kRows store nothing.
#pragma once

#include "_cuda/kernels/team.cuh"
#include "_rnn/kernels/transfer.cuh"

namespace jax_cudnn::rnn {

constexpr int kNarrowRows = 4;

// Where a step's factors of kWidth units lie.
template <typename Units, int kWidth, int kColumnBytes>
struct NarrowFactors {
  static constexpr int kUnitBytes = Units::kFactors * sizeof(typename Units::E);
  static constexpr int kColumns = CeilDiv(kWidth * kUnitBytes, kColumnBytes);
  static constexpr int kColumnPieces = kNarrowRows * kColumnBytes / 16, kCapacity = kColumns * kColumnPieces * 16;

  __device__ static int Offset(int row, unsigned byte) { return FactorOffset<kNarrowRows, kColumnBytes>(row, byte); }
};

// The product on tensor cores (mma.sync). Each row fills two of the instruction's 8 columns, so that every lane ends up
// with its own unit's sums, and needs no shuffle:
//
//   four sums for a unit   two bands hold the gates, and a row's second column repeats its first
//   one sum for a unit     one band holds the even and the odd chunks of the depth, and so do a row's two columns
template <typename Units, int kWidth>
class MatrixProduct {
  using E = typename Units::E;
  static constexpr int kHalves = Units::kSums == 1 ? 2 : 1;

 public:
  using Factors = NarrowFactors<Units, kWidth, kHalves * kChunkBytes>;

  __device__ MatrixProduct(const Sweep& sweep, int weight_set, int unit) {
    weights_.Load(nullptr, [&](int band, unsigned depth) -> TwoOutputs {
      constexpr int kChunkDepth = kChunkBytes / sizeof(E);
      auto from = [&](unsigned depth) {
        return [&, depth](unsigned output) { return Units::Weights(sweep.w_hh, weight_set, output, depth); };
      };
      if (kHalves == 1) return from(depth)(4 * unit + 2 * band);
      const unsigned even = depth + depth / kChunkDepth * kChunkDepth;
      return {OneOutput(unit, from(even)), OneOutput(unit, from(even + kChunkDepth))};
    });
    const int lane = threadIdx.x % 32;
    first_ = InRegister(kHalves == 2 ? lane : lane / 8 * 4 + lane % 4);
  }

  __device__ Pack<float, Units::kSums> operator()(const uint4* factors) const {
    Pack<float, Units::kSums> sums;
    weights_.Multiply([&](int chunk) { return factors[chunk * Factors::kColumnPieces + first_]; },
                      [&](int band, float4 v) {
                        if constexpr (kHalves == 2) {
                          sums.at[0] = v.x + v.w;
                        } else {
                          sums.at[2 * band] = v.x, sums.at[2 * band + 1] = v.z;
                        }
                      });
    return sums;
  }

 private:
  WarpWeights<E, 2 / kHalves, Factors::kColumns> weights_;
  int first_;
};

// The same in plain float32, which for so few rows is quicker than three products of TF32. kLanes share the depth of
// four outputs. A lane numbers rows, and units, by their exclusive or with its own, so that all lanes fold their terms
// alike.
template <typename Units, int kWidth, int kRows>
class ScalarProduct {
  static constexpr int kSums = Units::kSums, kLanes = 16 / kSums, kOutputs = kSums == 1 ? 4 : Units::kGates;

 public:
  using Factors = NarrowFactors<Units, kWidth, 16 * kLanes>;

  __device__ ScalarProduct(const Sweep& sweep, int weight_set, int unit) {
    const int piece = threadIdx.x % kLanes;
#pragma unroll
    for (int i = 0; i < Factors::kColumns * kOutputs; ++i) {
      const int column = i / kOutputs, output = i % kOutputs;
      weights_[column][output] = OneOutput(unit * kSums ^ output, [&](unsigned pair) {
        return Units::Weights(sweep.w_hh, weight_set, pair, (column * kLanes + piece) * 4);
      });
    }
#pragma unroll
    for (int row = 0; row < kRows; ++row) first_[row] = InRegister((row ^ piece % kRows) * kLanes + piece);
  }

  __device__ Pack<float, kSums> operator()(const uint4* factors) const {
    float terms[4][kRows] = {};
#pragma unroll
    for (int i = 0; i < Factors::kColumns * kRows; ++i) {
      const int column = i / kRows, row = i % kRows;
      const float4 f = __builtin_bit_cast(float4, factors[column * Factors::kColumnPieces + first_[row]]);
#pragma unroll
      for (int output = 0; output < kOutputs; ++output) {
        const float4 w = __builtin_bit_cast(float4, weights_[column][output]);
        terms[output][row] = fmaf(w.w, f.w, fmaf(w.z, f.z, fmaf(w.y, f.y, fmaf(w.x, f.x, terms[output][row]))));
      }
    }
    float sums[4] = {};
#pragma unroll
    for (int output = 0; output < kOutputs; ++output) sums[output] = Fold(terms[output], 1);
    return Packed<float, kSums>([&](int i) { return kSums == 1 ? Fold(sums, 4) : sums[i]; });
  }

 private:
  // Four lanes that lie so far apart each get one of kCount sums.
  template <int kCount>
  __device__ static float Fold(const float (&terms)[kCount], int apart) {
    auto from = [&](int other) { return __shfl_xor_sync(~0u, terms[other % kCount], other * apart); };
    return (terms[0] + from(1)) + (from(2) + from(3));
  }

  uint4 weights_[Factors::kColumns][kOutputs];
  int first_[kRows];
};

template <typename Units, int kWidth, int kRows>
using NarrowProduct =
    Conditional<kIsSame<typename Units::E, Single>, ScalarProduct<Units, kWidth, kRows>, MatrixProduct<Units, kWidth>>;

template <typename Units, int kTeamRows, int kWarps, int kAhead>
struct InBlock {
  static constexpr int kRows = kTeamRows, kItems = 32 * kWarps, kThreads = 2 * kItems;
  static constexpr bool kBackward = Units::kBackward;
  using Product = NarrowProduct<Units, 8 * kWarps, kRows>;
  using Factors = Product::Factors;
  using Stage = Staging<Units, kNarrowRows, 8 * kWarps, kItems, kAhead>;

  struct Memory {
    uint4 factors[2][Factors::kCapacity / 16];
    typename Stage::Memory stage;
  };
  static constexpr Resources kResources = {.threads = kThreads, .shared_bytes = sizeof(Memory)};

  __device__ static void Run(const Sweep& sweep, const TeamRows<kRows>& team, const StepOrder& order, Memory& memory) {
    const int steps = order.steps + kBackward;
    ZeroShared(reinterpret_cast<char*>(memory.factors), sizeof memory.factors);
    __syncthreads();
    if (__shfl_sync(~0u, threadIdx.x, 0) >= kItems) {
      const Stage stage(memory.stage, sweep, order, team, 0, threadIdx.x - kItems);
      stage.AwaitFirst();
      SyncRoles();
      for (int n = 0; n < steps; ++n) {
        stage.AwaitNext();
        SyncRoles();
        stage.Refill(n);
        if (n < order.steps) stage.Flush(n);
      }
      return;
    }

    const int row = threadIdx.x % kNarrowRows, unit = threadIdx.x / kNarrowRows, item = Stage::IndexOf(row, unit);
    Units units;
    units.Begin(sweep, team.weight_set, team.Row(row), unit);
    const Product product(sweep, team.weight_set, unit);
    char* const own =
        reinterpret_cast<char*>(memory.factors) + InRegister(Factors::Offset(row, unit * Factors::kUnitBytes));
    auto share = [&](int n) {
      *reinterpret_cast<decltype(FactorsOf(units))*>(own + (n & 1) * Factors::kCapacity) = FactorsOf(units);
    };
    share(0);
    SyncRoles();
#pragma unroll kAhead
    for (int n = 0; n < steps; ++n) {
      const auto sums = product(memory.factors[n & 1]);
      const auto output = units.Advance(sweep, order.Time(n), Stage::Take(memory.stage, n, item), sums.at);
      share(n + 1);
      Stage::Put(memory.stage, n, item, output);
      SyncRoles();
    }
    Finish(sweep, order, units);
  }

  // Unlike __syncthreads, it may stand in two branches.
  __device__ static void SyncRoles() { __barrier_sync(0); }
};

template <typename Units, int kBlocks, int kTeamRows, int kWarps, int kAhead>
struct InCluster {
  static constexpr int kRows = kTeamRows, kThreads = 32 * kWarps, kWidth = 8 * kWarps * kBlocks;
  static constexpr bool kBackward = Units::kBackward;
  using Product = NarrowProduct<Units, kWidth, kRows>;
  using Factors = Product::Factors;
  using Stage = Staging<Units, kNarrowRows, 8, 32, kAhead>;

  struct Memory {
    uint4 factors[2][Factors::kCapacity / 16];
    Pack<typename Units::E, Units::kFactors> outboxes[kWarps][kNarrowRows][8];
    typename Stage::Memory stages[kWarps];
  };
  static constexpr Resources kResources = {.threads = kThreads, .shared_bytes = sizeof(Memory)};

  __device__ static void Run(const Sweep& sweep, const TeamRows<kRows>& team, const StepOrder& order, Memory& memory) {
    const int lane = threadIdx.x % 32, warp = threadIdx.x / 32, in_team = blockIdx.x * kWarps + warp;
    const int row = lane % kNarrowRows, unit = in_team * 8 + lane / kNarrowRows;
    const int steps = order.steps + kBackward;
    Units units;
    units.Begin(sweep, team.weight_set, team.Row(row), unit);
    auto& staged = memory.stages[warp];
    const Stage stage(staged, sweep, order, team, in_team * 8, lane);
    const int item = Stage::IndexOf(row, lane / kNarrowRows);
    const Product product(sweep, team.weight_set, unit);

    // A warp regroups its factors into pieces of 16 bytes, of which several lanes get copies.
    constexpr int kAcross = 8 * Factors::kUnitBytes / 16, kPieces = kNarrowRows * kAcross;
    const ClusterExchange<Factors::kCapacity> exchange(reinterpret_cast<char*>(memory.factors), {},
                                                       kNarrowRows * kWidth * Factors::kUnitBytes, true);
    const int piece = lane % kPieces, copy = InRegister(lane / kPieces), from = InRegister(warp * kPieces + piece);
    const int to = InRegister(Factors::Offset(piece / kAcross, (in_team * kAcross + piece % kAcross) * 16));
    auto* const own = &memory.outboxes[0][0][0] + InRegister(warp * 32 + row * 8 + lane / kNarrowRows);
    auto send = [&](int n) {
      *own = FactorsOf(units);
      __syncwarp();
      exchange.template Broadcast<32 / kPieces, kBlocks>(n, copy, to,
                                                         reinterpret_cast<const uint4*>(memory.outboxes)[from]);
      exchange.Publish(n);
      __syncwarp();
    };
    stage.AwaitFirst();
    send(0);
#pragma unroll 2
    for (int n = 0; n < steps; ++n) {
      const auto input = Stage::Take(staged, n, item);
      stage.AwaitNext();
      exchange.Receive(n);
      const auto output = units.Advance(sweep, order.Time(n), input, product(memory.factors[n & 1]).at);
      send(n + 1);
      stage.Refill(n), stage.Flush(n - 1);
      Stage::Put(staged, n, item, output);
    }
    exchange.Receive(steps);  // No message may still be on its way when a block leaves.
    __syncwarp();
    if (!kBackward) stage.Flush(steps - 1);
    Finish(sweep, order, units);
  }
};

template <typename Kernel, Resources kGiven>
__global__ __launch_bounds__(Kernel::kThreads, 1) void NarrowSweep(const __grid_constant__ Sweep sweep,
                                                                   int first_team) {
  static_assert(Kernel::kResources == kGiven);
  extern __shared__ uint4 shared[];
  const TeamRows<Kernel::kRows> team(first_team, sweep.batch);
  const StepOrder order(sweep, team.weight_set, Kernel::kBackward,
                        LongestRow(sweep, team.weight_set, team.first, Kernel::kRows));
  Kernel::Run(sweep, team, order, *reinterpret_cast<typename Kernel::Memory*>(shared));
}

}  // namespace jax_cudnn::rnn
