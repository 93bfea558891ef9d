"""Plans kernels/tiled.cuh, whose teams cut the weights both ways."""

import dataclasses
import itertools
from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np
from jax import Array

from jax_cudnn import _cuda as cuda
from jax_cudnn._cuda import ceil_div, team
from jax_cudnn._cuda.team import CHUNK_BYTES, FACTOR_BUFFERS, TERM_BUFFERS, THREADS, TILE_ROWS, WARPS
from jax_cudnn._rnn.sweep import WORD, Arrays, Sweep, padded, round_up

_BAND, _FRAGMENT_REGISTERS = 16, 8
_ROWS = 8, 16, 24, 32, 40, 48, 64
_REGISTERS = 208  # Of a thread's 255, for what `Plan.working_registers` counts and for weights.
_MOST_AWAITED_WORDS = 64  # Of a thread's terms.
# In microseconds. They put 48 sweeps within 21% of their times.
_SET_UP, _PER_MESSAGE, _PER_MESSAGE_BYTE, _PER_SLICE, _PER_PRODUCT = 15, 0.95, 3.5e-5, 0.077, 0.0155
_PER_SLOT, _PER_TRAINING_SLOT = 0.17, 0.53


class Tiling(NamedTuple):
    """As in kernels/tiled.cuh."""

    width: int
    rows: int
    units: int
    groups: int
    slices: int
    bands: int
    chunks: int
    held: int

    @property
    def blocks(self) -> int:
        return self.groups * self.slices

    @property
    def outputs(self) -> int:
        """Of a group."""
        return WARPS * self.bands * _BAND

    @property
    def slots(self) -> int:
        """The pairs of units that a thread has."""
        return ceil_div(self.rows, THREADS // (self.units // 2))

    @property
    def shared_bytes(self) -> int:
        terms = self.rows * (self.outputs + 4) * WORD if self.slices == 1 else 0
        return terms + CHUNK_BYTES * (self.chunks * self.rows + (self.chunks - self.held) * self.outputs)


@dataclasses.dataclass(frozen=True)
class Plan:
    """A sweep's launch."""

    sweep: Sweep
    tiling: Tiling
    gpu: cuda.Gpu

    @property
    def teams(self) -> int:
        return self.sweep.weight_sets * ceil_div(self.sweep.batch, self.tiling.rows)

    @property
    def wave(self) -> int:
        return min(self.teams, self.gpu.multiprocessors // self.tiling.blocks)

    @property
    def factor_bytes(self) -> int:
        """Of a team's message, unless it stays in shared memory."""
        tiling, sweep = self.tiling, self.sweep
        is_kept = tiling.groups == 1 and tiling.slices > 1
        return 0 if is_kept else tiling.rows * tiling.width * sweep.factors * sweep.element_bytes

    @property
    def term_bytes(self) -> int:
        """Likewise."""
        return 0 if self.tiling.slices == 1 else self.tiling.blocks * self.tiling.rows * self.tiling.outputs * WORD

    @property
    def working_registers(self) -> int:
        """A thread's, for its sums, the fragments in flight, and its units' state and inputs."""
        tiling, sweep = self.tiling, self.sweep
        sums = tiling.bands * tiling.rows // 2 * (1 + sweep.is_split)
        sums = max(sums, (tiling.slices > 1) * tiling.slots * (tiling.slices * (2 * sweep.sums + 1) + 8))
        inputs = (sweep.gates + 3 * sweep.backward) * sweep.element_bytes // 2
        return sums + tiling.bands * _FRAGMENT_REGISTERS * sweep.products + tiling.slots * (inputs + 10)

    @property
    def grid(self) -> cuda.Grid:
        return team.grid("Grid", self.tiling.blocks, self.teams, self.wave, self.tiling.shared_bytes)

    @property
    def microseconds(self) -> float:
        tiling, sweep = self.tiling, self.sweep
        step = _PER_PRODUCT * tiling.bands * tiling.chunks * tiling.rows / TILE_ROWS * sweep.products
        step += tiling.slots * (_PER_TRAINING_SLOT if sweep.trains else _PER_SLOT)
        if self.factor_bytes:
            step += _PER_MESSAGE + _PER_MESSAGE_BYTE * tiling.rows * tiling.chunks * CHUNK_BYTES
        if self.term_bytes:
            step += _PER_MESSAGE + _PER_MESSAGE_BYTE * tiling.rows * tiling.outputs * WORD + _PER_SLICE * tiling.slices
        return ceil_div(self.teams, self.wave) * (_SET_UP + sweep.problem.steps * step)

    def launch(self, arrays: Arrays, w_hh: Array, w_hr: Array | None) -> dict[Any, Any]:
        sweep, tiling = self.sweep, self.tiling
        depth = tiling.slices * tiling.chunks * CHUNK_BYTES // sweep.element_bytes
        weights = padded(sweep.matrix(w_hh, w_hr), tiling.groups * tiling.outputs, depth)
        shape = f"{sweep.units(2)}, rnn::Tiling{{{', '.join(map(str, tiling))}}}"
        kernel = f"rnn::TiledSweep<rnn::Tiled<{shape}>, {tiling.shared_bytes}>"
        zeros = lambda size: cuda.Output((self.wave, size), np.uint8, zeroed=True) if size else None
        mail = {
            "first_team": cuda.WAVE_START,
            "factors": zeros(FACTOR_BUFFERS * self.factor_bytes),
            "terms": zeros(TERM_BUFFERS * self.term_bytes),
        }
        parameters = sweep.parameters(arrays._replace(weights=weights))
        return cuda.launch("_rnn/kernels/tiled.cuh", kernel, self.grid, parameters, mail)


def plans(sweep: Sweep, gpu: cuda.Gpu) -> Iterator[Plan]:
    """All that fit the GPU, each with as many weights in registers as there is room for."""
    for tiling in _tilings(sweep, gpu):
        spare = _REGISTERS - Plan(sweep, tiling, gpu).working_registers
        tiling = tiling._replace(held=min(tiling.chunks, spare // (tiling.bands * _FRAGMENT_REGISTERS)))
        if spare >= 0 and tiling.shared_bytes <= gpu.shared_bytes_per_block:
            yield Plan(sweep, tiling, gpu)


def _tilings(sweep: Sweep, gpu: cuda.Gpu) -> Iterator[Tiling]:
    """Where a message stays in a block, that block owns the units at its other end."""
    width, factor_bytes = round_up(sweep.problem.hidden, 32), sweep.factors * sweep.element_bytes
    depth = width * factor_bytes // CHUNK_BYTES
    for bands, rows in itertools.product((1, 2, 3, 4), _ROWS):
        groups = ceil_div(width * sweep.sums, outputs := WARPS * bands * _BAND)
        for chunks in sorted({ceil_div(depth, slices) for slices in range(1, gpu.multiprocessors // groups + 1)}):
            if (slices := ceil_div(depth, chunks)) == 1:
                units = outputs // sweep.sums
            elif groups == 1:
                units = chunks * CHUNK_BYTES // factor_bytes
            else:
                units = round_up(ceil_div(width, groups * slices), 2)
            tiling = Tiling(width, rows, units, groups, slices, bands, chunks, held=0)
            if units <= 2 * THREADS and tiling.slots * slices * 2 * sweep.sums <= _MOST_AWAITED_WORDS:
                yield tiling
