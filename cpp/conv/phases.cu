// The data gradient on tensor cores, for few channels.
//
// dx is cut into cells of stride_z * stride_y * stride_x places, the phases. Every phase of a cell reads the same
// few places of dy, so the whole is a convolution of stride 1 whose columns are (phase, channel). These fill a tile
// of 16 even when there are 3 channels, and no product with an inserted zero remains.
//
// A warp owns a panel of 16 * kTiles columns for 8 strips, each of 8 cells along x. Four lanes share a strip and
// load it straight into mma fragments, 16 bytes each: the order of a sum's terms is free, and the weights are packed
// to match. Neighbouring cells of a strip read overlapping places, so 11 loads serve 8 cells and 4 taps. A warp's
// strips lie above one another, so L1 serves the taps along y. The packing also orders the columns so that a lane
// ends with neighbouring ones, and stores them itself. There is no shared memory and no barrier.
//
//   weights  [groups, panels, taps_z, chunks, taps_y, taps_x, tiles, 2, 32 lanes, 16 bytes], zero where padded
//
// A group's features must be a multiple of 16 bytes. A vector of columns must be aligned and whole within dx.
#include <cuda_bf16.h>
#include <cuda_fp16.h>

#include <type_traits>

#include "conv/indexing.cuh"
#include "conv/kernels.h"

namespace jax_cudnn::conv {
namespace {

constexpr int kWarps = 4;
constexpr int kStrips = 8;  // To a warp: the n of mma.
constexpr int kCells = 8;   // To a strip.

struct Grid {
  int64_t warps;
  int first[3];  // The first place of dy that cell 0 reads.
  int crop[3];   // The phases of cell 0 that lie before dx.
  Divisor panels, groups, cells_y, strips_x, cells_z, step_x, channels, stride_x, stride_y;
};

// Its cells are x, x + step_x, ... Past the last strip, row is not below the batch.
struct Strip {
  int64_t row;
  int z, y, x;
};

__device__ Strip FindStrip(const Grid& grid, int64_t index) {
  const int y = grid.cells_y.Split(index);
  int run = grid.strips_x.Split(index);
  const int z = grid.cells_z.Split(index), offset = grid.step_x.Split(run);
  return {index, z, y, run * kCells * static_cast<int>(grid.step_x.value) + offset};
}

#define JAX_CUDNN_MMA(shape, type)                                           \
  asm("mma.sync.aligned." shape ".row.col.f32." type "." type                \
      ".f32 {%0, %1, %2, %3}, {%4, %5, %6, %7}, {%8, %9}, {%0, %1, %2, %3};" \
      : "+f"(sums[0]), "+f"(sums[1]), "+f"(sums[2]), "+f"(sums[3])           \
      : "r"(a.x), "r"(a.y), "r"(a.z), "r"(a.w), "r"(b0), "r"(b1))

// All three shapes sum over 32 bytes, and spread their 32-bit words over the lanes alike.
template <typename T>
__device__ void MultiplyAdd(float (&sums)[4], uint4 a, uint32_t b0, uint32_t b1) {
  if constexpr (std::is_same_v<T, float>) {
    JAX_CUDNN_MMA("m16n8k8", "tf32");
  } else if constexpr (std::is_same_v<T, __half>) {
    JAX_CUDNN_MMA("m16n8k16", "f16");
  } else {
    JAX_CUDNN_MMA("m16n8k16", "bf16");
  }
}

// Left to itself, mma would truncate.
__device__ uint32_t RoundToTf32(uint32_t bits) {
  asm("cvt.rna.tf32.f32 %0, %1;" : "=r"(bits) : "f"(__uint_as_float(bits)));
  return bits;
}

// Adds `taps` taps along x, at most kTaps, for one chunk. `line` is null outside dy; `x` is the first place read.
template <typename T, int kTiles, int kTaps>
__device__ void AddTaps(float (&sums)[kCells][kTiles][4], const uint4* weights, int taps, const uint4* line, int x,
                        int step, int size, int pitch) {
  uint4 dy[kCells + kTaps - 1];
#pragma unroll
  for (int i = 0; i < kCells + kTaps - 1; ++i) {
    const int at = x + i * step;
    const bool wanted = line && i < kCells + taps - 1 && IsInside(at, size);
    dy[i] = wanted ? __ldg(line + int64_t{at} * pitch) : uint4{};
  }
  if constexpr (std::is_same_v<T, float>) {
#pragma unroll
    for (uint4& v : dy) v = {RoundToTf32(v.x), RoundToTf32(v.y), RoundToTf32(v.z), RoundToTf32(v.w)};
  }
#pragma unroll
  for (int tap = 0; tap < kTaps; ++tap) {
    if (tap >= taps) break;
#pragma unroll
    for (int tile = 0; tile < kTiles; ++tile) {
      const uint4* fragments = weights + (tap * kTiles + tile) * 64;
      const uint4 low = __ldg(fragments), high = __ldg(fragments + 32);
#pragma unroll
      for (int i = 0; i < kCells; ++i) MultiplyAdd<T>(sums[i][tile], low, dy[i + tap].x, dy[i + tap].y);
#pragma unroll
      for (int i = 0; i < kCells; ++i) MultiplyAdd<T>(sums[i][tile], high, dy[i + tap].z, dy[i + tap].w);
    }
  }
}

// A lane holds 2 * kTiles columns of two strips.
template <typename T, int kTiles, int kVector>
__device__ void Store(const float (&sums)[kCells][kTiles][4], const Params& p, const Grid& grid, int64_t first_strip,
                      int group, int panel, int lane) {
  const auto& [along_z, along_y, along_x] = p.axes;
  const int pitch = p.groups * p.channels, step = grid.step_x.value * along_x.stride;
#pragma unroll
  for (int side = 0; side < 2; ++side) {
    const Strip strip = FindStrip(grid, first_strip + lane % 4 * 2 + side);
#pragma unroll
    for (int first = 0; first < 2 * kTiles; first += kVector) {
      int phase = panel * 16 * kTiles + first * 8 + lane / 4 * kVector;
      const int channel = grid.channels.Split(phase);
      const int x = strip.x * along_x.stride + grid.stride_x.Split(phase) - grid.crop[2];
      const int y = strip.y * along_y.stride + grid.stride_y.Split(phase) - grid.crop[1];
      const int z = strip.z * along_z.stride + phase - grid.crop[0];
      if (strip.row >= p.batch || phase >= along_z.stride || !IsInside(z, along_z.size) || !IsInside(y, along_y.size)) {
        continue;
      }
      const int64_t line = ((strip.row * along_z.size + z) * along_y.size + y) * along_x.size;
      T* dx = static_cast<T*>(p.dx) + line * pitch + group * p.channels + channel;
#pragma unroll
      for (int i = 0; i < kCells; ++i) {
        Vector<T, kVector> result;
#pragma unroll
        for (int v = 0; v < kVector; ++v) result.values[v] = T(sums[i][(first + v) / 2][(first + v) % 2 * 2 + side]);
        const int at = x + i * step;
        if (IsInside(at, along_x.size)) *reinterpret_cast<Vector<T, kVector>*>(dx + int64_t{at} * pitch) = result;
      }
    }
  }
}

template <typename T, int kTiles>
__global__ void __launch_bounds__(32 * kWarps, kTiles == 4   ? 2
                                               : kTiles == 2 ? 3
                                                             : 4)
    PhasesKernel(const Params p, const Packing packing, const Grid grid) {
  constexpr int kTaps = 4;
  const int lane = threadIdx.x % 32;
  int64_t warp = int64_t{blockIdx.x} * kWarps + threadIdx.x / 32;
  if (warp >= grid.warps) return;
  const int panel = grid.panels.Split(warp), group = grid.groups.Split(warp);
  const Strip strip = FindStrip(grid, warp * kStrips + lane / 4);

  const auto& [along_z, along_y, along_x] = p.axes;
  const auto& [taps_z, taps_y, taps_x] = packing.taps;
  const int packs = p.features * sizeof(T) / 16, pitch = p.groups * packs;
  const int64_t panel_size = int64_t{taps_z} * packing.chunks * taps_y * taps_x * kTiles * 64;
  const uint4* weights = static_cast<const uint4*>(p.weights) + (group * packing.panels + panel) * panel_size + lane;
  const uint4* dy = static_cast<const uint4*>(p.dy) + group * packs;

  // The packed taps are reversed, so they run forward over dy.
  float sums[kCells][kTiles][4] = {};
  for (int tap_z = 0; tap_z < taps_z; ++tap_z) {
    const int z = grid.first[0] + strip.z + tap_z * packing.steps[0];
    for (int chunk = 0; chunk < packing.chunks; ++chunk) {
      const int pack = chunk * 4 + lane % 4;
      const bool present = strip.row < p.batch && pack < packs && IsInside(z, along_z.out);
      for (int tap_y = 0; tap_y < taps_y; ++tap_y) {
        const int y = grid.first[1] + strip.y + tap_y * packing.steps[1];
        const int64_t offset = ((strip.row * along_z.out + z) * along_y.out + y) * along_x.out * pitch + pack;
        const uint4* line = present && IsInside(y, along_y.out) ? dy + offset : nullptr;
        for (int tap_x = 0; tap_x < taps_x; tap_x += kTaps) {
          const int x = grid.first[2] + strip.x + tap_x * packing.steps[2], taps = min(kTaps, taps_x - tap_x);
          AddTaps<T, kTiles, kTaps>(sums, weights, taps, line, x, packing.steps[2], along_x.out, pitch);
          weights += taps * kTiles * 64;
        }
      }
    }
  }

  if (packing.vector == 1) {
    Store<T, kTiles, 1>(sums, p, grid, warp * kStrips, group, panel, lane);
  } else {
    Store<T, kTiles, 2 * kTiles>(sums, p, grid, warp * kStrips, group, panel, lane);
  }
}

template <typename T>
cudaError_t Launch(const Params& p, const Packing& packing, cudaStream_t stream) {
  Grid grid;
  int cells[3];
  for (int a = 0; a < 3; ++a) {
    const Axis& axis = p.axes[a];
    grid.crop[a] = (axis.low % axis.stride + axis.stride) % axis.stride;
    grid.first[a] = (axis.low - grid.crop[a]) / axis.stride - (packing.taps[a] - 1) * packing.steps[a];
    cells[a] = CeilDiv(axis.size + grid.crop[a], axis.stride);
  }
  const int strips_x = CeilDiv(cells[2], kCells * packing.steps[2]) * packing.steps[2];
  grid.warps = CeilDiv(p.batch * cells[0] * cells[1] * strips_x, kStrips) * p.groups * packing.panels;
  grid.panels = packing.panels;
  grid.groups = p.groups;
  grid.cells_y = cells[1];
  grid.strips_x = strips_x;
  grid.cells_z = cells[0];
  grid.step_x = packing.steps[2];
  grid.channels = p.channels;
  grid.stride_x = p.axes[2].stride;
  grid.stride_y = p.axes[1].stride;
  const auto kernel = packing.tiles == 1   ? PhasesKernel<T, 1>
                      : packing.tiles == 2 ? PhasesKernel<T, 2>
                                           : PhasesKernel<T, 4>;
  kernel<<<CeilDiv(grid.warps, kWarps), 32 * kWarps, 0, stream>>>(p, packing, grid);
  return cudaGetLastError();
}

}  // namespace

cudaError_t LaunchPhases(const Params& params, const Packing& packing, cudaStream_t stream) {
  constexpr decltype(&LaunchPhases) kByType[] = {Launch<__half>, Launch<__nv_bfloat16>, Launch<float>};
  if (params.type == FloatType::kF64) return cudaErrorInvalidValue;
  return kByType[static_cast<int>(params.type)](params, packing, stream);
}

}  // namespace jax_cudnn::conv
