// The data gradient for many channels, as an implicit GEMM: the tensor memory accelerator (TMA) reads dy and the kernel
// as they lie in memory, and wgmma multiplies them. It needs capability 9.0 exactly, and clusters. boxes.py plans it.
//
// The places of dx with one remainder by the stride, a phase, are a convolution of stride 1 with some of the taps. A
// tile is a box of 128 or 256 such places, over all spatial axes and the batch, by 64 to 256 channels. Each tap then
// reads one shifted box of dy, which TMA fetches whole, with zeros for the padding.
//
//   dy:      box of places, shifted by the tap --TMA--> [places, 128 bytes] --.
//                                                                              wgmma --> tile of dx
//   kernel:  the tap's channels ----------------TMA--> [channels, 128 bytes] -'
//
// Blocks are persistent and their warps specialized. One thread streams 128 bytes of features at a time through a ring
// of stages, and two warpgroups multiply them. Results go out through shared memory while the next tile is summed. The
// two blocks of a cluster take neighbouring boxes, and each multicasts half of the kernel to both. No atomics: every
// run gives the same bits.
//
// The forward pass is the same with the arrays' roles swapped: it has one phase, and TMA skips places by the stride.
//
// A group's channels are a multiple of 16 bytes. So are its features, or of 128 bytes if there are several groups.
#pragma once

#include "_conv/kernels/indexing.cuh"
#include "_conv/kernels/params.cuh"
#include "_cuda/kernels/hopper.cuh"
#include "_cuda/kernels/warp.cuh"

namespace jax_cudnn::conv {

using hopper::kLineBytes, hopper::kSwizzleBytes;
constexpr int kWarps = 8;  // That multiply.
constexpr int kMostStride = 16;

template <typename T, int kPlacesValue, int kChannelsValue, int kStagesValue>
struct Shape {
  static constexpr int kPlaces = kPlacesValue, kChannels = kChannelsValue, kStages = kStagesValue;
  static constexpr int kStageBytes = (kPlaces + kChannels) * kLineBytes;
  static constexpr int kPitch = (kChannels + 8) * sizeof(T);  // Of the results, padded against bank conflicts.
  static constexpr int kSharedBytes = kSwizzleBytes + kStages * kStageBytes + kPlaces * kPitch;
  using Element = T;
  using Params = conv::Params<T>;
};

// The taps of one phase: w, w + tap_step, ... join period i to dy at i + offset, i + offset - out_step, ...
struct Taps {
  int w, offset, count;
};

struct BoxAxis {
  Divisor phases, boxes, extent;  // `extent` periods to a box.
  int tap_step, out_step;
  int read_stride;  // The places of dy to a period: 1, or the stride of a forward pass.
  Taps taps[kMostStride];
};

struct Layout {
  TensorMap dy, kernel;
  BoxAxis axes[3];
  Divisor panels, groups;  // A panel is the channels of one tile.
  int rows;                // Of the batch, to a box.
  int pairs;               // Of tiles.
};

template <typename S>
constexpr int kBands = S::kPlaces / (16 * kWarps);  // A warp's bands of 16 places.

struct Tile {
  int phase[3], period[3], row, group, panel;

  __device__ Tile(const Layout& layout, int index) {
    panel = layout.panels.Split(index);
#pragma unroll
    for (int a = 2; a >= 0; --a) phase[a] = layout.axes[a].phases.Split(index);
    group = layout.groups.Split(index);
    index = 2 * index + blockIdx.x % 2;
#pragma unroll
    for (int a = 2; a >= 0; --a) period[a] = layout.axes[a].boxes.Split(index) * layout.axes[a].extent.value;
    row = index * layout.rows;
  }
};

// A stage has a line for each place, and then one for each channel.
template <typename S>
using Ring = hopper::Ring<S::kStages, S::kStageBytes>;

template <typename S>
__device__ void Fetch(const typename S::Params& p, const Layout& layout, const Tile& tile, Ring<S>& ring) {
  const auto for_each_tap = [&](int a, auto visit) {
    const BoxAxis& axis = layout.axes[a];
    const Taps taps = axis.taps[tile.phase[a]];
#pragma unroll 1
    for (int i = 0; i < taps.count; ++i)
      visit(taps.w + i * axis.tap_step, tile.period[a] * axis.read_stride + taps.offset - i * axis.out_step);
  };
  const int half = blockIdx.x % 2 * S::kChannels / 2, first = tile.group * p.features;
  for_each_tap(0, [&](int wz, int z) {
    for_each_tap(1, [&](int wy, int y) {
      for_each_tap(2, [&](int wx, int x) {
        const int tap = (wz * p.axes[1].window + wy) * p.axes[2].window + wx;
#pragma unroll 1
        for (int k = first; k < first + p.features; k += kLineBytes / sizeof(typename S::Element), ring.Advance()) {
          const Barrier full = ring.StartFilling();
          hopper::Load(ring.Stage(), layout.dy, full, k, x, y, z, tile.row);
          hopper::LoadForBoth(ring.Stage() + (S::kPlaces + half) * kLineBytes, layout.kernel, full, k,
                              tile.panel * S::kChannels + half, tap);
        }
      });
    });
  });
}

// Four warps share 64 places of the box in each band.
template <typename S>
__device__ int FirstPlace(int band) {
  return (threadIdx.x / 128 * kBands<S> + band) * 64;
}

template <typename S>
__device__ void Sum(const typename S::Params& p, const Layout& layout, const Tile& tile, Ring<S>& ring,
                    float (&sums)[kBands<S>][S::kChannels / 2]) {
  using T = S::Element;
  int steps = CeilDiv<int>(p.features * sizeof(T), kLineBytes);
#pragma unroll
  for (int a = 0; a < 3; ++a) steps *= layout.axes[a].taps[tile.phase[a]].count;
#pragma unroll 1
  for (int step = 0; step < steps; ++step, ring.Advance()) {
    ring.AwaitFull();
    hopper::Multiply(sums, [&] {
#pragma unroll
      for (int byte = 0; byte < kLineBytes; byte += 32) {
#pragma unroll
        for (int band = 0; band < kBands<S>; ++band) {
          hopper::StartProduct<T>(sums[band], ring.Stage() + FirstPlace<S>(band) * kLineBytes + byte,
                                  ring.Stage() + S::kPlaces * kLineBytes + byte);
        }
      }
    });
    if (threadIdx.x % 32 < 2) ring.empty[ring.slot].ArriveIn(threadIdx.x % 32);
  }
}

// A warp lays out its places in `results`, and then each lane sends one to dx.
template <typename S>
__device__ void Store(const typename S::Params& p, const Layout& layout, const Tile& tile, char* results,
                      const float (&sums)[kBands<S>][S::kChannels / 2]) {
  using T = S::Element;
  const int lane = threadIdx.x % 32;
  hopper::AwaitStores();
#pragma unroll
  for (int band = 0; band < kBands<S>; ++band) {
#pragma unroll
    for (int i = 0; i < S::kChannels / 2; i += 2) {
      auto* line = reinterpret_cast<Pack<T, 2>*>(results + (band * 16 + i % 4 * 4 + lane / 4) * S::kPitch);
      line[i / 4 * 4 + lane % 4] = {{T(sums[band][i]), T(sums[band][i + 1])}};
    }
  }
  hopper::PublishShared();

  int index = FirstPlace<S>(lane / 16) + threadIdx.x / 32 % 4 * 16 + lane % 16, at[3];
#pragma unroll
  for (int a = 2; a >= 0; --a)
    at[a] = (tile.period[a] + layout.axes[a].extent.Split(index)) * p.axes[a].stride + tile.phase[a];
  int64_t place = tile.row + index;
  bool inside = lane < 16 * kBands<S> && place < p.batch;
#pragma unroll
  for (int a = 0; a < 3; ++a) inside &= at[a] < p.axes[a].size, place = place * p.axes[a].size + at[a];
  const int channel = tile.panel * S::kChannels;
  if (inside) {
    hopper::StartStore(p.dx + (place * p.groups + tile.group) * p.channels + channel,
                       __cvta_generic_to_shared(results + lane * S::kPitch),
                       min(S::kChannels, p.channels - channel) * sizeof(T));
  }
}

template <typename T, int kPlaces, int kChannels, int kStages, int kThreads, int kCluster, int kSharedBytes>
__global__ void __launch_bounds__(kThreads, 1)
    BoxesKernel(const __grid_constant__ Params<T> p, const __grid_constant__ Layout layout) {
  using S = Shape<T, kPlaces, kChannels, kStages>;
  static_assert(kThreads == 32 * (kWarps + 1) && kCluster == 2 && kSharedBytes == S::kSharedBytes);
  __shared__ uint64_t barriers[2 * S::kStages];
  extern __shared__ char shared[];
  const uint32_t start = __cvta_generic_to_shared(shared);
  uint32_t gap = -start % kSwizzleBytes;
  // Keeps it from being worked out again before every product. The 256 by 64 tile has a shorter loop without this.
  if constexpr (kPlaces < 256 || kChannels > 64) asm volatile("" : "+r"(gap));
  char* const stages = shared + gap;
  const Barrier full{uint32_t(__cvta_generic_to_shared(barriers))}, empty = full[S::kStages];
  Ring<S> ring{full, empty, start + gap};
  if (threadIdx.x == 0) {
    for (int stage = 0; stage < S::kStages; ++stage) full[stage].Init(1), empty[stage].Init(2 * kWarps);
  }
  SyncCluster();

  const int warp = WarpIndex(), first = blockIdx.x / 2, clusters = gridDim.x / 2;
  if (warp < kWarps) {
    char* const results = stages + S::kStages * S::kStageBytes + warp * 16 * kBands<S> * S::kPitch;
    for (int index = first; index < layout.pairs; index += clusters) {
      float sums[kBands<S>][S::kChannels / 2] = {};
      const Tile tile(layout, index);
      Sum<S>(p, layout, tile, ring, sums);
      Store<S>(p, layout, tile, results, sums);
    }
    hopper::AwaitStores();
  } else if (threadIdx.x % 32 == 0) {
    for (int index = first; index < layout.pairs; index += clusters) Fetch<S>(p, layout, Tile(layout, index), ring);
  }
  __syncwarp();
  SyncCluster();  // No block may leave while the other can still signal it.
}

}  // namespace jax_cudnn::conv
