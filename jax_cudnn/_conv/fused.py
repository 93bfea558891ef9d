"""The data gradient in our own two kernels, `cpp/conv/phases.cu` and `direct.cu`. Its gradients are cuDNN's."""

import jax
import numpy as np
from jax import Array

from jax_cudnn._conv import cells, cudnn, rule
from jax_cudnn._conv.primitives import Passes
from jax_cudnn._conv.problem import Problem
from jax_cudnn._core.dispatch import Implementation


def _data_grad(problem: Problem, kernel: Array, y: Array) -> Array:
    size, out, window, strides, dilation, low = zip(*problem.with_axes(3))
    channels = problem.channels // problem.groups
    y, kernel = y.reshape(len(y), *out, problem.groups, -1), kernel.reshape(*window, channels, problem.groups, -1)
    if problem.suits_phases:
        y, kernel = (cells.round_up(a, -1, problem.vector) for a in (y, kernel))
    result = jax.ShapeDtypeStruct((len(y), *size, problem.groups, channels), y.dtype)
    x = jax.ffi.ffi_call("jax_cudnn_conv_fused", result)(
        y,
        kernel,
        strides=np.array(strides, np.int32),
        dilation=np.array(dilation, np.int32),
        low=np.array(low, np.int32),
        tensor_cores=problem.suits_phases,
    )
    return x.reshape(len(y), *problem.size, problem.channels)


def _forward(problem: Problem, x: Array, kernel: Array) -> Array:
    return (cells if rule.suits_cells(problem) else cudnn).forward(problem, x, kernel)


def _filter_grad(problem: Problem, x: Array, y: Array) -> Array:
    return (cells if rule.suits_cells(problem) else cudnn).filter_grad(problem, x, y)


def _declines(problem: Problem) -> str | None:
    spans = (axis.size + abs(axis.low) + 16 * (axis.reach + axis.stride) + axis.out for axis in problem.axes)
    if max(*spans, problem.kernel_elements, problem.columns) >= 2**31:
        return "the kernel and each padded axis must have fewer than 2**31 elements"
    return None


_PASSES = Passes("conv_fused", data_grad=_data_grad, forward=_forward, filter_grad=_filter_grad)
IMPLEMENTATION = Implementation(_PASSES.data_grad, _declines, rule.why_not_fused)
