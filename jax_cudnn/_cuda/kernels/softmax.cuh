// The normalizer of a softmax over tokens, in one pass. softmax.py plans it.
//
// kThreads threads along x share one vector of logits: part of a warp, a warp, or the whole block. A block has
// kSoftmaxThreads, and so takes several vectors along y. A thread loads a pack of neighbouring logits at once.
//
//               pack 0   pack 1   pack 2   pack 3   pack 4
//   vector 0  [ x = 0 ][ x = 1 ][ x = 2 ][ x = 0 ][ x = 1 ] ...   y = 0     Drawn for 3 threads. Each keeps a running
//   vector 1  [ x = 0 ][ x = 1 ][ x = 2 ][ x = 0 ][ x = 1 ] ...   y = 1     peak and sum, and shuffles merge those.
#pragma once

#include "_cuda/kernels/approximate.cuh"
#include "_cuda/kernels/types.cuh"
#include "_cuda/kernels/warp.cuh"

namespace jax_cudnn {

constexpr int kSoftmaxThreads = 128;

// A token's log-probability is logit - peak - log_sum. NaN or +inf among the logits makes log_sum NaN.
struct alignas(8) Normalizer {
  float peak, log_sum;

  __device__ float LogProb(float logit) const { return logit - peak - log_sum; }
  __device__ float Prob(float logit) const { return FastExp2(LogProb(logit) * kLog2e); }
};

// The sum of exp(logit - peak). The peak starts at the lowest finite number, so that -inf never meets -inf.
struct ExpSum {
  float peak = -3.4028235e38f, value = 0;

  __device__ void Raise(float new_peak) {
    value *= FastExp2((peak - new_peak) * kLog2e);
    peak = new_peak;
  }

  // Each of kLanes neighbouring lanes gets the sum of them all.
  template <int kLanes>
  __device__ void MergeLanes() {
    const unsigned lanes = kAllLanes >> (32 - kLanes) << threadIdx.y * kLanes % 32;
    float top = peak;
    for (int distance = kLanes / 2; distance; distance /= 2) top = fmaxf(top, __shfl_xor_sync(lanes, top, distance));
    Raise(top);
    for (int distance = kLanes / 2; distance; distance /= 2) value += __shfl_xor_sync(lanes, value, distance);
  }

  // Where every token is forbidden, it leaves the logits as they are.
  __device__ Normalizer ToNormalizer() const { return value == 0 ? Normalizer{} : Normalizer{peak, logf(value)}; }
};

// Sums over the packs `load(0)` to `load(packs - 1)`. The thread with x = 0 gets the result.
template <int kThreads, typename Load>
__device__ ExpSum SumExp(int packs, Load load) {
  using Logits = decltype(load(0));
  constexpr int kSize = sizeof(Logits::at) / sizeof(Logits::at[0]);
  constexpr int kInFlight = 16 / kSize;  // Packs that a thread loads before it uses any.
  ExpSum sum;
  auto add = [&]<int kPacks>(int first, const Logits(&loaded)[kPacks]) {
    float x[kPacks * kSize], top = sum.peak;
#pragma unroll
    for (int i = 0; i < kPacks * kSize; ++i) {
      x[i] = first + i / kSize * kThreads < packs ? float(loaded[i / kSize].at[i % kSize]) : -kInfinity;
      top = fmaxf(top, x[i]);
    }
    sum.Raise(top);
    float part = 0;
#pragma unroll
    for (float logit : x) part += FastExp2((logit - top) * kLog2e);
    sum.value += part;
  };
  if (kThreads < 32 || packs <= kThreads) {
    const Logits loaded[] = {load(min(int(threadIdx.x), packs - 1))};
    add(threadIdx.x, loaded);
  } else {
    for (int first = threadIdx.x; first < packs; first += kInFlight * kThreads) {
      Logits loaded[kInFlight];
#pragma unroll
      for (int i = 0; i < kInFlight; ++i) loaded[i] = load(min(first + i * kThreads, packs - 1));
      add(first, loaded);
    }
  }
  sum.MergeLanes<Least(kThreads, 32)>();
  if constexpr (kThreads > 32) {
    __shared__ float peaks[kThreads / 32], values[kThreads / 32];
    if (threadIdx.x % 32 == 0) peaks[threadIdx.x / 32] = sum.peak, values[threadIdx.x / 32] = sum.value;
    __syncthreads();
    sum = threadIdx.x < kThreads / 32 ? ExpSum{peaks[threadIdx.x], values[threadIdx.x]} : ExpSum{};
    sum.MergeLanes<32>();
  }
  return sum;
}

}  // namespace jax_cudnn
