// The backward sweep of every cell, divided among teams as seat.cuh says.
//
// Each thread turns the dh of one unit and row into its gates' gradients, using the slopes that the forward sweep
// saved. After one barrier, the warps multiply the block's gate gradients by its slice of w_hh. That gives a part of
// every unit's next dh, and each part goes to the unit's owner, which sums them in a fixed order. In 16 bits this
// moves half the bytes of gathering all gate gradients everywhere, and in float32 a quarter.
//
// Nothing is read past a row's length. There the gradient is zero.
#pragma once

#include "_rnn/kernels/seat.cuh"

namespace jax_cudnn::rnn {

template <typename S>
struct Backward {
  using E = typename S::E;
  static constexpr int kMaxBlocks = S::kDepth / S::kUnits, kPartBytes = S::kCells * sizeof(float);
  using Mail = typename S::template Mail<TermCode, kMaxBlocks * kPartBytes>;
  static constexpr bool kSameMessageForAll = false;
  static constexpr int kChunks = S::kUnits * sizeof(Pack<E, 4>) / kChunkBytes;
  static constexpr int kBands = S::kDepth / 16 / kWarps;  // A warp's bands of 16 units.
  static constexpr int kBuffers = S::kClustered ? 2 : 1;  // An exchange through global memory has its own barriers.

  struct Tile {
    uint4 factors[kBuffers][kChunks * 32];
    Gates<E> slopes[S::kAhead][S::kCells];
    Carry<E> carries[S::kAhead][S::kCells];
    Word<E> dy[S::kAhead][S::kCells];
    int clear[S::kAhead][S::kCells];
  };

  static constexpr int MessageBytes(int blocks) { return blocks * kPartBytes; }

  // A piece of a part holds two units of two rows. The order spares both sender and receiver bank conflicts.
  __device__ static int PieceOffset(int unit_pair, int row_pair) {
    return (unit_pair * 4 + (row_pair ^ (unit_pair / 2 % 4))) * 16;
  }

  __device__ static void Run(const Sweep& sweep, const Teams& teams, char* shared) {
    const int lane = threadIdx.x % 32, warp = threadIdx.x / 32, cell = Pin(Seat<S>::Cell());
    const int row = cell / (2 * S::kUnits) * 2 + cell % 2, column = cell / 2 % S::kUnits;
    const bool gated = IsGated(sweep.cell);
    Seat<S> seat(sweep, teams, row, column, /*backward=*/true);
    Tile* const tiles = reinterpret_cast<Tile*>(shared + S::kTiles * Mail::kInboxBytes);

    auto fetch = [&](int n, int ahead) {
#pragma unroll
      for (int slot = 0; slot < S::kSlots; ++slot) {
        if (seat.IsLive(slot, ahead)) {
          Tile& tile = tiles[seat.Tile(slot)];
          const int ring = n & (S::kAhead - 1);
          const int64_t at = seat.InSequence(slot, ahead);
          PrefetchElement<E>(tile.dy[ring][cell], sweep.input, at);
          tile.slopes[ring][cell].Fetch(gated, sweep.slopes, at);
          if (gated) StartCopy(tile.carries[ring][cell], static_cast<const Carry<E>*>(sweep.carries) + at);
          if (sweep.clear) StartCopy(tile.clear[ring][cell], sweep.clear + seat.InSteps(slot, ahead));
        }
      }
      CommitCopies();
    };
    for (int n = 0; n < S::kAhead; ++n) fetch(n, n);

    auto band_unit = [&](int band) { return (band * kWarps + warp) * 16 + lane / 4 * 2; };  // The first of two.
    WarpWeights<E, kBands, kChunks> weights;  // From those two units to the block's gates.
    weights.Load([&](int band, int depth) {
      const int gates = 4 * sweep.hidden, gate = blockIdx.x * S::kUnits * 4 + depth, unit = band_unit(band);
      const E* upper = static_cast<const E*>(sweep.weights) + (seat.weight_set * sweep.hidden + unit) * gates + gate;
      return TwoOutputs<E>{upper, upper + gates, unit < sweep.hidden && gate < gates};
    });
    float dh[S::kSlots], dc[S::kSlots];
#pragma unroll
    for (int slot = 0; slot < S::kSlots; ++slot) {
      dh[slot] = seat.IsReal(slot) ? sweep.h0[seat.InState(slot)] : 0;
      dc[slot] = seat.IsReal(slot) && sweep.c0 ? sweep.c0[seat.InState(slot)] : 0;
    }

    const Mail mail(shared, teams, MessageBytes(gridDim.x), kSameMessageForAll);
    const int own_part = Pin(PieceOffset(column / 2, row / 2) + (column % 2 * 2 + row % 2) * sizeof(float));
    const int own_factor = Pin(FactorOffset(row, column * sizeof(Pack<E, 4>))), first_factor = Pin(lane);
    const int first_owner = Pin(band_unit(0) / S::kUnits);
    const int part_to = Pin(blockIdx.x * kPartBytes + PieceOffset(band_unit(0) % S::kUnits / 2, lane % 4));
    auto gather = [&](int n, int slot) {
      const float* parts = reinterpret_cast<const float*>(mail.Inbox(n, seat.Tile(slot)) + own_part);
      float sums[4];
#pragma unroll
      for (int block = 0; block < kMaxBlocks; ++block) {
        sums[block % 4] = block < 4 ? parts[block * S::kCells] : sums[block % 4] + parts[block * S::kCells];
      }
      return (sums[0] + sums[1]) + (sums[2] + sums[3]);
    };

    for (int n = 0; n < seat.steps; ++n) {
      const int buffer = n & (kBuffers - 1);
      AwaitCopies<S::kAhead - 1>();
      Slopes slopes[S::kSlots] = {};
      bool clear[S::kSlots] = {};
#pragma unroll
      for (int slot = 0; slot < S::kSlots && seat.HasCells(); ++slot) {
        const Tile& tile = tiles[seat.Tile(slot)];
        const int ring = n & (S::kAhead - 1);
        const Carry<E> carry = tile.carries[ring][cell];
        slopes[slot] = {tile.slopes[ring][cell].Read(gated, seat.unit), gated ? float(carry.at[0]) : 1,
                        gated ? float(carry.at[1]) : 1};
        clear[slot] = sweep.clear && tile.clear[ring][cell];
        if (seat.IsLive(slot)) dh[slot] += ElementOf<E>(tile.dy[ring][cell], seat.unit);
      }

      if (n > 0) mail.Receive(n - 1);
      float4 dgates[S::kSlots];
#pragma unroll
      for (int slot = 0; slot < S::kSlots; ++slot) {
        const bool live = seat.IsLive(slot);
        const float to_h = n > 0 ? dh[slot] + gather(n - 1, slot) : dh[slot];
        const float to_c = fmaf(to_h, slopes[slot].to_memory, dc[slot]), to_last = sweep.c0 ? to_h : to_c;
        const float4 s = slopes[slot].gates;
        dgates[slot] = live ? float4{to_c * s.x, to_c * s.y, to_c * s.z, to_last * s.w} : float4{};
        const float4 d = clear[slot] ? float4{} : dgates[slot];
        char* factors = reinterpret_cast<char*>(tiles[seat.Tile(slot)].factors[buffer]);
        if (seat.HasCells())
          *reinterpret_cast<Pack<E, 4>*>(factors + own_factor) = {
              {Factor<E>(d.x), Factor<E>(d.y), Factor<E>(d.z), Factor<E>(d.w)}};
        dh[slot] = live ? 0 : to_h;
        if (live) dc[slot] = clear[slot] ? 0 : fmaf(-to_c, slopes[slot].forgotten, to_c);
      }
      __syncthreads();

#pragma unroll
      for (int tile = 0; tile < S::kTiles; ++tile) {
        auto factor_of = [&](int k) { return tiles[tile].factors[buffer][k * 32 + first_factor]; };
        weights.Multiply(factor_of, [&](int band, float4 part) {
          const int owner = first_owner + band * kWarps * 16 / S::kUnits;
          mail.Send(n, tile, owner, part_to, reinterpret_cast<const uint4&>(part));
        });
      }
      mail.Publish(n);

#pragma unroll
      for (int slot = 0; slot < S::kSlots; ++slot) {
        if (seat.IsReal(slot)) Gates<E>::Store(gated, sweep.output, seat.InSequence(slot), dgates[slot]);
      }
      fetch(n, S::kAhead);
      seat.Advance();
    }

    if (seat.steps > 0) mail.Receive(seat.steps - 1);
#pragma unroll
    for (int slot = 0; slot < S::kSlots; ++slot) {
      if (!seat.IsReal(slot)) break;
      const float to_h = seat.steps > 0 ? dh[slot] + gather(seat.steps - 1, slot) : dh[slot];
      sweep.h1[seat.InState(slot)] = sweep.c1 ? to_h : to_h + dc[slot];
      if (sweep.c1) sweep.c1[seat.InState(slot)] = dc[slot];
#pragma unroll 1
      for (int t = seat.steps; t < sweep.steps; ++t)
        Gates<E>::Store(gated, sweep.output, seat.InSequenceAt(slot, t), {});
    }
  }
};

template <typename S, typename R>
__global__ __launch_bounds__(kThreads,
                             R::kBlocksPerMultiprocessor) void BackwardSweep(const __grid_constant__ Sweep sweep,
                                                                             const __grid_constant__ Teams teams) {
  static_assert(R::template kSuit<Backward<S>, S>);
  extern __shared__ uint4 shared[];
  Backward<S>::Run(sweep, teams, reinterpret_cast<char*>(shared));
}

}  // namespace jax_cudnn::rnn
