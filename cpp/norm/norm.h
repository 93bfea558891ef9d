// The fused normalization's arguments and launchers:
//
//   base[p] = k + scale * sum((x[q] - means[p])^2 for q in window(p))
//   y[p]    = x[p] * base[p]^-beta
//
// With pull[p] = 2 * scale * beta * dy[p] * x[p] * base[p]^(-beta - 1), the gradients are
//
//   dmeans[p] = pull[p] * sum(x[q] - means[p] for q in window(p))
//   dx[q]     = dy[q] * base[q]^-beta - sum(pull[p] * (x[q] - means[p]) for p whose window holds q)
//
// Every sum is taken one axis at a time, about a value of x that lies in the window, so that a large offset in the
// data cancels exactly before anything is rounded.
#pragma once

#include <cuda_runtime_api.h>

#include <cstdint>

#include "common/float_type.h"

namespace jax_cudnn::norm {

// One of the window's axes. The window reaches `back <= ahead < length` places each way.
struct Axis {
  int64_t length = 1, back = 0, ahead = 0;
};

// Arrays are [outer, axes[0], ..., axes[rank - 1], inner], and not empty.
struct Problem {
  FloatType type;
  int rank;
  int64_t outer, inner;
  Axis axes[3];
  double scale, beta, k;

  int64_t elements() const { return outer * axes[0].length * axes[1].length * axes[2].length * inner; }
};

// T is the data's type and Sum that of sums: double for double, else float.
template <typename T = void, typename Sum = void>
struct Forward {
  const T* x;
  const T* means;  // Null means zeros.
  T* y;
  Sum* base;  // Null unless a backward pass will follow.

  template <typename U, typename S>
  Forward<U, S> As() const {
    return {static_cast<const U*>(x), static_cast<const U*>(means), static_cast<U*>(y), static_cast<S*>(base)};
  }
};

template <typename T = void, typename Sum = void>
struct Backward {
  const T* x;
  const T* means;  // Null means zeros.
  const Sum* base;
  const T* dy;
  T* dx;
  T* dmeans;  // Null with means.

  template <typename U, typename S>
  Backward<U, S> As() const {
    return {static_cast<const U*>(x),  static_cast<const U*>(means), static_cast<const S*>(base),
            static_cast<const U*>(dy), static_cast<U*>(dx),          static_cast<U*>(dmeans)};
  }
};

// One pass over memory, for the problems that tiling.h describes.
struct Tiling;
cudaError_t LaunchTiled(const Problem&, const Tiling&, const Forward<>&, cudaStream_t);
cudaError_t LaunchTiled(const Problem&, const Tiling&, const Backward<>&, cudaStream_t);

// One pass for each axis, for any problem. The workspace holds ScratchArrays() arrays of sums, each shaped like x.
inline int ScratchArrays(const Problem& problem, const Forward<>&) { return 2 * (problem.rank - 1); }
inline int ScratchArrays(const Problem& problem, const Backward<>&) { return problem.rank == 1 ? 3 : 6; }
cudaError_t LaunchByAxis(const Problem&, const Forward<>&, void* workspace, cudaStream_t);
cudaError_t LaunchByAxis(const Problem&, const Backward<>&, void* workspace, cudaStream_t);

}  // namespace jax_cudnn::norm
