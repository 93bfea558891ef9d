// The two walks back from the last blank, over what the forward sweep recorded. Neither reads the logits.
#include "ctc/wavefront.cuh"

namespace jax_cudnn::ctc {
namespace {

// Pours one unit of probability back through the inflows, one block to a row (see wavefront.cuh). What a label holds
// at a frame is its share. Shares lie in 0..1, so plain floats serve, and they sum to 1 whatever the forward rounding.
__global__ void __launch_bounds__(kMaxWarps * 32, 1)
    Shares(Batch batch, Workspace work, const float* losses, float* shares) {
  __shared__ float edges[2][kMaxWarps + 1][kChunk];  // What leaves each warp to its left, at each frame.

  const int64_t row = blockIdx.x, all_frames = Chunks(batch.max_frames) * kChunk;
  if (!isfinite(losses[row]) || batch.frames[row] == 0) return;
  const int warp = WarpIndex(), lane = threadIdx.x % 32, width = blockDim.x, pairs = batch.max_labels + 1;
  const int frames = batch.frames[row], count = batch.counts[row], chunks = Chunks(frames);
  float* column = static_cast<float*>(work.column) + row * all_frames;

  for (int first = count / width * width; first >= 0; first -= width) {
    const int pair = first + threadIdx.x, warps = BusyWarps(first, count), lag = warps - 1 - warp;
    const float may_skip = MaySkip(batch.labels + row * batch.max_labels, pair, count);
    float blank = pair == count, label = 0;

    Inflow next_inflows[kChunk];
    float next_edge;
    auto fetch = [&](int start) {
      const Inflow* source = work.inflows + (row * all_frames + start) * pairs + min(pair, count);
#pragma unroll
      for (int k = 0; k < kChunk; ++k, source += pairs) next_inflows[k] = *source;
      next_edge = column[start + lane % kChunk];  // Only the last warp of an earlier strip uses it.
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
        float* out = shares + (row * all_frames + start) * batch.max_labels + pair;
#pragma unroll
        for (int k = 0; k < kChunk; ++k, out += batch.max_labels) *out = held[k];
      }
      __syncwarp();
      if (warp == 0 && first > 0 && lane < kChunk) column[start + lane] = edge[0][lane];
    });
  }
}

// Follows the pointers, one warp to a row. A path moves at most one pair a frame, so the 32 pairs that end at its
// place cover this chunk and the next: each lane fetches one of them, a chunk ahead.
__global__ void Path(Batch batch, Workspace work, const float* scores, int* path) {
  static_assert(2 * kChunk <= 32);
  const int64_t row = blockIdx.x, pairs = batch.max_labels + 1;
  const int lane = threadIdx.x, count = batch.counts[row];
  const int frames = isfinite(scores[row]) ? batch.frames[row] : 0;
  const int* labels = batch.labels + row * batch.max_labels;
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
                  work.pointers[(row * Chunks(batch.max_frames) + max(chunk, 0)) * pairs + pair]};
  };
  int pair = count;
  bool at_label = false;
  Window next = fetch(Chunks(frames) - 1, pair);
  for (int chunk = Chunks(frames) - 1; chunk >= 0; --chunk) {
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
    if (lane < kChunk && chunk * kChunk + lane < frames) path[chunk * kChunk + lane] = own_token;
  }
}

}  // namespace

cudaError_t TraceShares(cudaStream_t stream, const Batch& batch, const Workspace& work, const float* losses,
                        float* shares) {
  Shares<<<batch.rows, StripWidth(batch), 0, stream>>>(batch, work, losses, shares);
  return cudaGetLastError();
}

cudaError_t TracePath(cudaStream_t stream, const Batch& batch, const Workspace& work, const float* scores, int* path) {
  Path<<<batch.rows, 32, 0, stream>>>(batch, work, scores, path);
  return cudaGetLastError();
}

}  // namespace jax_cudnn::ctc
