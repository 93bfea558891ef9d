// One recurrent layer through cuDNN's v8 RNN calls, for each of G groups in turn.
//
//   lengths                   [G, B], in 1..T
//   w_ih w_hh b_ih b_hh w_hr  [G, D, ...] as in CellWeights; w_hr is empty without a projection
//   x, y                      [G, T, B, I] and [G, T, B, D*P]
//   h, c                      [G, D, B, P] and [G, D, B, H]; c is empty unless an LSTM
//   saved                     [G, ...] bytes: y, and then cuDNN's reserve space; empty for inference
//   is_saved                  one int, nonzero if `saved` comes whole from a forward call on these very rows
//
// cuDNN honours only lengths on the host, so a ragged call waits for the device. A backward call always does.
#include <algorithm>
#include <array>
#include <vector>

#include "cudnn/side_handle.h"

namespace jax_cudnn::rnn {
namespace {

using RnnDescriptor = Descriptor<cudnnRNNDescriptor_t, cudnnCreateRNNDescriptor, cudnnDestroyRNNDescriptor>;
using SequenceDescriptor =
    Descriptor<cudnnRNNDataDescriptor_t, cudnnCreateRNNDataDescriptor, cudnnDestroyRNNDataDescriptor>;
using Weights = std::array<In, 5>;
enum WeightIndex { kWih, kWhh, kBih, kBhh, kWhr };

struct Options {
  cudnnRNNMode_t mode;
  cudnnRNNAlgo_t algorithm;
  bool ragged, tf32;
  double clip;  // 0 for none.
};

// One group's share of an array.
char* Group(const In& array, int64_t group) {
  if (!array.element_count()) return nullptr;
  return static_cast<char*>(array.untyped_data()) + array.size_bytes() / array.dimensions()[0] * group;
}

// Where a group's forward pass leaves what its backward pass reads.
struct Saved {
  char *y, *reserve;
};

// A layer's descriptors and scratch memory.
class Layer {
 public:
  Layer(CUstream stream, cudnnForwardMode_t mode) : main_(stream), mode_(mode) {}

  ffi::Error Prepare(int device, ffi::ScratchAllocator& scratch, const Options& options, const In& lengths,
                     const Weights& weights, const In& x, const In& h) {
    REQUIRE(x.dimensions().size() == 4 && h.dimensions().size() == 4 && FloatTypeOf(x), "bad recurrent operands");
    type_ = ToCudnn(*FloatTypeOf(x));
    steps_ = x.dimensions()[1], batch_ = x.dimensions()[2], inputs_ = x.dimensions()[3];
    directions_ = h.dimensions()[1], outputs_ = h.dimensions()[3];
    y_bytes_ = x.size_bytes() / x.dimensions()[0] / inputs_ * directions_ * outputs_;
    gates_ = options.mode == CUDNN_LSTM ? 4 : options.mode == CUDNN_GRU ? 3 : 1;
    const int hidden = weights[kWhh].dimensions()[2] / gates_;
    const bool is_half = type_ == CUDNN_DATA_HALF || type_ == CUDNN_DATA_BFLOAT16;
    const auto math = is_half ? CUDNN_TENSOR_OP_MATH : options.tf32 ? CUDNN_DEFAULT_MATH : CUDNN_FMA_MATH;
    RETURN_IF_ERROR(handle_.Borrow(device, main_));
    RETURN_IF_ERROR(rnn_.Create());
    RETURN_IF_ERROR(cudnnSetRNNDescriptor_v8(rnn_, options.algorithm, options.mode, CUDNN_RNN_DOUBLE_BIAS,
                                             directions_ == 2 ? CUDNN_BIDIRECTIONAL : CUDNN_UNIDIRECTIONAL,
                                             CUDNN_LINEAR_INPUT, type_, is_half ? CUDNN_DATA_FLOAT : type_, math,
                                             inputs_, hidden, outputs_, 1, nullptr, CUDNN_RNN_PADDED_IO_ENABLED));
    if (options.clip) RETURN_IF_ERROR(cudnnRNNSetClip_v9(rnn_, CUDNN_RNN_CLIP_MINMAX, -options.clip, options.clip));
    RETURN_IF_ERROR(DescribeState(h_, outputs_));
    RETURN_IF_ERROR(DescribeState(c_, hidden));
    RETURN_IF_ERROR(x_.Create());
    RETURN_IF_ERROR(y_.Create());
    RETURN_IF_ERROR(ReadLengths(lengths, options.ragged));

    for (int64_t group = 0; group < x.dimensions()[0]; ++group) {
      size_t work, reserve;
      RETURN_IF_ERROR(DescribeSequences(group));
      RETURN_IF_ERROR(cudnnGetRNNTempSpaceSizes(handle_, rnn_, mode_, x_, &work, &reserve));
      work_bytes_ = std::max(work_bytes_, work), reserve_bytes_ = std::max(reserve_bytes_, reserve);
    }
    RETURN_IF_ERROR(cudnnGetRNNWeightSpaceSize(handle_, rnn_, &weight_bytes_));
    RETURN_IF_ERROR(handle_.Allocate(scratch, weight_bytes_, &weights_));
    RETURN_IF_ERROR(handle_.Allocate(scratch, work_bytes_, &work_));
    return LocateWeights(weights);
  }

  // Python allots `saved` before cuDNN can be asked, so another version of cuDNN may find it too small.
  bool FitsIn(const In& saved) const { return saved.size_bytes() / saved.dimensions()[0] >= SavedBytes(); }
  Saved SavedAt(char* memory) const { return {memory, memory + ReserveOffset()}; }
  ffi::Error AllocateSaved(ffi::ScratchAllocator& scratch, char** memory) const {
    return handle_.Allocate(scratch, SavedBytes(), reinterpret_cast<void**>(memory));
  }
  size_t y_bytes() const { return y_bytes_; }

  CUresult Copy(void* to, const void* from, size_t bytes) const {
    return cuMemcpyDtoDAsync(Address(to), Address(from), bytes, handle_.stream());
  }

  CUresult CopyToHost(void* to, const In& from) const {
    const CUresult status = cuMemcpyDtoHAsync(to, Address(from.untyped_data()), from.size_bytes(), main_);
    return status ? status : cuStreamSynchronize(main_);
  }

  // Comes before a group's passes.
  ffi::Error Begin(int64_t g, const Weights& weights) {
    for (const Span& span : spans_) {
      RETURN_IF_ERROR(Copy(span.packed, Group(weights[span.array], g) + span.offset, span.bytes));
    }
    return DescribeSequences(g);
  }

  ffi::Error Forward(int64_t g, const In& lengths, const In& x, const In& h0, const In& c0, Saved saved, void* h1,
                     void* c1) {
    RETURN_IF_ERROR(cudnnRNNForward(handle_, rnn_, mode_, reinterpret_cast<int32_t*>(Group(lengths, g)), x_,
                                    Group(x, g), y_, saved.y, h_, Group(h0, g), h1, c_, Group(c0, g), c1, weight_bytes_,
                                    weights_, work_bytes_, work_, saved.reserve ? reserve_bytes_ : 0, saved.reserve));
    return ffi::Error::Success();
  }

  // Uses up the reserve space and the weights.
  ffi::Error Backward(int64_t g, const In& lengths, const In& x, const In& h0, const In& c0, Saved saved, const In& dy,
                      const In& dh1, const In& dc1, const Weights& dweights, const In& dx, const In& dh0,
                      const In& dc0) {
    const auto* device_lengths = reinterpret_cast<int32_t*>(Group(lengths, g));
    RETURN_IF_ERROR(cudnnRNNBackwardData_v8(handle_, rnn_, device_lengths, y_, saved.y, Group(dy, g), x_, Group(dx, g),
                                            h_, Group(h0, g), Group(dh1, g), Group(dh0, g), c_, Group(c0, g),
                                            Group(dc1, g), Group(dc0, g), weight_bytes_, weights_, work_bytes_, work_,
                                            reserve_bytes_, saved.reserve));
    RETURN_IF_ERROR(cuMemsetD8Async(Address(weights_), 0, weight_bytes_, handle_.stream()));
    RETURN_IF_ERROR(cudnnRNNBackwardWeights_v8(handle_, rnn_, CUDNN_WGRAD_MODE_ADD, device_lengths, x_, Group(x, g), h_,
                                               Group(h0, g), y_, saved.y, weight_bytes_, weights_, work_bytes_, work_,
                                               reserve_bytes_, saved.reserve));
    for (const Span& span : spans_) {
      RETURN_IF_ERROR(Copy(Group(dweights[span.array], g) + span.offset, span.packed, span.bytes));
    }
    return ffi::Error::Success();
  }

 private:
  // A stretch of one of our arrays, and its place in cuDNN's weight space.
  struct Span {
    int array;
    size_t offset, bytes;
    char* packed;
  };

  size_t ReserveOffset() const { return (y_bytes_ + 255) / 256 * 256; }
  size_t SavedBytes() const { return ReserveOffset() + reserve_bytes_; }

  ffi::Error DescribeState(TensorDescriptor& state, int size) const {
    const int dims[] = {directions_, batch_, size}, strides[] = {batch_ * size, size, 1};
    RETURN_IF_ERROR(state.Create());
    RETURN_IF_ERROR(cudnnSetTensorNdDescriptor(state, type_, 3, dims, strides));
    return ffi::Error::Success();
  }

  ffi::Error DescribeSequences(int64_t group) {
    double zero = 0;
    const int* lengths = lengths_.data() + group * batch_;
    const auto layout = CUDNN_RNN_DATA_LAYOUT_SEQ_MAJOR_UNPACKED;
    RETURN_IF_ERROR(cudnnSetRNNDataDescriptor(x_, type_, layout, steps_, batch_, inputs_, lengths, &zero));
    RETURN_IF_ERROR(
        cudnnSetRNNDataDescriptor(y_, type_, layout, steps_, batch_, directions_ * outputs_, lengths, &zero));
    return ffi::Error::Success();
  }

  ffi::Error ReadLengths(const In& lengths, bool ragged) {
    lengths_.assign(lengths.element_count(), steps_);
    if (ragged) RETURN_IF_ERROR(CopyToHost(lengths_.data(), lengths));
    return ffi::Error::Success();
  }

  // Asks cuDNN where each gate goes, and joins the gates that it keeps together.
  ffi::Error LocateWeights(const Weights& weights) {
    TensorDescriptor unread;
    RETURN_IF_ERROR(unread.Create());
    for (int array = kWih; array <= kWhr && weights[array].element_count(); ++array) {
      const int parts = array == kWhr ? 1 : gates_;
      const int first_id = array == kWhr ? 2 * gates_ : array == kWhh || array == kBhh ? gates_ : 0;
      const size_t bytes = weights[array].size_bytes() / weights[array].dimensions()[0] / directions_ / parts;
      for (int part = 0; part < directions_ * parts; ++part) {
        void *matrix, *bias;
        RETURN_IF_ERROR(cudnnGetRNNWeightParams(handle_, rnn_, part / parts, weight_bytes_, weights_,
                                                first_id + part % parts, unread, &matrix, unread, &bias));
        char* packed = static_cast<char*>(array == kBih || array == kBhh ? bias : matrix);
        if (part > 0 && spans_.back().packed + spans_.back().bytes == packed) {
          spans_.back().bytes += bytes;
        } else {
          spans_.push_back({array, part * bytes, bytes, packed});
        }
      }
    }
    return ffi::Error::Success();
  }

  const CUstream main_;
  const cudnnForwardMode_t mode_;
  SideHandle handle_;
  RnnDescriptor rnn_;
  SequenceDescriptor x_, y_;
  TensorDescriptor h_, c_;
  cudnnDataType_t type_;
  int batch_, steps_, inputs_, outputs_, directions_, gates_;
  std::vector<int> lengths_;
  std::vector<Span> spans_;
  size_t y_bytes_, weight_bytes_ = 0, work_bytes_ = 0, reserve_bytes_ = 0;
  void *weights_, *work_;
};

ffi::Error Forward(CUstream stream, int32_t device, ffi::ScratchAllocator scratch, int32_t mode, int32_t algorithm,
                   bool ragged, bool tf32, double clip, In lengths, In w_ih, In w_hh, In b_ih, In b_hh, In w_hr, In x,
                   In h0, In c0, Out y, Out h1, Out c1, Out saved) {
  const Weights weights{w_ih, w_hh, b_ih, b_hh, w_hr};
  const Options options{cudnnRNNMode_t(mode), cudnnRNNAlgo_t(algorithm), ragged, tf32, clip};
  const bool trains = saved->element_count();
  Layer layer(stream, trains ? CUDNN_FWD_MODE_TRAINING : CUDNN_FWD_MODE_INFERENCE);
  RETURN_IF_ERROR(layer.Prepare(device, scratch, options, lengths, weights, x, h0));
  char* spare = nullptr;
  if (trains && !layer.FitsIn(*saved)) RETURN_IF_ERROR(layer.AllocateSaved(scratch, &spare));
  for (int64_t g = 0; g < x.dimensions()[0]; ++g) {
    const Saved own = trains ? layer.SavedAt(spare ? spare : Group(*saved, g)) : Saved{Group(*y, g), nullptr};
    RETURN_IF_ERROR(layer.Begin(g, weights));
    RETURN_IF_ERROR(layer.Forward(g, lengths, x, h0, c0, own, Group(*h1, g), Group(*c1, g)));
    if (trains) RETURN_IF_ERROR(layer.Copy(Group(*y, g), own.y, layer.y_bytes()));
  }
  return ffi::Error::Success();
}

// `used` takes over the memory of `saved`, which cuDNN overwrites.
ffi::Error Backward(CUstream stream, int32_t device, ffi::ScratchAllocator scratch, int32_t mode, int32_t algorithm,
                    bool ragged, bool tf32, double clip, In lengths, In saved, In is_saved, In w_ih, In w_hh, In b_ih,
                    In b_hh, In w_hr, In x, In h0, In c0, In dy, In dh1, In dc1, Out used, Out dw_ih, Out dw_hh,
                    Out db_ih, Out db_hh, Out dw_hr, Out dx, Out dh0, Out dc0) {
  const Weights weights{w_ih, w_hh, b_ih, b_hh, w_hr}, dweights{*dw_ih, *dw_hh, *db_ih, *db_hh, *dw_hr};
  const Options options{cudnnRNNMode_t(mode), cudnnRNNAlgo_t(algorithm), ragged, tf32, clip};
  Layer layer(stream, CUDNN_FWD_MODE_TRAINING);
  RETURN_IF_ERROR(layer.Prepare(device, scratch, options, lengths, weights, x, h0));
  int32_t is_whole;
  REQUIRE(is_saved.size_bytes() == sizeof is_whole, "bad recurrent operands");
  RETURN_IF_ERROR(layer.CopyToHost(&is_whole, is_saved));
  char* spare = nullptr;
  if (!layer.FitsIn(saved)) {
    RETURN_IF_ERROR(layer.AllocateSaved(scratch, &spare));
  } else if (is_whole && used->untyped_data() != saved.untyped_data()) {  // XLA has merged a slice into the call.
    RETURN_IF_ERROR(layer.Copy(used->untyped_data(), saved.untyped_data(), saved.size_bytes()));
  }
  for (int64_t g = 0; g < x.dimensions()[0]; ++g) {
    const Saved own = layer.SavedAt(spare ? spare : Group(*used, g));
    RETURN_IF_ERROR(layer.Begin(g, weights));
    if (spare || !is_whole) RETURN_IF_ERROR(layer.Forward(g, lengths, x, h0, c0, own, nullptr, nullptr));
    RETURN_IF_ERROR(layer.Backward(g, lengths, x, h0, c0, own, dy, dh1, dc1, dweights, *dx, *dh0, *dc0));
  }
  return ffi::Error::Success();
}

auto BindOptions() {
  auto context = BindStream().Ctx<ffi::DeviceOrdinal>().Ctx<ffi::ScratchAllocator>();
  auto kinds = std::move(context).Attr<int32_t>("mode").Attr<int32_t>("algorithm");
  return std::move(kinds).Attr<bool>("ragged").Attr<bool>("tf32").Attr<double>("clip");
}

DEFINE_TARGET(rnn_forward, Forward, (WithArrays<9, 4>(BindOptions())));
DEFINE_TARGET(rnn_backward, Backward, (WithArrays<14, 9>(BindOptions())));

}  // namespace
}  // namespace jax_cudnn::rnn
