"""A recurrent layer through cuDNN, with its quirks corrected.

cuDNN keeps its states in the data's dtype, so 16-bit calls are widened to float32. It has no reverse-only mode, so
those rows are mirrored. The backward handler runs the forward pass again: cuDNN's reserve space cannot be split by row,
as sharding and `vmap` would need.
"""

import dataclasses
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, ShapeDtypeStruct

from jax_cudnn._core import checks
from jax_cudnn._core.differentiable import Differentiable
from jax_cudnn._core.dispatch import Implementation
from jax_cudnn._rnn import rule, xla
from jax_cudnn._rnn.cells import BY_OPERATION, State, clamp
from jax_cudnn._rnn.problem import Problem
from jax_cudnn._rnn.weights import CellWeights

MAX_STEPS = 65_535


def _declines(problem: Problem) -> str | None:
    if problem.has_resets:
        return "cuDNN has no resets"
    if problem.projection is not None and problem.projection >= problem.hidden:
        return f"cuDNN needs a projection smaller than H = {problem.hidden}, not {problem.projection}"
    if problem.steps > MAX_STEPS:
        return f"cuDNN takes at most {MAX_STEPS} steps, not {problem.steps}"
    if problem.batch * problem.steps * max(problem.widest_input, 4 * problem.hidden * len(problem.reverses)) >= 2**31:
        return "cuDNN takes fewer than 2^31 inputs or gates in a layer"
    return None


def _to_cudnn(problem: Problem, pair: tuple[Array, State], lengths: Array) -> list[Array]:
    """A `[G, B, T, N]` sequence and its state, as the three arrays that cuDNN takes."""
    sequence, state = pair
    h, *c = (s.swapaxes(1, 2) for s in state)
    return [_masked(problem, sequence.astype(h.dtype), lengths), h, *(c or [jnp.zeros(0, h.dtype)])]


def _from_cudnn(problem: Problem, sequence: Array, h: Array, c: Array, lengths: Array) -> tuple[Array, State]:
    state = (h, c)[: problem.cell.states]
    return _masked(problem, sequence, lengths).astype(problem.dtype), tuple(s.swapaxes(1, 2) for s in state)


def _masked(problem: Problem, sequence: Array, lengths: Array) -> Array:
    real = jnp.arange(sequence.shape[2])[None, None, :, None] < lengths[:, :, None, None]
    return jnp.where(real, sequence, 0) if problem.ragged else sequence


def _call(target: str, problem: Problem, results: list[Any], lengths: Array, *arrays: Array) -> Any:
    call = jax.ffi.ffi_call(target, [ShapeDtypeStruct(r.shape, r.dtype) for r in results])
    return call(
        jnp.maximum(lengths, 1),  # cuDNN gets empty rows wrong; their one step is masked away.
        *arrays,
        mode=np.int32(problem.cell.in_cudnn),
        ragged=problem.ragged,
        tf32=problem.dtype.itemsize == 2 or checks.allows_tf32(problem.precision),
        clip=np.float64(problem.cell_clip or 0),
    )


def _widened(problem: Problem, weights: CellWeights) -> list[Array]:
    dtype = checks.accumulator(problem.dtype)
    return [jnp.zeros(0, dtype) if w is None else w.astype(dtype) for w in weights]


def _shapes(problem: Problem, weights: Any, inputs: Any, lengths: Any) -> tuple[Any, None]:
    x, state = inputs
    return (ShapeDtypeStruct((*x.shape[:-1], state[0].shape[-2] * state[0].shape[-1]), x.dtype), state), None


def _forward(problem: Problem, weights: CellWeights, inputs: Any, lengths: Array, save: bool) -> tuple[Any, None]:
    x, h, c = _to_cudnn(problem, inputs, lengths)
    y = _shapes(problem, weights, inputs, lengths)[0][0].update(dtype=x.dtype)
    y, h, c = _call("jax_cudnn_rnn_cudnn_forward", problem, [y, h, c], lengths, *_widened(problem, weights), x, h, c)
    return _from_cudnn(problem, y, h, c, lengths), None


def _backward(problem: Problem, weights: CellWeights, inputs: Any, lengths: Array, _: None, cotangents: Any) -> Any:
    primals = [*_widened(problem, weights), *_to_cudnn(problem, inputs, lengths)]
    given = _to_cudnn(problem, cotangents, lengths)
    *d_weights, dx, dh, dc = _call("jax_cudnn_rnn_cudnn_backward", problem, primals, lengths, *primals, *given)
    d_weights = [None if w is None else d.astype(w.dtype) for w, d in zip(weights, d_weights)]
    return CellWeights(*d_weights), _from_cudnn(problem, dx, dh, dc, lengths)


_native = partial(
    Differentiable,
    reference=lambda problem, weights, inputs, lengths: xla.layer(
        problem, weights, inputs[0], inputs[1], lengths, None
    ),
    shapes=_shapes,
    forward=_forward,
    backward=_backward,
    takes=lambda problem, groups, rows: not _declines(dataclasses.replace(problem, batch=rows)),
)
_LAYERS = {name: _native(f"{name}_cudnn") for name in BY_OPERATION}


def _call_layer(problem: Problem, weights: CellWeights, x: Array, state: State, lengths: Array) -> tuple[Array, State]:
    return _LAYERS[problem.cell.operation](problem, weights, (x, state), lengths)


def _clipped(problem: Problem, weights: CellWeights, x: Array, state: State, lengths: Array) -> tuple[Array, State]:
    """A forward pass. cuDNN clamps the c that enters a step rather than the one that leaves, so it starts one late."""
    first, state = xla.layer(problem, weights, x[:, :1], state, jnp.minimum(lengths, 1), None)
    later = jnp.pad(x, [(0, 0), (0, 1), (0, 0)])[:, 1:], state, jnp.maximum(lengths - 1, 0)
    rest, (h, c) = _call_layer(dataclasses.replace(problem, ragged=True), weights, *later)
    final = (jnp.where(lengths[:, None, None] > 1, *pair) for pair in zip((h, clamp(c, problem.cell_clip)), state))
    return jnp.concatenate([first, rest[:, :-1]], 1), tuple(final)


@jax.vmap
def _mirror(row: Array, length: Array) -> Array:
    """Reverses a row's real steps. Its padding stays at the end."""
    return jnp.roll(row[::-1], length, 0)


def _layer(problem: Problem, weights: CellWeights, x: Array, state: State, lengths: Array, clear: None) -> Any:
    if problem.cell_clip is None and problem.reverses != (True,):
        return _call_layer(problem, weights, x, state, lengths)

    def as_forward_pass(d: int, reverse: bool) -> tuple[Array, State]:
        run = partial(_clipped if problem.cell_clip else _call_layer, dataclasses.replace(problem, reverses=(False,)))
        own_weights, own_state = jax.tree.map(lambda w: w[d : d + 1], weights), tuple(s[:, d : d + 1] for s in state)
        y, final = run(own_weights, _mirror(x, lengths) if reverse else x, own_state, lengths)
        return _mirror(y, lengths) if reverse else y, final

    ys, finals = zip(*(as_forward_pass(d, reverse) for d, reverse in enumerate(problem.reverses)))
    return jnp.concatenate(ys, -1), tuple(jnp.concatenate(parts, 1) for parts in zip(*finals))


IMPLEMENTATION = Implementation(_layer, _declines, rule.why_not_cudnn)
