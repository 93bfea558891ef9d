// What the search must know of each frame, worked out for all frames at once. A warp takes one.
//
//   a frame's V logits --> the shared softmax -------------------------------------+--> Frame
//                      --> lane l: the best two of tokens l, l + 32, ... --> max --+
#pragma once

#include "_cuda/kernels/softmax.cuh"

namespace jax_cudnn::decode {

struct Batch {
  const void* logits;  // [B, T, V] with the strides below; never read past a row's length.
  const int* lengths;  // [B], in 0..T.
  int64_t row_stride, frame_stride;
  int rows, max_frames, vocabulary, blank;

  template <typename Logit>
  __device__ const Logit* Logits(int64_t row, int t) const {
    return static_cast<const Logit*>(logits) + row * row_stride + t * frame_stride;
  }
};

struct Token {
  int index;
  float log_prob;
};

struct Frame {
  Normalizer normalizer;
  Token likeliest;         // Of all but the blank.
  float runner_up, blank;  // Log-probabilities.
};

template <typename Logit, int kSize>
__global__ void __launch_bounds__(kSoftmaxThreads) Frames(Batch batch, Frame* frames) {
  const unsigned frame = blockIdx.x * blockDim.y + threadIdx.y, row = frame / batch.max_frames;
  const int t = frame % batch.max_frames, lane = threadIdx.x;
  if (row >= batch.rows || t >= batch.lengths[row]) return;
  const Logit* logits = batch.Logits<Logit>(row, t);
  const auto* packs = reinterpret_cast<const Pack<Logit, kSize>*>(logits);
  const Normalizer normalizer = SumExp<32>(batch.vocabulary / kSize, [&](int i) { return packs[i]; }).ToNormalizer();

  float best = -kInfinity, second = -kInfinity;
  int likeliest = batch.blank;
  for (int token = lane; token < batch.vocabulary; token += 32) {
    const float logit = token == batch.blank ? -kInfinity : float(logits[token]);
    second = fmaxf(second, fminf(best, logit));
    if (logit > best) best = logit, likeliest = token;
  }
  const float top = MaxOverWarp(best);
  const int winner = __ffs(__ballot_sync(kAllLanes, best == top)) - 1;
  const float runner_up = MaxOverWarp(lane == winner ? second : best);
  likeliest = __shfl_sync(kAllLanes, likeliest, winner);
  if (lane > 0) return;
  frames[frame] = {normalizer,
                   {likeliest, normalizer.LogProb(top)},
                   normalizer.LogProb(runner_up),
                   normalizer.LogProb(logits[batch.blank])};
}

}  // namespace jax_cudnn::decode
