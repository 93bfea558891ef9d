// What every FFI handler needs: error propagation, and its entry in the table of targets.
#pragma once

#include <map>
#include <string>

#include "driver.h"
#include "xla/ffi/api/ffi.h"

namespace jax_cudnn {

namespace ffi = xla::ffi;
using In = ffi::AnyBuffer;  // An operand, or the array of a result.
using Out = ffi::Result<ffi::AnyBuffer>;

inline In ArrayAt(const ffi::RemainingArgs& operands, size_t i) { return *operands.get<In>(i); }
inline In ArrayAt(const ffi::RemainingRets& results, size_t i) { return **results.get<In>(i); }

inline ffi::Error ToError(ffi::Error error, const char*) { return error; }

inline ffi::Error ToError(CUresult status, const char* call) {
  if (status == CUDA_SUCCESS) return ffi::Error::Success();
  return ffi::Error::Internal(std::string("jax_cudnn: ") + call + ": " + Describe(status));
}

// Takes an ffi::Error, a CUresult or, with cudnn/handle.h, a cudnnStatus_t.
#define RETURN_IF_ERROR(...)                                                                            \
  do {                                                                                                  \
    if (auto error_ = ::jax_cudnn::ToError(__VA_ARGS__, #__VA_ARGS__); error_.failure()) return error_; \
  } while (false)

#define REQUIRE(condition, message)                                                                      \
  do {                                                                                                   \
    if (!(condition)) return ::xla::ffi::Error::InvalidArgument(std::string("jax_cudnn: ") + (message)); \
  } while (false)

inline auto BindStream() { return ffi::Ffi::Bind().Ctx<ffi::PlatformStream<CUstream>>(); }

inline std::map<std::string, XLA_FFI_Handler*>& Targets() {
  static std::map<std::string, XLA_FFI_Handler*> targets;
  return targets;
}

// Exports a handler as the target "jax_cudnn_<name>", where cuDNN's are named <operation>_<pass>. After the name come
// XLA_FFI_DEFINE_HANDLER's arguments: the function, its binding and, optionally, its traits.
#define DEFINE_TARGET(name, ...)                       \
  XLA_FFI_DEFINE_HANDLER(name##_handler, __VA_ARGS__); \
  static const bool name##_listed = ::jax_cudnn::Targets().emplace("jax_cudnn_" #name, name##_handler).second

}  // namespace jax_cudnn
