// cuDNN's CTC loss and gradient, in float64. The caller has made every row one that cuDNN answers correctly.
#include <climits>

#include "cudnn/side_handle.h"

namespace jax_cudnn::ctc {
namespace {

using CtcDescriptor = Descriptor<cudnnCTCLossDescriptor_t, cudnnCreateCTCLossDescriptor, cudnnDestroyCTCLossDescriptor>;
using Ints = ffi::Buffer<ffi::S32>;
using Doubles = ffi::Buffer<ffi::F64>;

constexpr int kMaxLabels = 255;

// logits and gradient are [B, T, V] with blank 0. labels is [B, L], but holds the rows' labels end to end.
ffi::Error Loss(CUstream stream, int32_t device, ffi::ScratchAllocator scratch, Doubles logits, Ints labels,
                Ints frames, Ints counts, ffi::Result<Doubles> losses, ffi::Result<Doubles> gradient) {
  REQUIRE(logits.dimensions().size() == 3 && labels.dimensions().size() == 2, "CTC takes [B, T, V] and [B, L]");
  REQUIRE(logits.element_count() <= INT_MAX, "cuDNN's CTC takes fewer than 2^31 logits");
  REQUIRE(labels.dimensions()[1] <= kMaxLabels, "cuDNN's CTC takes at most 255 labels");
  const int rows = logits.dimensions()[0], max_frames = logits.dimensions()[1], vocabulary = logits.dimensions()[2];
  const int dimensions[] = {max_frames, rows, vocabulary}, strides[] = {vocabulary, max_frames * vocabulary, 1};

  SideHandle handle;
  TensorDescriptor tensor;
  CtcDescriptor ctc;
  RETURN_IF_ERROR(handle.Borrow(device, stream));
  RETURN_IF_ERROR(tensor.Create());
  RETURN_IF_ERROR(cudnnSetTensorNdDescriptor(tensor, CUDNN_DATA_DOUBLE, 3, dimensions, strides));
  RETURN_IF_ERROR(ctc.Create());
  RETURN_IF_ERROR(cudnnSetCTCLossDescriptor_v9(ctc, CUDNN_DATA_DOUBLE, CUDNN_LOSS_NORMALIZATION_SOFTMAX,
                                               CUDNN_CTC_ZERO_OOB_GRADIENTS, labels.dimensions()[1]));
  constexpr auto kAlgorithm = CUDNN_CTC_LOSS_ALGO_DETERMINISTIC;
  size_t bytes;
  void* workspace;
  RETURN_IF_ERROR(cudnnGetCTCLossWorkspaceSize_v8(handle, kAlgorithm, ctc, tensor, tensor, &bytes));
  RETURN_IF_ERROR(handle.Allocate(scratch, bytes, &workspace));
  RETURN_IF_ERROR(cudnnCTCLoss_v8(handle, kAlgorithm, ctc, tensor, logits.typed_data(), labels.typed_data(),
                                  counts.typed_data(), frames.typed_data(), losses->typed_data(), tensor,
                                  gradient->typed_data(), bytes, workspace));
  return ffi::Error::Success();
}

DEFINE_TARGET(ctc_loss, Loss,
              BindStream()
                  .Ctx<ffi::DeviceOrdinal>()
                  .Ctx<ffi::ScratchAllocator>()
                  .Arg<Doubles>()    // logits
                  .Arg<Ints>()       // labels
                  .Arg<Ints>()       // frames
                  .Arg<Ints>()       // counts
                  .Ret<Doubles>()    // losses
                  .Ret<Doubles>());  // gradient

}  // namespace
}  // namespace jax_cudnn::ctc
