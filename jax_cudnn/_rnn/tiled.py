"""Plans kernels/tiled.cuh, whose teams cut the weights both ways."""

import dataclasses
import itertools
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from jax_cudnn import _cuda as cuda
from jax_cudnn._cuda import ceil_div, round_up, team
from jax_cudnn._cuda.team import (
    BAND,
    CHUNK_BYTES,
    FACTOR_BUFFERS,
    FRAGMENT_BYTES,
    FRAGMENT_REGISTERS,
    TERM_BUFFERS,
    THREADS,
    TILE_ROWS,
    WARPS,
)
from jax_cudnn._rnn.sweep import BYTES_PER_MICROSECOND, WORD, Arrays, Origins, Sweep, Written, resources

_ROWS = 8, 16, 24, 32, 40, 48, 64  # Of a team.
_REGISTERS = 208  # Of a thread's 255, for what `Plan.working_registers` counts and for weights.
_MOST_AWAITED_WORDS = 64  # Of a thread's terms.
_IN_FLIGHT, _MOST_STREAMED = 4, 112  # Of a warp's fragments. More would take long to compile, and gain little.
_BLOCK_FRAGMENT_BYTES = THREADS * FRAGMENT_BYTES  # One fragment of each warp.
# In microseconds.
_SET_UP, _PER_MESSAGE, _PER_MESSAGE_BYTE, _PER_SLICE, _PER_PRODUCT = 15, 0.65, 3.5e-5, 0.055, 0.0155
_PER_SHARED_BYTE, _PER_SLOT, _PER_TRAINING_SLOT = 3.8e-6, 0.33, 0.52


class Tiling(NamedTuple):
    """As in kernels/tiled.cuh."""

    width: int
    rows: int
    units: int
    panels: int
    slices: int
    warp_slices: int
    bands: int
    chunks: int
    held: int = 0
    streamed: int = 0

    @property
    def blocks(self) -> int:
        return self.panels * self.slices

    @property
    def outputs(self) -> int:
        """Of a panel."""
        return WARPS // self.warp_slices * self.bands * BAND

    @property
    def slots(self) -> int:
        """The pairs of units that a thread has."""
        return ceil_div(self.rows, THREADS // (self.units // 2))

    @property
    def slice_bytes(self) -> int:
        """Of the factors that a block reads."""
        return self.rows * self.warp_slices * self.chunks * CHUNK_BYTES

    @property
    def in_shared(self) -> int:
        """A warp's fragments that are in shared memory."""
        return self.bands * self.chunks - self.held - self.streamed

    @property
    def shared_bytes(self) -> int:
        terms = self.warp_slices * self.rows * (self.outputs + 4) * WORD if self.slices == 1 else 0
        return self.slice_bytes + terms + self.in_shared * _BLOCK_FRAGMENT_BYTES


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
    def factor_bytes(self) -> int:
        """Of a team's factors in one step, unless they stay in shared memory."""
        tiling, sweep = self.tiling, self.sweep
        unit_bytes = sweep.factors(sweep.padded_gates) * sweep.element_bytes
        return 0 if tiling.panels == 1 else tiling.rows * tiling.width * unit_bytes

    @property
    def term_bytes(self) -> int:
        """Of a team's terms in one step, unless they stay in shared memory."""
        return 0 if self.tiling.slices == 1 else self.tiling.blocks * self.tiling.rows * self.tiling.outputs * WORD

    @property
    def working_registers(self) -> int:
        """A thread's, for its sums, the fragments in flight, and its units' state and inputs."""
        tiling, sweep = self.tiling, self.sweep
        sums = tiling.bands * tiling.rows // 2 * (1 + sweep.is_split)
        terms = tiling.slices * (2 * sweep.sums(sweep.padded_gates) + 1) + 8
        sums = max(sums, (tiling.slices > 1) * tiling.slots * terms)
        inputs = sweep.inputs * sweep.element_bytes // 2
        return sums + tiling.bands * FRAGMENT_REGISTERS * sweep.products + tiling.slots * (inputs + 10)

    @property
    def grid(self) -> cuda.Grid:
        resident = self.gpu.multiprocessors // self.tiling.blocks
        return team.grid("Grid", self.tiling.blocks, self.teams, resident, self.tiling.shared_bytes)

    @property
    def kernel(self) -> str:
        tiling = cuda.struct("rnn::Tiling", **self.tiling._asdict())
        shape = f"{self.sweep.units_type(2, self.sweep.padded_gates)}, {tiling}"
        return f"rnn::TiledSweep<rnn::Tiled<{shape}>, {resources(self.grid, self.factor_bytes, self.term_bytes)}>"

    @property
    def microseconds(self) -> float:
        tiling, sweep = self.tiling, self.sweep
        tiles, fragments = tiling.rows / TILE_ROWS, tiling.bands * tiling.chunks
        read = WARPS * tiling.chunks * CHUNK_BYTES * tiling.rows + (fragments - tiling.held) * _BLOCK_FRAGMENT_BYTES
        step = max(_PER_PRODUCT * fragments * tiles * sweep.products, _PER_SHARED_BYTE * read)
        streaming = tiling.streamed * _BLOCK_FRAGMENT_BYTES / BYTES_PER_MICROSECOND
        step = max(step, streaming)
        step += tiling.slots * (_PER_TRAINING_SLOT if sweep.trains else _PER_SLOT)
        if self.factor_bytes:
            step += _PER_MESSAGE + _PER_MESSAGE_BYTE * tiling.slice_bytes
        if self.term_bytes:
            step += _PER_MESSAGE + _PER_MESSAGE_BYTE * tiling.rows * tiling.outputs * WORD + _PER_SLICE * tiling.slices
        return ceil_div(self.teams, self.grid.wave) * (_SET_UP + 3 * streaming + sweep.problem.steps * step)

    def launch(self, arrays: Arrays, origins: Origins) -> Written:
        zeros = lambda size: cuda.Output((self.grid.wave, size), np.uint8, zeroed=True) if size else None
        streamed = self.grid.wave, self.tiling.blocks, self.tiling.streamed, _BLOCK_FRAGMENT_BYTES
        workspace = {
            "first_team": cuda.WAVE_START,
            "factors": zeros(FACTOR_BUFFERS * self.factor_bytes),
            "terms": zeros(TERM_BUFFERS * self.term_bytes),
            "weights": cuda.Output(streamed, np.uint8) if self.tiling.streamed else None,
        }
        return self.sweep.launch("tiled.cuh", self.kernel, self.grid, arrays, workspace)


def plans(sweep: Sweep, gpu: cuda.Gpu) -> Iterator[Plan]:
    """All that fit the GPU."""
    for tiling in filter(None, (_with_weights_placed(Plan(sweep, each, gpu)) for each in _tilings(sweep, gpu))):
        # A projection's two matrices are smaller than their product, which these kernels take.
        may_stream = not sweep.problem.projection and 2 * tiling.blocks > gpu.multiprocessors
        if tiling.streamed <= may_stream * _MOST_STREAMED:
            yield Plan(sweep, tiling, gpu)


def _with_weights_placed(plan: Plan) -> Tiling | None:
    """They go to registers, then to shared memory, and are streamed only if both are full."""
    tiling, fragments = plan.tiling, plan.tiling.bands * plan.tiling.chunks
    free_bytes = plan.gpu.shared_bytes_per_block - tiling._replace(held=fragments).shared_bytes
    registers, shared = (_REGISTERS - plan.working_registers) // FRAGMENT_REGISTERS, free_bytes // _BLOCK_FRAGMENT_BYTES
    if fragments <= registers + shared:
        tiling = tiling._replace(held=min(fragments, registers))
    else:
        held = registers - _IN_FLIGHT
        tiling = tiling._replace(held=held, streamed=round_up(fragments - held - shared, _IN_FLIGHT))
    return tiling if min(tiling.held, shared, tiling.in_shared) >= 0 else None


def _tilings(sweep: Sweep, gpu: cuda.Gpu) -> Iterator[Tiling]:
    """Where a message stays in a block, that block owns the units at its other end."""
    width, sums = round_up(sweep.hidden, 32), sweep.sums(sweep.padded_gates)
    factor_bytes = sweep.factors(sweep.padded_gates) * sweep.element_bytes
    depth = width * factor_bytes // CHUNK_BYTES
    for warp_slices, bands, rows in itertools.product((1, 2, 4, 8), (1, 2, 3, 4), _ROWS):
        panels = ceil_div(width * sums, outputs := WARPS // warp_slices * bands * BAND)
        most_slices = min(gpu.multiprocessors // panels, depth if warp_slices == 1 else 1)
        for chunks in sorted({ceil_div(depth, warp_slices * slices) for slices in range(1, most_slices + 1)}):
            if (slices := ceil_div(depth, warp_slices * chunks)) == 1:
                units = outputs // sums
            elif panels == 1:
                units = chunks * CHUNK_BYTES // factor_bytes
            else:
                units = round_up(ceil_div(width, panels * slices), 2)
            tiling = Tiling(width, rows, units, panels, slices, warp_slices, bands, chunks)
            if units <= 2 * THREADS and tiling.slots * slices * 2 * sums <= _MOST_AWAITED_WORDS:
                yield tiling
