// What follows a sweep: the row's loss or score, and the walk back over what was recorded. No logit is read.
//
//            frame 0                 middle                 frame T - 1
//   Sweep       ------ block 0 ------> | <------ block 1 ------
//   Shares      <----- block 0 ------- | ------- block 1 ----->
//   Path        <------------------ one warp ------------------      after a sweep of one leg
#pragma once

#include "_ctc/kernels/leg.cuh"

namespace jax_cudnn::ctc {

// Combines a value from every thread of the block, in a fixed order. Every thread gets the result.
template <typename T, typename Combine>
__device__ T Reduce(T value, Combine combine) {
  __shared__ T by_warp[32];  // Enough for any block.
  for (int distance = 16; distance; distance /= 2) value = combine(value, __shfl_xor_sync(kAllLanes, value, distance));
  by_warp[threadIdx.x / 32] = value;
  __syncthreads();
  value = by_warp[0];
#pragma unroll 1
  for (int warp = 1; warp < blockDim.x / 32; ++warp) value = combine(value, by_warp[warp]);
  __syncthreads();
  return value;
}

// What the sweep left out of every path's log-probability.
__device__ inline double LogSums(const Batch& batch, const Workspace& work, const Leg& leg) {
  double sum = 0;
  const Normalizer* normalizers = work.normalizers + leg.row * batch.max_frames;
  for (int first = threadIdx.x; first < leg.frames; first += 4 * blockDim.x) {
#pragma unroll
    for (int i = 0, t = first; i < 4; ++i, t += blockDim.x) {
      const float log_sum = normalizers[min(t, leg.frames - 1)].log_sum;
      sum += t < leg.frames ? log_sum : 0;
    }
  }
  return Reduce(sum, [](double a, double b) { return a + b; });
}

// The probabilities of the paths that are at each of a pair's states at the middle frame.
__device__ inline Pair<Wide> Meet(const Batch& batch, const Workspace& work, const Leg& leg, int pair) {
  const auto* ends = static_cast<const Pair<Wide>*>(work.ends);
  const Pair<Wide>* own = ends + leg.index * (batch.max_labels + 1);
  const Pair<Wide>* other = ends + (leg.index ^ 1) * (batch.max_labels + 1);
  const Wide never = PathSums::Never();
  return {pair <= leg.count ? PathSums::Times(own[pair].blank, other[leg.count - pair].blank) : never,
          pair < leg.count ? PathSums::Times(own[pair].label, other[leg.count - 1 - pair].label) : never};
}

// Finds the loss where the legs meet. Then it sends one unit of probability from there back through the inflows, one
// block to a leg (see wavefront.cuh). What a label holds at a frame is its share. Shares lie in 0..1, so plain floats
// serve, and they sum to 1 however the sweep rounded.
//
//   losses  [B]
//   shares  [B, 2, S, L], by leg and by distance from the middle frame; only with inflows, and where the loss is finite
template <int kChunk, int kMaxWarps>
__global__ void __launch_bounds__(kMaxWarps * 32, 1) Shares(Batch batch, Workspace work, float* losses, float* shares) {
  __shared__ float edges[2][kMaxWarps + 1][kChunk];  // What leaves each warp to its left, at each step.

  const Leg leg(batch, kChunk);
  const int warp = WarpIndex(), lane = threadIdx.x % 32, width = blockDim.x, stride = batch.max_labels + 2;
  const int count = leg.count, chunks = leg.steps / kChunk;
  const bool reports = threadIdx.x == 0 && leg.reversed;
  if (leg.frames == 0) {
    if (reports) losses[leg.row] = count < 0 ? kNan : count > 0 ? kInfinity : 0;
    return;
  }

  float top = -kInfinity, total = 0;
  auto scaled = [&](Wide a) { return a.exponent > -kInfinity ? a.mantissa * exp2f(a.exponent - top) : 0; };
  for (int pair = threadIdx.x; pair <= count; pair += width) {
    const Pair<Wide> met = Meet(batch, work, leg, pair);
    top = fmaxf(top, fmaxf(met.blank.exponent, met.label.exponent));
  }
  top = Reduce(top, [](float a, float b) { return fmaxf(a, b); });
  for (int pair = threadIdx.x; pair <= count; pair += width) {
    const Pair<Wide> met = Meet(batch, work, leg, pair);
    total += scaled(met.blank) + scaled(met.label);
  }
  total = Reduce(total, [](float a, float b) { return a + b; });
  const double loss = LogSums(batch, work, leg) - top * kLn2 - logf(total);
  if (reports) losses[leg.row] = batch.normalize && loss <= 0 ? 0 : loss;
  if (!work.inflows || !isfinite(loss)) return;

  float* strip_edge = static_cast<float*>(work.strip_edges) + leg.index * leg.max_steps;
  for (int first = count / width * width; first >= 0; first -= width) {
    const int pair = first + threadIdx.x, warps = BusyWarps(first, count), lag = warps - 1 - warp;
    const float may_skip = leg.MaySkip(pair);
    const Pair<Wide> met = Meet(batch, work, leg, pair);
    float blank = scaled(met.blank) / total, label = scaled(met.label) / total;

    Inflow next_inflows[kChunk];
    float next_edge;
    auto fetch = [&](int start) {
      const Inflow* source = work.inflows + (leg.index * leg.max_steps + start) * stride + min(pair, count);
#pragma unroll
      for (int k = 0; k < kChunk; ++k, source += stride) next_inflows[k] = *source;
      next_edge = strip_edge[start + lane % kChunk];  // Only the last warp of an earlier strip uses it.
    };
    fetch((chunks - 1) * kChunk);

    Wavefront(lag, warps, chunks, [&](int done) {
      const int start = (chunks - 1 - done) * kChunk;
      float (*edge)[kChunk] = edges[done % 2] + warp;
      Inflow inflows[kChunk];
#pragma unroll
      for (int k = 0; k < kChunk; ++k) inflows[k] = next_inflows[k];
      if (lag == 0 && lane < kChunk) edge[1][lane] = first + width <= count ? next_edge : 0;
      fetch(max(start - kChunk, 0));
      __syncwarp();

      float held[kChunk];
#pragma unroll
      for (int k = kChunk - 1; k >= 0; --k) {
        held[k] = label;
        const float entered = label * inflows[k].label;
        const float at_blank = fmaf(may_skip, entered, blank), leaving = at_blank * inflows[k].blank;
        const float from_warp = edge[1][k], from_lane = __shfl_down_sync(kAllLanes, leaving, 1);
        if (lane == 0) edge[0][k] = leaving;
        blank = fmaf(1 - may_skip, entered, at_blank - leaving);
        label = (label - entered) + (lane == 31 ? from_warp : from_lane);
      }
      if (pair < count) {
        float* out = shares + (leg.index * leg.max_steps + done * kChunk) * batch.max_labels + leg.Position(pair);
#pragma unroll
        for (int k = kChunk - 1; k >= 0; --k, out += batch.max_labels) *out = held[k];
      }
      __syncwarp();
      if (warp == 0 && first > 0 && lane < kChunk) strip_edge[start + lane] = edge[0][lane];
    });
  }
}

// Follows the back pointers, one warp to a row. A path moves at most one pair a frame, so the 32 pairs that end at its
// place cover this chunk and the next: each lane fetches one of them, a chunk ahead.
//
//   scores  [B]
//   path    [B, T]
template <int kChunk>
__global__ void Path(Batch batch, Workspace work, float* scores, int* path) {
  static_assert(2 * kChunk <= 32);
  const Leg leg(batch, kChunk);
  const int64_t row = leg.row, pairs = batch.max_labels + 1;
  const int lane = threadIdx.x, count = leg.count, chunks = leg.steps / kChunk;
  const int* labels = leg.labels;
  float score = count < 0 ? kNan : count > 0 ? -kInfinity : 0;
  if (leg.frames > 0)
    score = static_cast<Pair<float>*>(work.ends)[row * pairs + count].blank - LogSums(batch, work, leg);
  if (lane == 0) scores[row] = score;
  const int frames = isfinite(score) ? leg.frames : 0;
  path += row * batch.max_frames;
  for (int t = frames + lane; t < batch.max_frames; t += 32) path[t] = -1;
  if (frames == 0) return;

  struct Window {
    int last, token, left_token;
    uint32_t pointers;
  };
  auto fetch = [&](int chunk, int last) {
    const int pair = max(last - lane, 0);
    return Window{last, pair < count ? labels[pair] : -1, pair > 0 ? labels[pair - 1] : -1,
                  work.pointers[(row * (leg.max_steps / kChunk) + max(chunk, 0)) * pairs + pair]};
  };
  int pair = count;
  bool at_label = false;
  Window next = fetch(chunks - 1, pair);
  for (int chunk = chunks - 1; chunk >= 0; --chunk) {
    const Window window = next;
    next = fetch(chunk - 1, pair);
    const uint32_t skips = __ballot_sync(kAllLanes, window.token != window.left_token);
    int own_token = batch.blank;
#pragma unroll
    for (int k = kChunk - 1; k >= 0; --k) {
      const int holder = window.last - pair, token = __shfl_sync(kAllLanes, window.token, holder);
      const uint32_t bits = __shfl_sync(kAllLanes, window.pointers, holder) >> 2 * k;
      if (lane == k && at_label) own_token = token;
      const bool stays_label = at_label && !(bits & 2);
      const bool goes_left = (bits & 1) && (!at_label || (!stays_label && (skips >> holder & 1)));
      pair -= goes_left, at_label = stays_label || goes_left;
    }
    if (const unsigned t = leg.Frame(chunk * kChunk + lane); lane < kChunk && t < frames) path[t] = own_token;
  }
}

}  // namespace jax_cudnn::ctc
