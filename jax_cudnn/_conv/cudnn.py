"""The three passes in cuDNN, which wants symmetric padding, two or three spatial axes, and `[K, *window, C/groups]`."""

import dataclasses
import math
import os
from collections.abc import Iterator

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jax_cudnn import _cuda as cuda
from jax_cudnn._conv import layouts
from jax_cudnn._conv.forms import pad
from jax_cudnn._conv.primitives import Passes
from jax_cudnn._conv.problem import Axis, Problem
from jax_cudnn._core import extension, numerics
from jax_cudnn._core.dispatch import Implementation

MOST_ELEMENTS = 2**31 - 1  # In one call: few engines take more.
_SPARE_BYTES, _MOST_COPIED_BYTES = 32 * 2**20, 224 * 2**20


@layouts.DATA_GRAD.in_layout
def data_grad(problem: Problem, kernel: Array, y: Array) -> Array:
    added = [margins(axis) for axis in problem.axes]
    size = [axis.size + sum(margin) for axis, margin in zip(problem.axes, added)]
    kernel = jnp.moveaxis(kernel, -1, 0)
    pieces = [
        _call("data_grad", problem, kernel, part, (len(part), *size, problem.channels))
        for (part,) in _split_batch(problem, y)
    ]
    return pad(jnp.concatenate(pieces), [(-before, -after) for before, after in added])


@layouts.FORWARD.in_layout
def forward(problem: Problem, x: Array, kernel: Array) -> Array:
    x, kernel = pad(x, [margins(axis) for axis in problem.axes]), jnp.moveaxis(kernel, -1, 0)
    pieces = [
        _call("forward", problem, part, kernel, (len(part), *problem.out, problem.features))
        for (part,) in _split_batch(problem, x)
    ]
    return jnp.concatenate(pieces)


@layouts.FILTER_GRAD.in_layout
def filter_grad(problem: Problem, x: Array, y: Array) -> Array:
    x = pad(x, [margins(axis) for axis in problem.axes])
    shape = (problem.features, *problem.window, problem.channels // problem.groups)
    pieces = [_call("filter_grad", problem, xs, ys, shape) for xs, ys in _split_batch(problem, x, y)]
    total = pieces[0] if len(pieces) == 1 else jnp.stack(pieces).sum(0, numerics.accumulator(x.dtype)).astype(x.dtype)
    return jnp.moveaxis(total, 0, -1)


def _padding(axis: Axis) -> int:
    """The padding that cuDNN applies to both ends."""
    return max(0, min(axis.low, axis.high + axis.stride - 1, axis.reach - 1))


def margins(axis: Axis) -> tuple[int, int]:
    """What must be added to the ends of `x` beforehand, or cropped if negative. Zero for symmetric padding."""
    shortfall = axis.high - _padding(axis)
    return axis.low - _padding(axis), max(shortfall, min(0, shortfall + axis.stride - 1))


def _row_elements(problem: Problem) -> int:
    size = math.prod(axis.size + sum(margins(axis)) for axis in problem.axes)
    return max(size * problem.channels, math.prod(problem.out) * problem.features)


def _split_batch(problem: Problem, *arrays: Array) -> Iterator[list[Array]]:
    rows = max(1, MOST_ELEMENTS // _row_elements(problem))
    for start in range(0, len(arrays[0]), rows):
        yield [a[start : start + rows] for a in arrays]


def _call(name: str, problem: Problem, first: Array, second: Array, shape: tuple[int, ...]) -> Array:
    if reason := extension.cudnn_obstacle():  # "fused" needs cuDNN only once it is differentiated.
        raise NotImplementedError(f"a convolution's gradients call cuDNN, which cannot run them: {reason}")
    if first.dtype == jnp.bfloat16 and cuda.target().capability < (8, 0):  # There cuDNN has no bfloat16.
        return _call(name, problem, first.astype(jnp.float32), second.astype(jnp.float32), shape).astype(first.dtype)
    axes = problem.with_axes(2)
    widen = lambda shape: (shape[0], *[1] * (len(axes) - len(problem.axes)), *shape[1:])
    workspace = jax.ShapeDtypeStruct(
        (_workspace_bytes(problem, len(first if name == "forward" else second)),), np.uint8
    )
    call = jax.ffi.ffi_call(f"jax_cudnn_conv_{name}", (jax.ShapeDtypeStruct(widen(shape), first.dtype), workspace))
    result, _ = call(
        first.reshape(widen(first.shape)),
        second.reshape(widen(second.shape)),
        strides=np.array([axis.stride for axis in axes], np.int64),
        padding=np.array([_padding(axis) for axis in axes], np.int64),
        dilation=np.array([axis.dilation for axis in axes], np.int64),
        tf32=problem.tensor_cores,
        autotune=may_autotune(),
    )
    return result.reshape(shape)


def _workspace_bytes(problem: Problem, batch: int) -> int:
    """Engines keep partial sums there, and copies of the arrays. All make those for channels that they must pad."""
    each = 1 if problem.is_depthwise else problem.groups
    channels, features = (cuda.round_up(count, 8 * each) for count in (problem.channels, problem.features))
    copies = dataclasses.replace(problem, batch=batch, channels=channels, features=features).all_bytes
    needs_padding = (channels, features) != (problem.channels, problem.features)
    return _SPARE_BYTES + (copies if needs_padding else min(copies, _MOST_COPIED_BYTES))


def may_autotune() -> bool:
    """Whether timings may choose among engines, which round differently."""
    value = os.environ.get("JAX_CUDNN_AUTOTUNE", "1")
    if value not in ("0", "1"):
        raise ValueError(f"the environment variable JAX_CUDNN_AUTOTUNE is {value!r}; expected '0' or '1'")
    return value == "1"


def fits(problem: Problem) -> bool:
    return max(_row_elements(problem), problem.kernel_elements) <= MOST_ELEMENTS


def declines(problem: Problem) -> str | None:
    return None if fits(problem) else "the kernel and each row of the batch must have fewer than 2**31 elements"


def _is_slower(problem: Problem) -> str | None:
    """With a stride or a third axis, XLA's gradients are many times slower."""
    return None if problem.phases > 1 or len(problem.axes) == 3 else "it is no faster than XLA without a stride"


_PASSES = Passes("conv_cudnn", declines, data_grad=data_grad, forward=forward, filter_grad=filter_grad)
IMPLEMENTATION = Implementation(_PASSES.data_grad, declines, _is_slower)
