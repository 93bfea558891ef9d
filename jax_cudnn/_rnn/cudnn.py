"""A recurrent layer through cuDNN, with its quirks corrected.

cuDNN has no reverse-only mode, so those rows are mirrored. Its reserve space cannot be split by row, as sharding and
`vmap` may do with a residual. So each row's share of those bytes carries its place in the call that wrote them. A
backward call that gets other rows, or the same in another order, runs the forward pass again.
"""

import dataclasses
from collections import OrderedDict
from functools import partial
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, ShapeDtypeStruct

from jax_cudnn import _cuda as cuda
from jax_cudnn._core import numerics
from jax_cudnn._core.differentiable import Differentiable
from jax_cudnn._core.dispatch import Implementation
from jax_cudnn._core.types import Shaped, Tree
from jax_cudnn._rnn import algorithms, rule, xla
from jax_cudnn._rnn.cells import BY_OPERATION, State, clamp
from jax_cudnn._rnn.problem import Problem, Weights

MAX_STEPS = 65_535
_ALIGNMENT, _SPARE_BYTES = 256, 1024  # Of a row's saved bytes.
_WithState = tuple[Array, State]  # x or y, with the state before or after it.


class _Sequence(NamedTuple):
    """The same as cuDNN takes it: `Sequence`, in cpp/cudnn/rnn.cc."""

    values: Array
    h: Array
    c: Array


class _Residuals(NamedTuple):
    """By row."""

    saved: Shaped  # The bytes of `Saved`, in cpp/cudnn/rnn.cc.
    places: Shaped  # The row's number, and how many there were.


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


def _to_cudnn(problem: Problem, dtype: np.dtype, pair: _WithState, lengths: Array) -> _Sequence:
    """Takes a `[G, B, T, N]` sequence and its state."""
    sequence, state = pair
    values, h, *c = (a.astype(dtype).swapaxes(1, 2) for a in (_masked(problem, sequence, lengths), *state))
    return _Sequence(values, h, *c or [jnp.zeros(0, dtype)])


def _from_cudnn(problem: Problem, sequence: _Sequence, lengths: Array) -> _WithState:
    values, *state = (a.swapaxes(1, 2) for a in sequence[: 1 + problem.cell.states])
    wide = numerics.accumulator(problem.dtype)
    return _masked(problem, values, lengths).astype(problem.dtype), tuple(s.astype(wide) for s in state)


def _masked(problem: Problem, sequence: Array, lengths: Array) -> Array:
    real = jnp.arange(sequence.shape[2], dtype=lengths.dtype)[None, None, :, None] < lengths[:, :, None, None]
    return jnp.where(real, sequence, 0) if problem.ragged else sequence


def _call(target: str, problem: Problem, results: dict[str, Tree], **operands: Tree) -> dict[str, Tree]:
    """Operands and results are the fields of the handler's two structs, in their order.

    A result that has the name of an operand takes over its memory.
    """
    lengths = operands["lengths"]
    operands["lengths"] = jnp.maximum(lengths, 1)  # cuDNN gets empty rows wrong; their one step is masked away.
    shapes, structure = jax.tree.flatten(OrderedDict(results))
    number = lambda fields, name: len(jax.tree.leaves(list(fields.values())[: list(fields).index(name)]))
    call = jax.ffi.ffi_call(
        target,
        [ShapeDtypeStruct(shape.shape, shape.dtype) for shape in shapes],
        input_output_aliases={number(operands, name): number(results, name) for name in results if name in operands},
    )
    arrays = call(
        *jax.tree.leaves(OrderedDict(operands)),
        mode=np.int32(problem.cell.in_cudnn),
        algorithm=np.int32(algorithms.best(problem, lengths.shape[1]).number),
        ragged=problem.ragged,
        tf32=problem.dtype.itemsize == 2 or numerics.allows_tf32(problem.precision),
        clip=np.float64(problem.cell_clip or 0),
    )
    return jax.tree.unflatten(structure, arrays)


def _primals(problem: Problem, weights: Weights, inputs: _WithState, lengths: Array) -> tuple[Weights, _Sequence]:
    """Both in the algorithm's dtype. An absent array is an empty one."""
    dtype = algorithms.best(problem, lengths.shape[1]).dtype
    converted = Weights(*(jnp.zeros(0, dtype) if w is None else w.astype(dtype) for w in weights))
    return converted, _to_cudnn(problem, dtype, inputs, lengths)


def _saved_bytes(problem: Problem) -> int:
    """Of one row. Beside y, cuDNN keeps the gates and a few more values of each unit."""
    outputs = problem.projection or problem.hidden
    reserve = problem.cell.reserve * problem.hidden + (problem.hidden + outputs if problem.projection else 0)
    elements = problem.steps * len(problem.reverses) * (outputs + reserve)
    size = elements * numerics.accumulator(problem.dtype).itemsize
    return cuda.round_up(size, _ALIGNMENT) + _SPARE_BYTES


def _places(lengths: Array) -> Array:
    rows = jnp.broadcast_to(jnp.arange(lengths.shape[1], dtype=jnp.int32), lengths.shape)
    return jnp.stack([rows, jnp.full_like(rows, lengths.shape[1])], -1)


def _shapes(
    problem: Problem, weights: Weights, inputs: _WithState, lengths: Shaped
) -> tuple[tuple[Shaped, State], _Residuals]:
    x, state = inputs
    y = ShapeDtypeStruct((*x.shape[:-1], state[0].shape[-2] * state[0].shape[-1]), x.dtype)
    saved = ShapeDtypeStruct((*lengths.shape, _saved_bytes(problem)), jnp.uint8)
    return (y, state), _Residuals(saved, ShapeDtypeStruct((*lengths.shape, 2), jnp.int32))


def _forward(
    problem: Problem, weights: Weights, inputs: _WithState, lengths: Array, save: bool
) -> tuple[_WithState, _Residuals]:
    own_weights, x = _primals(problem, weights, inputs, lengths)
    (y, _), residuals = _shapes(problem, weights, inputs, lengths)
    results = {
        "y": (ShapeDtypeStruct((*x.values.shape[:-1], y.shape[-1]), x.values.dtype), x.h, x.c),
        "saved": residuals.saved if save else ShapeDtypeStruct((0,), jnp.uint8),
    }
    out = _call("jax_cudnn_rnn_forward", problem, results, lengths=lengths, weights=own_weights, x=x)
    return _from_cudnn(problem, _Sequence(*out["y"]), lengths), _Residuals(out["saved"], _places(lengths))


def _backward(
    problem: Problem,
    weights: Weights,
    inputs: _WithState,
    lengths: Array,
    residuals: _Residuals,
    cotangents: _WithState,
) -> tuple[Weights, _WithState]:
    own_weights, x = _primals(problem, weights, inputs, lengths)
    dy = _to_cudnn(problem, x.values.dtype, cotangents, lengths)
    out = _call(
        "jax_cudnn_rnn_backward",
        problem,
        {"saved": residuals.saved, "d_weights": own_weights, "dx": x},  # cuDNN writes to its reserve space.
        lengths=lengths,
        saved=residuals.saved,
        is_saved=jnp.all(residuals.places == _places(lengths)).astype(jnp.int32),
        weights=own_weights,
        x=x,
        dy=dy,
    )
    d_weights = out["d_weights"]._replace(w_hr=None) if weights.w_hr is None else out["d_weights"]
    return jax.tree.map(lambda d: d.astype(problem.dtype), d_weights), _from_cudnn(problem, out["dx"], lengths)


def _reference(problem: Problem, weights: Weights, inputs: _WithState, lengths: Array) -> _WithState:
    return xla.layer(problem, weights, *inputs, lengths, None)


_native = partial(
    Differentiable,
    reference=_reference,
    shapes=_shapes,
    forward=_forward,
    backward=_backward,
    takes=lambda problem, groups, rows: not _declines(dataclasses.replace(problem, batch=rows)),
)
_LAYERS = {name: _native(f"{name}_cudnn") for name in BY_OPERATION}


def _call_layer(problem: Problem, weights: Weights, x: Array, state: State, lengths: Array) -> tuple[Array, State]:
    return _LAYERS[problem.cell.operation](problem, weights, (x, state), lengths)


def _clipped(problem: Problem, weights: Weights, x: Array, state: State, lengths: Array) -> tuple[Array, State]:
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


def _layer(problem: Problem, weights: Weights, x: Array, state: State, lengths: Array, clear: None) -> _WithState:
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
