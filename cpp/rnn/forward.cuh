// The forward sweep of every cell, divided among teams as team.cuh says.
//
// A step's message is all of h. Each warp multiplies one slice of it by the four gates of 8 units, so a block reads
// the message only a few times. After one barrier each thread sums the slices for one unit of one row, advances the
// cell, and its warp broadcasts the new h. Outputs are stored, and inputs fetched, while that message travels.
//
// Nothing is read past a row's length. There y is zero, and the residuals are left as they were.
#pragma once

#include "rnn/exchange.cuh"

namespace jax_cudnn::rnn {

template <typename S>
struct Forward {
  using E = typename S::E;
  using Mail = Exchange<S, S::kRowBytes * kTileRows>;
  static constexpr bool kSameMessageForAll = true;
  static constexpr int kUnitGroups = S::kUnits / 8, kSlices = kWarps / kUnitGroups;
  static constexpr int kChunks = S::kRowBytes / kChunkBytes / kSlices;  // of a warp
  static constexpr int kPiece = 16 / sizeof(E);                         // elements

  struct Tile {
    float4 sums[S::kBuffers][kSlices][kTileRows][S::kUnits + 1];  // Padded against bank conflicts.
    Gates<E> projections[S::kAhead][S::kCells];
    int clear[S::kAhead][S::kCells];
    alignas(16) E outbox[S::kBuffers][S::kCells];
  };

  __host__ __device__ static int MessageBytes(int blocks) { return blocks * S::kCells * sizeof(E); }

  __device__ static void Run(const Sweep& sweep, const Teams& teams, char* shared) {
    const int lane = threadIdx.x % 32, warp = threadIdx.x / 32, cell = Seat<S>::Cell();
    const int row = cell / S::kUnits, column = cell % S::kUnits;
    const int slice = warp / kUnitGroups, warp_unit = warp % kUnitGroups * 8 + lane / 4;
    const bool gated = IsGated(sweep.cell);
    const Seat<S> seat(sweep, teams, row, column);
    Tile* const tiles = reinterpret_cast<Tile*>(shared + teams.tiles * Mail::kInboxBytes);
    auto time = [&](int n) { return seat.reverse ? seat.steps - 1 - n : n; };

    auto fetch = [&](int n) {
#pragma unroll
      for (int slot = 0; slot < S::kSlots; ++slot) {
        if (const int t = time(n); unsigned(t) < unsigned(seat.length[slot])) {
          Tile& tile = tiles[seat.Tile(slot)];
          tile.projections[n & (S::kAhead - 1)][cell].Fetch(gated, sweep.in, seat.InSequence(slot, t));
          if (sweep.clear) Prefetch(tile.clear[n & (S::kAhead - 1)][cell], sweep.clear + seat.InSteps(slot, t));
        }
      }
      __pipeline_commit();
    };
    for (int n = 0; n < S::kAhead; ++n) fetch(n);

    Fragment<E> weights[kChunks][2];
    LoadWeights(sweep, seat.weight_set, blockIdx.x * S::kUnits + warp_unit, slice, weights);
    const float4* biases = reinterpret_cast<const float4*>(sweep.bias) + seat.weight_set * sweep.hidden;
    const float4 bias = seat.IsReal(0) ? biases[seat.unit] : float4{};
    float h[S::kSlots], c[S::kSlots];
#pragma unroll
    for (int slot = 0; slot < S::kSlots; ++slot) {
      h[slot] = seat.IsReal(slot) ? sweep.h0[seat.InState(slot)] : 0;
      c[slot] = seat.IsReal(slot) && sweep.c0 ? sweep.c0[seat.InState(slot)] : h[slot];
    }

    const Mail mail(shared, teams, seat.tiles, MessageBytes(gridDim.x), kSameMessageForAll);
    constexpr int kPieces = 32 / kPiece;  // of a warp
    const int piece = cell - lane + lane % kPieces * kPiece;
    const int piece_offset = FactorOffset(piece / S::kUnits, (blockIdx.x * S::kUnits + piece % S::kUnits) * sizeof(E));
    auto broadcast = [&](int n, int slot) {
      E* outbox = tiles[seat.Tile(slot)].outbox[n & (S::kBuffers - 1)];
      outbox[cell] = Factor<E>(h[slot]);
      __syncwarp();
      const uint4 value = *reinterpret_cast<const uint4*>(outbox + piece);
      mail.template Broadcast<kPiece, S::kDepth / S::kUnits>(n, seat.Tile(slot), lane / kPieces, piece_offset, value);
    };
    if (seat.steps > 0) {
#pragma unroll
      for (int slot = 0; slot < S::kSlots; ++slot) {
        if (seat.IsUsed(slot)) broadcast(0, slot);
      }
      mail.Publish(0);
    }

    for (int n = 0; n < seat.steps; ++n) {
      const int t = time(n), buffer = n & (S::kBuffers - 1);
      const bool has_next = n + 1 < seat.steps;
      __pipeline_wait_prior(S::kAhead - 1);
      float4 from_x[S::kSlots];
      bool clear[S::kSlots];
#pragma unroll
      for (int slot = 0; slot < S::kSlots; ++slot) {
        if (!seat.IsUsed(slot)) break;
        const Tile& tile = tiles[seat.Tile(slot)];
        from_x[slot] = bias + tile.projections[n & (S::kAhead - 1)][cell].Read(gated, seat.unit);
        clear[slot] = sweep.clear && tile.clear[n & (S::kAhead - 1)][cell];
      }

      mail.Receive(n);
#pragma unroll 1
      for (int tile = 0; tile < seat.tiles; ++tile) {
        const uint4* factors = reinterpret_cast<const uint4*>(mail.Inbox(n, tile)) + slice * kChunks * 32 + lane;
        float4 sums[2][2] = {};
#pragma unroll
        for (int k = 0; k < kChunks; ++k) {
          const uint4 factor = factors[k * 32];
          weights[k][0].MultiplyAdd(factor, sums[0]);
          weights[k][1].MultiplyAdd(factor, sums[1]);
        }
        const float4 low = sums[0][0] + sums[0][1], high = sums[1][0] + sums[1][1];
        tiles[tile].sums[buffer][slice][lane % 4 * 2][warp_unit] = {low.x, low.z, high.x, high.z};
        tiles[tile].sums[buffer][slice][lane % 4 * 2 + 1][warp_unit] = {low.y, low.w, high.y, high.w};
      }
      __syncthreads();

      Step<E> steps[S::kSlots];
#pragma unroll
      for (int slot = 0; slot < S::kSlots; ++slot) {
        if (!seat.IsUsed(slot)) break;
        float4 gates = from_x[slot];
#pragma unroll
        for (int s = 0; s < kSlices; ++s) gates = gates + tiles[seat.Tile(slot)].sums[buffer][s][row][column];
        steps[slot].Advance(sweep.cell, clear[slot] ? from_x[slot] : gates, clear[slot] ? 0 : c[slot], sweep.clip);
        if (t < seat.length[slot]) h[slot] = steps[slot].h, c[slot] = steps[slot].c;
        if (has_next) broadcast(n + 1, slot);
      }
      if (has_next) mail.Publish(n + 1);

#pragma unroll
      for (int slot = 0; slot < S::kSlots; ++slot) {
        if (!seat.IsReal(slot)) break;
        const int64_t at = seat.InSequence(slot, t);
        static_cast<E*>(sweep.out)[at] = E(t < seat.length[slot] ? h[slot] : 0);
        if (sweep.slopes && t < seat.length[slot]) {
          const Slopes slopes = steps[slot].Differentiate(sweep.cell, sweep.clip);
          Gates<E>::Store(gated, sweep.slopes, at, slopes.gates);
          if (gated) static_cast<Carry<E>*>(sweep.carries)[at] = {{slopes.to_memory, slopes.forgotten}};
        }
      }
      fetch(n + S::kAhead);
    }

#pragma unroll
    for (int slot = 0; slot < S::kSlots; ++slot) {
      if (!seat.IsReal(slot)) break;
      sweep.h1[seat.InState(slot)] = h[slot];
      if (sweep.c1) sweep.c1[seat.InState(slot)] = c[slot];
#pragma unroll 1
      for (int t = seat.steps; t < sweep.steps; ++t) static_cast<E*>(sweep.out)[seat.InSequence(slot, t)] = E(0.f);
    }
  }

  // Each Fragment's 16 outputs are two gates of the warp's 8 units.
  __device__ static void LoadWeights(const Sweep& sweep, int64_t set, int unit, int slice,
                                     Fragment<E> (&weights)[kChunks][2]) {
    const int hidden = sweep.hidden;
    const E* gates = static_cast<const E*>(sweep.weights) + (set * hidden + unit) * 4 * hidden;
#pragma unroll
    for (int k = 0; k < kChunks; ++k) {
      const int depth = ((slice * kChunks + k) * 4 + threadIdx.x % 4) * kPiece;
      auto gate = [&](int g) { return gates + g * hidden + depth; };
      weights[k][0].Load(unit < hidden && depth < hidden, gate(0), gate(1));
      weights[k][1].Load(unit < hidden && depth < hidden, gate(2), gate(3));
    }
  }
};

}  // namespace jax_cudnn::rnn
