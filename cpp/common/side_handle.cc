#include "common/side_handle.h"

#include <cudaTypedefs.h>

#include <memory>

#include "common/driver.h"

namespace jax_cudnn {

static ffi::Error Order(cudaStream_t first, cudaStream_t second) {
  cudaEvent_t event;
  RETURN_IF_ERROR(cudaEventCreateWithFlags(&event, cudaEventDisableTiming));
  const std::unique_ptr<CUevent_st, decltype(&cudaEventDestroy)> owner(event, cudaEventDestroy);
  RETURN_IF_ERROR(cudaEventRecord(event, first));
  RETURN_IF_ERROR(cudaStreamWaitEvent(second, event));
  return ffi::Error::Success();
}

struct SideHandle::Side {
  cudaStream_t stream = nullptr;
  uint32_t begun = 0;    // How many joins the host has queued.
  void* done = nullptr;  // On the device: how many of them the stream has reached.
};

ffi::Error SideHandle::Find(int device, cudaStream_t main, Side** found) {
  static std::mutex mutex;
  static auto& sides = *new std::map<std::pair<int, cudaStream_t>, Side>;
  const std::lock_guard lock(mutex);
  if (!sides.contains({device, main})) {
    Side side;
    RETURN_IF_ERROR(cudaMalloc(&side.done, sizeof side.begun));
    RETURN_IF_ERROR(cudaStreamCreateWithFlags(&side.stream, cudaStreamNonBlocking));
    RETURN_IF_ERROR(cudaMemsetAsync(side.done, 0, sizeof side.begun, side.stream));
    RETURN_IF_ERROR(cudaStreamSynchronize(side.stream));
    sides[{device, main}] = side;
  }
  *found = &sides[{device, main}];
  return ffi::Error::Success();
}

ffi::Error SideHandle::Borrow(int device, cudaStream_t main) {
  Side* side = nullptr;
  RETURN_IF_ERROR(Find(device, main, &side));
  RETURN_IF_ERROR(handle_.Borrow(device, side->stream));
  main_ = main, side_ = side;
  return Order(main_, stream());
}

ffi::Error SideHandle::Allocate(ffi::ScratchAllocator& scratch, size_t bytes, void** memory) const {
  RETURN_IF_ERROR(jax_cudnn::Allocate(scratch, bytes, memory));
  return Order(main_, stream());
}

cudaStream_t SideHandle::stream() const { return side_->stream; }

// The event shows CUDA the dependency. The wait for a counter enforces it if the event's is dropped.
ffi::Error SideHandle::Join() {
  static const auto write = DriverFunction<PFN_cuStreamWriteValue32_v11070>("cuStreamWriteValue32");
  static const auto wait = DriverFunction<PFN_cuStreamWaitValue32_v11070>("cuStreamWaitValue32");
  const auto done = reinterpret_cast<CUdeviceptr>(side_->done);
  const uint32_t count = ++side_->begun;
  REQUIRE(write && write(stream(), done, count, CU_STREAM_WRITE_VALUE_DEFAULT) == CUDA_SUCCESS, "cannot write a value");
  RETURN_IF_ERROR(Order(stream(), main_));
  REQUIRE(wait && wait(main_, done, count, CU_STREAM_WAIT_VALUE_GEQ) == CUDA_SUCCESS, "cannot wait for a value");
  return ffi::Error::Success();
}

SideHandle::~SideHandle() {
  if (side_ && Join().failure()) cudaStreamSynchronize(stream());
}

bool IsOneStep(cudaStream_t stream, const std::function<ffi::Error()>& launch) {
  cudaGraph_t graph = nullptr;
  size_t steps = 0;
  if (cudaStreamBeginCapture(stream, cudaStreamCaptureModeRelaxed) == cudaSuccess) {
    const bool launched = launch().success();
    if (cudaStreamEndCapture(stream, &graph) == cudaSuccess && launched) cudaGraphGetNodes(graph, nullptr, &steps);
  }
  if (graph) cudaGraphDestroy(graph);
  cudaGetLastError();  // Or the next launch would report a failed recording.
  return steps == 1;
}

}  // namespace jax_cudnn
