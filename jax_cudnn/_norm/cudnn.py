"""cuDNN's divisive normalization and cross-channel LRN, with their quirks corrected."""

import math
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jax_cudnn._core import checks
from jax_cudnn._core.differentiable import Differentiable
from jax_cudnn._core.dispatch import Implementation
from jax_cudnn._norm import xla
from jax_cudnn._norm.problem import Problem

Inputs = tuple[Array, Array | None]  # x and means.


def _declines(problem: Problem) -> str | None:
    if problem.size > 16:
        return f"size is {problem.size}, and cuDNN takes at most 16"
    if problem.k < 1e-5:
        return f"k is {problem.k}, and cuDNN takes at least 1e-5"
    if problem.beta < 0.01:
        return f"beta is {problem.beta}, and cuDNN takes at least 0.01"
    if (elements := math.prod(problem.example)) >= 2**31:
        return f"one example has {elements} elements, and cuDNN takes fewer than 2**31"
    return None


def _call(target: str, problem: Problem, results: int, *operands: Array | None) -> list[Array]:
    """Calls a handler whose operands and results are all like `x`, which comes first. None is an absent operand."""
    x = operands[0]
    assert x is not None
    wide = checks.accumulator(x.dtype)  # cuDNN refuses bfloat16, and would overflow in float16.
    folded = [jnp.zeros(0, wide) if a is None else problem.fold(a).astype(wide) for a in operands]
    out = jax.ffi.ffi_call(target, [folded[0]] * results)(
        *folded,
        size=np.int64(problem.size),
        alpha=np.float64(problem.alpha),
        beta=np.float64(problem.beta),
        k=np.float64(problem.k),
    )
    return [a.reshape(x.shape) for a in out]


def _wide_forward(problem: Problem, x: Array, means: Array | None) -> Array:
    if problem.across_channels:
        return _call("jax_cudnn_cudnn_lrn_fwd", problem, 1, x)[0]
    return _call("jax_cudnn_cudnn_divisive_fwd", problem, 3, x, means)[0]  # Two results are cuDNN's temporaries.


def _forward(problem: Problem, weights: None, inputs: Inputs, indices: None, save: bool) -> tuple[Array, None]:
    return _wide_forward(problem, *inputs).astype(inputs[0].dtype), None


def _backward(problem: Problem, weights: None, inputs: Inputs, indices: None, residuals: None, dy: Array) -> Any:
    x, means = inputs
    d_means = None
    if problem.across_channels:
        (dx,) = _call("jax_cudnn_cudnn_lrn_bwd", problem, 1, x, _wide_forward(problem, x, None), dy)
    else:
        dx, d_means, _, _ = _call("jax_cudnn_cudnn_divisive_bwd", problem, 4, x, means, dy)
    if problem.size % 2 == 0:  # cuDNN's dx does not mirror the window, which only an odd one can do without.
        (dx,) = jax.vjp(lambda x: xla.normalize(problem, x, means), x)[1](dy)
    return None, jax.tree.map(lambda a, d: d.astype(a.dtype), inputs, (dx, None if means is None else d_means))


_normalize = Differentiable(
    "cudnn_norm",
    reference=lambda problem, weights, inputs, indices: xla.normalize(problem, *inputs),
    shapes=lambda problem, weights, inputs, indices: (inputs[0], None),
    forward=_forward,
    backward=_backward,
)

IMPLEMENTATION = Implementation(
    lambda problem, x, means: _normalize(problem, None, (x, means)),
    declines=_declines,
    is_slower=lambda problem: "it is slower than plain JAX",
)
