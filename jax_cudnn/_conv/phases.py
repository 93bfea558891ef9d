"""Plans `kernels/phases.cuh`, whose header explains periods, strips and columns."""

import math
from typing import NamedTuple

from jax_cudnn import _cuda as cuda
from jax_cudnn._conv import costs
from jax_cudnn._conv.plan import Divisor, Plan, divisor, padded
from jax_cudnn._conv.problem import Axis, Problem
from jax_cudnn._cuda import ceil_div

_WARPS_DOWN = 4  # Sets of strips to a block.
_MOST_THREADS = 32 * _WARPS_DOWN * 2
_STRIPS = 8  # To a warp.
_PERIODS = 8  # To a strip.
_CHUNK_BYTES = 64  # Of each source, in a stage.
_MOST_TAPS = 4  # Along one axis of a box.
_MOST_STAGES = 4
_MOST_KERNEL_ROWS = 3 * 3 * 64  # In a stage: its taps times its columns.
_POINTER_BYTES = 8


class _PeriodAxis(NamedTuple):
    """`PeriodAxis`, in the kernel."""

    taps: int
    box: int
    first: int
    crop: int
    step: Divisor
    extent: Divisor
    stride: Divisor
    dilation: Divisor


def suits(problem: Problem, gpu: cuda.Gpu) -> bool:
    return problem.suits_tensor_cores and gpu.capability >= (8, 0)


def plan(given: Problem, gpu: cuda.Gpu) -> Plan:
    problem = padded(given, given.vector)
    tiles, budget = (1, 55 * 1024) if problem.columns <= 16 else (2, 99 * 1024)  # Stages are added within the budget.
    warps_across = 2 if problem.columns > 32 else 1
    columns, strips = 16 * tiles * warps_across, _WARPS_DOWN * _STRIPS  # Of a block.

    z, y, x = problem.axes
    box_width = _box(x, _MOST_KERNEL_ROWS // columns)
    box_height = _box(y, _MOST_KERNEL_ROWS // columns // box_width)
    extents = _periods(z), ceil_div(_periods(y), y.step) + box_height - 1, ceil_div(_periods(x), _PERIODS * x.step)
    all_strips = problem.batch * math.prod(extents) * y.step * x.step
    panels = ceil_div(problem.columns, columns)

    width = (_PERIODS + box_width - 1) | 1  # Odd, against bank conflicts.
    places = (strips + box_height - 1) * width
    sources = places + box_height * box_width * columns
    stage_bytes, list_bytes = sources * _CHUNK_BYTES, sources * _POINTER_BYTES
    chunks = ceil_div(problem.features // problem.groups * problem.dtype.itemsize, _CHUNK_BYTES)
    room = min(budget, gpu.shared_bytes_per_block) - list_bytes
    stages = max(1, min(room // stage_bytes, chunks, _MOST_STAGES))

    layout = {
        "axes": list(map(_period_axis, problem.axes, (1, box_height, box_width), extents)),
        "panels": divisor(panels),
        "groups": divisor(problem.groups),
        "channels": divisor(problem.channels // problem.groups),
        "width": divisor(width),
        "box_width": divisor(box_width),
        "strips": strips,
        "warps_across": warps_across,
        "places": places,
        "sources": sources,
        "stages": stages,
        "vectors": _run_of_columns(problem) % (2 * tiles) == 0,
    }
    sizes = tiles, _MOST_THREADS, _STRIPS, _PERIODS, _CHUNK_BYTES, _MOST_TAPS, _MOST_STAGES
    kernel = f"conv::PhasesKernel<{cuda.ctype(problem.dtype)}, {', '.join(map(str, sizes))}>"
    blocks = ceil_div(all_strips, strips) * problem.groups * panels
    grid = cuda.Grid(blocks, 32 * _WARPS_DOWN * warps_across, stages * stage_bytes + list_bytes)
    boxes = math.prod(ceil_div(axis.taps, box) for axis, box in zip(problem.axes, (1, box_height, box_width)))
    products = 49 * chunks * math.prod(axis.taps for axis in problem.axes) * costs.slowness(gpu)
    each = columns // 16 * (products + (380 if layout["vectors"] else 1140)) + boxes * sources * (2.5 * chunks + 2.8)
    running = (ceil_div(blocks, gpu.multiprocessors) + 0.5) * each
    cycles = 6300 + costs.overlapped(running, 0.000375 * problem.all_bytes)
    return Plan(problem, "_conv/kernels/phases.cuh", kernel, grid, layout, cycles)


def _box(axis: Axis, most: int) -> int:
    """The taps to take at a time: the fewest boxes, and those as even as can be."""
    return ceil_div(axis.taps, ceil_div(axis.taps, min(most, _MOST_TAPS)))


def _periods(axis: Axis) -> int:
    """How many cover `dx`. The first starts `low % stride` places before it."""
    return ceil_div(axis.size + axis.low % axis.stride, axis.stride)


def _period_axis(axis: Axis, box: int, extent: int) -> _PeriodAxis:
    return _PeriodAxis(
        taps=axis.taps,
        box=box,
        first=axis.low // axis.stride - (axis.taps - 1) * axis.step,
        crop=axis.low % axis.stride,
        step=divisor(axis.step),
        extent=divisor(extent),
        stride=divisor(axis.stride),
        dilation=divisor(axis.dilation),
    )


def _run_of_columns(problem: Problem) -> int:
    """`dx` is made of aligned runs of this many neighbouring columns. With one group, a run may span several places."""
    last = problem.axes[-1]
    places = math.gcd(last.stride, last.low, last.size) if problem.groups == 1 else 1
    return places * problem.channels // problem.groups
