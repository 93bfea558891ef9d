#include "cudnn/handle.h"

namespace jax_cudnn {

ffi::Error ToError(cudnnStatus_t status, const char* call) {
  if (status == CUDNN_STATUS_SUCCESS) return ffi::Error::Success();
  char detail[512] = "";
  cudnnGetLastErrorString(detail, sizeof detail);
  return ffi::Error::Internal(std::string("jax_cudnn: ") + call + ": " + cudnnGetErrorString(status) + " " + detail);
}

std::optional<cudnnDataType_t> CudnnTypeOf(const In& array) {
  switch (array.element_type()) {
    case ffi::F16:
      return CUDNN_DATA_HALF;
    case ffi::BF16:
      return CUDNN_DATA_BFLOAT16;
    case ffi::F32:
      return CUDNN_DATA_FLOAT;
    case ffi::F64:
      return CUDNN_DATA_DOUBLE;
    default:
      return std::nullopt;
  }
}

ffi::Error CudnnHandle::Borrow(int device, CUstream stream) {
  struct Slot {
    std::mutex mutex;
    cudnnHandle_t handle = nullptr;
  };
  static std::mutex mutex;
  // Never destroyed: at exit the CUDA context may already be gone.
  static auto& slots = *new std::map<std::pair<int, CUstream>, Slot>;
  std::unique_lock table_lock(mutex);
  Slot& slot = slots[{device, stream}];
  table_lock.unlock();

  lock_ = std::unique_lock(slot.mutex);
  if (!slot.handle) {
    RETURN_IF_ERROR(cudnnCreate(&handle_));
    slot.handle = handle_;
  }
  handle_ = slot.handle;
  RETURN_IF_ERROR(cudnnSetStream(handle_, stream));
  return ffi::Error::Success();
}

}  // namespace jax_cudnn
