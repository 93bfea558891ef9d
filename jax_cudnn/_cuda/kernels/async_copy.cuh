// Copies from global to shared memory that run beside the thread (cp.async). Below capability 8.0 they end at once.
#pragma once

#include "_cuda/kernels/types.cuh"

namespace jax_cudnn {

__device__ inline uint32_t SharedAddress(const void* pointer) { return __cvta_generic_to_shared(pointer); }

#if __CUDA_ARCH__ >= 800

// Starts to copy a value of 4, 8 or 16 bytes. One of 16 bypasses the L1 cache, so it sees what other blocks wrote.
template <typename T>
__device__ void StartCopy(T& to, const T* from) {
  if constexpr (sizeof(T) == 16) {
    asm volatile("cp.async.cg.shared.global [%0], [%1], 16, 16;" ::"r"(SharedAddress(&to)), "l"(from) : "memory");
  } else {
    asm volatile("cp.async.ca.shared.global [%0], [%1], %2, %2;" ::"r"(SharedAddress(&to)), "l"(from), "n"(sizeof(T))
                 : "memory");
  }
}

// Starts to copy the first `bytes` of 16, and to fill the rest with zeros.
__device__ inline void StartPartialCopy(void* to, const void* from, int bytes) {
  asm volatile("cp.async.cg.shared.global [%0], [%1], 16, %2;" ::"r"(SharedAddress(to)), "l"(from), "r"(bytes));
}

// Ends a group of this thread's copies.
__device__ inline void CommitCopies() { asm volatile("cp.async.commit_group;"); }

// Waits until at most the latest kPending groups are left.
template <int kPending>
__device__ void AwaitCopies() {
  asm volatile("cp.async.wait_group %0;" ::"n"(kPending));
}

// The same for up to kMost groups, where `pending` is known only at run time.
template <int kMost>
__device__ void AwaitCopiesOfAtMost(int pending) {
  static_assert(kMost == 2 || kMost == 3);
  if (pending == 0) asm volatile("cp.async.wait_group 0;" ::: "memory");
  if (pending == 1) asm volatile("cp.async.wait_group 1;" ::: "memory");
  if (pending == 2) asm volatile("cp.async.wait_group 2;" ::: "memory");
  if (kMost == 3 && pending == 3) asm volatile("cp.async.wait_group 3;" ::: "memory");
}

#else

template <typename T>
__device__ void StartCopy(T& to, const T* from) {
  to = __ldcg(from);
}
__device__ inline void CommitCopies() {}
template <int kPending>
__device__ void AwaitCopies() {}

#endif

}  // namespace jax_cudnn
