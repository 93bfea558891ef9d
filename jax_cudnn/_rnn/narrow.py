"""Plans kernels/narrow.cuh, whose teams serve up to four rows."""

import dataclasses
import itertools
from collections.abc import Iterator

from jax_cudnn import _cuda as cuda
from jax_cudnn._cuda import ceil_div, round_up, team
from jax_cudnn._cuda.team import BARRIER_BYTES, CHUNK_BYTES
from jax_cudnn._rnn.sweep import Arrays, Origins, Sweep, Written, resources

_ROWS, _WARP_UNITS = 4, 8  # A warp has a lane for each unit of each row.
_WIDEST_BLOCK = 64  # The most units of a team that is one block.
_CLUSTER_WARPS, _MOST_UNIT_BYTES = 4, 2048  # In a cluster: a block's warps, and one unit's weights.
# In microseconds.
_SET_UP, _BLOCK_LATENCY, _PER_WARP, _PER_WEIGHT_BYTE = 4, 0.06, 0.011, 2.9e-6
_CLUSTER_LATENCY, _PER_ROW_BYTE = 0.25, 3e-4
_PER_SCALAR_ROW_BYTE, _PER_SCALAR_WEIGHT_BYTE = 1e-4, 1.65e-6  # Without the matrix instruction, each row costs.
_SHARED_WORK = 1.3  # Of its own time, where blocks on one multiprocessor hide each other's latency.


@dataclasses.dataclass(frozen=True)
class Plan:
    """A team of `blocks`, of `warps` each, serves `rows`. A thread has room for the inputs of `ahead` steps."""

    sweep: Sweep
    blocks: int
    rows: int
    warps: int
    ahead: int
    gpu: cuda.Gpu

    @property
    def unit_bytes(self) -> int:
        """Of one unit's factors."""
        return self.sweep.factors(self.sweep.padded_gates) * self.sweep.element_bytes

    @property
    def row_bytes(self) -> int:
        """Of one row's factors, in whole columns of `NarrowFactors`."""
        has_one_sum = self.sweep.sums(self.sweep.padded_gates) == 1
        column = CHUNK_BYTES * ((4 if self.sweep.is_split else 2) if has_one_sum else 1)
        return round_up(self.blocks * self.warps * _WARP_UNITS * self.unit_bytes, column)

    @property
    def shared_bytes(self) -> int:
        factors = 2 * _ROWS * self.row_bytes
        if self.blocks == 1:
            return factors + self.sweep.staging_bytes(_ROWS, self.warps * _WARP_UNITS, self.ahead)
        return factors + self.warps * (32 * self.unit_bytes + self.sweep.staging_bytes(_ROWS, _WARP_UNITS, self.ahead))

    @property
    def teams(self) -> int:
        return self.sweep.weight_sets * ceil_div(self.sweep.batch, self.rows)

    @property
    def grid(self) -> cuda.Grid:
        if self.blocks == 1:
            return team.grid("Block", 1, self.teams, 0, self.shared_bytes, 2 * 32 * self.warps)
        return team.grid("Cluster", self.blocks, self.teams, 0, self.shared_bytes, 32 * self.warps)

    @property
    def kernel(self) -> str:
        units = self.sweep.units_type(1, self.sweep.padded_gates)
        team = f"InBlock<{units}" if self.blocks == 1 else f"InCluster<{units}, {self.blocks}"
        return f"rnn::NarrowSweep<rnn::{team}, {self.rows}, {self.warps}, {self.ahead}>, {resources(self.grid)}>"

    @property
    def microseconds(self) -> float:
        sweep, steps = self.sweep, self.sweep.problem.steps
        weight_bytes = _WARP_UNITS * sweep.sums(sweep.padded_gates) * self.row_bytes
        product = weight_bytes * (_PER_SCALAR_WEIGHT_BYTE * self.rows if sweep.is_split else _PER_WEIGHT_BYTE)
        if self.blocks > 1:
            scalar = _PER_SCALAR_ROW_BYTE * self.row_bytes + self.warps * product
            step = _CLUSTER_LATENCY + (scalar if sweep.is_split else _PER_ROW_BYTE * self.row_bytes)
            return team.cluster_waves(self.blocks, self.teams, self.gpu) * (_SET_UP + steps * step)
        work = self.warps * (_PER_WARP + product)
        sharing = ceil_div(self.teams, self.gpu.multiprocessors)
        return max(_SET_UP + steps * (_BLOCK_LATENCY + work), sharing * (_SET_UP + steps * _SHARED_WORK * work))

    def launch(self, arrays: Arrays, origins: Origins) -> Written:
        return self.sweep.launch("narrow.cuh", self.kernel, self.grid, arrays, cuda.WAVE_START)


def plans(sweep: Sweep, gpu: cuda.Gpu) -> Iterator[Plan]:
    """All that fit the GPU."""
    for (blocks, warps), rows in itertools.product(_shapes(sweep, gpu), (_ROWS, 2, 1) if sweep.is_split else [_ROWS]):
        deepest_first = [Plan(sweep, blocks, rows, warps, ahead, gpu) for ahead in (8, 4)]
        yield from [p for p in deepest_first if p.shared_bytes + BARRIER_BYTES <= gpu.shared_bytes_per_block][:1]


def _shapes(sweep: Sweep, gpu: cuda.Gpu) -> Iterator[tuple[int, int]]:
    """A team's blocks, and their warps."""
    warps = sweep.hidden // _WARP_UNITS
    if sweep.hidden <= _WIDEST_BLOCK:
        yield 1, warps
    blocks = ceil_div(warps, _CLUSTER_WARPS)
    is_held = sweep.padded_gates * sweep.hidden * sweep.element_bytes <= _MOST_UNIT_BYTES
    if sweep.problem.allow_clusters and 1 < blocks <= gpu.largest_cluster and is_held:
        yield blocks, _CLUSTER_WARPS
