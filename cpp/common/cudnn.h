// cuDNN's errors, handles and descriptors, with their lifetimes tied to scope.
#pragma once

#include <cudnn.h>

#include <mutex>

#include "common/handler.h"

namespace jax_cudnn {

ffi::Error ToError(cudnnStatus_t status, const char* call);

cudnnDataType_t ToCudnn(FloatType type);

// Borrows the handle of one device and stream. A handle serves one thread and one stream at a time.
class CudnnHandle {
 public:
  ffi::Error Borrow(int device, cudaStream_t stream);
  operator cudnnHandle_t() const { return handle_; }

 private:
  std::unique_lock<std::mutex> lock_;
  cudnnHandle_t handle_ = nullptr;
};

template <typename T, cudnnStatus_t (*kCreate)(T*), cudnnStatus_t (*kDestroy)(T)>
class Descriptor {
 public:
  Descriptor() = default;
  Descriptor(const Descriptor&) = delete;
  Descriptor& operator=(const Descriptor&) = delete;
  ~Descriptor() {
    if (value_) kDestroy(value_);
  }
  cudnnStatus_t Create() { return kCreate(&value_); }
  operator T() const { return value_; }

 private:
  T value_ = nullptr;
};

using TensorDescriptor = Descriptor<cudnnTensorDescriptor_t, cudnnCreateTensorDescriptor, cudnnDestroyTensorDescriptor>;

// Takes `bytes` from XLA's allocator until the handler returns. A handler that does so cannot be captured in a graph.
ffi::Error Allocate(ffi::ScratchAllocator& scratch, size_t bytes, void** memory);

}  // namespace jax_cudnn
