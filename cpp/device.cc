#include "device.h"

#include <stdexcept>

#include "driver.h"

namespace jax_cudnn {
namespace {

void Check(CUresult status) {
  if (status) throw std::runtime_error("the NVIDIA driver cannot describe the GPU: " + Describe(status));
}

// Makes the context that XLA uses on a device the current one.
class InContext {
 public:
  explicit InContext(CUdevice device) : device_(device) {
    Check(cuDevicePrimaryCtxRetain(&context_, device));
    Check(cuCtxPushCurrent(context_));
  }
  ~InContext() {
    cuCtxPopCurrent(&context_);
    cuDevicePrimaryCtxRelease(device_);
  }

 private:
  CUdevice device_;
  CUcontext context_;
};

// No attribute gives this: it depends on how the multiprocessors are grouped, which differs among GPUs of one
// architecture, and in a MIG slice. The driver answers only for a kernel, so it is asked about an empty one.
int LargestCluster(CUdevice device, int shared_bytes) {
  const InContext context(device);
  Module module;
  CUfunction function;
  Check(cuModuleLoadData(module.out(),
                         ".version 7.8\n.target sm_90\n.address_size 64\n.visible .entry Empty() { ret; }\n"));
  Check(cuModuleGetFunction(&function, module, "Empty"));
  Check(cuFuncSetAttribute(function, CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES, shared_bytes));
  Check(cuFuncSetAttribute(function, CU_FUNC_ATTRIBUTE_NON_PORTABLE_CLUSTER_SIZE_ALLOWED, 1));
  for (unsigned blocks = 16; blocks > 0; --blocks) {
    CUlaunchAttribute size = {.id = CU_LAUNCH_ATTRIBUTE_CLUSTER_DIMENSION, .value = {.clusterDim = {blocks, 1, 1}}};
    const CUlaunchConfig config = {.gridDimX = blocks,
                                   .gridDimY = 1,
                                   .gridDimZ = 1,
                                   .blockDimX = 256,
                                   .blockDimY = 1,
                                   .blockDimZ = 1,
                                   .sharedMemBytes = unsigned(shared_bytes),
                                   .attrs = &size,
                                   .numAttrs = 1};
    int resident = 0;
    if (cuOccupancyMaxActiveClusters(&resident, function, &config) == CUDA_SUCCESS && resident > 0) return blocks;
  }
  return 0;
}

}  // namespace

Device QueryDevice(int ordinal) {
  const auto attribute = [&](CUdevice_attribute which) {
    int value;
    Check(cuDeviceGetAttribute(&value, which, ordinal));
    return value;
  };
  char name[256];
  Check(cuDeviceGetName(name, sizeof name, ordinal));
  const int shared_bytes = attribute(CU_DEVICE_ATTRIBUTE_MAX_SHARED_MEMORY_PER_BLOCK_OPTIN);
  return {.name = name,
          .major = attribute(CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MAJOR),
          .minor = attribute(CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MINOR),
          .multiprocessors = attribute(CU_DEVICE_ATTRIBUTE_MULTIPROCESSOR_COUNT),
          .shared_bytes_per_block = shared_bytes,
          .shared_bytes_per_multiprocessor = attribute(CU_DEVICE_ATTRIBUTE_MAX_SHARED_MEMORY_PER_MULTIPROCESSOR),
          .largest_cluster = attribute(CU_DEVICE_ATTRIBUTE_CLUSTER_LAUNCH) ? LargestCluster(ordinal, shared_bytes) : 0};
}

}  // namespace jax_cudnn
