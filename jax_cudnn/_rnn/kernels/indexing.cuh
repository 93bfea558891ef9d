// Where a thread finds its units in a sweep's arrays, and in which order it visits their steps.
#pragma once

#include "_cuda/kernels/types.cuh"
#include "_rnn/kernels/sweep.cuh"

namespace jax_cudnn::rnn {

// One step of one row. A step that does not exist gets the index of one that does, so that loads need no branch.
struct StepIndex {
  unsigned flat;         // In [G, B, T, D].
  bool exists, is_live;  // Whether it is within the arrays, and within its row's length.
};

// H elements of each step, in an array [G, B, T, D, parts, H].
struct Part {
  const void* array;
  int parts, index;
};

// The address of a step's elements, in an array that has `bytes` for each step.
template <typename T>
__device__ T* AtStep(T* first, unsigned step, unsigned bytes) {
  // Left to itself, the compiler spends several instructions on this.
  asm("mad.wide.u32 %0, %1, %2, %0;" : "+l"(first) : "r"(step), "r"(bytes));
  __builtin_assume(__isGlobal(first));
  return first;
}

// Locates some neighbouring units of one row. If those lie past the batch or past H, none of their steps exists.
template <int kHidden>
class Indexer {
 public:
  Indexer() = default;
  __device__ Indexer(const Sweep& sweep, int weight_set, int row, int unit)
      : direction_(weight_set % sweep.directions), unit_(unit < kHidden ? unit : 0) {
    row_ = weight_set / sweep.directions * sweep.batch + min(row, sweep.batch - 1);
    steps_ = row < sweep.batch && unit < kHidden ? sweep.steps : 0;
    length_ = sweep.lengths ? min(max(sweep.lengths[row_], 0), steps_) : steps_;
  }

  __device__ int Unit() const { return unit_; }
  __device__ bool Exists() const { return steps_ > 0; }
  __device__ int Length() const { return length_; }
  __device__ int64_t InState(const Sweep& sweep) const {  // [G, B, D, H]
    return (int64_t{row_} * sweep.directions + direction_) * kHidden + unit_;
  }
  __device__ StepIndex At(const Sweep& sweep, unsigned time) const {
    const unsigned first = unsigned(row_) * sweep.steps * sweep.directions + direction_;
    return {first + min(time, sweep.steps - 1u) * sweep.directions, time < unsigned(steps_), time < unsigned(length_)};
  }

 private:
  int row_, direction_, unit_, steps_, length_;
};

// The order in which a team runs its steps, up to its longest row. Its n-th step is at `Time(n)` along T.
struct StepOrder {
  int steps, first, stride;

  __device__ StepOrder(const Sweep& sweep, int weight_set, bool backward, int longest) : steps(longest) {
    stride = (sweep.reverse || weight_set % sweep.directions) != backward ? -1 : 1;
    first = stride < 0 ? steps - 1 : 0;
  }
  __device__ int Time(int n) const { return first + n * stride; }
};

#if __CUDA_ARCH__ >= 800
// The longest of a team's rows. A whole warp calls it.
__device__ inline int LongestRow(const Sweep& sweep, int weight_set, int first_row, int rows) {
  int longest = 0;
  for (int row = threadIdx.x % 32; row < rows; row += 32) {
    longest = max(longest, Indexer<1>(sweep, weight_set, first_row + row, 0).Length());
  }
  return __reduce_max_sync(~0u, longest);
}
#endif

}  // namespace jax_cudnn::rnn
