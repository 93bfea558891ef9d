// The float16 kernels. Each type has a file, so that they compile in parallel.
#include "rnn/launch.cuh"

namespace jax_cudnn::rnn {

template <>
cudaError_t LaunchSweep<FloatType::kF16>(const Sweep& sweep, const Launch& launch) {
  return LaunchTeams<__half>(sweep, launch);
}

}  // namespace jax_cudnn::rnn
