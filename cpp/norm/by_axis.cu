// The normalization and its gradients (norm.h) for any window and type, with one launch for each of the window's axes.
//
// One thread per element loops over the window along the launch's axis, and merges the sums that the launch before it
// left in the workspace. The last launch finishes the results. No atomics: every run gives the same bits.
#include "norm/formula.cuh"

namespace jax_cudnn::norm {
namespace {

constexpr int kThreads = 256;

// The axes merged so far, and the one to merge now: problem.axes[current].
struct Pass {
  Problem problem;
  int current;
  int64_t elements;
};

// A thread's element, and its surroundings along the pass's axis.
struct Line {
  int64_t at, stride, before, after;
  Axis axis;
  int64_t merged = 1;  // How many places each earlier sum covers.

  __device__ explicit Line(const Pass& pass) : at(int64_t{blockIdx.x} * kThreads + threadIdx.x) {
    stride = pass.problem.inner;
#pragma unroll
    for (int i = 2; i >= 0; --i) {
      if (i >= pass.problem.rank || i < pass.current) continue;
      axis = pass.problem.axes[i];
      before = at / stride % axis.length, after = axis.length - 1 - before;
      if (i > pass.current) merged *= size(), stride *= axis.length;
    }
  }

  __device__ int64_t size() const { return min(before, axis.back) + 1 + min(after, axis.ahead); }

  template <typename Visit>
  __device__ void ForEach(int64_t back, int64_t ahead, Visit visit) const {
    const int64_t last = at + min(after, ahead) * stride;
#pragma unroll 2
    for (int64_t q = at - min(before, back) * stride; q <= last; q += stride) visit(q);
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

template <typename T, typename Sum>
__global__ void __launch_bounds__(kThreads) ForwardKernel(const Pass pass, const Formula<Sum> formula,
                                                          const Forward<T, Sum> io, Moments<Sum> in, Moments<Sum> out) {
  const Line line(pass);
  if (line.at >= pass.elements) return;
  const Sum x = io.x[line.at], merged = line.merged;
  const Sum center = out.shift ? x : Read(io.means, line.at);
  const auto gap = [&](int64_t q) { return static_cast<Sum>(io.x[q]) - center + Read(in.shift, q); };

  Sum shift = 0, spread = 0;
  if (out.shift) {
    line.ForEach(line.axis.back, line.axis.ahead, [&](int64_t q) { shift += gap(q); });
    shift /= line.size();
  }
  line.ForEach(line.axis.back, line.axis.ahead, [&](int64_t q) {
    const Sum deviation = gap(q) - shift;
    spread += Read(in.spread, q) + merged * deviation * deviation;
  });
  if (out.shift) {
    out.shift[line.at] = shift, out.spread[line.at] = spread;
  } else {
    const Sum base = formula.Base(spread);
    io.y[line.at] = x * formula.Gain(base);
    if (io.base) io.base[line.at] = base;
  }
}

// A partial window's sum of x[q] - x, and a partial mirrored window's sums of pull[p] and pull[p] * (x - means[p]).
template <typename Sum>
struct Pulls {
  Sum *sum, *weight, *moment;
};

// The sums over windows of one place.
template <typename T, typename Sum>
__global__ void __launch_bounds__(kThreads)
    SeedKernel(int64_t elements, const Formula<Sum> formula, const Backward<T, Sum> io, Pulls<Sum> out) {
  const int64_t at = int64_t{blockIdx.x} * kThreads + threadIdx.x;
  if (at >= elements) return;
  const Sum x = io.x[at], base = io.base[at];
  const Sum pull = formula.Pull(x, base, static_cast<Sum>(io.dy[at]) * formula.Gain(base));
  out.weight[at] = pull, out.moment[at] = pull * (x - Read(io.means, at));
}

template <typename T, typename Sum>
__global__ void __launch_bounds__(kThreads) BackwardKernel(const Pass pass, const Formula<Sum> formula,
                                                           const Backward<T, Sum> io, Pulls<Sum> in, Pulls<Sum> out) {
  const Line line(pass);
  if (line.at >= pass.elements) return;
  const Sum x = io.x[line.at], merged = line.merged;
  Sum sum = 0, weight = 0, moment = 0;
  if (io.dmeans) {
    const Sum center = out.sum ? x : static_cast<Sum>(io.means[line.at]);
    line.ForEach(line.axis.back, line.axis.ahead,
                 [&](int64_t q) { sum += Read(in.sum, q) + merged * (static_cast<Sum>(io.x[q]) - center); });
  }
  line.ForEach(line.axis.ahead, line.axis.back, [&](int64_t p) {
    weight += in.weight[p], moment += in.moment[p] + in.weight[p] * (x - static_cast<Sum>(io.x[p]));
  });
  if (out.sum) {
    out.sum[line.at] = sum, out.weight[line.at] = weight, out.moment[line.at] = moment;
  } else {
    const Sum base = io.base[line.at], direct = static_cast<Sum>(io.dy[line.at]) * formula.Gain(base);
    io.dx[line.at] = direct - moment;
    if (io.dmeans) io.dmeans[line.at] = formula.Pull(x, base, direct) * sum;
  }
}

template <typename T, typename Sum>
void Start(const Problem& problem, const Forward<T, Sum>& io, Sum* workspace, cudaStream_t stream) {
  const int64_t n = problem.elements(), blocks = (n + kThreads - 1) / kThreads;
  Moments<Sum> in = {};
  for (int axis = problem.rank - 1; axis >= 0; --axis) {
    Moments<Sum> out = {};
    if (axis > 0) out = {workspace + (2 * axis - 2) * n, workspace + (2 * axis - 1) * n};
    ForwardKernel<<<blocks, kThreads, 0, stream>>>(Pass{problem, axis, n}, Formula<Sum>(problem), io, in, out);
    in = out;
  }
}

template <typename T, typename Sum>
void Start(const Problem& problem, const Backward<T, Sum>& io, Sum* workspace, cudaStream_t stream) {
  const int64_t n = problem.elements(), blocks = (n + kThreads - 1) / kThreads;
  const auto half = [&](int i) {
    Sum* const first = workspace + i % 2 * 3 * n;
    return Pulls<Sum>{first, first + n, first + 2 * n};
  };
  Pulls<Sum> in = half(0);
  in.sum = nullptr;
  SeedKernel<<<blocks, kThreads, 0, stream>>>(n, Formula<Sum>(problem), io, in);
  for (int axis = problem.rank - 1; axis >= 0; --axis) {
    const Pulls<Sum> out = axis > 0 ? half(problem.rank - axis) : Pulls<Sum>{};
    BackwardKernel<<<blocks, kThreads, 0, stream>>>(Pass{problem, axis, n}, Formula<Sum>(problem), io, in, out);
    in = out;
  }
}

template <typename Arrays>
cudaError_t Launch(const Problem& problem, const Arrays& arrays, void* workspace, cudaStream_t stream) {
  const auto launch = [&]<typename T>(T) {
    Start(problem, arrays.template As<T, SumOf<T>>(), static_cast<SumOf<T>*>(workspace), stream);
    return cudaGetLastError();
  };
  return problem.type == FloatType::kF64 ? launch(double{}) : WithNarrowType(problem.type, launch);
}

}  // namespace

cudaError_t LaunchByAxis(const Problem& problem, const Forward<>& io, void* workspace, cudaStream_t stream) {
  return Launch(problem, io, workspace, stream);
}

cudaError_t LaunchByAxis(const Problem& problem, const Backward<>& io, void* workspace, cudaStream_t stream) {
  return Launch(problem, io, workspace, stream);
}

}  // namespace jax_cudnn::norm
