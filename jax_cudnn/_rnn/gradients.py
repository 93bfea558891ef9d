"""The weights' gradients, as large products of the gates' gradients with what entered each step.

Once every step's h is known, the shares of the gates are linear in the weights. So this file writes those shares, in
the form whose transpose is quickest, and lets `jax.vjp` transpose them. The shares themselves are never computed.
"""

import math
from collections.abc import Sequence
from functools import partial

import jax
import jax.numpy as jnp
from jax import Array, lax

from jax_cudnn import _cuda as cuda
from jax_cudnn._core import numerics
from jax_cudnn._core.kernel import Kernel, Results
from jax_cudnn._core.types import Shaped
from jax_cudnn._rnn import projection
from jax_cudnn._rnn.problem import Problem, Weights
from jax_cudnn._rnn.sweep import ALIGNMENT, stored_in_order

_NARROW = 256  # Up to this width of x and h together, a product mostly waits for memory.
_NARROW_PAIR = 320  # Of h, with two directions in 16 bits. Each is then multiplied by the other's zeros too.
_LEAST_GATES, _LEAST_WEIGHTS = 1536, 2**20  # From these on, a TF32 product repays transposing its smaller factor.


def of_weights(
    problem: Problem,
    weights: Weights,
    x: Array,
    first_h: Array,
    y: Array,
    d_shares: Sequence[Array],
    lengths: Array,
    clear: Array | None,
) -> Weights:
    """`y` is unprojected. `d_shares` has the gradients of x's share of the gates, and of h's if that differs."""
    is_narrow = _is_narrow(x, first_h) and x.shape[-1] <= d_shares[0].shape[-1]
    multiply, hidden = partial(jnp.einsum, precision=problem.precision), y.shape[-1]

    def biased(share: Array, bias: Array) -> Array:
        wide = numerics.accumulator(share.dtype)
        return (share.astype(wide) + bias.astype(wide)[None, None]).astype(share.dtype)

    def share(features: str, factors: Array, matrix: Array) -> Array:
        if problem.is_tf32 and matrix.shape[1] >= _LEAST_GATES and math.prod(matrix.shape[1:]) >= _LEAST_WEIGHTS:
            factors = _BY_COLUMN(problem, None, factors).rows
        return multiply(f"bt{features},dni->btdn", factors, matrix)

    def shares(w: Weights) -> list[Array]:
        outputs = y if w.w_hr is None else multiply("btdh,dph->btdp", y, w.w_hr)
        h = _entering(problem, outputs, first_h.astype(y.dtype), lengths, clear)
        if is_narrow and len(d_shares) == 1:
            return [multiply("btk,dnk->btdn", *_side_by_side(w, x, h))]
        of_x = share("i", x, w.w_ih)
        if h.shape[2] > 1 and math.prod(h.shape[2:]) <= _NARROW:
            of_h = multiply("btk,dnk->btdn", h.reshape(*h.shape[:2], -1), jnp.concatenate(_apart(w.w_hh), -1))
        else:
            of_h = share("di", h, w.w_hh)
        if len(d_shares) == 1:  # Without the barrier XLA joins the two products, at the price of three copies.
            return [biased(of_x + lax.optimization_barrier(of_h), w.b_ih + w.b_hh)]
        common = jnp.pad(w.b_hh[:, :-hidden], [(0, 0), (0, hidden)])  # These gates' shares have one gradient.
        return [biased(of_x, w.b_ih + common), of_h, biased(jnp.zeros_like(y), w.b_hh[:, -hidden:])]

    return jax.vjp(shares, weights)[1]([*d_shares, *(d[..., -hidden:] for d in d_shares[1:])])[0]


def _is_narrow(x: Array, first_h: Array) -> bool:
    """Whether one product should serve x, h and the biases. For two directions it also spares a batched product."""
    directions, width = first_h.shape[-2:]
    if directions == 2 and x.dtype.itemsize == 2 and width <= _NARROW_PAIR:
        return x.shape[-1] <= 2 * _NARROW_PAIR
    return x.shape[-1] + width <= _NARROW


def _by_column(problem: Problem, weights: None, factors: Array) -> Results:
    """The same `[B, T, ...]`, stored with B and T last. TF32 tensor cores want that of one factor at least."""
    transposed = stored_in_order(jnp.moveaxis(factors, (0, 1), (-2, -1)))
    return Results(rows=jnp.moveaxis(transposed, (-2, -1), (0, 1)))


def _unchanged(problem: Problem, weights: None, factors: Shaped) -> Results:
    return Results(rows=factors)


# As a kernel it sees only one device's rows, so flattening them undoes no sharding.
_BY_COLUMN = Kernel("by_column", shapes=_unchanged, launch=_by_column, reference=_unchanged)


def _entering(problem: Problem, y: Array, first: Array, lengths: Array, clear: Array | None) -> Array:
    """`[B, T, D, P]`: the h with which each step is entered."""
    shifted = lambda by: lax.pad(y, jnp.zeros((), y.dtype), [(0, 0, 0), (by, -by, 0), (0, 0, 0), (0, 0, 0)])
    h, *of_reverse = (shifted(-1 if reverse else 1) for reverse in problem.reverses)
    if of_reverse:
        h = jnp.where(jnp.arange(2)[None, None, :, None] == 0, h, *of_reverse)
    steps = jnp.arange(y.shape[1], dtype=lengths.dtype)
    is_first = steps[None, :, None] == projection.first_steps(problem, lengths)[:, None]
    h = jnp.where(is_first[..., None], first[:, None], h)
    return h if clear is None else jnp.where(clear[..., None], 0, h)


def _apart(w_hh: Array) -> list[Array]:
    """For each direction, the matrices with the other's zeroed.

    Side by side they spare a batched product, whose long sums cuBLAS would leave to a few blocks.
    """
    return [jnp.where(own, w_hh, 0) for own in jnp.eye(len(w_hh), dtype=bool)[..., None, None]]


def _side_by_side(weights: Weights, x: Array, h: Array) -> tuple[Array, Array]:
    """All directions' h, x and ones, and their weights. One product then reads the gates' gradients for all."""
    count = ALIGNMENT - (x.shape[-1] + math.prod(h.shape[2:])) % ALIGNMENT
    ones = jnp.broadcast_to(jnp.ones_like(h[:, :, 0, :1]), (*x.shape[:2], count))  # Sharded as h is.
    factors = [*jnp.unstack(h, axis=2), x, ones]
    bias = cuda.pad((weights.b_ih + weights.b_hh)[..., None], {-1: count})
    columns = [*_apart(weights.w_hh), weights.w_ih, bias]
    return jnp.concatenate(factors, -1), jnp.concatenate(columns, -1)
