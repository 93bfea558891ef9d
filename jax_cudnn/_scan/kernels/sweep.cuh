// The frame of every generated kernel. source.py writes the Program that goes in it.
//
// Within a team (_cuda/kernels/team.cuh), a thread has one work item: one unit of one row. It keeps its share of the
// carries in registers, and runs the step as scalar code.
//
//              block 0         block 1
//            units 0..31     units 32..63
//   row 0   [  warp 0    ]  [  warp 0    ]
//    ...                                      one team
//   row 7   [  warp 7    ]  [  warp 7    ]
//
// Units meet only in stages (stages.cuh), each of which trades one message among the team. Inputs are fetched some
// steps ahead, and outputs stored, while messages travel.
#pragma once

#include "_cuda/kernels/async_copy.cuh"
#include "_cuda/kernels/team.cuh"

namespace jax_cudnn::scan {

using namespace team;

template <int kWidthValue, int kUnitsValue, int kRowsValue, Link kLinkValue>
struct Shape {
  static constexpr int kWidth = kWidthValue;  // Units of a team.
  static constexpr int kUnits = kUnitsValue;  // Units of a block.
  static constexpr int kRows = kRowsValue;
  static constexpr Link kLink = kLinkValue;
  static constexpr int kBlocks = (kWidth + kUnits - 1) / kUnits, kItems = kUnits * kRows;
  static_assert(kItems <= kThreads && kItems % 32 == 0);
};

// G groups, each with its own weights, of B rows of T steps. Arrays are [G * B, N] or [T, G * B, N].
struct Sizes {
  int groups, batch, steps;
  bool reverse;
  int first_team;  // Of this wave.
};

template <int kArrays>
struct Launch {
  Sizes sizes;
  void* arrays[kArrays];  // The leaves of `Arrays`, in source.py.
};

// An item beyond the width or the batch repeats the last real one's loads, so that no load needs a condition.
template <typename S>
struct WorkItem {
  int in_block, row_in_team, unit_in_block, unit, last_real_unit, group;
  int64_t row;  // Among the G * B.
  bool is_real_row;

  __device__ explicit WorkItem(const Sizes& sizes) {
    const TeamRows<S::kRows> team(sizes.first_team, sizes.batch);
    in_block = InRegister(threadIdx.x % S::kItems);
    row_in_team = in_block / S::kUnits, unit_in_block = in_block % S::kUnits;
    unit = blockIdx.x * S::kUnits + unit_in_block, last_real_unit = min(unit, S::kWidth - 1);
    group = team.weight_set;
    const int in_group = team.first + row_in_team;
    is_real_row = Exists() && in_group < sizes.batch;
    row = int64_t{group} * sizes.batch + min(in_group, sizes.batch - 1);
    const int64_t rows = int64_t{sizes.groups} * sizes.batch;
    first_line_ = row + (sizes.reverse ? sizes.steps - 1 : 0) * rows, line_stride_ = sizes.reverse ? -rows : rows;
  }

  // False in the warps that a small team leaves without work items. They still multiply and send.
  __device__ static bool Exists() { return S::kItems == kThreads || threadIdx.x < S::kItems; }

  // The row's place among the T * G * B, at the step that runs as number n.
  __device__ int64_t Line(int n) const { return first_line_ + n * line_stride_; }

 private:
  int64_t first_line_, line_stride_;
};

template <typename T>
__device__ T Load(const void* array, int64_t index) {
  return static_cast<const T*>(array)[index];
}

template <typename T, typename Value>
__device__ void Store(void* array, int64_t index, Value value) {
  static_cast<T*>(array)[index] = T(value);
}

// A ring buffer of each item's inputs for the next kAhead steps. Prefetching into registers would stall every step,
// because a wait for the oldest load also waits for the newest. cp.async moves at least four bytes, so a narrow element
// comes with its neighbours.
template <typename S, int kAhead, int kStreams>
struct Ring {
  uint32_t words[kAhead][kStreams][S::kItems];

  template <typename T>
  __device__ void Fetch(const WorkItem<S>& item, int n, int stream, const void* array, int64_t index) {
    const uint32_t* from = static_cast<const uint32_t*>(array) + uint64_t(index) / (4 / sizeof(T));
    uint32_t& to = words[unsigned(n) % kAhead][stream][item.in_block];
    if (item.Exists()) StartCopy(to, from);
  }

  // Ends one step's fetches.
  __device__ static void Commit() { CommitCopies(); }

  // Waits for the oldest step that is in flight.
  __device__ static void Await() {
    AwaitCopies<kAhead - 1>();
    asm volatile("" ::: "memory");
  }

  template <typename T>
  __device__ T Read(const WorkItem<S>& item, int n, int stream, int64_t index) const {
    const T* word = reinterpret_cast<const T*>(&words[unsigned(n) % kAhead][stream][item.in_block]);
    return item.Exists() ? word[unsigned(index) % (4 / sizeof(T))] : T(0);
  }
};

template <typename Program>
__global__ __launch_bounds__(kThreads, 1) void Sweep(const __grid_constant__ Launch<Program::kArrays> launch) {
  extern __shared__ uint4 shared[];
  __builtin_assume(gridDim.x == Program::S::kBlocks);  // Sending then needs no branch.
  Program::Run(launch.sizes, launch.arrays, *reinterpret_cast<typename Program::Memory*>(shared));
}

}  // namespace jax_cudnn::scan
