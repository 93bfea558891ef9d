"""Launches `kernels/by_axis.cuh`, which takes any window and type."""

import math
from typing import NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import Array

from jax_cudnn import _cuda as cuda
from jax_cudnn._core import numerics
from jax_cudnn._norm.formula import Axis, Backward, Fields, Formulas, Forward, sums_like, window_axes
from jax_cudnn._norm.problem import Problem

_THREADS = 256


class Plan(NamedTuple):
    """One kernel for each axis and pass."""

    problem: Problem

    def term_shape(self, shape: tuple[int, ...]) -> tuple[int, int, int]:
        """Of each constant's terms: the channels, and all before and after them."""
        axis = self.problem.channel_axis
        return math.prod(shape[:axis]), shape[axis], math.prod(shape[axis + 1 :])

    def forward(self, formulas: Formulas, io: Forward) -> cuda.OutputArrays:
        reads = io._replace(y=None, squares=None)
        return self._merge_axes("AxisForward", formulas, io, reads, {"shift": None, "spread": None})

    def backward(self, formulas: Formulas, io: Backward) -> cuda.OutputArrays:
        x, seeding = io.x, io._replace(dx=None, dmeans=None)
        seeds = {"sum": None, "weight": sums_like(x), "moment": sums_like(x)}
        seeded = _launch("SeedBackward", x, np.int64(x.size), *formulas, seeding, seeds)
        sums = {field: seeded[seed] for field, seed in seeds.items()}
        io, reads = io._replace(terms=None), seeding._replace(terms=None)  # The seeding has written the terms.
        return seeded | self._merge_axes("AxisBackward", formulas, io, reads, sums)

    def _merge_axes(
        self, name: str, formulas: Formulas, io: Forward | Backward, reads: Forward | Backward, sums: Fields
    ) -> cuda.OutputArrays:
        """Launches a kernel for each axis, which merges the partial `sums` of the one before.

        The last one writes the results in `io`. The others get `reads`, which is `io` without them.
        """
        x, axes = io.x, window_axes(self.problem)
        three = [*axes, Axis(), Axis()][:3]
        shape = {
            "elements": np.int64(x.size),
            "inner": np.int64(self.problem.folded(x.shape)[-1]),
            "axes": [axis.fields() for axis in three],
            "weights": [
                axis.weights and jnp.asarray(np.array(axis.weights), numerics.accumulator(x.dtype)) for axis in three
            ],
            "rank": len(axes),
        }
        for current in reversed(range(1, len(axes))):
            merged = {field: sums_like(x) for field in sums}
            written = _launch(name, x, shape | {"current": current}, *formulas, reads, sums, merged)
            sums = {field: written[output] for field, output in merged.items()}
        return _launch(name, x, shape | {"current": 0}, *formulas, io, sums, dict.fromkeys(sums))


def _launch(name: str, x: Array, *arguments: object) -> cuda.OutputArrays:
    kernel = f"norm::{name}<{cuda.ctype(x.dtype)}, {_THREADS}>"
    grid = cuda.Grid(cuda.ceil_div(x.size, _THREADS), _THREADS)
    return cuda.launch("_norm/kernels/by_axis.cuh", kernel, grid, *arguments)
