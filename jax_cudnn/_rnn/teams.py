"""Plans kernels/teams.cuh, whose teams serve a tile of rows and trade one message in a step."""

import dataclasses
import itertools
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np

from jax_cudnn import _cuda as cuda
from jax_cudnn._cuda import ceil_div, round_up, team
from jax_cudnn._cuda.team import (
    BAND,
    BARRIER_BYTES,
    CHUNK_BYTES,
    FACTOR_BUFFERS,
    FRAGMENT_BYTES,
    FRAGMENT_REGISTERS,
    TERM_BUFFERS,
    TILE_ROWS,
    WARPS,
)
from jax_cudnn._rnn.sweep import Arrays, Origins, Sweep, Written, resources


class _Link(NamedTuple):
    """What a message costs, in microseconds."""

    latency: float
    per_block: float
    per_byte: tuple[float, float]


_PADDED_GATES = 4  # Of a unit, in any cell.
_CLUSTER_UNITS, _WIDE_CLUSTER_UNITS, _POLLED_UNITS = (16, 32), (40, 48), (32, 16, 8)  # Of a block.
_WORKING_REGISTERS = {4: 64, 8: 120}  # Of a thread, beside its weights; by the bytes of a sum.
_MOST_POLLED_WEIGHT_BYTES = 192 * 1024  # Of a block.
_HEAVY_WEIGHT_BYTES = 128 * 1024  # From these on, half a tile of rows saves enough.
# In microseconds. A pair has the forward pass's, and the backward pass's.
_SET_UP, _PER_WEIGHT_BYTE, _PER_SPLIT_WEIGHT_BYTE, _PER_SHARED_BYTE = 5, 2.2e-6, 1.1e-5, 5e-6
_CLUSTER = _Link(latency=0.3, per_block=0.008, per_byte=(2.7e-5, 1e-5))
_GRID = _Link(latency=0.88, per_block=0.005, per_byte=(1.4e-5, 2.6e-5))
_PER_DOUBLE_ITEM, _COUNTER = (6.5e-3, 2e-3), 0.9  # What float64 adds: slow arithmetic, and no polling.
_SHARED_STEP = 0.8  # Of its time alone, where blocks on one multiprocessor hide each other's latency.
_RESERVED_BYTES, _ALLOCATION_BYTES = 1024, 128  # The driver adds to a block's shared memory, and rounds it up.


class Team(NamedTuple):
    """As in kernels/teams.cuh."""

    blocks: int
    rows: int
    units: int
    warps: int
    bands: int
    chunks: int
    held: int
    ahead: int
    is_cluster: bool

    @property
    def threads(self) -> int:
        return 32 * self.warps

    @property
    def items(self) -> int:
        return self.units * self.rows

    @property
    def slices(self) -> int:
        """Of the depth, in the forward pass."""
        return self.warps // (self.units // 8)

    @property
    def weight_bytes(self) -> int:
        """Of a block."""
        return self.bands * self.chunks * self.threads * FRAGMENT_BYTES

    @property
    def shared_weight_bytes(self) -> int:
        return self.weight_bytes - self.held * self.threads * FRAGMENT_BYTES


@dataclasses.dataclass(frozen=True)
class Plan:
    """A sweep's launch. A team's blocks lie along the grid's x, and the teams along y."""

    sweep: Sweep
    team: Team
    gpu: cuda.Gpu

    @property
    def teams(self) -> int:
        return self.sweep.weight_sets * ceil_div(self.sweep.batch, self.team.rows)

    @property
    def message_bytes(self) -> int:
        """That a block receives: all of h, or the terms of its own units' dh."""
        sweep = self.sweep
        return self.team.blocks * self.team.items * (sweep.sum_bytes if sweep.backward else sweep.element_bytes)

    @property
    def receivers(self) -> int:
        """How many messages a step has. Forward, all blocks read the same one."""
        return self.team.blocks if self.sweep.backward else 1

    @property
    def shared_bytes(self) -> int:
        """A block's `Memory`, and the weights that follow it."""
        sweep, team, buffers = self.sweep, self.team, 2 if self.team.is_cluster else 1
        tile_bytes = CHUNK_BYTES * team.rows
        if sweep.backward:
            own = buffers * (self.message_bytes + team.chunks * tile_bytes)
        else:
            inbox = max(round_up(self.message_bytes, tile_bytes), team.slices * team.chunks * tile_bytes)
            sums = team.slices * team.rows * (team.units + 1) * _PADDED_GATES * sweep.sum_bytes
            own = buffers * inbox + sums + team.items * sweep.element_bytes
        return own + sweep.staging_bytes(team.rows, team.units, team.ahead) + team.shared_weight_bytes

    @property
    def launch_bound(self) -> int:
        """How many blocks a multiprocessor's registers are sure to hold."""
        registers = self.team.held * FRAGMENT_REGISTERS + _WORKING_REGISTERS[self.sweep.sum_bytes]
        return 2 if registers <= _registers(2 * self.team.warps) else 1

    @property
    def resident_blocks(self) -> int:
        """How many the GPU is sure to hold at once. A cooperative launch of more would fail."""
        gpu, asked = self.gpu, self.shared_bytes + BARRIER_BYTES * self.team.is_cluster
        if asked > gpu.shared_bytes_per_block:
            return 0
        taken = round_up(asked + _RESERVED_BYTES, _ALLOCATION_BYTES)
        return gpu.multiprocessors * min(self.launch_bound, gpu.shared_bytes_per_multiprocessor // taken)

    @property
    def grid(self) -> cuda.Grid:
        link: team.Link = "Cluster" if self.team.is_cluster else "Grid"
        resident = self.resident_blocks // self.team.blocks
        return team.grid(link, self.team.blocks, self.teams, resident, self.shared_bytes, self.team.threads)

    @property
    def kernel(self) -> str:
        shape = f"{self.sweep.units_type(1, _PADDED_GATES)}, {cuda.struct('rnn::Team', **self.team._asdict())}"
        name = "Scatter" if self.sweep.backward else "Gather"
        sent = 0 if self.team.is_cluster else self.receivers * self.message_bytes
        given = (
            resources(self.grid, term_bytes=sent) if self.sweep.backward else resources(self.grid, factor_bytes=sent)
        )
        return f"rnn::TeamSweep<rnn::{name}<{shape}>, {self.launch_bound}, {given}>"

    @property
    def microseconds(self) -> float:
        sweep, shape, link = self.sweep, self.team, _CLUSTER if self.team.is_cluster else _GRID
        per_weight_byte = _PER_SPLIT_WEIGHT_BYTE if sweep.is_split else _PER_WEIGHT_BYTE
        work = per_weight_byte * shape.weight_bytes + _PER_SHARED_BYTE * shape.shared_weight_bytes
        work += link.per_block * shape.blocks + link.per_byte[sweep.backward] * self.message_bytes
        work += sweep.is_double * (_PER_DOUBLE_ITEM[sweep.backward] * shape.items + _COUNTER * (not shape.is_cluster))
        waves: float
        if shape.is_cluster:
            shares = self.resident_blocks > self.gpu.multiprocessors
            waves = max(1, (_SHARED_STEP if shares else 1) * team.cluster_waves(shape.blocks, self.teams, self.gpu))
        else:
            work *= ceil_div(self.grid.wave * shape.blocks, self.gpu.multiprocessors)
            waves = ceil_div(self.teams, self.grid.wave)
        return waves * (_SET_UP + sweep.problem.steps * (link.latency + work))

    def launch(self, arrays: Arrays, origins: Origins) -> Written:
        counters, messages = self.mailboxes()
        teams = {"first": cuda.WAVE_START, "counters": counters, "messages": messages}  # As in exchange.cuh.
        return self.sweep.launch("teams.cuh", self.kernel, self.grid, arrays, teams)

    def mailboxes(self) -> tuple[cuda.Output | None, cuda.Output | None]:
        """The counters and the messages in global memory."""
        if self.team.is_cluster or self.sweep.is_double:
            return team.mailboxes(self.grid, self.receivers, self.message_bytes)
        buffers = TERM_BUFFERS if self.sweep.backward else FACTOR_BUFFERS
        return None, cuda.Output((self.grid.wave, buffers, self.receivers, self.message_bytes), np.uint8, zeroed=True)


def plans(sweep: Sweep, gpu: cuda.Gpu) -> list[Plan]:
    """Those that may be the quickest. They are few, so that another batch size seldom needs another kernel."""

    def fitting(sizes: Sequence[int], is_cluster: bool) -> Iterator[Plan]:
        for units, rows in itertools.product(sizes, (TILE_ROWS, TILE_ROWS // 2)):
            deepest_first = [Plan(sweep, _team(sweep, rows, units, ahead, is_cluster), gpu) for ahead in (4, 2)]
            if rows == TILE_ROWS or weight_bytes(units) >= _HEAVY_WEIGHT_BYTES:
                yield from [plan for plan in deepest_first if plan.resident_blocks >= plan.team.blocks][:1]

    def in_a_cluster(sizes: Sequence[int]) -> list[int]:
        return [u for u in sizes if sweep.problem.allow_clusters and ceil_div(sweep.hidden, u) <= gpu.largest_cluster]

    def weight_bytes(units: int) -> int:
        return _PADDED_GATES * units * round_up(sweep.hidden, 32) * sweep.element_bytes

    if clustered := list(fitting(in_a_cluster(_CLUSTER_UNITS), is_cluster=True)):
        return clustered
    polled = [units for units in _POLLED_UNITS if weight_bytes(units) <= _MOST_POLLED_WEIGHT_BYTES]
    return [*fitting(in_a_cluster(_WIDE_CLUSTER_UNITS)[:1], is_cluster=True), *fitting(polled[:2], is_cluster=False)]


def _team(sweep: Sweep, rows: int, units: int, ahead: int, is_cluster: bool) -> Team:
    if is_cluster:
        blocks, warps = ceil_div(sweep.hidden, units), units * TILE_ROWS // 32
    else:
        blocks, warps = round_up(sweep.hidden, 32) // units, WARPS  # Readers await whole chunks.
    team = Team(blocks, rows, units, warps, bands=0, chunks=0, held=0, ahead=ahead, is_cluster=is_cluster)
    if sweep.backward:
        bands, chunks = ceil_div(sweep.hidden, BAND * warps), units * _PADDED_GATES * sweep.element_bytes // CHUNK_BYTES
    else:
        bands, chunks = 2, ceil_div(sweep.hidden * sweep.element_bytes, CHUNK_BYTES * team.slices)
    held = min(bands * chunks, (_registers(warps) - _WORKING_REGISTERS[sweep.sum_bytes]) // FRAGMENT_REGISTERS)
    return team._replace(bands=bands, chunks=chunks, held=held)


def _registers(warps: int) -> int:
    """Of a thread, where a multiprocessor has so many warps. Each of its 4 partitions has 512 for a lane."""
    return min(255, 512 // ceil_div(warps, 4) // 8 * 8)
