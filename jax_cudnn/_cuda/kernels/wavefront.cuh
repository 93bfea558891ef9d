// How one block walks the lattice of a sequence loss. wavefront.py plans it.
//
//             warp 0    warp 1    warp 2      A thread holds one column, and a step needs only a neighbour's value from
//   round 0   chunk 0                         the step before. Within a warp that is a shuffle. Each warp runs one
//   round 1   chunk 1 > chunk 0               chunk of steps behind the one that feeds it, so a block meets at one
//   round 2   chunk 2 > chunk 1 > chunk 0     barrier for each chunk, and not for each step.
//
// A row with more columns than threads is walked in strips, one after another.
#pragma once

namespace jax_cudnn {

// The warps that hold any of the columns first..last.
__device__ inline int BusyWarps(int first, int last) { return min(int(blockDim.x) / 32, (last - first) / 32 + 1); }

// Calls `work(0)` to `work(chunks - 1)`, starting `lag` rounds late. A warp whose lag is not in 0..warps-1 only waits.
template <typename Work>
__device__ void Wavefront(int lag, int warps, int chunks, Work work) {
  for (int round = 0; round < chunks + warps - 1; ++round) {
    if (lag >= 0 && lag < warps && round >= lag && round - lag < chunks) work(round - lag);
    __syncthreads();
  }
}

}  // namespace jax_cudnn
