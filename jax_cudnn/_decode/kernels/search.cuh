// CTC prefix beam search, one block to a row. xla.py is its definition. At each frame, candidates for the next beam
// are offered to a ranking (a running top-k), a thread for each:
//
//   beam --> every prefix as it is, merged with its parent's growth --+
//        --> every prefix grown by the likeliest token ---------------+--> ranking --> next beam
//        --> every prefix grown by the other tokens, in rounds -------+
//
// The first two nearly settle the score that a candidate must beat. A bound on its score then spares most others their
// lookup in the model, and most frames their pass over the vocabulary.
//
// Prefixes are known by 64-bit hashes. Their tokens form a tree in global memory, which is read back at the end.
#pragma once

#include "_decode/kernels/frames.cuh"
#include "_decode/kernels/ngram.cuh"
#include "_decode/kernels/ranking.cuh"

namespace jax_cudnn::decode {

constexpr int kNone = -1;

struct Options {
  int beam_size, n_best, rows_in_group;
  float lm_weight, insertion_bonus;
};

// A prefix's last token, and the node of the rest.
struct alignas(8) Node {
  int token, parent;
};

struct Hypotheses {
  int* tokens;    // [B, n_best, T]
  int* lengths;   // [B, n_best]
  float* scores;  // [B, n_best]
};

// Scores include the model's share and the bonus. In the beam, they are less the best one, and so keep their digits.
struct Prefix {
  uint64_t hash, parent_hash;
  float score, blank_score, token_score;  // Of all its paths, of those that end in a blank, and of the others.
  float last_gain, most_gain;  // What the model and the bonus added for its last token, and can for the next.
  int length, state, node;     // The node is kNone until it enters the beam.
  Node last;

  // The score of the paths that may go on to a new token. After the same token, they need a blank between.
  __device__ float Before(int token) const { return token == last.token ? blank_score : score; }
};

// SplitMix64's finalizer. It is one to one, so two hashes never collide by growing alike.
__device__ inline uint64_t Extend(uint64_t hash, int token) {
  hash += token + 0x9e3779b97f4a7c15;
  hash = (hash ^ hash >> 30) * 0xbf58476d1ce4e5b9;
  hash = (hash ^ hash >> 27) * 0x94d049bb133111eb;
  return hash ^ hash >> 31;
}

__device__ inline float LogAdd(float a, float b) {
  const float top = fmaxf(a, b);
  return top == -kInfinity ? top : top + log1pf(expf(fminf(a, b) - top));
}

template <typename Logit, int kMaxBeam, int kThreads>
class RowSearch {
  static_assert(kMaxBeam <= kThreads);

 public:
  // Starts with the empty prefix. `prefixes` has room for two beams.
  __device__ RowSearch(const Batch& batch, const Models& models, const Options& options, Node* nodes, Prefix* prefixes)
      : batch_(batch),
        options_(options),
        model_(models, blockIdx.x / options.rows_in_group, options.lm_weight),
        nodes_(nodes + int64_t(blockIdx.x) * batch.max_frames * options.beam_size),
        beam_(prefixes),
        next_(prefixes + kMaxBeam, options.beam_size) {
    if (threadIdx.x == 0) {
      const int state = model_.StartState();
      beam_[0] = {.token_score = -kInfinity, .most_gain = MostGain(state), .state = state, .last = {kNone, kNone}};
    }
    __syncthreads();
  }

  __device__ void Advance(int t, const Frame& frame) {
    if (isnan(frame.normalizer.log_sum)) offset_ = kNan, size_ = 0;
    if (size_ == 0) return;
    const Logit* logits = batch_.Logits<Logit>(blockIdx.x, t);
    const float bound = UpperBound();
    next_.Offer(Stay(logits, frame), compact_);
    if (next_.Admits(bound + frame.likeliest.log_prob)) GrowBy(1, [&](int) { return frame.likeliest; });
    for (int first = 0; first < batch_.vocabulary && next_.Admits(bound + frame.runner_up); first += kThreads) {
      __shared__ Token tokens[kThreads];
      const int index = first + threadIdx.x;
      const Token token{index, frame.normalizer.LogProb(logits[min(index, batch_.vocabulary - 1)])};
      const bool is_untried = index < batch_.vocabulary && index != batch_.blank && index != frame.likeliest.index;
      const bool may_enter = is_untried && next_.Admits(bound + token.log_prob);
      const Place place = compact_(may_enter);
      if (place.count == 0) continue;
      if (may_enter) tokens[place.index] = token;
      __syncthreads();
      GrowBy(place.count, [&](int i) { return tokens[i]; });
    }
    TakeNextBeam(t);
  }

  // Adds the end of the sentence, sorts again, and reads the best back.
  __device__ void Finish(const Hypotheses& out) {
    Prefix ended{.score = -kInfinity};
    if (threadIdx.x < size_) ended = beam_[threadIdx.x], ended.score += model_.GainAtEnd(ended.state);
    next_.Offer(ended, compact_);

    const int64_t first = int64_t(blockIdx.x) * options_.n_best;
    auto length = [&](int rank) { return rank < next_.Size() ? next_[rank].length : 0; };
    for (int rank = 0; rank < options_.n_best; ++rank) {
      for (int i = length(rank) + threadIdx.x; i < batch_.max_frames; i += kThreads)
        out.tokens[(first + rank) * batch_.max_frames + i] = kNone;
    }
    const int rank = threadIdx.x;
    if (rank >= options_.n_best) return;
    out.lengths[first + rank] = length(rank);
    out.scores[first + rank] = offset_ + (rank < next_.Size() ? next_[rank].score : -kInfinity);
    if (length(rank) == 0) return;
    int node = next_[rank].node;
    for (int i = length(rank) - 1; i >= 0; --i) {
      const Node last = nodes_[node];
      out.tokens[(first + rank) * batch_.max_frames + i] = last.token, node = last.parent;
    }
  }

 private:
  __device__ float MostGain(int state) const { return options_.insertion_bonus + model_.MostGain(state); }

  // The most that any prefix can score after growing, but for the token's own log-probability.
  __device__ float UpperBound() const {
    float most = -kInfinity;
    for (int i = threadIdx.x % 32; i < size_; i += 32) most = fmaxf(most, beam_[i].score + beam_[i].most_gain);
    return MaxOverWarp(most);
  }

  // The place in the beam of the prefix with this hash, or kNone.
  __device__ int Find(uint64_t hash) const {
    int place = kNone;
#pragma unroll 8
    for (int i = 0; i < size_; ++i) place = beam_[i].hash == hash ? i : place;
    return place;
  }

  // This thread's prefix after a blank, or after its last token: once more, or as its parent's growth.
  __device__ Prefix Stay(const Logit* logits, const Frame& frame) const {
    if (threadIdx.x >= size_) return {.score = -kInfinity};
    Prefix own = beam_[threadIdx.x];
    if (own.length > 0) {
      const float logit = logits[own.last.token];
      if (const int parent = Find(own.parent_hash); parent != kNone)
        own.token_score = LogAdd(own.token_score, beam_[parent].Before(own.last.token) + own.last_gain);
      own.token_score += frame.normalizer.LogProb(logit);
    }
    own.blank_score = own.score + frame.blank;
    own.score = LogAdd(own.blank_score, own.token_score);
    return own;
  }

  // Scores -inf if it cannot enter the next beam, or if `Stay` has merged it.
  __device__ Prefix Grow(const Prefix& parent, Token token) const {
    const float before = parent.Before(token.index);
    if (!next_.Admits(before + parent.most_gain + token.log_prob)) return {.score = -kInfinity};
    const Transition step = model_.After(parent.state, token.index);
    const float gain = options_.insertion_bonus + step.gain, score = before + gain + token.log_prob;
    const uint64_t hash = Extend(parent.hash, token.index);
    if (!next_.Admits(score) || Find(hash) != kNone) return {.score = -kInfinity};
    return {.hash = hash,
            .parent_hash = parent.hash,
            .score = score,
            .blank_score = -kInfinity,
            .token_score = score,
            .last_gain = gain,
            .length = parent.length + 1,
            .state = step.state,
            .node = kNone,
            .last = {token.index, parent.node}};
  }

  // Offers every prefix grown by each of `token_at(0)` to `token_at(count - 1)`.
  __device__ void GrowBy(int count, auto token_at) {
    for (int first = 0; first < count * size_; first += kThreads) {
      const int pair = first + threadIdx.x, token = pair / size_;
      next_.Offer(token < count ? Grow(beam_[pair % size_], token_at(token)) : Prefix{.score = -kInfinity}, compact_);
    }
  }

  __device__ void TakeNextBeam(int t) {
    size_ = next_.Size();
    const float top = size_ > 0 ? next_[0].score : 0;
    offset_ += top;
    if (threadIdx.x < size_) {
      Prefix own = next_[threadIdx.x];
      own.score -= top, own.blank_score -= top, own.token_score -= top;
      if (own.node == kNone) {
        own.node = t * options_.beam_size + threadIdx.x, own.most_gain = MostGain(own.state);
        nodes_[own.node] = own.last;
      }
      beam_[threadIdx.x] = own;
    }
    next_.Clear();
    __syncthreads();
  }

  const Batch& batch_;
  const Options& options_;
  const Model model_;
  Node* const nodes_;  // [T, beam_size]
  Prefix* const beam_;
  Ranking<Prefix, kMaxBeam, kThreads> next_;
  Compaction<kThreads> compact_;
  int size_ = 1;       // Of the beam. Every prefix in it has a score above -inf.
  double offset_ = 0;  // What its scores lack.
};

template <typename Logit, int kMaxBeam, int kThreads>
__global__ void __launch_bounds__(kThreads, 2)
    Search(Batch batch, Models models, Options options, const Frame* frames, Node* nodes, Hypotheses out) {
  __shared__ Prefix prefixes[2 * kMaxBeam];
  RowSearch<Logit, kMaxBeam, kThreads> search(batch, models, options, nodes, prefixes);
  const int length = batch.lengths[blockIdx.x];
  frames += int64_t(blockIdx.x) * batch.max_frames;
  Frame next = frames[0];
  for (int t = 0; t < length; ++t) {
    const Frame frame = next;
    next = frames[min(t + 1, length - 1)];
    search.Advance(t, frame);
  }
  search.Finish(out);
}

}  // namespace jax_cudnn::decode
