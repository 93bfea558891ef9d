"""Plans kernels/forward.cuh and backward.cuh, whose teams trade one message in a step.

A team of blocks serves a few tiles of rows for the whole sequence, as kernels/seat.cuh says.
"""

import dataclasses
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import Array

from jax_cudnn import _cuda as cuda
from jax_cudnn._cuda import ceil_div, team
from jax_cudnn._cuda.team import BARRIER_BYTES, COUNTER_BYTES, FACTOR_BUFFERS, TERM_BUFFERS, THREADS, TILE_ROWS
from jax_cudnn._rnn.sweep import Arrays, Sweep, round_up

_MAX_TILES = 4
# In microseconds.
_SET_UP, _CLUSTER_LATENCY, _GRID_LATENCY, _PER_WEIGHT_BYTE, _PER_TERM_BYTE = 5, 0.38, 1.1, 4.1e-6, 3.2e-5
_SHARED_STEP = 0.72  # Of its time alone, where blocks on one multiprocessor hide each other's latency.
_CLUSTERS_FILL = 0.9  # A cluster lies within one group of multiprocessors, so some are left over.
_RESERVED_BYTES, _ALLOCATION_BYTES = 1024, 128  # The driver adds to a block's shared memory, and rounds it up.


def _units(row_bytes: int) -> int:
    """How many hidden units a block owns. It holds at most 128 KB of `w_hh` in its registers."""
    return 32 if row_bytes <= 1024 else 16 if row_bytes <= 2048 else 8


@dataclasses.dataclass(frozen=True)
class Variant:
    """One kernel. `Resources`, in kernels/seat.cuh, holds its sizes against the kernel's own.

    Attributes:
      depth: The largest H that it takes.
      tiles: How many tiles of rows a team serves.
      clustered: Whether a team is a thread block cluster. Otherwise it trades its state through global memory.
    """

    sweep: Sweep
    depth: int
    tiles: int
    clustered: bool

    @property
    def header(self) -> str:
        return f"_rnn/kernels/{'backward' if self.sweep.backward else 'forward'}.cuh"

    @property
    def kernel(self) -> str:
        shape = self.sweep.element, self.depth, self.units, self.tiles, self.ahead, str(self.clustered).lower()
        resources = THREADS, self.launch_bound, self.shared_bytes, self.part_bytes, COUNTER_BYTES
        arguments = (", ".join(map(str, values)) for values in (shape, resources))
        name = "BackwardSweep" if self.sweep.backward else "ForwardSweep"
        return "rnn::{}<rnn::Shape<{}>, rnn::Resources<{}>>".format(name, *arguments)

    @property
    def units(self) -> int:
        return _units(self.depth * self.sweep.element_bytes)

    @property
    def ahead(self) -> int:
        """How many steps' inputs are prefetched."""
        return 4 if self.tiles == 1 else 2

    @property
    def launch_bound(self) -> int:
        """How many blocks a multiprocessor's registers are sure to hold."""
        return 2 if self.tiles == 1 and self.depth * self.sweep.element_bytes <= 512 else 1

    @property
    def part_bytes(self) -> int:
        """One block's part of a tile's message: its units of h, or its float32 terms of the receiver's dh."""
        return self.units * TILE_ROWS * (4 if self.sweep.backward else self.sweep.element_bytes)

    @property
    def shared_bytes(self) -> int:
        """A block's dynamic shared memory: an inbox and a `Tile` for each tile."""
        element, cells, buffers = self.sweep.element_bytes, self.units * TILE_ROWS, 2 if self.clustered else 1
        inbox, gates, word = buffers * self.depth // self.units * self.part_bytes, 4 * element, 4
        if self.sweep.backward:
            factors, slopes, carries, dy, clear = buffers * gates, gates, 2 * element, word, word
            tile = cells * (factors + self.ahead * (slopes + carries + dy + clear))
        else:
            slices = THREADS // 32 // (self.units // 8)  # Each warp takes 8 units, and a slice of the depth.
            sums, projections, clear, outbox = slices * TILE_ROWS * (self.units + 1) * 4 * word, gates, word, element
            tile = sums + cells * (self.ahead * (projections + clear) + outbox)
        return self.tiles * (inbox + tile)

    def resident_blocks(self, gpu: cuda.Gpu) -> int:
        """How many blocks the GPU is sure to hold at once. A cooperative launch of more would fail."""
        asked = self.shared_bytes + BARRIER_BYTES * self.clustered
        if asked > gpu.shared_bytes_per_block:
            return 0
        taken = ceil_div(asked + _RESERVED_BYTES, _ALLOCATION_BYTES) * _ALLOCATION_BYTES
        return gpu.multiprocessors * min(self.launch_bound, gpu.shared_bytes_per_multiprocessor // taken)


@dataclasses.dataclass(frozen=True)
class Plan:
    """A sweep's launch. A team's blocks lie along the grid's x, and the teams along y."""

    variant: Variant
    gpu: cuda.Gpu

    @property
    def blocks(self) -> int:
        return _team_size(self.variant.sweep)

    @property
    def teams(self) -> int:
        return self.variant.sweep.weight_sets * ceil_div(self.variant.sweep.batch, self.variant.tiles * TILE_ROWS)

    @property
    def grid(self) -> cuda.Grid:
        variant, resident = self.variant, self.variant.resident_blocks(self.gpu) // self.blocks
        return team.grid(
            "Cluster" if variant.clustered else "Grid", self.blocks, self.teams, resident, variant.shared_bytes
        )

    @property
    def microseconds(self) -> float:
        variant, sweep, multiprocessors = self.variant, self.variant.sweep, self.gpu.multiprocessors
        weight_bytes = 4 * variant.units * variant.depth * sweep.element_bytes
        work = _PER_WEIGHT_BYTE * weight_bytes * variant.tiles * sweep.products
        if variant.clustered:
            step, waves = _CLUSTER_LATENCY + work, max(1, _SHARED_STEP * self.teams * self.blocks / multiprocessors)
            if variant.launch_bound == 1:
                waves = ceil_div(self.teams, max(1, int(_CLUSTERS_FILL * multiprocessors) // self.blocks))
        else:
            work += sweep.backward * _PER_TERM_BYTE * self.blocks * variant.tiles * variant.part_bytes
            step = _GRID_LATENCY + work * ceil_div(self.grid.wave * self.blocks, multiprocessors)
            waves = ceil_div(self.teams, self.grid.wave)
        return waves * (_SET_UP + sweep.problem.steps * step)

    def launch(self, arrays: Arrays, w_hh: Array, w_hr: Array | None) -> dict[Any, Any]:
        variant, sweep = self.variant, self.variant.sweep
        weights, bias = sweep.matrix(w_hh, w_hr), arrays.bias
        if not sweep.problem.cell.is_gated:
            weights = _four_gates(weights, 3 if sweep.backward else 2)
            bias = None if bias is None else _four_gates(bias, 2)
        parameters = sweep.parameters(arrays._replace(weights=weights, bias=bias))
        counters, messages = self.mailboxes()
        teams = {"first": cuda.WAVE_START, "counters": counters, "messages": messages}  # As in exchange.cuh.
        return cuda.launch(variant.header, variant.kernel, self.grid, parameters, teams)

    def mailboxes(self) -> tuple[cuda.Output | None, cuda.Output | None]:
        """The counters and the messages in global memory."""
        variant, backward = self.variant, self.variant.sweep.backward
        receivers = self.blocks if backward else 1  # Forward, all blocks read one message.
        sizes = receivers, variant.tiles, self.blocks * variant.part_bytes
        if variant.clustered or variant.tiles > 1:
            return team.mailboxes(self.grid, *sizes)
        buffers = TERM_BUFFERS if backward else FACTOR_BUFFERS  # Its readers poll the words themselves.
        return None, cuda.Output((self.grid.wave, buffers, *sizes), np.uint8, zeroed=True)


def _four_gates(array: Array, axis: int) -> Array:
    """These kernels give a plain RNN three more gates, of zeros."""
    stacked = jnp.stack([array, *[jnp.zeros_like(array)] * 3], axis + 1)
    return stacked.reshape(*array.shape[:axis], -1, *array.shape[axis + 1 :])


def _team_size(sweep: Sweep) -> int:
    """In blocks."""
    return round_up(sweep.problem.hidden, 32) // _units(sweep.problem.hidden * sweep.element_bytes)


def plans(sweep: Sweep, gpu: cuda.Gpu) -> list[Plan]:
    """The clustered one if the GPU holds it, or else the cooperative ones."""
    blocks, is_wide = _team_size(sweep), sweep.element_bytes == 4

    def fitting(depths: tuple[int, ...], tiles: int, clustered: bool) -> list[Plan]:
        """The shallowest that takes H, if there is one and the GPU holds a team of it."""
        deep = [Variant(sweep, depth, tiles, clustered) for depth in depths if depth >= sweep.problem.hidden]
        return [Plan(variant, gpu) for variant in deep[:1] if variant.resident_blocks(gpu) >= blocks]

    # A cluster's step costs as much again for each tile, so it serves only one.
    may_cluster = sweep.problem.allow_clusters and blocks <= gpu.largest_cluster
    if may_cluster and (found := fitting((128, 256) if is_wide else (128, 256, 384, 512), 1, clustered=True)):
        return found
    # Up to 256 units of 16 bits, two blocks of one tile fit a multiprocessor, so more tiles gain nothing there.
    depths = {tiles: (256, 512, 1024) if tiles == 1 or is_wide else (512, 1024) for tiles in (1, 2, _MAX_TILES)}
    return [plan for tiles in depths for plan in fitting(depths[tiles], tiles, clustered=False)]
