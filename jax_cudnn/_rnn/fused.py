"""A recurrent layer through our kernels, which do only the serial part. `choice.py` picks them.

The input projection and the weights' gradients are large matrix products, and stay in XLA. For the kernels, a unit's
gates lie side by side: four for an LSTM, one for a plain RNN, and four for a GRU, whose n comes in two parts.
One part is x's and one h's, so each matrix has a gate of zeros. Its product, NaN if a factor is infinite, is ignored.
"""

from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, ShapeDtypeStruct, lax

from jax_cudnn import _cuda as cuda
from jax_cudnn._core.differentiable import Differentiable
from jax_cudnn._core.dispatch import Implementation
from jax_cudnn._rnn import choice, rule, xla
from jax_cudnn._rnn.cells import BY_OPERATION, State
from jax_cudnn._rnn.problem import Problem
from jax_cudnn._rnn.sweep import MAX_ROWS, MAX_STEPS, Arrays, Sweep
from jax_cudnn._rnn.weights import CellWeights

_ALIGNMENT = 8  # H is padded to a multiple of this. No unit reads the extra ones.


def _declines(problem: Problem) -> str | None:
    if problem.dtype == jnp.float64:
        return "it takes float16, bfloat16 and float32, not float64"
    if problem.steps > MAX_STEPS:
        return f"it takes at most {MAX_STEPS} steps, not {problem.steps}"
    if problem.batch > MAX_ROWS:
        return f"it takes at most {MAX_ROWS} rows, not {problem.batch}"
    if (capability := cuda.target().capability) < (8, 0):
        return "it needs compute capability 8.0, and this GPU has {}.{}".format(*capability)
    return None


def _pad(array: Array, axis: int, extra: int) -> Array:
    return jnp.pad(array, [(0, extra * (a == axis % array.ndim)) for a in range(array.ndim)]) if extra else array


def _interleave(problem: Problem, w: Array, gru_gap: int) -> Array:
    """Turns `[D, G*H, ...]` into `[D, padded H, gates, ...]`. A GRU gets zeros for its gate number `gru_gap`."""
    w = w.reshape(len(w), -1, problem.hidden, *w.shape[2:])
    if problem.cell.splits_last_gate:
        w = jnp.concatenate([_pad(w[:, :gru_gap], 1, 1), w[:, gru_gap:]], 1)
    w = w.swapaxes(1, 2)
    if extra := -problem.hidden % _ALIGNMENT:
        # Copies of a unit stay finite where it does. Zeros would make NaN of an infinite input, and it would spread.
        w = jnp.concatenate([w, *[lax.stop_gradient(w[:, -1:])] * extra], 1)
    return w


def _merge_gates(w: Array) -> Array:
    return w.reshape(w.shape[0], -1, *w.shape[3:])


def _layer(
    problem: Problem, weights: Any, x: Array, state: State, lengths: Array, clear: Array | None
) -> tuple[Array, State]:
    extra = -problem.hidden % _ALIGNMENT
    w_hr, weights = weights.w_hr, CellWeights(*weights[:2], *(b.astype(jnp.float32) for b in weights[2:4]))
    w_ih, w_hh, b_ih, b_hh = (_merge_gates(_interleave(problem, w, gap)) for w, gap in zip(weights, (3, 2, 3, 2)))
    projections = jnp.einsum("bti,dni->btdn", x, w_ih, precision=problem.precision)
    if w_hr is None:
        w_hh = _pad(w_hh, -1, extra)
    else:
        # The sweep's state is h before its projection. The given h has no such form, so it comes in with x.
        projections += _from_first_h(problem, w_hh, state[0], x.shape[1], lengths, clear)
        state = jnp.zeros_like(state[1]), state[1]
    serial = w_hh, b_ih + b_hh, None if w_hr is None else _pad(w_hr, -1, extra)
    state = tuple(_pad(s, -1, extra) for s in state)
    y, state = _SWEEPS[problem.cell.operation](problem, serial, (projections, state), (lengths, clear))
    y, state = y[..., : problem.hidden], tuple(s[..., : problem.hidden] for s in state)
    if w_hr is not None:
        y = jnp.einsum("btdh,dph->btdp", y, w_hr, precision=problem.precision)
        if problem.ragged:  # Padding stays 0 even under an infinite weight.
            y = jnp.where((jnp.arange(x.shape[1])[None] < lengths[:, None])[..., None, None], y, 0)
        state = xla.product(problem, state[0], w_hr, "bdh,dph->bdp"), state[1]
    return y.reshape(*x.shape[:2], -1), state


def _from_first_h(problem: Problem, w_hh: Array, h: Array, steps: int, lengths: Array, clear: Array | None) -> Array:
    """`[B, T, D, H*gates]`: the initial h's share of the gates, at the step where each direction starts."""
    starts = jnp.stack([lengths - 1 if reverse else jnp.zeros_like(lengths) for reverse in problem.reverses], -1)
    enters = jnp.arange(steps)[None, :, None] == starts[:, None]
    enters = enters if clear is None else enters & ~clear
    share = jnp.einsum("bdp,dnp->bdn", h.astype(w_hh.dtype), w_hh, precision=problem.precision)
    return jnp.where(enters[..., None], share[:, None], 0)


# The serial part: weights are (w_hh [D, H*gates, P], bias [D, H*gates], w_hr [D, P, H] or None), inputs are
# (projections [B, T, D, H*gates], state), indices are (lengths, clear), and outputs are (y [B, T, D, H], state).


def _reference(problem: Problem, weights: Any, inputs: Any, indices: Any) -> tuple[Array, State]:
    def advance(own: Any, projection: Array, state: State) -> State:
        w_hh, bias, w_hr = own
        h = state[0] if w_hr is None else xla.product(problem, state[0], w_hr)
        from_x, from_h = projection.astype(bias.dtype), xla.product(problem, h, w_hh)
        if problem.cell.splits_last_gate:  # x's gate of zeros still has a gradient, from which w_hh's is made.
            gate = jnp.arange(len(bias))[None] % 4
            from_x, from_h = jnp.where((gate == 3) & jnp.isnan(from_x), 0, from_x), jnp.where(gate == 2, 0, from_h)
        gates = from_x + bias[None] + from_h
        return problem.cell.step(jnp.unstack(gates.reshape(*state[0].shape, -1), axis=-1), state, problem.cell_clip)

    y, state = xla.sweep(problem, advance, weights, *inputs, *indices)
    return y.reshape(*y.shape[:2], len(problem.reverses), -1), state


def _shapes(problem: Problem, weights: Any, inputs: Any, indices: Any) -> tuple[Any, Any]:
    """The residuals are each step's derivatives: `Slopes`, in kernels/cells.cuh.

    Neither is written in padding. There the slopes keep the projections that they overwrite, and the carries hold any
    bits, so they are typed as integers, in which `jax.debug_nans` finds no NaN.
    """
    projections, state = inputs
    y = ShapeDtypeStruct((*projections.shape[:-1], state[0].shape[-1]), projections.dtype)
    carries = ShapeDtypeStruct((*y.shape, 2), jnp.int32 if y.dtype == jnp.float32 else jnp.int16)
    return (y, state), (ShapeDtypeStruct(projections.shape, y.dtype), carries if problem.cell.is_gated else None)


def _like(array: Any, over: Array | None = None) -> Any:
    return None if array is None else cuda.Output(array.shape, array.dtype, over)


def _words(indices: Any) -> list[Any]:
    return [None if a is None else a.astype(jnp.int32) for a in indices]


def _forward(problem: Problem, weights: Any, inputs: Any, indices: Any, save: bool) -> tuple[Any, Any]:
    (projections, state), (lengths, clear) = inputs, _words(indices)
    (y, _), (slopes, carries) = _shapes(problem, weights, inputs, indices)
    w_hh, bias, w_hr = weights
    h, c = state[0], (*state, None)[1]
    arrays = Arrays(
        lengths=lengths,
        clear=clear,
        weights=None,
        bias=bias,
        input=projections,
        output=_like(y),
        slopes=_like(slopes, over=projections) if save else None,
        carries=_like(carries) if save else None,
        h0=h,
        c0=c,
        h1=_like(h),
        c1=_like(c),
    )
    groups, batch = h.shape[:2]
    out = choice.best(Sweep(problem, groups, batch, backward=False, trains=save)).launch(arrays, w_hh, w_hr)
    final = (out[arrays.h1], out[arrays.c1])[: len(state)]
    return (out[arrays.output], final), (out[arrays.slopes], out[arrays.carries])


def _backward(problem: Problem, weights: Any, inputs: Any, indices: Any, residuals: Any, cotangents: Any) -> Any:
    (dy, d_state), (slopes, carries), (lengths, clear) = cotangents, residuals, _words(indices)
    dh, dc = d_state[0], (*d_state, None)[1]
    arrays = Arrays(
        lengths=lengths,
        clear=clear,
        weights=None,
        bias=None,
        input=dy,
        output=_like(slopes, over=slopes),
        slopes=slopes,
        carries=carries,
        h0=dh,
        c0=dc,
        h1=_like(dh),
        c1=_like(dc),
    )
    (w_hh, _, w_hr), (groups, batch) = weights, dh.shape[:2]
    out = choice.best(Sweep(problem, groups, batch, backward=True)).launch(arrays, w_hh, w_hr)
    return None, (out[arrays.output], (out[arrays.h1], out[arrays.c1])[: len(d_state)])


def _weight_gradient(problem: Problem, weights: Any, inputs: Any, indices: Any, outputs: Any, d_inputs: Any) -> Any:
    (lengths, clear), y = indices, outputs[0]
    first = inputs[1][0].astype(y.dtype)[:, None]
    step = jnp.arange(y.shape[1])[None, :, None]

    def entering(d: int, reverse: bool) -> Array:
        is_first = step + 1 >= lengths[:, None, None] if reverse else step == 0
        edges = (0, 0, 0), (-1, 1, 0) if reverse else (1, -1, 0), (0, 0, 0)
        return jnp.where(is_first, first[:, :, d], lax.pad(y[:, :, d], jnp.zeros((), y.dtype), edges))

    h = jnp.stack([entering(d, reverse) for d, reverse in enumerate(problem.reverses)], 2)
    h = h if clear is None else jnp.where(clear[..., None], 0, h)

    def gates(w_hh: Array, bias: Array, w_hr: Array | None) -> Array:
        projected = h if w_hr is None else jnp.einsum("btdh,dph->btdp", h, w_hr, precision=problem.precision)
        from_h = jnp.einsum("btdk,dnk->btdn", projected, w_hh, precision=problem.precision)
        return (from_h.astype(bias.dtype) + bias[None, None]).astype(y.dtype)

    return jax.vjp(gates, *weights)[1](d_inputs[0])


_native = partial(
    Differentiable,
    reference=_reference,
    shapes=_shapes,
    forward=_forward,
    backward=_backward,
    weight_gradient=_weight_gradient,
    takes=lambda problem, groups, rows: groups * rows <= MAX_ROWS,
)
_SWEEPS = {name: _native(name) for name in BY_OPERATION}
IMPLEMENTATION = Implementation(_layer, _declines, rule.why_not_fused, lacks=cuda.obstacle)
