// The data gradient without tensor cores: for depthwise layers, float64, float32 at full precision, and GPUs below
// capability 8.0. direct.py plans it.
//
// A thread owns one place of dx in kRows rows of the batch, and visits only the taps that reach it, so no product with
// an inserted zero is made. It loads 16 bytes of dy and of the kernel at a time where their sizes allow. In a depthwise
// layer those are neighbouring groups, each with a result of its own; otherwise they are features, summed into one.
//
//   dx     0   1   2   3   4   5        stride 2, window 3
//   dy[0]  w0  w1  w2
//   dy[1]          w0  w1  w2           The thread of dx[2] visits (dy[1], w0) and (dy[0], w2).
#pragma once

#include "_conv/kernels/indexing.cuh"
#include "_conv/kernels/params.cuh"

namespace jax_cudnn::conv {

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

struct Layout {
  int64_t threads, threads_per_row, dy_packs_per_row;
  Divisor threads_per_place, channels;
  Walk walks[3];
};

template <typename T, int kVector, bool kDepthwise, int kThreads, int kRows>
__global__ void __launch_bounds__(kThreads, 6) DirectKernel(const Params<T> p, const Layout layout) {
  using Sum = SumOf<T>;
  using Factors = Pack<T, kVector>;
  constexpr int kResults = kDepthwise ? kVector : 1;
  const int64_t thread = int64_t{blockIdx.x} * kThreads + threadIdx.x;
  if (thread >= layout.threads) return;

  int64_t row = thread;
  int group = layout.threads_per_place.Split(row);
  const int channel = kDepthwise ? 0 : layout.channels.Split(group);
  Taps first[3];
#pragma unroll
  for (int a = 2; a >= 0; --a) first[a] = layout.walks[a].First(p.axes[a], layout.walks[a].size.Split(row));

  const int64_t element = thread + row * (kRows - 1) * layout.threads_per_row;
  row *= kRows;
  const int rows = min(int64_t{kRows}, p.batch - row);

  const int packs = kDepthwise ? 1 : p.features / kVector, pitch = p.groups * p.features / kVector;
  const Factors* dy = reinterpret_cast<const Factors*>(p.dy) + group * packs;
  const Factors* kernel = reinterpret_cast<const Factors*>(p.kernel) + group * packs;
  Sum sums[kRows][kResults] = {};
  layout.walks[0].ForEach(p.axes[0], first[0], [&](Taps z) {
    layout.walks[1].ForEach(p.axes[1], first[1], [&](Taps y) {
      const int64_t dy_line = ((row * p.axes[0].out + z.o) * p.axes[1].out + y.o) * p.axes[2].out;
      const int tap_line = (z.w * p.axes[1].window + y.w) * p.axes[2].window;
      layout.walks[2].ForEach(p.axes[2], first[2], [&](Taps x) {
        const Factors* dy_at = dy + (dy_line + x.o) * pitch;
        const Factors* kernel_at = kernel + ((tap_line + x.w) * p.channels + channel) * pitch;
#pragma unroll 1
        for (int k = 0; k < packs; ++k) {
          const Factors weights = kernel_at[k];
          Factors data[kRows];
#pragma unroll
          for (int r = 0; r < kRows; ++r) data[r] = dy_at[min(r, rows - 1) * layout.dy_packs_per_row + k];
#pragma unroll
          for (int i = 0; i < kRows * kVector; ++i) {
            const int r = i / kVector, v = i % kVector;
            sums[r][v % kResults] += Sum(data[r].at[v]) * Sum(weights.at[v]);
          }
        }
      });
    });
  });

#pragma unroll
  for (int r = 0; r < kRows; ++r) {
    Pack<T, kResults> result;
#pragma unroll
    for (int v = 0; v < kResults; ++v) result.at[v] = T(sums[r][v]);
    if (r < rows) reinterpret_cast<Pack<T, kResults>*>(p.dx)[element + r * layout.threads_per_row] = result;
  }
}

}  // namespace jax_cudnn::conv
