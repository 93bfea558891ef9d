// Gathers the fragments of mma.sync from patches in shared memory, and multiplies them.
//
//   element (row, term) of a factor = patch[rows[row] + terms[term]]
#pragma once

#include "_cuda/kernels/async_copy.cuh"
#include "_cuda/kernels/mma.cuh"

namespace jax_cudnn::conv {

enum { kLeft, kRight, kResult };

// Which elements of a factor are neighbours, in aligned runs of 16 bytes. ldmatrix then loads a fragment at once.
// A swizzled right factor is laid out for wgmma, which reads it in place.
enum class Runs { kNone, kOfTerms, kOfRows, kSwizzled };

// Where two lists of offsets lie in shared memory. The right factor's rows are the result's columns.
struct Offsets {
  int rows, terms;  // For the result, `terms` are the columns. Past the tile's end its offsets are huge.
};

// A warp's kTiles fragments of one factor. Each has 16 rows and 32 bytes of terms, as four quarters of 8 by 16 bytes.
template <typename T, int kWhich, int kTiles, Runs kRuns>
class Factor {
 public:
  static constexpr int kPerWord = 4 / sizeof(T), kPerHalf = 4 * kPerWord;
  using Terms = Pack<int, kRuns == Runs::kNone ? 2 * kPerWord : 1>;

  __device__ Factor(const char* shared, Offsets offsets, int first_row)
      : terms_(reinterpret_cast<const int*>(shared + offsets.terms)) {
    const int lane = threadIdx.x % 32;
    const int* rows = reinterpret_cast<const int*>(shared + offsets.rows) + first_row;
    if constexpr (kRuns == Runs::kNone) {
      rows += lane / 4, terms_ += lane % 4 * kPerWord;
    } else {
      rows += 8 * RowHalf(lane / 8), terms_ += kPerHalf * TermHalf(lane / 8);
      (kRuns == Runs::kOfTerms ? rows : terms_) += lane % 8;
    }
#pragma unroll
    for (int i = 0; i < kTiles * kRowsPerTile; ++i) rows_[i] = rows[i * 16 / kRowsPerTile];
  }

  // This lane's offsets for the 32 bytes that start at a term.
  __device__ Terms Find(int term) const {
    if constexpr (kRuns == Runs::kNone) {
      using Word = Pack<int, kPerWord>;
      const auto word = [&](int half) { return *reinterpret_cast<const Word*>(terms_ + term + half * kPerHalf); };
      return __builtin_bit_cast(Terms, Pack<Word, 2>{word(0), word(1)});
    } else {
      return {terms_[term]};
    }
  }

  // Only the first `count` terms exist.
  __device__ uint4 Load(const char* patch, const Terms& terms, int tile, int count) const {
    Pack<uint32_t, 4> words;
    if constexpr (kRuns == Runs::kNone) {
      using Bits = Conditional<sizeof(T) == 2, uint16_t, uint32_t>;
#pragma unroll
      for (int quarter = 0; quarter < 4; ++quarter) {
        const auto element = [&](int i) -> uint32_t {
          const char* term = patch + terms.at[TermHalf(quarter) * kPerWord + i];
          return *reinterpret_cast<const Bits*>(term + rows_[2 * tile + RowHalf(quarter)]);
        };
        words.at[quarter] = kPerWord == 1 ? element(0) : __byte_perm(element(0), element(kPerWord - 1), 0x5410);
      }
    } else {
      words = LoadMatrices<kRuns == Runs::kOfRows>(SharedAddress(patch) + terms.at[0] + rows_[tile]);
    }
#pragma unroll
    for (int quarter = 0; quarter < 4 && count < 2 * kPerHalf; ++quarter) {
      const int left = count - TermHalf(quarter) * kPerHalf - threadIdx.x % 4 * kPerWord;
      words.at[quarter] &= left >= kPerWord ? ~0u : left > 0 ? 0xffff : 0;
    }
    return RoundFactors<T>(__builtin_bit_cast(uint4, words));
  }

 private:
  // mma wants the quarters of its two factors in different orders.
  static constexpr int RowHalf(int quarter) { return kWhich == kLeft ? quarter % 2 : quarter / 2; }
  static constexpr int TermHalf(int quarter) { return kWhich == kLeft ? quarter / 2 : quarter % 2; }
  static constexpr int kRowsPerTile = kRuns == Runs::kNone ? 2 : 1;

  const int* terms_;
  int rows_[kTiles * kRowsPerTile];
};

template <typename T, int kDown, int kAcross>
__device__ void Multiply(float (&sums)[kDown][8 * kAcross], int terms, const auto& left, const char* left_patch,
                         const auto& right, const char* right_patch) {
  constexpr int kTerms = 32 / sizeof(T);
  auto left_terms = left.Find(0);
  auto right_terms = right.Find(0);
  const auto add = [&](int count) {
    uint4 columns[kAcross];
#pragma unroll
    for (int j = 0; j < kAcross; ++j) columns[j] = right.Load(right_patch, right_terms, j, count);
#pragma unroll
    for (int i = 0; i < kDown; ++i) {
      const uint4 rows = left.Load(left_patch, left_terms, i, count);
#pragma unroll
      for (int j = 0; j < kAcross; ++j) {
        float* own = sums[i] + 8 * j;
        Mma<T>(own[0], own[1], own[2], own[3], rows, columns[j].x, columns[j].y);
        Mma<T>(own[4], own[5], own[6], own[7], rows, columns[j].z, columns[j].w);
      }
    }
  };
#pragma unroll 2
  for (int next = kTerms; next <= terms; next += kTerms) {
    const auto left_next = left.Find(next);
    const auto right_next = right.Find(next);
    add(kTerms);
    left_terms = left_next, right_terms = right_next;
  }
  if (terms % kTerms) add(uint32_t(terms) % kTerms);
}

}  // namespace jax_cudnn::conv
