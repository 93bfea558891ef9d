"""A convolution's three passes as primitives. Each is linear in both operands, and transposes into the other two."""

import dataclasses
from collections.abc import Callable
from functools import partial

import jax.numpy as jnp
from jax import Array, ShapeDtypeStruct, lax
from jax.interpreters import ad

from jax_cudnn._conv import xla
from jax_cudnn._conv.layouts import DATA_GRAD, FILTER_GRAD, FORWARD, Pass, Signature
from jax_cudnn._conv.problem import Problem
from jax_cudnn._core.kernel import MULTILINEAR, Kernel, Results
from jax_cudnn._core.sharding import Axes
from jax_cudnn._core.types import Tree

Declines = Callable[[Problem], str | None]
MOST_ROWS = 2**30 - 1  # In one launch.


class Passes:
    """Makes the primitives `<name>_data_grad`, `<name>_forward` and `<name>_filter_grad`.

    Each pass takes the problem and the two of `x`, `kernel` and `y` that it reads, in that order, and returns the
    third. It sees one batch and one kernel, as `vmap` has been folded into the batch or the groups. Where
    `declines` finds so many groups too large, they are taken in parts.
    """

    def __init__(self, name: str, declines: Declines, *, data_grad: Pass, forward: Pass, filter_grad: Pass) -> None:
        with_groups = partial(_with_groups, declines)
        make = partial(Kernel, reference=MULTILINEAR, takes=lambda problem, groups, rows: rows <= MOST_ROWS)
        self._data_grad = make(
            f"{name}_data_grad",
            shapes=lambda p, kernel, y: Results(rows=ShapeDtypeStruct(p.x_shape(y.shape[0]), y.dtype)),
            launch=lambda p, kernel, y: Results(rows=with_groups(data_grad, DATA_GRAD, p, kernel, y)),
            transpose=self._transpose_data_grad,
            plain=lambda p, kernel, y: Results(rows=xla.data_grad(p, y, kernel)),
        )
        self._forward = make(
            f"{name}_forward",
            shapes=lambda p, kernel, x: Results(rows=ShapeDtypeStruct(p.y_shape(x.shape[0]), x.dtype)),
            launch=lambda p, kernel, x: Results(rows=with_groups(forward, FORWARD, p, x, kernel)),
            transpose=self._transpose_forward,
        )
        self._filter_grad = make(
            f"{name}_filter_grad",
            shapes=lambda p, _, rows: Results(sums=ShapeDtypeStruct(p.kernel_shape, rows[0].dtype)),
            launch=lambda p, _, rows: Results(sums=with_groups(filter_grad, FILTER_GRAD, p, *rows)),
            transpose=self._transpose_filter_grad,
        )

    def data_grad(self, problem: Problem, dy: Array, kernel: Array) -> Array:
        return self._data_grad(problem, kernel, dy).rows

    def _transpose_data_grad(self, problem: Problem, kernel: Tree, y: Tree, x: Results, axes: Axes) -> Tree:
        if ad.is_undefined_primal(y):
            return None, self._forward(problem, kernel, x.rows, axes).rows
        return self._filter_grad(problem, None, (x.rows, y), axes).sums, None

    def _transpose_forward(self, problem: Problem, kernel: Tree, x: Tree, y: Results, axes: Axes) -> Tree:
        if ad.is_undefined_primal(x):
            return None, self._data_grad(problem, kernel, y.rows, axes).rows
        return self._filter_grad(problem, None, (x, y.rows), axes).sums, None

    def _transpose_filter_grad(self, problem: Problem, _: None, rows: Tree, kernel: Results, axes: Axes) -> Tree:
        x, y = rows
        if ad.is_undefined_primal(x):
            return None, (self._data_grad(problem, kernel.sums, y, axes).rows, None)
        return None, (None, self._forward(problem, kernel.sums, x, axes).rows)


def _with_groups(declines: Declines, run: Pass, signature: Signature, problem: Problem, *arrays: Array) -> Array:
    """Runs `G` convolutions as one with `G` times the groups."""
    count = arrays[0].shape[0]
    if count == 1:
        return run(problem, *(a[0] for a in arrays))[None]
    wider = dataclasses.replace(problem, **{n: count * getattr(problem, n) for n in ("channels", "features", "groups")})
    if declines(wider):
        halves = zip(*(jnp.split(a, [count // 2]) for a in arrays))
        return jnp.concatenate([_with_groups(declines, run, signature, problem, *half) for half in halves])
    rank = len(problem.axes) + 2
    *grouped, at = ((axes.first if problem.channels_first else axes.last)[0] % rank for axes in signature)
    result = run(wider, *(lax.collapse(jnp.moveaxis(a, 0, axis), axis, axis + 2) for a, axis in zip(arrays, grouped)))
    return jnp.moveaxis(result.reshape(*result.shape[:at], count, -1, *result.shape[at + 1 :]), at, 0)
