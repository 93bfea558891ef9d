"""One pass over a layer's serial part, as its plans see it. kernels/sweep.cuh explains the words."""

import dataclasses
from typing import NamedTuple

import numpy as np
from jax import Array, lax

from jax_cudnn import _cuda as cuda
from jax_cudnn._core import numerics
from jax_cudnn._rnn.cells import State
from jax_cudnn._rnn.problem import Problem, Weights

MAX_STEPS, MAX_ROWS, MAX_STEPS_IN_ALL = 2**24, 2**29, 2**32 - 1
ALIGNMENT = 8  # H is padded to a multiple of this.
WORD = 4  # The bytes of a float, and of the least that an asynchronous copy moves.
# What one multiprocessor does in a microsecond, in XLA's kernels: bytes moved, and multiplications by a factor's bytes.
BYTES_PER_MICROSECOND, _MULTIPLICATIONS = 30_000, {2: 2_400_000, 4: 900_000, 8: 150_000}


class Arrays(NamedTuple):
    """The arrays of `Sweep`, in kernels/sweep.cuh, which gives their shapes."""

    lengths: Array | None
    clear: Array | None
    w_hh: Array
    b_ih: Array | None
    b_hh: Array | None
    input: Array | None
    output: cuda.Output
    h_share: cuda.Output | None
    slopes: Array | cuda.Output | None
    carries: Array | cuda.Output | None
    h0: Array
    c0: Array | None
    h1: cuda.Output
    c1: cuda.Output | None

    @property
    def outputs(self) -> dict[str, cuda.Output]:
        """Those that the sweep writes, by name."""
        return {name: array for name, array in self._asdict().items() if isinstance(array, cuda.Output)}


class Written(NamedTuple):
    """The values of `Arrays.outputs`, once the sweep has run."""

    output: Array
    h1: Array
    c1: Array | None = None
    h_share: Array | None = None
    slopes: Array | None = None
    carries: Array | None = None

    @property
    def state(self) -> State:
        return (self.h1,) if self.c1 is None else (self.h1, self.c1)


class Origins(NamedTuple):
    """What XLA makes `Arrays.input` and `Arrays.w_hh` of. Where a plan multiplies these itself, XLA drops that work."""

    x: Array
    weights: Weights


@dataclasses.dataclass(frozen=True)
class Sweep:
    """A pass of `groups` members of an ensemble, over `batch` rows each.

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
    def padded_gates(self) -> int:
        """A unit's gates in a product that needs a power of two."""
        return 4 if self.problem.cell.is_gated else 1

    def factors(self, gates: int) -> int:
        """Of a unit that has so many gates in the product."""
        return gates if self.backward else 1

    def sums(self, gates: int) -> int:
        """Of a unit that has so many gates in the product."""
        return 1 if self.backward else gates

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
        """The elements that a unit writes in a step."""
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

    def units_type(self, count: int, padded_gates: int) -> str:
        """The C++ type of so many neighbouring units, in kernels/passes.cuh."""
        problem, forward = self.problem, not self.backward
        layer = cuda.struct(
            "rnn::Layer",
            cell=f"rnn::Cell::{problem.cell.in_kernels}",
            hidden=self.hidden,
            padded_gates=padded_gates,
            clears=problem.has_resets,
            clips=forward and problem.cell_clip is not None,
            saves=forward and self.trains,
        )
        element = cuda.ctype(problem.dtype, self.is_split)
        return f"rnn::{'Forward' if forward else 'Backward'}Units<{element}, {layer}, {count}>"

    def parameter(self, arrays: Arrays) -> dict[str, object]:
        """Every kernel's first: `Sweep`, in kernels/sweep.cuh."""
        return {
            "groups": self.groups,
            "batch": self.batch,
            "steps": self.problem.steps,
            "directions": len(self.problem.reverses),
            "reverse": self.problem.reverses == (True,),
            "clip": np.float64(self.problem.cell_clip or 0),
            **arrays._asdict(),
        }

    def launch(self, header: str, kernel: str, grid: cuda.Grid, arrays: Arrays, second_parameter: object) -> Written:
        """Launches a kernel that runs all steps."""
        results = cuda.launch(f"_rnn/kernels/{header}", kernel, grid, self.parameter(arrays), second_parameter)
        return Written(**{name: results[output] for name, output in arrays.outputs.items()})


def resources(grid: cuda.Grid, factor_bytes: int = 0, term_bytes: int = 0) -> str:
    """`Resources`, in kernels/sweep.cuh."""
    block = {"threads": grid.threads, "shared_bytes": grid.shared_bytes}
    return cuda.struct("rnn::Resources", **block, factor_bytes=factor_bytes, term_bytes=term_bytes)


def stored_in_order(array: Array) -> Array:
    """The same, but XLA must lay it out as its axes say. It cannot see through a flat array."""
    return lax.optimization_barrier(array.ravel()).reshape(array.shape)
