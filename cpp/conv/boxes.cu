// The data gradient on Hopper's tensor cores, for many channels. It reads dy and the kernel as they lie in memory.
//
// The places of dx with one remainder by the stride, a phase, are a convolution of stride 1 with some of the taps. A
// tile is a box of 128 or 256 such places, over all spatial axes and the batch, by 64 to 256 channels. Each tap then
// reads one shifted box of dy, which the copy engine fetches whole, with zeros for the padding.
//
// A block stays for many tiles. One thread streams 128 bytes of features at a time through a ring of stages, and eight
// warps multiply them. Results go out through shared memory while the next tile is summed. The two blocks of a cluster
// take neighbouring boxes, and each fetches half of the kernel for both. No atomics: every run gives the same bits.
#include <cudaTypedefs.h>

#include <algorithm>
#include <array>
#include <numeric>

#include "common/driver.h"
#include "conv/hopper.cuh"
#include "conv/indexing.cuh"
#include "conv/kernels.h"

namespace jax_cudnn::conv {
namespace {

using hopper::kLineBytes;
constexpr int kWarps = 8;  // That multiply.
constexpr int kThreads = 32 * (kWarps + 1);
constexpr int kSwizzleBytes = 8 * kLineBytes;

template <typename T, int kPlacesValue, int kChannelsValue>
struct Shape {
  static constexpr int kPlaces = kPlacesValue, kChannels = kChannelsValue;
  static constexpr int kStageBytes = (kPlaces + kChannels) * kLineBytes;
  static constexpr int kPitch = (kChannels + 8) * sizeof(T);  // Of the results, padded against bank conflicts.
  static constexpr int kStages = ((225 << 10) - kPlaces * kPitch) / kStageBytes;
  static constexpr int kSharedBytes = kSwizzleBytes + kStages * kStageBytes + kPlaces * kPitch;
  using Element = T;
};

// The taps of one phase: w, w + tap_step, ... join cell i to dy at i + offset, i + offset - out_step, ...
struct Taps {
  int w, offset, count;
};

struct BoxAxis {
  Divisor phases, boxes, extent;  // `extent` cells to a box.
  int tap_step, out_step;
  Taps taps[kMaxBoxStride];
};

struct Layout {
  CUtensorMap dy, kernel;
  BoxAxis axes[3];
  Divisor panels, groups;  // A panel is the channels of one tile.
  int rows;                // Of the batch, to a box.
  int pairs;               // Of tiles.
};

#ifdef __CUDA_ARCH_FEAT_SM90_ALL

template <typename S>
constexpr int kBands = S::kPlaces / (16 * kWarps);  // A warp's bands of 16 places.

struct Tile {
  int phase[3], cell[3], row, group, panel;

  __device__ Tile(const Layout& layout, int index) {
    panel = layout.panels.Split(index);
#pragma unroll
    for (int a = 2; a >= 0; --a) phase[a] = layout.axes[a].phases.Split(index);
    group = layout.groups.Split(index);
    index = 2 * index + blockIdx.x % 2;
#pragma unroll
    for (int a = 2; a >= 0; --a) cell[a] = layout.axes[a].boxes.Split(index) * layout.axes[a].extent.value;
    row = index * layout.rows;
  }
};

template <typename S>
struct Ring {
  Barrier full, empty;  // The first stage's.
  uint32_t stages;
  int slot = 0, parity = 0;

  __device__ uint32_t Dy() const { return stages + slot * S::kStageBytes; }
  __device__ uint32_t Kernel() const { return Dy() + S::kPlaces * kLineBytes; }
  __device__ void Advance() {
    if (++slot == S::kStages) slot = 0, parity ^= 1;
  }
};

template <typename S>
__device__ void Fetch(const Params& p, const Layout& layout, const Tile& tile, Ring<S>& ring) {
  const auto for_each_tap = [&](int a, auto visit) {
    const BoxAxis& axis = layout.axes[a];
    const Taps taps = axis.taps[tile.phase[a]];
#pragma unroll 1
    for (int i = 0; i < taps.count; ++i)
      visit(taps.w + i * axis.tap_step, tile.cell[a] + taps.offset - i * axis.out_step);
  };
  const int half = blockIdx.x % 2 * S::kChannels / 2, first = tile.group * p.features;
  for_each_tap(0, [&](int wz, int z) {
    for_each_tap(1, [&](int wy, int y) {
      for_each_tap(2, [&](int wx, int x) {
        const int tap = (wz * p.axes[1].window + wy) * p.axes[2].window + wx;
#pragma unroll 1
        for (int k = first; k < first + p.features; k += kLineBytes / sizeof(typename S::Element), ring.Advance()) {
          const Barrier full = ring.full[ring.slot];
          ring.empty[ring.slot].Wait(ring.parity ^ 1);
          full.ArriveExpecting(S::kStageBytes);
          hopper::Load(ring.Dy(), layout.dy, full, k, x, y, z, tile.row);
          hopper::LoadForBoth(ring.Kernel() + half * kLineBytes, layout.kernel, full, k,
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
__device__ void Sum(const Params& p, const Layout& layout, const Tile& tile, Ring<S>& ring,
                    float (&sums)[kBands<S>][S::kChannels / 2]) {
  using T = S::Element;
  int steps = CeilDiv<int>(p.features * sizeof(T), kLineBytes);
#pragma unroll
  for (int a = 0; a < 3; ++a) steps *= layout.axes[a].taps[tile.phase[a]].count;
#pragma unroll 1
  for (int step = 0; step < steps; ++step, ring.Advance()) {
    ring.full[ring.slot].Wait(ring.parity);
    hopper::Multiply(sums, [&] {
#pragma unroll
      for (int byte = 0; byte < kLineBytes; byte += 32) {
#pragma unroll
        for (int band = 0; band < kBands<S>; ++band) {
          hopper::StartProduct<T>(sums[band], ring.Dy() + FirstPlace<S>(band) * kLineBytes + byte,
                                  ring.Kernel() + byte);
        }
      }
    });
    if (threadIdx.x % 32 < 2) ring.empty[ring.slot].ArriveIn(threadIdx.x % 32);
  }
}

// A warp lays out its places in `results`, and then each lane sends one to dx.
template <typename S>
__device__ void Store(const Params& p, const Layout& layout, const Tile& tile, char* results,
                      const float (&sums)[kBands<S>][S::kChannels / 2]) {
  using T = S::Element;
  const int lane = threadIdx.x % 32;
  hopper::AwaitStores();
#pragma unroll
  for (int band = 0; band < kBands<S>; ++band) {
#pragma unroll
    for (int i = 0; i < S::kChannels / 2; i += 2) {
      auto* line = reinterpret_cast<Vector<T, 2>*>(results + (band * 16 + i % 4 * 4 + lane / 4) * S::kPitch);
      line[i / 4 * 4 + lane % 4] = {{T(sums[band][i]), T(sums[band][i + 1])}};
    }
  }
  hopper::PublishShared();

  int index = FirstPlace<S>(lane / 16) + threadIdx.x / 32 % 4 * 16 + lane % 16, at[3];
#pragma unroll
  for (int a = 2; a >= 0; --a)
    at[a] = (tile.cell[a] + layout.axes[a].extent.Split(index)) * p.axes[a].stride + tile.phase[a];
  int64_t place = tile.row + index;
  bool inside = lane < 16 * kBands<S> && place < p.batch;
#pragma unroll
  for (int a = 0; a < 3; ++a) inside &= at[a] < p.axes[a].size, place = place * p.axes[a].size + at[a];
  const int channel = tile.panel * S::kChannels;
  if (inside) {
    hopper::StartStore(static_cast<T*>(p.dx) + (place * p.groups + tile.group) * p.channels + channel,
                       __cvta_generic_to_shared(results + lane * S::kPitch),
                       min(S::kChannels, p.channels - channel) * sizeof(T));
  }
}

#endif

template <typename S>
__global__ void __launch_bounds__(kThreads, 1)
    BoxesKernel(const __grid_constant__ Params p, const __grid_constant__ Layout layout) {
#ifdef __CUDA_ARCH_FEAT_SM90_ALL
  __shared__ uint64_t barriers[2 * S::kStages];
  extern __shared__ char shared[];
  char* const stages = shared + -__cvta_generic_to_shared(shared) % kSwizzleBytes;
  const Barrier full{uint32_t(__cvta_generic_to_shared(barriers))}, empty = full[S::kStages];
  Ring<S> ring{full, empty, uint32_t(__cvta_generic_to_shared(stages))};
  if (threadIdx.x < S::kStages) full[threadIdx.x].Init(1), empty[threadIdx.x].Init(2 * kWarps);
  SyncCluster();

  const int warp = __shfl_sync(~0u, threadIdx.x / 32, 0), first = blockIdx.x / 2, clusters = gridDim.x / 2;
  if (warp < kWarps) {
    char* const results = stages + S::kStages * S::kStageBytes + warp * 16 * kBands<S> * S::kPitch;
    for (int index = first; index < layout.pairs; index += clusters) {
      float sums[kBands<S>][S::kChannels / 2] = {};
      const Tile tile(layout, index);
      Sum(p, layout, tile, ring, sums);
      Store<S>(p, layout, tile, results, sums);
    }
    hopper::AwaitStores();
  } else if (threadIdx.x % 32 == 0) {
    for (int index = first; index < layout.pairs; index += clusters) Fetch(p, layout, Tile(layout, index), ring);
  }
  __syncwarp();
  SyncCluster();  // No block may leave while the other can still signal it.
#endif
}

// A shape, and the box that covers dx in the fewest tiles.
struct Tiling {
  void (*kernel)(Params, Layout);
  int places, channels, shared_bytes;
  std::array<int, 3> box;
  int64_t pairs = INT64_MAX;

  int Rows() const { return places / (box[0] * box[1] * box[2]); }
};

int Cells(const Axis& axis) { return CeilDiv(axis.size, axis.stride); }

template <typename S>
Tiling MakeTiling(const Params& p) {
  Tiling best{BoxesKernel<S>, S::kPlaces, S::kChannels, S::kSharedBytes};
  for (int x = S::kPlaces; x; x /= 2) {
    for (int y = S::kPlaces / x; y; y /= 2) {
      for (int z = S::kPlaces / (x * y); z; z /= 2) {
        const int64_t boxes = CeilDiv(p.batch, S::kPlaces / (x * y * z)) * CeilDiv(Cells(p.axes[0]), z) *
                              CeilDiv(Cells(p.axes[1]), y) * CeilDiv(Cells(p.axes[2]), x);
        if (CeilDiv(boxes, 2) < best.pairs) best.pairs = CeilDiv(boxes, 2), best.box = {z, y, x};
      }
    }
  }
  best.pairs *= int64_t{p.groups} * CeilDiv(p.channels, S::kChannels) * p.Phases();
  return best;
}

// A step takes a cycle for each line written to or read from shared memory. All shapes take as many steps.
template <typename T>
Tiling FastestTiling(const Params& p, int clusters) {
  const auto time = [&](const Tiling& t) {
    return CeilDiv(t.pairs, clusters) * (t.places + t.channels + t.places / 64 * (64 + t.channels));
  };
  constexpr int kWide = 512 / sizeof(T);
  return std::ranges::min({MakeTiling<Shape<T, 128, kWide>>(p), MakeTiling<Shape<T, 256, kWide / 2>>(p),
                           MakeTiling<Shape<T, 128, kWide / 2>>(p), MakeTiling<Shape<T, 256, 64>>(p)},
                          {}, time);
}

// Describes a dense tensor to the copy engine, innermost axis first. It rounds float32 to TF32 on the way.
template <typename T, size_t kRank>
bool Describe(CUtensorMap& map, const void* data, const int64_t (&shape)[kRank], const int (&box)[kRank]) {
  static const auto encode = DriverFunction<PFN_cuTensorMapEncodeTiled_v12000>("cuTensorMapEncodeTiled");
  cuuint64_t sizes[kRank], pitches[kRank], bytes = sizeof(T);
  cuuint32_t extents[kRank], ones[kRank];
  for (size_t i = 0; i < kRank; ++i)
    sizes[i] = shape[i], pitches[i] = bytes *= shape[i], extents[i] = box[i], ones[i] = 1;
  const auto type = sizeof(T) == 4 ? CU_TENSOR_MAP_DATA_TYPE_TFLOAT32 : CU_TENSOR_MAP_DATA_TYPE_UINT16;
  return encode && encode(&map, type, kRank, const_cast<void*>(data), sizes, pitches, extents, ones,
                          CU_TENSOR_MAP_INTERLEAVE_NONE, CU_TENSOR_MAP_SWIZZLE_128B, CU_TENSOR_MAP_L2_PROMOTION_L2_128B,
                          CU_TENSOR_MAP_FLOAT_OOB_FILL_NONE) == CUDA_SUCCESS;
}

BoxAxis MakeAxis(const Axis& axis, int extent) {
  const int common = std::gcd(axis.stride, axis.dilation);
  BoxAxis made{axis.stride, CeilDiv(Cells(axis), extent), extent, axis.stride / common, axis.dilation / common, {}};
  for (int w = 0; w < std::min(made.tap_step, axis.window); ++w) {
    const int shift = w * axis.dilation - axis.low, phase = (shift % axis.stride + axis.stride) % axis.stride;
    made.taps[phase] = {w, (phase - shift) / axis.stride, CeilDiv(axis.window - w, made.tap_step)};
  }
  return made;
}

template <typename T>
cudaError_t Launch(const Params& p, cudaStream_t stream) {
  int device, multiprocessors;
  if (cudaError_t error = cudaGetDevice(&device)) return error;
  if (cudaError_t error = cudaDeviceGetAttribute(&multiprocessors, cudaDevAttrMultiProcessorCount, device))
    return error;
  const Tiling tiling = FastestTiling<T>(p, multiprocessors / 2);
  if (tiling.pairs > INT32_MAX / 2 || p.batch > INT32_MAX / 2) return cudaErrorInvalidConfiguration;

  Layout layout;
  for (int a = 0; a < 3; ++a) layout.axes[a] = MakeAxis(p.axes[a], tiling.box[a]);
  layout.panels = CeilDiv(p.channels, tiling.channels), layout.groups = p.groups;
  layout.rows = tiling.Rows(), layout.pairs = tiling.pairs;
  const auto& [z, y, x] = p.axes;
  const int features = p.groups * p.features, line = kLineBytes / sizeof(T);
  if (!Describe<T>(layout.dy, p.dy, {features, x.out, y.out, z.out, p.batch},
                   {line, tiling.box[2], tiling.box[1], tiling.box[0], layout.rows}) ||
      !Describe<T>(layout.kernel, p.kernel, {features, p.channels, z.window * y.window * x.window},
                   {line, tiling.channels / 2, 1})) {
    return cudaErrorInvalidValue;
  }

  cudaLaunchAttribute pair{.id = cudaLaunchAttributeClusterDimension, .val = {.clusterDim = {2, 1, 1}}};
  const unsigned blocks = 2 * std::min(layout.pairs, multiprocessors / 2);
  const cudaLaunchConfig_t config{blocks, kThreads, size_t(tiling.shared_bytes), stream, &pair, 1};
  if (cudaError_t error =
          cudaFuncSetAttribute(tiling.kernel, cudaFuncAttributeMaxDynamicSharedMemorySize, tiling.shared_bytes))
    return error;
  return cudaLaunchKernelEx(&config, tiling.kernel, p, layout);
}

}  // namespace

bool HasBoxes() {
  cudaFuncAttributes attributes;  // Built for any other GPU, the kernel is empty, and so has no barriers.
  return cudaFuncGetAttributes(&attributes, BoxesKernel<Shape<__half, 128, 256>>) == cudaSuccess &&
         attributes.sharedSizeBytes > 0;
}

cudaError_t LaunchBoxes(const Params& params, cudaStream_t stream) {
  constexpr decltype(&LaunchBoxes) kByType[] = {Launch<__half>, Launch<__nv_bfloat16>, Launch<float>};
  return params.type == FloatType::kF64 ? cudaErrorInvalidValue
                                        : kByType[static_cast<int>(params.type)](params, stream);
}

}  // namespace jax_cudnn::conv
