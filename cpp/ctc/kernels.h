// The fused CTC kernels, in the order in which they run.
//
// A row's lattice has count + 1 pairs of states: label j, and the blank before it. Frames are taken in chunks, and the
// last chunk always has room for a frame in which only the blank is possible, so every path ends in the last blank.
#pragma once

#include <cuda_runtime_api.h>

#include <cstdint>

#include "common/float_type.h"

namespace jax_cudnn::ctc {

constexpr int kChunk = 16;  // Frames.
constexpr int kMaxVocabulary = 1 << 24;

constexpr int Chunks(int frames) { return frames / kChunk + 1; }

struct Batch {
  const void* logits;  // [B, T, V] with the strides below; never read past a row's frames.
  const int* labels;   // [B, L]; the first `count` of a row are in 0..V-1.
  const int* frames;   // [B], in 0..T.
  const int* counts;   // [B], in 0..L; or -1 for a bad row, whose results are NaN.
  FloatType type;
  int64_t row_stride, frame_stride;
  int rows, max_frames, vocabulary, max_labels, blank;
};

// A token's log-probability is logit - peak - log_sum.
struct alignas(8) Normalizer {
  float peak, log_sum;
};

// Of the probability that reaches a pair's blank and its label at one frame, the parts that come from other states.
struct alignas(8) Inflow {
  float blank, label;
};

struct Workspace {
  Normalizer* normalizers;  // [B, T]
  void* column;             // [B, Chunks(T) * kChunk] of 8 bytes: what one strip of pairs hands to the next.
  Inflow* inflows;          // [B, Chunks(T) * kChunk, L + 1], or null if no gradient is wanted.
  uint32_t* pointers;       // [B, Chunks(T), L + 1], two bits a frame: whether the blank, and the label, was entered.
};

cudaError_t FindNormalizers(cudaStream_t stream, const Batch& batch, Normalizer* normalizers);

// Write `[B]` results and, for the traces below, the inflows and the pointers.
cudaError_t SweepAllPaths(cudaStream_t stream, const Batch& batch, const Workspace& work, float* losses);
cudaError_t SweepBestPath(cudaStream_t stream, const Batch& batch, const Workspace& work, float* scores);

// shares [B, Chunks(T) * kChunk, L]: the probability of being at each label. Unwritten if the loss is not finite.
cudaError_t TraceShares(cudaStream_t stream, const Batch& batch, const Workspace& work, const float* losses,
                        float* shares);
// path [B, T]
cudaError_t TracePath(cudaStream_t stream, const Batch& batch, const Workspace& work, const float* scores, int* path);

struct GradientArgs {
  const Normalizer* normalizers;
  const float* shares;
  const float* losses;
  const float* cotangents;  // [B]
  void* gradient;           // Of the logits' type and strides.
};

cudaError_t FindGradient(cudaStream_t stream, const Batch& batch, const GradientArgs& args);

}  // namespace jax_cudnn::ctc
