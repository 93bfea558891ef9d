// The cells: all that differs between an LSTM, a GRU and a plain RNN.
//
// Every cell has a memory c, which outside an LSTM is just h before rounding. The forward pass saves each step's
// derivatives rather than its gates, so the backward pass is one linear recurrence for all cells:
//
//   dc += dh * to_memory;   dgates = dc * gates, but an LSTM's last is dh * gates.w;   dc *= 1 - forgotten
#pragma once

#include "_rnn/kernels/element.cuh"
#include "_rnn/kernels/sweep.cuh"

namespace jax_cudnn::rnn {

constexpr bool IsGated(Cell cell) { return cell == Cell::kLstm || cell == Cell::kGru; }

// Calls `body` with the cell as a constant, so that its loops have no branches. Both plain RNNs share one body.
__device__ void WithCell(Cell cell, auto body) {
  if (cell == Cell::kLstm) {
    body(Cell::kLstm);
  } else if (cell == Cell::kGru) {
    body(Cell::kGru);
  } else {
    body(cell == Cell::kTanh ? Cell::kTanh : Cell::kRelu);
  }
}

struct Slopes {
  float4 gates;
  float to_memory;
  float forgotten;  // Saved in place of the share kept, which is often too near 1 for 16 bits.
};

template <typename E>
using CarryElement = Conditional<kIsWide<E>, float, Half>;
template <typename E>
using Carry = Pack<CarryElement<E>, 2>;  // to_memory and forgotten, as stored

// One unit's step. Only Advance is on the critical path; Differentiate runs while the new h travels.
template <typename E>
struct Step {
  float h, c;

  __device__ void Advance(Cell cell, float4 a, float previous, float clip) {
    previous_ = previous;
    if (cell == Cell::kLstm) {
      gates_ = {Sigmoid<E>(a.x), Sigmoid<E>(a.y), Tanh<E>(a.z), Sigmoid<E>(a.w)};  // i, f, g, o
      c = Unclipped();
      c = fabsf(c) > clip ? copysignf(clip, c) : c;
      tanh_c_ = Tanh<E>(c);
      h = gates_.w * tanh_c_;
    } else if (cell == Cell::kGru) {
      const float r = Sigmoid<E>(a.x), z = Sigmoid<E>(a.y), n = Tanh<E>(fmaf(r, a.w, a.z));
      gates_ = {r, z, n, a.w};
      h = c = fmaf(z, previous - n, n);
    } else {
      h = c = cell == Cell::kTanh ? Tanh<E>(a.x) : a.x < 0 ? 0 : a.x;
    }
  }

  __device__ Slopes Differentiate(Cell cell, float clip) const {
    if (cell == Cell::kLstm) {
      const auto [i, f, g, o] = gates_;
      const float open = fabsf(Unclipped()) > clip ? 0 : 1;
      return {{open * g * i * (1 - i), open * previous_ * f * (1 - f), open * i * (1 - g * g), h * (1 - o)},
              o * (1 - tanh_c_ * tanh_c_),
              1 - open * f};
    }
    if (cell == Cell::kGru) {
      const auto [r, z, n, n_h] = gates_;
      const float dn = (1 - z) * (1 - n * n);
      return {{dn * n_h * r * (1 - r), (previous_ - n) * z * (1 - z), dn, dn * r}, 1, 1 - z};
    }
    return {{cell == Cell::kTanh ? 1 - h * h : h > 0, 0, 0, 0}, 1, 1};
  }

 private:
  __device__ float Unclipped() const { return fmaf(gates_.y, previous_, gates_.x * gates_.z); }

  float4 gates_;
  float previous_, tanh_c_;
};

}  // namespace jax_cudnn::rnn
