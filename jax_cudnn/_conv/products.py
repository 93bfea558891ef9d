"""The two gradients as plain matrix products, over a copy of `x` that has each window written out.

They take the kernel as it is stored. So they suit a large kernel on little data, and windows that do not overlap.
"""

import math

import jax.numpy as jnp
from jax import Array, lax

from jax_cudnn import _cuda as cuda
from jax_cudnn._conv import costs, forms
from jax_cudnn._conv.costs import Way
from jax_cudnn._conv.layouts import Pass
from jax_cudnn._conv.problem import Problem

_MOST_TAPS = 8  # On an axis. Each adds a slice to the program.
_MOST_BYTES = 2**28  # Of the copy.


def suits(problem: Problem, gpu: cuda.Gpu) -> bool:
    is_plain = problem.groups == 1 and all(a.dilation == 1 and a.taps <= _MOST_TAPS for a in problem.axes)
    return is_plain and problem.tensor_cores and gpu.capability >= (8, 0) and window_bytes(problem) <= _MOST_BYTES


def window_bytes(problem: Problem) -> int:
    return problem.places * math.prod(problem.window) * problem.channels * problem.dtype.itemsize


def way_of_forward(problem: Problem, gpu: cuda.Gpu) -> Way:
    return _way(forward, problem, gpu, terms=problem.kernel_elements // problem.features)


def way_of_filter_grad(problem: Problem, gpu: cuda.Gpu) -> Way:
    return _way(filter_grad, problem, gpu, terms=problem.places)


def _way(run: Pass, problem: Problem, gpu: cuda.Gpu, terms: int) -> Way:
    """One block may have to add up all the `terms` of a sum."""
    rate, per_term = (1600.0, 2.7) if problem.dtype.itemsize == 2 else (450, 6 if run is forward else 16)
    if problem.features % problem.vector or problem.kernel_elements // problem.features % problem.vector:
        rate /= 3  # cuBLAS has slower kernels for rows that are not aligned.
    products = problem.places * problem.kernel_elements / gpu.multiprocessors / rate * costs.slowness(gpu)
    size = window_bytes(problem) + problem.y_bytes + problem.kernel_bytes
    cycles = 4900 + costs.overlapped(products, 0.00045 * size, per_term * terms)
    cycles += problem.channels_first * costs.moving(2 * problem.y_bytes)
    copying = costs.moving(1.5 * len(problem.axes) * (problem.x_bytes + window_bytes(problem)))
    return Way("products", run, cycles, copy="windows", copying=copying)


def forward(problem: Problem, x: Array, kernel: Array) -> Array:
    matrix = kernel.reshape(problem.features, -1).T if problem.channels_first else kernel.reshape(-1, problem.features)
    y = jnp.dot(_windows(problem, x), matrix, precision=problem.precision).reshape(len(x), *problem.out, -1)
    return jnp.moveaxis(y, -1, 1) if problem.channels_first else y


def filter_grad(problem: Problem, x: Array, y: Array) -> Array:
    y = (jnp.moveaxis(y, 1, -1) if problem.channels_first else y).reshape(-1, problem.features)
    formula = "pw,pk->kw" if problem.channels_first else "pw,pk->wk"
    return jnp.einsum(formula, _windows(problem, x), y, precision=problem.precision).reshape(problem.kernel_shape)


def _windows(problem: Problem, x: Array) -> Array:
    """A row for each place of `y`, in the order of the kernel's memory."""
    rank = len(problem.axes)
    x = jnp.moveaxis(x, 1, -1) if problem.channels_first else x
    x = forms.pad(x, [(a.low, (a.out + a.taps - 1) * a.stride - a.size - a.low) for a in problem.axes])
    for at, axis in zip(range(1, 2 * rank, 2), problem.axes):
        periods = x.reshape(*x.shape[:at], -1, axis.stride, *x.shape[at + 1 :])
        taps = [lax.slice_in_dim(periods, tap, tap + axis.out, axis=at) for tap in range(axis.taps)]
        x = lax.slice_in_dim(lax.concatenate(taps, at + 1), 0, axis.window, axis=at + 1)
    x = jnp.moveaxis(x, range(1, 2 * rank, 2), range(1, rank + 1))  # [N, *out, *window, C]
    x = jnp.moveaxis(x, -1, rank + 1) if problem.channels_first else x
    return x.reshape(-1, math.prod(problem.window) * problem.channels)
