// The bfloat16 kernels. Each type has a file, so that they compile in parallel.
#include "rnn/launch.cuh"

namespace jax_cudnn::rnn {

template <>
cudaError_t LaunchSweep<FloatType::kBF16>(const Sweep& sweep, const Launch& launch) {
  return LaunchTeams<__nv_bfloat16>(sweep, launch);
}

}  // namespace jax_cudnn::rnn
