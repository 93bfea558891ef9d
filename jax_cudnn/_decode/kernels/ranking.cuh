// A running top-k for one block: keeps the best of all that its threads offer, sorted, in shared memory.
//
//   kept      9 7 4        A ballot packs the offers that beat the last kept score behind the kept ones. Each entry's
//   offers    2 8 1 5      thread then counts the scores that beat its own, and that is its rank.
//   scores    9 7 4 8 5    -->  ranks 0 2 4 1 3  -->  kept 9 8 7
//
// Of equal scores the earlier offer wins, and then the lower thread. No atomics: every run gives the same bits.
#pragma once

#include "_cuda/kernels/types.cuh"
#include "_cuda/kernels/warp.cuh"

namespace jax_cudnn::decode {

// A thread's place among those that are selected, and how many they are.
struct Place {
  int index, count;
};

// Stream compaction: numbers the selected threads, with one barrier.
template <int kThreads>
class Compaction {
 public:
  __device__ Place operator()(bool is_selected) {
    __shared__ int counts[2][kThreads / 32];  // A warp may be one call ahead of the others.
    const int lane = threadIdx.x % 32, warp = threadIdx.x / 32;
    const unsigned votes = __ballot_sync(kAllLanes, is_selected);
    turn_ ^= 1;
    if (lane == 0) counts[turn_][warp] = __popc(votes);
    __syncthreads();
    const int count = lane < kThreads / 32 ? counts[turn_][lane] : 0;
    return {SumOverWarp(lane < warp ? count : 0) + __popc(votes & ((1u << lane) - 1)), SumOverWarp(count)};
  }

 private:
  int turn_ = 0;
};

// An Entry has a float `score`. All threads make the same calls.
template <typename Entry, int kCapacity, int kThreads>
class Ranking {
 public:
  __device__ Ranking(Entry* entries, int limit) : entries_(entries), limit_(limit) {}

  __device__ int Size() const { return size_; }
  __device__ const Entry& operator[](int rank) const { return entries_[rank]; }
  __device__ bool Admits(float score) const { return score > threshold_; }
  __device__ void Clear() { size_ = 0, threshold_ = -kInfinity; }

  // Merges in each thread's entry, if it is admitted. An entry's rank is the number of those that beat it.
  __device__ void Offer(const Entry& entry, Compaction<kThreads>& compact) {
    __shared__ float scores[kCapacity + kThreads];
    const bool has_new = Admits(entry.score), has_old = threadIdx.x < size_;
    const Place place = compact(has_new);
    if (place.count == 0) return;
    Entry old;
    if (has_old) old = entries_[threadIdx.x], scores[threadIdx.x] = old.score;
    if (has_new) scores[size_ + place.index] = entry.score;
    __syncthreads();

    const int total = size_ + place.count;
    auto put = [&](const Entry& own, int index) {
      int rank = 0;
#pragma unroll 8
      for (int i = 0; i < total; ++i) rank += i < index ? scores[i] >= own.score : scores[i] > own.score;
      if (rank < limit_) entries_[rank] = own;
    };
    if (has_old) put(old, threadIdx.x);
    if (has_new) put(entry, size_ + place.index);
    __syncthreads();
    size_ = min(total, limit_);
    if (size_ == limit_) threshold_ = entries_[size_ - 1].score;
  }

 private:
  Entry* entries_;
  int limit_, size_ = 0;
  float threshold_ = -kInfinity;
};

}  // namespace jax_cudnn::decode
