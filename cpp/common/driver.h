// Reaches the driver's functions through the runtime, so that the extension loads on a machine without a driver.
#pragma once

#include <cuda_runtime_api.h>

namespace jax_cudnn {

// The function as CUDA 12.0 has it, or null.
template <typename Pointer>
Pointer DriverFunction(const char* name) {
  void* function = nullptr;
  cudaGetDriverEntryPointByVersion(name, &function, 12000, cudaEnableDefault);
  return reinterpret_cast<Pointer>(function);
}

}  // namespace jax_cudnn
