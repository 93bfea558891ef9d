// One recurrent layer through cuDNN's v8 RNN calls, for each of G groups (the members of an ensemble) in turn.
//
// cuDNN honours only lengths on the host, so a ragged call waits for the device. A backward call always does.
#include <algorithm>
#include <utility>
#include <vector>

#include "cudnn/side_handle.h"

namespace jax_cudnn::rnn {
struct Options {
  int32_t mode, algorithm;  // A cudnnRNNMode_t and a cudnnRNNAlgo_t.
  bool ragged, tf32;
  double clip;  // 0 for none.
};
}  // namespace jax_cudnn::rnn

XLA_FFI_REGISTER_STRUCT_ATTR_DECODING(jax_cudnn::rnn::Options, StructMember<int32_t>("mode"),
                                      StructMember<int32_t>("algorithm"), StructMember<bool>("ragged"),
                                      StructMember<bool>("tf32"), StructMember<double>("clip"));

namespace jax_cudnn::rnn {
namespace {

using RnnDescriptor = Descriptor<cudnnRNNDescriptor_t, cudnnCreateRNNDescriptor, cudnnDestroyRNNDescriptor>;
using SequenceDescriptor =
    Descriptor<cudnnRNNDataDescriptor_t, cudnnCreateRNNDataDescriptor, cudnnDestroyRNNDataDescriptor>;

// The calls' arrays, in the order in which jax_cudnn/_rnn/cudnn.py passes them. An absent one is empty.
struct Weights {
  In w_ih, w_hh, b_ih, b_hh, w_hr;  // [G, D, ...], as in CellWeights
};
// x with the initial state, or y with the final one.
struct Sequence {
  In values;  // [G, T, B, I] or [G, T, B, D*P]
  In h, c;    // [G, D, B, P] and, in an LSTM, [G, D, B, H]
};
struct ForwardOperands {
  In lengths;  // [G, B], in 1..T
  Weights weights;
  Sequence x;
};
struct ForwardResults {
  Sequence y;
  In saved;  // [G, ...] bytes: y, and then cuDNN's reserve space. Absent for inference.
};
struct BackwardOperands {
  In lengths, saved;
  In is_saved;  // One int, nonzero if `saved` comes whole from a forward call on these very rows.
  Weights weights;
  Sequence x, dy;
};
struct BackwardResults {
  In saved;  // It takes over the operand's memory, which cuDNN overwrites.
  Weights d_weights;
  Sequence dx;
};

template <typename Arrays>
constexpr size_t kArraysIn = sizeof(Arrays) / sizeof(In);

// Fills one of those structs, field by field. Empty if the call has another number of arrays.
template <typename Arrays>
std::optional<Arrays> Read(const auto& list) {
  if (list.size() != kArraysIn<Arrays>) return std::nullopt;
  const auto fill = [&]<size_t... kIndex>(std::index_sequence<kIndex...>) { return Arrays{ArrayAt(list, kIndex)...}; };
  return fill(std::make_index_sequence<kArraysIn<Arrays>>());
}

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
                     const Weights& weights, const Sequence& input) {
    const In &x = input.values, &h = input.h;
    REQUIRE(x.dimensions().size() == 4 && h.dimensions().size() == 4 && CudnnTypeOf(x), "bad recurrent operands");
    type_ = *CudnnTypeOf(x);
    steps_ = x.dimensions()[1], batch_ = x.dimensions()[2], inputs_ = x.dimensions()[3];
    directions_ = h.dimensions()[1], outputs_ = h.dimensions()[3];
    y_bytes_ = x.size_bytes() / x.dimensions()[0] / inputs_ * directions_ * outputs_;
    gates_ = options.mode == CUDNN_LSTM ? 4 : options.mode == CUDNN_GRU ? 3 : 1;
    const int hidden = weights.w_hh.dimensions()[2] / gates_;
    const bool is_half = type_ == CUDNN_DATA_HALF || type_ == CUDNN_DATA_BFLOAT16;
    const auto math = is_half ? CUDNN_TENSOR_OP_MATH : options.tf32 ? CUDNN_DEFAULT_MATH : CUDNN_FMA_MATH;
    RETURN_IF_ERROR(handle_.Borrow(device, main_));
    RETURN_IF_ERROR(rnn_.Create());
    RETURN_IF_ERROR(cudnnSetRNNDescriptor_v8(
        rnn_, cudnnRNNAlgo_t(options.algorithm), cudnnRNNMode_t(options.mode), CUDNN_RNN_DOUBLE_BIAS,
        directions_ == 2 ? CUDNN_BIDIRECTIONAL : CUDNN_UNIDIRECTIONAL, CUDNN_LINEAR_INPUT, type_,
        is_half ? CUDNN_DATA_FLOAT : type_, math, inputs_, hidden, outputs_, 1, nullptr, CUDNN_RNN_PADDED_IO_ENABLED));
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

  // Comes before a group's passes. It copies that group's weights into cuDNN's weight space.
  ffi::Error Begin(int64_t g, const Weights& weights) {
    for (const Span& span : spans_) {
      RETURN_IF_ERROR(Copy(span.packed, Group(weights.*span.array, g) + span.offset, span.bytes));
    }
    return DescribeSequences(g);
  }

  ffi::Error Forward(int64_t g, const In& lengths, const Sequence& x, Saved saved, void* final_h, void* final_c) {
    RETURN_IF_ERROR(cudnnRNNForward(handle_, rnn_, mode_, reinterpret_cast<int32_t*>(Group(lengths, g)), x_,
                                    Group(x.values, g), y_, saved.y, h_, Group(x.h, g), final_h, c_, Group(x.c, g),
                                    final_c, weight_bytes_, weights_, work_bytes_, work_,
                                    saved.reserve ? reserve_bytes_ : 0, saved.reserve));
    return ffi::Error::Success();
  }

  // Uses up the reserve space and the weight space, in which it then sums the weights' gradients.
  ffi::Error Backward(int64_t g, const BackwardOperands& in, Saved saved, const BackwardResults& out) {
    const auto* lengths = reinterpret_cast<int32_t*>(Group(in.lengths, g));
    const Sequence &x = in.x, &dy = in.dy, &dx = out.dx;
    RETURN_IF_ERROR(cudnnRNNBackwardData_v8(handle_, rnn_, lengths, y_, saved.y, Group(dy.values, g), x_,
                                            Group(dx.values, g), h_, Group(x.h, g), Group(dy.h, g), Group(dx.h, g), c_,
                                            Group(x.c, g), Group(dy.c, g), Group(dx.c, g), weight_bytes_, weights_,
                                            work_bytes_, work_, reserve_bytes_, saved.reserve));
    RETURN_IF_ERROR(cuMemsetD8Async(Address(weights_), 0, weight_bytes_, handle_.stream()));
    RETURN_IF_ERROR(cudnnRNNBackwardWeights_v8(handle_, rnn_, CUDNN_WGRAD_MODE_ADD, lengths, x_, Group(x.values, g), h_,
                                               Group(x.h, g), y_, saved.y, weight_bytes_, weights_, work_bytes_, work_,
                                               reserve_bytes_, saved.reserve));
    for (const Span& span : spans_) {
      RETURN_IF_ERROR(Copy(Group(out.d_weights.*span.array, g) + span.offset, span.packed, span.bytes));
    }
    return ffi::Error::Success();
  }

 private:
  // A stretch of one of our arrays, and its place in cuDNN's weight space.
  struct Span {
    In Weights::* array;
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
    struct Field {
      In Weights::* array;
      int first_id, parts;  // cuDNN numbers x's gates, then h's, and then the projection.
      bool is_bias = false;
    };
    const Field fields[] = {{.array = &Weights::w_ih, .first_id = 0, .parts = gates_},
                            {.array = &Weights::w_hh, .first_id = gates_, .parts = gates_},
                            {.array = &Weights::b_ih, .first_id = 0, .parts = gates_, .is_bias = true},
                            {.array = &Weights::b_hh, .first_id = gates_, .parts = gates_, .is_bias = true},
                            {.array = &Weights::w_hr, .first_id = 2 * gates_, .parts = 1}};
    TensorDescriptor unread;
    RETURN_IF_ERROR(unread.Create());
    for (const auto& [array, first_id, parts, is_bias] : fields) {
      const In& ours = weights.*array;
      if (!ours.element_count()) continue;
      const size_t bytes = ours.size_bytes() / ours.dimensions()[0] / directions_ / parts;
      for (int part = 0; part < directions_ * parts; ++part) {
        void *matrix, *bias;
        RETURN_IF_ERROR(cudnnGetRNNWeightParams(handle_, rnn_, part / parts, weight_bytes_, weights_,
                                                first_id + part % parts, unread, &matrix, unread, &bias));
        char* packed = static_cast<char*>(is_bias ? bias : matrix);
        if (part > 0 && spans_.back().packed + spans_.back().bytes == packed) {
          spans_.back().bytes += bytes;
        } else {
          spans_.push_back({.array = array, .offset = part * bytes, .bytes = bytes, .packed = packed});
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

ffi::Error Forward(CUstream stream, int32_t device, ffi::ScratchAllocator scratch, Options options,
                   ffi::RemainingArgs operands, ffi::RemainingRets results) {
  const auto in = Read<ForwardOperands>(operands);
  const auto out = Read<ForwardResults>(results);
  REQUIRE(in && out, "this program was lowered by another version of jax_cudnn");
  const bool trains = out->saved.element_count();
  Layer layer(stream, trains ? CUDNN_FWD_MODE_TRAINING : CUDNN_FWD_MODE_INFERENCE);
  RETURN_IF_ERROR(layer.Prepare(device, scratch, options, in->lengths, in->weights, in->x));
  char* spare = nullptr;
  if (trains && !layer.FitsIn(out->saved)) RETURN_IF_ERROR(layer.AllocateSaved(scratch, &spare));
  for (int64_t g = 0; g < in->x.values.dimensions()[0]; ++g) {
    char* const y = Group(out->y.values, g);
    const Saved own = trains ? layer.SavedAt(spare ? spare : Group(out->saved, g)) : Saved{.y = y, .reserve = nullptr};
    RETURN_IF_ERROR(layer.Begin(g, in->weights));
    RETURN_IF_ERROR(layer.Forward(g, in->lengths, in->x, own, Group(out->y.h, g), Group(out->y.c, g)));
    if (trains) RETURN_IF_ERROR(layer.Copy(y, own.y, layer.y_bytes()));
  }
  return ffi::Error::Success();
}

// Runs the forward pass again where what that saved does not serve.
ffi::Error Backward(CUstream stream, int32_t device, ffi::ScratchAllocator scratch, Options options,
                    ffi::RemainingArgs operands, ffi::RemainingRets results) {
  const auto in = Read<BackwardOperands>(operands);
  const auto out = Read<BackwardResults>(results);
  REQUIRE(in && out, "this program was lowered by another version of jax_cudnn");
  Layer layer(stream, CUDNN_FWD_MODE_TRAINING);
  RETURN_IF_ERROR(layer.Prepare(device, scratch, options, in->lengths, in->weights, in->x));
  int32_t is_saved;
  REQUIRE(in->is_saved.size_bytes() == sizeof is_saved, "bad recurrent operands");
  RETURN_IF_ERROR(layer.CopyToHost(&is_saved, in->is_saved));
  char* spare = nullptr;
  if (!layer.FitsIn(in->saved)) {
    RETURN_IF_ERROR(layer.AllocateSaved(scratch, &spare));
  } else if (is_saved && out->saved.untyped_data() != in->saved.untyped_data()) {
    // XLA has merged a slice into the call.
    RETURN_IF_ERROR(layer.Copy(out->saved.untyped_data(), in->saved.untyped_data(), in->saved.size_bytes()));
  }
  for (int64_t g = 0; g < in->x.values.dimensions()[0]; ++g) {
    const Saved own = layer.SavedAt(spare ? spare : Group(out->saved, g));
    RETURN_IF_ERROR(layer.Begin(g, in->weights));
    if (spare || !is_saved) RETURN_IF_ERROR(layer.Forward(g, in->lengths, in->x, own, nullptr, nullptr));
    RETURN_IF_ERROR(layer.Backward(g, *in, own, *out));
  }
  return ffi::Error::Success();
}

auto Bind() {
  return BindStream()
      .Ctx<ffi::DeviceOrdinal>()
      .Ctx<ffi::ScratchAllocator>()
      .Attrs<Options>()
      .RemainingArgs()
      .RemainingRets();
}

DEFINE_TARGET(rnn_forward, Forward, Bind());
DEFINE_TARGET(rnn_backward, Backward, Bind());

}  // namespace
}  // namespace jax_cudnn::rnn
