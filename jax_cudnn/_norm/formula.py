"""The parameters that both families of kernels take. `kernels/formula.cuh` declares them."""

import math
from typing import Any, NamedTuple

import jax
import numpy as np
from jax import Array

from jax_cudnn._core import numerics
from jax_cudnn._cuda import Output
from jax_cudnn._norm import xla
from jax_cudnn._norm.problem import Problem
from jax_cudnn._norm.taps import Taps

Struct = dict[str, Any]  # A kernel's parameter, by field.
Written = dict[Any, Any]  # The array of each `Output`.


class Axis(NamedTuple):
    """An axis, along which the window reaches `back <= ahead < length` places each way."""

    length: int = 1
    back: int = 0
    ahead: int = 0
    weights: tuple[float, ...] | None = None  # None is all ones.

    @property
    def own_share(self) -> float:
        """How much of the window's weight is at its own place."""
        if self.weights is None:
            return 1 / (self.back + 1 + self.ahead)
        return self.weights[self.back] and self.weights[self.back] / sum(self.weights)

    def struct(self) -> Struct:
        return {name: np.int64(getattr(self, name)) for name in ("length", "back", "ahead")}


def window_axes(problem: Problem) -> list[Axis]:
    along = (Taps.along(problem, axis) for axis in problem.axes)
    return [Axis(problem.example[taps.axis - 1], taps.back, taps.ahead, taps.weights) for taps in along]


class Forward(NamedTuple):
    x: Array
    means: Array | None
    y: Output | None
    squares: Output | None


class Backward(NamedTuple):
    x: Array
    means: Array | None
    squares: Array
    dy: Array
    dx: Output | None
    dmeans: Output | None
    terms: Output | None = None
    term_count: np.int64 = np.int64(0)


def sums_like(x: Array) -> Output:
    return Output(x.shape, numerics.accumulator(x.dtype))


def formulas(problem: Problem, x: Array, constants: Array | None) -> tuple[Struct, Struct]:
    """`Formula` and `Varying`. Each of the groups in `constants [G, C, 3]` has an equal part of the batch."""
    wide, scale, beta = np.dtype(numerics.accumulator(x.dtype)), problem.scale, problem.beta
    numbers = {"scale": scale, "beta": beta, "k": problem.k, "pull_scale": 2 * scale * beta}
    groups, (_, *places, inner) = 1 if constants is None else len(constants), problem.folded(x.shape)
    digit = lambda stride, count: {"stride": np.int64(stride), "count": np.int64(count)}
    varying = {
        "constants": constants,
        "boosts": xla.boosts(problem, jax.ShapeDtypeStruct(x.shape, wide)) if problem.renormalize else None,
        "group": digit(x.size // groups, groups),
        "channel": digit(math.prod(x.shape[problem.channel_axis + 1 :]), x.shape[problem.channel_axis]),
        "place": digit(inner, math.prod(places)),
    }
    return {name: wide.type(number) for name, number in numbers.items()}, varying
