// A thread's place in a sweep, within a team as _cuda/kernels/team.cuh describes it.
//
// A team serves one, two or four tiles of 8 rows, in one direction of one group, and stops at its longest row. A block
// keeps at most 128 KB of w_hh. The blocks trade one message a step, so a step needs no launch and reads no weights.
// A plain RNN's weights and bias are padded to four gates.
#pragma once

#include "_cuda/kernels/async_copy.cuh"
#include "_cuda/kernels/team.cuh"
#include "_rnn/kernels/cells.cuh"

namespace jax_cudnn::rnn {

// A kernel variant, as teams.py chose it. It takes any H up to kDepth: zero weights fill the rest.
template <typename Element, int kDepthValue, int kUnitsValue, int kTilesValue, int kAheadValue, bool kClusteredValue>
struct Shape {
  using E = Element;
  static constexpr int kDepth = kDepthValue;
  static constexpr int kUnits = kUnitsValue;  // of a block
  static constexpr int kTiles = kTilesValue;  // of a team
  static constexpr int kAhead = kAheadValue;  // steps prefetched
  static constexpr bool kClustered = kClusteredValue;
  static constexpr Link kLink = kClustered ? Link::kCluster : Link::kGrid;
  static_assert(kTiles == 1 || !kClustered);
  template <typename Code, int kCapacity>
  using Mail =
      Conditional<kClustered || (kTiles > 1), Exchange<kLink, kCapacity, kTiles>, PolledExchange<Code, kCapacity>>;
  static constexpr int kRowBytes = kDepth * sizeof(E);
  static constexpr int kCells = kUnits * kTileRows;                           // of a block's tile
  static constexpr int kSlots = (kTiles * kCells + kThreads - 1) / kThreads;  // cells of a thread
};

// A thread's share of its team's work: one unit of one row in each of its slots' tiles.
template <typename S>
struct Seat {
  int unit, steps;
  int64_t weight_set;  // Among the G * D.

  __device__ Seat(const Sweep& sweep, const Teams& teams, int row_in_tile, int unit_in_block, bool backward) {
    const TeamRows<S::kTiles * kTileRows> team(teams.first, sweep.batch);
    const int first_row = team.first, row_count = min(S::kTiles * kTileRows, sweep.batch - first_row);
    weight_set = team.weight_set;
    const int direction = weight_set % sweep.directions;
    const int64_t base = weight_set / sweep.directions * sweep.batch + first_row;
    unit = blockIdx.x * S::kUnits + unit_in_block;
    auto length_of = [&](int row) { return row < row_count ? min(max(sweep.lengths[base + row], 0), sweep.steps) : 0; };
    steps = __reduce_max_sync(~0u, length_of(threadIdx.x % 32));
    const int row = threadIdx.x / S::kCells * kTileRows + row_in_tile;
    rows_left_ = unit < sweep.hidden ? row_count - row : 0;
    state_ = ((base + row) * sweep.directions + direction) * sweep.hidden + unit;
    state_stride_ = kSlotRows * sweep.directions * sweep.hidden;
    stride_ = (sweep.reverse || direction) != backward ? -1 : 1;
    time_ = stride_ < 0 ? steps - 1 : 0;
    step_ = ((base + row) * sweep.steps + time_) * sweep.directions + direction;
    element_ = step_ * sweep.hidden + unit;
    step_stride_ = stride_ * sweep.directions, element_stride_ = step_stride_ * sweep.hidden;
    slot_steps_ = int64_t{kSlotRows} * sweep.steps * sweep.directions, slot_elements_ = slot_steps_ * sweep.hidden;
#pragma unroll
    for (int slot = 0; slot < S::kSlots; ++slot) length_[slot] = IsReal(slot) ? length_of(row + slot * kSlotRows) : 0;
  }

  __device__ static int Cell() { return threadIdx.x % S::kCells; }
  __device__ static int Tile(int slot) { return (slot * kThreads + threadIdx.x % kThreads) / S::kCells % S::kTiles; }
  // False in the warps that narrow tiles leave without a cell.
  __device__ static bool HasCells() { return S::kTiles * S::kCells >= kThreads || threadIdx.x < S::kTiles * S::kCells; }
  // False where a tile or a block overhangs the arrays.
  __device__ bool IsReal(int slot) const { return slot * kSlotRows < rows_left_; }
  __device__ int64_t InState(int slot) const { return state_ + slot * state_stride_; }  // [G, B, D, H]

  // The seat moves through time. These describe the step that lies `ahead` of it.
  __device__ bool IsLive(int slot, int ahead = 0) const { return unsigned(time_ + ahead * stride_) < length_[slot]; }
  __device__ int64_t InSteps(int slot, int ahead) const {  // [G, B, T, D]
    return step_ + slot * slot_steps_ + ahead * step_stride_;
  }
  __device__ int64_t InSequence(int slot, int ahead = 0) const {  // [G, B, T, D, H]
    return element_ + slot * slot_elements_ + ahead * element_stride_;
  }
  __device__ int64_t InSequenceAt(int slot, int t) const {
    return InSequence(slot) + int64_t{(t - time_) * stride_} * element_stride_;
  }
  __device__ void Advance() { time_ += stride_, step_ += step_stride_, element_ += element_stride_; }

 private:
  static constexpr int kSlotRows = kThreads / S::kUnits;
  unsigned length_[S::kSlots];
  int rows_left_, time_, stride_, state_stride_, step_stride_, element_stride_;
  int64_t state_, step_, element_, slot_steps_, slot_elements_;
};

// Inputs are fetched a few steps ahead into shared memory, each thread its own. Prefetching into registers would
// stall every step, because a wait for the oldest load also waits for the newest.
//
// An asynchronous copy moves at least four bytes, so a 16-bit element comes with its neighbour.
template <typename E>
using Word = Pack<E, 4 / sizeof(E)>;

template <typename E>
__device__ void PrefetchElement(Word<E>& slot, const void* array, int64_t index) {
  StartCopy(slot, static_cast<const Word<E>*>(array) + (kIsWide<E> ? index : index >> 1));
}

template <typename E>
__device__ float ElementOf(const Word<E>& slot, int unit) {
  return slot.at[kIsWide<E> ? 0 : unit & 1];
}

// A unit's gates, of which a plain RNN has only the first.
template <typename E>
union Gates {
  Pack<E, 4> four;
  Word<E> one;

  __device__ void Fetch(bool gated, const void* array, int64_t index) {
    gated ? StartCopy(four, static_cast<const Pack<E, 4>*>(array) + index) : PrefetchElement<E>(one, array, index);
  }
  __device__ float4 Read(bool gated, int unit) const {
    if (!gated) return {ElementOf<E>(one, unit), 0, 0, 0};
    const Pack<E, 4> v = four;
    return {v.at[0], v.at[1], v.at[2], v.at[3]};
  }
  __device__ static void Store(bool gated, void* array, int64_t index, float4 value) {
    if (gated) {
      static_cast<Pack<E, 4>*>(array)[index] = PackGates<E>(value);
    } else {
      static_cast<E*>(array)[index] = E(value.x);
    }
  }
};

// What teams.py sets aside for a kernel. The compiler keeps to registers for kBlocks blocks on a multiprocessor.
template <int kBlockThreads, int kBlocks, int kSharedBytes, int kPartBytes, int kTeamCounterBytes>
struct Resources {
  static constexpr int kBlocksPerMultiprocessor = kBlocks;

  template <typename Pass, typename S>
  static constexpr bool kSuit =
      kBlockThreads == kThreads && kTeamCounterBytes == kCounterBytes && kPartBytes == Pass::MessageBytes(1) &&
      kSharedBytes == S::kTiles * (Pass::Mail::kInboxBytes + sizeof(typename Pass::Tile));
};

}  // namespace jax_cudnn::rnn
