"""Runs a sweep as one of XLA's products and one of our kernels (kernels/stepwise.cuh) for each step."""

import dataclasses
from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jax_cudnn import _cuda as cuda
from jax_cudnn._core import checks
from jax_cudnn._cuda.team import THREADS
from jax_cudnn._rnn.sweep import BYTES_PER_MICROSECOND, WORD, Arrays, Origins, Sweep

_UNROLL = 8  # A turn of XLA's loop takes as long as a small step.
_UNITS = 4  # Of a thread.
_MANY_UNITS = 2**19  # In all rows.
_PER_KERNEL = 2.5  # In microseconds.


class _Carry(NamedTuple):
    """What one step leaves to the next."""

    factors: Array  # [G, D, B, factors * H]
    written: dict[str, Array]  # The sweep's results so far, by their names in `Arrays`.


@dataclasses.dataclass(frozen=True)
class Plan:
    """It takes any size, and keeps a projection as a second product."""

    sweep: Sweep
    gpu: cuda.Gpu

    @property
    def is_large(self) -> bool:
        return self.sweep.weight_sets * self.sweep.batch * self.sweep.hidden >= _MANY_UNITS

    @property
    def sums_dtype(self) -> np.dtype:
        """In a large step, h's share of the gates is rounded as x's is, since moving it takes much of the time."""
        dtype = self.sweep.problem.dtype
        return dtype if self.is_large and not self.sweep.backward else checks.accumulator(dtype)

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

    def launch(self, arrays: Arrays, origins: Origins) -> Arrays:
        w_hh, w_hr = origins.weights.w_hh, origins.weights.w_hr
        matrices = [w_hh] if w_hr is None else [w_hr, w_hh]
        matrices = matrices[::-1] if self.sweep.backward else [matrix.mT for matrix in matrices]
        is_tf32 = w_hh.dtype == jnp.float32 and not self.sweep.is_split
        if self.sweep.backward and is_tf32 and self.is_large:
            matrices = list(map(_by_column, matrices))
        wanted = {name: output for name, output in arrays._asdict().items() if isinstance(output, cuda.Output)}
        starts = {name: output.over for name, output in wanted.items()} | {"h1": arrays.h0, "c1": arrays.c0}
        written = {
            name: lax.empty(output.shape, output.dtype) if (start := starts[name]) is None else start
            for name, output in wanted.items()
        }
        factors = arrays.h0.swapaxes(1, 2).astype(w_hh.dtype)
        if self.sweep.backward:
            factors = jnp.zeros((*factors.shape[:-1], matrices[0].shape[2]), w_hh.dtype)

        def run(count: int, first: Array, carry: _Carry) -> tuple[Array, _Carry]:
            for later in range(count):
                carry = self._step(arrays, matrices, carry, first, later)
            return first + count, carry

        turns, rest = divmod(self.sweep.problem.steps + self.sweep.backward, _UNROLL)
        state = jnp.int32(0), _Carry(factors, written)
        if turns:
            state = lax.fori_loop(0, turns, lambda _, state: run(_UNROLL, *state), state)
        return arrays._replace(**run(rest, *state)[1].written)

    def _step(self, arrays: Arrays, matrices: list[Array], carry: _Carry, first: Array, later: int) -> _Carry:
        sweep, sums = self.sweep, carry.factors
        for matrix in matrices:
            dtype = self.sums_dtype if matrix is matrices[-1] else matrix.dtype
            sums = jnp.matmul(sums, matrix, precision=sweep.problem.precision, preferred_element_type=dtype)
        # Where an operand is a slice, or a result goes into one, XLA merges that with the launch, and results then no
        # longer start as the operands that they take over. The barriers keep them apart.
        read = ["input", "carries"] if sweep.backward else [] if sweep.trains else ["input"]
        given = {name: getattr(arrays, name) for name in ("lengths", "clear", "b_ih", "b_hh", *read)}
        given, written, first, sums = lax.optimization_barrier((given, carry.written, first, sums))
        outputs = {name: cuda.Output(a.shape, a.dtype, over=a) for name, a in written.items()}
        factors = cuda.Output(carry.factors.shape, carry.factors.dtype)
        # What a result overwrites is read from that result.
        places: dict[str, Any] = given | outputs | {"w_hh": None, "h0": outputs["h1"], "c0": outputs.get("c1")}
        if sweep.backward:
            places["slopes"] = outputs["output"]
        elif sweep.trains:
            places["input"] = outputs["slopes"]

        threads = sweep.hidden // _UNITS  # Of a row.
        across = min(THREADS, 1 << (threads - 1).bit_length())
        blocks = cuda.ceil_div(sweep.weight_sets * sweep.batch, THREADS // across), cuda.ceil_div(threads, across)
        out = sweep.launch(
            "stepwise.cuh",
            f"rnn::SingleStep<{sweep.units(_UNITS, sweep.gates)}, {cuda.ctype(self.sums_dtype)}>",
            cuda.Grid(blocks, (across, THREADS // across)),
            arrays._replace(**places),
            {"first": first, "later": later, "sums": sums, "factors": factors},
        )
        return lax.optimization_barrier(_Carry(out[factors], {name: out[output] for name, output in outputs.items()}))


def _by_column(matrix: Array) -> Array:
    """The same, but stored column by column, as TF32 tensor cores read it. XLA cannot see through the flat array."""
    return lax.optimization_barrier(matrix.mT.ravel()).reshape(matrix.mT.shape).mT


def plans(sweep: Sweep, gpu: cuda.Gpu) -> list[Plan]:
    return [Plan(sweep, gpu)]
