"""The sizes that `kernels/hopper.cuh` fixes."""

from jax_cudnn._cuda.sizes import fixed_by

LINE_BYTES = fixed_by("hopper.cuh", "kLineBytes")
SWIZZLE_BYTES = 8 * LINE_BYTES  # Stages are aligned to this.
WARPGROUP_THREADS = 128
