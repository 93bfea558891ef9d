"""A recurrent layer through our kernels, which do the serial part. `choice.py` picks them.

The products for all steps at once stay in XLA. With a projection, the kernels work on h as it is before that.
"""

from functools import partial
from typing import Generic, NamedTuple, TypeVar

import jax
import jax.numpy as jnp
from jax import Array, ShapeDtypeStruct, lax

from jax_cudnn import _cuda as cuda
from jax_cudnn._core.differentiable import Differentiable
from jax_cudnn._core.dispatch import Implementation
from jax_cudnn._core.types import Shaped
from jax_cudnn._rnn import choice, gradients, projection, rule, xla
from jax_cudnn._rnn.cells import BY_OPERATION, State
from jax_cudnn._rnn.problem import Problem, Weights
from jax_cudnn._rnn.sweep import ALIGNMENT, MAX_ROWS, MAX_STEPS, MAX_STEPS_IN_ALL, Arrays, Origins, Sweep, Written

_SMALL_MATRIX = 128  # With no more rows or columns, a product mostly waits for memory.
_Indices = tuple[Array, Array | None]  # The lengths, and where the state is cleared.
_Outputs = tuple[Array, State]
_Array = TypeVar("_Array", bound=Shaped)


class Inputs(NamedTuple):
    """What a sweep takes by row. It gives `(y [B, T, D, H], state)`, both unprojected."""

    x: Array
    state: State
    # Zeros `[B, T, D, G*H]` that are added to x's share of the gates, and in a GRU to h's. No kernel reads them. They
    # are there for their gradients, from which plain JAX makes those of the weights.
    offsets: tuple[Array, ...]


class _Residuals(NamedTuple, Generic[_Array]):
    """Each step's `Derivatives`, in kernels/cells.cuh. Inference saves none, and a plain RNN no carries."""

    slopes: _Array | None
    carries: _Array | None


def _declines(problem: Problem) -> str | None:
    return cuda.why_too_large({"steps": (problem.steps, MAX_STEPS), "rows": (problem.batch, MAX_ROWS)})


def _takes(problem: Problem, groups: int, rows: int) -> bool:
    return groups * rows <= min(MAX_ROWS, MAX_STEPS_IN_ALL // (problem.steps * len(problem.reverses)))


def _layer(
    problem: Problem, weights: Weights, x: Array, state: State, lengths: Array, clear: Array | None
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


def _aligned(problem: Problem, weights: Weights, state: State) -> tuple[Weights, State]:
    """Pads H with units that no other reads."""
    if not (extra := -problem.hidden % ALIGNMENT):
        return weights, state

    def more_rows(w: Array) -> Array:
        # Copies of a unit stay finite where it does. Zeros would make NaN of an infinite input, and it would spread.
        by_gate = w.reshape(len(w), -1, problem.hidden, *w.shape[2:])
        padded = jnp.concatenate([by_gate, *[lax.stop_gradient(by_gate[:, :, -1:])] * extra], 2)
        return padded.reshape(len(w), -1, *w.shape[2:])

    more_columns = partial(cuda.pad, sizes={-1: problem.hidden + extra})
    padded = jax.tree.map(more_rows, weights._replace(w_hr=None))
    if weights.w_hr is None:
        return padded._replace(w_hh=more_columns(padded.w_hh)), tuple(map(more_columns, state))
    return padded._replace(w_hr=more_columns(weights.w_hr)), (state[0], more_columns(state[1]))


def _reference(problem: Problem, weights: Weights, inputs: Inputs, indices: _Indices) -> tuple[Array, State]:
    """Its state has h once more, as the next step's product takes it."""
    shares = jnp.einsum("bti,dni->btdn", inputs.x, weights.w_ih, precision=problem.precision) + inputs.offsets[0]
    multiply = partial(xla.product, problem)

    def advance(w: Weights, given: list[Array], state: State) -> State:
        from_x, *offset = (array.astype(state[0].dtype) for array in given)
        from_h = sum(offset, multiply(state[-1], w.w_hh) + w.b_hh[None])
        new = xla.step(problem, from_x + w.b_ih[None], from_h, state[:-1])
        return *new, new[0] if w.w_hr is None else multiply(new[0], w.w_hr)

    first = *projection.unprojected(weights, inputs.state), inputs.state[0]
    y, state = xla.sweep(problem, advance, weights, [shares, *inputs.offsets[1:]], first, *indices)
    return y.reshape(*shares.shape[:3], -1), state[:-1]


def _shapes(
    problem: Problem, weights: Weights, inputs: Inputs, indices: _Indices
) -> tuple[tuple[Shaped, State], _Residuals[Shaped]]:
    shares, unprojected, dtype = inputs.offsets[0], inputs.state[-1], problem.dtype
    y = ShapeDtypeStruct((*shares.shape[:-1], unprojected.shape[-1]), dtype)
    carries = ShapeDtypeStruct((*y.shape[:-1], 2, y.shape[-1]), jnp.float16 if dtype.itemsize == 2 else dtype)
    return (y, (unprojected,) * len(inputs.state)), _Residuals(shares, carries if problem.cell.is_gated else None)


def _run(
    sweep: Sweep,
    origins: Origins,
    indices: _Indices,
    state: State,
    *,
    input: Array,
    output: cuda.Output,
    h_share: cuda.Output | None = None,
    slopes: Array | cuda.Output | None,
    carries: Array | cuda.Output | None,
) -> Written:
    (lengths, clear), weights = indices, origins.weights
    h, c = state if len(state) == 2 else (state[0], None)
    arrays = Arrays(
        lengths=lengths if sweep.problem.ragged else None,
        clear=None if clear is None else clear.astype(jnp.int32),
        w_hh=projection.folded(sweep.problem, weights),
        b_ih=None if sweep.backward else weights.b_ih,
        b_hh=None if sweep.backward else weights.b_hh,
        input=input,
        output=output,
        h_share=h_share,
        slopes=slopes,
        carries=carries,
        h0=h,
        c0=c,
        h1=cuda.Output.like(h),
        c1=None if c is None else cuda.Output.like(c),
    )
    return choice.best(sweep).launch(arrays, origins)


def _forward(
    problem: Problem, weights: Weights, inputs: Inputs, indices: _Indices, save: bool
) -> tuple[_Outputs, _Residuals[Array]]:
    groups, batch, _, features = inputs.x.shape
    (y, _), saved = _shapes(problem, weights, inputs, indices)
    shares = jnp.einsum("gbti,gdni->gbtdn", inputs.x, weights.w_ih, precision=problem.precision)
    if weights.w_hr is not None:
        shares = projection.add_first_h(problem, weights.w_hh, inputs.state[0], shares, *indices)
    done = _run(
        Sweep(problem, groups, batch, features, backward=False, trains=save),
        Origins(inputs.x, weights),
        indices,
        projection.unprojected(weights, inputs.state),
        input=shares,
        output=cuda.Output.like(y),
        slopes=cuda.Output.like(shares, over=shares) if save else None,
        carries=cuda.Output.like(saved.carries) if save and saved.carries is not None else None,
    )
    return (done.output, done.state), _Residuals(done.slopes, done.carries)


def _backward(
    problem: Problem,
    weights: Weights,
    inputs: Inputs,
    indices: _Indices,
    saved: _Residuals[Array],
    cotangents: _Outputs,
) -> tuple[None, Inputs]:
    (groups, batch, _, features), (dy, d_final), shares = inputs.x.shape, cotangents, inputs.offsets[0]
    done = _run(
        Sweep(problem, groups, batch, features, backward=True),
        Origins(inputs.x, weights),
        indices,
        d_final,
        input=dy,
        output=cuda.Output.like(shares, over=saved.slopes),
        h_share=cuda.Output.like(shares) if problem.cell.splits_last_gate else None,
        slopes=saved.slopes,
        carries=saved.carries,
    )
    dx = jnp.einsum("gbtdn,gdni->gbti", done.output, weights.w_ih, precision=problem.precision)
    if weights.w_hr is not None:
        done = done._replace(h1=projection.first_h_gradient(problem, weights.w_hh, done.output, *indices))
    return None, Inputs(dx, done.state, tuple(d for d in (done.output, done.h_share) if d is not None))


def _weight_gradient(
    problem: Problem, weights: Weights, inputs: Inputs, indices: _Indices, outputs: _Outputs, d_inputs: Inputs
) -> Weights:
    (first_h, *_), (y, _) = inputs.state, outputs
    return gradients.of_weights(problem, weights, inputs.x, first_h, y, d_inputs.offsets, *indices)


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
