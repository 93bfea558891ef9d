"""All three passes, each in the way that `choice.py` finds quickest for the arrays at hand."""

import dataclasses

from jax import Array

from jax_cudnn import _cuda as cuda
from jax_cudnn._conv import choice, cudnn, rule
from jax_cudnn._conv.primitives import MOST_ROWS, Passes
from jax_cudnn._conv.problem import Problem
from jax_cudnn._core.dispatch import Implementation


def _data_grad(given: Problem, kernel: Array, y: Array) -> Array:
    problem = dataclasses.replace(given, batch=len(y))
    return choice.data_grad(problem, cuda.target()).run(problem, kernel, y)


def _forward(given: Problem, x: Array, kernel: Array) -> Array:
    problem = dataclasses.replace(given, batch=len(x))
    return choice.gradients(problem, cuda.target()).forward.run(problem, x, kernel)


def _filter_grad(given: Problem, x: Array, y: Array) -> Array:
    problem = dataclasses.replace(given, batch=len(x))
    return choice.gradients(problem, cuda.target()).filter_grad.run(problem, x, y)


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
