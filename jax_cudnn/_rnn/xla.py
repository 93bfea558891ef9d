"""A recurrent layer in plain JAX: the definition."""

from collections.abc import Callable
from functools import partial

import jax
import jax.numpy as jnp
from jax import Array, lax

from jax_cudnn._core import numerics
from jax_cudnn._core.types import Tree
from jax_cudnn._rnn.cells import State
from jax_cudnn._rnn.problem import Problem, Weights


def layer(
    problem: Problem, weights: Weights, x: Array, state: State, lengths: Array, clear: Array | None
) -> tuple[Array, State]:
    """Runs one layer in all its directions."""
    rows = x.shape[0] * x.shape[1]
    is_short = not jax.export.is_symbolic_dim(rows) and rows <= problem.hidden  # Then w_hh outweighs x's shares.
    if _defaults_to_cpu() and not is_short:
        # x's product in each step stays in a CPU's cache. That is faster with the matrices stored transposed.
        multiply = partial(product, problem, axes="bk,kn->bn")
        advance = lambda w, x, state: _advance(problem, multiply, w, multiply(x, w.w_ih), state)
        transposed = jax.tree.map(lambda w: w.mT if w.ndim == 3 else w, weights)
        return sweep(problem, advance, transposed, jnp.stack([x] * len(problem.reverses), 2), state, lengths, clear)
    shares = jnp.einsum("bti,dni->btdn", x, weights.w_ih, precision=problem.precision)
    return sweep(problem, partial(_advance, problem, partial(product, problem)), weights, shares, state, lengths, clear)


def _defaults_to_cpu() -> bool:
    """A guess that affects only speed and memory. `platform_dependent` would know, but doubles the time to trace."""
    device = jax.default_device.value or jax.default_backend()
    return getattr(device, "platform", device) == "cpu"


def _advance(
    problem: Problem, multiply: Callable[[Array, Array], Array], w: Weights, share: Array, state: State
) -> State:
    """One step of one direction, given x's share of the gates."""
    from_x, from_h = share.astype(w.b_ih.dtype) + w.b_ih[None], multiply(state[0], w.w_hh) + w.b_hh[None]
    h, *c = step(problem, from_x, from_h, state)
    return (h if w.w_hr is None else multiply(h, w.w_hr), *c)


def step(problem: Problem, from_x: Array, from_h: Array, state: State) -> State:
    """The next state, before any projection, from the two shares of the gates."""
    cell = problem.cell
    if cell.splits_last_gate:
        (*of_x, last_of_x), (*of_h, last_of_h) = (jnp.split(a, cell.gates, -1) for a in (from_x, from_h))
        gates = [*map(jnp.add, of_x, of_h), last_of_x, last_of_h]
    else:
        gates = jnp.split(from_x + from_h, cell.gates, -1)
    return cell.step(gates, state, problem.cell_clip)


def product(problem: Problem, h: Array, w: Array, axes: str = "bk,nk->bn") -> Array:
    """`h @ w.T` by default, with the factors in the problem's dtype and the sum in at least float32."""
    factors = h.astype(problem.dtype), w.astype(problem.dtype)
    return jnp.einsum(axes, *factors, precision=problem.precision, preferred_element_type=h.dtype)


def sweep(
    problem: Problem,
    advance: Callable[[Weights, Tree, State], State],
    weights: Weights,
    inputs: Tree,
    state: State,
    lengths: Array,
    clear: Array | None,
) -> tuple[Array, State]:
    """Applies `advance(one direction's weights, [B, N] inputs, state)` over the real steps of `[B, T, D, N]` ones."""
    # Widened outside the loop, so that their gradients are summed over the steps in at least float32.
    weights = jax.tree.map(lambda w: w.astype(numerics.accumulator(w.dtype)), weights)
    real = jnp.arange(jax.tree.leaves(inputs)[0].shape[1], dtype=lengths.dtype)[:, None, None] < lengths[None, :, None]

    def one_direction(d: int, reverse: bool) -> tuple[State, Array]:
        own = jax.tree.map(lambda w: w[d], weights)

        def one_step(state: State, now: tuple[Tree, Array, Array | None]) -> tuple[State, Array]:
            value, is_real, is_clear = now
            new = advance(own, value, state if is_clear is None else tuple(jnp.where(is_clear, 0, s) for s in state))
            if not problem.ragged:
                return new, new[0].astype(problem.dtype)
            y = jnp.where(is_real, new[0], 0).astype(problem.dtype)
            return tuple(jnp.where(is_real, n, s) for n, s in zip(new, state)), y

        values = jax.tree.map(lambda a: a[:, :, d].swapaxes(0, 1), inputs)
        by_step = values, real, None if clear is None else clear[:, :, d].T[..., None]
        return lax.scan(one_step, tuple(s[:, d] for s in state), by_step, reverse=reverse)

    finals, ys = zip(*(one_direction(d, reverse) for d, reverse in enumerate(problem.reverses)))
    return jnp.concatenate(ys, -1).swapaxes(0, 1), tuple(jnp.stack(parts, 1) for parts in zip(*finals))
