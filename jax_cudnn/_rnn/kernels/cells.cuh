// One step of one unit of an LSTM, a GRU or a plain RNN.
//
// Every cell has a state c, which outside an LSTM is just h before rounding. The forward pass saves each step's
// derivatives rather than its gates: a *slope* for each gate, and in a gated cell two *carries*, which scale the
// gradient on its way to the step before. So the backward pass is one linear recurrence for all cells:
//
//   dc += dh * h_to_c;   dgates = dc * slopes, but an LSTM's last is dh * slope;   dc *= 1 - forgotten
#pragma once

#include "_cuda/kernels/approximate.cuh"
#include "_cuda/kernels/types.cuh"
#include "_rnn/kernels/sweep.cuh"

namespace jax_cudnn::rnn {

// The hardware's tanh is good to about 2^-11: enough for 16-bit types, not for float32.
template <typename E>
__device__ SumOf<E> Tanh(SumOf<E> x) {
  if constexpr (sizeof(E) == 8) {
    return tanh(x);
  } else if constexpr (sizeof(E) == 4) {
    // Both forms are computed, as a branch would cost more. Each is good to about 1e-6 where it is used.
    const float square = x * x, series = x * fmaf(square, fmaf(square, 2.f / 15, -1.f / 3), 1);
    const float ratio = fmaf(FastReciprocal(FastExp2(2 * kLog2e * x) + 1), -2, 1);
    return fabsf(x) < 0.125f ? series : ratio;
  } else {
    asm("tanh.approx.f32 %0, %0;" : "+f"(x));
    return x;
  }
}

template <typename E>
__device__ SumOf<E> Sigmoid(SumOf<E> x) {
  if constexpr (sizeof(E) == 8) {
    return 1 / (1 + exp(-x));
  } else {
    return sizeof(E) == 4 ? FastReciprocal(1 + FastExp2(-kLog2e * x)) : fmaf(Tanh<E>(0.5f * x), 0.5f, 0.5f);
  }
}

// The carries lie within 0..1, where float16 is the finer 16-bit type.
enum Carry {
  kHToC,           // In an LSTM: the derivative of h by c.
  kReset = kHToC,  // In a GRU, where it scales the gradient of h's share of the last gate.
  kForgotten,      // One less the forget gate, which itself is often too near 1 for 16 bits.
};

// A carry travels in the bits of an element.
template <typename E>
__device__ E PackCarry(SumOf<E> carry) {
  if constexpr (kIsSame<E, BFloat16>) {
    return __builtin_bit_cast(E, Half(carry));
  } else {
    return E(carry);
  }
}
__device__ inline float UnpackCarry(BFloat16 bits) { return __builtin_bit_cast(Half, bits); }
template <typename E>
__device__ SumOf<E> UnpackCarry(E carry) {
  return carry;
}

// One unit's step. Only Advance is on the critical path; Differentiate runs while the new h travels.
template <typename E, Layer kLayer>
struct Step {
  using Real = SumOf<E>;
  struct Derivatives {
    Real slopes[4], carries[2];
  };

  Real h;

  // Gives the next c. `a` has the gates before their activations; a GRU's last comes in two parts, x's and then h's.
  __device__ Real Advance(const Real (&a)[4], Real previous, Real clip) {
    previous_ = previous;
    if constexpr (kLayer.cell == Cell::kLstm) {
      gates_ = {Sigmoid<E>(a[0]), Sigmoid<E>(a[1]), Tanh<E>(a[2]), Sigmoid<E>(a[3])};
      const auto [i, f, g, o] = gates_.at;
      const Real unclipped = f * previous + i * g;
      is_clipped_ = kLayer.clips && (unclipped > clip || unclipped < -clip);
      const Real c = !is_clipped_ ? unclipped : unclipped < 0 ? -clip : clip;
      tanh_c_ = Tanh<E>(c);
      h = o * tanh_c_;
      return c;
    } else if constexpr (kLayer.cell == Cell::kGru) {
      const Real r = Sigmoid<E>(a[0]), z = Sigmoid<E>(a[1]), n = Tanh<E>(r * a[3] + a[2]);
      gates_ = {r, z, n, a[3]};
      return h = z * (previous - n) + n;
    } else {
      return h = kLayer.cell == Cell::kTanh ? Tanh<E>(a[0]) : a[0] < 0 ? 0 : a[0];
    }
  }

  __device__ Derivatives Differentiate() const {
    if constexpr (kLayer.cell == Cell::kLstm) {
      const auto [i, f, g, o] = gates_.at;
      const Real open = !is_clipped_, added = open * i * g, kept = open * f * previous_;
      return {{added - added * i, kept - kept * f, open * i - added * g, h - h * o}, {o - h * tanh_c_, 1 - open * f}};
    } else if constexpr (kLayer.cell == Cell::kGru) {
      const auto [r, z, n, n_h] = gates_.at;
      const Real dn = (1 - z) * (1 - n * n);
      return {{dn * n_h * r * (1 - r), (previous_ - n) * z * (1 - z), dn}, {r, 1 - z}};
    } else {
      return {{kLayer.cell == Cell::kTanh ? 1 - h * h : h > 0}};
    }
  }

 private:
  Pack<Real, 4> gates_;
  Real previous_, tanh_c_;
  bool is_clipped_;
};

}  // namespace jax_cudnn::rnn
