// FFI handlers of cuDNN's divisive normalization and cross-channel LRN.
//
// Arrays are float64 [outer, 1 to 3 axes that the window spans, inner]. cuDNN counts in 32 bits and puts
// the batch on a short grid axis, so long batches go in several calls.
#include <algorithm>
#include <climits>
#include <initializer_list>
#include <vector>

#include "cudnn/side_handle.h"

namespace jax_cudnn::norm {
struct CudnnOptions {
  int64_t size;
  double alpha, beta, k;
};
}  // namespace jax_cudnn::norm

XLA_FFI_REGISTER_STRUCT_ATTR_DECODING(jax_cudnn::norm::CudnnOptions, StructMember<int64_t>("size"),
                                      StructMember<double>("alpha"), StructMember<double>("beta"),
                                      StructMember<double>("k"));

namespace jax_cudnn::norm {
namespace {

using LrnDescriptor = Descriptor<cudnnLRNDescriptor_t, cudnnCreateLRNDescriptor, cudnnDestroyLRNDescriptor>;

constexpr int64_t kMaxBatch = 65535;
constexpr double kOne = 1, kZero = 0;  // Results replace what their arrays held.

enum class Window { kSpatial, kChannels };

// What one cuDNN call needs.
struct Part {
  SideHandle handle;
  LrnDescriptor norm;
  TensorDescriptor tensor;
  int64_t byte_offset;

  // This part of an array, or null for an absent one, which is passed as an empty array.
  void* operator()(const In& array) const {
    return array.element_count() ? static_cast<char*>(array.untyped_data()) + byte_offset : nullptr;
  }
};

// Describes `batch` of the outer axis, in cuDNN's order [N, C, ...].
cudnnStatus_t Describe(cudnnTensorDescriptor_t tensor, const In& x, Window window, int batch) {
  std::vector<int> sizes(x.dimensions().begin(), x.dimensions().end());
  sizes[0] = batch;
  if (sizes.size() == 3) sizes.insert(sizes.end() - 1, 1);
  std::vector<int> strides(sizes.size(), 1);
  for (int i = sizes.size() - 1; i > 0; --i) strides[i - 1] = strides[i] * sizes[i];
  if (window == Window::kSpatial) {  // The inner axis holds the channels.
    std::rotate(sizes.begin() + 1, sizes.end() - 1, sizes.end());
    std::rotate(strides.begin() + 1, strides.end() - 1, strides.end());
  }
  return cudnnSetTensorNdDescriptor(tensor, CUDNN_DATA_DOUBLE, sizes.size(), sizes.data(), strides.data());
}

// Checks that `others` are like x, and runs `call` on each part of the batch.
template <typename Call>
ffi::Error ForEachPart(CUstream stream, int device, const CudnnOptions& options, Window window, In x,
                       std::initializer_list<In> others, Call call) {
  const size_t rank = x.dimensions().size();
  REQUIRE(x.element_type() == ffi::F64 && rank >= 3 && rank <= 5 && x.element_count() > 0,
          "cuDNN's normalization takes a float64 array of 3 to 5 axes that is not empty");
  for (const In& other : others) {
    REQUIRE(other.element_type() == x.element_type() && other.dimensions() == x.dimensions(),
            "normalization's arrays differ in shape or type");
  }
  const int64_t batch = x.dimensions()[0], example = x.element_count() / batch;
  REQUIRE(example <= INT_MAX, "cuDNN's normalization takes examples of fewer than 2^31 elements");

  Part part;
  RETURN_IF_ERROR(part.handle.Borrow(device, stream));
  RETURN_IF_ERROR(part.norm.Create());
  RETURN_IF_ERROR(part.tensor.Create());
  // A single spatial axis gets a unit axis beside it, for which cuDNN divides by the size once more.
  const double alpha = options.alpha * (window == Window::kSpatial && rank == 3 ? options.size : 1);
  RETURN_IF_ERROR(cudnnSetLRNDescriptor(part.norm, options.size, alpha, options.beta, options.k));

  const int64_t step = std::min(kMaxBatch, INT_MAX / example);
  for (int64_t first = 0; first < batch; first += step) {
    part.byte_offset = first * example * sizeof(double);
    RETURN_IF_ERROR(Describe(part.tensor, x, window, std::min(step, batch - first)));
    RETURN_IF_ERROR(ToError(call(part), window == Window::kSpatial ? "cudnnDivisiveNormalization" : "cudnnLRN"));
  }
  return ffi::Error::Success();
}

ffi::Error DivisiveForward(CUstream stream, int device, CudnnOptions options, In x, In means, Out y, Out temp,
                           Out temp2) {
  const auto call = [&](const Part& p) {
    return cudnnDivisiveNormalizationForward(p.handle, p.norm, CUDNN_DIVNORM_PRECOMPUTED_MEANS, &kOne, p.tensor, p(x),
                                             p(means), p(*temp), p(*temp2), &kZero, p.tensor, p(*y));
  };
  return ForEachPart(stream, device, options, Window::kSpatial, x,
                     {means.element_count() ? means : x, *y, *temp, *temp2}, call);
}

ffi::Error DivisiveBackward(CUstream stream, int device, CudnnOptions options, In x, In means, In dy, Out dx,
                            Out dmeans, Out temp, Out temp2) {
  const auto call = [&](const Part& p) {
    return cudnnDivisiveNormalizationBackward(p.handle, p.norm, CUDNN_DIVNORM_PRECOMPUTED_MEANS, &kOne, p.tensor, p(x),
                                              p(means), p(dy), p(*temp), p(*temp2), &kZero, p.tensor, p(*dx),
                                              p(means) ? p(*dmeans) : nullptr);
  };
  return ForEachPart(stream, device, options, Window::kSpatial, x,
                     {means.element_count() ? means : x, dy, *dx, *dmeans, *temp, *temp2}, call);
}

ffi::Error LrnForward(CUstream stream, int device, CudnnOptions options, In x, Out y) {
  return ForEachPart(stream, device, options, Window::kChannels, x, {*y}, [&](const Part& p) {
    return cudnnLRNCrossChannelForward(p.handle, p.norm, CUDNN_LRN_CROSS_CHANNEL_DIM1, &kOne, p.tensor, p(x), &kZero,
                                       p.tensor, p(*y));
  });
}

ffi::Error LrnBackward(CUstream stream, int device, CudnnOptions options, In x, In y, In dy, Out dx) {
  return ForEachPart(stream, device, options, Window::kChannels, x, {y, dy, *dx}, [&](const Part& p) {
    return cudnnLRNCrossChannelBackward(p.handle, p.norm, CUDNN_LRN_CROSS_CHANNEL_DIM1, &kOne, p.tensor, p(y), p.tensor,
                                        p(dy), p.tensor, p(x), &kZero, p.tensor, p(*dx));
  });
}

auto Bind() { return BindStream().Ctx<ffi::DeviceOrdinal>().Attrs<CudnnOptions>(); }

DEFINE_TARGET(divisive_forward, DivisiveForward,
              Bind()
                  .Arg<In>()    // x
                  .Arg<In>()    // means
                  .Ret<In>()    // y
                  .Ret<In>()    // temp
                  .Ret<In>());  // temp2

DEFINE_TARGET(divisive_backward, DivisiveBackward,
              Bind()
                  .Arg<In>()    // x
                  .Arg<In>()    // means
                  .Arg<In>()    // dy
                  .Ret<In>()    // dx
                  .Ret<In>()    // dmeans
                  .Ret<In>()    // temp
                  .Ret<In>());  // temp2

DEFINE_TARGET(lrn_forward, LrnForward,
              Bind()
                  .Arg<In>()    // x
                  .Ret<In>());  // y

DEFINE_TARGET(lrn_backward, LrnBackward,
              Bind()
                  .Arg<In>()    // x
                  .Arg<In>()    // y
                  .Arg<In>()    // dy
                  .Ret<In>());  // dx

}  // namespace
}  // namespace jax_cudnn::norm
