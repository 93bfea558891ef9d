// The sweep: the summed probability of all paths, or the best path's, one block to a leg (see wavefront.cuh).
//
// At each frame a blank is reached from itself or from the label on its left. A label is reached from itself and from
// its blank or, if it may skip, from all that reaches its blank. So a pair takes two merges, and records how each
// went: as a fraction for the gradient, or as a bit for the best path. The lattice's values are never stored.
//
//                thread j - 1          thread j
//   frame t - 1     label         blank         label
//                     |             |             |
//                     +---------> merge ------> merge
//                                   |             |        times each token's probability
//   frame t                       blank         label
//
// Threads gather their logits straight from [B, T, V], a chunk ahead. What a frame's states share is worked out once
// per warp and read from shared memory. No atomics: every run gives the same bits.
#pragma once

#include "_ctc/kernels/leg.cuh"

namespace jax_cudnn::ctc {

// Probabilities, but for each frame's log_sum.
struct AllPaths : PathSums {
  struct alignas(16) Frame {
    Log2 peak;
    Value blank;
  };

  static __device__ float Shift(float peak) { return Log2::Shift(peak); }
  static __device__ Frame OnlyBlank() { return {{kInfinity, 0}, Certain()}; }
  static __device__ Value Emission(float logit, const Frame& frame) { return ExpBelow(logit, frame.peak); }
  static __device__ Frame MakeFrame(float peak, float blank_logit) {
    return {Log2::Of(peak), ExpBelow(blank_logit, Log2::Of(peak))};
  }
};

// Log-probabilities, less each frame's log_sum. The plain JAX version rounds in the same places, so the paths agree.
struct BestPath {
  using Value = float;
  struct alignas(8) Frame {
    float peak, blank;
  };

  static __device__ Value Never() { return -kInfinity; }
  static __device__ Value Certain() { return 0; }
  static __device__ float Shift(float) { return 0; }
  static __device__ Frame OnlyBlank() { return {kInfinity, Certain()}; }
  static __device__ Value Emission(float logit, const Frame& frame) { return logit - frame.peak; }
  static __device__ Frame MakeFrame(float peak, float blank_logit) { return {peak, blank_logit - peak}; }

  static __device__ Value Merge(Value stay, Value enter, float& inflow) {
    inflow = enter > stay;  // A tie stays in its state.
    return fmaxf(stay, enter);
  }

  static __device__ Value Times(Value a, Value b) { return a + b; }
  static __device__ Value Reset(Value a) { return a; }
  static __device__ Value FromLeft(Value a) { return __shfl_up_sync(kAllLanes, a, 1); }
};

enum class Record { kNothing, kInflows, kPointers };

template <typename Logit, Record kRecord, int kChunk, int kMaxWarps>
__global__ void __launch_bounds__(kMaxWarps * 32, 1) Sweep(Batch batch, Workspace work) {
  static_assert(kChunk <= 16, "a chunk's pointers must fit one word");
  using Paths = Conditional<kRecord == Record::kPointers, BestPath, AllPaths>;
  using Value = Paths::Value;
  __shared__ typename Paths::Frame shared_frames[kMaxWarps][kChunk];
  __shared__ Value edges[2][kMaxWarps + 1][kChunk];  // The label to the left of each warp, before each frame.

  const Leg leg(batch, kChunk);
  if (leg.frames == 0) return;
  const int warp = WarpIndex(), lane = threadIdx.x % 32, pairs = batch.max_labels + 1;
  const int count = leg.count, chunks = leg.steps / kChunk;
  const Logit* logits = static_cast<const Logit*>(batch.logits) + leg.row * batch.row_stride;
  const Normalizer* normalizers = work.normalizers + leg.row * batch.max_frames;
  Value* strip_edge = static_cast<Value*>(work.strip_edges) + leg.index * leg.max_steps;
  // Padding loads a real frame too, because a load with a condition would make the thread wait for it.
  auto nearest = [&](int t) -> unsigned { return max(min(t, leg.frames - 1), 0); };
  auto load = [stride = unsigned(batch.frame_stride * sizeof(Logit))](const Logit* token, unsigned t) {
    return *reinterpret_cast<const Logit*>(reinterpret_cast<const char*>(token) + uint64_t(t) * stride);
  };

  for (int first = 0; first <= count; first += blockDim.x) {
    const int pair = first + threadIdx.x, warps = BusyWarps(first, count);
    const Logit* own_token = logits + (pair < count ? leg.labels[leg.Position(pair)] : batch.blank);
    const bool may_skip = leg.MaySkip(pair);
    Value blank = pair == 0 ? Paths::Certain() : Paths::Never(), label = Paths::Never();

    // The next chunk: this thread's logit at every step and, in lane k, what step k's states share.
    Logit next_logits[kChunk], next_blank;
    float next_peak;
    Value next_edge;
    auto fetch = [&](int start) {
      const int t = leg.Frame(start), direction = leg.reversed ? -1 : 1, own = lane % kChunk;
#pragma unroll
      for (int k = 0; k < kChunk; ++k) next_logits[k] = load(own_token, nearest(t + k * direction));
      next_blank = load(logits + batch.blank, nearest(t + own * direction));
      next_peak = normalizers[nearest(t + own * direction)].peak;
      next_edge = strip_edge[start + own];  // Only the first warp of a later strip uses it.
    };
    fetch(0);

    Wavefront(warp, warps, chunks, [&](int chunk) {
      Value(*edge)[kChunk] = edges[chunk % 2] + warp;
      float own_logits[kChunk];
#pragma unroll
      for (int k = 0; k < kChunk; ++k) own_logits[k] = next_logits[k];
      const float shift = Paths::Shift(next_peak);
      if (kRecord != Record::kPointers && __ballot_sync(kAllLanes, shift != 0)) {  // Rare, so not part of a step.
#pragma unroll
        for (int k = 0; k < kChunk; ++k) own_logits[k] -= __shfl_sync(kAllLanes, shift, k);
      }
      const int t = leg.Frame(chunk * kChunk + lane % kChunk);
      auto frame = unsigned(t) < leg.frames ? Paths::MakeFrame(next_peak - shift, float(next_blank) - shift)
                                            : Paths::OnlyBlank();
      if (!leg.reversed && t == leg.middle) frame = Paths::MakeFrame(0, 0);
      if (!leg.reversed && chunk == chunks - 1) own_logits[kChunk - 1] = 0;
      if (lane < kChunk) shared_frames[warp][lane] = frame;
      if (threadIdx.x < kChunk) edge[0][lane] = first > 0 ? next_edge : Paths::Never();
      fetch(min(chunk + 1, chunks - 1) * kChunk);
      __syncwarp();

      // Threads past the last pair all write to one spare place, as a branch would keep steps from overlapping.
      Inflow* out = work.inflows + (leg.index * leg.max_steps + chunk * kChunk) * (pairs + 1) + min(pair, count + 1);
      uint32_t pointers = 0;
#pragma unroll
      for (int k = 0; k < kChunk; ++k) {
        frame = shared_frames[warp][k];
        const Value from_warp = edge[0][k], from_lane = Paths::FromLeft(label);
        if (lane == 31) edge[1][k] = label;
        Inflow inflow;
        const Value to_blank = Paths::Merge(blank, lane == 0 ? from_warp : from_lane, inflow.blank);
        const Value to_label = Paths::Merge(label, may_skip ? to_blank : blank, inflow.label);
        blank = Paths::Times(to_blank, frame.blank);
        label = Paths::Times(to_label, Paths::Emission(own_logits[k], frame));
        if (kRecord == Record::kInflows) *out = inflow, out += pairs + 1;
        pointers |= ((inflow.blank > 0) | (inflow.label > 0) << 1) << 2 * k;
      }
      blank = Paths::Reset(blank), label = Paths::Reset(label);

      const int64_t place = leg.index * (leg.max_steps / kChunk) + chunk;
      if (kRecord == Record::kPointers && pair <= count) work.pointers[place * pairs + pair] = pointers;
      __syncwarp();
      if (warp == warps - 1 && first + int(blockDim.x) <= count && lane < kChunk)
        strip_edge[chunk * kChunk + lane] = edge[1][lane];
    });

    if (pair <= count) static_cast<Pair<Value>*>(work.ends)[leg.index * pairs + pair] = {blank, label};
  }
}

}  // namespace jax_cudnn::ctc
