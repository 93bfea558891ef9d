"""A recurrent layer through our kernels, which do the serial part. `choice.py` picks them.

The products for all steps at once stay in XLA. With a projection, the kernels work on h as it is before that.
"""

from functools import partial
from typing import Any, NamedTuple

import jax.numpy as jnp
from jax import Array, ShapeDtypeStruct, lax

from jax_cudnn import _cuda as cuda
from jax_cudnn._core.differentiable import Differentiable
from jax_cudnn._core.dispatch import Implementation
from jax_cudnn._rnn import choice, gradients, projection, rule, xla
from jax_cudnn._rnn.cells import BY_OPERATION, State
from jax_cudnn._rnn.problem import Problem
from jax_cudnn._rnn.sweep import ALIGNMENT, MAX_ROWS, MAX_STEPS, MAX_STEPS_IN_ALL, Arrays, Origins, Sweep
from jax_cudnn._rnn.weights import CellWeights

_SMALL_MATRIX = 128  # With no more rows or columns, a product mostly waits for memory.
_Indices = tuple[Array, Array | None]  # The lengths, and where the state is cleared.
_Outputs = tuple[Array, State]


class Inputs(NamedTuple):
    """What a sweep takes by row. It gives `(y [B, T, D, H], state)`, both unprojected."""

    x: Array
    state: State
    # Zeros `[B, T, D, G*H]` that are added to x's share of the gates, and in a GRU to h's. No kernel reads them. They
    # are there for their gradients, from which plain JAX makes those of the weights.
    offsets: tuple[Array, ...]


def _declines(problem: Problem) -> str | None:
    return cuda.why_too_large({"steps": (problem.steps, MAX_STEPS), "rows": (problem.batch, MAX_ROWS)})


def _takes(problem: Problem, groups: int, rows: int) -> bool:
    return groups * rows <= min(MAX_ROWS, MAX_STEPS_IN_ALL // (problem.steps * len(problem.reverses)))


def _layer(
    problem: Problem, weights: CellWeights, x: Array, state: State, lengths: Array, clear: Array | None
) -> tuple[Array, State]:
    aligned, state = _aligned(problem, weights, state)
    if problem.is_tf32 and x.shape[-1] % 4 and min(x.shape[-1], aligned.b_ih.size) > _SMALL_MATRIX:
        # Unaligned rows take cuBLAS's slow kernels. XLA pads only those of 16 bits.
        whole = {-1: cuda.round_up(x.shape[-1], 4)}
        x, aligned = cuda.pad(x, whole), aligned._replace(w_ih=cuda.pad(aligned.w_ih, whole))
    zeros = jnp.zeros_like(x, shape=(*x.shape[:2], *aligned.b_ih.shape))
    inputs = Inputs(x, state, (zeros,) * (1 + problem.cell.splits_last_gate))
    y, state = _SWEEPS[problem.cell.operation](problem, aligned, inputs, (lengths, clear))
    y, state = y[..., : problem.hidden], tuple(s[..., : problem.hidden] for s in state)
    if weights.w_hr is not None:
        y, state = projection.of_outputs(problem, weights.w_hr, y, state, lengths)
    return y.reshape(*x.shape[:2], -1), state


def _aligned(problem: Problem, weights: CellWeights, state: State) -> tuple[Any, State]:
    """Pads H with units that no other reads."""
    if not (extra := -problem.hidden % ALIGNMENT):
        return weights, state

    def more_rows(w: Any) -> Array:
        # Copies of a unit stay finite where it does. Zeros would make NaN of an infinite input, and it would spread.
        by_gate = w.reshape(len(w), -1, problem.hidden, *w.shape[2:])
        padded = jnp.concatenate([by_gate, *[lax.stop_gradient(by_gate[:, :, -1:])] * extra], 2)
        return padded.reshape(len(w), -1, *w.shape[2:])

    more_columns = partial(cuda.pad, sizes={-1: problem.hidden + extra})
    padded = CellWeights(*map(more_rows, weights[:4]))
    if weights.w_hr is None:
        return padded._replace(w_hh=more_columns(padded.w_hh)), tuple(map(more_columns, state))
    return padded._replace(w_hr=more_columns(weights.w_hr)), (state[0], more_columns(state[1]))


def _reference(problem: Problem, weights: CellWeights, inputs: Inputs, indices: _Indices) -> tuple[Array, State]:
    """Its state has h once more, as the next step's product takes it."""
    shares = jnp.einsum("bti,dni->btdn", inputs.x, weights.w_ih, precision=problem.precision) + inputs.offsets[0]
    multiply = partial(xla.product, problem)

    def advance(w: Any, given: list[Array], state: State) -> State:
        from_x, *offset = (array.astype(state[0].dtype) for array in given)
        from_h = sum(offset, multiply(state[-1], w.w_hh) + w.b_hh[None])
        new = xla.step(problem, from_x + w.b_ih[None], from_h, state[:-1])
        return *new, new[0] if w.w_hr is None else multiply(new[0], w.w_hr)

    first = *projection.unprojected(weights, inputs.state), inputs.state[0]
    y, state = xla.sweep(problem, advance, weights, [shares, *inputs.offsets[1:]], first, *indices)
    return y.reshape(*shares.shape[:3], -1), state[:-1]


def _shapes(problem: Problem, weights: CellWeights, inputs: Inputs, indices: _Indices) -> tuple[Any, Any]:
    """The residuals are each step's `Derivatives`, in kernels/cells.cuh."""
    last, dtype = inputs.state[-1], problem.dtype
    y = ShapeDtypeStruct((*inputs.offsets[0].shape[:-1], last.shape[-1]), dtype)
    carries = ShapeDtypeStruct((*y.shape[:-1], 2, y.shape[-1]), jnp.float16 if dtype.itemsize == 2 else dtype)
    return (y, (last,) * len(inputs.state)), (inputs.offsets[0], carries if problem.cell.is_gated else None)


def _run(sweep: Sweep, weights: CellWeights, x: Array, indices: _Indices, state: State, **sequences: Any) -> Arrays:
    (lengths, clear), (h, c, *_) = indices, (*state, None)
    arrays = Arrays(
        lengths=lengths if sweep.problem.ragged else None,
        clear=None if clear is None else clear.astype(jnp.int32),
        w_hh=projection.folded(sweep.problem, weights),
        b_ih=None if sweep.backward else weights.b_ih,
        b_hh=None if sweep.backward else weights.b_hh,
        **sequences,
        h0=h,
        c0=c,
        h1=cuda.Output.like(h),
        c1=None if c is None else cuda.Output.like(c),
    )
    return choice.best(sweep).launch(arrays, Origins(x, weights))


def _forward(problem: Problem, weights: CellWeights, inputs: Inputs, indices: _Indices, save: bool) -> tuple[Any, Any]:
    (groups, batch, _, features), (x, state, _) = inputs.x.shape, inputs
    (y, _), (slopes, carries) = _shapes(problem, weights, inputs, indices)
    shares = jnp.einsum("gbti,gdni->gbtdn", x, weights.w_ih, precision=problem.precision)
    if weights.w_hr is not None:
        shares = projection.add_first_h(problem, weights.w_hh, state[0], shares, *indices)
    done = _run(
        Sweep(problem, groups, batch, features, backward=False, trains=save),
        weights,
        x,
        indices,
        projection.unprojected(weights, state),
        input=shares,
        output=cuda.Output.like(y),
        of_h=None,
        slopes=cuda.Output.like(slopes, over=shares) if save else None,
        carries=cuda.Output.like(carries) if save and problem.cell.is_gated else None,
    )
    return (done.output, (done.h1, done.c1)[: len(state)]), (done.slopes, done.carries)


def _backward(
    problem: Problem,
    weights: CellWeights,
    inputs: Inputs,
    indices: _Indices,
    residuals: tuple[Array, Array | None],
    cotangents: _Outputs,
) -> tuple[None, Inputs]:
    (groups, batch, _, features), (dy, d_state), (slopes, carries) = inputs.x.shape, cotangents, residuals
    done = _run(
        Sweep(problem, groups, batch, features, backward=True),
        weights,
        inputs.x,
        indices,
        d_state,
        input=dy,
        output=cuda.Output.like(slopes, over=slopes),
        of_h=cuda.Output.like(slopes) if problem.cell.splits_last_gate else None,
        slopes=slopes,
        carries=carries,
    )
    dx = jnp.einsum("gbtdn,gdni->gbti", done.output, weights.w_ih, precision=problem.precision)
    dh = done.h1 if weights.w_hr is None else projection.first_h_gradient(problem, weights.w_hh, done.output, *indices)
    return None, Inputs(dx, (dh, done.c1)[: len(d_state)], (done.output, done.of_h)[: len(inputs.offsets)])


def _weight_gradient(
    problem: Problem, weights: CellWeights, inputs: Inputs, indices: _Indices, outputs: _Outputs, d_inputs: Inputs
) -> CellWeights:
    return gradients.of_weights(problem, weights, inputs.x, inputs.state[0], outputs[0], d_inputs.offsets, *indices)


_native = partial(
    Differentiable,
    reference=_reference,
    shapes=_shapes,
    forward=_forward,
    backward=_backward,
    weight_gradient=_weight_gradient,
    takes=_takes,
)
_SWEEPS = {name: _native(name) for name in BY_OPERATION}
IMPLEMENTATION = Implementation(_layer, _declines, rule.why_not_fused, lacks=cuda.obstacle)
