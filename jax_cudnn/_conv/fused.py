"""The data gradient in our own kernels, which `cpp/conv/kernels.h` lists. Its gradients are cuDNN's."""

import jax
import numpy as np
from jax import Array

from jax_cudnn._conv import cells, cudnn, rule
from jax_cudnn._conv.primitives import MOST_ROWS, Passes
from jax_cudnn._conv.problem import Problem
from jax_cudnn._core.dispatch import Implementation

_DIRECT, _PHASES, _BOXES = range(3)  # Method, in cpp/conv/fused.cc


def _data_grad(given: Problem, kernel: Array, y: Array) -> Array:
    method = _BOXES if given.suits_boxes else _PHASES if given.suits_phases else _DIRECT
    problem = given.merged() if method == _BOXES else given
    size, out, window, strides, dilation, low = zip(*problem.with_axes(3))
    channels = problem.channels // problem.groups
    y, kernel = y.reshape(len(y), *out, problem.groups, -1), kernel.reshape(*window, channels, problem.groups, -1)
    if method != _DIRECT:
        multiple = problem.vector * (8 if method == _BOXES and problem.groups > 1 else 1)
        y, kernel = (cells.round_up(a, -1, multiple) for a in (y, kernel))
    result = jax.ShapeDtypeStruct((len(y), *size, problem.groups, channels), y.dtype)
    x = jax.ffi.ffi_call("jax_cudnn_conv_fused", result)(
        y,
        kernel,
        strides=np.array(strides, np.int32),
        dilation=np.array(dilation, np.int32),
        low=np.array(low, np.int32),
        method=np.int32(method),
    )
    return x.reshape(len(y), *given.size, given.channels)


def _has_cells(problem: Problem) -> bool:
    """Cells are padded, which must not be what makes a row too large for most of cuDNN's engines."""
    return rule.suits_cells(problem) and (cudnn.fits(cells.over_cells(problem)) or not cudnn.fits(problem))


def _forward(problem: Problem, x: Array, kernel: Array) -> Array:
    return (cells if _has_cells(problem) else cudnn).forward(problem, x, kernel)


def _filter_grad(problem: Problem, x: Array, y: Array) -> Array:
    return (cells if _has_cells(problem) else cudnn).filter_grad(problem, x, y)


def _declines(problem: Problem) -> str | None:
    spans = (axis.size + abs(axis.low) + 256 * (axis.reach + axis.stride) + axis.out for axis in problem.axes)
    if max(spans) >= 2**31:
        return (
            "on each axis, the input, the result and 256 times the stride and the dilated window "
            "must together span fewer than 2**31 places"
        )
    if max(problem.kernel_elements, problem.columns) >= 2**31:
        return "the kernel, and the channels times the strides, must have fewer than 2**31 elements"
    if problem.batch > MOST_ROWS:
        return "the batch must have fewer than 2**30 rows"
    return None


_PASSES = Passes("conv_fused", cudnn.declines, data_grad=_data_grad, forward=_forward, filter_grad=_filter_grad)
IMPLEMENTATION = Implementation(_PASSES.data_grad, _declines, rule.why_not_fused, gradients_call_cudnn=True)
