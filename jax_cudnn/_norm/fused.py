"""This project's kernels. The forward pass saves one array for the backward pass: the denominator's base."""

import math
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


def _fits_tiles(problem: Problem, dtype: Any) -> bool:
    """Whether the tiled kernels take the problem; else it runs axis by axis. The limits are those of `tiling.h`."""
    first, *others = (ahead for _, ahead in map(problem.reach, problem.axes))
    in_registers, across_threads = (first, others) if others else (0, [first])
    return dtype != jnp.float64 and in_registers <= 8 and math.prod(2 * reach + 1 for reach in across_threads) <= 49


def _call(target: str, problem: Problem, scratch: int, dtypes: list[Any], x: Array, *others: Array | None) -> list[Any]:
    """Calls a handler on arrays shaped like `x`. None stands for an absent operand, or an absent result's dtype.

    Run axis by axis, the handler needs `scratch` more such arrays.
    """
    absent, shape = jnp.zeros(0, x.dtype), problem.fold(x).shape
    tiled = _fits_tiles(problem, x.dtype)
    results = [absent if dtype is None else ShapeDtypeStruct(shape, dtype) for dtype in dtypes]
    workspace = ShapeDtypeStruct((0 if tiled else scratch, x.size), checks.accumulator(x.dtype))
    *out, _ = jax.ffi.ffi_call(target, [*results, workspace])(
        *(absent if a is None else problem.fold(a) for a in (x, *others)),
        tiled=tiled,
        size=np.int64(min(problem.size, 2 * max(problem.example))),
        scale=np.float64(problem.scale),
        beta=np.float64(problem.beta),
        k=np.float64(problem.k),
    )
    return [None if dtype is None else a.reshape(x.shape) for a, dtype in zip(out, dtypes)]


def _shapes(problem: Problem, weights: None, inputs: Inputs, indices: None) -> tuple[Any, Any]:
    x, _ = inputs
    return x, ShapeDtypeStruct(x.shape, checks.accumulator(x.dtype))


def _forward(problem: Problem, weights: None, inputs: Inputs, indices: None, save: bool) -> tuple[Any, Any]:
    x, means = inputs
    dtypes = [x.dtype, checks.accumulator(x.dtype) if save else None]
    y, base = _call("jax_cudnn_norm_fwd", problem, 2 * (len(problem.axes) - 1), dtypes, x, means)
    return y, base


def _backward(problem: Problem, weights: None, inputs: Inputs, indices: None, base: Array, dy: Array) -> Any:
    x, means = inputs
    dtypes = [x.dtype, None if means is None else x.dtype]
    return None, tuple(_call("jax_cudnn_norm_bwd", problem, 3 * min(len(problem.axes), 2), dtypes, x, means, base, dy))


_normalize = Differentiable(
    "norm",
    reference=lambda problem, weights, inputs, indices: xla.normalize(problem, *inputs),
    shapes=_shapes,
    forward=_forward,
    backward=_backward,
)

IMPLEMENTATION = Implementation(lambda problem, x, means: _normalize(problem, None, (x, means)))
