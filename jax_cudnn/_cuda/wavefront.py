"""How `kernels/wavefront.cuh` divides a row's lattice."""

from jax_cudnn._cuda.sizes import ceil_div

CHUNK = 16  # Steps between a block's barriers.
STRIP_WARPS = 16  # The most in a block.
MAX_STEPS = 500_000  # A float32 holds the lattice's exponents exactly up to 2^24, and a step may add 24.


def threads(columns: int) -> int:
    """One for each column, in the fewest strips of equal width."""
    warps = ceil_div(columns, 32)
    return 32 * ceil_div(warps, ceil_div(warps, STRIP_WARPS))
