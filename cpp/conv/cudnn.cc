// The three passes of a convolution in cuDNN. A problem's first call chooses its engine, which all GPUs of that
// model then keep for the life of the process, so every call rounds alike.
#include <algorithm>
#include <cmath>
#include <list>
#include <tuple>

#include "common/side_handle.h"
#include "conv/plan.h"

namespace jax_cudnn::conv {
namespace {

using Ints = ffi::Span<const int64_t>;
using Event = std::unique_ptr<CUevent_st, decltype(&cudaEventDestroy)>;

constexpr int64_t kSpareWorkspaceBytes = 256 << 20;  // A plan may take this, plus the size of its tensors.
constexpr size_t kMostCandidates = 16;
constexpr size_t kMostPlanned = 1024;  // Problems. Older ones keep only their engine's number, and plan again.

struct Call {
  SideHandle handle;  // Borrowed only to plan, and to run a plan of several steps.
  ffi::ScratchAllocator& scratch;
  Tensors tensors;
  int64_t workspace_limit;
  bool autotune;
};

struct Candidate {
  size_t engine;  // An index into the result of ListEngines.
  Plan plan;
  float milliseconds = INFINITY;
};

// Lowers the candidate's time to that of `runs` more runs, if they were faster.
ffi::Error Time(const Call& call, void* workspace, int runs, Candidate& candidate) {
  cudaEvent_t start = nullptr, stop = nullptr;
  RETURN_IF_ERROR(cudaEventCreate(&start));
  const Event start_owner(start, cudaEventDestroy);
  RETURN_IF_ERROR(cudaEventCreate(&stop));
  const Event stop_owner(stop, cudaEventDestroy);
  // An untimed run loads the kernel, and keeps the GPU busy while the others are queued.
  RETURN_IF_ERROR(candidate.plan.Execute(call.handle, call.tensors, workspace));
  RETURN_IF_ERROR(cudaEventRecord(start, call.handle.stream()));
  for (int i = 0; i < runs; ++i) RETURN_IF_ERROR(candidate.plan.Execute(call.handle, call.tensors, workspace));
  RETURN_IF_ERROR(cudaEventRecord(stop, call.handle.stream()));
  RETURN_IF_ERROR(cudaEventSynchronize(stop));
  float elapsed = 0;
  RETURN_IF_ERROR(cudaEventElapsedTime(&elapsed, start, stop));
  candidate.milliseconds = std::min(candidate.milliseconds, elapsed / runs);
  return ffi::Error::Success();
}

// Times every candidate once and the leaders again, on the call's own tensors, and puts the fastest first.
ffi::Error Race(const Call& call, std::vector<Candidate>& candidates) {
  int64_t bytes = 0;
  for (const Candidate& candidate : candidates) bytes = std::max(bytes, candidate.plan.workspace_bytes);
  void* workspace = nullptr;
  RETURN_IF_ERROR(call.handle.Allocate(call.scratch, bytes, &workspace));
  // One run may be held up by another process for milliseconds, so the first cut spares all but the hopeless.
  for (const auto& [runs, slack] : {std::pair(1, INFINITY), {1, 5.f}, {4, 0.02f}, {4, 0.02f}, {4, 0.02f}}) {
    const float cutoff = 1.5f * candidates.front().milliseconds + slack;
    for (Candidate& candidate : candidates) {
      if (candidate.milliseconds <= cutoff) Time(call, workspace, runs, candidate);  // One that fails stays last.
    }
    std::ranges::stable_sort(candidates, {}, &Candidate::milliseconds);
  }
  return ffi::Error::Success();
}

ffi::Error Choose(const Call& call, const std::vector<NodePtr>& engines, Candidate* chosen) {
  std::vector<Candidate> candidates;
  for (size_t i = 0; i < engines.size() && candidates.size() < (call.autotune ? kMostCandidates : 1); ++i) {
    Plan plan;
    if (MakePlan(call.handle, engines[i], &plan).success() && plan.workspace_bytes <= call.workspace_limit) {
      candidates.push_back({i, plan});
    }
  }
  if (candidates.empty()) {
    return ffi::Error(ffi::ErrorCode::kUnimplemented,
                      "jax_cudnn: cuDNN has no deterministic engine for this convolution within a workspace of " +
                          std::to_string(call.workspace_limit) + " bytes; use implementation='xla'");
  }
  if (candidates.size() > 1) RETURN_IF_ERROR(Race(call, candidates));
  *chosen = candidates.front();
  return ffi::Error::Success();
}

// What the process knows of one problem on one model of GPU.
struct Choice {
  std::mutex mutex;  // Also held while a plan is launched, as a plan serves one thread at a time.
  std::optional<size_t> engine;
  std::map<int, Plan> plans;                          // By device.
  std::optional<std::list<Choice*>::iterator> place;  // Among the recent ones.
};

// Makes this the latest choice, and drops the oldest one's plans if there are too many.
void Touch(Choice& choice) {
  static auto& recent = *new std::list<Choice*>;
  if (choice.place) recent.erase(*choice.place);
  choice.place = recent.insert(recent.end(), &choice);
  if (recent.size() <= kMostPlanned) return;
  Choice& oldest = *recent.front();
  const std::lock_guard lock(oldest.mutex);
  oldest.plans.clear();
  oldest.place.reset();
  recent.pop_front();
}

ffi::Error FindChoice(int device, const Convolution& convolution, bool autotune, Choice** choice) {
  static std::mutex mutex;
  // Never destroyed: at exit the CUDA context may already be gone.
  static auto& models = *new std::map<int, std::string>;
  static auto& choices = *new std::map<std::tuple<std::string, bool, Convolution>, Choice>;
  const std::lock_guard lock(mutex);
  if (!models.contains(device)) {
    cudaDeviceProp properties;
    RETURN_IF_ERROR(cudaGetDeviceProperties(&properties, device));
    models[device] = properties.name;
  }
  *choice = &choices[{models[device], autotune, convolution}];
  Touch(**choice);
  return ffi::Error::Success();
}

ffi::Error Run(Call& call, int device, cudaStream_t stream, const Convolution& convolution) {
  Choice* choice = nullptr;
  RETURN_IF_ERROR(FindChoice(device, convolution, call.autotune, &choice));
  const std::lock_guard lock(choice->mutex);
  Plan& plan = choice->plans[device];
  void* workspace = nullptr;
  if (plan.is_one_step == true) {  // It has no streams to join, so it is spared the hops to the side stream and back.
    CudnnHandle handle;
    RETURN_IF_ERROR(handle.Borrow(device, stream));
    RETURN_IF_ERROR(Allocate(call.scratch, plan.workspace_bytes, &workspace));
    return plan.Execute(handle, call.tensors, workspace);
  }
  RETURN_IF_ERROR(call.handle.Borrow(device, stream));
  if (!plan.node) {
    std::vector<NodePtr> engines;
    RETURN_IF_ERROR(ListEngines(call.handle, convolution, &engines));
    if (choice->engine) {
      REQUIRE(*choice->engine < engines.size(), "cuDNN offers other engines on this GPU than on another of its model");
      RETURN_IF_ERROR(MakePlan(call.handle, engines[*choice->engine], &plan));
    } else {
      Candidate chosen;
      RETURN_IF_ERROR(Choose(call, engines, &chosen));
      choice->engine = chosen.engine;
      plan = chosen.plan;
    }
  }
  RETURN_IF_ERROR(call.handle.Allocate(call.scratch, plan.workspace_bytes, &workspace));
  RETURN_IF_ERROR(plan.Execute(call.handle, call.tensors, workspace));
  if (!plan.is_one_step.has_value()) {
    plan.is_one_step =
        IsOneStep(call.handle.stream(), [&] { return plan.Execute(call.handle, call.tensors, workspace); });
  }
  return ffi::Error::Success();
}

// The operands are the two of x, w and y that the pass reads, in that order. cuDNN checks that the shapes agree.
template <Pass kPass>
ffi::Error Convolve(cudaStream_t stream, int32_t device, ffi::ScratchAllocator scratch, In first, In second, Out result,
                    Ints strides, Ints padding, Ints dilation, bool tf32, bool autotune) {
  std::vector<In> buffers = {first, second};
  buffers.insert(buffers.begin() + kPass, *result);
  const size_t rank = strides.size();
  REQUIRE((rank == 2 || rank == 3) && padding.size() == rank && dilation.size() == rank,
          "a cuDNN convolution takes 2 or 3 spatial axes");
  const std::optional<FloatType> type = FloatTypeOf(first);
  REQUIRE(type, "a convolution takes floats");

  const auto list = [](Ints values) { return std::vector<int64_t>(values.begin(), values.end()); };
  Convolution convolution = {kPass, *type, tf32, 16, {}, list(strides), list(padding), list(dilation)};
  Call call = {{}, scratch, {}, kSpareWorkspaceBytes, autotune};
  for (Pass which : {kX, kW, kY}) {
    const In& buffer = buffers[which];
    REQUIRE(FloatTypeOf(buffer) == type && buffer.dimensions().size() == rank + 2,
            "a convolution's tensors must have one dtype and rank");
    convolution.shapes[which] = list(buffer.dimensions());
    call.tensors[which] = buffer.untyped_data();
    call.workspace_limit += buffer.size_bytes();
    while (reinterpret_cast<uintptr_t>(buffer.untyped_data()) % convolution.alignment) convolution.alignment /= 2;
  }
  return Run(call, device, stream, convolution);
}

auto BindConvolution() {
  return BindStream()
      .Ctx<ffi::DeviceOrdinal>()
      .Ctx<ffi::ScratchAllocator>()
      .Arg<In>()
      .Arg<In>()
      .Ret<In>()
      .Attr<Ints>("strides")
      .Attr<Ints>("padding")
      .Attr<Ints>("dilation")
      .Attr<bool>("tf32")
      .Attr<bool>("autotune");
}

DEFINE_TARGET(conv_data_grad, Convolve<kX>, BindConvolution());
DEFINE_TARGET(conv_filter_grad, Convolve<kW>, BindConvolution());
DEFINE_TARGET(conv_forward, Convolve<kY>, BindConvolution());

}  // namespace
}  // namespace jax_cudnn::conv
