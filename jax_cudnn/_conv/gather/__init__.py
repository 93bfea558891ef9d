"""Runs any pass in either layout with `kernels/gather.cuh`.

| File             | Says                                                       |
| ---------------- | ---------------------------------------------------------- |
| `contraction.py` | What the pass is, as a matrix product over several indices |
| `tiling.py`      | How a tiling divides it among blocks                       |
| `patches.py`     | What a tile touches of each array                          |
| `estimate.py`    | How long a tiling takes                                    |
| `search.py`      | Which tiling is best                                       |
| `banks.py`       | Where the patches lie in shared memory                     |
| `launch.py`      | What the kernel is told                                    |

A pass reads the kernel as it is, or a copy that is *packed*: with the summed axis last, in multiples of 16 bytes.
"""

from collections.abc import Callable, Iterator
from functools import partial

import jax.numpy as jnp
from jax import Array, lax

from jax_cudnn import _cuda as cuda
from jax_cudnn._conv import costs
from jax_cudnn._conv.costs import Way
from jax_cudnn._conv.gather import contraction, launch, search
from jax_cudnn._conv.gather.tiling import Tiling
from jax_cudnn._conv.problem import Problem


def ways_of_data_grad(problem: Problem, gpu: cuda.Gpu) -> Iterator[Way]:
    def run(tiling: Tiling, is_packed: bool, problem: Problem, kernel: Array, y: Array) -> Array:
        gaps = [(0, 0, axis.dilation - 1 if axis.stride > 1 else 0) for axis in problem.axes]
        widths = [(0, 0, 0)] * 2 + gaps if problem.channels_first else gaps + [(0, 0, 0)] * 2
        kernel = lax.pad(kernel, kernel.dtype.type(0), widths)
        kernel = _pack(problem, kernel, summed="k") if is_packed else kernel
        return launch.run(tiling, y, kernel).reshape(problem.x_shape(len(y)))

    return _packed_or_not(contraction.data_grad, run, problem, gpu)


def ways_of_forward(problem: Problem, gpu: cuda.Gpu) -> Iterator[Way]:
    def run(tiling: Tiling, is_packed: bool, problem: Problem, x: Array, kernel: Array) -> Array:
        kernel = _pack(problem, kernel, summed="c") if is_packed else kernel
        return launch.run(tiling, x, kernel).reshape(problem.y_shape(len(x)))

    return _packed_or_not(contraction.forward, run, problem, gpu)


def ways_of_filter_grad(problem: Problem, gpu: cuda.Gpu) -> Iterator[Way]:
    def run(tiling: Tiling, problem: Problem, x: Array, y: Array) -> Array:
        return launch.run(tiling, x, y).reshape(problem.kernel_shape)

    if found := _search(problem, contraction.filter_grad(problem), gpu):
        yield Way("gather", partial(run, found.tiling), found.cycles)


def _packed_or_not(
    describe: Callable[[Problem, bool], contraction.Contraction],
    run: Callable[..., Array],
    problem: Problem,
    gpu: cuda.Gpu,
) -> Iterator[Way]:
    """The ways of a pass that reads the kernel. `run` takes the tiling and `is_packed` before the pass's arguments."""
    for is_packed in (False, True):
        if found := _search(problem, describe(problem, is_packed), gpu):
            packing = is_packed * costs.moving(2 * problem.kernel_bytes)
            yield Way("gather", partial(run, found.tiling, is_packed), found.cycles + packing)


def _search(problem: Problem, described: contraction.Contraction, gpu: cuda.Gpu) -> search.Found | None:
    can_run = problem.tensor_cores and gpu.capability >= (8, 0) and described.has_small_coordinates
    return search.best(described, gpu) if can_run else None


def _pack(problem: Problem, kernel: Array, summed: str) -> Array:
    """Gives `[*window, groups, the other axis, summed]`, where `summed` is the features `k` or the channels `c`."""
    kernel = jnp.moveaxis(kernel, (0, 1), (-1, -2)) if problem.channels_first else kernel
    kernel = jnp.moveaxis(kernel.reshape(*kernel.shape[:-1], problem.groups, -1), -3, -1 if summed == "c" else -2)
    return cuda.pad(kernel, {-1: cuda.round_up(kernel.shape[-1], problem.vector)})
