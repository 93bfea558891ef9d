"""Plans kernels/narrow.cuh, where one block serves four rows."""

import dataclasses
from typing import Any

from jax import Array

from jax_cudnn import _cuda as cuda
from jax_cudnn._cuda.team import CHUNK_BYTES
from jax_cudnn._rnn.sweep import WORD, Arrays, Sweep, padded, round_up

_ROWS = 4
_WIDEST = {2: 128, 4: 96}  # By an element's bytes. A block's registers hold no more weights.
_SET_UP, _LATENCY, _PER_THREAD, _PER_WEIGHT_BYTE = 5, 0.13, 7e-4, 2.8e-6  # In microseconds.


@dataclasses.dataclass(frozen=True)
class Plan:
    """`ahead` is how many steps' inputs a thread has room for."""

    sweep: Sweep
    ahead: int
    gpu: cuda.Gpu

    @property
    def width(self) -> int:
        return round_up(self.sweep.problem.hidden, 32)

    @property
    def row_bytes(self) -> int:
        """Of one row's factors."""
        column = CHUNK_BYTES * (2 if self.sweep.sums == 1 else 1)
        return round_up(self.width * self.sweep.factors * self.sweep.element_bytes, column)

    @property
    def shared_bytes(self) -> int:
        gates = max(WORD, self.sweep.gates * self.sweep.element_bytes)
        fields = [gates, WORD, *[2 * self.sweep.element_bytes, WORD] * self.sweep.backward]  # Of `Input`.
        return _ROWS * (2 * self.row_bytes + self.ahead * self.width * round_up(sum(fields), max(fields)))

    @property
    def grid(self) -> cuda.Grid:
        return cuda.Grid(self.blocks, _ROWS * self.width, self.shared_bytes)

    @property
    def blocks(self) -> int:
        return self.sweep.weight_sets * cuda.ceil_div(self.sweep.batch, _ROWS)

    @property
    def microseconds(self) -> float:
        """Blocks that share a multiprocessor hide most of each other's latency."""
        weight_bytes = self.width * self.sweep.sums * self.row_bytes
        work = _PER_THREAD * _ROWS * self.width + _PER_WEIGHT_BYTE * weight_bytes * self.sweep.products
        sharing = cuda.ceil_div(self.blocks, self.gpu.multiprocessors)
        return _SET_UP + self.sweep.problem.steps * max(_LATENCY + work, 1.15 * sharing * work)

    def launch(self, arrays: Arrays, w_hh: Array, w_hr: Array | None) -> dict[Any, Any]:
        sweep = self.sweep
        weights = padded(sweep.matrix(w_hh, w_hr), self.width * sweep.sums, self.row_bytes // sweep.element_bytes)
        kernel = f"rnn::NarrowSweep<rnn::Narrow<{sweep.units(1)}, {self.width}, {self.ahead}>, {self.shared_bytes}>"
        parameters = sweep.parameters(arrays._replace(weights=weights))
        return cuda.launch("_rnn/kernels/narrow.cuh", kernel, self.grid, parameters)


def plans(sweep: Sweep, gpu: cuda.Gpu) -> list[Plan]:
    if sweep.problem.hidden > _WIDEST[sweep.element_bytes]:
        return []
    deepest_first = [Plan(sweep, ahead, gpu) for ahead in (8, 4)]
    return [plan for plan in deepest_first if plan.shared_bytes <= gpu.shared_bytes_per_block][:1]
