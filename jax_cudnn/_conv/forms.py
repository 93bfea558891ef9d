"""The data gradient in plain JAX, in several forms that differ only in speed. `xla.py` chooses among them.

A *period* is one stride of `x` on every axis, and a *phase* is a place in a period. Tap `w` joins `dy[o]` to phase
`w*dilation % stride` of period `o + w*dilation // stride`. So work on periods never meets the stride's zeros:

    x       | 0 1 | 2 3 | 4 5 | 6 7 |      stride 2, window 4
    dy[0]   | a b | c d |
    dy[1]         | a b | c d |
    dy[2]               | a b | c d |

Every form but `channels_first` takes `dy` as `[N, *out, K]` and the kernel as `[*window, C/groups, K]`.
"""

import dataclasses
import functools
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.sharding import NamedSharding, PartitionSpec

from jax_cudnn._conv.problem import Axis, Problem
from jax_cudnn._core import numerics

_Piece = tuple[Any, Array, Any]  # A step of a loop over the window: its start, its weights, and `_is_real` or None.
AddAt = Callable[[Array, Array, Sequence[Array]], Array]  # (total, update, start) -> total


def dilated(problem: Problem, dy: Array, kernel: Array, swap: bool = False) -> Array:
    """The definition: spread `dy` out by the stride, and slide the reversed kernel over it."""
    axes, rank = problem.axes, len(problem.axes)
    if problem.groups > 1:  # [*window, C/groups, K] becomes [*window, C, K/groups].
        by_group = kernel.reshape(*kernel.shape[:-1], problem.groups, -1)
        kernel = by_group.swapaxes(-2, -3).reshape(*problem.window, problem.channels, -1)
    spatial = "DHW"[-rank:]
    # XLA's CPU convolution can read out of bounds if its padding is negative, here or in a derivative.
    within = lambda crop, axis: jax.core.min_dim(jax.core.max_dim(crop, 0), axis.reach - 1)
    crops = [(within(axis.low, axis), within(axis.high, axis)) for axis in axes]
    dx = lax.conv_general_dilated(
        dy,
        jnp.flip(kernel.mT if swap else kernel, range(rank)),
        window_strides=(1,) * rank,
        padding=[(axis.reach - 1 - low, axis.reach - 1 - high) for axis, (low, high) in zip(axes, crops)],
        lhs_dilation=[axis.stride for axis in axes],
        rhs_dilation=[axis.dilation for axis in axes],
        dimension_numbers=(f"N{spatial}C", spatial + ("IO" if swap else "OI"), f"N{spatial}C"),
        feature_group_count=problem.groups,
        precision=problem.precision,
    )
    return pad(dx, [(low - axis.low, high - axis.high) for axis, (low, high) in zip(axes, crops)])


def swapped(problem: Problem, dy: Array, kernel: Array) -> Array:
    """The definition with the kernel's features before its channels. Inside a loop, a CPU is fast only that way."""
    return dilated(problem, dy, kernel, swap=True)


def zero_padded(problem: Problem, dy: Array, kernel: Array) -> Array:
    """The definition with the stride's zeros written out, behind a barrier that keeps XLA from folding them back."""
    spread = lax.pad(dy, dy.dtype.type(0), [(0, 0, 0), *((0, 0, axis.stride - 1) for axis in problem.axes), (0, 0, 0)])
    axes = tuple(axis._replace(out=out, stride=1) for axis, out in zip(problem.axes, spread.shape[1:]))
    return dilated(dataclasses.replace(problem, axes=axes), lax.optimization_barrier(spread), kernel)


def covers_periods(problem: Problem) -> bool:
    """Whether the window covers whole periods, but for its last on each axis."""
    return all(axis.stride == 1 or (axis.dilation == 1 and axis.window >= axis.stride) for axis in problem.axes)


def fills_periods(problem: Problem) -> bool:
    """Whether it covers the last ones too."""
    return covers_periods(problem) and all(axis.window % axis.stride == 0 for axis in problem.axes)


def subpixel(problem: Problem, dy: Array, kernel: Array) -> Array:
    """For one group that `fills_periods`: a convolution of stride 1, from `dy` to periods whose phases are channels."""
    axes = tuple(Axis(_periods(axis), axis.out, axis.taps, 1, axis.dilation, 0) for axis in problem.axes)
    over_periods = dataclasses.replace(problem, axes=axes, channels=problem.columns)
    kernel = _by_period(problem, kernel).reshape(*over_periods.window, problem.columns, problem.features)
    return _from_periods(problem, swapped(over_periods, dy, kernel))


def gathered(problem: Problem, dy: Array, kernel: Array) -> Array:
    """For a depthwise layer that `covers_periods`, and few: one sum, written out, which XLA computes in one pass."""
    axes, wide = problem.axes, numerics.accumulator(dy.dtype)
    margins = [_periods(axis) - axis.out for axis in axes]
    padded = pad(dy, [(margin, margin) for margin in margins])
    # All factors broadcast to [N, periods, stride, periods, stride, ..., C].
    phases = 1, *(n for axis in axes for n in (1, axis.stride)), -1

    def term(offset: np.ndarray, weight: Array, is_real: np.ndarray) -> Array:
        places = (slice(first, first + _periods(axis)) for first, axis in zip((margins - offset).tolist(), axes))
        shifted = lax.expand_dims(padded[:, *places], range(2, 2 * len(axes) + 1, 2))
        product = shifted.astype(wide) * weight.reshape(phases).astype(wide)
        return product if is_real.all() else jnp.where(is_real.reshape(phases), product, 0)

    total = functools.reduce(
        jnp.add, map(term, _period_offsets(problem), _by_period(problem, kernel), _is_real(problem))
    )
    return _from_phases(problem, total.astype(dy.dtype))


def add_in_place(total: Array, update: Array, start: Sequence[Array]) -> Array:
    return lax.dynamic_update_slice(total, lax.dynamic_slice(total, start, update.shape) + update, start)


def add_padded(total: Array, update: Array, start: Sequence[Array]) -> Array:
    """Slower than `add_in_place`, but its transpose is faster: just a slice."""
    return total + lax.dynamic_update_slice(jnp.zeros_like(total), update, start)


def overlap_add(problem: Problem, dy: Array, kernel: Array, add: AddAt = add_in_place) -> Array:
    """A loop over the window that multiplies `dy` by a period of the kernel, or a tap, and adds that in its place."""
    offsets, phases, pieces, is_real = _pieces(problem, kernel)
    starts = np.column_stack([0 * phases, offsets, phases, 0 * phases]).astype(np.int32)

    def step(total: Array, now: _Piece) -> tuple[Array, None]:
        start, piece, is_real = now
        product = _product(problem, dy, piece)
        if is_real is not None:
            product = jnp.where(lax.broadcast(is_real[:, None], (1,) * (dy.ndim - 1)), product, 0)
        return add(total, product, list(start)), None

    first = _product(problem, dy, pieces[0])
    if first.shape[-2] == problem.phases and len(starts) == 1:
        return _from_periods(problem, first.astype(dy.dtype))
    room = [(0, 0), *((0, _periods(axis) - axis.out) for axis in problem.axes), (0, problem.phases - first.shape[-2])]
    total, _ = lax.scan(step, jnp.pad(jnp.zeros_like(first), [*room, (0, 0)]), (starts, pieces, is_real))
    return _from_periods(problem, total.astype(dy.dtype))


def by_example(problem: Problem, dy: Array, kernel: Array) -> Array:
    """`overlap_add` an example at a time, so that its periods are still in the cache when they are laid out."""
    return lax.map(lambda example: overlap_add(problem, example[None], kernel)[0], dy)


def channels_first(problem: Problem, dy: Array, kernel: Array) -> Array:
    """`by_example` for one group with channels first, where neither it nor its gradients transpose the data."""
    wide = numerics.accumulator(dy.dtype)  # Widened outside the loops, so that the gradients are summed in it too.
    offsets, phases, pieces, is_real = _pieces(problem, jnp.moveaxis(kernel.astype(wide), (0, 1), (-1, -2)))
    starts = np.column_stack([phases, 0 * phases, offsets]).astype(np.int32)

    def example(dy: Array) -> Array:
        def step(total: Array, now: _Piece) -> tuple[Array, None]:
            start, piece, is_real = now
            product = jnp.matmul(piece.reshape(-1, problem.features), dy, precision=problem.precision)
            product = product.reshape(-1, problem.channels, *problem.out)
            if is_real is not None:
                product = jnp.where(lax.expand_dims(is_real, range(1, product.ndim)), product, 0)
            return add_padded(total, product, list(start)), None

        zeros = jnp.zeros((problem.phases, problem.channels, *map(_periods, problem.axes)), wide)
        total, _ = lax.scan(step, zeros, (starts, pieces, is_real))
        # The channels stand for a batch of examples with one each.
        return _from_periods(dataclasses.replace(problem, channels=1), jnp.moveaxis(total, 0, -1))[..., 0]

    return lax.map(example, lax.collapse(dy.astype(wide), 2)).astype(dy.dtype)


def _pieces(problem: Problem, kernel: Array) -> tuple[np.ndarray, np.ndarray, Array, np.ndarray | None]:
    """Cuts the kernel into periods or taps. Returns their offsets in periods, first phases, weights and `_is_real`."""
    is_real = None
    if _goes_by_period(problem):
        offsets, pieces = _period_offsets(problem), _by_period(problem, kernel)
        phases, is_real = np.zeros(len(offsets), int), None if fills_periods(problem) else _is_real(problem)
    else:
        strides = [axis.stride for axis in problem.axes]
        offsets, places = np.divmod(_grid(problem.window) * [axis.dilation for axis in problem.axes], strides)
        phases, pieces = np.ravel_multi_index(tuple(places.T), strides), kernel.reshape(-1, 1, *kernel.shape[-2:])
    return offsets, phases, pieces, is_real


def _goes_by_period(problem: Problem) -> bool:
    """Periods make fewer and wider products than taps. To fill them with zeros pays only where a tap's are narrow."""
    is_narrow = problem.channels < (8 if problem.channels_first else 64) * problem.groups
    return not problem.is_depthwise and (fills_periods(problem) or (is_narrow and covers_periods(problem)))


def _product(problem: Problem, dy: Array, piece: Array) -> Array:
    """`[N, *out, K]` and `[phases, C/groups, K]` give `[N, *out, phases, C]`, in at least float32."""
    wide = numerics.accumulator(dy.dtype)
    if problem.is_depthwise:
        return dy.astype(wide)[..., None, :] * lax.expand_dims(piece[:, 0].astype(wide), range(dy.ndim - 1))
    multiply = functools.partial(jnp.einsum, precision=problem.precision, preferred_element_type=wide)
    rows = _reshape(dy, -1, problem.features)  # On a CPU, a sum over several axes takes twice as long as over one.
    if problem.groups == 1:
        product = multiply("nk,ck->nc", rows, piece.reshape(-1, problem.features))
    else:
        product = multiply("ngk,pcgk->npgc", *(a.reshape(*a.shape[:-1], problem.groups, -1) for a in (rows, piece)))
    return _reshape(product, *dy.shape[:-1], len(piece), problem.channels)


def _periods(axis: Axis) -> int:
    """How many the windows reach, before the padding is cropped."""
    return axis.out + (axis.reach - 1) // axis.stride


def _grid(shape: Sequence[int]) -> np.ndarray:
    """Every index into this shape, as rows."""
    return np.indices(shape).reshape(len(shape), -1).T


def _period_offsets(problem: Problem) -> np.ndarray:
    """Where each piece of `_by_period` lies from the window's first period."""
    return _grid([axis.taps for axis in problem.axes]) * [axis.step for axis in problem.axes]


def _by_period(problem: Problem, kernel: Array) -> Array:
    """The kernel as `[the window's periods, phases, C/groups, K]`, with zeros to fill the last period on each axis."""
    rank, channels = len(problem.axes), kernel.shape[-2:]
    kernel = jnp.pad(kernel, [*((0, -axis.window % axis.stride) for axis in problem.axes), (0, 0), (0, 0)])
    kernel = kernel.reshape(*(n for axis in problem.axes for n in (axis.taps, axis.stride)), *channels)
    return jnp.moveaxis(kernel, range(0, 2 * rank, 2), range(rank)).reshape(-1, problem.phases, *channels)


def _is_real(problem: Problem) -> np.ndarray:
    """False for the zeros of `_by_period`. Their products are dropped, or a NaN would reach beyond its window."""
    strides = [axis.stride for axis in problem.axes]
    taps = _grid([axis.taps for axis in problem.axes])[:, None] * strides + _grid(strides)
    return (taps < problem.window).all(-1)


def _from_periods(problem: Problem, x: Array) -> Array:
    """Lays `[N, *periods, phases, C]` out as the result. The last two axes may be merged."""
    rank = len(problem.axes)
    x = _reshape(x, *x.shape[: 1 + rank], *(axis.stride for axis in problem.axes), problem.channels)
    return _from_phases(problem, jnp.moveaxis(x, range(1, 1 + rank), range(1, 2 * rank, 2)))


def _from_phases(problem: Problem, x: Array) -> Array:
    """Lays `[N, periods, stride, periods, stride, ..., C]` out as the result."""
    sizes = [_periods(axis) * axis.stride for axis in problem.axes]
    margins = [(-axis.low, axis.low + axis.size - size) for axis, size in zip(problem.axes, sizes)]
    return pad(_reshape(x, x.shape[0], *sizes, problem.channels), margins)


def _reshape(x: Array, *shape: int) -> Array:
    """Keeps the batch's explicit sharding, which JAX cannot infer where axes both split and merge."""
    placement = jax.typeof(x).sharding
    by_batch = NamedSharding(placement.mesh, PartitionSpec(placement.spec[0]))
    return jnp.reshape(x, shape, out_sharding=by_batch if placement.mesh.explicit_axes else None)


def pad(x: Array, margins: list[tuple[int, int]]) -> Array:
    """Pads or crops the spatial axes. It grows them first, as one end may be cropped by more than the whole axis."""
    for bound in (jax.core.max_dim, jax.core.min_dim):
        x = lax.pad(x, x.dtype.type(0), [(bound(a, 0), bound(b, 0), 0) for a, b in [(0, 0), *margins, (0, 0)]])
    return x
