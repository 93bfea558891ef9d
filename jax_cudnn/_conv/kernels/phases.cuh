// The data gradient on tensor cores (mma.sync, fed by cp.async and ldmatrix), for few channels. It needs capability
// 8.0, and a group's features in multiples of 16 bytes. float32 is rounded to TF32. phases.py plans it.
//
// dx is cut into periods of stride_z * stride_y * stride_x places, the phases. Every phase of a period reads the same
// few places of dy, so the whole is a convolution of stride 1 whose columns are (phase, channel). These fill a tile
// of 16 even when there are 3 channels, and no product with an inserted zero remains.
//
// Periods form strips of 8 along x, and strips are numbered along y first. A warp owns 8 strips and 16 * kTiles
// columns; a block owns several such sets of strips and of columns. The next tap along x reads the strip's next place,
// so 11 fragments of dy serve 8 periods and 4 taps. The next tap along y reads the next strip's places, so a few idle
// strips end each run along y. With dilation, "next" means a step further, and the places between get other strips.
//
//   dy       0   1   2   3   4   5   6   7   8   9  10    a strip's 8 periods, with 4 taps along x
//   period 0 [-----------]
//   period 1     [-----------]                     ...
//   period 7                             [------------]
//
// For each box of up to 4 by 4 taps, a block lists the sources that it needs: places of dy, then the kernel's rows,
// null where they are padding. It then streams them through shared memory, 64 bytes of features at a time.
#pragma once

#include "_conv/kernels/indexing.cuh"
#include "_conv/kernels/params.cuh"
#include "_cuda/kernels/async_copy.cuh"
#include "_cuda/kernels/mma.cuh"

namespace jax_cudnn::conv {

constexpr int kStrips = 8;   // To a warp: the n of mma.
constexpr int kPeriods = 8;  // To a strip.
constexpr int kChunkBytes = 64;

// One axis of the convolution over periods.
struct PeriodAxis {
  int taps, box;   // In all, and at a time.
  int first;       // The first place of dy that period 0 reads.
  int crop;        // The phases of period 0 that lie before dx.
  Divisor step;    // Between the places that a period reads.
  Divisor extent;  // Along z, in periods; along y and x, in strips that start at one offset below the step.
  Divisor stride, dilation;
};

struct Layout {
  PeriodAxis axes[3];
  Divisor panels, groups, channels;  // A panel is the columns of one block.
  Divisor width, box_width;          // The places listed for a strip, and the taps of a box along x.
  int strips, warps_across;          // Of one block.
  int places, sources;               // In the list: of dy, and in all.
  int stages;
  bool vectors;  // Whether a lane's columns are neighbours, and stored at once.
};

// Its periods are x, x + step, ... Past the last strip, row is not below the batch.
struct Strip {
  int64_t row;
  int z, y, x;
};

struct Column {
  int z, y, x, channel;  // Past the last column, z is not below the stride.
};

__device__ Strip FindStrip(const Layout& layout, int64_t index) {
  const auto& [along_z, along_y, along_x] = layout.axes;
  int y = along_y.extent.Split(index) * along_y.step.value;
  y += along_y.step.Split(index);
  int x = along_x.step.Split(index);
  x += along_x.extent.Split(index) * kPeriods * along_x.step.value;
  const int z = along_z.extent.Split(index);
  return {index, z, y, x};
}

// mma leaves a lane with every eighth of its warp's rows. With vectors, those stand for neighbouring columns.
template <int kTiles>
__device__ Column FindColumn(const Layout& layout, int row) {
  const int within = row % (16 * kTiles);
  int index = layout.vectors ? row - within + within % 8 * 2 * kTiles + within / 8 : row;
  const int channel = layout.channels.Split(index);
  const int x = layout.axes[2].stride.Split(index), y = layout.axes[1].stride.Split(index);
  return {index, y, x, channel};
}

// The index in the window that joins a phase to a tap, or -1. Taps run forward over dy, so backward over the window.
__device__ int FindInWindow(const Axis& axis, const PeriodAxis& periods, int tap, int phase) {
  int w = (periods.taps - 1 - tap) * periods.step.value * axis.stride + phase;
  return tap < periods.taps && periods.dilation.Split(w) == 0 && w < axis.window ? w : -1;
}

// Lists the sources of the box of taps that starts at `tap`: [strips, width], then [taps_y, taps_x, columns].
template <typename T, int kTiles>
__device__ void ListSources(const Params<T>& p, const Layout& layout, int64_t first_strip, int first_column, int group,
                            int3 tap, const T** sources) {
  const auto& [along_z, along_y, along_x] = layout.axes;
  const auto& [axis_z, axis_y, axis_x] = p.axes;
  for (int i = threadIdx.x; i < layout.places; i += blockDim.x) {
    int index = i;
    const int offset = layout.width.Split(index);
    const Strip strip = FindStrip(layout, first_strip + index);
    const int z = along_z.first + strip.z + tap.z * along_z.step.value;
    const int y = along_y.first + strip.y + tap.y * along_y.step.value;
    const int x = along_x.first + strip.x + (tap.x + offset) * along_x.step.value;
    const int64_t place = ((strip.row * axis_z.out + z) * axis_y.out + y) * axis_x.out + x;
    const bool present = strip.row < p.batch && offset < kPeriods + along_x.box - 1 && IsInside(z, axis_z.out) &&
                         IsInside(y, axis_y.out) && IsInside(x, axis_x.out);
    sources[i] = present ? p.dy + (place * p.groups + group) * p.features : nullptr;
  }
  const int columns = 16 * kTiles * layout.warps_across;
  const Column column = FindColumn<kTiles>(layout, first_column + threadIdx.x % columns);
  const int z = column.z < axis_z.stride ? FindInWindow(axis_z, along_z, tap.z, column.z) : -1;
  for (int i = threadIdx.x; i < layout.sources - layout.places; i += blockDim.x) {
    int index = i / columns;
    const int x = FindInWindow(axis_x, along_x, tap.x + layout.box_width.Split(index), column.x);
    const int y = FindInWindow(axis_y, along_y, tap.y + index, column.y);
    const int row = ((z * axis_y.window + y) * axis_x.window + x) * p.channels + column.channel;
    const T* source = p.kernel + (int64_t{row} * p.groups + group) * p.features;
    sources[layout.places + i] = (z | y | x) >= 0 ? source : nullptr;
  }
}

// Where 16 bytes of a source lie in a stage. Any 8 sources an odd distance apart then fall in different banks.
__device__ uint32_t Swizzle(int source, int piece) { return source * kChunkBytes + (piece ^ (source >> 1 & 3)) * 16; }

// Starts to copy 16 bytes, or to write zeros unless `present`. The cache fetches the next chunk with them.
__device__ inline void CopyAsync(uint32_t to, const void* from, bool present) {
  asm volatile("cp.async.cg.shared.global.L2::128B [%0], [%1], 16, %2;" ::"r"(to), "l"(from), "r"(present ? 16 : 0));
}

template <typename T>
__device__ void StartCopy(const Params<T>& p, const Layout& layout, const T* const* sources, int chunk,
                          uint32_t stage) {
  const int piece = threadIdx.x % 4, feature = (chunk * kChunkBytes + piece * 16) / sizeof(T);
  stage += Swizzle(threadIdx.x / 4, piece);
#pragma unroll 4
  for (int i = threadIdx.x / 4; i < layout.sources; i += blockDim.x / 4, stage += blockDim.x / 4 * kChunkBytes) {
    const bool present = sources[i] && feature < p.features;
    CopyAsync(stage, present ? sources[i] + feature : p.dy, present);
  }
}

template <typename T>
__device__ uint4 LoadFragments(uint32_t row) {
  return RoundFactors<T>(__builtin_bit_cast(uint4, LoadMatrices<false>(row)));
}

// Adds one line of taps along x. `place` and `row` are the first sources of dy and the kernel that this lane addresses.
template <typename T, int kTiles, int kTaps>
__device__ void AddTaps(float (&sums)[kPeriods][kTiles][4], uint32_t stage, int place, int row, int columns) {
  const int lane = threadIdx.x % 32;
  uint4 dy[kPeriods + kTaps - 1];
#pragma unroll
  for (int i = 0; i < kPeriods + kTaps - 1; ++i) dy[i] = LoadFragments<T>(stage + Swizzle(place + i, lane / 8));
  const uint32_t halves[] = {stage + Swizzle(row, lane / 16), stage + Swizzle(row, 2 + lane / 16)};
#pragma unroll
  for (int tap = 0; tap < kTaps; ++tap) {
#pragma unroll
    for (int tile = 0; tile < kTiles; ++tile) {
      const int offset = (tap * columns + tile * 16) * kChunkBytes;
      const uint4 low = LoadFragments<T>(halves[0] + offset), high = LoadFragments<T>(halves[1] + offset);
#pragma unroll
      for (int i = 0; i < kPeriods; ++i) Mma<T>(sums[i][tile], low, dy[i + tap].x, dy[i + tap].y);
#pragma unroll
      for (int i = 0; i < kPeriods; ++i) Mma<T>(sums[i][tile], high, dy[i + tap].z, dy[i + tap].w);
    }
  }
}

// A lane holds 2 * kTiles columns of two strips.
template <typename T, int kTiles, int kVector>
__device__ void Store(const float (&sums)[kPeriods][kTiles][4], const Params<T>& p, const Layout& layout,
                      int64_t first_strip, int first_column, int group) {
  const auto& [axis_z, axis_y, axis_x] = p.axes;
  const int lane = threadIdx.x % 32, pitch = p.groups * p.channels, step = layout.axes[2].step.value * axis_x.stride;
#pragma unroll
  for (int side = 0; side < 2; ++side) {
    const Strip strip = FindStrip(layout, first_strip + lane % 4 * 2 + side);
#pragma unroll
    for (int first = 0; first < 2 * kTiles; first += kVector) {
      const Column column = FindColumn<kTiles>(layout, first_column + first * 8 + lane / 4);
      const int z = strip.z * axis_z.stride + column.z - layout.axes[0].crop;
      const int y = strip.y * axis_y.stride + column.y - layout.axes[1].crop;
      const int x = strip.x * axis_x.stride + column.x - layout.axes[2].crop;
      if (strip.row >= p.batch || column.z >= axis_z.stride || !IsInside(z, axis_z.size) || !IsInside(y, axis_y.size)) {
        continue;
      }
      const int64_t place = ((strip.row * axis_z.size + z) * axis_y.size + y) * axis_x.size + x;
      T* dx = p.dx + place * pitch + group * p.channels + column.channel;
#pragma unroll
      for (int i = 0; i < kPeriods; ++i, dx += int64_t{step} * pitch) {
        Pack<T, kVector> result;
#pragma unroll
        for (int v = 0; v < kVector; ++v) result.at[v] = T(sums[i][(first + v) / 2][(first + v) % 2 * 2 + side]);
        if (IsInside(x + i * step, axis_x.size)) *reinterpret_cast<Pack<T, kVector>*>(dx) = result;
      }
    }
  }
}

// The last five arguments are what the plan takes for granted.
template <typename T, int kTiles, int kMostThreads, int kPlannedStrips, int kPlannedPeriods, int kPlannedChunkBytes,
          int kMostTaps, int kMostStages>
__global__ void __launch_bounds__(kMostThreads, 2) PhasesKernel(const Params<T> p, const Layout layout) {
  static_assert(kPlannedStrips == kStrips && kPlannedPeriods == kPeriods && kPlannedChunkBytes == kChunkBytes);
  static_assert(kMostTaps <= 4 && kMostStages <= 4, "AddTaps and AwaitCopiesOfAtMost are written out up to 4");
  extern __shared__ __align__(128) char shared[];  // The stages, then the list of sources.
  const int stage_bytes = layout.sources * kChunkBytes;
  const uint32_t stages = __cvta_generic_to_shared(shared);
  const T** sources = reinterpret_cast<const T**>(shared + layout.stages * stage_bytes);

  const auto& [along_z, along_y, along_x] = layout.axes;
  const int columns = 16 * kTiles * layout.warps_across, lane = threadIdx.x % 32, warp = threadIdx.x / 32;
  const int own_strip = warp / layout.warps_across * kStrips, own_column = warp % layout.warps_across * 16 * kTiles;
  int block = blockIdx.x;
  const int first_column = layout.panels.Split(block) * columns, group = layout.groups.Split(block);
  const int64_t first_strip = int64_t{block} * layout.strips;
  const int chunks = CeilDiv<int>(p.features * sizeof(T), kChunkBytes);

  float sums[kPeriods][kTiles][4] = {};
  const auto add_box = [&](int3 tap) {
    ListSources<T, kTiles>(p, layout, first_strip, first_column, group, tap, sources);
    __syncthreads();
    // Each turn refills the stage that the last one emptied.
    for (int chunk = 1 - layout.stages, slot = 0; chunk < chunks; ++chunk) {
      const int ahead = chunk + layout.stages - 1;
      if (ahead < chunks) StartCopy(p, layout, sources, ahead, stages + slot * stage_bytes);
      CommitCopies();
      AwaitCopiesOfAtMost<kMostStages - 1>(layout.stages - 1);
      slot = slot + 1 == layout.stages ? 0 : slot + 1;
      if (chunk < 0) continue;
      __syncthreads();
      const uint32_t stage = stages + slot * stage_bytes;
      for (int line = 0; line < min(along_y.box, along_y.taps - tap.y); ++line) {
        const int place = (own_strip + lane % 8 + line) * layout.width.value;
        const int row = layout.places + line * along_x.box * columns + own_column + lane % 16;
        const int taps = min(along_x.box, along_x.taps - tap.x);
        if (taps == 1) AddTaps<T, kTiles, 1>(sums, stage, place, row, columns);
        if (taps == 2) AddTaps<T, kTiles, 2>(sums, stage, place, row, columns);
        if (taps == 3) AddTaps<T, kTiles, 3>(sums, stage, place, row, columns);
        if (taps == 4) AddTaps<T, kTiles, 4>(sums, stage, place, row, columns);
      }
      __syncthreads();
    }
  };
  for (int z = 0; z < along_z.taps; ++z) {
    for (int y = 0; y < along_y.taps; y += along_y.box) {
      for (int x = 0; x < along_x.taps; x += along_x.box) add_box(make_int3(x, y, z));
    }
  }

  if (layout.vectors) {
    Store<T, kTiles, 2 * kTiles>(sums, p, layout, first_strip + own_strip, first_column + own_column, group);
  } else {
    Store<T, kTiles, 1>(sums, p, layout, first_strip + own_strip, first_column + own_column, group);
  }
}

}  // namespace jax_cudnn::conv
