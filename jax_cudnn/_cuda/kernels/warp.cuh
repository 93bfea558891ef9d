// What the lanes of a warp work out together.
#pragma once

namespace jax_cudnn {

constexpr unsigned kAllLanes = ~0u;

// The shuffle shows the compiler that branches on the result never split a warp.
__device__ inline int WarpIndex() { return __shfl_sync(kAllLanes, threadIdx.x / 32, 0); }

__device__ inline int SumOverWarp(int value) {
#if __CUDA_ARCH__ >= 800
  return __reduce_add_sync(kAllLanes, value);
#else
  for (int distance = 16; distance; distance /= 2) value += __shfl_xor_sync(kAllLanes, value, distance);
  return value;
#endif
}

__device__ inline float MaxOverWarp(float value) {
  for (int distance = 16; distance; distance /= 2) value = fmaxf(value, __shfl_xor_sync(kAllLanes, value, distance));
  return value;
}

}  // namespace jax_cudnn
