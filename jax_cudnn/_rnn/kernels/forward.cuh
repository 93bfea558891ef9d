// The forward sweep of every cell, divided among teams as seat.cuh says.
//
// A step's message is all of h. Each warp multiplies one slice of it by the four gates of 8 units, so a block reads
// the message only a few times. After one barrier each thread sums the slices for one unit of one row, advances the
// cell, and after another the block broadcasts its new h. Outputs are stored, and inputs fetched, while that message
// travels.
//
// Nothing is read past a row's length. There y is zero, and the residuals are left as they were.
#pragma once

#include "_rnn/kernels/seat.cuh"

namespace jax_cudnn::rnn {

template <typename S>
struct Forward {
  using E = typename S::E;
  using Mail = typename S::template Mail<FactorCode, S::kRowBytes * kTileRows>;
  static constexpr bool kSameMessageForAll = true;
  static constexpr int kUnitGroups = S::kUnits / 8, kSlices = kWarps / kUnitGroups;
  static constexpr int kChunks = S::kRowBytes / kChunkBytes / kSlices;  // of a warp
  static constexpr int kPiece = 16 / sizeof(E);                         // elements
  static constexpr int kPitch = S::kUnits + 1;  // of the sums' rows, padded against bank conflicts

  struct Tile {
    float4 sums[kSlices * kTileRows * kPitch];
    Gates<E> projections[S::kAhead][S::kCells];
    int clear[S::kAhead][S::kCells];
    alignas(16) E outbox[S::kCells];
  };

  static constexpr int MessageBytes(int blocks) { return blocks * S::kCells * sizeof(E); }

  __device__ static void Run(const Sweep& sweep, const Teams& teams, char* shared) {
    const int lane = threadIdx.x % 32, warp = threadIdx.x / 32, cell = Pin(Seat<S>::Cell());
    const int row = cell / S::kUnits, column = cell % S::kUnits;
    const int slice = warp / kUnitGroups, warp_unit = warp % kUnitGroups * 8 + lane / 4;
    const bool gated = IsGated(sweep.cell);
    Seat<S> seat(sweep, teams, row, column, /*backward=*/false);
    Tile* const tiles = reinterpret_cast<Tile*>(shared + S::kTiles * Mail::kInboxBytes);

    auto fetch = [&](int n, int ahead) {
#pragma unroll
      for (int slot = 0; slot < S::kSlots; ++slot) {
        if (seat.IsLive(slot, ahead)) {
          Tile& tile = tiles[seat.Tile(slot)];
          tile.projections[n & (S::kAhead - 1)][cell].Fetch(gated, sweep.input, seat.InSequence(slot, ahead));
          if (sweep.clear) StartCopy(tile.clear[n & (S::kAhead - 1)][cell], sweep.clear + seat.InSteps(slot, ahead));
        }
      }
      CommitCopies();
    };
    for (int n = 0; n < S::kAhead; ++n) fetch(n, n);

    WarpWeights<E, 2, kChunks> weights;  // A band's 16 outputs are two gates of the warp's 8 units.
    weights.Load([&](int band, int in_slice) {
      const int hidden = sweep.hidden, unit = blockIdx.x * S::kUnits + warp_unit;
      const int depth = slice * kChunks * 4 * kPiece + in_slice;
      const E* gates = static_cast<const E*>(sweep.weights) + (seat.weight_set * hidden + unit) * 4 * hidden + depth;
      return TwoOutputs<E>{gates + 2 * band * hidden, gates + (2 * band + 1) * hidden, unit < hidden && depth < hidden};
    });
    const float4* biases = reinterpret_cast<const float4*>(sweep.bias) + seat.weight_set * sweep.hidden;
    const float4 bias = seat.IsReal(0) ? biases[seat.unit] : float4{};
    float h[S::kSlots], c[S::kSlots];
#pragma unroll
    for (int slot = 0; slot < S::kSlots; ++slot) {
      h[slot] = seat.IsReal(slot) ? sweep.h0[seat.InState(slot)] : 0;
      c[slot] = seat.IsReal(slot) && sweep.c0 ? sweep.c0[seat.InState(slot)] : h[slot];
    }

    const Mail mail(shared, teams, MessageBytes(gridDim.x), kSameMessageForAll);
    // Pieces are numbered in the message's order, so that a warp sends one unbroken stretch to one block.
    constexpr int kPieces = S::kCells / kPiece, kAcross = Least(S::kUnits / kPiece, kChunkBytes / 16);
    const int piece = threadIdx.x % kPieces, piece_row = piece / kAcross % kTileRows;
    const int piece_column = (piece / (kAcross * kTileRows) * kAcross + piece % kAcross) * kPiece;
    const int piece_from = Pin(piece_row * S::kUnits + piece_column), copy = Pin(threadIdx.x / kPieces);
    const int piece_to = Pin(FactorOffset(piece_row, (blockIdx.x * S::kUnits + piece_column) * sizeof(E)));
    auto broadcast = [&](int n) {
#pragma unroll
      for (int slot = 0; slot < S::kSlots; ++slot) {
        if (seat.HasCells()) tiles[seat.Tile(slot)].outbox[cell] = Factor<E>(h[slot]);
      }
      __syncthreads();
#pragma unroll
      for (int tile = 0; tile < S::kTiles; ++tile) {
        const uint4 v = *reinterpret_cast<const uint4*>(&tiles[tile].outbox[piece_from]);
        mail.template Broadcast<kThreads / kPieces, S::kDepth / S::kUnits>(n, tile, copy, piece_to, v);
      }
      mail.Publish(n);
    };
    if (seat.steps > 0) broadcast(0);

    const int first_factor = Pin(slice * kChunks * 32 + lane), sum_from = Pin(row * kPitch + column);
    const int sum_to = Pin((slice * kTileRows + lane % 4 * 2) * kPitch + warp_unit);
    for (int n = 0; n < seat.steps; ++n) {
      AwaitCopies<S::kAhead - 1>();
      float4 from_x[S::kSlots] = {};
      bool clear[S::kSlots] = {};
#pragma unroll
      for (int slot = 0; slot < S::kSlots && seat.HasCells(); ++slot) {
        const Tile& tile = tiles[seat.Tile(slot)];
        from_x[slot] = bias + tile.projections[n & (S::kAhead - 1)][cell].Read(gated, seat.unit);
        clear[slot] = sweep.clear && tile.clear[n & (S::kAhead - 1)][cell];
      }

      mail.Receive(n);
#pragma unroll
      for (int tile = 0; tile < S::kTiles; ++tile) {
        const uint4* factors = reinterpret_cast<const uint4*>(mail.Inbox(n, tile)) + first_factor;
        float4 low, high;
        weights.Multiply([&](int k) { return factors[k * 32]; },
                         [&](int band, float4 sums) { (band ? high : low) = sums; });
        tiles[tile].sums[sum_to] = {low.x, low.z, high.x, high.z};
        tiles[tile].sums[sum_to + kPitch] = {low.y, low.w, high.y, high.w};
      }
      __syncthreads();

      Step<E> steps[S::kSlots];
      WithCell(sweep.cell, [&](Cell kind) {
#pragma unroll
        for (int slot = 0; slot < S::kSlots; ++slot) {
          // A GRU's third gate is x's alone and its fourth h's. The other's zero weights make NaN of an infinity.
          if (kind == Cell::kGru) from_x[slot].w = bias.w;
          float4 gates = from_x[slot];
#pragma unroll
          for (int s = 0; s < kSlices; ++s)
            gates = gates + tiles[seat.Tile(slot)].sums[sum_from + s * kTileRows * kPitch];
          if (kind == Cell::kGru) gates.z = from_x[slot].z;
          steps[slot].Advance(kind, clear[slot] ? from_x[slot] : gates, clear[slot] ? 0 : c[slot], sweep.clip);
          if (seat.IsLive(slot)) h[slot] = steps[slot].h, c[slot] = steps[slot].c;
        }
      });
      if (n + 1 < seat.steps) broadcast(n + 1);

#pragma unroll
      for (int slot = 0; slot < S::kSlots; ++slot) {
        if (seat.IsReal(slot))
          static_cast<E*>(sweep.output)[seat.InSequence(slot)] = E(seat.IsLive(slot) ? h[slot] : 0);
      }
      if (sweep.slopes) {
        WithCell(sweep.cell, [&](Cell kind) {
#pragma unroll
          for (int slot = 0; slot < S::kSlots; ++slot) {
            const Slopes slopes = steps[slot].Differentiate(kind, sweep.clip);
            const Carry<E> carry{{slopes.to_memory, slopes.forgotten}};
            const int64_t at = seat.InSequence(slot);
            if (seat.IsLive(slot)) Gates<E>::Store(IsGated(kind), sweep.slopes, at, slopes.gates);
            if (seat.IsLive(slot) && IsGated(kind)) static_cast<Carry<E>*>(sweep.carries)[at] = carry;
          }
        });
      }
      fetch(n, S::kAhead);
      seat.Advance();
    }

#pragma unroll
    for (int slot = 0; slot < S::kSlots; ++slot) {
      if (!seat.IsReal(slot)) break;
      sweep.h1[seat.InState(slot)] = h[slot];
      if (sweep.c1) sweep.c1[seat.InState(slot)] = c[slot];
#pragma unroll 1
      for (int t = seat.steps; t < sweep.steps; ++t) static_cast<E*>(sweep.output)[seat.InSequenceAt(slot, t)] = E(0.f);
    }
  }
};

template <typename S, typename R>
__global__ __launch_bounds__(kThreads,
                             R::kBlocksPerMultiprocessor) void ForwardSweep(const __grid_constant__ Sweep sweep,
                                                                            const __grid_constant__ Teams teams) {
  static_assert(R::template kSuit<Forward<S>, S>);
  extern __shared__ uint4 shared[];
  Forward<S>::Run(sweep, teams, reinterpret_cast<char*>(shared));
}

}  // namespace jax_cudnn::rnn
