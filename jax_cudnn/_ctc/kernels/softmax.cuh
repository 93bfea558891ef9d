// The only two passes over all of [B, T, V]: each frame's normalizer and, if asked for, the gradient.
// A thread moves kSize neighbouring logits at once. kSize divides the vocabulary.
//
//                        Normalizers                           Gradient
//   frame 0   [ kThreads threads, all V tokens ]   [ a warp, kTile tokens ][ a warp, kTile tokens ]
//   frame 1   [ kThreads threads, all V tokens ]   [ a warp, kTile tokens ][ a warp, kTile tokens ]
#pragma once

#include "_ctc/kernels/batch.cuh"

namespace jax_cudnn::ctc {

constexpr int kLabelsInFlight = 4;
constexpr float kUnit = 1 << 30;  // A share of 1, in fixed point.

template <typename Logit, int kSize, int kThreads>
__global__ void __launch_bounds__(kSoftmaxThreads) Normalizers(Batch batch, Normalizer* normalizers) {
  const unsigned frame = blockIdx.x * blockDim.y + threadIdx.y, row = frame / batch.max_frames;
  const int t = frame % batch.max_frames;
  if (row >= batch.rows || t >= batch.frames[row]) return;
  const auto* logits = reinterpret_cast<const Pack<Logit, kSize>*>(
      static_cast<const Logit*>(batch.logits) + row * batch.row_stride + int64_t(t) * batch.frame_stride);
  const ExpSum sum = SumExp<kThreads>(batch.vocabulary / kSize, [&](int i) { return logits[i]; });
  if (threadIdx.x == 0) normalizers[frame] = batch.normalize || isnan(sum.value) ? sum.ToNormalizer() : Normalizer{};
}

struct GradientArgs {
  const Normalizer* normalizers;
  const float* shares;
  const float* losses;
  const float* cotangents;  // [B]
  void* gradient;           // Of the logits' type and strides.
};

// gradient = cotangent * (softmax - each token's share). One warp takes kTile tokens of a frame, and sums the shares of
// the labels that fall in it. They are summed in fixed point, so the order of the atomics cannot change the result.
// The blank's share is what the labels leave.
template <typename Logit, int kSize, int kWarps, int kTile>
__global__ void __launch_bounds__(kWarps * 32) Gradient(Batch batch, GradientArgs args) {
  using Logits = Pack<Logit, kSize>;
  constexpr int kPacks = kTile / 32 / kSize;
  __shared__ Pack<int, kSize> all_shares[kWarps][kTile / kSize];
  const unsigned frame = blockIdx.x * kWarps + threadIdx.y, row = frame / batch.max_frames;
  if (row >= batch.rows) return;
  const int t = frame % batch.max_frames, lane = threadIdx.x, first = blockIdx.y * kTile;
  const unsigned tokens = min(kTile, batch.vocabulary - first);
  const int packs = tokens / kSize, count = batch.counts[row], frames = batch.frames[row];
  const int64_t offset = row * batch.row_stride + int64_t(t) * batch.frame_stride + first;
  const auto* logits = reinterpret_cast<const Logits*>(static_cast<const Logit*>(batch.logits) + offset);
  auto* gradient = reinterpret_cast<Logits*>(static_cast<Logit*>(args.gradient) + offset);
  const float loss = args.losses[row], cotangent = args.cotangents[row];

  if (t >= frames || !isfinite(loss)) {
    Logits fill;
    for (Logit& value : fill.at) value = count < 0 || (t < frames && isnan(loss)) ? kNan : 0.f;
    for (int i = lane; i < packs; i += 32) gradient[i] = fill;
    return;
  }

  Logits loaded[kPacks];
  Pack<int, kSize>* shares = all_shares[threadIdx.y];
#pragma unroll
  for (int i = 0; i < kPacks; ++i) {
    if (i * 32 >= packs) break;
    loaded[i] = logits[min(i * 32 + lane, packs - 1)];
    shares[i * 32 + lane] = {};
  }
  Normalizer normalizer = args.normalizers[frame];
  __syncwarp();

  int* by_token = reinterpret_cast<int*>(shares);
  const int* labels = batch.labels + int64_t(row) * batch.max_labels;
  const int64_t leg = 2 * int64_t(row) + (t >= frames / 2);
  const float* by_label = args.shares + (leg * batch.max_steps + abs(t - frames / 2)) * batch.max_labels;
  int taken = 0;
  for (int start = 0; start < count; start += 32 * kLabelsInFlight) {
    unsigned token[kLabelsInFlight];
    float part[kLabelsInFlight];
#pragma unroll
    for (int i = 0; i < kLabelsInFlight; ++i) {
      const int j = min(start + 32 * i + lane, count - 1);
      token[i] = labels[j] - first, part[i] = by_label[j];
    }
#pragma unroll
    for (int i = 0; i < kLabelsInFlight; ++i) {
      const int share = start + 32 * i + lane < count ? __float2int_rn(part[i] * kUnit) : 0;
      if (share && token[i] < tokens) atomicAdd(by_token + token[i], share);
      taken += share;
    }
  }
  taken = SumOverWarp(taken);
  if (const unsigned token = batch.blank - first; token < tokens && lane == 0) by_token[token] = int(kUnit) - taken;
  __syncwarp();

  if (!batch.normalize) normalizer.log_sum = kInfinity;  // Makes the softmax 0.
#pragma unroll
  for (int i = 0; i < kPacks; ++i) {
    if (i * 32 + lane >= packs) break;
    const Pack<int, kSize> share = shares[i * 32 + lane];
    Logits out;
#pragma unroll
    for (int k = 0; k < kSize; ++k) {
      const float chance = normalizer.Prob(loaded[i].at[k]);
      out.at[k] = cotangent * (chance - share.at[k] * (1 / kUnit));
    }
    gradient[i * 32 + lane] = out;
  }
}

}  // namespace jax_cudnn::ctc
