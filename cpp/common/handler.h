// What every FFI handler needs: error propagation, and its entry in the table of targets.
#pragma once

#include <cuda_runtime_api.h>

#include <map>
#include <optional>
#include <string>
#include <utility>

#include "common/float_type.h"
#include "xla/ffi/api/ffi.h"

namespace jax_cudnn {

namespace ffi = xla::ffi;
using In = ffi::AnyBuffer;
using Out = ffi::Result<ffi::AnyBuffer>;

inline ffi::Error ToError(ffi::Error error, const char*) { return error; }

inline ffi::Error ToError(cudaError_t status, const char* call) {
  if (status == cudaSuccess) return ffi::Error::Success();
  cudaGetLastError();  // Or the next launch would report this error again.
  return ffi::Error::Internal(std::string("jax_cudnn: ") + call + ": " + cudaGetErrorString(status));
}

// Takes an ffi::Error, a cudaError_t or, with common/cudnn.h, a cudnnStatus_t.
#define RETURN_IF_ERROR(...)                                                                            \
  do {                                                                                                  \
    if (auto error_ = ::jax_cudnn::ToError(__VA_ARGS__, #__VA_ARGS__); error_.failure()) return error_; \
  } while (false)

#define REQUIRE(condition, message)                                                                      \
  do {                                                                                                   \
    if (!(condition)) return ::xla::ffi::Error::InvalidArgument(std::string("jax_cudnn: ") + (message)); \
  } while (false)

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

inline auto BindStream() { return ffi::Ffi::Bind().Ctx<ffi::PlatformStream<cudaStream_t>>(); }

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

inline std::map<std::string, XLA_FFI_Handler*>& Targets() {
  static std::map<std::string, XLA_FFI_Handler*> targets;
  return targets;
}

// Exports a handler as the target "jax_cudnn_<name>". After the name come XLA_FFI_DEFINE_HANDLER's arguments:
// the function, its binding and, optionally, its traits.
#define DEFINE_TARGET(name, ...)                       \
  XLA_FFI_DEFINE_HANDLER(name##_handler, __VA_ARGS__); \
  static const bool name##_listed = ::jax_cudnn::Targets().emplace("jax_cudnn_" #name, name##_handler).second

}  // namespace jax_cudnn
