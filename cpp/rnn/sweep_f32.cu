// The float32 kernels. Each type has a file, so that they compile in parallel.
#include "rnn/launch.cuh"

namespace jax_cudnn::rnn {

template <>
cudaError_t LaunchSweep<FloatType::kF32>(const Sweep& sweep, const Launch& launch) {
  return LaunchTeams<float>(sweep, launch);
}

}  // namespace jax_cudnn::rnn
