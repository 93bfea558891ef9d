// The normalization and its gradients (formula.cuh) for any window and type, as a separable filter: one launch for each
// of the window's axes, from the last to the first.
//
//   launch 1   . . . . .    launch 2   . . | . .
//              . - o - .               . . o . .      o is a thread's element. The second launch merges the sums that
//              . . . . .               . . | . .      the first left at o's neighbors, and so covers a 3 x 3 window.
//
// One thread per element loops over the window along the launch's axis, and merges the sums that the launch before it
// left. Only the last launch, whose `out` is null, writes the results. No atomics: every run gives the same bits.
#pragma once

#include "_norm/kernels/formula.cuh"

namespace jax_cudnn::norm {

// Arrays are [outer, axes[0], ..., axes[rank - 1], inner]. The axes after axes[current] are merged already.
template <typename Sum>
struct Pass {
  int64_t elements, inner;
  Axis axes[3];
  const Sum* weights[3];  // From an axis's `back` to its `ahead`. Null means ones.
  int rank, current;
};

// A thread's element, and its surroundings along the pass's axis.
template <typename Sum, int kThreads>
struct Line {
  int64_t at, stride, before, after;
  Axis axis;
  const Sum* weights;
  Sum merged = 1;  // The weight that each earlier sum covers.

  __device__ explicit Line(const Pass<Sum>& pass) : at(int64_t{blockIdx.x} * kThreads + threadIdx.x) {
    stride = pass.inner;
#pragma unroll
    for (int i = 2; i >= 0; --i) {
      if (i >= pass.rank || i < pass.current) continue;
      axis = pass.axes[i], weights = pass.weights[i];
      before = at / stride % axis.length, after = axis.length - 1 - before;
      if (i > pass.current) merged *= Inside(), stride *= axis.length;
    }
  }

  // The weight of the window's places that exist.
  __device__ Sum Inside() const {
    if (!weights) return min(before, axis.back) + 1 + min(after, axis.ahead);
    Sum inside = 0;
    InWindow([&](int64_t, Sum weight) { inside += weight; });
    return inside;
  }

  // These call visit(element, weight): for the places in this one's window, and for those in whose window it is.
  __device__ void InWindow(auto visit) const { ForEach(axis.back, axis.ahead, 1, visit); }
  __device__ void InMirrored(auto visit) const { ForEach(axis.ahead, axis.back, -1, visit); }

 private:
  __device__ void ForEach(int64_t back, int64_t ahead, int sign, auto visit) const {
#pragma unroll 2
    for (int64_t step = -min(before, back), last = min(after, ahead); step <= last; ++step) {
      visit(at + step * stride, weights ? weights[axis.back + sign * step] : 1);
    }
  }
};

// A null array holds zeros.
template <typename T>
__device__ SumOf<T> Read(const T* array, int64_t at) {
  return array ? static_cast<SumOf<T>>(array[at]) : 0;
}

// The mean of a partial window is x + shift, and its squared deviations from that sum to spread.
template <typename Sum>
struct Moments {
  Sum *shift, *spread;
};

template <typename T, int kThreads, typename Sum = SumOf<T>>
__global__ void __launch_bounds__(kThreads)
    AxisForward(const Pass<Sum> pass, const Formula<Sum> formula, const Varying<Sum> varying, const Forward<T> io,
                Moments<Sum> in, Moments<Sum> out) {
  const Line<Sum, kThreads> line(pass);
  if (line.at >= pass.elements) return;
  const Sum x = io.x[line.at], merged = line.merged;
  const Sum center = out.shift ? x : Read(io.means, line.at);
  const auto gap = [&](int64_t q) { return static_cast<Sum>(io.x[q]) - center + Read(in.shift, q); };

  Sum shift = 0, spread = 0;
  if (out.shift) {
    line.InWindow([&](int64_t q, Sum w) { shift += w * gap(q); });
    if (const Sum inside = line.Inside(); inside > 0) shift /= inside;
  }
  line.InWindow([&](int64_t q, Sum w) {
    const Sum deviation = gap(q) - shift;
    spread += w * (Read(in.spread, q) + merged * deviation * deviation);
  });
  if (out.shift) {
    out.shift[line.at] = shift, out.spread[line.at] = spread;
  } else {
    io.y[line.at] = varying.FormulaAt(line.at, formula).Output(x, spread, varying.CorrectionAt(line.at));
    if (io.squares) io.squares[line.at] = spread;
  }
}

// The sum of x[q] - x over a partial window; and over a partial mirrored window, the sums of indirect[p] (`weight`) and
// of indirect[p] * (x - means[p]) (`moment`).
template <typename Sum>
struct BackwardSums {
  Sum *sum, *weight, *moment;
};

template <typename T, typename Sum>
__device__ Slopes<Sum> SlopesAt(int64_t at, const Formula<Sum>& formula, const Varying<Sum>& varying,
                                const Backward<T>& io) {
  return varying.FormulaAt(at, formula).Differentiate(io.x[at], io.squares[at], varying.CorrectionAt(at), io.dy[at]);
}

// Starts the backward pass, with the sums over windows of a single place.
template <typename T, int kThreads, typename Sum = SumOf<T>>
__global__ void __launch_bounds__(kThreads)
    SeedBackward(int64_t elements, const Formula<Sum> formula, const Varying<Sum> varying, const Backward<T> io,
                 BackwardSums<Sum> out) {
  const int64_t at = int64_t{blockIdx.x} * kThreads + threadIdx.x;
  if (at >= elements) return;
  const Slopes<Sum> own = SlopesAt(at, formula, varying, io);
  out.weight[at] = own.indirect, out.moment[at] = own.indirect * (Read(io.x, at) - Read(io.means, at));
  if (io.terms) own.terms.Store(io.terms + at, io.term_count);
}

template <typename T, int kThreads, typename Sum = SumOf<T>>
__global__ void __launch_bounds__(kThreads)
    AxisBackward(const Pass<Sum> pass, const Formula<Sum> formula, const Varying<Sum> varying, const Backward<T> io,
                 BackwardSums<Sum> in, BackwardSums<Sum> out) {
  const Line<Sum, kThreads> line(pass);
  if (line.at >= pass.elements) return;
  const Sum x = io.x[line.at], merged = line.merged;
  Sum sum = 0, weight = 0, moment = 0;
  if (io.means) {
    const Sum center = out.sum ? x : static_cast<Sum>(io.means[line.at]);
    line.InWindow(
        [&](int64_t q, Sum w) { sum += w * (Read(in.sum, q) + merged * (static_cast<Sum>(io.x[q]) - center)); });
  }
  line.InMirrored([&](int64_t p, Sum w) {
    weight += w * in.weight[p], moment += w * (in.moment[p] + in.weight[p] * (x - static_cast<Sum>(io.x[p])));
  });
  if (out.sum) {
    out.sum[line.at] = sum, out.weight[line.at] = weight, out.moment[line.at] = moment;
  } else {
    const Slopes<Sum> own = SlopesAt(line.at, formula, varying, io);
    io.dx[line.at] = own.direct - moment;
    if (io.dmeans) io.dmeans[line.at] = own.indirect * sum;
  }
}

}  // namespace jax_cudnn::norm
