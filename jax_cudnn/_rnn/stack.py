"""What the implementations share: layouts, dtypes, padding, bad rows, resets, and dropout between layers."""

from collections.abc import Callable, Sequence

import jax
import jax.numpy as jnp
from jax import Array

from jax_cudnn._core import checks, sharding
from jax_cudnn._rnn import xla
from jax_cudnn._rnn.problem import Problem, State
from jax_cudnn._rnn.weights import CellWeights


def run_stack(
    layer: Callable[..., tuple[Array, State]],
    problem: Problem,
    x: Array,
    weights: Sequence[CellWeights],
    state: Sequence[Array | None],
    lengths: Array | None,
    resets: Array | None,
    key: Array | None,
) -> tuple[Array, State]:
    """Brings a checked call to the canonical form, and runs `layer` once for each of its layers."""
    if problem.time_major:
        x, resets = x.swapaxes(0, 1), None if resets is None else resets.T
    (batch, steps, _), directions = x.shape, len(problem.reverses)
    initial = tuple(
        jnp.zeros((batch, len(weights), size), problem.dtype) if s is None else s.swapaxes(0, 1)
        for s, size in zip(state, (problem.projection or problem.hidden, problem.hidden))
    )
    lengths = jnp.full(batch, steps, jnp.int32) if lengths is None else checks.to_int32(lengths)
    layers = [_stack_directions(problem, weights[i : i + directions]) for i in range(0, len(weights), directions)]
    (layers, key), (x, initial, lengths, resets) = sharding.align((layers, key), (x, initial, lengths, resets))

    x = x.astype(problem.dtype)
    bad = (lengths < 0) | (lengths > steps)
    lengths = jnp.where(bad, 0, lengths)  # A bad row then adds nothing to the weights' gradients.
    real = jnp.arange(steps)[None] < lengths[:, None]
    if problem.ragged:
        x = jnp.where(real[..., None], checks.spoil(x, bad), 0)
    clear = None if resets is None else _clear(problem, resets & real)

    finals = []
    for i, cell in enumerate(layers):
        if i and key is not None:
            kept = jax.random.bernoulli(jax.random.fold_in(key, i), jnp.float32(1 - problem.dropout), x.shape)
            x = jnp.where(kept, x.astype(checks.accumulator(x.dtype)) / (1 - problem.dropout), 0).astype(x.dtype)
        own = tuple(s[:, i * directions : (i + 1) * directions].astype(checks.accumulator(x.dtype)) for s in initial)
        x, final = (xla.layer if 0 in x.shape else layer)(problem, cell, x, own, lengths, clear)
        finals.append(final)

    def finish(first: Array, *parts: Array) -> Array:
        last = jnp.where(lengths[:, None, None] > 0, jnp.concatenate(parts, 1).astype(first.dtype), first)
        return (checks.spoil(last, bad) if problem.ragged else last).swapaxes(0, 1)

    y = checks.spoil(x, bad) if problem.ragged else x
    return y.swapaxes(0, 1) if problem.time_major else y, tuple(map(finish, initial, *finals))


def _stack_directions(problem: Problem, cells: Sequence[CellWeights]) -> CellWeights:
    zeros = jnp.zeros(cells[0].w_ih.shape[0], problem.dtype)
    biased = [c._replace(**{b: zeros for b in ("b_ih", "b_hh") if getattr(c, b) is None}) for c in cells]
    return jax.tree.map(lambda *arrays: jnp.stack([a.astype(problem.dtype) for a in arrays]), *biased)


def _clear(problem: Problem, starts: Array) -> Array:
    """A forward pass meets an episode at its start, and a reverse pass at its end: the step before the next start."""
    ends = jnp.pad(starts, [(0, 0), (0, 1)])[:, 1:]
    return jnp.stack([ends if reverse else starts for reverse in problem.reverses], -1)
