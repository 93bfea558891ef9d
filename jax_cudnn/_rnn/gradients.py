"""The weights' gradients, as large products of the gates' gradients with what entered each step."""

from collections.abc import Sequence
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax

from jax_cudnn._core import checks
from jax_cudnn._rnn import projection
from jax_cudnn._rnn.problem import Problem
from jax_cudnn._rnn.sweep import ALIGNMENT
from jax_cudnn._rnn.weights import CellWeights

_NARROW = 256  # Up to this width of x and h together, a product mostly waits for memory.


def of_weights(
    problem: Problem,
    weights: CellWeights,
    x: Array,
    first_h: Array,
    y: Array,
    d_shares: Sequence[Array],
    lengths: Array,
    clear: Array | None,
) -> CellWeights:
    """`y` is unprojected. `d_shares` has the gradients of x's share of the gates, and of h's if that differs."""
    is_narrow = x.shape[-1] + first_h.shape[-1] <= _NARROW and x.shape[-1] <= d_shares[0].shape[-1]
    multiply, hidden = partial(jnp.einsum, precision=problem.precision), y.shape[-1]

    def biased(share: Array, bias: Array) -> Array:
        wide = checks.accumulator(share.dtype)
        return (share.astype(wide) + bias.astype(wide)[None, None]).astype(share.dtype)

    def shares(w: Any) -> list[Array]:
        outputs = y if w.w_hr is None else multiply("btdh,dph->btdp", y, w.w_hr)
        h = _entering(problem, outputs, first_h.astype(y.dtype), lengths, clear)
        if is_narrow and len(d_shares) == 1:
            return [multiply("btdk,dnk->btdn", *_side_by_side(w, x, h))]
        of_x, of_h = multiply("bti,dni->btdn", x, w.w_ih), multiply("btdk,dnk->btdn", h, w.w_hh)
        if len(d_shares) == 1:  # Without the barrier XLA joins the two products, at the price of three copies.
            return [biased(of_x + lax.optimization_barrier(of_h), w.b_ih + w.b_hh)]
        common = jnp.pad(w.b_hh[:, :-hidden], [(0, 0), (0, hidden)])  # These gates' shares have one gradient.
        return [biased(of_x, w.b_ih + common), of_h, biased(jnp.zeros_like(y), w.b_hh[:, -hidden:])]

    return jax.vjp(shares, weights)[1]([*d_shares, *(d[..., -hidden:] for d in d_shares[1:])])[0]


def _entering(problem: Problem, y: Array, first: Array, lengths: Array, clear: Array | None) -> Array:
    """`[B, T, D, P]`: the h with which each step is entered."""
    shifted = lambda by: lax.pad(y, jnp.zeros((), y.dtype), [(0, 0, 0), (by, -by, 0), (0, 0, 0), (0, 0, 0)])
    h, *of_reverse = (shifted(-1 if reverse else 1) for reverse in problem.reverses)
    if of_reverse:
        h = jnp.where(jnp.arange(2)[None, None, :, None] == 0, h, *of_reverse)
    is_first = jnp.arange(y.shape[1])[None, :, None] == projection.first_steps(problem, lengths)[:, None]
    h = jnp.where(is_first[..., None], first[:, None], h)
    return h if clear is None else jnp.where(clear[..., None], 0, h)


def _side_by_side(weights: Any, x: Array, h: Array) -> tuple[Array, Array]:
    """x, h and ones, and their weights. One product then reads the gates' gradients for all, and not three."""
    count = ALIGNMENT - (x.shape[-1] + h.shape[-1]) % ALIGNMENT
    x = jnp.broadcast_to(x[:, :, None], (*h.shape[:-1], x.shape[-1]))
    bias = jnp.pad((weights.b_ih + weights.b_hh)[..., None], [(0, 0), (0, 0), (0, count - 1)])
    factors = jnp.pad(jnp.concatenate([h, x], -1), [(0, 0)] * 3 + [(0, count)], constant_values=1)
    return factors, jnp.concatenate([weights.w_hh, weights.w_ih, bias], -1)
