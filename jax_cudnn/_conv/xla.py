"""The definition: spread `dy` out by the stride, and slide the reversed kernel over it."""

import functools
import math

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jax_cudnn._conv.problem import Problem
from jax_cudnn._core import checks


def data_grad(problem: Problem, dy: Array, kernel: Array) -> Array:
    axes, rank = problem.axes, len(problem.axes)
    if problem.groups > 1 and _may_be_partitioned(dy):
        return _tap_by_tap(problem, dy, kernel)
    if problem.groups > 1:  # [*window, C/groups, K] becomes [*window, C, K/groups].
        by_group = kernel.reshape(*kernel.shape[:-1], problem.groups, -1)
        kernel = by_group.swapaxes(-2, -3).reshape(*problem.window, problem.channels, -1)
    spatial = "DHW"[-rank:]
    # XLA's CPU convolution can read out of bounds if its padding is negative, here or in a derivative.
    within = lambda crop, axis: jax.core.min_dim(jax.core.max_dim(crop, 0), axis.reach - 1)
    crops = [(within(axis.low, axis), within(axis.high, axis)) for axis in axes]
    dx = lax.conv_general_dilated(
        dy,
        jnp.flip(kernel, range(rank)),
        window_strides=(1,) * rank,
        padding=[(axis.reach - 1 - low, axis.reach - 1 - high) for axis, (low, high) in zip(axes, crops)],
        lhs_dilation=[axis.stride for axis in axes],
        rhs_dilation=[axis.dilation for axis in axes],
        dimension_numbers=(f"N{spatial}C", f"{spatial}OI", f"N{spatial}C"),
        feature_group_count=problem.groups,
        precision=problem.precision,
    )
    return pad(dx, [(low - axis.low, high - axis.high) for axis, (low, high) in zip(axes, crops)])


def _may_be_partitioned(array: Array) -> bool:
    mesh = jax.typeof(array).sharding.mesh
    return math.prod(size for name, size in mesh.shape.items() if name not in mesh.manual_axes) > 1


def _tap_by_tap(problem: Problem, dy: Array, kernel: Array) -> Array:
    """The same as matrix products, since XLA gathers a sharded batch for any grouped convolution."""
    dy, kernel = (a.reshape(*a.shape[:-1], problem.groups, -1) for a in (dy, kernel))
    dtype = checks.accumulator(dy.dtype)

    def term(tap: tuple[int, ...]) -> Array:
        product = jnp.einsum(
            "...gk,cgk->...gc", dy, kernel[tap], precision=problem.precision, preferred_element_type=dtype
        )
        spread = [(w * a.dilation, a.reach - 1 - w * a.dilation, a.stride - 1) for w, a in zip(tap, problem.axes)]
        return lax.pad(product.reshape(*dy.shape[:-2], -1), dtype.type(0), [(0, 0, 0), *spread, (0, 0, 0)])

    full = functools.reduce(jnp.add, map(term, np.ndindex(problem.window)))
    return pad(full.astype(dy.dtype), [(-axis.low, -axis.high) for axis in problem.axes])


def pad(x: Array, margins: list[tuple[int, int]]) -> Array:
    """Pads or crops the spatial axes. It grows them first, as one end may be cropped by more than the whole axis."""
    for bound in (jax.core.max_dim, jax.core.min_dim):
        x = lax.pad(x, x.dtype.type(0), [(bound(a, 0), bound(b, 0), 0) for a, b in [(0, 0), *margins, (0, 0)]])
    return x
