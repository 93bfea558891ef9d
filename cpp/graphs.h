// What a handler needs while XLA records its stream as a CUDA graph.
#pragma once

#include <memory>

#include "handler.h"

namespace jax_cudnn {

// Lets a thread that is capturing a stream make calls that have nothing to do with that stream.
class RelaxedCapture {
 public:
  RelaxedCapture() { cuThreadExchangeStreamCaptureMode(&mode_); }
  ~RelaxedCapture() { cuThreadExchangeStreamCaptureMode(&mode_); }

 private:
  CUstreamCaptureMode mode_ = CU_STREAM_CAPTURE_MODE_RELAXED;
};

// The graph that the stream is recording, or null.
inline ffi::Error FindRecording(CUstream stream, CUgraph* graph) {
  CUstreamCaptureStatus status;
  RETURN_IF_ERROR(cuStreamGetCaptureInfo(stream, &status, nullptr, graph, nullptr, nullptr));
  if (status != CU_STREAM_CAPTURE_STATUS_ACTIVE) *graph = nullptr;
  return ffi::Error::Success();
}

// The driver's thread drops the graph's pointer, and may not call CUDA then. So another must outlive it, as that in an
// `LruCache` does.
inline ffi::Error KeepWithGraph(CUgraph graph, std::shared_ptr<void> object) {
  const auto drop = [](void* held) { delete static_cast<std::shared_ptr<void>*>(held); };
  CUuserObject holder;
  RETURN_IF_ERROR(cuUserObjectCreate(&holder, new auto(object), drop, 1, CU_USER_OBJECT_NO_DESTRUCTOR_SYNC));
  return ToError(cuGraphRetainUserObject(graph, holder, 1, CU_GRAPH_USER_OBJECT_MOVE), "tying a kernel to its graph");
}

}  // namespace jax_cudnn
