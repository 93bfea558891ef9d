// Moves a step's Input and Results (passes.cuh) between the sweep's arrays and the threads that have the units.
//
// A thread with several neighbouring units moves its own. Lone elements would take too many instructions that way, each
// of which touches many cache lines, so threads that have one unit each go through a Staging.
#pragma once

#include "_cuda/kernels/async_copy.cuh"
#include "_rnn/kernels/passes.cuh"

namespace jax_cudnn::rnn {

template <typename Units>
__device__ auto* Elements(Part part, const Units& units, StepIndex index) {
  using E = typename Units::E;
  E* const first = static_cast<E*>(const_cast<void*>(part.array)) + units.indexer.Unit();
  E* const own = AtStep(first, index.flat, part.parts * Units::kHidden * sizeof(E)) + part.index * Units::kHidden;
  return reinterpret_cast<Pack<E, Units::kCount>*>(own);
}

template <typename Units>
__device__ typename Units::Input Fetch(const Sweep& sweep, const Units& units, int time) {
  const StepIndex index = units.indexer.At(sweep, time);
  typename Units::Input input;
#pragma unroll
  for (int i = 0; i < Units::kInputs; ++i) input.parts[i] = *Elements(Units::InputPart(sweep, i), units, index);
  input.clear = Units::kClears ? sweep.clear[index.flat] : 0;
  return input;
}

// Starts to bring what Fetch will read into the L2 cache.
template <typename Units>
__device__ void Prefetch(const Sweep& sweep, const Units& units, int time) {
#pragma unroll
  for (int i = 0; i < Units::kInputs; ++i) {
    const void* at = Elements(Units::InputPart(sweep, i), units, units.indexer.At(sweep, time));
    asm volatile("prefetch.global.L2 [%0];" ::"l"(at));
  }
}

template <typename Units>
__device__ void Store(const Sweep& sweep, const Units& units, int time, const typename Units::Results& results) {
  const StepIndex index = units.indexer.At(sweep, time);
#pragma unroll
  for (int i = 0; i < Units::kResults; ++i) {
    auto* const to = Elements(Units::ResultPart(sweep, i), units, index);
    if (index.exists) *to = results.parts[i];
  }
}

// Writes zeros past a team's longest row, and the last state.
template <typename Units>
__device__ void Finish(const Sweep& sweep, const StepOrder& order, Units& units) {
#pragma unroll 1
  for (int time = order.steps; time < sweep.steps; ++time) Store(sweep, units, time, {});
  units.End(sweep);
}

// Shared memory through which kMovers threads move a tile of kRows by kUnits, in pieces of 16 bytes. It prefetches the
// inputs of kAhead steps with cp.async, and holds the results of two. The movers and the units' threads must meet at a
// barrier once in each step n:
//
//   units    Take(n)       |  Put(n)                    Put(n) may also come before the barrier,
//   movers   AwaitNext()   |  Refill(n), Flush(n - 1)   and Flush(n) then after it.
template <typename Units, int kRows, int kUnits, int kMovers, int kAhead>
class Staging {
  using E = typename Units::E;
  static constexpr int kPiece = 16 / sizeof(E), kAcross = kUnits / kPiece, kPartPieces = kRows * kAcross;
  static constexpr int kPartsAtOnce = kMovers / kPartPieces;
  static constexpr int kPitch = kUnits + (kUnits > 8 ? 8 : 0);  // Padded against bank conflicts.
  static_assert(Units::kCount == 1 && kMovers % kPartPieces == 0);

 public:
  struct Memory {
    alignas(16) E inputs[kAhead][Units::kInputs][kRows][kPitch];
    E results[2][Units::kResults][kRows][kPitch];
    int clear[kAhead][kRows];
  };

  // A thread's own row and unit within the tile, as one number.
  __device__ static int IndexOf(int row, int unit) { return InRegister(row * kPitch + unit); }

  __device__ static typename Units::Input Take(const Memory& memory, unsigned n, int item) {
    typename Units::Input input;
#pragma unroll
    for (int i = 0; i < Units::kInputs; ++i) input.parts[i].at[0] = (&memory.inputs[n % kAhead][i][0][0])[item];
    input.clear = Units::kClears ? memory.clear[n % kAhead][item / kPitch] : 0;
    return input;
  }

  __device__ static void Put(Memory& memory, unsigned n, int item, const typename Units::Output& output) {
    const typename Units::Results results = Units::ResultsOf(output);
#pragma unroll
    for (int i = 0; i < Units::kResults; ++i) (&memory.results[n % 2][i][0][0])[item] = results.parts[i].at[0];
  }

  // Makes a thread mover number `mover`. It starts to fetch the first steps, and must AwaitFirst before a barrier.
  __device__ Staging(Memory& memory, const Sweep& sweep, const StepOrder& order, const auto& team, int first_unit,
                     int mover)
      : memory_(memory), sweep_(sweep), order_(order), part_(mover / kPartPieces), row_(mover / kAcross % kRows) {
    const int column = mover % kAcross * kPiece;
    indexer_ = {sweep, team.weight_set, team.Row(row_), first_unit + column};
    own_ = InRegister((part_ * kRows + row_) * kPitch + column);
    copies_clear_ = Units::kClears && part_ == 0 && column == 0;
    Locate(inputs_, Units::kInputs, [&](int i) { return Units::InputPart(sweep, i); });
    Locate(results_, Units::kResults, [&](int i) { return Units::ResultPart(sweep, i); });
#pragma unroll
    for (int n = -kAhead; n < 0; ++n) Refill(n);
  }
  __device__ ~Staging() { AwaitCopies<0>(); }

  __device__ void AwaitFirst() const { AwaitCopies<kAhead - 1>(); }
  __device__ void AwaitNext() const { AwaitCopies<kAhead - 2>(); }

  // Gives the room of step n to a later one.
  __device__ void Refill(int n) const {
    const StepIndex index = indexer_.At(sweep_, order_.Time(n + kAhead));
    const unsigned slot = unsigned(n) % kAhead;
    Move<Units::kInputs>(inputs_, &memory_.inputs[slot][0][0][0], index,
                         [](uint4& staged, const uint4* in_array) { StartCopy(staged, in_array); });
    if (copies_clear_ && index.exists) StartCopy(memory_.clear[slot][row_], sweep_.clear + index.flat);
    CommitCopies();
  }

  __device__ void Flush(int n) const {
    StepIndex index = indexer_.At(sweep_, order_.Time(n));
    index.exists &= n >= 0;
    Move<Units::kResults>(results_, &memory_.results[n & 1][0][0][0], index,
                          [](uint4& staged, uint4* in_array) { *in_array = staged; });
  }

 private:
  // A mover's piece of one part: where it lies at step 0, and how far apart the steps are.
  struct Cursor {
    uint4* first;
    unsigned step_bytes;
  };

  template <int kRounds>
  __device__ void Locate(Cursor (&cursors)[kRounds], int parts, auto part_of) {
#pragma unroll
    for (int round = 0; round < kRounds; ++round) {
      const Part part = part_of(min(round * kPartsAtOnce + part_, parts - 1));
      E* const first = static_cast<E*>(const_cast<void*>(part.array)) + part.index * Units::kHidden + indexer_.Unit();
      cursors[round] = {reinterpret_cast<uint4*>(first), unsigned(part.parts * Units::kHidden * sizeof(E))};
    }
  }

  template <int kParts, int kRounds>
  __device__ void Move(const Cursor (&cursors)[kRounds], E* tile, StepIndex index, auto move) const {
#pragma unroll
    for (int round = 0; round < kRounds; ++round) {
      uint4& staged = *reinterpret_cast<uint4*>(tile + round * kPartsAtOnce * kRows * kPitch + own_);
      uint4* const in_array = AtStep(cursors[round].first, index.flat, cursors[round].step_bytes);
      if (index.exists && round * kPartsAtOnce + part_ < kParts) move(staged, in_array);
    }
  }

  Memory& memory_;
  const Sweep& sweep_;
  const StepOrder order_;
  const int part_, row_;
  int own_;
  bool copies_clear_;
  Indexer<Units::kHidden> indexer_;
  Cursor inputs_[CeilDiv(Units::kInputs, kPartsAtOnce)], results_[CeilDiv(Units::kResults, kPartsAtOnce)];
};

}  // namespace jax_cudnn::rnn
