// The four float types, named without XLA's headers, which kernel files leave out to compile quickly.
#pragma once

namespace jax_cudnn {

enum class FloatType { kF16, kBF16, kF32, kF64 };

}  // namespace jax_cudnn
