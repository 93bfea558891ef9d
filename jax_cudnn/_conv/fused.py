"""The data gradient in one of our three kernels: `boxes`, `phases` or `direct`. Its gradients are cuDNN's."""

import dataclasses

import numpy as np
from jax import Array

from jax_cudnn import _cuda as cuda
from jax_cudnn._conv import boxes, cells, cudnn, direct, phases, rule
from jax_cudnn._conv.layouts import DATA, KERNEL, transposing
from jax_cudnn._conv.plan import Plan
from jax_cudnn._conv.primitives import MOST_ROWS, Passes
from jax_cudnn._conv.problem import Problem
from jax_cudnn._core.dispatch import Implementation


def plan(problem: Problem, gpu: cuda.Gpu) -> Plan:
    """Plans for the first kernel that suits. `problem.batch` must be the real one."""
    if boxes.suits(problem, gpu):
        return boxes.plan(problem, gpu)
    return phases.plan(problem, gpu) if phases.suits(problem, gpu) else direct.plan(problem)


@transposing((KERNEL, DATA), DATA)
def _data_grad(given: Problem, kernel: Array, y: Array) -> Array:
    planned = plan(dataclasses.replace(given, batch=len(y)), cuda.target())
    problem = planned.problem
    channels, features = problem.channels // problem.groups, problem.features // problem.groups
    y = y.reshape(len(y), *problem.out, problem.groups, -1)
    kernel = kernel.reshape(*problem.window, channels, problem.groups, -1)
    arrays = {"dy": cells.round_up(y, -1, features), "kernel": cells.round_up(kernel, -1, features)}
    dx = cuda.Output((len(y), *problem.size, problem.groups, channels), y.dtype)
    sizes = {"groups": problem.groups, "channels": channels, "features": features}
    params = {"batch": np.int64(len(y)), "axes": problem.axes, **sizes, **arrays, "dx": dx}
    tensor_maps = {name: cuda.TensorMap(arrays[name], *view) for name, view in planned.views.items()}
    x = cuda.launch(planned.header, planned.kernel, planned.grid, params, tensor_maps | planned.layout)[dx]
    return x.reshape(len(y), *given.size, given.channels)


def _has_cells(problem: Problem) -> bool:
    """Cells are padded, which must not be what makes a row too large for most of cuDNN's engines."""
    return rule.suits_cells(problem) and (cudnn.fits(cells.over_cells(problem)) or not cudnn.fits(problem))


@transposing((DATA, KERNEL), DATA)
def _forward(problem: Problem, x: Array, kernel: Array) -> Array:
    return (cells if _has_cells(problem) else cudnn).forward(problem, x, kernel)


@transposing((DATA, DATA), KERNEL)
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
IMPLEMENTATION = Implementation(
    _PASSES.data_grad, _declines, rule.why_not_fused, lacks=cuda.obstacle, gradients_call_cudnn=True
)
