// What the cuDNN handlers share: errors, types, and handles and descriptors whose lifetimes are tied to scope.
#pragma once

#include <mutex>
#include <optional>

#include "cudnn/library.h"
#include "handler.h"

namespace jax_cudnn {

ffi::Error ToError(cudnnStatus_t status, const char* call);

// Empty unless the array holds one of the four float types.
std::optional<cudnnDataType_t> CudnnTypeOf(const In& array);

// Borrows the handle of one device and stream. A handle serves one thread and one stream at a time.
class CudnnHandle {
 public:
  ffi::Error Borrow(int device, CUstream stream);
  operator cudnnHandle_t() const { return handle_; }

 private:
  std::unique_lock<std::mutex> lock_;
  cudnnHandle_t handle_ = nullptr;
};

template <typename T, auto& kCreate, auto& kDestroy>
struct Descriptor : Owned<T, kDestroy> {
  cudnnStatus_t Create() { return kCreate(this->out()); }
};

using TensorDescriptor = Descriptor<cudnnTensorDescriptor_t, cudnnCreateTensorDescriptor, cudnnDestroyTensorDescriptor>;

}  // namespace jax_cudnn
