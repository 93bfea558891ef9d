#include "cudnn/conv_choice.h"

#include <algorithm>
#include <cmath>
#include <numeric>

namespace jax_cudnn::conv {
namespace {

constexpr size_t kMostCandidates = 16;

// A device's stream for trying engines. The handle's lock keeps two timings from disturbing each other.
struct TimingStream {
  CUstream stream = nullptr;
  CudnnHandle handle;

  ffi::Error Borrow(int device) {
    static std::mutex mutex;
    static auto& streams = *new std::map<int, CUstream>;  // Never destroyed, as threads may outlive the statics.
    std::unique_lock lock(mutex);
    if (!streams[device]) RETURN_IF_ERROR(cuStreamCreate(&streams[device], CU_STREAM_NON_BLOCKING));
    stream = streams[device];
    lock.unlock();
    return handle.Borrow(device, stream);
  }
};

struct Candidate {
  size_t engine;  // An index into the result of ListEngines.
  Plan plan;
  float milliseconds = INFINITY;
};

// Lowers the candidate's time to that of `runs` more runs, if they were faster.
ffi::Error Time(const TimingStream& timing, Tensors tensors, void* workspace, int runs, Candidate& candidate) {
  Event start, stop;
  RETURN_IF_ERROR(cuEventCreate(start.out(), CU_EVENT_DEFAULT));
  RETURN_IF_ERROR(cuEventCreate(stop.out(), CU_EVENT_DEFAULT));
  // An untimed run loads the kernel, and keeps the GPU busy while the others are queued.
  RETURN_IF_ERROR(candidate.plan.Execute(timing.handle, tensors, workspace));
  RETURN_IF_ERROR(cuEventRecord(start, timing.stream));
  for (int i = 0; i < runs; ++i) RETURN_IF_ERROR(candidate.plan.Execute(timing.handle, tensors, workspace));
  RETURN_IF_ERROR(cuEventRecord(stop, timing.stream));
  RETURN_IF_ERROR(cuEventSynchronize(stop));
  float elapsed = 0;
  RETURN_IF_ERROR(cuEventElapsedTime(&elapsed, start, stop));
  candidate.milliseconds = std::min(candidate.milliseconds, elapsed / runs);
  return ffi::Error::Success();
}

// Of a tensor, rounded up to keep the next one aligned.
int64_t BytesOf(const Convolution& convolution, Pass which) {
  const auto& shape = convolution.shapes[which];
  const int64_t element = convolution.type == CUDNN_DATA_DOUBLE ? 8 : convolution.type == CUDNN_DATA_FLOAT ? 4 : 2;
  return (std::accumulate(shape.begin(), shape.end(), element, std::multiplies()) + 255) / 256 * 256;
}

// Times every candidate once and the leaders again, and puts the fastest first. Where the device has no room for the
// tensors beside XLA's memory, cuDNN's own order stands.
ffi::Error SortByTime(const TimingStream& timing, const Convolution& convolution, std::vector<Candidate>& candidates) {
  const int64_t x = BytesOf(convolution, kX), w = BytesOf(convolution, kW), y = BytesOf(convolution, kY);
  int64_t workspace_bytes = 0;
  for (const Candidate& each : candidates) workspace_bytes = std::max(workspace_bytes, each.plan.workspace_bytes);
  CUdeviceptr memory;
  if (cuMemAllocAsync(&memory, x + w + y + workspace_bytes, timing.stream)) return ffi::Error::Success();
  const auto at = [&](int64_t offset) { return reinterpret_cast<void*>(memory + offset); };
  // Each round times those within half again of the leader, plus a slack in milliseconds.
  // One run may be held up by other work for milliseconds, so the first cut spares all but the hopeless.
  for (const auto& [runs, slack] : {std::pair(1, INFINITY), {1, 5.f}, {4, 0.02f}, {4, 0.02f}, {4, 0.02f}}) {
    const float cutoff = 1.5f * candidates.front().milliseconds + slack;
    for (Candidate& candidate : candidates) {
      // One that fails stays last.
      if (candidate.milliseconds <= cutoff) Time(timing, {at(0), at(x), at(x + w)}, at(x + w + y), runs, candidate);
    }
    std::ranges::stable_sort(candidates, {}, &Candidate::milliseconds);
  }
  RETURN_IF_ERROR(cuMemFreeAsync(memory, timing.stream));
  return ToError(cuStreamSynchronize(timing.stream), "timing cuDNN's engines");
}

ffi::Error Choose(const TimingStream& timing, const Convolution& convolution, const std::vector<BackendPtr>& engines,
                  Candidate* chosen) {
  std::vector<Candidate> candidates;
  for (size_t i = 0; i < engines.size() && candidates.size() < (convolution.autotune ? kMostCandidates : 1); ++i) {
    Plan plan;
    if (MakePlan(timing.handle, engines[i], &plan).success() && plan.workspace_bytes <= convolution.workspace_limit) {
      candidates.push_back({.engine = i, .plan = plan});
    }
  }
  if (candidates.empty()) {
    return ffi::Error(ffi::ErrorCode::kUnimplemented,
                      "jax_cudnn: cuDNN has no deterministic engine for this convolution within a workspace of " +
                          std::to_string(convolution.workspace_limit) + " bytes; use implementation='xla'");
  }
  if (candidates.size() > 1) RETURN_IF_ERROR(SortByTime(timing, convolution, candidates));
  *chosen = candidates.front();
  return ffi::Error::Success();
}

// The engine of one problem on one model of GPU.
class Choice {
 public:
  ffi::Error Find(int device, const Convolution& convolution) {
    // Never destroyed, as threads may outlive the statics.
    static auto& engines = *new std::map<std::pair<std::string, Convolution>, std::optional<size_t>>;
    char model[256];
    RETURN_IF_ERROR(cuDeviceGetName(model, sizeof model, device));
    const std::lock_guard lock(mutex_);
    engine_ = &engines[{model, convolution}];
    return ffi::Error::Success();
  }

  // The engine in force: `proposal`, unless a GPU has already settled on one.
  std::optional<size_t> Settle(std::optional<size_t> proposal = std::nullopt) {
    const std::lock_guard lock(mutex_);
    if (!*engine_) *engine_ = proposal;
    return *engine_;
  }

 private:
  static inline std::mutex mutex_;
  std::optional<size_t>* engine_ = nullptr;
};

}  // namespace

// Several GPUs may time their engines at once, as none may wait for another. The first to finish decides for all.
ffi::Error ChoosePlan(int device, const Convolution& convolution, Plan* plan) {
  TimingStream timing;
  RETURN_IF_ERROR(timing.Borrow(device));
  std::vector<BackendPtr> engines;
  RETURN_IF_ERROR(ListEngines(timing.handle, convolution, &engines));
  Choice choice;
  RETURN_IF_ERROR(choice.Find(device, convolution));
  if (!choice.Settle()) {
    Candidate fastest;
    RETURN_IF_ERROR(Choose(timing, convolution, engines, &fastest));
    if (choice.Settle(fastest.engine) == fastest.engine) {
      *plan = fastest.plan;
      return ffi::Error::Success();
    }
  }
  const size_t engine = *choice.Settle();
  REQUIRE(engine < engines.size(), "cuDNN offers other engines on this GPU than on another of its model");
  return MakePlan(timing.handle, engines[engine], plan);
}

}  // namespace jax_cudnn::conv
