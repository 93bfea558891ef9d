"""Runs a sweep as one of XLA's products and one of our kernels (kernels/stepwise.cuh) for each step."""

import dataclasses
from typing import Any

import jax.numpy as jnp
from jax import Array, lax

from jax_cudnn import _cuda as cuda
from jax_cudnn._cuda.team import THREADS
from jax_cudnn._rnn.sweep import Arrays, Sweep

_UNROLL = 8  # A turn of XLA's loop takes as long as a small step.


@dataclasses.dataclass(frozen=True)
class Plan:
    """It takes any size, and keeps a projection as a second product."""

    sweep: Sweep

    def launch(self, arrays: Arrays, w_hh: Array, w_hr: Array | None) -> dict[Any, Any]:
        sweep, dtype, hidden = self.sweep, w_hh.dtype, arrays.h0.shape[-1]
        if sweep.problem.cell.splits_last_gate:
            by_unit = w_hh.reshape(*w_hh.shape[:2], hidden, 4, -1)
            w_hh = jnp.concatenate([by_unit[:, :, :, :2], by_unit[:, :, :, 3:]], 3).reshape(*w_hh.shape[:2], -1, hidden)
        matrices = [w_hh] if w_hr is None else [w_hr, w_hh]
        matrices = matrices[::-1] if sweep.backward else [matrix.mT for matrix in matrices]

        def advance(carry: Any, first: Array, later: int) -> Any:
            sums, written = carry
            for matrix in matrices:
                kept = jnp.float32 if matrix is matrices[-1] else dtype
                sums = jnp.matmul(sums, matrix, precision=sweep.problem.precision, preferred_element_type=kept)
            outputs = {name: cuda.Output(a.shape, a.dtype, over=a) for name, a in written.items()}
            factors = cuda.Output(carry[0].shape, dtype)
            out = self._step(arrays, outputs, {"first": first, "later": later, "sums": sums, "factors": factors})
            return out[factors], {name: out[output] for name, output in outputs.items()}

        def run(carry: Any, first: Array, count: int) -> Any:
            for later in range(count):
                carry = advance(carry, first, later)
            return carry

        wanted = {name: a for name, a in arrays._asdict().items() if isinstance(a, cuda.Output)}
        starts = {name: a.over for name, a in wanted.items()} | {"h1": arrays.h0, "c1": arrays.c0}
        written = {name: lax.empty(a.shape, a.dtype) if starts[name] is None else starts[name] for name, a in wanted.items()}
        first_h = arrays.h0.swapaxes(1, 2).astype(dtype)
        carry = jnp.zeros((*first_h.shape[:-1], w_hh.shape[2]), dtype) if sweep.backward else first_h, written
        turns, rest = divmod(arrays.input.shape[2] + sweep.backward, _UNROLL)
        first = jnp.int32(0)
        if turns:
            turn = lambda _, state: (state[0] + _UNROLL, run(state[1], state[0], _UNROLL))
            first, carry = lax.fori_loop(0, turns, turn, (first, carry))
        return {None: None} | {wanted[name]: array for name, array in run(carry, first, rest)[1].items()}

    def _step(self, arrays: Arrays, outputs: dict[str, cuda.Output], step: dict[str, Any]) -> dict[Any, Any]:
        """What a result overwrites is read from that result."""
        sweep, pairs = self.sweep, arrays.h0.shape[-1] // 2
        read = {"h0": outputs["h1"], "c0": outputs.get("c1")}
        if sweep.backward:
            read["slopes"] = outputs["output"]
        elif "slopes" in outputs:
            read["input"] = outputs["slopes"]
        across = min(THREADS, 1 << (pairs - 1).bit_length())
        blocks = cuda.ceil_div(sweep.weight_sets * sweep.batch, THREADS // across), cuda.ceil_div(pairs, across)
        kernel = f"rnn::SingleStep<{sweep.units(2, arrays)}, {str(sweep.problem.cell.splits_last_gate).lower()}>"
        grid = cuda.Grid(blocks, (across, THREADS // across))
        parameters = sweep.parameters(arrays._replace(**outputs | read))
        return cuda.launch("_rnn/kernels/stepwise.cuh", kernel, grid, parameters, step)
