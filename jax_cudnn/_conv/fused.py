"""The data gradient in our own two kernels, `cpp/conv/phases.cu` and `direct.cu`. Its gradients are cuDNN's."""

import math
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jax_cudnn._conv import cells, cudnn, rule
from jax_cudnn._conv.primitives import Passes
from jax_cudnn._conv.problem import Problem
from jax_cudnn._core.dispatch import Implementation


def _data_grad(problem: Problem, kernel: Array, y: Array) -> Array:
    axes = problem.with_axes(3)
    y = y.reshape(len(y), *(axis.out for axis in axes), problem.groups, -1)
    if not problem.suits_phases:
        return _call("direct", problem, y, kernel)
    tiles, vector = _tiling(problem)
    steps = np.array([axis.step for axis in axes], np.int32)
    y, packed = cells.round_up(y, -1, 16 // y.dtype.itemsize), _pack(problem, kernel, tiles, vector)
    return _call("phases", problem, y, packed, steps=steps, vector=np.int32(vector))


def _call(name: str, problem: Problem, y: Array, weights: Array, **options: Any) -> Array:
    size, _, window, strides, dilation, low = np.array(problem.with_axes(3), np.int32).T.copy()
    shape = (len(y), *size.tolist(), problem.groups, problem.channels // problem.groups)
    call = jax.ffi.ffi_call(f"jax_cudnn_conv_{name}", jax.ShapeDtypeStruct(shape, y.dtype))
    x = call(y, weights, window=window, strides=strides, dilation=dilation, low=low, **options)
    return x.reshape(len(y), *problem.size, problem.channels)


def _tiling(problem: Problem) -> tuple[int, int]:
    """The tiles of 16 columns that a warp takes, and the columns that a lane stores at once."""
    last, channels = problem.axes[-1], problem.channels // problem.groups
    # With one group, neighbouring places are neighbours in memory, so a store may span them.
    aligned = channels * (math.gcd(last.stride, last.low, last.size) if problem.groups == 1 else 1)
    tiles = 1 if problem.columns <= 16 else 4 if problem.columns > 48 and aligned % 8 == 0 else 2
    return tiles, 2 * tiles if aligned % (2 * tiles) == 0 else 1


def _pack(problem: Problem, kernel: Array, tiles: int, vector: int) -> Array:
    """Orders the weights as the lanes of `mma` read them."""
    taps, groups = [axis.taps for axis in problem.with_axes(3)], problem.groups
    word = 4 // kernel.dtype.itemsize
    if kernel.dtype == jnp.float32:
        kernel = lax.reduce_precision(kernel, exponent_bits=8, mantissa_bits=10)  # TF32
    matrix = jnp.flip(cells.split_phases(problem, kernel).reshape(*taps, problem.columns, groups, -1), (0, 1, 2))
    matrix = cells.round_up(cells.round_up(matrix, 3, 16 * tiles), 5, 16 * word)
    panels, chunks = matrix.shape[3] // (16 * tiles), matrix.shape[5] // (16 * word)
    # Each of 8 quads of lanes gets `vector` neighbouring columns at a time, two to a tile.
    matrix = matrix.reshape(*taps, panels, -1, 8, vector, *matrix.shape[4:]).swapaxes(4, 5)
    # z, y, x, panel, quad, tile, row, group, chunk, lane in quad, half of the chunk, word, element
    matrix = matrix.reshape(*taps, panels, 8, tiles, 2, groups, chunks, 4, 2, 2, word)
    packed = matrix.transpose(7, 3, 0, 8, 1, 2, 5, 10, 4, 9, 11, 6, 12)
    return packed.reshape(*packed.shape[:7], -1)


def _forward(problem: Problem, x: Array, kernel: Array) -> Array:
    return (cells if rule.suits_cells(problem) else cudnn).forward(problem, x, kernel)


def _filter_grad(problem: Problem, x: Array, y: Array) -> Array:
    return (cells if rule.suits_cells(problem) else cudnn).filter_grad(problem, x, y)


def _declines(problem: Problem) -> str | None:
    spans = (axis.size + abs(axis.low) + 16 * (axis.reach + axis.stride) + axis.out for axis in problem.axes)
    if max(*spans, problem.kernel_elements, problem.columns) >= 2**31:
        return "the kernel and each padded axis must have fewer than 2**31 elements"
    return None


_PASSES = Passes("conv_fused", data_grad=_data_grad, forward=_forward, filter_grad=_filter_grad)
IMPLEMENTATION = Implementation(_PASSES.data_grad, _declines, rule.why_not_fused)
