#include "images.h"

#include "graphs.h"
#include "lru_cache.h"

namespace jax_cudnn {
namespace {

// Never destroyed: at exit the CUDA context may already be gone.
auto& images = *new LruCache<std::string, Image>;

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
  CUgraph graph = nullptr;
  RETURN_IF_ERROR(FindRecording(stream, &graph));
  return graph ? KeepWithGraph(graph, image) : ToError(cuEventRecord(image->last_launch, stream), "recording");
}

size_t CountImages(int device) { return images.Size(device); }

}  // namespace jax_cudnn
