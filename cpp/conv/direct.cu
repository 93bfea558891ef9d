// The data gradient without tensor cores: for depthwise layers, float64, and float32 at full precision.
//
// A thread owns one place of dx in four rows of the batch, and visits only the taps that reach it, so no product with
// an inserted zero is made. It loads 16 bytes of dy and of the kernel at a time where their sizes allow. In a depthwise
// layer those are neighbouring groups, each with a result of its own; otherwise they are features, summed into one.
#include <cuda_bf16.h>
#include <cuda_fp16.h>

#include <numeric>
#include <type_traits>

#include "conv/indexing.cuh"
#include "conv/kernels.h"

namespace jax_cudnn::conv {
namespace {

constexpr int kThreads = 128;
constexpr int kRows = 4;

// The taps that reach one place: w, w + tap_step, ... read dy at o, o - out_step, ...
struct Taps {
  int w, o;
};

struct Walk {
  Divisor size, stride;
  int tap_step, out_step;

  __device__ Taps First(const Axis& axis, int place) const {
    int w = 0;
    for (int rest = place + axis.low; w < axis.window && rest >= 0;) {
      int o = rest;
      const int remainder = stride.Split(o);
      if (remainder == 0) return {w, o};
      const int skip = axis.dilation == 1 ? remainder : 1;
      w += skip;
      rest -= skip * axis.dilation;
    }
    return {axis.window, -1};
  }

  template <typename Visit>
  __device__ void ForEach(const Axis& axis, Taps taps, Visit visit) const {
#pragma unroll 1
    for (; taps.w < axis.window && taps.o >= 0; taps.w += tap_step, taps.o -= out_step) {
      if (taps.o < axis.out) visit(taps);
    }
  }
};

struct Grid {
  int64_t threads, threads_per_row, dy_packs_per_row;
  Divisor threads_per_place, channels;
  Walk walks[3];
};

template <typename T, int kVector, bool kDepthwise>
__global__ void __launch_bounds__(kThreads) DirectKernel(const Params p, const Grid grid) {
  using Sum = std::conditional_t<std::is_same_v<T, double>, double, float>;
  using Pack = Vector<T, kVector>;
  constexpr int kResults = kDepthwise ? kVector : 1;
  const int64_t thread = int64_t{blockIdx.x} * kThreads + threadIdx.x;
  if (thread >= grid.threads) return;

  int64_t row = thread;
  int group = grid.threads_per_place.Split(row);
  const int channel = kDepthwise ? 0 : grid.channels.Split(group);
  Taps first[3];
#pragma unroll
  for (int a = 2; a >= 0; --a) first[a] = grid.walks[a].First(p.axes[a], grid.walks[a].size.Split(row));

  const int64_t element = thread + row * (kRows - 1) * grid.threads_per_row;
  row *= kRows;
  const int rows = min(int64_t{kRows}, p.batch - row);

  const int packs = kDepthwise ? 1 : p.features / kVector, pitch = p.groups * p.features / kVector;
  const Pack* dy = static_cast<const Pack*>(p.dy) + group * packs;
  const Pack* kernel = static_cast<const Pack*>(p.kernel) + group * packs;
  Sum sums[kRows][kResults] = {};
  grid.walks[0].ForEach(p.axes[0], first[0], [&](Taps z) {
    grid.walks[1].ForEach(p.axes[1], first[1], [&](Taps y) {
      const int64_t dy_line = ((row * p.axes[0].out + z.o) * p.axes[1].out + y.o) * p.axes[2].out;
      const int tap_line = (z.w * p.axes[1].window + y.w) * p.axes[2].window;
      grid.walks[2].ForEach(p.axes[2], first[2], [&](Taps x) {
        const Pack* dy_at = dy + (dy_line + x.o) * pitch;
        const Pack* kernel_at = kernel + ((tap_line + x.w) * p.channels + channel) * pitch;
#pragma unroll 1
        for (int k = 0; k < packs; ++k) {
          const Pack weights = kernel_at[k];
          Pack data[kRows];
#pragma unroll
          for (int r = 0; r < kRows; ++r) data[r] = dy_at[min(r, rows - 1) * grid.dy_packs_per_row + k];
#pragma unroll
          for (int i = 0; i < kRows * kVector; ++i) {
            const int r = i / kVector, v = i % kVector;
            sums[r][v % kResults] += Sum(data[r].values[v]) * Sum(weights.values[v]);
          }
        }
      });
    });
  });

#pragma unroll
  for (int r = 0; r < kRows; ++r) {
    Vector<T, kResults> result;
#pragma unroll
    for (int v = 0; v < kResults; ++v) result.values[v] = T(sums[r][v]);
    if (r < rows) static_cast<Vector<T, kResults>*>(p.dx)[element + r * grid.threads_per_row] = result;
  }
}

template <typename T>
cudaError_t Launch(const Params& p, cudaStream_t stream) {
  constexpr int kVector = 16 / sizeof(T);
  const bool depthwise = p.channels == 1 && p.features == 1 && p.groups % kVector == 0;
  const int threads_per_place = depthwise ? p.groups / kVector : p.groups * p.channels;
  constexpr int kFeatures = sizeof(T) > 2 ? kVector : 1;  // So many features of 16 bits go to the tensor cores.
  const int vector = depthwise ? kVector : p.features % kFeatures == 0 ? kFeatures : 1;
  Grid grid = {0, threads_per_place, p.groups * p.features / vector, threads_per_place, p.channels};
  for (int a = 0; a < 3; ++a) {
    const Axis& axis = p.axes[a];
    const int common = std::gcd(axis.stride, axis.dilation);
    grid.walks[a] = {axis.size, axis.stride, axis.stride / common, axis.dilation / common};
    grid.threads_per_row *= axis.size;
    grid.dy_packs_per_row *= axis.out;
  }
  grid.threads = CeilDiv(p.batch, kRows) * grid.threads_per_row;
  const auto kernel = depthwise    ? DirectKernel<T, kVector, true>
                      : vector > 1 ? DirectKernel<T, kFeatures, false>
                                   : DirectKernel<T, 1, false>;
  kernel<<<CeilDiv(grid.threads, kThreads), kThreads, 0, stream>>>(p, grid);
  return cudaGetLastError();
}

}  // namespace

cudaError_t LaunchDirect(const Params& params, cudaStream_t stream) {
  constexpr decltype(&LaunchDirect) kByType[] = {Launch<__half>, Launch<__nv_bfloat16>, Launch<float>, Launch<double>};
  return kByType[static_cast<int>(params.type)](params, stream);
}

}  // namespace jax_cudnn::conv
