// Execution plans for one convolution, made with cuDNN's graph API.
#pragma once

#include <array>
#include <compare>
#include <cstdint>
#include <memory>
#include <vector>

#include "cudnn/handle.h"

namespace jax_cudnn::conv {

// Named after the tensor that it writes; it reads the other two.
enum Pass { kX, kW, kY };
using Tensors = std::array<void*, 3>;  // Indexed by Pass.

// All that a plan depends on. Tensors are dense, with their channels last.
struct Convolution {
  Pass pass;
  cudnnDataType_t type;
  bool tf32, autotune;
  int64_t workspace_limit;
  int64_t alignment = 16;                      // Of all three tensors, in bytes.
  std::array<std::vector<int64_t>, 3> shapes;  // x [N, *size, C], w [K, *window, C/groups], y [N, *out, K]
  std::vector<int64_t> strides, padding, dilation;

  auto operator<=>(const Convolution&) const = default;
};

// A cuDNN backend descriptor. It keeps alive the descriptors that it refers to.
class BackendObject;
using BackendPtr = std::shared_ptr<BackendObject>;

struct Plan {
  BackendPtr object;
  int64_t workspace_bytes = 0;

  ffi::Error Execute(cudnnHandle_t handle, Tensors tensors, void* workspace) const;
};

// The engine configurations that are deterministic and as precise as asked, in the order of cuDNN's heuristics.
// The list is the same on every GPU of one model.
ffi::Error ListEngines(cudnnHandle_t handle, const Convolution& convolution, std::vector<BackendPtr>* engines);

// Fails if the engine turns out not to support its convolution.
ffi::Error MakePlan(cudnnHandle_t handle, const BackendPtr& engine, Plan* plan);

}  // namespace jax_cudnn::conv
