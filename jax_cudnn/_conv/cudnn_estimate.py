"""Estimates cuDNN's passes. That is often 30% off, as its engines are many."""

import math
from typing import NamedTuple

from jax_cudnn import _cuda as cuda
from jax_cudnn._conv import costs, cudnn
from jax_cudnn._conv.costs import Way
from jax_cudnn._conv.layouts import Pass
from jax_cudnn._conv.problem import Problem


class _Fit(NamedTuple):
    """The constants of one pass."""

    start: float
    rates: dict[int, float]  # A multiprocessor's products in a cycle, by the bytes of an element.
    per_byte: float
    least_channels: int  # That its tiles take.
    per_term_byte: float = 0  # Of a sum that one block adds up.
    most_taps: float = math.inf  # For its quick engines.
    gapped: float = 1  # How much longer it takes if an axis is both strided and dilated.


_FITS = {
    cudnn.data_grad: _Fit(17_000, {2: 985, 4: 650}, 0.0008, 64, gapped=1.5),
    cudnn.forward: _Fit(11_000, {2: 920, 4: 570}, 0.0004, 32, per_term_byte=1.3, most_taps=49),
    cudnn.filter_grad: _Fit(20_000, {2: 1100, 4: 259}, 0.0005, 64),
}


def way(run: Pass, problem: Problem, gpu: cuda.Gpu) -> Way:
    """`run` is one of `cudnn.py`'s three passes."""
    has_margins = any(any(cudnn.margins(axis)) for axis in problem.axes)
    cycles = _cycles(_FITS[run], problem, gpu) + has_margins * costs.moving(2 * problem.x_bytes)
    return costs.with_own_order(Way("cudnn", run, cycles), problem)


def _cycles(fit: _Fit, problem: Problem, gpu: cuda.Gpu) -> float:
    channels, features = problem.channels // problem.groups, problem.features // problem.groups
    taps, itemsize = math.prod(problem.window), problem.dtype.itemsize
    each = problem.places * taps * problem.groups / gpu.multiprocessors
    if problem.groups > 1 and channels == features <= 16:
        return (
            fit.start + 0.0008 * problem.all_bytes + each * channels * (0.04 if _is_usual_depthwise(problem) else 1.8)
        )
    products = each * cuda.round_up(channels, fit.least_channels) * cuda.round_up(features, 64)
    multiplying = products / fit.rates[min(itemsize, 4)] * costs.slowness(gpu)
    summing = fit.per_term_byte * taps * channels * itemsize
    cycles = fit.start + costs.overlapped(multiplying, fit.per_byte * problem.all_bytes, summing)
    if itemsize == 2 and channels % 64 == features % 64 == 0 and taps <= fit.most_taps:  # Its best engines.
        cycles *= 0.75
    if channels % problem.vector or features % problem.vector:  # It pads copies of all three arrays.
        cycles += 8000 + 0.0018 * problem.all_bytes
    if any(min(axis.window, axis.stride, axis.dilation) > 1 for axis in problem.axes):
        cycles *= fit.gapped
    return cycles * (2 if problem.groups > 1 or taps > fit.most_taps else 1)


def _is_usual_depthwise(problem: Problem) -> bool:
    """Whether cuDNN has kernels of their own for these narrow groups."""
    is_usual = all(axis.dilation == 1 and axis.stride <= 2 and axis.window % 2 for axis in problem.axes)
    return is_usual and len(problem.axes) < 3 and problem.channels % problem.vector == 0
