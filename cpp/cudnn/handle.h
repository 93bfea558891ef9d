// What the cuDNN handlers share: errors, types, and handles and descriptors whose lifetimes are tied to scope.
#pragma once

#include <mutex>
#include <optional>
#include <utility>

#include "cudnn/library.h"
#include "handler.h"

namespace jax_cudnn {

ffi::Error ToError(cudnnStatus_t status, const char* call);

enum class FloatType { kF16, kBF16, kF32, kF64 };

cudnnDataType_t ToCudnn(FloatType type);

inline std::optional<FloatType> FloatTypeOf(const ffi::AnyBuffer& buffer) {
  switch (buffer.element_type()) {
    case ffi::F16:
      return FloatType::kF16;
    case ffi::BF16:
      return FloatType::kBF16;
    case ffi::F32:
      return FloatType::kF32;
    case ffi::F64:
      return FloatType::kF64;
    default:
      return std::nullopt;
  }
}

// An optional operand or result is passed as an empty array.
inline void* DataOrNull(const ffi::AnyBuffer& buffer) {
  return buffer.element_count() ? buffer.untyped_data() : nullptr;
}

// Appends operands and at least one result, of any type and shape, to a binding.
template <int kOperands, int kResults>
auto WithArrays(auto&& binding) {
  if constexpr (kOperands > 0) {
    return WithArrays<kOperands - 1, kResults>(std::move(binding).template Arg<In>());
  } else if constexpr (kResults > 1) {
    return WithArrays<0, kResults - 1>(std::move(binding).template Ret<In>());
  } else {
    return std::move(binding).template Ret<In>();
  }
}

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
