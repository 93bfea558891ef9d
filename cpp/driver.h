// The CUDA driver's functions, found at run time. So one build serves CUDA 12 and 13, and loads without a driver.
#pragma once

#include <cudaTypedefs.h>

#include <string>

namespace jax_cudnn {

// Each function, with the CUDA version that brought the signature that we use. None is newer than 12.0.
#define FOR_EACH_DRIVER_FUNCTION(X)           \
  X(cuCtxPopCurrent, 4000)                    \
  X(cuCtxPushCurrent, 4000)                   \
  X(cuDeviceGetAttribute, 2000)               \
  X(cuDeviceGetName, 2000)                    \
  X(cuDevicePrimaryCtxRelease, 11000)         \
  X(cuDevicePrimaryCtxRetain, 7000)           \
  X(cuEventCreate, 2000)                      \
  X(cuEventDestroy, 4000)                     \
  X(cuEventElapsedTime, 2000)                 \
  X(cuEventQuery, 2000)                       \
  X(cuEventRecord, 2000)                      \
  X(cuEventSynchronize, 2000)                 \
  X(cuFuncGetAttribute, 2020)                 \
  X(cuFuncSetAttribute, 9000)                 \
  X(cuGetErrorString, 6000)                   \
  X(cuGraphDestroy, 10000)                    \
  X(cuGraphGetNodes, 10000)                   \
  X(cuGraphRetainUserObject, 11030)           \
  X(cuLaunchKernelEx, 11060)                  \
  X(cuMemAlloc, 3020)                         \
  X(cuMemAllocAsync, 11020)                   \
  X(cuMemFreeAsync, 11020)                    \
  X(cuMemcpyDtoDAsync, 3020)                  \
  X(cuMemcpyDtoHAsync, 3020)                  \
  X(cuMemsetD8Async, 3020)                    \
  X(cuModuleGetFunction, 2000)                \
  X(cuModuleLoadData, 2000)                   \
  X(cuModuleUnload, 2000)                     \
  X(cuOccupancyMaxActiveClusters, 11070)      \
  X(cuStreamBeginCapture, 10010)              \
  X(cuStreamCreate, 2000)                     \
  X(cuStreamEndCapture, 10000)                \
  X(cuStreamGetCaptureInfo, 11030)            \
  X(cuStreamSynchronize, 2000)                \
  X(cuStreamWaitEvent, 3020)                  \
  X(cuStreamWaitValue32, 11070)               \
  X(cuStreamWriteValue32, 11070)              \
  X(cuTensorMapEncodeTiled, 12000)            \
  X(cuThreadExchangeStreamCaptureMode, 10010) \
  X(cuUserObjectCreate, 11030)

// These pointers hide the header's declarations inside our namespace. They are null until LoadDriver has run.
#define DECLARE(name, version) inline PFN_##name##_v##version name = nullptr;
FOR_EACH_DRIVER_FUNCTION(DECLARE)
#undef DECLARE

// The newest CUDA that the driver supports, such as 13000; 0 without a driver. From 12000 up, it also sets the
// pointers.
int LoadDriver();

std::string Describe(CUresult status);

inline CUdeviceptr Address(const void* pointer) { return reinterpret_cast<CUdeviceptr>(pointer); }

// Destroys a handle that goes out of scope.
template <typename Handle, auto& kDestroy>
class Owned {
 public:
  Owned() = default;
  Owned(const Owned&) = delete;
  Owned& operator=(const Owned&) = delete;
  ~Owned() {
    if (handle_) kDestroy(handle_);
  }
  Handle* out() { return &handle_; }
  operator Handle() const { return handle_; }

 private:
  Handle handle_ = nullptr;
};

using Event = Owned<CUevent, cuEventDestroy>;
using Module = Owned<CUmodule, cuModuleUnload>;

}  // namespace jax_cudnn
