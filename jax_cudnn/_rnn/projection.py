"""What an LSTM's projection adds to a fused layer.

The kernels' state is h before its projection, which is multiplied into `w_hh`. The given h has no such form. So the
kernels start from zeros, and that h comes in with x's share of the gates, at each row's first step.
"""

import jax.numpy as jnp
from jax import Array

from jax_cudnn._core import numerics
from jax_cudnn._rnn import xla
from jax_cudnn._rnn.cells import State
from jax_cudnn._rnn.problem import Problem, Weights


def folded(problem: Problem, weights: Weights) -> Array:
    """The weights from the kernels' h to the gates."""
    return weights.w_hh if weights.w_hr is None else jnp.matmul(weights.w_hh, weights.w_hr, precision=problem.precision)


def unprojected(weights: Weights, state: State) -> State:
    """The kernels' initial state."""
    return state if weights.w_hr is None else (jnp.zeros_like(state[1]), state[1])


def of_outputs(problem: Problem, w_hr: Array, y: Array, state: State, lengths: Array) -> tuple[Array, State]:
    """Projects `[B, T, D, H]` and the final state."""
    y = jnp.einsum("btdh,dph->btdp", y, w_hr, precision=problem.precision)
    if problem.ragged:  # Padding stays 0 even under an infinite weight.
        y = jnp.where((jnp.arange(y.shape[1], dtype=lengths.dtype)[None] < lengths[:, None])[..., None, None], y, 0)
    return y, (xla.product(problem, state[0], w_hr, "bdh,dph->bdp"), state[1])


def first_steps(problem: Problem, lengths: Array) -> Array:
    """`[..., D]`: where each direction starts. In an empty row that is padding."""
    last = jnp.maximum(lengths - 1, 0)
    return jnp.stack([last if reverse else jnp.zeros_like(last) for reverse in problem.reverses], -1)


def add_first_h(problem: Problem, w_hh: Array, h: Array, shares: Array, lengths: Array, clear: Array | None) -> Array:
    """Within a launch: adds the share of `[G, B, D, P]` to `[G, B, T, D, N]`."""
    indices, share = _first_indices(problem, lengths), xla.product(problem, h, w_hh, "gbdp,gdnp->gbdn")
    share = share if clear is None else jnp.where(clear[indices][..., None], 0, share)
    return shares.at[indices].add(share.astype(shares.dtype), unique_indices=True, mode="promise_in_bounds")


def first_h_gradient(problem: Problem, w_hh: Array, d_shares: Array, lengths: Array, clear: Array | None) -> Array:
    """The transpose of `add_first_h`."""
    indices = _first_indices(problem, lengths)
    d_share = d_shares[indices] if clear is None else jnp.where(clear[indices][..., None], 0, d_shares[indices])
    return xla.product(problem, d_share.astype(numerics.accumulator(problem.dtype)), w_hh, "gbdn,gdnp->gbdp")


def _first_indices(problem: Problem, lengths: Array) -> tuple[Array, ...]:
    """The first steps, as indices of `[G, B, T, D]`."""
    steps = first_steps(problem, lengths)
    groups, rows, directions = jnp.indices(steps.shape, steps.dtype)
    return groups, rows, steps, directions
