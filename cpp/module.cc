// The Python module: the table of FFI targets, and the versions that the loader checks.
#include <cuda_runtime_api.h>
#include <cudnn.h>
#include <nanobind/nanobind.h>

#include "common/handler.h"

namespace nb = nanobind;

NB_MODULE(_native, m) {
  m.def("targets", [] {
    nb::dict targets;
    for (const auto& [name, handler] : jax_cudnn::Targets()) {
      targets[name.c_str()] = nb::capsule(reinterpret_cast<void*>(handler));
    }
    return targets;
  });
  m.def("driver_version", [] {
    int version = 0;  // Stays 0 where there is no driver.
    cudaDriverGetVersion(&version);
    return version;
  });
  m.def("cudnn_version", [] { return cudnnGetVersion(); });
}
