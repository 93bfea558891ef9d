// Keeps cuDNN's own streams away from XLA's, which all threads share.
//
// cuDNN spreads some calls over several streams, and joins them with events. CUDA's driver may drop a stream's wait for
// an event while another thread launches a graph there. What follows on that stream then starts too early.
#pragma once

#include <functional>

#include "cudnn/handle.h"

namespace jax_cudnn {

// Borrows the handle of a stream beside one of XLA's. Its work comes after all that XLA's stream holds now, and before
// all that joins that stream once this object has died.
class SideHandle {
 public:
  SideHandle() = default;
  SideHandle(const SideHandle&) = delete;
  SideHandle& operator=(const SideHandle&) = delete;
  ~SideHandle();

  ffi::Error Borrow(int device, CUstream main);
  // Takes `bytes` from XLA's allocator until the handler returns, and waits for their last use on XLA's stream.
  // `scratch` must outlive this object. A handler that does this cannot be captured in a graph.
  ffi::Error Allocate(ffi::ScratchAllocator& scratch, size_t bytes, void** memory) const;
  CUstream stream() const;
  operator cudnnHandle_t() const { return handle_; }

 private:
  struct Side;
  static ffi::Error Find(int device, CUstream main, Side** side);
  ffi::Error Join();

  CUstream main_ = nullptr;
  Side* side_ = nullptr;
  CudnnHandle handle_;  // Its lock also guards `side_`.
};

// Whether `launch` makes a graph of just one node, such as a kernel. It is captured on a side stream, and does not run.
// A graph does not name streams, so even nodes that follow each other may be on different ones.
bool IsOneNode(CUstream stream, const std::function<ffi::Error()>& launch);

}  // namespace jax_cudnn
