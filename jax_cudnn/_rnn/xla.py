"""A recurrent layer in plain JAX: the definition."""

from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.nn import relu, sigmoid

from jax_cudnn._core import checks
from jax_cudnn._rnn.problem import Problem, State
from jax_cudnn._rnn.weights import CellWeights


def layer(
    problem: Problem, weights: CellWeights, x: Array, state: State, lengths: Array, clear: Array | None
) -> tuple[Array, State]:
    """Runs one layer in all its directions."""
    projections = jnp.einsum("bti,dni->btdn", x, weights.w_ih, precision=problem.precision)

    def advance(w: Any, projection: Array, state: State) -> State:
        from_x = projection.astype(w.b_ih.dtype) + w.b_ih[None]
        from_h = product(problem, state[0], w.w_hh) + w.b_hh[None]
        if problem.cell == "gru":
            (r_x, z_x, n_x), (r_h, z_h, n_h) = jnp.split(from_x, 3, -1), jnp.split(from_h, 3, -1)
            return cell(problem, (r_x + r_h, z_x + z_h, n_x, n_h), state)
        h, *c = cell(problem, jnp.split(from_x + from_h, from_x.shape[-1] // problem.hidden, -1), state)
        return (h if w.w_hr is None else product(problem, h, w.w_hr), *c)

    return sweep(problem, advance, weights, projections, state, lengths, clear)


def product(problem: Problem, h: Array, w: Array) -> Array:
    """`h @ w.T`, with the factors in the problem's dtype and the sum in at least float32."""
    factors = h.astype(problem.dtype), w.astype(problem.dtype)
    return jnp.einsum("bk,nk->bn", *factors, precision=problem.precision, preferred_element_type=h.dtype)


def cell(problem: Problem, gates: Sequence[Array], state: State) -> State:
    """The next state, from the gates before their activations. A GRU's n comes in two parts, x's and h's."""
    if problem.cell == "lstm":
        i, f, g, o = gates
        c = clamp(problem, sigmoid(f) * state[1] + sigmoid(i) * jnp.tanh(g))
        return sigmoid(o) * jnp.tanh(c), c
    if problem.cell == "gru":
        r, z, n_x, n_h = gates
        n = jnp.tanh(n_x + sigmoid(r) * n_h)
        return (n + sigmoid(z) * (state[0] - n),)
    return (relu(gates[0]) if problem.cell == "relu" else jnp.tanh(gates[0]),)


def clamp(problem: Problem, c: Array) -> Array:
    """Applies `cell_clip`. Unlike `jnp.clip`, it passes the whole gradient at the bound."""
    bound = problem.cell_clip
    return c if bound is None else jnp.where(c > bound, bound, jnp.where(c < -bound, -bound, c))


def sweep(
    problem: Problem,
    advance: Callable[[Any, Array, State], State],
    weights: Any,
    inputs: Array,
    state: State,
    lengths: Array,
    clear: Array | None,
) -> tuple[Array, State]:
    """Applies `advance(one direction's weights, [B, N] input, state)` over the real steps of `[B, T, D, N]` inputs."""
    # Widened outside the loop, so that their gradients are summed over the steps in at least float32.
    weights = jax.tree.map(lambda w: w.astype(checks.accumulator(w.dtype)), weights)
    real = jnp.arange(inputs.shape[1])[:, None, None] < lengths[None, :, None]

    def one_direction(d: int, reverse: bool) -> tuple[State, Array]:
        own = jax.tree.map(lambda w: w[d], weights)

        def step(state: State, now: Any) -> tuple[State, Array]:
            value, is_real, is_clear = now
            new = advance(own, value, state if is_clear is None else tuple(jnp.where(is_clear, 0, s) for s in state))
            if not problem.ragged:
                return new, new[0].astype(problem.dtype)
            y = jnp.where(is_real, new[0], 0).astype(problem.dtype)
            return tuple(jnp.where(is_real, n, s) for n, s in zip(new, state)), y

        by_step = inputs[:, :, d].swapaxes(0, 1), real, None if clear is None else clear[:, :, d].T[..., None]
        return lax.scan(step, tuple(s[:, d] for s in state), by_step, reverse=reverse)

    finals, ys = zip(*(one_direction(d, reverse) for d, reverse in enumerate(problem.reverses)))
    return jnp.concatenate(ys, -1).swapaxes(0, 1), tuple(jnp.stack(parts, 1) for parts in zip(*finals))
