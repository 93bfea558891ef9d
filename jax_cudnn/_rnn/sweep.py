"""One pass over a layer's serial part, as its plans see it."""

import dataclasses
from typing import Any, NamedTuple

import numpy as np
from jax import Array, lax

from jax_cudnn import _cuda as cuda
from jax_cudnn._core import numerics
from jax_cudnn._rnn.problem import Problem
from jax_cudnn._rnn.weights import CellWeights

MAX_STEPS, MAX_ROWS, MAX_STEPS_IN_ALL = 2**24, 2**29, 2**32 - 1
ALIGNMENT = 8  # H is padded to a multiple of this.
WORD = 4  # The bytes of a float, and of the least that an asynchronous copy moves.
# What one multiprocessor does in a microsecond, in XLA's kernels: bytes moved, and multiplications by a factor's bytes.
BYTES_PER_MICROSECOND, _MULTIPLICATIONS = 30_000, {2: 2_400_000, 4: 900_000, 8: 150_000}


class Arrays(NamedTuple):
    """The arrays of `Sweep`, in kernels/sweep.cuh, which gives their shapes. Results are `Output`s until it has run."""

    lengths: Array | None
    clear: Array | None
    w_hh: Array | None
    b_ih: Array | None
    b_hh: Array | None
    input: Any
    output: Any
    of_h: Any
    slopes: Any
    carries: Any
    h0: Any
    c0: Any
    h1: Any
    c1: Any

    def with_results(self, results: dict[Any, Any]) -> "Arrays":
        return Arrays(*(results[array] if isinstance(array, cuda.Output) else array for array in self))


class Origins(NamedTuple):
    """What XLA makes `Arrays.input` and `Arrays.w_hh` of. Where a plan multiplies these itself, XLA drops that work."""

    x: Array
    weights: CellWeights


@dataclasses.dataclass(frozen=True)
class Sweep:
    """`groups` sets of weights have `batch` rows each. kernels/passes.cuh says what factors and sums are.

    Attributes:
      features: Of x.
      trains: Whether the sweep writes or reads the slopes of a gradient.
    """

    problem: Problem
    groups: int
    batch: int
    features: int
    backward: bool
    trains: bool = True

    @property
    def hidden(self) -> int:
        return cuda.round_up(self.problem.hidden, ALIGNMENT)

    @property
    def weight_sets(self) -> int:
        return self.groups * len(self.problem.reverses)

    @property
    def gates(self) -> int:
        return self.problem.cell.gates

    @property
    def even_places(self) -> int:
        """A unit's places in a product that needs a power of two."""
        return 4 if self.problem.cell.is_gated else 1

    def factors(self, places: int) -> int:
        """Of a unit."""
        return places if self.backward else 1

    def sums(self, places: int) -> int:
        """Of a unit."""
        return 1 if self.backward else places

    @property
    def element_bytes(self) -> int:
        return self.problem.dtype.itemsize

    @property
    def sum_bytes(self) -> int:
        return numerics.accumulator(self.problem.dtype).itemsize

    @property
    def inputs(self) -> int:
        """The elements that a unit reads in a step."""
        return self.gates + self.backward * (1 + 2 * self.problem.cell.is_gated)

    @property
    def results(self) -> int:
        """And writes."""
        cell = self.problem.cell
        if self.backward:
            return self.gates * (1 + cell.splits_last_gate)
        return 1 + self.trains * (self.gates + 2 * cell.is_gated)

    def staging_bytes(self, rows: int, units: int, ahead: int) -> int:
        """Of `Staging::Memory`, in kernels/transfer.cuh."""
        pitch = units + 8 * (units > 8)
        return rows * ((ahead * self.inputs + 2 * self.results) * pitch * self.element_bytes + ahead * WORD)

    @property
    def is_double(self) -> bool:
        return self.element_bytes == 8

    @property
    def is_split(self) -> bool:
        """Whether each product takes three of TF32, for the accuracy of float32."""
        return self.element_bytes == 4 and not self.problem.is_tf32

    @property
    def products(self) -> int:
        """How many matrix instructions stand for one."""
        return 3 if self.is_split else 1

    def xla_microseconds(self, rows: int, weights: int, gpu: cuda.Gpu) -> float:
        """For a product of so many rows with a matrix of so many weights, in each set."""
        rate = _MULTIPLICATIONS[8 if self.is_split else self.element_bytes]
        each = max(self.element_bytes / BYTES_PER_MICROSECOND, rows / rate)
        return self.weight_sets * weights * each / gpu.multiprocessors

    def units(self, count: int, places: int) -> str:
        """The C++ type of so many neighbouring units."""
        problem, forward = self.problem, not self.backward
        element = cuda.ctype(problem.dtype, self.is_split)
        flags = problem.has_resets, forward and problem.cell_clip is not None, forward and self.trains
        layer = record("Layer", f"rnn::Cell({problem.cell.in_kernels})", self.hidden, places, *flags)
        return f"rnn::{'Forward' if forward else 'Backward'}Units<{element}, {layer}, {count}>"

    def launch(self, header: str, kernel: str, grid: cuda.Grid, arrays: Arrays, *more: Any) -> dict[Any, Any]:
        """Launches a kernel whose first parameter is `Sweep`, in kernels/sweep.cuh."""
        sweep = {
            "groups": self.groups,
            "batch": self.batch,
            "steps": self.problem.steps,
            "directions": len(self.problem.reverses),
            "reverse": self.problem.reverses == (True,),
            "clip": np.float64(self.problem.cell_clip or 0),
            **arrays._asdict(),
        }
        return cuda.launch(f"_rnn/kernels/{header}", kernel, grid, sweep, *more)


def record(name: str, *fields: int | str) -> str:
    """A struct that is a template's argument."""
    return f"rnn::{name}{{{', '.join(str(int(f) if isinstance(f, bool) else f) for f in fields)}}}"


def stored_in_order(array: Array) -> Array:
    """The same, but XLA must lay it out as its axes say. It cannot see through a flat array."""
    return lax.optimization_barrier(array.ravel()).reshape(array.shape)
