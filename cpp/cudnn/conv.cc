// The three passes of a convolution in cuDNN. Their workspace is a result of the call, so a CUDA graph can hold them.
#include "cudnn/conv_choice.h"
#include "cudnn/side_handle.h"
#include "graphs.h"
#include "lru_cache.h"

namespace jax_cudnn::conv {
namespace {

using Ints = ffi::Span<const int64_t>;

constexpr size_t kMostPlanned = 1024;  // Problems on a device. Older ones keep only their engine's number.

struct LockedPlan {
  std::mutex mutex;  // Held while it is made or launched, as a plan serves one thread at a time.
  Plan plan;
  std::optional<bool> is_one_node;  // Unknown until it has run outside a graph.
};

ffi::Error Run(int device, CUstream stream, const Convolution& convolution, Tensors tensors, void* workspace) {
  // Never destroyed: at exit the CUDA context may already be gone.
  static auto& plans = *new LruCache<Convolution, LockedPlan>;
  const RelaxedCapture relaxed;
  const std::shared_ptr<LockedPlan> locked = plans.Use(device, convolution);
  plans.Trim(device, kMostPlanned, [](const LockedPlan&) { return true; });
  const std::lock_guard lock(locked->mutex);
  const Plan& plan = locked->plan;
  if (!plan.object) RETURN_IF_ERROR(ChoosePlan(device, convolution, &locked->plan));

  // In a graph, cuDNN's streams become branches. A plan that is one node of a graph has none. Neither needs the side
  // stream.
  CUgraph graph = nullptr;
  RETURN_IF_ERROR(FindRecording(stream, &graph));
  if (graph || locked->is_one_node == true) {
    CudnnHandle handle;
    RETURN_IF_ERROR(handle.Borrow(device, stream));
    RETURN_IF_ERROR(plan.Execute(handle, tensors, workspace));
    if (graph) RETURN_IF_ERROR(KeepWithGraph(graph, locked));
    return ffi::Error::Success();
  }
  SideHandle handle;
  RETURN_IF_ERROR(handle.Borrow(device, stream));
  const auto execute = [&] { return plan.Execute(handle, tensors, workspace); };
  RETURN_IF_ERROR(execute());
  if (!locked->is_one_node.has_value()) locked->is_one_node = IsOneNode(handle.stream(), execute);
  return ffi::Error::Success();
}

// The operands are the two of x, w and y that the pass reads, in that order. cuDNN checks that the shapes agree.
template <Pass kPass>
ffi::Error Convolve(CUstream stream, int32_t device, In first, In second, Out result, Out workspace, Ints strides,
                    Ints padding, Ints dilation, bool tf32, bool autotune) {
  std::vector<In> buffers = {first, second};
  buffers.insert(buffers.begin() + kPass, *result);
  const size_t rank = strides.size();
  REQUIRE((rank == 2 || rank == 3) && padding.size() == rank && dilation.size() == rank,
          "a cuDNN convolution takes 2 or 3 spatial axes");
  const std::optional<cudnnDataType_t> type = CudnnTypeOf(first);
  REQUIRE(type, "a convolution takes floats");

  const auto list = [](Ints values) { return std::vector<int64_t>(values.begin(), values.end()); };
  Convolution convolution = {.pass = kPass,
                             .type = *type,
                             .tf32 = tf32,
                             .autotune = autotune,
                             .workspace_limit = int64_t(workspace->size_bytes()),
                             .strides = list(strides),
                             .padding = list(padding),
                             .dilation = list(dilation)};
  Tensors tensors;
  for (Pass which : {kX, kW, kY}) {
    const In& buffer = buffers[which];
    REQUIRE(CudnnTypeOf(buffer) == type && buffer.dimensions().size() == rank + 2,
            "a convolution's tensors must have one dtype and rank");
    convolution.shapes[which] = list(buffer.dimensions());
    tensors[which] = buffer.untyped_data();
    while (reinterpret_cast<uintptr_t>(buffer.untyped_data()) % convolution.alignment) convolution.alignment /= 2;
  }
  return Run(device, stream, convolution, tensors, workspace->untyped_data());
}

auto BindConvolution() {
  return BindStream()
      .Ctx<ffi::DeviceOrdinal>()
      .Arg<In>()  // first
      .Arg<In>()  // second
      .Ret<In>()  // result
      .Ret<In>()  // workspace
      .Attr<Ints>("strides")
      .Attr<Ints>("padding")
      .Attr<Ints>("dilation")
      .Attr<bool>("tf32")
      .Attr<bool>("autotune");
}

DEFINE_TARGET(conv_data_grad, Convolve<kX>, BindConvolution(), {ffi::Traits::kCmdBufferCompatible});
DEFINE_TARGET(conv_filter_grad, Convolve<kW>, BindConvolution(), {ffi::Traits::kCmdBufferCompatible});
DEFINE_TARGET(conv_forward, Convolve<kY>, BindConvolution(), {ffi::Traits::kCmdBufferCompatible});

}  // namespace
}  // namespace jax_cudnn::conv
