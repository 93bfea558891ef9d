"""The description of one normalization."""

import dataclasses
import math
from typing import NamedTuple

import jax
from jax import Array

from jax_cudnn._core.dispatch import BaseProblem


class Window(NamedTuple):
    """The window along one axis. Its weights are `total / size * profile`."""

    size: int
    total: float = 1.0
    profile: tuple[float, ...] | None = None  # Its mean is 1. None is a box: all ones.


class Inputs(NamedTuple):
    """Both have one shape and type."""

    x: Array
    means: Array | None  # None is zeros.


class Constants(NamedTuple):
    """Those of the formula's constants that are arrays, scalar or `[C]`. The problem holds the others."""

    alpha: Array | None = None
    beta: Array | None = None
    k: Array | None = None


@dataclasses.dataclass(frozen=True)
class Problem(BaseProblem):
    """`y = x / (k + scale * sum(profile[q - p] * (x[q] - means)**2 for q in the window)) ** beta`.

    Both public functions, in both layouts, are this one formula: they differ in the axes that the window spans.
    """

    example: tuple[int, ...]  # The shape of x, less the batch axis.
    axes: tuple[int, ...]  # The window's axes in x, which are adjacent.
    across_channels: bool
    windows: tuple[Window, ...]  # One for each of `axes`.
    alpha: float  # A constant that is an array has 1 here.
    beta: float
    k: float
    arrays: tuple[str, ...] = ()  # The names of those constants.
    renormalize: bool = False

    @property
    def channel_axis(self) -> int:
        others = (axis for axis in range(1, len(self.example) + 1) if axis not in self.axes)
        return self.axes[0] if self.across_channels else next(others)

    @property
    def strength(self) -> float:
        """`alpha` times the sum of the window's weights."""
        return self.alpha * math.prod(window.total for window in self.windows)

    @property
    def scale(self) -> float:
        return self.strength / math.prod(window.size for window in self.windows)

    def window(self, axis: int) -> Window:
        return self.windows[self.axes.index(axis)]

    def reach(self, axis: int) -> tuple[int, int]:
        """How far the window goes back and ahead along `axis`, where that can stay inside the array."""
        length, size = self.example[axis - 1], self.window(axis).size
        limit = size if jax.export.is_symbolic_dim(length) else length - 1
        return min((size - 1) // 2, limit), min(size // 2, limit)

    def folded(self, shape: tuple[int, ...]) -> tuple[int, ...]:
        """`[outer, *the window's axes, inner]`, as the kernels and cuDNN see an array of this shape."""
        first, end = self.axes[0], self.axes[-1] + 1
        return math.prod(shape[:first]), *shape[first:end], math.prod(shape[end:])

    def fold(self, a: Array) -> Array:
        return a.reshape(self.folded(a.shape))
