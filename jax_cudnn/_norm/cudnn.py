"""cuDNN's divisive normalization and cross-channel LRN, with their quirks corrected.

cuDNN expands the square and keeps running sums, and both cancel: in float32, an offset of 10,000 or one outlier
gives NaN. So it always runs in float64. Data that is float64 already has its offset taken off first.
"""

import math

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jax_cudnn._core import numerics
from jax_cudnn._core.differentiable import Differentiable
from jax_cudnn._core.dispatch import Implementation
from jax_cudnn._norm import xla
from jax_cudnn._norm.problem import Inputs, Problem


def _size(problem: Problem) -> int:
    """The same on every axis."""
    return problem.windows[0].size


def _declines(problem: Problem) -> str | None:
    if problem.arrays:
        return f"{problem.arrays[0]} is an array, and it takes only numbers"
    if any(window.profile for window in problem.windows):
        return "the window's weights differ, and it takes only a box"
    if len(set(sizes := tuple(window.size for window in problem.windows))) > 1:
        return f"the window's sizes are {sizes}, and it takes one size for all axes"
    if problem.renormalize:
        return "it cannot renormalize"
    if _size(problem) > 16:
        return f"size is {_size(problem)}, and cuDNN takes at most 16"
    if problem.k < 1e-5:
        return f"k is {problem.k}, and cuDNN takes at least 1e-5"
    if problem.beta < 0.01:
        return f"beta is {problem.beta}, and cuDNN takes at least 0.01"
    if (elements := math.prod(problem.example)) >= 2**31:
        return f"one example has {elements} elements, and cuDNN takes fewer than 2**31"
    return None


def _call(target: str, problem: Problem, results: int, x: Array, *others: Array | None) -> list[Array]:
    """Calls a handler whose operands and results are all shaped like `x`. None is an absent operand."""
    absent = jnp.zeros(0, jnp.float32)
    with jax.enable_x64():
        folded = [absent if a is None else problem.fold(a).astype(jnp.float64) for a in (x, *others)]
        out = jax.ffi.ffi_call(target, [folded[0]] * results)(
            *folded,
            size=np.int64(_size(problem)),
            alpha=np.float64(problem.strength),
            beta=np.float64(problem.beta),
            k=np.float64(problem.k),
        )
        return [a.astype(x.dtype).reshape(x.shape) for a in out]


def _divisive(problem: Problem, x: Array, means: Array | None) -> Array:
    y, *_temporaries = _call("jax_cudnn_divisive_forward", problem, 3, x, means)
    return y


def _divisive_gradients(problem: Problem, x: Array, means: Array | None, dy: Array) -> tuple[Array, Array]:
    dx, d_means, *_temporaries = _call("jax_cudnn_divisive_backward", problem, 4, x, means, dy)
    return dx, d_means


def _recenter(problem: Problem, x: Array, means: Array) -> tuple[Array, Array, Array]:
    """Takes each channel's offset off both arrays, which keeps the denominator. Also returns old `x` over new."""
    low, high = x.min(problem.axes, keepdims=True), x.max(problem.axes, keepdims=True)
    margin = high - low + 2.0**-30 * jnp.abs(high)  # Keeps the new x away from 0.
    offset = jnp.nan_to_num(jnp.clip(0.0, low - margin, high + margin))
    return x - offset, means - offset, jnp.where(offset == 0, 1, x / (x - offset))


def _forward(problem: Problem, weights: None, inputs: Inputs, indices: None, save: bool) -> tuple[Array, None]:
    x, means = inputs
    if problem.across_channels:
        (y,) = _call("jax_cudnn_lrn_forward", problem, 1, x)
        return y, None
    if means is None or x.dtype != jnp.float64:
        return _divisive(problem, x, means), None
    x, means, ratio = _recenter(problem, x, means)
    return ratio * _divisive(problem, x, means), None


def _backward(
    problem: Problem, weights: None, inputs: Inputs, indices: None, residuals: None, dy: Array
) -> tuple[None, Inputs]:
    x, means = inputs
    if problem.across_channels:
        wide = x.astype(numerics.accumulator(x.dtype))  # cuDNN reads y, which 16 bits would round too coarsely.
        (y,) = _call("jax_cudnn_lrn_forward", problem, 1, wide)
        (dx,) = _call("jax_cudnn_lrn_backward", problem, 1, x, y, dy)
        return None, Inputs(dx, None)
    if means is None or x.dtype != jnp.float64:
        dx, d_means = _divisive_gradients(problem, x, means, dy)
    else:
        near_x, near_means, ratio = _recenter(problem, x, means)
        dx, d_means = _divisive_gradients(problem, near_x, near_means, dy * ratio)
        dx += jnp.where(ratio == 1, 0, dy * _divisive(problem, near_x, near_means) * (1 - ratio) / near_x)
    if _size(problem) % 2 == 0:  # cuDNN's dx does not mirror the window, which only an odd one can do without.
        (dx,) = jax.vjp(lambda x: xla.normalize(problem, x, means), x)[1](dy)
    return None, Inputs(dx, None if means is None else d_means)


_normalize = Differentiable(
    "cudnn_norm",
    reference=lambda problem, weights, inputs, indices: xla.normalize(problem, *inputs),
    shapes=lambda problem, weights, inputs, indices: (inputs.x, None),
    forward=_forward,
    backward=_backward,
)

IMPLEMENTATION = Implementation(
    lambda problem, x, means, constants: _normalize(problem, None, Inputs(x, means)),
    declines=_declines,
    is_slower=lambda problem: "it is slower than plain JAX",
)
