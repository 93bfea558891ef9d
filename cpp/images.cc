#include "images.h"

#include "recent.h"

namespace jax_cudnn {
namespace {

// Never destroyed: at exit the CUDA context may already be gone.
auto& images = *new Recent<std::string, Image>;

// Lets a thread that is capturing a stream make calls that have nothing to do with that stream.
class RelaxedCapture {
 public:
  RelaxedCapture() { cuThreadExchangeStreamCaptureMode(&mode_); }
  ~RelaxedCapture() { cuThreadExchangeStreamCaptureMode(&mode_); }

 private:
  CUstreamCaptureMode mode_ = CU_STREAM_CAPTURE_MODE_RELAXED;
};

ffi::Error Prepare(int device, const Code& code, Image& image) {
  if (!image.module) {
    if (const CUresult status = cuModuleLoadData(image.module.out(), code.image.begin())) {
      return ffi::Error::Internal("jax_cudnn: this GPU cannot load one of the program's kernels (" + Describe(status) +
                                  "). A program runs only on the kind of GPU that it was lowered for.");
    }
  }
  if (!image.last_launch) RETURN_IF_ERROR(cuEventCreate(image.last_launch.out(), CU_EVENT_DISABLE_TIMING));
  CUfunction function;
  RETURN_IF_ERROR(cuModuleGetFunction(&function, image.module, std::string(code.entry).c_str()));
  int limit, taken;
  RETURN_IF_ERROR(cuDeviceGetAttribute(&limit, CU_DEVICE_ATTRIBUTE_MAX_SHARED_MEMORY_PER_BLOCK_OPTIN, device));
  RETURN_IF_ERROR(cuFuncGetAttribute(&taken, CU_FUNC_ATTRIBUTE_SHARED_SIZE_BYTES, function));
  RETURN_IF_ERROR(cuFuncSetAttribute(function, CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES, limit - taken));
  if (code.has_clusters) {
    RETURN_IF_ERROR(cuFuncSetAttribute(function, CU_FUNC_ATTRIBUTE_NON_PORTABLE_CLUSTER_SIZE_ALLOWED, 1));
  }
  image.function = function;
  return ffi::Error::Success();
}

bool MayUnload(const Image& image) {
  return !image.is_permanent && (!image.last_launch || cuEventQuery(image.last_launch) == CUDA_SUCCESS);
}

}  // namespace

ffi::Error LoadImage(int device, const Code& code, std::shared_ptr<Image>* image) {
  *image = images.Use(device, std::string(code.digest));
  const std::lock_guard lock((*image)->loading);
  if ((*image)->function) return ffi::Error::Success();
  const RelaxedCapture relaxed;
  (*image)->is_permanent = images.Size(device) <= most_images / 2;
  images.Trim(device, most_images, MayUnload);
  return Prepare(device, code, **image);
}

ffi::Error KeepWhileInUse(CUstream stream, const std::shared_ptr<Image>& image) {
  if (image->is_permanent) return ffi::Error::Success();
  CUstreamCaptureStatus status;
  CUgraph graph = nullptr;
  RETURN_IF_ERROR(cuStreamGetCaptureInfo(stream, &status, nullptr, &graph, nullptr, nullptr));
  if (status != CU_STREAM_CAPTURE_STATUS_ACTIVE) return ToError(cuEventRecord(image->last_launch, stream), "recording");
  // The driver's thread may not call CUDA when it drops this. It does not: the table's pointer outlives all others.
  const auto drop = [](void* held) { delete static_cast<std::shared_ptr<Image>*>(held); };
  CUuserObject holder;
  RETURN_IF_ERROR(cuUserObjectCreate(&holder, new auto(image), drop, 1, CU_USER_OBJECT_NO_DESTRUCTOR_SYNC));
  return ToError(cuGraphRetainUserObject(graph, holder, 1, CU_GRAPH_USER_OBJECT_MOVE), "tying a kernel to its graph");
}

size_t CountImages(int device) { return images.Size(device); }

}  // namespace jax_cudnn
