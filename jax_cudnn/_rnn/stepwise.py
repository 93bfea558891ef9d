"""Runs a sweep as one of XLA's products and one of our kernels (kernels/stepwise.cuh) for each step."""

import dataclasses
from functools import partial
from typing import NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jax_cudnn import _cuda as cuda
from jax_cudnn._core import numerics
from jax_cudnn._cuda.team import THREADS
from jax_cudnn._rnn.problem import Weights
from jax_cudnn._rnn.sweep import (
    ALIGNMENT,
    BYTES_PER_MICROSECOND,
    WORD,
    Arrays,
    Origins,
    Sweep,
    Written,
    stored_in_order,
)

_UNROLL = 16  # An iteration of XLA's loop takes as long as a small step.
_FEW_UNITS, _MANY_UNITS = 2**16, 2**19  # In all rows.
_PER_KERNEL = 2.7  # In microseconds.


class _Matrix(NamedTuple):
    """`[G, D, slices, ...]`, and its last two axes: `k` for the depth and `n` for the sums."""

    array: Array
    axes: str


class _Carry(NamedTuple):
    """What one step leaves to the next."""

    factors: Array  # [G, D, slices, rows, factors / slices * H]
    written: dict[str, Array]  # The sweep's results so far, by their names in `Arrays`.


@dataclasses.dataclass(frozen=True)
class Plan:
    """It takes any size, and keeps a projection as a second product."""

    sweep: Sweep
    gpu: cuda.Gpu

    @property
    def units(self) -> int:
        """In all rows."""
        return self.sweep.weight_sets * self.sweep.batch * self.sweep.hidden

    @property
    def units_per_thread(self) -> int:
        return 1 if self.units <= _FEW_UNITS or self.sweep.is_double else 4

    @property
    def rows(self) -> int:
        """Of the product. XLA would pad a 16-bit one in every step, or widen it if it had one row."""
        return cuda.round_up(self.sweep.batch, ALIGNMENT if self.sweep.element_bytes == 2 else 1)

    @property
    def slices(self) -> int:
        """Of the product's depth. Backward there may be too few sums to fill the GPU, so each gate gets its own."""
        is_deep = self.sweep.backward and self.sweep.problem.projection is None and self.units <= _MANY_UNITS
        return self.sweep.gates if is_deep else 1

    @property
    def sums_dtype(self) -> np.dtype:
        """In a large step, h's share of the gates is rounded as x's is, since moving it takes much of the time."""
        dtype = self.sweep.problem.dtype
        return dtype if self.units >= _MANY_UNITS and not self.sweep.backward else numerics.accumulator(dtype)

    @property
    def microseconds(self) -> float:
        sweep, problem = self.sweep, self.sweep.problem
        outputs, depth = problem.cell.gates * problem.hidden, problem.projection or problem.hidden
        weights = outputs * depth + problem.hidden * (problem.projection or 0)
        elements = sweep.inputs + sweep.results + sweep.factors(sweep.gates)
        unit_bytes = elements * sweep.element_bytes + sweep.sums(sweep.gates) * self.sums_dtype.itemsize + 2 * WORD
        moved = sweep.weight_sets * sweep.batch * problem.hidden * unit_bytes
        work = sweep.xla_microseconds(sweep.batch, weights, self.gpu)
        work += moved / BYTES_PER_MICROSECOND / self.gpu.multiprocessors
        kernels = 2 if problem.projection is None else 3
        return (problem.steps + sweep.backward) * (kernels * _PER_KERNEL + work)

    def launch(self, arrays: Arrays, origins: Origins) -> Written:
        matrices = self._matrices(origins.weights)
        starts = {name: output.over for name, output in arrays.outputs.items()} | {"h1": arrays.h0, "c1": arrays.c0}
        written = {
            name: lax.empty(output.shape, output.dtype) if (start := starts[name]) is None else start
            for name, output in arrays.outputs.items()
        }
        factors = cuda.pad(arrays.h0.swapaxes(1, 2)[:, :, None], {3: self.rows}).astype(self.sweep.problem.dtype)
        if self.sweep.backward:
            depth = self.sweep.gates * self.sweep.hidden // self.slices
            factors = jnp.zeros_like(factors, shape=(*factors.shape[:2], self.slices, self.rows, depth))

        def run(count: int, iteration: Array, carry: _Carry) -> _Carry:
            for offset in range(count):
                carry = self._step(arrays, matrices, carry, iteration, offset)
            return carry

        iterations, rest = divmod(self.sweep.problem.steps + self.sweep.backward, _UNROLL)
        carry = _Carry(factors, written)
        if iterations:
            carry = lax.fori_loop(np.int32(0), np.int32(iterations), partial(run, _UNROLL), carry)
        return Written(**run(rest, jnp.int32(iterations), carry).written)

    def _matrices(self, weights: Weights) -> list[_Matrix]:
        """In the order in which a step multiplies by them."""
        sweep, arrays = self.sweep, [weights.w_hh]
        if weights.w_hr is not None:
            projected = cuda.round_up(weights.w_hh.shape[-1], ALIGNMENT)
            arrays = [cuda.pad(weights.w_hr, {-2: projected}), cuda.pad(weights.w_hh, {-1: projected})]
        arrays = [array.reshape(*array.shape[:2], self.slices, -1, array.shape[-1]) for array in arrays]
        if not sweep.backward:
            return [_Matrix(array, "nk") for array in arrays]
        if sweep.problem.is_tf32 and self.rows > 1:  # TF32 tensor cores read the depth as the last axis.
            return [_Matrix(stored_in_order(array.mT), "nk") for array in arrays[::-1]]
        return [_Matrix(array, "kn") for array in arrays[::-1]]

    def _step(self, arrays: Arrays, matrices: list[_Matrix], carry: _Carry, iteration: Array, offset: int) -> _Carry:
        sweep, sums = self.sweep, carry.factors
        for matrix in matrices:
            dtype = self.sums_dtype if matrix is matrices[-1] else sweep.problem.dtype
            multiply = partial(jnp.einsum, precision=sweep.problem.precision, preferred_element_type=dtype)
            sums = multiply(f"gdpbk,gdp{matrix.axes}->gdpbn", sums, matrix.array)
        # Where an operand is a slice, or a result goes into one, XLA merges that with the launch, and results then no
        # longer start as the operands that they take over. The barriers keep them apart.
        read = ["input", "carries"] if sweep.backward else [] if sweep.trains else ["input"]
        given = {name: getattr(arrays, name) for name in ("lengths", "clear", "b_ih", "b_hh", *read)}
        given, written, iteration, sums = lax.optimization_barrier((given, carry.written, iteration, sums))
        outputs = {name: cuda.Output.like(a, over=a) for name, a in written.items()}
        factors = cuda.Output.like(carry.factors)
        # What a result overwrites is read from that result.
        in_place = given | outputs | {"w_hh": None, "h0": outputs["h1"], "c0": outputs.get("c1")}
        if sweep.backward:
            in_place["slopes"] = outputs["output"]
        elif sweep.trains:
            in_place["input"] = outputs["slopes"]

        threads = sweep.hidden // self.units_per_thread  # Of a row.
        across = min(THREADS, 1 << (threads - 1).bit_length())
        blocks = cuda.ceil_div(sweep.weight_sets * self.rows, THREADS // across), cuda.ceil_div(threads, across)
        units = sweep.units_type(self.units_per_thread, sweep.gates)
        out = cuda.launch(
            "_rnn/kernels/stepwise.cuh",
            f"rnn::SingleStep<{units}, {cuda.ctype(self.sums_dtype)}, {self.slices}>",
            cuda.Grid(blocks, (across, THREADS // across)),
            sweep.parameter(arrays) | in_place,
            {
                "iteration": iteration,
                "unroll": _UNROLL,
                "offset": offset,
                "rows": self.rows,
                "sums": sums,
                "factors": factors,
            },
        )
        return lax.optimization_barrier(_Carry(out[factors], {name: out[output] for name, output in outputs.items()}))


def plans(sweep: Sweep, gpu: cuda.Gpu) -> list[Plan]:
    return [Plan(sweep, gpu)]
