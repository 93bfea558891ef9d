"""How the tiled kernels (`kernels/tiled.cuh`) divide an array, seen as `[planes, rows, depth, width, channels]`.

A thread streams down a segment of rows at one place of the cross-section `[depth, width, channels]`. A tile is the
threads of one patch of the cross-section, which trade values through shared memory; a block holds one or more. Where
the width would not divide into full blocks, the lines of all planes and segments are joined before the cut.
"""

import math
from collections.abc import Iterator
from typing import NamedTuple

from jax_cudnn._cuda import Gpu, ceil_div, round_up
from jax_cudnn._norm.formula import Axis, window_axes
from jax_cudnn._norm.problem import Problem

ROWS_PER_STEP = 4
STAGED_BYTES = 4 * ROWS_PER_STEP  # What a thread puts in shared memory of one array in one step.
MOST_ROW_REACH = 8  # The rows of a window are kept in registers.
MOST_CROSS_WINDOW = 49  # Its places in the cross-section; rounding errors grow with this.
_LEAST_OWN_SHARE = 0.02  # Of their weight. Sums are taken about the place's own value, so with less they may cancel.
_MOST_SEGMENT_ROWS = 2**20
_WARP = 32


class Variant(NamedTuple):
    """The sizes that a kernel is compiled for."""

    reach: int  # Along the rows, rounded up to an even number unless it is 3.
    threads: int  # In the largest block that its registers allow.

    @property
    def resident_threads(self) -> int:
        """How many a multiprocessor's registers hold in the backward pass. With no rows to queue, each needs few."""
        return self.threads if self.reach else 768

    def shared_bytes(self, backward: bool) -> int:
        """Two buffers, of one array forward and three backward. A smaller block takes no less."""
        return 2 * (3 if backward else 1) * self.threads * STAGED_BYTES


def _variant(rows: Axis) -> Variant:
    reach = 3 if rows.ahead == 3 else round_up(rows.ahead, 2)
    return Variant(reach, 512 if reach <= 4 else 384)


class Cut(NamedTuple):
    """An axis of the cross-section, in `pieces` of `extent` threads. Neighbors overlap by `2 * axis.ahead`."""

    axis: Axis
    pieces: int
    extent: int
    lines: int = 1  # This many copies of the axis lie end to end, and are cut as one.


class Tiling(NamedTuple):
    """The blocks of both passes."""

    planes: int
    rows: Axis
    depth: Cut
    width: Cut
    channels: Cut
    tiles_per_block: int
    segment_rows: int

    @property
    def variant(self) -> Variant:
        return _variant(self.rows)

    @property
    def segments(self) -> int:
        return ceil_div(self.rows.length, self.segment_rows)

    @property
    def tiles(self) -> int:
        patches = self.depth.pieces * self.width.pieces * self.channels.pieces
        return self.planes * self.segments // self.width.lines * patches

    @property
    def blocks(self) -> int:
        return ceil_div(self.tiles, self.tiles_per_block)

    @property
    def threads(self) -> int:
        busy = self.tiles_per_block * self.depth.extent * self.width.extent * self.channels.extent
        return round_up(busy, _WARP)

    @property
    def steps(self) -> int:
        return ceil_div(self.segment_rows + 2 * self.variant.reach, ROWS_PER_STEP)


def plan(problem: Problem, shape: tuple[int, ...], element_bytes: int, gpu: Gpu, groups: int = 1) -> Tiling | None:
    """The tiling with the least estimated time, or None for float64 or a window that is too wide or hollow."""
    view = _view(problem, shape, groups)
    cross_window = (2 * view.depth.ahead + 1) * (2 * view.width.ahead + 1)
    if element_bytes > 4 or view.rows.ahead > MOST_ROW_REACH or cross_window > MOST_CROSS_WINDOW:
        return None
    if view.depth.own_share * view.width.own_share < _LEAST_OWN_SHARE:
        return None
    return min(_candidates(view, gpu), key=lambda tiling: _estimate_time(tiling, element_bytes, gpu))


class _View(NamedTuple):
    planes: int
    rows: Axis
    depth: Axis
    width: Axis
    channels: Axis


def _view(problem: Problem, shape: tuple[int, ...], groups: int) -> _View:
    """Picks the axis that threads stream along. Learned constants do not change along it."""
    outer, *_, inner = problem.folded(shape)
    first, *others = window_axes(problem)
    if not others and (inner < _WARP or first.ahead > MOST_ROW_REACH or (problem.arrays and problem.across_channels)):
        channels = shape[1] if problem.arrays and problem.channel_axis < problem.axes[0] else 1
        return _View(groups, Axis(outer // groups // channels), Axis(channels), first, Axis(inner))
    depth, width = [Axis(), Axis(), *others][-2:]
    return _View(outer, first, depth, width, Axis(inner))


def _candidates(view: _View, gpu: Gpu) -> Iterator[Tiling]:
    variant = _variant(view.rows)
    for threads in _block_sizes(variant, gpu):
        per_wave = gpu.multiprocessors * (variant.resident_threads // threads)
        for channels in (2**power for power in reversed(range(threads.bit_length()))):
            if channels >= 2 * view.channels.length or not (whole := _tile_cross_section(view, channels, threads)):
                continue
            # Segments serve to fill the GPU, and each repeats its neighbors' rows: try a few waves' worth.
            for waves in (0, 1, 2, 3, 4, 8):
                yield _in_segments(whole, waves * per_wave * whole.tiles_per_block // whole.tiles)
                if joined := _join_lines(whole, threads, waves * per_wave):
                    yield joined


def _block_sizes(variant: Variant, gpu: Gpu) -> list[int]:
    """The largest block, and those parts of it that a multiprocessor has the shared memory to hold side by side."""
    reserved = 1024 if gpu.capability >= (8, 0) else 0
    room = gpu.shared_bytes_per_multiprocessor // (variant.shared_bytes(backward=True) + reserved)
    return [variant.threads // parts for parts in (1, 2, 4) if parts <= room and variant.threads // parts >= 128]


def _cut(axis: Axis, most_threads: int, lines: int = 1) -> Cut | None:
    """The fewest equal pieces, if the overlap leaves them anything to do."""
    length, overlap = lines * axis.length, 2 * axis.ahead
    if length <= most_threads:
        return Cut(axis, 1, length, lines)
    if most_threads <= overlap:
        return None
    pieces = ceil_div(length - overlap, most_threads - overlap)
    return Cut(axis, pieces, ceil_div(length - overlap, pieces) + overlap, lines)


def _tile_cross_section(view: _View, most_channels: int, threads: int) -> Tiling | None:
    """Tiles in blocks of at most `threads` threads, with the rows in one segment."""
    channels = _cut(view.channels, most_channels)
    assert channels is not None  # They have no overlap.
    places = threads // channels.extent
    depth = _cut(view.depth, max(math.isqrt(places) if view.depth.ahead else 1, places // view.width.length))
    if not depth or not (width := _cut(view.width, places // depth.extent)):
        return None
    tiles_per_block = places // (depth.extent * width.extent)
    return Tiling(view.planes, view.rows, depth, width, channels, tiles_per_block, view.rows.length)


def _in_segments(tiling: Tiling, segments: int) -> Tiling:
    return tiling._replace(segment_rows=min(ceil_div(tiling.rows.length, max(segments, 1)), _MOST_SEGMENT_ROWS))


def _join_lines(tiling: Tiling, threads: int, blocks: int) -> Tiling | None:
    """Tiles that fill `threads`, cut from the joined lines of as many segments as `blocks` blocks can take."""
    if tiling.depth.axis.length > 1 or tiling.width.pieces == 1:
        return None
    line, places = tiling.width.axis, threads // tiling.channels.extent
    segments = blocks * (places - 2 * line.ahead) // (tiling.planes * line.length * tiling.channels.pieces)
    tiling = _in_segments(tiling, segments)
    width = _cut(line, places, lines=tiling.planes * tiling.segments)
    return tiling._replace(width=width, tiles_per_block=1) if width else None


def _estimate_time(tiling: Tiling, element_bytes: int, gpu: Gpu) -> float:
    """In arbitrary units: waves of blocks, times the steps of each, times the cost of a step."""
    threads = tiling.threads
    resident = tiling.variant.resident_threads // threads
    waves = ceil_div(tiling.blocks, gpu.multiprocessors * resident)
    run = tiling.channels.extent * element_bytes  # A tile with only some of the channels reads memory in short runs.
    scatter = 0 if tiling.channels.pieces == 1 else max(8 / run, 32 / run - 0.75)
    warps = ceil_div(resident * threads, 4 * _WARP)  # Of the busiest of four schedulers.
    return waves * (tiling.steps + 3) * (1 + scatter) * (2 + warps)
