"""Plans kernels/narrow.cuh, whose teams serve four rows."""

import dataclasses
from collections.abc import Iterator

from jax_cudnn import _cuda as cuda
from jax_cudnn._cuda import ceil_div, team
from jax_cudnn._cuda.team import BARRIER_BYTES, CHUNK_BYTES
from jax_cudnn._rnn.sweep import Arrays, Origins, Sweep, round_up

_ROWS, _WARP_UNITS = 4, 8
_WIDEST_BLOCK = 64
_CLUSTER_WARPS, _WIDEST_CLUSTER_BYTES = 4, 512  # A block's warps, and a row of w_hh.
# In microseconds.
_SET_UP, _BLOCK_LATENCY, _PER_WARP, _PER_WEIGHT_BYTE = 4, 0.06, 0.011, 2.9e-6
_CLUSTER_LATENCY, _PER_ROW_BYTE = 0.25, 3e-4
_SHARED_WORK = 1.3  # Of its own time, where blocks on one multiprocessor hide each other's latency.


@dataclasses.dataclass(frozen=True)
class Plan:
    """A team has `blocks` of `warps` each. `ahead` is how many steps' inputs a thread has room for."""

    sweep: Sweep
    blocks: int
    warps: int
    ahead: int
    gpu: cuda.Gpu

    @property
    def unit_bytes(self) -> int:
        """Of one unit's factors."""
        return self.sweep.factors(self.sweep.even_places) * self.sweep.element_bytes

    @property
    def row_bytes(self) -> int:
        """Of one row's factors."""
        column = CHUNK_BYTES * (2 if self.sweep.sums(self.sweep.even_places) == 1 else 1)
        return round_up(self.blocks * self.warps * _WARP_UNITS * self.unit_bytes, column)

    @property
    def shared_bytes(self) -> int:
        factors = 2 * _ROWS * self.row_bytes
        if self.blocks == 1:
            return factors + self.sweep.staging_bytes(_ROWS, self.warps * _WARP_UNITS, self.ahead)
        return factors + self.warps * (32 * self.unit_bytes + self.sweep.staging_bytes(_ROWS, _WARP_UNITS, self.ahead))

    @property
    def teams(self) -> int:
        return self.sweep.weight_sets * ceil_div(self.sweep.batch, _ROWS)

    @property
    def grid(self) -> cuda.Grid:
        if self.blocks == 1:
            return team.grid("Block", 1, self.teams, 0, self.shared_bytes, 2 * 32 * self.warps)
        return team.grid("Cluster", self.blocks, self.teams, 0, self.shared_bytes, 32 * self.warps)

    @property
    def kernel(self) -> str:
        units = self.sweep.units(1, self.sweep.even_places)
        team = f"InBlock<{units}" if self.blocks == 1 else f"InCluster<{units}, {self.blocks}"
        return f"rnn::NarrowSweep<rnn::{team}, {self.warps}, {self.ahead}>, {self.shared_bytes}>"

    @property
    def microseconds(self) -> float:
        sweep, steps = self.sweep, self.sweep.problem.steps
        weight_bytes = _WARP_UNITS * sweep.sums(sweep.even_places) * self.row_bytes * sweep.products
        if self.blocks > 1:
            step = _CLUSTER_LATENCY + _PER_ROW_BYTE * self.row_bytes * sweep.products
            return team.cluster_waves(self.blocks, self.teams, self.gpu) * (_SET_UP + steps * step)
        work = self.warps * (_PER_WARP + _PER_WEIGHT_BYTE * weight_bytes)
        sharing = ceil_div(self.teams, self.gpu.multiprocessors)
        return max(_SET_UP + steps * (_BLOCK_LATENCY + work), sharing * (_SET_UP + steps * _SHARED_WORK * work))

    def launch(self, arrays: Arrays, origins: Origins) -> Arrays:
        return arrays.with_results(self.sweep.launch("narrow.cuh", self.kernel, self.grid, arrays, cuda.WAVE_START))


def plans(sweep: Sweep, gpu: cuda.Gpu) -> Iterator[Plan]:
    """All that fit the GPU."""
    for blocks, warps in _shapes(sweep, gpu):
        deepest_first = [Plan(sweep, blocks, warps, ahead, gpu) for ahead in (8, 4)]
        yield from [p for p in deepest_first if p.shared_bytes + BARRIER_BYTES <= gpu.shared_bytes_per_block][:1]


def _shapes(sweep: Sweep, gpu: cuda.Gpu) -> Iterator[tuple[int, int]]:
    """A team's blocks, and their warps."""
    warps = sweep.hidden // _WARP_UNITS
    if sweep.hidden <= _WIDEST_BLOCK:
        yield 1, warps
    blocks, is_held = ceil_div(warps, _CLUSTER_WARPS), sweep.hidden * sweep.element_bytes <= _WIDEST_CLUSTER_BYTES
    if sweep.problem.allow_clusters and 1 < blocks <= gpu.largest_cluster and is_held:
        yield blocks, _CLUSTER_WARPS
