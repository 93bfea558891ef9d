// The one handler for all our kernels. Python has planned the launch and packed the kernel's parameters
// (jax_cudnn/_cuda/launch.py); what is left is to put the buffers' addresses into them.
#include <algorithm>
#include <cstring>
#include <span>
#include <vector>

#include "images.h"

namespace jax_cudnn {
namespace {

using Bytes = ffi::Span<const uint8_t>;
using Words = ffi::Span<const int64_t>;

// The records that travel as rows of int64. `offset` is among the packed parameters, and `buffer` counts the call's
// operands and then its results.
struct Pointer {
  int64_t offset, buffer;
};
struct TensorMap {
  int64_t offset, buffer, type, element_bytes, rank;
  int64_t shape[5], box[5], element_strides[5];  // The innermost axis first.
};
struct Geometry {
  int64_t grid[3], block[3], shared_bytes;
  int64_t cluster;      // Blocks along x; 0 for no clusters.
  int64_t cooperative;  // Whether all blocks of a wave must be resident at once.
  int64_t wave;         // How much of the grid's y one launch covers.
  int64_t wave_offset;  // Of the int that is told where each wave starts; -1 for none.
};

template <typename Record>
std::span<const Record> Records(Words words) {
  return {reinterpret_cast<const Record*>(words.begin()), words.size() * sizeof(int64_t) / sizeof(Record)};
}

// Describes a dense tensor to the tensor memory accelerator (TMA). Its boxes are swizzled in lines of 128 bytes.
ffi::Error Encode(const TensorMap& tensor, void* data, uint8_t* parameter) {
  cuuint64_t sizes[5], pitches[5], bytes = tensor.element_bytes;
  cuuint32_t box[5], element_strides[5];
  for (int i = 0; i < tensor.rank; ++i) {
    sizes[i] = tensor.shape[i], pitches[i] = bytes *= tensor.shape[i];
    element_strides[i] = tensor.element_strides[i], box[i] = tensor.box[i] * element_strides[i];
  }
  CUtensorMap map;
  RETURN_IF_ERROR(cuTensorMapEncodeTiled(&map, CUtensorMapDataType(tensor.type), tensor.rank, data, sizes, pitches, box,
                                         element_strides, CU_TENSOR_MAP_INTERLEAVE_NONE, CU_TENSOR_MAP_SWIZZLE_128B,
                                         CU_TENSOR_MAP_L2_PROMOTION_L2_128B, CU_TENSOR_MAP_FLOAT_OOB_FILL_NONE));
  std::memcpy(parameter, &map, sizeof map);
  return ffi::Error::Success();
}

CUresult LaunchWave(CUstream stream, CUfunction function, const Geometry& geometry, unsigned blocks_along_y,
                    void** parameters) {
  CUlaunchAttribute attributes[2] = {};
  CUlaunchConfig config = {.gridDimX = unsigned(geometry.grid[0]),
                           .gridDimY = blocks_along_y,
                           .gridDimZ = unsigned(geometry.grid[2]),
                           .blockDimX = unsigned(geometry.block[0]),
                           .blockDimY = unsigned(geometry.block[1]),
                           .blockDimZ = unsigned(geometry.block[2]),
                           .sharedMemBytes = unsigned(geometry.shared_bytes),
                           .hStream = stream,
                           .attrs = attributes};
  if (geometry.cluster) {
    attributes[config.numAttrs].id = CU_LAUNCH_ATTRIBUTE_CLUSTER_DIMENSION;
    attributes[config.numAttrs++].value.clusterDim = {unsigned(geometry.cluster), 1, 1};
  }
  if (geometry.cooperative) {
    attributes[config.numAttrs].id = CU_LAUNCH_ATTRIBUTE_COOPERATIVE;
    attributes[config.numAttrs++].value.cooperative = 1;
  }
  return cuLaunchKernelEx(&config, function, parameters, nullptr);
}

ffi::Error Launch(CUstream stream, int32_t device, ffi::RemainingArgs operands, ffi::RemainingRets results,
                  std::string_view kernel, std::string_view digest, Bytes image, std::string_view entry,
                  Words geometry_words, Bytes packed, Words starts, Words pointers, Words tensor_maps, Words zeroed) {
  REQUIRE(cuLaunchKernelEx, "the NVIDIA driver is too old; update it to 525 or later");
  REQUIRE(Records<Geometry>(geometry_words).size() == 1 &&
              Records<TensorMap>(tensor_maps).size_bytes() == tensor_maps.size() * sizeof(int64_t),
          "this program was lowered by another version of jax_cudnn");
  const Geometry& geometry = Records<Geometry>(geometry_words).front();
  std::vector<In> buffers;
  for (size_t i = 0; i < operands.size(); ++i) buffers.push_back(ArrayAt(operands, i));
  for (size_t i = 0; i < results.size(); ++i) buffers.push_back(ArrayAt(results, i));
  for (const In& buffer : buffers) {
    REQUIRE(Address(buffer.untyped_data()) % 16 == 0, "buffers must be aligned to 16 bytes");
  }

  std::vector<uint8_t> bytes(packed.begin(), packed.end());
  for (const Pointer& pointer : Records<Pointer>(pointers)) {
    const void* data = buffers[pointer.buffer].untyped_data();
    std::memcpy(&bytes[pointer.offset], &data, sizeof data);
  }
  for (const TensorMap& tensor : Records<TensorMap>(tensor_maps)) {
    RETURN_IF_ERROR(Encode(tensor, buffers[tensor.buffer].untyped_data(), &bytes[tensor.offset]));
  }
  std::vector<void*> parameters;
  for (const int64_t start : starts) parameters.push_back(&bytes[start]);

  const Code code = {.digest = digest, .image = image, .entry = entry, .has_clusters = geometry.cluster > 0};
  std::shared_ptr<Image> loaded;
  RETURN_IF_ERROR(LoadImage(device, code, &loaded));
  for (int64_t first = 0; first < geometry.grid[1]; first += geometry.wave) {
    const int32_t wave_start = first;
    if (geometry.wave_offset >= 0) std::memcpy(&bytes[geometry.wave_offset], &wave_start, sizeof wave_start);
    for (const int64_t index : zeroed) {
      RETURN_IF_ERROR(cuMemsetD8Async(Address(buffers[index].untyped_data()), 0, buffers[index].size_bytes(), stream));
    }
    const unsigned blocks_along_y = std::min(geometry.wave, geometry.grid[1] - first);
    if (const CUresult status = LaunchWave(stream, loaded->function, geometry, blocks_along_y, parameters.data())) {
      return ffi::Error::Internal("jax_cudnn: launching " + std::string(kernel) + ": " + Describe(status));
    }
  }
  return KeepWhileInUse(stream, loaded);
}

DEFINE_TARGET(launch, Launch,
              BindStream()
                  .Ctx<ffi::DeviceOrdinal>()
                  .RemainingArgs()
                  .RemainingRets()
                  .Attr<std::string_view>("kernel")
                  .Attr<std::string_view>("digest")
                  .Attr<Bytes>("image")
                  .Attr<std::string_view>("entry")
                  .Attr<Words>("geometry")
                  .Attr<Bytes>("parameters")
                  .Attr<Words>("starts")
                  .Attr<Words>("pointers")
                  .Attr<Words>("tensor_maps")
                  .Attr<Words>("zeroed"),
              {ffi::Traits::kCmdBufferCompatible});

}  // namespace
}  // namespace jax_cudnn
