// What differs between float16, bfloat16 and float32: storage and the activations.
#pragma once

#include "_cuda/kernels/approximate.cuh"
#include "_cuda/kernels/product.cuh"

namespace jax_cudnn::rnn {

using namespace team;

template <typename E>
constexpr bool kIsWide = sizeof(E) == 4;

template <typename E>
__device__ Pack<E, 4> PackGates(float4 v) {
  return {{E(v.x), E(v.y), E(v.z), E(v.w)}};
}

constexpr float kLog2E = 1.44269504f;

// The hardware's tanh is good to about 2^-11: enough for 16-bit types, not for float32.
template <typename E>
__device__ float Tanh(float x) {
  if constexpr (kIsWide<E>) {
    // Both forms are computed, as a branch would cost more. Each is good to about 1e-6 where it is used.
    const float square = x * x, series = x * fmaf(square, fmaf(square, 2.f / 15, -1.f / 3), 1);
    const float ratio = fmaf(FastReciprocal(FastExp2(2 * kLog2E * x) + 1), -2, 1);
    return fabsf(x) < 0.125f ? series : ratio;
  } else {
    asm("tanh.approx.f32 %0, %0;" : "+f"(x));
    return x;
  }
}

template <typename E>
__device__ float Sigmoid(float x) {
  return kIsWide<E> ? FastReciprocal(1 + FastExp2(-kLog2E * x)) : fmaf(Tanh<E>(0.5f * x), 0.5f, 0.5f);
}

}  // namespace jax_cudnn::rnn
