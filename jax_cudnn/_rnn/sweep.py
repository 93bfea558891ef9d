"""One pass over a layer's serial part, as its plans see it."""

import dataclasses
from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import Array

from jax_cudnn import _cuda as cuda
from jax_cudnn._core import checks
from jax_cudnn._rnn.problem import Problem

MAX_STEPS, MAX_ROWS = 2**24, 2**29
WORD = 4  # The bytes of a float, and of the least that an asynchronous copy moves.


class Arrays(NamedTuple):
    """The arrays of `Sweep`, in kernels/sweep.cuh, which gives their shapes."""

    lengths: Array
    clear: Array | None
    weights: Array | None  # Each plan lays them out in its own way.
    bias: Array | None
    input: Any
    output: Any
    slopes: Any
    carries: Any
    h0: Any
    c0: Any
    h1: Any
    c1: Any


@dataclasses.dataclass(frozen=True)
class Sweep:
    """`groups` sets of weights have `batch` rows each. kernels/passes.cuh says what factors and sums are.

    Attributes:
      trains: Whether the sweep writes or reads the slopes of a gradient.
    """

    problem: Problem
    groups: int
    batch: int
    backward: bool
    trains: bool = True

    @property
    def weight_sets(self) -> int:
        return self.groups * len(self.problem.reverses)

    @property
    def gates(self) -> int:
        return 4 if self.problem.cell.is_gated else 1

    @property
    def factors(self) -> int:
        """Of a unit."""
        return self.gates if self.backward else 1

    @property
    def sums(self) -> int:
        """Of a unit."""
        return 1 if self.backward else self.gates

    @property
    def element_bytes(self) -> int:
        return self.problem.dtype.itemsize

    @property
    def is_split(self) -> bool:
        """Whether each product takes three of TF32, for the accuracy of float32."""
        return self.element_bytes == 4 and not checks.allows_tf32(self.problem.precision)

    @property
    def products(self) -> int:
        """How many matrix instructions stand for one."""
        return 3 if self.is_split else 1

    @property
    def element(self) -> str:
        return "Single" if self.is_split else cuda.ctype(self.problem.dtype)

    def units(self, count: int) -> str:
        """The C++ type of so many neighbouring units."""
        kind, flags = "Backward", [self.problem.has_resets]
        if not self.backward:
            kind, flags = "Forward", [*flags, self.trains]
        cell, options = self.problem.cell.in_kernels, ", ".join(str(flag).lower() for flag in flags)
        return f"rnn::{kind}Units<{self.element}, rnn::Cell({cell}), {count}, {options}>"

    def parameters(self, arrays: Arrays) -> dict[str, Any]:
        """`Sweep`, in kernels/sweep.cuh."""
        return {
            "groups": self.groups,
            "batch": self.batch,
            "steps": arrays.input.shape[2],
            "directions": len(self.problem.reverses),
            "hidden": arrays.h0.shape[-1],
            "cell": self.problem.cell.in_kernels,
            "reverse": self.problem.reverses == (True,),
            "clip": np.float32(self.problem.cell_clip or np.inf),
            **arrays._asdict(),
        }

    def matrix(self, w_hh: Array, w_hr: Array | None) -> Array:
        """The weights from factors to sums, `[G, D, H * sums, H * factors]`, with a projection multiplied in."""
        whole = w_hh if w_hr is None else jnp.matmul(w_hh, w_hr, precision=self.problem.precision)
        return whole.mT if self.backward else whole


def round_up(size: int, each: int) -> int:
    return cuda.ceil_div(size, each) * each


def padded(matrix: Array, outputs: int, depth: int) -> Array:
    """A `Sweep.matrix`, filled with zeros to these sizes."""
    return jnp.pad(matrix, [(0, 0), (0, 0), (0, outputs - matrix.shape[2]), (0, depth - matrix.shape[3])])
