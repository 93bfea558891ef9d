"""What the implementations share: layouts, dtypes, padding, masks, bad rows, resets, and dropout between layers."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array

from jax_cudnn._core import numerics, sharding
from jax_cudnn._rnn import compaction, xla
from jax_cudnn._rnn.cells import State
from jax_cudnn._rnn.problem import Problem, Weights
from jax_cudnn._rnn.weights import CellWeights

Layer = Callable[[Problem, Weights, Array, State, Array, Array | None], tuple[Array, State]]  # See problem.py.


class _Rows(NamedTuple):
    """A call's arrays that start with the batch axes."""

    x: Array  # [..., T, I]
    state: State  # [..., layers*D, size]
    lengths: Array  # [...]
    mask: Array | None  # [..., T]
    resets: Array | None  # [..., T]
    survivors: list[Array]  # [..., T, D*P] for each layer but the last: the outputs that dropout keeps.


def run_stack(
    layer: Layer,
    problem: Problem,
    x: Array,
    weights: Sequence[CellWeights],
    state: Sequence[Array | None],
    lengths: Array | None,
    mask: Array | None,
    resets: Array | None,
    key: Array | None,
) -> tuple[Array, State]:
    """Brings a checked call to the canonical form, and runs `layer` once for each of its layers."""
    if problem.time_major:
        x = jnp.moveaxis(x, 0, -2)
        mask, resets = jax.tree.map(lambda flags: jnp.moveaxis(flags, 0, -1), (mask, resets))
    batch, steps, directions = x.shape[:-2], x.shape[-2], len(problem.reverses)
    sizes = problem.projection or problem.hidden, problem.hidden
    layers = [_stack_directions(problem, weights[i : i + directions]) for i in range(0, len(weights), directions)]
    y_shape = *batch, steps, directions * sizes[0]
    draw = lambda key: jax.random.bernoulli(key, jnp.float32(1 - problem.dropout), y_shape)
    rows = _Rows(
        x=x,
        state=tuple(
            jnp.zeros((*batch, len(weights), size), problem.dtype) if s is None else jnp.moveaxis(s, 0, -2)
            for s, size in zip(state, sizes)
        ),
        lengths=jnp.full(batch, steps, jnp.int32) if lengths is None else numerics.to_int32(lengths),
        mask=mask if steps != 0 else None,
        resets=resets,
        survivors=[] if key is None else [draw(jax.random.fold_in(key, i)) for i in range(1, len(layers))],
    )
    layers, rows = sharding.align(layers, rows, len(batch))
    y, final = _over_batch_axes(partial(_run_batch, layer, problem, layers, lengths is not None), len(batch), rows)
    return jnp.moveaxis(y, -2, 0) if problem.time_major else y, tuple(jnp.moveaxis(s, -2, 0) for s in final)


def _over_batch_axes(run: Callable[[_Rows], tuple[Array, State]], count: int, rows: _Rows) -> tuple[Array, State]:
    """Gives `run` one batch axis. Merging several would gather a sharded one; mapped, they still share one launch."""
    if count == 0:
        return jax.tree.map(lambda a: a[0], run(jax.tree.map(lambda a: a[None], rows)))
    for _ in range(count - 1):
        run = jax.vmap(run)
    return run(rows)


def _run_batch(
    layer: Layer, problem: Problem, layers: Sequence[Weights], may_be_bad: bool, rows: _Rows
) -> tuple[Array, State]:
    x, resets, directions = rows.x.astype(problem.dtype), rows.resets, len(problem.reverses)
    bad = (rows.lengths < 0) | (rows.lengths > x.shape[1])
    spoil = lambda a: numerics.spoil(a, bad) if may_be_bad else a
    lengths = jnp.where(bad, 0, rows.lengths)  # A bad row then adds nothing to the weights' gradients.
    real = jnp.arange(x.shape[1], dtype=lengths.dtype)[None] < lengths[:, None]
    real = real if rows.mask is None else real & rows.mask
    x = jnp.where(real[..., None], spoil(x), 0) if problem.ragged else x
    resets = None if resets is None else resets & real
    if rows.mask is not None:
        order, lengths = compaction.compact(real)
        x, resets = order.apply_linear(x), None if resets is None else order.apply(resets)
    clear = None if resets is None else _clear(problem, resets)

    finals, wide = [], numerics.accumulator(problem.dtype)
    for i, weights in enumerate(layers):
        if i and rows.survivors:
            x = jnp.where(rows.survivors[i - 1], x.astype(wide) / (1 - problem.dropout), 0).astype(x.dtype)
        own = tuple(s[:, i * directions : (i + 1) * directions].astype(wide) for s in rows.state)
        is_empty = 0 in (problem.batch, *x.shape)
        x, final = (xla.layer if is_empty else layer)(problem, weights, x, own, lengths, clear)
        finals.append(final)

    def finish(first: Array, *parts: Array) -> Array:
        return spoil(jnp.where(lengths[:, None, None] > 0, jnp.concatenate(parts, 1).astype(first.dtype), first))

    y = x if rows.mask is None else order.inverse().apply_linear(x)
    return spoil(y), tuple(map(finish, rows.state, *finals))


def _stack_directions(problem: Problem, directions: Sequence[CellWeights]) -> Weights:
    zeros = jnp.zeros(directions[0].w_ih.shape[0], problem.dtype)
    or_zeros = lambda bias: zeros if bias is None else bias
    biased = [Weights(w.w_ih, w.w_hh, or_zeros(w.b_ih), or_zeros(w.b_hh), w.w_hr) for w in directions]
    return jax.tree.map(lambda *arrays: jnp.stack([a.astype(problem.dtype) for a in arrays]), *biased)


def _clear(problem: Problem, starts: Array) -> Array:
    """A forward pass meets an episode at its start, and a reverse pass at its end: the step before the next start."""
    ends = jnp.pad(starts, [(0, 0), (0, 1)])[:, 1:]
    return jnp.stack([ends if reverse else starts for reverse in problem.reverses], -1)
