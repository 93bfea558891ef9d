"""Runs a sweep as one of XLA's products and one of our kernels (kernels/stepwise.cuh) for each step."""

import dataclasses
from typing import Any, NamedTuple

import jax.numpy as jnp
from jax import Array, lax

from jax_cudnn import _cuda as cuda
from jax_cudnn._cuda.team import THREADS
from jax_cudnn._rnn.sweep import WORD, Arrays, Sweep

_UNROLL = 8  # A turn of XLA's loop takes as long as a small step.
_PER_KERNEL = 2.5  # In microseconds.
# What one multiprocessor does in a microsecond: bytes moved, and multiplications by the bytes of a factor.
_BYTES, _MULTIPLICATIONS = 30_000, {2: 1_900_000, 4: 500_000}
_FLOAT32_MULTIPLICATIONS = 150_000  # Without tensor cores.


class _Carry(NamedTuple):
    """What one step leaves to the next."""

    factors: Array  # [G, D, B, H * factors]
    written: dict[str, Array]  # The sweep's results so far, by their names in `Arrays`.


@dataclasses.dataclass(frozen=True)
class Plan:
    """It takes any size, and keeps a projection as a second product."""

    sweep: Sweep
    gpu: cuda.Gpu

    @property
    def microseconds(self) -> float:
        sweep, problem = self.sweep, self.sweep.problem
        outputs, depth = problem.cell.gates * problem.hidden, problem.projection or problem.hidden
        weights = outputs * depth + problem.hidden * (problem.projection or 0)
        rate = _FLOAT32_MULTIPLICATIONS if sweep.is_split else _MULTIPLICATIONS[sweep.element_bytes]
        product = weights * max(sweep.element_bytes / _BYTES, sweep.batch / rate)
        unit_bytes = 4 * WORD + (sweep.gates + 1) * (WORD + 2 * sweep.element_bytes)
        work = sweep.weight_sets * (product + sweep.batch * problem.hidden * unit_bytes / _BYTES)
        kernels = 2 if problem.projection is None else 3
        return (problem.steps + sweep.backward) * (kernels * _PER_KERNEL + work / self.gpu.multiprocessors)

    def launch(self, arrays: Arrays, w_hh: Array, w_hr: Array | None) -> dict[Any, Any]:
        matrices = self._matrices(w_hh, w_hr)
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

        turns, rest = divmod(arrays.input.shape[2] + self.sweep.backward, _UNROLL)
        state = jnp.int32(0), _Carry(factors, written)
        if turns:
            state = lax.fori_loop(0, turns, lambda _, state: run(_UNROLL, *state), state)
        return {None: None} | {wanted[name]: array for name, array in run(rest, *state)[1].written.items()}

    def _matrices(self, w_hh: Array, w_hr: Array | None) -> list[Array]:
        """From factors to sums, in order. A GRU's gate of zeros is left out."""
        if self.sweep.problem.cell.splits_last_gate:
            by_unit = w_hh.reshape(*w_hh.shape[:2], -1, 4, w_hh.shape[3])
            kept = jnp.concatenate([by_unit[:, :, :, :2], by_unit[:, :, :, 3:]], 3)
            w_hh = kept.reshape(*w_hh.shape[:2], -1, w_hh.shape[3])
        matrices = [w_hh] if w_hr is None else [w_hr, w_hh]
        return matrices[::-1] if self.sweep.backward else [matrix.mT for matrix in matrices]

    def _step(self, arrays: Arrays, matrices: list[Array], carry: _Carry, first: Array, later: int) -> _Carry:
        sweep, sums = self.sweep, carry.factors
        for matrix in matrices:
            dtype = jnp.float32 if matrix is matrices[-1] else matrix.dtype
            sums = jnp.matmul(sums, matrix, precision=sweep.problem.precision, preferred_element_type=dtype)
        # Where an operand is a slice, or a result goes into one, XLA merges that with the launch, and results then no
        # longer start as the operands that they take over. The barriers keep them apart.
        read = ["input", "carries"] if sweep.backward else [] if sweep.trains else ["input"]
        given = {name: getattr(arrays, name) for name in ("lengths", "clear", "bias", *read)}
        given, written, first, sums = lax.optimization_barrier((given, carry.written, first, sums))
        outputs = {name: cuda.Output(a.shape, a.dtype, over=a) for name, a in written.items()}
        factors = cuda.Output(carry.factors.shape, carry.factors.dtype)
        # What a result overwrites is read from that result.
        places: dict[str, Any] = given | outputs | {"h0": outputs["h1"], "c0": outputs.get("c1")}
        if sweep.backward:
            places["slopes"] = outputs["output"]
        elif sweep.trains:
            places["input"] = outputs["slopes"]

        pairs = arrays.h0.shape[-1] // 2
        across = min(THREADS, 1 << (pairs - 1).bit_length())
        blocks = cuda.ceil_div(sweep.weight_sets * sweep.batch, THREADS // across), cuda.ceil_div(pairs, across)
        out = cuda.launch(
            "_rnn/kernels/stepwise.cuh",
            f"rnn::SingleStep<{sweep.units(2)}, {str(sweep.problem.cell.splits_last_gate).lower()}>",
            cuda.Grid(blocks, (across, THREADS // across)),
            sweep.parameters(arrays._replace(**places)),
            {"first": first, "later": later, "sums": sums, "factors": factors},
        )
        return lax.optimization_barrier(_Carry(out[factors], {name: out[output] for name, output in outputs.items()}))


def plans(sweep: Sweep, gpu: cuda.Gpu) -> list[Plan]:
    return [Plan(sweep, gpu)]
