"""Plans `kernels/direct.cuh`, which takes every problem on every GPU."""

import math

import numpy as np

from jax_cudnn import _cuda as cuda
from jax_cudnn._conv.plan import Plan, divisor, padded
from jax_cudnn._conv.problem import Problem
from jax_cudnn._cuda import ceil_div

_THREADS = 128
_ROWS = 4  # Of the batch, to a thread.


def plan(given: Problem, gpu: cuda.Gpu) -> Plan:
    problem = padded(given)
    channels, features = problem.channels // problem.groups, problem.features // problem.groups
    is_depthwise = channels == features == 1 and problem.groups % problem.vector == 0
    vector = problem.vector if is_depthwise or features % problem.vector == 0 else 1
    threads_per_place = problem.channels // vector if is_depthwise else problem.channels
    threads_per_row = threads_per_place * math.prod(problem.size)
    threads = threads_per_row * ceil_div(problem.batch, _ROWS)
    layout = {
        "threads": np.int64(threads),
        "threads_per_row": np.int64(threads_per_row),
        "dy_packs_per_row": np.int64(problem.features // vector * math.prod(problem.out)),
        "threads_per_place": divisor(threads_per_place),
        "channels": divisor(channels),
        "walks": [
            {"size": divisor(a.size), "stride": divisor(a.stride), "tap_step": a.tap_step, "out_step": a.out_step}
            for a in problem.axes
        ],
    }
    variant = f"{cuda.ctype(problem.dtype)}, {vector}, {str(is_depthwise).lower()}, {_THREADS}, {_ROWS}"
    grid = cuda.Grid(ceil_div(threads, _THREADS), _THREADS)
    work = 0.143 * problem.places * problem.kernel_elements + 0.54 * math.prod(problem.x_shape(problem.batch))
    cycles = 5900 + work / gpu.multiprocessors / math.sqrt(vector if is_depthwise else 1)
    return Plan(problem, "_conv/kernels/direct.cuh", f"conv::DirectKernel<{variant}>", grid, layout, cycles)
