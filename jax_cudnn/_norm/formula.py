"""The parameters that both families of kernels take. `kernels/formula.cuh` declares them."""

import math
from collections.abc import Mapping
from typing import NamedTuple

import jax
import numpy as np
from jax import Array

from jax_cudnn._core import numerics
from jax_cudnn._cuda import Output
from jax_cudnn._norm import xla
from jax_cudnn._norm.problem import Problem
from jax_cudnn._norm.taps import Taps

Fields = Mapping[str, object]  # A kernel's parameter, by field.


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

    def fields(self) -> Fields:
        return {name: np.int64(getattr(self, name)) for name in ("length", "back", "ahead")}


def window_axes(problem: Problem) -> list[Axis]:
    along = (Taps.along(problem, axis) for axis in problem.axes)
    return [Axis(problem.example[taps.axis - 1], taps.back, taps.ahead, taps.weights) for taps in along]


class Forward(NamedTuple):
    """The arrays of the forward pass."""

    x: Array
    means: Array | None
    y: Output | None
    squares: Output | None


class Backward(NamedTuple):
    """The arrays of the backward pass."""

    x: Array
    means: Array | None
    squares: Array
    dy: Array
    dx: Output | None
    dmeans: Output | None
    terms: Output | None = None
    term_count: np.int64 = np.int64(0)


class Formulas(NamedTuple):
    """The formula's constants, as two parameters."""

    common: Fields  # The struct `Formula`.
    varying: Fields


def sums_like(x: Array) -> Output:
    return Output(x.shape, numerics.accumulator(x.dtype))


def formulas(problem: Problem, x: Array, constants: Array | None) -> Formulas:
    """Each of the groups in `constants [G, C, 3]` has an equal part of the batch."""
    wide, scale, beta = np.dtype(numerics.accumulator(x.dtype)), problem.scale, problem.beta
    numbers = {"scale": scale, "beta": beta, "k": problem.k, "indirect_scale": 2 * scale * beta}
    groups = 1 if constants is None else len(constants)
    _, *places, inner = problem.folded(x.shape)
    coordinate = lambda stride, count: {"stride": np.int64(stride), "count": np.int64(count)}
    corrections = xla.edge_corrections(problem, jax.ShapeDtypeStruct(x.shape, wide)) if problem.renormalize else None
    varying = {
        "constants": constants,
        "corrections": corrections,
        "group": coordinate(x.size // groups, groups),
        "channel": coordinate(math.prod(x.shape[problem.channel_axis + 1 :]), x.shape[problem.channel_axis]),
        "place": coordinate(inner, math.prod(places)),
    }
    return Formulas({name: wide.type(number) for name, number in numbers.items()}, varying)
