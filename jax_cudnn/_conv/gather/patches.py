"""Plans `kernels/patches.cuh`: which lines of an array a tile touches, and where they lie in shared memory.

A *line* is contiguous in the array, and a *stack* repeats lines along an axis. For 4 places, 3 taps and 2 channels:

    channels first    c0 | x0 x1 x2 x3 x4 x5 |      a stack of 2 lines
                      c1 | x0 x1 x2 x3 x4 x5 |
    channels last     x0 | c0 c1 |  ...  x5 | c0 c1 |      a stack of 6

A tile's extents may be arrays, to measure many tiles at once.
"""

import dataclasses
import functools
import math
from collections.abc import Callable, Mapping, Sequence
from typing import NamedTuple

import numpy as np

from jax_cudnn._conv.costs import Numbers
from jax_cudnn._conv.gather.contraction import Index, Role, View
from jax_cudnn._conv.plan import divisor
from jax_cudnn._cuda import ceil_div, round_up

PIECE_BYTES = 16
_OUTER_AXES = 5
_WIDEST_GAP_BYTES = 32  # In a factor's line. Past that, two lines are cheaper.

Tile = Mapping[Index, Numbers]  # Each index's extent, or a value of each within the tile.


class Stack(NamedTuple):
    """Evenly spaced copies of all that lies within it: first of a line, then of the stack before."""

    role: Role
    axis: int
    step: int
    height: Numbers
    level: Callable[[Tile], Numbers]  # Of the element at these values of the indices.


@dataclasses.dataclass(frozen=True)
class Patch:
    """The part of an array that a tile touches. A result's patch has no gaps."""

    view: View
    tile: Tile
    itemsize: int
    is_result: bool

    @functools.cached_property
    def strides(self) -> list[int]:
        return [self.itemsize * math.prod(axis.size for axis in self.view[a + 1 :]) for a in range(len(self.view))]

    @functools.cached_property
    def _line(self) -> tuple[Numbers, dict[Index, Numbers]]:
        """Its elements, and which indices run within it."""
        gap, length, is_within = 0 if self.is_result else _WIDEST_GAP_BYTES // self.itemsize, 1, {}
        for index, step in self.view[-1].steps:
            is_within[index] = abs(step) <= length + gap
            length = length + is_within[index] * abs(step) * (self.tile[index] - 1)
        return length, is_within

    @property
    def line_bytes(self) -> Numbers:
        return self._line[0] * self.itemsize

    @functools.cached_property
    def stacks(self) -> list[Stack]:
        """From the innermost out."""
        *outer, inner = self.view
        stacks = []
        for index, step in inner.steps:
            height = np.where(self._line[1][index], 1, self.tile[index])
            stacks.append(Stack(index.role, len(outer), abs(step), height, functools.partial(_level, index, height)))
        for axis in reversed(range(len(outer))):
            stacks += self._stacks_along(axis)
        return stacks

    def _stacks_along(self, axis: int) -> list[Stack]:
        """Two indices, such as a place and a tap, share the lines that both reach: those are sorted by phase."""
        steps = [(index, abs(step)) for index, step in self.view[axis].steps]
        if len(steps) < 2:
            return [
                Stack(i.role, axis, step, self.tile[i], functools.partial(_level, i, self.tile[i])) for i, step in steps
            ]
        (fine, short), (coarse, long) = steps
        phases, rise = long // math.gcd(short, long), short // math.gcd(short, long)
        height = self.tile[coarse] + (self.tile[fine] - 1) // phases * rise
        return [
            Stack(coarse.role, axis, long, height, lambda at: at.get(coarse, 0) + at.get(fine, 0) // phases * rise),
            Stack(fine.role, axis, short, np.minimum(self.tile[fine], phases), functools.partial(_level, fine, phases)),
        ]

    @functools.cached_property
    def lines(self) -> Numbers:
        return math.prod(stack.height for stack in self.stacks)

    @functools.cached_property
    def origin(self) -> list[Numbers]:
        """The first tile's least coordinates."""
        return [axis.origin + sum(min(step, 0) * (self.tile[i] - 1) for i, step in axis.steps) for axis in self.view]

    @functools.cached_property
    def misalignment(self) -> Numbers:
        """The most bytes that a line's first piece may have before the line."""
        unit = math.gcd(PIECE_BYTES, self.view[-1].size * self.itemsize)
        for index, step in self.view[-1].steps:
            move = np.where(self._line[1][index], self.tile[index] * (self.tile[index] < index.size), 1)
            unit = np.gcd(unit, move * step * self.itemsize)
        return self.origin[-1] * self.itemsize % unit + PIECE_BYTES - unit

    @functools.cached_property
    def pieces_per_line(self) -> Numbers:
        return ceil_div(self.line_bytes + self.misalignment, PIECE_BYTES)

    @property
    def pieces(self) -> Numbers:
        return self.lines * self.pieces_per_line

    def lines_at_once(self, threads: Numbers) -> Numbers:
        return np.maximum(threads // self.pieces_per_line, 1)

    @property
    def has_parts(self) -> Numbers:
        """Whether a line may begin or end within a piece."""
        return np.greater(self.misalignment + self.line_bytes % PIECE_BYTES, 0)

    @property
    def is_ragged(self) -> Numbers:
        distances = ((stack.height > 1) * stack.step * self.strides[stack.axis] for stack in self.stacks)
        return sum(distance % PIECE_BYTES for distance in (self.view[-1].size * self.itemsize, *distances)) > 0

    @functools.cached_property
    def reaches(self) -> list[Numbers]:
        """Along each axis, how far the last line starts from the first."""
        return [sum(s.step * (s.height - 1) for s in self.stacks if s.axis == a) for a in range(len(self.view))]

    @property
    def _missing_axes(self) -> int:
        return _OUTER_AXES + 1 - len(self.view)

    @property
    def _bits(self) -> list[Numbers]:
        """Of a line's coordinate on each of the kernel's outer axes."""
        return [np.frexp(reach)[1] for reach in [0] * self._missing_axes + self.reaches[:-1]]

    @property
    def _fields(self) -> list[int]:
        """Where those coordinates lie in one word, each below a guard bit."""
        return [int(sum(self._bits[:a])) + a for a in range(_OUTER_AXES)]

    @property
    def is_addressable(self) -> Numbers:
        span = sum(reach * float(stride) for reach, stride in zip(self.reaches, self.strides))
        return (sum(self._bits) + _OUTER_AXES <= 32) & (span < 2**30)

    def pitches(self, paddings: Sequence[int]) -> tuple[list[Numbers], Numbers]:
        """Each stack's in shared memory, with so many spare pieces, and the patch's bytes there."""
        pitches, span = [], self.pieces_per_line * PIECE_BYTES
        for stack, padding in zip(self.stacks, paddings):
            pitch = span + (stack.step * self.strides[stack.axis] - span) % PIECE_BYTES + padding * PIECE_BYTES
            pitches.append(pitch)
            span = span + pitch * (stack.height - 1)
        return pitches, round_up(span, PIECE_BYTES) + PIECE_BYTES

    @functools.cached_property
    def room(self) -> Numbers:
        """The shared memory that it is granted, with some to spare against bank conflicts."""
        return self.pitches([0] * len(self.stacks))[1] + PIECE_BYTES * (np.maximum(self.lines, 8) + self.lines // 8)

    @property
    def may_swizzle(self) -> Numbers:
        """Whether its lines are nothing but terms, as wgmma wants them of the right factor."""
        is_dense = self._line[0] == math.prod(np.where(within, self.tile[i], 1) for i, within in self._line[1].items())
        has_terms = all(index.role == Role.TERM for index, _ in self.view[-1].steps)
        return has_terms & is_dense & np.isin(self.line_bytes, (32, 64, 128)) & (self.misalignment == 0)

    def swizzled_pitches(self, columns: Numbers) -> tuple[list[Numbers], Numbers]:
        """Like `pitches`, where each line of terms forms a dense matrix of so many columns."""
        pitches, spans = [], {Role.COLUMN: self.line_bytes, Role.TERM: self.line_bytes * columns, Role.GROUP: 0}
        for stack in self.stacks:
            pitches.append(spans[stack.role])
            spans[stack.role] = spans[stack.role] * stack.height
        return pitches, spans[Role.TERM]

    def offsets(self, order: Sequence[Index], pitches: Sequence[int]) -> np.ndarray:
        """In shared memory, for all values of these indices in the tile. The first varies fastest."""
        steps = {index: step for axis in self.view for index, step in axis.steps}
        values = np.indices([self.tile[index] for index in order[::-1]])[::-1]
        at = {i: v if steps[i] > 0 else self.tile[i] - 1 - v for i, v in zip(order, values)}
        along = sum(abs(steps[i]) * at[i] for i in order if self._line[1].get(i))
        return np.ravel(along * self.itemsize + sum(s.level(at) * pitch for s, pitch in zip(self.stacks, pitches)))

    def list_lines(self, pitches: Sequence[int]) -> np.ndarray:
        """Each row is a `Line` of the kernel. They come in the order of memory."""
        lines = np.zeros((1, 4), np.int64)
        for stack, pitch in zip(self.stacks, pitches):
            axis, distance = stack.axis + self._missing_axes, stack.step * self.strides[stack.axis]
            coordinates, along = (stack.step << self._fields[axis], 0) if axis < _OUTER_AXES else (0, distance)
            levels = np.outer(range(stack.height), [distance, coordinates, along, pitch])
            lines = (levels[:, None] + lines).reshape(-1, 4)
        return lines[np.argsort(lines[:, 0], kind="stable")]

    def move(self, index: Index) -> dict[str, int]:
        """How far the corner moves from one tile of an index to the next."""
        for a, axis in enumerate(self.view, self._missing_axes):
            if step := dict(axis.steps).get(index):
                return {"axis": a, "distance": step * self.tile[index] * (self.itemsize if a == _OUTER_AXES else 1)}
        return {"axis": 0, "distance": 0}

    def describe(self, threads: int, is_swizzled: bool) -> dict[str, object]:
        """`Patch`, in the kernel, less its table."""
        missing, bits = self._missing_axes, list(map(int, self._bits))
        sizes, strides = [1] * missing + [axis.size for axis in self.view], [0] * missing + self.strides
        return {
            "lines": int(self.lines),
            "lines_at_once": int(self.lines_at_once(threads)),
            "pieces_per_line": divisor(int(self.pieces_per_line)),
            "line_bytes": int(self.line_bytes),
            "axis_bytes": sizes[-1] * self.itemsize,
            "guards": np.uint32(sum(1 << field + width for field, width in zip(self._fields, bits))),
            "swizzle": int(self.line_bytes - PIECE_BYTES) if is_swizzled else 0,
            "is_ragged": bool(self.is_ragged),
            "has_parts": bool(self.has_parts),
            "origin": [*[0] * missing, *self.origin[:-1], self.origin[-1] * self.itemsize],
            "axes": [
                {"stride": np.int64(stride), "size": size, "field": np.uint16(field), "bits": np.uint16(width)}
                for stride, size, field, width in zip(strides, sizes, self._fields, bits)
            ],
        }


def _level(index: Index, height: Numbers, at: Tile) -> Numbers:
    return at.get(index, 0) % height
