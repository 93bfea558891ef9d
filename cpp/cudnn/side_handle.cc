#include "cudnn/side_handle.h"

namespace jax_cudnn {

// Has `second` wait for all that `first` holds now.
static ffi::Error Order(CUstream first, CUstream second) {
  Event event;
  RETURN_IF_ERROR(cuEventCreate(event.out(), CU_EVENT_DISABLE_TIMING));
  RETURN_IF_ERROR(cuEventRecord(event, first));
  RETURN_IF_ERROR(cuStreamWaitEvent(second, event, 0));
  return ffi::Error::Success();
}

struct SideHandle::Side {
  std::mutex setting_up;
  CUstream stream = nullptr;
  uint32_t begun = 0;    // How many joins the host has queued.
  CUdeviceptr done = 0;  // On the device: how many of them the stream has reached.
};

ffi::Error SideHandle::Find(int device, CUstream main, Side** found) {
  static std::mutex mutex;
  static auto& sides = *new std::map<std::pair<int, CUstream>, Side>;
  std::unique_lock table_lock(mutex);
  Side& side = sides[{device, main}];
  table_lock.unlock();

  const std::lock_guard lock(side.setting_up);
  if (!side.stream) {
    CUstream stream;
    RETURN_IF_ERROR(cuMemAlloc(&side.done, sizeof side.begun));
    RETURN_IF_ERROR(cuStreamCreate(&stream, CU_STREAM_NON_BLOCKING));
    RETURN_IF_ERROR(cuMemsetD8Async(side.done, 0, sizeof side.begun, stream));
    RETURN_IF_ERROR(cuStreamSynchronize(stream));
    side.stream = stream;
  }
  *found = &side;
  return ffi::Error::Success();
}

ffi::Error SideHandle::Borrow(int device, CUstream main) {
  Side* side = nullptr;
  RETURN_IF_ERROR(Find(device, main, &side));
  RETURN_IF_ERROR(handle_.Borrow(device, side->stream));
  main_ = main, side_ = side;
  return Order(main_, stream());
}

ffi::Error SideHandle::Allocate(ffi::ScratchAllocator& scratch, size_t bytes, void** memory) const {
  *memory = bytes ? scratch.Allocate(bytes, 16).value_or(nullptr) : nullptr;
  if (bytes && !*memory) {
    return ffi::Error(ffi::ErrorCode::kResourceExhausted,
                      "jax_cudnn: out of memory for cuDNN's workspace of " + std::to_string(bytes) + " bytes");
  }
  return Order(main_, stream());
}

CUstream SideHandle::stream() const { return side_->stream; }

// The event shows CUDA the dependency. The wait for a counter enforces it if the event's is dropped.
ffi::Error SideHandle::Join() {
  const uint32_t count = ++side_->begun;
  RETURN_IF_ERROR(cuStreamWriteValue32(stream(), side_->done, count, CU_STREAM_WRITE_VALUE_DEFAULT));
  RETURN_IF_ERROR(Order(stream(), main_));
  RETURN_IF_ERROR(cuStreamWaitValue32(main_, side_->done, count, CU_STREAM_WAIT_VALUE_GEQ));
  return ffi::Error::Success();
}

SideHandle::~SideHandle() {
  if (side_ && Join().failure()) cuStreamSynchronize(stream());
}

bool IsOneNode(CUstream stream, const std::function<ffi::Error()>& launch) {
  CUgraph graph = nullptr;
  size_t nodes = 0;
  if (cuStreamBeginCapture(stream, CU_STREAM_CAPTURE_MODE_RELAXED) == CUDA_SUCCESS) {
    const bool launched = launch().success();
    if (cuStreamEndCapture(stream, &graph) == CUDA_SUCCESS && launched) cuGraphGetNodes(graph, nullptr, &nodes);
  }
  if (graph) cuGraphDestroy(graph);
  return nodes == 1;
}

}  // namespace jax_cudnn
