// Functions of one instruction each, good to about 2^-22. They flush subnormals to 0. CUDA's own intrinsics
// spend more instructions on those than on the function.
#pragma once

namespace jax_cudnn {

constexpr float kLog2e = 1.44269504089f;

#define APPROXIMATE(name, instruction)                    \
  __device__ inline float name(float x) {                 \
    asm(instruction ".approx.ftz.f32 %0, %0;" : "+f"(x)); \
    return x;                                             \
  }
APPROXIMATE(FastLog2, "lg2")
APPROXIMATE(FastExp2, "ex2")
APPROXIMATE(FastReciprocal, "rcp")
#undef APPROXIMATE

}  // namespace jax_cudnn
