"""This project's kernels. The forward pass saves one array for the backward pass: the denominator's base."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, ShapeDtypeStruct

from jax_cudnn._core import checks
from jax_cudnn._core.differentiable import Differentiable
from jax_cudnn._core.dispatch import Implementation
from jax_cudnn._norm import xla
from jax_cudnn._norm.problem import Problem

Inputs = tuple[Array, Array | None]  # x and means.


def _call(target: str, problem: Problem, results: list[Any], *operands: Array | None) -> list[Array | None]:
    """Calls a handler on arrays shaped like `x`, which comes first. None stands for an absent operand or result."""
    x = operands[0]
    assert x is not None
    absent = jnp.zeros(0, x.dtype)
    folded = [absent if a is None else problem.fold(a) for a in operands]
    shapes = [absent if dtype is None else ShapeDtypeStruct(folded[0].shape, dtype) for dtype in results]
    out = jax.ffi.ffi_call(target, shapes)(
        *folded,
        size=np.int64(min(problem.size, 2 * max(problem.example))),
        scale=np.float64(problem.scale),
        beta=np.float64(problem.beta),
        k=np.float64(problem.k),
    )
    return [None if dtype is None else a.reshape(x.shape) for a, dtype in zip(out, results)]


def _shapes(problem: Problem, weights: None, inputs: Inputs, indices: None) -> tuple[Any, Any]:
    x, _ = inputs
    return x, ShapeDtypeStruct(x.shape, checks.accumulator(x.dtype))


def _forward(problem: Problem, weights: None, inputs: Inputs, indices: None, save: bool) -> tuple[Any, Any]:
    x, means = inputs
    y, base = _call("jax_cudnn_norm_fwd", problem, [x.dtype, checks.accumulator(x.dtype) if save else None], x, means)
    return y, base


def _backward(problem: Problem, weights: None, inputs: Inputs, indices: None, base: Array, dy: Array) -> Any:
    x, means = inputs
    results = [x.dtype, None if means is None else x.dtype]
    return None, tuple(_call("jax_cudnn_norm_bwd", problem, results, x, means, base, dy))


_normalize = Differentiable(
    "norm",
    reference=lambda problem, weights, inputs, indices: xla.normalize(problem, *inputs),
    shapes=_shapes,
    forward=_forward,
    backward=_backward,
)

IMPLEMENTATION = Implementation(lambda problem, x, means: _normalize(problem, None, (x, means)))
