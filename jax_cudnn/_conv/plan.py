"""What the plans of `boxes`, `phases` and `direct` share. Those kernels read channels last."""

import dataclasses
from typing import NamedTuple

import numpy as np
from jax import Array

from jax_cudnn import _cuda as cuda
from jax_cudnn._conv import layouts
from jax_cudnn._conv.layouts import Pass
from jax_cudnn._conv.problem import Problem


class View(NamedTuple):
    """How the tensor memory accelerator sees an array, innermost axis first."""

    shape: tuple[int, ...]
    box: tuple[int, ...]
    element_strides: tuple[int, ...] = ()


@dataclasses.dataclass(frozen=True)
class Plan:
    """One launch.

    Attributes:
      problem: As the kernel sees it, and as the arrays must be reshaped and padded.
      layout: The fields of the kernel's `Layout`, after the tensor maps.
      cycles: Its estimate.
      views: Of the operands that are read through tensor maps, by name.
    """

    problem: Problem
    header: str
    kernel: str
    grid: cuda.Grid
    layout: dict[str, object]
    cycles: float
    views: dict[str, View] = dataclasses.field(default_factory=dict)

    def run(self, kernel: Array, y: Array) -> Array:
        """Takes channels last, and gives `dx` as `[N, *size, groups, channels]` with three spatial axes."""
        problem = self.problem
        channels, features = problem.channels // problem.groups, problem.features // problem.groups
        y = y.reshape(len(y), *problem.out, problem.groups, -1)
        kernel = kernel.reshape(*problem.window, channels, problem.groups, -1)
        arrays = {"dy": cuda.pad(y, {-1: features}), "kernel": cuda.pad(kernel, {-1: features})}
        dx = cuda.Output((len(y), *problem.size, problem.groups, channels), y.dtype)
        sizes = {"groups": problem.groups, "channels": channels, "features": features}
        params = {"batch": np.int64(len(y)), "axes": problem.axes, **sizes, **arrays, "dx": dx}
        tensor_maps = {name: cuda.TensorMap(arrays[name], *view) for name, view in self.views.items()}
        return cuda.launch(self.header, self.kernel, self.grid, params, tensor_maps | self.layout)[dx]

    def data_grad(self) -> Pass:
        @layouts.DATA_GRAD.in_layout
        def run(problem: Problem, kernel: Array, y: Array) -> Array:
            return self.run(kernel, y).reshape(problem.x_shape(len(y)))

        return run

    def forward(self) -> Pass:
        """For a plan whose arrays have swapped roles."""

        @layouts.FORWARD.in_layout
        def run(problem: Problem, x: Array, kernel: Array) -> Array:
            kernel = kernel.reshape(*self.problem.window, -1, problem.groups, problem.features // problem.groups)
            return self.run(kernel.swapaxes(-1, -3), x).reshape(problem.y_shape(len(x)))

        return run


class Divisor(NamedTuple):
    """Lets a kernel divide by `value` with a multiplication and a shift (Granlund and Montgomery, 1994)."""

    value: np.uint32
    multiplier: np.uint32
    shift: np.uint32


def divisor(value: int) -> Divisor:
    shift = (value - 1).bit_length()
    return Divisor(np.uint32(value), np.uint32(((2**shift - value) << 32) // value + 1), np.uint32(shift))


def padded(problem: Problem, multiple: int = 1) -> Problem:
    """With three spatial axes, and each group's features rounded up to a multiple."""
    features = cuda.round_up(problem.features // problem.groups, multiple)
    return dataclasses.replace(problem, axes=problem.with_axes(3), features=problem.groups * features)
