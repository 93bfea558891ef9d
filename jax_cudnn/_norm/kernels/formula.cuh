// The normalization's arrays and the pointwise parts of its formulas, which both families of kernels share:
//
//   squares[p] = sum(w(q - p) * (x[q] - means[p])^2 for q in window(p))
//   base[p]    = k + scale * correction[p] * squares[p]
//   y[p]       = x[p] * base[p]^-beta
//
// The edge correction is 1, or with `renormalize` the window's whole weight over that which lies inside the array.
//
// x reaches the loss directly, as a numerator, and indirectly through the squares of the windows that hold it:
//
//   direct[p]   = dy[p] * base[p]^-beta
//   indirect[p] = 2 * scale * correction[p] * beta * direct[p] * x[p] / base[p], or -2 times the gradient in squares[p]
//   dx[q]       = direct[q] - sum(w(q - p) * indirect[p] * (x[q] - means[p]) for p whose window holds q)
//   dmeans[p]   = indirect[p] * sum(w(q - p) * (x[q] - means[p]) for q in window(p))
//
// Every sum is taken one axis at a time, about a value of x that lies in the window, so that a large offset in the
// data cancels exactly before anything is rounded.
#pragma once

#include "_cuda/kernels/approximate.cuh"
#include "_cuda/kernels/types.cuh"

namespace jax_cudnn::norm {

// One of the window's axes. The window reaches `back <= ahead < length` places each way.
struct Axis {
  int64_t length = 1, back = 0, ahead = 0;
};

// All arrays have one shape, and are not empty.
template <typename T>
struct Forward {
  const T* x;
  const T* means;  // Null means zeros.
  T* y;
  SumOf<T>* squares;  // Null unless a backward pass will follow.
};

template <typename T>
struct Backward {
  const T* x;
  const T* means;  // Null means zeros.
  const SumOf<T>* squares;
  const T* dy;
  T* dx;
  T* dmeans;        // Null if means is.
  SumOf<T>* terms;  // [3, term_count] partial sums of Terms, or null if no constant is learned.
  int64_t term_count;
};

__device__ inline float Log2(float x) { return FastLog2(x); }
__device__ inline float Exp2(float x) { return FastExp2(x); }
__device__ inline float Reciprocal(float x) { return FastReciprocal(x); }
__device__ inline double Log2(double x) { return log2(x); }
__device__ inline double Exp2(double x) { return exp2(x); }
__device__ inline double Reciprocal(double x) { return 1 / x; }

// Of the gradients in alpha, beta and k, less the factors that a channel's places share.
template <typename Sum>
struct Terms {
  Sum alpha, beta, k;

  __device__ void Add(const Terms& other) { alpha += other.alpha, beta += other.beta, k += other.k; }
  __device__ void Store(Sum* to, int64_t apart) const { to[0] = alpha, to[apart] = beta, to[2 * apart] = k; }
};

// What the backward pass knows of a place by itself.
template <typename Sum>
struct Slopes {
  Sum direct, indirect;
  Terms<Sum> terms;
};

template <typename Sum>
struct Formula {
  Sum scale, beta, k;
  Sum indirect_scale;  // 2 * scale * beta.

  __device__ Sum Output(Sum x, Sum squares, Sum correction) const {
    return x * Exp2(-beta * Log2(k + scale * correction * squares));
  }

  __device__ Slopes<Sum> Differentiate(Sum x, Sum squares, Sum correction, Sum dy) const {
    const Sum base = k + scale * correction * squares, log = Log2(base), direct = dy * Exp2(-beta * log);
    const Sum ratio = x * Reciprocal(base);  // Dividing x first keeps the products in range when x is huge.
    return {direct,
            indirect_scale * correction * direct * ratio,
            {direct * ratio * (correction * squares), direct * x * log, direct * ratio}};
  }
};

// Finds an element's index along some neighboring axes.
struct Coordinate {
  int64_t stride, count;

  __device__ int64_t operator()(int64_t element) const { return element / stride % count; }
};

// What of the formula may differ between elements. A null array means that it does not.
template <typename Sum>
struct Varying {
  const Sum* constants;    // [groups, C, 3]: a factor of the scale, beta and k.
  const Sum* corrections;  // [the window's axes]
  Coordinate group, channel, place;

  __device__ Formula<Sum> FormulaAt(int64_t element, const Formula<Sum>& common) const {
    if (!constants) return common;
    const Sum* own = constants + (group(element) * channel.count + channel(element)) * 3;
    return {common.scale * own[0], own[1], own[2], 2 * common.scale * own[0] * own[1]};
  }
  __device__ Sum CorrectionAt(int64_t element) const { return corrections ? corrections[place(element)] : 1; }
};

}  // namespace jax_cudnn::norm
