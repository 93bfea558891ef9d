// The handlers of the fused data gradient.
#include "common/handler.h"
#include "conv/kernels.h"

namespace jax_cudnn::conv {
namespace {

using Ints = ffi::Span<const int32_t>;

// dy is [batch, *out, groups, features] and dx [batch, *size, groups, channels]. The attributes have three entries.
ffi::Error Describe(In dy, In weights, In dx, Ints window, Ints strides, Ints dilation, Ints low, Params* params) {
  const auto from = dy.dimensions(), to = dx.dimensions();
  const std::optional<FloatType> type = FloatTypeOf(dy);
  REQUIRE(type && FloatTypeOf(weights) == type && FloatTypeOf(dx) == type, "a convolution takes one float type");
  REQUIRE(from.size() == 6 && to.size() == 6 && from[0] == to[0] && from[4] == to[4] && dx.element_count() > 0,
          "dy and dx must agree in batch and groups");
  for (Ints list : {window, strides, dilation, low}) REQUIRE(list.size() == 3, "expected three spatial axes");
  for (const In& buffer : {dy, weights, dx}) {
    REQUIRE(reinterpret_cast<uintptr_t>(buffer.untyped_data()) % 16 == 0, "buffers must be aligned to 16 bytes");
  }
  *params = {*type,
             to[0],
             {},
             int(to[4]),
             int(to[5]),
             int(from[5]),
             dy.untyped_data(),
             weights.untyped_data(),
             dx.untyped_data()};
  for (int a = 0; a < 3; ++a) {
    REQUIRE(window[a] > 0 && strides[a] > 0 && dilation[a] > 0, "window, strides and dilation must be positive");
    params->axes[a] = {int(to[1 + a]), int(from[1 + a]), window[a], strides[a], dilation[a], low[a]};
  }
  return ffi::Error::Success();
}

ffi::Error Direct(cudaStream_t stream, In dy, In weights, Out dx, Ints window, Ints strides, Ints dilation, Ints low) {
  Params params;
  RETURN_IF_ERROR(Describe(dy, weights, *dx, window, strides, dilation, low, &params));
  const size_t taps = size_t{1} * window[0] * window[1] * window[2];
  REQUIRE(weights.element_count() == taps * params.channels * params.groups * params.features,
          "the kernel does not match dy and dx");
  RETURN_IF_ERROR(LaunchDirect(params, stream));
  return ffi::Error::Success();
}

ffi::Error Phases(cudaStream_t stream, In dy, In weights, Out dx, Ints window, Ints strides, Ints dilation, Ints low,
                  Ints steps, int32_t vector) {
  Params params;
  RETURN_IF_ERROR(Describe(dy, weights, *dx, window, strides, dilation, low, &params));
  const auto shape = weights.dimensions();  // [groups, panels, taps_z, chunks, taps_y, taps_x, tiles, 1024 bytes]
  const int64_t element = ffi::ByteWidth(dy.element_type()), bytes = params.features * element;
  REQUIRE(shape.size() == 8 && steps.size() == 3 && shape[0] == params.groups && shape[7] * element == 1024 &&
              (shape[6] == 1 || shape[6] == 2 || shape[6] == 4) && (vector == 1 || vector == 2 * shape[6]) &&
              bytes % 16 == 0 && bytes <= shape[3] * 64,
          "the kernel is not packed for this dy");
  const Packing packing = {{int(shape[2]), int(shape[4]), int(shape[5])},
                           {steps[0], steps[1], steps[2]},
                           int(shape[6]),
                           vector,
                           int(shape[1]),
                           int(shape[3])};
  RETURN_IF_ERROR(LaunchPhases(params, packing, stream));
  return ffi::Error::Success();
}

auto BindDataGrad() {
  return BindStream()
      .Arg<In>()
      .Arg<In>()
      .Ret<In>()
      .Attr<Ints>("window")
      .Attr<Ints>("strides")
      .Attr<Ints>("dilation")
      .Attr<Ints>("low");
}

DEFINE_TARGET(conv_direct, Direct, BindDataGrad(), {ffi::Traits::kCmdBufferCompatible});
DEFINE_TARGET(conv_phases, Phases, BindDataGrad().Attr<Ints>("steps").Attr<int32_t>("vector"),
              {ffi::Traits::kCmdBufferCompatible});

}  // namespace
}  // namespace jax_cudnn::conv
