// Sweeps for layers of middling width. A team serves 4 or 8 rows, and each of its blocks keeps the weights of its own
// units' gates on the chip. The blocks trade one message in a step. sweep.cuh has the words.
//
//   Gather    all of h --------> product with own gates' weights --> advance own units --> own h, to every block
//   Scatter   own gradients ---> product with own gates' weights --> terms, to each owner --> add up, and advance
//
// Gather runs forward, and its message is an all-gather of h. Each warp multiplies a slice of h by the gates of 8
// units, and after a barrier each thread adds up the terms of its own.
//
// Scatter runs backward, and its message is a reduce-scatter. A block makes a term of every unit's dh, and the unit's
// owner adds those in a fixed order. In 16 bits that moves half the bytes of gathering the gradients, and in float32 a
// quarter.
//
// A thread has one unit of one row. It stores its results, and fetches its inputs, while the message travels.
#pragma once

#include "_cuda/kernels/team.cuh"
#include "_rnn/kernels/transfer.cuh"

namespace jax_cudnn::rnn {

// As teams.py chose it.
struct Team {
  int blocks, rows;
  int units, warps;   // Of a block.
  int bands, chunks;  // Of a warp's weights (_cuda/kernels/product.cuh).
  int held;           // Its fragments that are in registers.
  int ahead;          // How many steps' inputs are prefetched.
  bool is_cluster;    // Otherwise the messages go through global memory.

  constexpr int Threads() const { return 32 * warps; }
  constexpr int Items() const { return units * rows; }
};

// Polling marks words of 32 bits, which would spoil a double.
template <Team kTeam, typename E, typename Code, int kCapacity>
using TeamExchange =
    Conditional<kTeam.is_cluster, ClusterExchange<kCapacity>,
                Conditional<kIsSame<E, double>, GridExchange<kCapacity>, PolledExchange<Code, kCapacity>>>;

// What a thread has in either pass. Those past the block's work items only multiply and move.
template <typename Units, Team kTeam>
struct ThreadState {
  using Stage = Staging<Units, kTeam.rows, kTeam.units, kTeam.Threads(), kTeam.ahead>;

  const TeamRows<kTeam.rows> team;
  const StepOrder order;
  const Stage stage;
  const int staged;
  const bool has_item = kTeam.Items() == kTeam.Threads() || threadIdx.x < kTeam.Items();
  Units units;

  __device__ ThreadState(const Sweep& sweep, const Teams& teams, typename Stage::Memory& memory, int row, int column)
      : team(teams.first, sweep.batch),
        order(sweep, team.weight_set, Units::kBackward, LongestRow(sweep, team.weight_set, team.first, kTeam.rows)),
        stage(memory, sweep, order, team, blockIdx.x * kTeam.units, threadIdx.x),
        staged(Stage::IndexOf(row, column)) {
    units.Begin(sweep, team.weight_set, team.first + row, blockIdx.x * kTeam.units + column);
  }
};

template <typename Units, Team kTeam>
struct Gather {
  using E = typename Units::E;
  static constexpr int kUnits = kTeam.units, kRows = kTeam.rows, kThreads = kTeam.Threads(), kItems = kTeam.Items();
  static constexpr int kChunkPieces = kRows * kChunkBytes / 16;  // With 4 rows, a tile has each twice.
  static constexpr int kUnitGroups = kUnits / 8, kSlices = kTeam.warps / kUnitGroups;
  static constexpr int kPitch = kUnits + 1;  // Of the sums' rows, padded against bank conflicts.
  static constexpr int kRowChunks =
      Most(kSlices * kTeam.chunks, CeilDiv(kTeam.blocks * kUnits * sizeof(E), kChunkBytes));
  using Exchange = TeamExchange<kTeam, E, FactorCode, kRowChunks * kChunkBytes * kRows>;
  using Weights = WarpWeights<E, kTeam.bands, kTeam.chunks, kTeam.held, kThreads>;
  using Stage = ThreadState<Units, kTeam>::Stage;
  static_assert(kTeam.bands == 2 && Units::kSums == 4);

  struct Memory {
    uint4 inbox[Exchange::kInboxBytes / 16];
    Sums<E> sums[kSlices * kRows * kPitch];
    E outbox[kItems];
    typename Stage::Memory stage;
  };
  static constexpr Resources kResources = {.threads = kThreads,
                                           .shared_bytes = sizeof(Memory) + Weights::kSharedBytes,
                                           .factor_bytes = kTeam.is_cluster ? 0 : kTeam.blocks * kItems * sizeof(E)};

  __device__ static void Run(const Sweep& sweep, const Teams& teams, Memory& memory) {
    const int lane = threadIdx.x % 32, warp = threadIdx.x / 32, item = InRegister(threadIdx.x % kItems);
    const int row = item / kUnits, column = item % kUnits;
    const int slice = warp / kUnitGroups, warp_unit = warp % kUnitGroups * 8 + lane / 4;
    ThreadState<Units, kTeam> own(sweep, teams, memory.stage, row, column);
    auto& [team, order, stage, staged, has_item, units] = own;

    Weights weights;  // A band's 16 outputs are two gates of the warp's 8 units.
    weights.Load(&memory + 1, [&](int band, unsigned depth) {
      const unsigned output = (blockIdx.x * kUnits + warp_unit) * 4 + 2 * band;
      return Units::Weights(sweep.w_hh, team.weight_set, output,
                            slice * kTeam.chunks * kChunkBytes / sizeof(E) + depth);
    });

    const Exchange exchange(reinterpret_cast<char*>(memory.inbox), teams, kTeam.blocks * sizeof memory.outbox, true);
    // Pieces are numbered in the message's order, so that a warp sends one unbroken stretch to one block.
    constexpr int kPiece = 16 / sizeof(E), kPieces = kItems / kPiece, kAcross = Gcd(kUnits / kPiece, kChunkBytes / 16);
    const int piece = threadIdx.x % kPieces, piece_row = piece / kAcross % kRows;
    const int piece_column = (piece / (kAcross * kRows) * kAcross + piece % kAcross) * kPiece;
    const int piece_from = InRegister(piece_row * kUnits + piece_column), copy = InRegister(threadIdx.x / kPieces);
    const int piece_to = InRegister(FactorOffset<kRows>(piece_row, (blockIdx.x * kUnits + piece_column) * sizeof(E)));
    auto broadcast = [&](int n) {
      if (has_item) memory.outbox[item] = FactorsOf(units).at[0];
      __syncthreads();
      const uint4 v = *reinterpret_cast<const uint4*>(&memory.outbox[piece_from]);
      exchange.template Broadcast<kThreads / kPieces, kTeam.blocks>(n, copy, piece_to, v);
      exchange.Publish(n);
    };
    stage.AwaitFirst();
    broadcast(0);

    const int first_factor = InRegister(slice * kTeam.chunks * kChunkPieces + lane % kChunkPieces),
              sum_from = InRegister(row * kPitch + column);
    const int sum_to = InRegister((slice * kRows + lane % 4 * 2) * kPitch + warp_unit);
    for (int n = 0; n < order.steps; ++n) {
      const auto input = Stage::Take(memory.stage, n, staged);
      stage.AwaitNext();
      exchange.Receive(n);
      const uint4* factors = reinterpret_cast<const uint4*>(exchange.Inbox(n)) + first_factor;
      Sums<E> low, high;
      weights.Multiply([&](int chunk) { return factors[chunk * kChunkPieces]; },
                       [&](int band, Sums<E> sums) { (band ? high : low) = sums; });
      if (lane % 4 < kRows / 2) {
        memory.sums[sum_to] = {low.x, low.z, high.x, high.z};
        memory.sums[sum_to + kPitch] = {low.y, low.w, high.y, high.w};
      }
      __syncthreads();

      typename Units::Output output;
      if (has_item) {
        Sums<E> sums = memory.sums[sum_from];
#pragma unroll
        for (int s = 1; s < kSlices; ++s) sums = sums + memory.sums[sum_from + s * kRows * kPitch];
        output = units.Advance(sweep, order.Time(n), input, {sums.x, sums.y, sums.z, sums.w});
      }
      broadcast(n + 1);
      stage.Refill(n), stage.Flush(n - 1);
      if (has_item) Stage::Put(memory.stage, n, staged, output);
    }
    exchange.Receive(order.steps);  // No message may still be on its way when a block leaves.
    __syncthreads();
    stage.Flush(order.steps - 1);
    if (has_item) Finish(sweep, order, units);
  }
};

template <typename Units, Team kTeam>
struct Scatter {
  using E = typename Units::E;
  using Real = typename Units::Real;
  static constexpr int kUnits = kTeam.units, kRows = kTeam.rows, kThreads = kTeam.Threads(), kItems = kTeam.Items();
  static constexpr int kChunkPieces = kRows * kChunkBytes / 16;  // With 4 rows, a tile has each twice.
  static constexpr int kSentBytes = kItems * sizeof(Real);       // What one block sends to another.
  static constexpr int kBuffers = kTeam.is_cluster ? 2 : 1;  // An exchange through global memory has its own barriers.
  using Exchange = TeamExchange<kTeam, E, TermCode, kTeam.blocks * kSentBytes>;
  using Weights = WarpWeights<E, kTeam.bands, kTeam.chunks, kTeam.held, kThreads>;
  using Stage = ThreadState<Units, kTeam>::Stage;
  static_assert(Units::kFactors == 4 && kTeam.chunks * kChunkBytes == kUnits * 4 * sizeof(E));
  static_assert(kTeam.warps * 16 % kUnits == 0);

  struct Memory {
    uint4 inbox[Exchange::kInboxBytes / 16];
    uint4 factors[kBuffers][kTeam.chunks * kChunkPieces];
    typename Stage::Memory stage;
  };
  static constexpr Resources kResources = {
      .threads = kThreads,
      .shared_bytes = sizeof(Memory) + Weights::kSharedBytes,
      .term_bytes = kTeam.is_cluster ? 0 : kTeam.blocks * kTeam.blocks * kSentBytes};

  // A piece of what a block sends holds two units of two rows. The order spares both sender and receiver bank
  // conflicts.
  __device__ static int PieceOffset(int unit_pair, int row_pair) {
    constexpr int kPairs = kRows / 2;
    return (unit_pair * kPairs + (row_pair ^ (unit_pair / (8 / kPairs) % kPairs))) * sizeof(Sums<E>);
  }

  __device__ static void Run(const Sweep& sweep, const Teams& teams, Memory& memory) {
    const int lane = threadIdx.x % 32, warp = threadIdx.x / 32, item = InRegister(threadIdx.x % kItems);
    const int row = item / (2 * kUnits) * 2 + item % 2, column = item / 2 % kUnits;
    ThreadState<Units, kTeam> own(sweep, teams, memory.stage, row, column);
    auto& [team, order, stage, staged, has_item, units] = own;

    auto band_unit = [&](int band) { return (band * kTeam.warps + warp) * 16 + lane / 4 * 2; };  // The first of two.
    Weights weights;  // From the block's gates to those two units.
    weights.Load(&memory + 1, [&](int band, unsigned depth) {
      return Units::Weights(sweep.w_hh, team.weight_set, band_unit(band), blockIdx.x * kUnits * 4 + depth);
    });

    const Exchange exchange(reinterpret_cast<char*>(memory.inbox), teams, kTeam.blocks * kSentBytes, false);
    const int own_term = InRegister(PieceOffset(column / 2, row / 2) + (column % 2 * 2 + row % 2) * sizeof(Real));
    const int own_factor = InRegister(FactorOffset<kRows>(row, column * sizeof(Pack<E, 4>))),
              first_factor = InRegister(lane % kChunkPieces);
    const int first_owner = InRegister(band_unit(0) / kUnits);
    const int term_to = InRegister(blockIdx.x * kSentBytes + PieceOffset(band_unit(0) % kUnits / 2, lane % 4));
    auto scatter = [&](int n) {
      uint4* const factors = memory.factors[n & (kBuffers - 1)];
      if (has_item) *reinterpret_cast<Pack<E, 4>*>(reinterpret_cast<char*>(factors) + own_factor) = FactorsOf(units);
      __syncthreads();
      weights.Multiply([&](int chunk) { return factors[chunk * kChunkPieces + first_factor]; },
                       [&](int band, Sums<E> terms) {
                         const int owner = first_owner + band * kTeam.warps * 16 / kUnits;
#pragma unroll
                         for (int i = 0; i < sizeof terms / 16; ++i) {
                           const uint4 piece = reinterpret_cast<const uint4*>(&terms)[i];
                           if (lane % 4 < kRows / 2) exchange.Send(n, owner, term_to + 16 * i, piece);
                         }
                       });
      exchange.Publish(n);
    };
    auto total = [&](int n) {
      constexpr int kChains = Least(kTeam.blocks, 4);
      const Real* terms = reinterpret_cast<const Real*>(exchange.Inbox(n) + own_term);
      Real sums[4] = {-0.f, -0.f, -0.f, -0.f};  // Adding these changes nothing, so the compiler drops them.
#pragma unroll
      for (int block = 0; block < kTeam.blocks; ++block) sums[block % kChains] += terms[block * kItems];
      return (sums[0] + sums[1]) + (sums[2] + sums[3]);
    };

    stage.AwaitFirst();
    __syncthreads();
    // The first step has no terms to wait for, and the one after the last sends none.
    for (int n = 0;; ++n) {
      const auto input = Stage::Take(memory.stage, n, staged);
      stage.AwaitNext();
      typename Units::Output output;
      if (n > 0) exchange.Receive(n - 1);
      if (has_item) output = units.Advance(sweep, order.Time(n), input, {n > 0 ? total(n - 1) : 0});
      if (n == order.steps) break;
      scatter(n);
      stage.Refill(n), stage.Flush(n - 1);
      if (has_item) Stage::Put(memory.stage, n, staged, output);
    }
    __syncthreads();
    stage.Flush(order.steps - 1);
    if (has_item) Finish(sweep, order, units);
  }
};

// The compiler keeps to registers for kResident blocks on a multiprocessor. Weights follow the `Memory`.
template <typename Kernel, int kResident, Resources kGiven>
__global__ __launch_bounds__(Kernel::kThreads, kResident) void TeamSweep(const __grid_constant__ Sweep sweep,
                                                                         const __grid_constant__ Teams teams) {
  static_assert(Kernel::kResources == kGiven);
  extern __shared__ uint4 shared[];
  Kernel::Run(sweep, teams, *reinterpret_cast<typename Kernel::Memory*>(shared));
}

}  // namespace jax_cudnn::rnn
