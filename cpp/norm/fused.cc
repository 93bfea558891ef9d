// FFI handlers of the fused normalization. Arrays are [outer, 1 to 3 axes that the window spans, inner].
#include <algorithm>
#include <initializer_list>

#include "common/handler.h"
#include "norm/tiling.h"

namespace jax_cudnn::norm {
struct Options {
  bool tiled;
  int64_t size;
  double scale, beta, k;
};
}  // namespace jax_cudnn::norm

XLA_FFI_REGISTER_STRUCT_ATTR_DECODING(jax_cudnn::norm::Options, StructMember<bool>("tiled"),
                                      StructMember<int64_t>("size"), StructMember<double>("scale"),
                                      StructMember<double>("beta"), StructMember<double>("k"));

namespace jax_cudnn::norm {
namespace {

// Whether each buffer has x's shape and the given type.
bool AllLike(const In& x, ffi::DataType type, std::initializer_list<In> buffers) {
  return std::ranges::all_of(buffers,
                             [&](const In& b) { return b.element_type() == type && b.dimensions() == x.dimensions(); });
}

ffi::DataType SumType(const In& x) { return x.element_type() == ffi::F64 ? ffi::F64 : ffi::F32; }

template <typename Arrays>
ffi::Error Run(cudaStream_t stream, int device, const Options& options, In x, const Arrays& arrays, In workspace) {
  const auto shape = x.dimensions();
  const auto type = FloatTypeOf(x);
  REQUIRE(type && shape.size() >= 3 && shape.size() <= 5 && x.element_count() > 0 && options.size >= 1,
          "normalization takes a float array of 3 to 5 axes that is not empty, and a size of at least 1");
  const int rank = shape.size() - 2;
  Problem problem{*type, rank, shape.front(), shape.back(), {}, options.scale, options.beta, options.k};
  for (int i = 0; i < rank; ++i) {
    const int64_t length = shape[i + 1];
    problem.axes[i] = {length, std::min((options.size - 1) / 2, length - 1), std::min(options.size / 2, length - 1)};
  }

  if (!options.tiled) {
    REQUIRE(workspace.element_type() == SumType(x) &&
                workspace.element_count() >= ScratchArrays(problem, arrays) * x.element_count(),
            "normalization's workspace is too small");
    return ToError(LaunchByAxis(problem, arrays, workspace.untyped_data(), stream), "LaunchByAxis");
  }
  int multiprocessors;
  RETURN_IF_ERROR(cudaDeviceGetAttribute(&multiprocessors, cudaDevAttrMultiProcessorCount, device));
  const auto tiling = PlanTiles(problem, multiprocessors);
  REQUIRE(tiling, "normalization's window or type does not fit the tiled kernels");
  return ToError(LaunchTiled(problem, *tiling, arrays, stream), "LaunchTiled");
}

ffi::Error RunForward(cudaStream_t stream, int device, Options options, In x, In means, Out y, Out base,
                      Out workspace) {
  const Forward<> arrays{x.untyped_data(), DataOrNull(means), y->untyped_data(), DataOrNull(*base)};
  REQUIRE(
      AllLike(x, x.element_type(), {arrays.means ? means : x, *y}) && (!arrays.base || AllLike(x, SumType(x), {*base})),
      "normalization's arrays differ in shape or type");
  return Run(stream, device, options, x, arrays, *workspace);
}

ffi::Error RunBackward(cudaStream_t stream, int device, Options options, In x, In means, In base, In dy, Out dx,
                       Out dmeans, Out workspace) {
  const Backward<> arrays{x.untyped_data(),  DataOrNull(means),  base.untyped_data(),
                          dy.untyped_data(), dx->untyped_data(), DataOrNull(*dmeans)};
  REQUIRE(AllLike(x, x.element_type(), {dy, *dx}) && AllLike(x, SumType(x), {base}) &&
              (arrays.means ? AllLike(x, x.element_type(), {means, *dmeans}) : !arrays.dmeans),
          "normalization's arrays differ in shape or type");
  return Run(stream, device, options, x, arrays, *workspace);
}

auto Bind() { return BindStream().Ctx<ffi::DeviceOrdinal>().Attrs<Options>().Arg<In>().Arg<In>(); }

DEFINE_TARGET(norm_fwd, RunForward, Bind().Ret<In>().Ret<In>().Ret<In>(), {ffi::Traits::kCmdBufferCompatible});
DEFINE_TARGET(norm_bwd, RunBackward, Bind().Arg<In>().Arg<In>().Ret<In>().Ret<In>().Ret<In>(),
              {ffi::Traits::kCmdBufferCompatible});

}  // namespace
}  // namespace jax_cudnn::norm
