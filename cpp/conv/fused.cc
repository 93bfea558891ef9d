// The handler of the fused data gradient.
#include <algorithm>

#include "common/handler.h"
#include "conv/kernels.h"

namespace jax_cudnn::conv {
namespace {

using Ints = ffi::Span<const int32_t>;
enum Method { kDirect, kPhases, kBoxes };

// The arrays are shaped as in Params.
ffi::Error DataGrad(cudaStream_t stream, In dy, In kernel, Out dx, Ints strides, Ints dilation, Ints low,
                    int32_t method) {
  const std::optional<FloatType> type = FloatTypeOf(dy);
  for (const In& buffer : {dy, kernel, *dx}) {
    REQUIRE(type && FloatTypeOf(buffer) == type && buffer.dimensions().size() == 6 && buffer.element_count() > 0,
            "a fused convolution takes nonempty arrays of 6 axes and one float type");
    REQUIRE(reinterpret_cast<uintptr_t>(buffer.untyped_data()) % 16 == 0, "buffers must be aligned to 16 bytes");
  }
  for (Ints list : {strides, dilation, low}) REQUIRE(list.size() == 3, "expected three spatial axes");
  const auto from = dy.dimensions(), by = kernel.dimensions(), to = dx->dimensions();
  REQUIRE(from[0] == to[0] && from[4] == to[4] && by[3] == to[5] && by[4] == to[4] && by[5] == from[5],
          "dy, the kernel and dx must agree in batch, groups and channels");
  const int64_t bytes = ffi::ByteWidth(dy.element_type());
  REQUIRE(method == kDirect || from[5] * bytes % (method == kBoxes && to[4] > 1 ? 128 : 16) == 0,
          "on tensor cores, a group's features must be padded");
  REQUIRE(method != kBoxes || (to[5] * bytes % 16 == 0 && std::ranges::max(strides) <= kMaxBoxStride),
          "this convolution's channels or strides do not suit the boxes kernel");

  Params params = {.type = *type,
                   .batch = to[0],
                   .groups = int(to[4]),
                   .channels = int(to[5]),
                   .features = int(from[5]),
                   .dy = dy.untyped_data(),
                   .kernel = kernel.untyped_data(),
                   .dx = dx->untyped_data()};
  for (int a = 0; a < 3; ++a) {
    REQUIRE(strides[a] > 0 && dilation[a] > 0, "strides and dilation must be positive");
    params.axes[a] = {int(to[1 + a]), int(from[1 + a]), int(by[a]), strides[a], dilation[a], low[a]};
  }
  const auto launch = method == kDirect ? LaunchDirect : method == kBoxes && HasBoxes() ? LaunchBoxes : LaunchPhases;
  return ToError(launch(params, stream), "launching a fused convolution");
}

DEFINE_TARGET(conv_fused, DataGrad,
              BindStream()
                  .Arg<In>()
                  .Arg<In>()
                  .Ret<In>()
                  .Attr<Ints>("strides")
                  .Attr<Ints>("dilation")
                  .Attr<Ints>("low")
                  .Attr<int32_t>("method"),
              {ffi::Traits::kCmdBufferCompatible});

}  // namespace
}  // namespace jax_cudnn::conv
