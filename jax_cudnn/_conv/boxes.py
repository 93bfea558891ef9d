"""Plans `kernels/boxes.cuh`, whose header explains phases, boxes and tiles."""

import dataclasses
import math
import operator
from collections.abc import Iterator
from typing import NamedTuple

from jax_cudnn import _cuda as cuda
from jax_cudnn._conv import costs
from jax_cudnn._conv.plan import Plan, View, divisor, padded
from jax_cudnn._conv.problem import Axis, Problem
from jax_cudnn._cuda import ceil_div
from jax_cudnn._cuda.hopper import LINE_BYTES, SWIZZLE_BYTES, WARPGROUP_THREADS

_THREADS = 2 * WARPGROUP_THREADS + 32  # Two warpgroups multiply, and one warp fetches.
_CLUSTER = 2
_BARRIER_BYTES = 1024  # Left for static shared memory.
_MOST_STRIDE = 16
_MOST_READ_STRIDE, _LONGEST_BOX = 8, 256  # That TMA takes on an axis.
_MOST_PAIRS = 2**30 - 1  # Tiles are counted in an int.


class _Tiling(NamedTuple):
    """A tile's shape, and the box that covers `dx` in the fewest tiles."""

    places: int
    channels: int
    box: tuple[int, ...]  # In rows of the batch, then periods along each axis.
    pairs: int  # Of tiles, in all.


def suits(problem: Problem, gpu: cuda.Gpu) -> bool:
    """Whether the GPU is a Hopper, and the problem has enough channels and features, and the alignment."""
    merged = problem.merged()
    channels, features = merged.channels // merged.groups, merged.features // merged.groups
    is_wide = channels > 32 and channels % merged.vector == 0 and features >= 4 * merged.vector
    is_hopper = gpu.capability == (9, 0) and gpu.largest_cluster >= _CLUSTER
    return is_hopper and is_wide and merged.suits_tensor_cores and all(a.stride <= _MOST_STRIDE for a in merged.axes)


def mirrored(problem: Problem) -> Problem:
    """The forward pass as a data gradient of stride 1 that reads at the layer's stride."""
    merged = problem.merged()
    axes = tuple(Axis(a.out, a.size, a.window, 1, -a.dilation, -a.low) for a in merged.axes)
    return dataclasses.replace(merged, axes=axes, channels=merged.features, features=merged.channels)


def suits_forward(problem: Problem, gpu: cuda.Gpu) -> bool:
    return suits(mirrored(problem), gpu) and all(axis.stride <= _MOST_READ_STRIDE for axis in problem.merged().axes)


def plan_forward(problem: Problem, gpu: cuda.Gpu) -> Plan:
    return plan(mirrored(problem), gpu, read_strides=tuple(axis.stride for axis in problem.merged().with_axes(3)))


def plan(given: Problem, gpu: cuda.Gpu, read_strides: tuple[int, ...] = (1, 1, 1)) -> Plan:
    itemsize, clusters = given.dtype.itemsize, gpu.multiprocessors // _CLUSTER
    line, widest = LINE_BYTES // itemsize, 512 // itemsize
    problem = padded(given.merged(), line if given.groups > 1 else given.vector)  # No line reaches into another group.
    shapes = (128, widest), (256, widest // 2), (128, widest // 2), (256, 64), (128, 192)
    tiling = min(
        (_tiling(problem, read_strides, *shape) for shape in shapes), key=lambda tiling: _cycles(tiling, clusters)
    )
    if tiling.pairs > _MOST_PAIRS:
        raise NotImplementedError("the fused convolution takes fewer than 2**31 tiles; use implementation='xla'")

    stage_bytes = (tiling.places + tiling.channels) * LINE_BYTES
    other_bytes = SWIZZLE_BYTES + tiling.places * (tiling.channels + 8) * itemsize  # The results, in padded rows.
    stages = (gpu.shared_bytes_per_block - _BARRIER_BYTES - other_bytes) // stage_bytes
    shared_bytes = other_bytes + stages * stage_bytes

    channels = problem.channels // problem.groups
    layout = {
        "axes": list(map(_box_axis, problem.axes, tiling.box[1:], read_strides)),
        "panels": divisor(ceil_div(channels, tiling.channels)),
        "groups": divisor(problem.groups),
        "rows": tiling.box[0],
        "pairs": tiling.pairs,
    }
    views = {
        "dy": View(
            (problem.features, *problem.out[::-1], problem.batch), (line, *tiling.box[::-1]), (1, *read_strides[::-1])
        ),
        "kernel": View((problem.features, channels, math.prod(problem.window)), (line, tiling.channels // _CLUSTER, 1)),
    }
    sizes = tiling.places, tiling.channels, stages, _THREADS, _CLUSTER, shared_bytes
    kernel = f"conv::BoxesKernel<{cuda.ctype(problem.dtype)}, {', '.join(map(str, sizes))}>"
    grid = cuda.Grid(_CLUSTER * min(tiling.pairs, clusters), _THREADS, shared_bytes, _CLUSTER)
    steps = ceil_div(problem.features // problem.groups, line) * math.prod(problem.window) / problem.phases
    running = 1.07 * steps * _cycles(tiling, clusters) + 3000 * ceil_div(tiling.pairs, clusters)
    cycles = 5100 + costs.overlapped(running, 0.0004 * problem.all_bytes)
    return Plan(problem, "_conv/kernels/boxes.cuh", kernel, grid, layout, cycles, views)


def _tiling(problem: Problem, read_strides: tuple[int, ...], places: int, channels: int) -> _Tiling:
    periods = problem.batch, *map(_periods, problem.axes)

    def pairs(box: tuple[int, ...]) -> int:
        return ceil_div(math.prod(map(ceil_div, periods, box)), _CLUSTER)

    box = min(
        (box for box in _boxes(places) if max(map(operator.mul, box[1:], read_strides)) <= _LONGEST_BOX), key=pairs
    )
    panels = ceil_div(problem.channels // problem.groups, channels)
    return _Tiling(places, channels, box, pairs(box) * problem.groups * panels * problem.phases)


def _boxes(places: int) -> Iterator[tuple[int, ...]]:
    """Every box of so many places, a power of two. Those that are long on the inner axes come first, and win ties."""
    for x in _halvings(places):
        for y in _halvings(places // x):
            for z in _halvings(places // (x * y)):
                yield places // (x * y * z), z, y, x


def _halvings(number: int) -> list[int]:
    return [number >> shift for shift in range(number.bit_length())]


def _cycles(tiling: _Tiling, clusters: int) -> int:
    """For each step of the sum, of which all shapes take as many: one for a line into or out of shared memory."""
    written, read = tiling.places + tiling.channels, tiling.places // 64 * (64 + tiling.channels)
    return ceil_div(tiling.pairs, clusters) * (written + read)


def _periods(axis: Axis) -> int:
    return ceil_div(axis.size, axis.stride)


def _box_axis(axis: Axis, extent: int, read_stride: int) -> dict[str, object]:
    taps = [{"w": 0, "offset": 0, "count": 0}] * _MOST_STRIDE  # By phase. Some may have none.
    for w in range(min(axis.tap_step, axis.window)):
        period, phase = divmod(w * axis.dilation - axis.low, axis.stride)
        taps[phase] = {"w": w, "offset": -period, "count": ceil_div(axis.window - w, axis.tap_step)}
    return {
        "phases": divisor(axis.stride),
        "boxes": divisor(ceil_div(_periods(axis), extent)),
        "extent": divisor(extent),
        "tap_step": axis.tap_step,
        "out_step": axis.out_step,
        "read_stride": read_stride,
        "taps": taps,
    }
