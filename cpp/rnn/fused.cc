// The handlers of the persistent recurrent kernels. rnn/sweep.h gives each array's shape.
#include "common/handler.h"
#include "rnn/sweep.h"

namespace jax_cudnn::rnn {
namespace {

// What the operands of both directions have in common.
struct Arrays {
  In lengths, clear, weights, y, gates, carries, h0, c0, h1, c1, workspace;
};

ffi::Error Run(Sweep sweep, Launch launch, const Arrays& a) {
  const auto dims = a.y.dimensions();
  REQUIRE(dims.size() == 5, "a recurrent sequence must be [G, B, T, D, H]");
  if (a.y.element_count() == 0) return ffi::Error::Success();
  REQUIRE(dims[0] * dims[1] * dims[3] <= 1 << 30 && dims[2] <= 1 << 24, "too many rows or steps");
  sweep.groups = dims[0], sweep.batch = dims[1], sweep.steps = dims[2], sweep.directions = dims[3];
  sweep.hidden = dims[4];

  const size_t rows = dims[0] * dims[1], cells = a.y.element_count(), element = a.y.size_bytes() / cells;
  const size_t state = rows * dims[3] * dims[4] * sizeof(float), memory = sweep.cell == Cell::kLstm ? state : 0;
  const bool gated = sweep.cell == Cell::kLstm || sweep.cell == Cell::kGru;
  REQUIRE(sweep.hidden % 8 == 0 && a.lengths.size_bytes() == rows * sizeof(int) &&
              (!a.clear.size_bytes() || a.clear.size_bytes() == cells / dims[4] * sizeof(int)) &&
              a.weights.size_bytes() == dims[0] * dims[3] * dims[4] * dims[4] * 4 * element &&
              a.gates.size_bytes() == cells * (gated ? 4 : 1) * element &&
              a.carries.size_bytes() == (gated && sweep.slopes ? cells * 2 * element : 0) &&
              a.h0.size_bytes() == state && a.h1.size_bytes() == state && a.c0.size_bytes() == memory &&
              a.c1.size_bytes() == memory,
          "the sizes of a recurrent kernel's arrays disagree");
  sweep.lengths = static_cast<int*>(a.lengths.untyped_data());
  sweep.clear = static_cast<int*>(DataOrNull(a.clear));
  sweep.weights = a.weights.untyped_data();
  sweep.carries = DataOrNull(a.carries);
  sweep.h0 = static_cast<float*>(a.h0.untyped_data()), sweep.c0 = static_cast<float*>(DataOrNull(a.c0));
  sweep.h1 = static_cast<float*>(a.h1.untyped_data()), sweep.c1 = static_cast<float*>(DataOrNull(a.c1));
  launch.workspace = a.workspace.untyped_data(), launch.workspace_bytes = a.workspace.size_bytes();

  const auto type = FloatTypeOf(a.y);
  REQUIRE(type && type != FloatType::kF64, "the recurrent kernels take float16, bfloat16 and float32");
  const auto launch_sweep = type == FloatType::kF16    ? LaunchSweep<FloatType::kF16>
                            : type == FloatType::kBF16 ? LaunchSweep<FloatType::kBF16>
                                                       : LaunchSweep<FloatType::kF32>;
  const cudaError_t status = launch_sweep(sweep, launch);
  REQUIRE(status != cudaErrorNotSupported,
          "this GPU cannot hold a recurrent kernel for H = " + std::to_string(sweep.hidden) +
              "; trace the call on this GPU, set JAX_CUDNN_CLUSTERS=0, or name another implementation");
  return ToError(status, "launching a recurrent kernel");
}

ffi::Error Forward(cudaStream_t stream, int32_t cell, bool reverse, bool clustered, float clip, In lengths, In clear,
                   In projections, In h0, In c0, In weights, In bias, Out y, Out h1, Out c1, Out slopes, Out carries,
                   Out workspace) {
  REQUIRE(!slopes->size_bytes() || slopes->size_bytes() == projections.size_bytes(), "slopes must match projections");
  const Sweep sweep{.cell = Cell{cell},
                    .reverse = reverse,
                    .clip = clip,
                    .bias = static_cast<float*>(bias.untyped_data()),
                    .in = projections.untyped_data(),
                    .out = y->untyped_data(),
                    .slopes = DataOrNull(*slopes)};
  return Run(sweep, {stream, false, clustered},
             {lengths, clear, weights, *y, projections, *carries, h0, c0, *h1, *c1, *workspace});
}

ffi::Error Backward(cudaStream_t stream, int32_t cell, bool reverse, bool clustered, float, In lengths, In clear, In dy,
                    In dh1, In dc1, In weights, In slopes, In carries, Out dprojections, Out dh0, Out dc0,
                    Out workspace) {
  REQUIRE(slopes.size_bytes() == dprojections->size_bytes(), "slopes must match projections");
  const Sweep sweep{.cell = Cell{cell},
                    .reverse = reverse,
                    .in = dy.untyped_data(),
                    .out = dprojections->untyped_data(),
                    .slopes = slopes.untyped_data()};
  return Run(sweep, {stream, true, clustered},
             {lengths, clear, weights, dy, slopes, carries, dh1, dc1, *dh0, *dc0, *workspace});
}

auto BindOptions() {
  return BindStream().Attr<int32_t>("cell").Attr<bool>("reverse").Attr<bool>("clustered").Attr<float>("clip");
}

DEFINE_TARGET(rnn_fused_forward, Forward, (WithArrays<7, 6>(BindOptions())), {ffi::Traits::kCmdBufferCompatible});
DEFINE_TARGET(rnn_fused_backward, Backward, (WithArrays<8, 4>(BindOptions())), {ffi::Traits::kCmdBufferCompatible});

}  // namespace
}  // namespace jax_cudnn::rnn
