// The only two passes over the logits: each node's moves and, if asked for, the gradient. Both divide their work as
// the shared softmax does. A thread moves kSize neighbouring logits at once, and kSize divides the vocabulary.
//
//                        FindMoves                                  Gradient
//   node 0   [ kThreads threads, all V tokens ]   [ kThreads threads, kPacks packs each ][ the same again ]
//   node 1   [ kThreads threads, all V tokens ]   [ kThreads threads, kPacks packs each ][ the same again ]
#pragma once

#include "_rnnt/kernels/nodes.cuh"

namespace jax_cudnn::rnnt {

// The logits of rnnt_loss, as they are given.
template <typename Logit>
struct GivenLogits {
  AllNodes nodes;
  const Logit* values;  // [nodes, V]
  int vocabulary;

  template <int kSize>
  __device__ Pack<Logit, kSize> Load(int index, int pack) const {
    return reinterpret_cast<const Pack<Logit, kSize>*>(values + int64_t(index) * vocabulary)[pack];
  }
};

// The logits of a tile of the joint network.
struct TileLogits {
  Tile nodes;
  const float* products;  // [nodes, V]
  const float* bias;      // [groups, V]
  int vocabulary;

  template <int kSize>
  __device__ Pack<float, kSize> Load(int index, int pack) const {
    using Logits = Pack<float, kSize>;
    Logits sum = reinterpret_cast<const Logits*>(products + int64_t(index) * vocabulary)[pack];
    const Logits own = reinterpret_cast<const Logits*>(bias + int64_t(index / nodes.size_in_group) * vocabulary)[pack];
#pragma unroll
    for (int k = 0; k < kSize; ++k) sum.at[k] += own.at[k];
    return sum;
  }
};

// Writes the real nodes' normalizers and moves. NaN or +inf among a node's logits makes its blank's mantissa NaN.
template <typename Logits, int kSize, int kThreads>
__global__ void __launch_bounds__(kSoftmaxThreads)
    FindMoves(Batch batch, Logits logits, Normalizer* normalizers, Moves<Wide>* moves) {
  const unsigned index = blockIdx.x * blockDim.y + threadIdx.y;
  if (index >= logits.nodes.size) return;
  const Node node = logits.nodes.Find(batch, index);
  if (node.row < 0 || !batch.IsReal(node)) return;
  const int label = batch.NextLabel(node);
  const ExpSum sum =
      SumExp<kThreads>(logits.vocabulary / kSize, [&](int pack) { return logits.template Load<kSize>(index, pack); });
  if (threadIdx.x > 0) return;

  const Normalizer normalizer = sum.ToNormalizer();
  const float shift = Log2::Shift(sum.peak);
  auto chance = [&](int token) -> Wide {
    if (!(sum.value > 0)) return {sum.value + 1, -kInfinity};
    const float logit = logits.template Load<1>(index, token).at[0];
    const Wide scaled = ExpBelow(logit - shift, Log2::Of(sum.peak - shift));
    return PathSums::Reset({scaled.mantissa / sum.value, scaled.exponent});
  };
  normalizers[batch.Place(node)] = normalizer;
  moves[batch.Place(node)] = {chance(batch.blank), chance(label)};
}

// What the forward pass saves for the backward pass.
struct Saved {
  const Normalizer* normalizers;  // [B, T, U + 1], by `Place`.
  const Moves<float>* shares;     // Likewise: of all paths' probability, how much takes each move.
  const float* losses;            // [B]
};

// gradient = cotangent * (the node's share * softmax - each move's share at its token). Along y, a block takes kPacks
// packs for each thread. Logits are not read where the node's share is 0, as on padding or far from every likely path.
template <typename Logits, typename Out, int kSize, int kThreads, int kPacks>
__global__ void __launch_bounds__(kSoftmaxThreads)
    Gradient(Batch batch, Logits logits, Saved saved, const float* cotangents, Out* gradient) {
  const unsigned index = blockIdx.x * blockDim.y + threadIdx.y;
  if (index >= logits.nodes.size) return;
  const int packs = logits.vocabulary / kSize, first = blockIdx.y * kPacks * kThreads + threadIdx.x;
  auto* out = reinterpret_cast<Pack<Out, kSize>*>(gradient + int64_t(index) * logits.vocabulary);
  auto fill = [&](float value) {
    Pack<Out, kSize> same;
    for (Out& each : same.at) each = value;
#pragma unroll
    for (int i = 0; i < kPacks; ++i) {
      if (first + i * kThreads < packs) out[first + i * kThreads] = same;
    }
  };

  const Node node = logits.nodes.Find(batch, index);
  if (node.row < 0) return fill(0);
  const float loss = saved.losses[node.row], cotangent = cotangents[node.row];
  if (!batch.IsReal(node)) return fill(batch.counts[node.row] < 0 ? kNan : 0);
  if (!isfinite(loss)) return fill(isnan(loss) ? kNan : 0);
  const Moves<float> share = saved.shares[batch.Place(node)];
  const Normalizer normalizer = saved.normalizers[batch.Place(node)];
  const int label = batch.NextLabel(node);
  const float passing = share.blank + share.label;
  if (passing == 0) return fill(cotangent * 0);

  decltype(logits.template Load<kSize>(0, 0)) loaded[kPacks];
#pragma unroll
  for (int i = 0; i < kPacks; ++i) loaded[i] = logits.template Load<kSize>(index, min(first + i * kThreads, packs - 1));
#pragma unroll
  for (int i = 0; i < kPacks; ++i) {
    const int pack = first + i * kThreads;
    if (pack >= packs) break;
    Pack<Out, kSize> result;
#pragma unroll
    for (int k = 0; k < kSize; ++k) {
      const int token = pack * kSize + k;
      const float taken = token == batch.blank ? share.blank : token == label ? share.label : 0;
      result.at[k] = cotangent * (passing * normalizer.Prob(loaded[i].at[k]) - taken);
    }
    out[pack] = result;
  }
}

}  // namespace jax_cudnn::rnnt
