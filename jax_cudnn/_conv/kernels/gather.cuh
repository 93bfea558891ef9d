// Any pass of a convolution in either layout, as an implicit GEMM on tensor cores: mma.sync or Hopper's wgmma, fed by
// cp.async. It needs capability 8.0, and rounds float32 to TF32. The folder gather/ plans it, and its contraction.py
// says what a pass's rows, columns and terms are.
//
// A block owns a tile of rows and columns, and adds up its terms in steps. For each step it copies a patch of both
// factors to shared memory, in the arrays' own order. No matrix is laid out: an element lies at its row's offset plus
// its term's, which tables give. So overlapping windows share their data, and no array is transposed or padded.
//
//   left  --copy--> patch --gather by (row, term)------.
//                                                       mma --scatter by (row, column)--> patch --copy--> result
//   right --copy--> patch --gather by (column, term)---'
//
// With many tiles, blocks are persistent. With few, the steps are cut into parts, each with a result of its own in
// float32. No atomics: every run gives the same bits. The tables are read from shared memory, since a load from global
// memory would wait behind the copies.
#pragma once

#include "_conv/kernels/fragments.cuh"
#include "_conv/kernels/patches.cuh"
#include "_cuda/kernels/hopper.cuh"
#include "_cuda/kernels/warp.cuh"

namespace jax_cudnn::conv {

constexpr int kCorners = 16;  // Steps whose corners are found at a time.
constexpr int kMostIndices = 13;

// An index that is cut into tiles, and how far each array's corner moves from one tile to the next.
struct Cut {
  Divisor tiles;
  struct {
    int axis, distance;
  } moves[3];
};

struct GatherParams {
  char* arrays[3];
  const uint4* tables;  // They fill the start of shared memory.
  int table_bytes, stages_at;
  int right_bytes, stage_bytes;  // A stage has the right factor's patch, and then the left one's.
  int result_at, result_end;     // A word for each thread follows, for what lies past the tile's end.
  Offsets offsets[3];
  int warps_across;
  int ahead;         // How many steps are being copied while one is multiplied.
  int steps, terms;  // `terms` in a step.
  Divisor steps_per_part, tiles;
  int64_t part_bytes;
  Patch patches[3];
  int summed_cuts, all_cuts;
  Cut cuts[kMostIndices];  // Those that are summed lead.
};

__device__ inline Corner Locate(const GatherParams& p, int which, int tile, int step) {
  int at[kOuterAxes + 1];
#pragma unroll
  for (int a = 0; a <= kOuterAxes; ++a) at[a] = p.patches[which].origin[a];
#pragma unroll 1
  for (int i = 0, rest = step; i < p.all_cuts; ++i) {
    if (i == p.summed_cuts) rest = tile;
    const auto [axis, distance] = p.cuts[i].moves[which];
    const int move = p.cuts[i].tiles.Split(rest) * distance;
#pragma unroll
    for (int a = 0; a <= kOuterAxes; ++a) at[a] += a == axis ? move : 0;
  }
  return FindCorner(p.patches[which], p.arrays[which], at);
}

// Multiplies with wgmma, for which a warp has all columns. The terms fill whole fragments.
template <typename T, int kDown, int kSums>
__device__ void MultiplySwizzled(float (&sums)[kDown][kSums], const GatherParams& p, char* shared, const auto& left,
                                 const char* left_patch, int right_at) {
  constexpr int kTerms = 32 / sizeof(T);
  if constexpr (kIsSame<T, float>) {
    uint4* const pieces = reinterpret_cast<uint4*>(shared + right_at);
#pragma unroll 2
    for (int i = threadIdx.x; i < p.right_bytes / 16; i += blockDim.x) pieces[i] = RoundFactors<T>(pieces[i]);
    hopper::PublishShared();
    __syncthreads();
  }
  const int* right_terms = reinterpret_cast<const int*>(shared + p.offsets[kRight].terms);
  const uint64_t first = hopper::Describe(SharedAddress(shared) + right_at, p.patches[kRight].line_bytes);
  auto left_terms = left.Find(0);
  const auto add = [&](int term) {
    uint4 rows[kDown];
#pragma unroll
    for (int i = 0; i < kDown; ++i) rows[i] = left.Load(left_patch, left_terms, i, kTerms);
    left_terms = left.Find(term + kTerms);
    const uint64_t columns = first + uint32_t(right_terms[term]) / 16;
    hopper::StartProducts<1>([&] {
#pragma unroll
      for (int i = 0; i < kDown; ++i) hopper::Wgmma<T, true>(sums[i], 0, rows[i], columns);
    });
  };
  // One product runs while the next one's fragments are gathered. Written out twice, they have registers of their own.
  hopper::FenceSums(sums);
#pragma unroll 1
  for (int term = 0; term < p.terms; term += 2 * kTerms) {
    add(term);
    if (term + kTerms >= p.terms) break;
    add(term + kTerms);
  }
  hopper::AwaitProducts();
  hopper::FenceSums(sums);
}

// Empties the sums into the result's patch.
template <typename Result, int kDown, int kSums>
__device__ void Scatter(float (&sums)[kDown][kSums], const GatherParams& p, char* shared, int misalignment,
                        int first_row, int first_column) {
  const int lane = threadIdx.x % 32, nowhere = p.result_end + 4 * threadIdx.x;
  const int* rows = reinterpret_cast<const int*>(shared + p.offsets[kResult].rows) + first_row + lane / 4;
  const int2* pairs = reinterpret_cast<const int2*>(shared + p.offsets[kResult].terms) + first_column / 2 + lane % 4;
  int starts[2 * kDown];
#pragma unroll
  for (int i = 0; i < 2 * kDown; ++i) starts[i] = p.result_at + misalignment + rows[8 * i];
#pragma unroll
  for (int j = 0; j < kSums / 4; ++j) {
    const int2 pair = pairs[4 * j];
#pragma unroll
    for (int i = 0; i < 4 * kDown; ++i) {
      const int at = min(starts[i / 2] + (i % 2 ? pair.y : pair.x), nowhere);
      *reinterpret_cast<Result*>(shared + at) = Result(sums[i / 4][4 * j + i % 4]);
      sums[i / 4][4 * j + i % 4] = 0;
    }
  }
}

// A warp has 16 * kDown rows and 16 * kAcross columns. A block has four warps or more. It takes one part of one tile,
// or else every gridDim.x-th tile whole.
template <typename T, typename Result, int kDown, int kAcross, Runs kLeftRuns, Runs kRightRuns, int kMostThreads,
          int kLeastBlocks>
__global__ void __launch_bounds__(kMostThreads, kLeastBlocks) GatherKernel(const __grid_constant__ GatherParams p) {
  extern __shared__ __align__(1024) char shared[];
  constexpr bool kWgmma = kRightRuns == Runs::kSwizzled;
  __shared__ Corner corners[3][2 * kCorners];
#pragma unroll 1
  for (int i = threadIdx.x; i < p.table_bytes / 16; i += blockDim.x) {
    StartCopy(reinterpret_cast<uint4*>(shared)[i], p.tables + i);
  }
  CommitCopies();

  const int warp = WarpIndex(), lane = threadIdx.x % 32;
  const int first_row = warp / p.warps_across * 16 * kDown, first_column = warp % p.warps_across * 16 * kAcross;
  int part = blockIdx.x;
  const int first_tile = p.tiles.Split(part), first_step = part * p.steps_per_part.value;
  const int steps = min(int(p.steps_per_part.value), p.steps - first_step);
  const int turns = steps * CeilDiv<int>(p.tiles.value - first_tile, gridDim.x);  // A turn is a step of one tile.
  const auto corner = [&](int which, int turn) -> Corner& { return corners[which][turn & (2 * kCorners - 1)]; };
  const auto find_corners = [&](int first_turn) {
    if (warp > kResult || lane >= kCorners) return;
    int round = first_turn + lane;
    const int step = first_step + p.steps_per_part.Split(round);
    Corner found = Locate(p, warp, first_tile + round * gridDim.x, step);
    if (warp == kResult) found.address += part * p.part_bytes;
    corner(warp, first_turn + lane) = found;
  };
  find_corners(0);
  AwaitCopies<0>();
  __syncthreads();
  const Factor<T, kLeft, kDown, kLeftRuns> left(shared, p.offsets[kLeft], first_row);
  const Factor<T, kRight, kAcross, kRightRuns> right(shared, p.offsets[kRight], first_column);
  float sums[kDown][8 * kAcross] = {};

  // Each turn refills the stage that the last one emptied.
#pragma unroll 1
  for (int turn = -p.ahead, filled = 0, step = 0; turn < turns; ++turn) {
    const int next = turn + p.ahead, ready = filled == p.ahead ? 0 : filled + 1;
    const auto at = [&](int which, int stage) {
      return p.stages_at + stage * p.stage_bytes + (which == kLeft) * p.right_bytes;
    };
    const auto mover = [&](int which, int turn, int at) {
      return Mover{p.patches[which], corner(which, turn), shared, at};
    };
    if (next % kCorners == 0 && next > 0) find_corners(next);
    AwaitCopiesOfAtMost<2>(p.ahead - 1);
    if constexpr (kWgmma && sizeof(T) == 2) hopper::PublishShared();
    if (turn >= 0) __syncthreads();
    if (next < turns) {
      mover(kLeft, next, at(kLeft, filled)).StartLoading();
      // A stage that held the same patch of the right factor keeps it.
      const bool is_kept = turn > 0 && corner(kRight, next) == corner(kRight, turn - 1);
      if (!is_kept) mover(kRight, next, at(kRight, filled)).template StartLoading<kWgmma>();
    }
    CommitCopies();
    filled = ready;
    if (turn < 0) continue;

    const Mover left_mover = mover(kLeft, turn, at(kLeft, ready)), right_mover = mover(kRight, turn, at(kRight, ready));
    left_mover.FinishLoading<T>();
    if constexpr (kWgmma) {
      MultiplySwizzled<T>(sums, p, shared, left, left_mover.Start(), right_mover.at);
    } else {
      right_mover.FinishLoading<T>();
      Multiply<T, kDown, kAcross>(sums, p.terms, left, left_mover.Start(), right, right_mover.Start());
    }
    if (++step < steps) continue;

    step = 0;
    if (p.result_at == p.stages_at) __syncthreads();  // A block with one tile lays it over the stages.
    Scatter<Result>(sums, p, shared, corner(kResult, turn).Misalignment(), first_row, first_column);
    __syncthreads();
    mover(kResult, turn, p.result_at).template Store<Result>();
  }
}

}  // namespace jax_cudnn::conv
