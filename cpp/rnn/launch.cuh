// Picks a kernel variant for a sweep, and launches its teams.
#pragma once

#include <algorithm>
#include <map>
#include <mutex>
#include <tuple>
#include <vector>

#include "rnn/backward.cuh"
#include "rnn/forward.cuh"

namespace jax_cudnn::rnn {

template <template <typename> class Pass, typename S>
__global__ __launch_bounds__(kThreads,
                             S::kBlocksPerMultiprocessor) void SweepKernel(const __grid_constant__ Sweep sweep,
                                                                           const __grid_constant__ Teams teams) {
  extern __shared__ uint4 shared[];
#if __CUDA_ARCH__ < 900
  if constexpr (S::kClustered)
    __trap();  // Never launched: such a GPU reports room for no cluster.
  else
#endif
    Pass<S>::Run(sweep, teams, reinterpret_cast<char*>(shared));
}

// A kernel, with the sizes that launching it takes.
struct Variant {
  void (*kernel)(Sweep, Teams);
  int tiles, blocks;     // of a team
  size_t shared_bytes;   // of a block
  size_t message_bytes;  // of a team in global memory
};

template <template <typename> class Pass, typename S>
Variant MakeVariant(int hidden) {
  using P = Pass<S>;
  const int blocks = S::Blocks(hidden);
  return {SweepKernel<Pass, S>, S::kTiles, blocks, S::kTiles * (P::Mail::kInboxBytes + sizeof(typename P::Tile)),
          size_t{2} * S::kTiles * P::MessageBytes(blocks) * (P::kSameMessageForAll ? 1 : blocks)};
}

// The variant with the first of the depths that holds `hidden`; it has no kernel if none does.
template <typename E, int kTiles, bool kClustered, int kDepth, int... kDeeper>
Variant FirstThatFits(int hidden, bool backward) {
  using S = Shape<E, kDepth, kTiles, kClustered>;
  if (hidden <= kDepth) return backward ? MakeVariant<Backward, S>(hidden) : MakeVariant<Forward, S>(hidden);
  if constexpr (sizeof...(kDeeper) > 0) return FirstThatFits<E, kTiles, kClustered, kDeeper...>(hidden, backward);
  return {};
}

// A cluster's step costs as much again for each tile, so it serves only one. Up to 256 units of 16 bits, two blocks of
// one tile fit a multiprocessor, so more tiles gain nothing.
template <typename E>
std::vector<Variant> Candidates(int hidden, const Launch& launch) {
  if (!launch.clustered) {
    constexpr int kLeast = kIsWide<E> ? 256 : 512;
    return {FirstThatFits<E, 1, false, 256, 512, 1024>(hidden, launch.backward),
            FirstThatFits<E, 2, false, kLeast, 512, 1024>(hidden, launch.backward),
            FirstThatFits<E, 4, false, kLeast, 512, 1024>(hidden, launch.backward)};
  }
  if constexpr (kIsWide<E>) {
    return {FirstThatFits<E, 1, true, 128, 256>(hidden, launch.backward)};
  } else {
    return {FirstThatFits<E, 1, true, 128, 256, 384, 512>(hidden, launch.backward)};
  }
}

inline cudaLaunchConfig_t Configure(const Variant& variant, const Launch& launch, unsigned teams,
                                    cudaLaunchAttribute& attribute) {
  const unsigned blocks = variant.blocks;
  if (launch.clustered) {
    attribute.id = cudaLaunchAttributeClusterDimension;
    attribute.val.clusterDim = {blocks, 1, 1};
  } else {
    attribute.id = cudaLaunchAttributeCooperative;
    attribute.val.cooperative = 1;
  }
  return {{blocks, teams}, kThreads, variant.shared_bytes, launch.stream, &attribute, 1};
}

// How many teams the current device holds at once: 0 if it cannot run this variant. Also readies the kernel.
inline int QueryResidentTeams(const Variant& variant, const Launch& launch, int device) {
  constexpr int kStaticSharedBytes = 16;
  int shared_limit = 0, multiprocessors = 0, has_clusters = 0, count = 0;
  cudaDeviceGetAttribute(&shared_limit, cudaDevAttrMaxSharedMemoryPerBlockOptin, device);
  cudaDeviceGetAttribute(&multiprocessors, cudaDevAttrMultiProcessorCount, device);
  cudaDeviceGetAttribute(&has_clusters, cudaDevAttrClusterLaunch, device);
  shared_limit -= kStaticSharedBytes;
  cudaLaunchAttribute attribute;
  const cudaLaunchConfig_t config = Configure(variant, launch, 1, attribute);
  if (int(config.dynamicSmemBytes) > shared_limit || launch.clustered > has_clusters) return 0;
  cudaFuncSetAttribute(variant.kernel, cudaFuncAttributeMaxDynamicSharedMemorySize, shared_limit);
  if (launch.clustered) {
    cudaFuncSetAttribute(variant.kernel, cudaFuncAttributeNonPortableClusterSizeAllowed, 1);
    cudaOccupancyMaxActiveClusters(&count, variant.kernel, &config);
  } else {
    cudaOccupancyMaxActiveBlocksPerMultiprocessor(&count, variant.kernel, kThreads, config.dynamicSmemBytes);
    count = count * multiprocessors / variant.blocks;
  }
  return cudaGetLastError() == cudaSuccess ? count : 0;
}

// How many teams one wave holds.
inline int WaveTeams(const Variant& variant, const Launch& launch, int device) {
  static std::mutex mutex;
  static std::map<std::tuple<void*, int, int>, int> known;
  const std::lock_guard lock(mutex);
  int& resident = known[{reinterpret_cast<void*>(variant.kernel), variant.blocks, device}];
  if (!resident) resident = QueryResidentTeams(variant, launch, device);
  if (launch.clustered) return resident;
  return std::min<size_t>(resident, launch.workspace_bytes / (variant.message_bytes + kCounterBytes));
}

template <typename E>
cudaError_t LaunchTeams(const Sweep& sweep, const Launch& launch) {
  int device;
  if (cudaError_t error = cudaGetDevice(&device)) return error;
  auto team_count = [&](int tiles) {
    const int rows = tiles * kTileRows;
    return int64_t{sweep.groups} * sweep.directions * ((sweep.batch + rows - 1) / rows);
  };

  // More tiles make a step longer, but by less than another wave of teams would.
  constexpr int kStepCost = 2;  // In units of what a tile adds.
  Variant variant{};
  int64_t wave = 0, best = INT64_MAX;
  for (const Variant& candidate : Candidates<E>(sweep.hidden, launch)) {
    const int fits = candidate.kernel ? WaveTeams(candidate, launch, device) : 0;
    if (!fits) continue;
    const int64_t cost = (team_count(candidate.tiles) + fits - 1) / fits * (kStepCost + candidate.tiles);
    if (cost < best) best = cost, variant = candidate, wave = fits;
  }
  if (!wave) return cudaErrorNotSupported;

  // The hardware queues clusters itself; cooperative grids go one wave at a time.
  constexpr int kMaxGridY = 65535;
  const int64_t count = team_count(variant.tiles), per_launch = launch.clustered ? kMaxGridY : wave;
  for (int64_t first = 0; first < count; first += per_launch) {
    const int size = std::min(per_launch, count - first);
    Teams teams{int(first)};
    if (!launch.clustered) {
      teams.counters = static_cast<unsigned*>(launch.workspace);
      teams.messages = static_cast<char*>(launch.workspace) + size * kCounterBytes;
      if (cudaError_t error = cudaMemsetAsync(teams.counters, 0, size * kCounterBytes, launch.stream)) return error;
    }
    cudaLaunchAttribute attribute;
    const cudaLaunchConfig_t config = Configure(variant, launch, size, attribute);
    if (cudaError_t error = cudaLaunchKernelEx(&config, variant.kernel, sweep, teams)) return error;
  }
  return cudaSuccess;
}

}  // namespace jax_cudnn::rnn
