"""The three passes in cuDNN, which wants symmetric padding, two or three spatial axes, and `[K, *window, C/groups]`."""

import math
import os
from collections.abc import Iterator

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jax_cudnn import _cuda as cuda
from jax_cudnn._conv import rule
from jax_cudnn._conv.forms import pad
from jax_cudnn._conv.layouts import DATA, KERNEL, transposing
from jax_cudnn._conv.primitives import Passes
from jax_cudnn._conv.problem import Axis, Problem
from jax_cudnn._core import checks, extension
from jax_cudnn._core.dispatch import Implementation

MOST_ELEMENTS = 2**31 - 1  # In one call: few engines take more.


@transposing((KERNEL, DATA), DATA)
def data_grad(problem: Problem, kernel: Array, y: Array) -> Array:
    margins = [_margins(axis) for axis in problem.axes]
    size = [axis.size + sum(margin) for axis, margin in zip(problem.axes, margins)]
    kernel = jnp.moveaxis(kernel, -1, 0)
    pieces = [
        _call("data_grad", problem, kernel, part, (len(part), *size, problem.channels))
        for (part,) in _split_batch(problem, y)
    ]
    return pad(jnp.concatenate(pieces), [(-before, -after) for before, after in margins])


@transposing((DATA, KERNEL), DATA)
def forward(problem: Problem, x: Array, kernel: Array) -> Array:
    x, kernel = pad(x, [_margins(axis) for axis in problem.axes]), jnp.moveaxis(kernel, -1, 0)
    pieces = [
        _call("forward", problem, part, kernel, (len(part), *problem.out, problem.features))
        for (part,) in _split_batch(problem, x)
    ]
    return jnp.concatenate(pieces)


@transposing((DATA, DATA), KERNEL)
def filter_grad(problem: Problem, x: Array, y: Array) -> Array:
    x = pad(x, [_margins(axis) for axis in problem.axes])
    shape = (problem.features, *problem.window, problem.channels // problem.groups)
    pieces = [_call("filter_grad", problem, xs, ys, shape) for xs, ys in _split_batch(problem, x, y)]
    total = pieces[0] if len(pieces) == 1 else jnp.stack(pieces).sum(0, checks.accumulator(x.dtype)).astype(x.dtype)
    return jnp.moveaxis(total, 0, -1)


def _padding(axis: Axis) -> int:
    """The padding that cuDNN applies to both ends."""
    return max(0, min(axis.low, axis.high + axis.stride - 1, axis.reach - 1))


def _margins(axis: Axis) -> tuple[int, int]:
    """What must be added to the ends of `x` beforehand, or cropped if negative. Zero for symmetric padding."""
    shortfall = axis.high - _padding(axis)
    return axis.low - _padding(axis), max(shortfall, min(0, shortfall + axis.stride - 1))


def _row_elements(problem: Problem) -> int:
    size = math.prod(axis.size + sum(_margins(axis)) for axis in problem.axes)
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
    result = jax.ffi.ffi_call(f"jax_cudnn_conv_{name}", jax.ShapeDtypeStruct(widen(shape), first.dtype))(
        first.reshape(widen(first.shape)),
        second.reshape(widen(second.shape)),
        strides=np.array([axis.stride for axis in axes], np.int64),
        padding=np.array([_padding(axis) for axis in axes], np.int64),
        dilation=np.array([axis.dilation for axis in axes], np.int64),
        tf32=problem.tensor_cores,
        autotune=_autotune(),
    )
    return result.reshape(shape)


def _autotune() -> bool:
    value = os.environ.get("JAX_CUDNN_AUTOTUNE", "1")
    if value not in ("0", "1"):
        raise ValueError(f"the environment variable JAX_CUDNN_AUTOTUNE is {value!r}; expected '0' or '1'")
    return value == "1"


def fits(problem: Problem) -> bool:
    return max(_row_elements(problem), problem.kernel_elements) <= MOST_ELEMENTS


def declines(problem: Problem) -> str | None:
    return None if fits(problem) else "the kernel and each row of the batch must have fewer than 2**31 elements"


_PASSES = Passes("conv_cudnn", declines, data_grad=data_grad, forward=forward, filter_grad=filter_grad)
IMPLEMENTATION = Implementation(_PASSES.data_grad, declines, rule.why_not_cudnn)
