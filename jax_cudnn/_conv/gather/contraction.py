"""Writes each pass as a matrix product whose rows, columns and terms are several indices each.

| Pass        | Left | Right  | Result | Rows          | Columns         | Terms         |
| ----------- | ---- | ------ | ------ | ------------- | --------------- | ------------- |
| data grad   | y    | kernel | x      | batch, period | phase, channel  | tap, feature  |
| forward     | x    | kernel | y      | batch, place  | feature         | tap, channel  |
| filter grad | x    | y      | kernel | tap, channel  | feature         | batch, place  |

Every coordinate of every array is linear in those indices. `forms.py` explains periods and phases, and
`__init__.py` what a packed kernel is.
"""

import dataclasses
import enum
import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from jax_cudnn._conv.problem import Axis, Problem
from jax_cudnn._cuda import ceil_div, round_up

_LONGEST_JOINED_BYTES = 256


class Role(enum.IntEnum):
    TERM = 0
    COLUMN = 1
    ROW = 2
    GROUP = 3


class Index(NamedTuple):
    name: str
    role: Role
    size: int
    is_exact: bool = False  # Whether its tiles must divide it, as a further value would still be within the arrays.


Steps = tuple[tuple[Index, int], ...]


class Coordinate(NamedTuple):
    """On an axis of `size`: `origin`, plus each index times its step. The shortest step comes first."""

    size: int
    origin: int
    steps: Steps

    @property
    def bounds(self) -> tuple[int, int]:
        """Its least and greatest value."""
        ends = [step * (index.size - 1) for index, step in self.steps]
        return self.origin + sum(min(end, 0) for end in ends), self.origin + sum(max(end, 0) for end in ends)

    @property
    def fills_axis(self) -> bool:
        return self.bounds == (0, self.size - 1)


View = tuple[Coordinate, ...]  # Of an array, with the outermost axis first.


@dataclasses.dataclass(frozen=True)
class Contraction:
    """`result = sum(left * right)` over the terms. `whole` has the indices that a tile may not cut."""

    left: View
    right: View
    result: View
    whole: frozenset[Index]
    dtype: np.dtype

    @property
    def views(self) -> tuple[View, View, View]:
        return self.left, self.right, self.result

    @property
    def indices(self) -> list[Index]:
        """By role, and then from the innermost axis out."""
        found = dict.fromkeys(index for view in self.views for index in indices_of(view))
        return sorted(found, key=lambda index: index.role)

    @property
    def has_small_coordinates(self) -> bool:
        """Whether they fit an int as bytes, also where a tile reaches past its index's end."""
        return all(max(axis.size, *map(abs, axis.bounds)) < 2**26 for view in self.views for axis in view)


def indices_of(view: View) -> list[Index]:
    """In the order of memory."""
    return [index for coordinate in view[::-1] for index, _ in coordinate.steps]


def elements_of(view: View) -> int:
    return math.prod(coordinate.size for coordinate in view)


def data_grad(problem: Problem, is_packed: bool) -> Contraction:
    """Along an axis that is both strided and dilated, the kernel must have its zeros written out."""
    x, y, window = [], [], []
    for a, axis in enumerate(_axes(problem)):
        first, crop = divmod(axis.low, axis.stride)
        period = Index(f"period{a}", Role.ROW, ceil_div(axis.size + crop, axis.stride))
        phase = Index(f"phase{a}", Role.COLUMN, axis.stride, is_exact=True)
        tap = Index(f"tap{a}", Role.TERM, axis.taps, is_exact=True)
        x.append(_along(axis.size, -crop, (phase, 1), (period, axis.stride)))
        y.append(_along(axis.out, first, (period, 1), (tap, -axis.step)))
        size, step = (axis.reach, axis.step * axis.stride) if axis.stride > 1 else (axis.window, 1)
        window.append(_along(size, 0, (phase, 1), (tap, step)))
    arrays = _views(problem, is_packed, x, y, window, batch=Role.ROW, channel=Role.COLUMN, feature=Role.TERM)
    return _contract(problem, arrays.y, arrays.kernel, arrays.x)


def forward(problem: Problem, is_packed: bool) -> Contraction:
    spatial = zip(*(_slide(a, axis, place=Role.ROW, tap=Role.TERM) for a, axis in enumerate(_axes(problem))))
    arrays = _views(problem, is_packed, *spatial, batch=Role.ROW, channel=Role.TERM, feature=Role.COLUMN)
    return _contract(problem, arrays.x, arrays.kernel, arrays.y)


def filter_grad(problem: Problem) -> Contraction:
    spatial = zip(*(_slide(a, axis, place=Role.TERM, tap=Role.ROW) for a, axis in enumerate(_axes(problem))))
    arrays = _views(problem, False, *spatial, batch=Role.TERM, channel=Role.ROW, feature=Role.COLUMN)
    return _contract(problem, arrays.x, arrays.y, arrays.kernel)


def _axes(problem: Problem) -> tuple[Axis, ...]:
    """A layer that treats each place by itself has them all on one axis."""
    plain = lambda size: Axis(size, size, 1, 1, 1, 0)
    is_pointwise = all(axis == plain(axis.size) for axis in problem.axes)
    return (plain(math.prod(problem.size)),) if is_pointwise else problem.axes


def _along(size: int, origin: int, *steps: tuple[Index, int]) -> Coordinate:
    return Coordinate(size, origin, tuple(sorted((s for s in steps if s[0].size > 1), key=lambda s: abs(s[1]))))


def _slide(a: int, axis: Axis, *, place: Role, tap: Role) -> tuple[Coordinate, Coordinate, Coordinate]:
    """One spatial axis of `x`, `y` and the kernel."""
    o, w = Index(f"place{a}", place, axis.out), Index(f"tap{a}", tap, axis.window, is_exact=tap == Role.TERM)
    x = _along(axis.size, -axis.low, (w, axis.dilation), (o, axis.stride))
    return x, _along(axis.out, 0, (o, 1)), _along(axis.window, 0, (w, 1))


class _Views(NamedTuple):
    x: View
    y: View
    kernel: View


def _views(
    problem: Problem,
    is_packed: bool,
    x: Sequence[Coordinate],
    y: Sequence[Coordinate],
    window: Sequence[Coordinate],
    *,
    batch: Role,
    channel: Role,
    feature: Role,
) -> _Views:
    """Adds the other axes to the spatial ones."""
    own_axis = lambda name, role, size: _along(size, 0, (Index(name, role, size), 1))
    n, g = own_axis("batch", batch, problem.batch), own_axis("group", Role.GROUP, problem.groups)
    c = own_axis("channel", channel, problem.channels // problem.groups)
    k = own_axis("feature", feature, problem.features // problem.groups)
    kernel = (g, k, c, *window) if problem.channels_first else (*window, c, g, k)
    if is_packed:
        columns, terms = (k, c) if channel == Role.TERM else (c, k)
        kernel = (*window, g, columns, terms._replace(size=round_up(terms.size, problem.vector)))
    if problem.channels_first:
        return _Views((n, g, c, *x), (n, g, k, *y), kernel)
    return _Views((n, *x, g, c), (n, *y, g, k), kernel)


def _contract(problem: Problem, *arrays: View) -> Contraction:
    """A short innermost axis that is no multiple of 16 bytes is joined to the next, for longer lines."""
    views, whole = [], set()
    for array in arrays:
        *outer, inner = [axis for axis in array if axis.size > 1 or not axis.fills_axis] or array[-1:]
        while outer and inner.size % problem.vector and _may_join(inner, outer[-1], problem.dtype.itemsize):
            whole |= {index for index, _ in inner.steps}
            size, origin, steps = outer.pop()
            scaled = tuple((index, step * inner.size) for index, step in steps)
            inner = Coordinate(size * inner.size, origin * inner.size + inner.origin, inner.steps + scaled)
        views.append((*outer, inner))
    left, right, result = views
    return Contraction(left, right, result, frozenset(whole), problem.dtype)


def _may_join(inner: Coordinate, outer: Coordinate, itemsize: int) -> bool:
    is_plain = all(index.role != Role.GROUP and step > 0 for index, step in inner.steps)
    is_short = inner.size * itemsize <= _LONGEST_JOINED_BYTES and inner.size * outer.size < 2**24
    return is_plain and is_short and inner.fills_axis and math.prod(i.size for i, _ in inner.steps) == inner.size
