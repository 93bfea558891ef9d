"""Plans the persistent kernels: which variant runs, on which blocks, and what it needs of a GPU.

A team of blocks serves a few tiles of rows for the whole sequence, as kernels/seat.cuh says.
"""

import dataclasses
from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import Array

from jax_cudnn import _cuda as cuda
from jax_cudnn._cuda import ceil_div, team
from jax_cudnn._cuda.team import BARRIER_BYTES, COUNTER_BYTES, FACTOR_BUFFERS, TERM_BUFFERS, THREADS, TILE_ROWS
from jax_cudnn._rnn.problem import Problem
from jax_cudnn._rnn.sweep import Arrays, Sweep

MAX_HIDDEN = 1024
MAX_STEPS = 2**24
MAX_ROWS = 2**29
_MAX_TILES = 4
_STEP_COST = 2  # A step's time, in units of what each tile adds to it.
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

    dtype: np.dtype
    element: str
    backward: bool
    depth: int
    tiles: int
    clustered: bool

    @property
    def header(self) -> str:
        return f"_rnn/kernels/{'backward' if self.backward else 'forward'}.cuh"

    @property
    def kernel(self) -> str:
        shape = self.element, self.depth, self.units, self.tiles, self.ahead, str(self.clustered).lower()
        resources = THREADS, self.launch_bound, self.shared_bytes, self.part_bytes, COUNTER_BYTES
        arguments = (", ".join(map(str, values)) for values in (shape, resources))
        name = "BackwardSweep" if self.backward else "ForwardSweep"
        return "rnn::{}<rnn::Shape<{}>, rnn::Resources<{}>>".format(name, *arguments)

    @property
    def units(self) -> int:
        return _units(self.depth * self.dtype.itemsize)

    @property
    def ahead(self) -> int:
        """How many steps' inputs are prefetched."""
        return 4 if self.tiles == 1 else 2

    @property
    def launch_bound(self) -> int:
        """How many blocks a multiprocessor's registers are sure to hold."""
        return 2 if self.tiles == 1 and self.depth * self.dtype.itemsize <= 512 else 1

    @property
    def part_bytes(self) -> int:
        """One block's part of a tile's message: its units of h, or its float32 terms of the receiver's dh."""
        return self.units * TILE_ROWS * (4 if self.backward else self.dtype.itemsize)

    @property
    def shared_bytes(self) -> int:
        """A block's dynamic shared memory: an inbox and a `Tile` for each tile."""
        element, cells, buffers = self.dtype.itemsize, self.units * TILE_ROWS, 2 if self.clustered else 1
        inbox, gates, word = buffers * self.depth // self.units * self.part_bytes, 4 * element, 4
        if self.backward:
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


class Plan(NamedTuple):
    """A sweep's launch."""

    sweep: Sweep
    variant: Variant
    grid: cuda.Grid  # A team's blocks lie along x, and the teams along y.
    teams: dict[str, Any]  # `Teams`, in _cuda/kernels/exchange.cuh.

    def launch(self, arrays: Arrays, w_hh: Array, w_hr: Array | None) -> dict[Any, Any]:
        weights, bias = self.sweep.matrix(w_hh, w_hr), arrays.bias
        if not self.sweep.problem.cell.is_gated:
            weights = _four_gates(weights, 3 if self.sweep.backward else 2)
            bias = None if bias is None else _four_gates(bias, 2)
        parameters = self.sweep.parameters(arrays._replace(weights=weights, bias=bias))
        return cuda.launch(self.variant.header, self.variant.kernel, self.grid, parameters, self.teams)


def _four_gates(array: Array, axis: int) -> Array:
    """These kernels give a plain RNN three more gates, of zeros."""
    stacked = jnp.stack([array, *[jnp.zeros_like(array)] * 3], axis + 1)
    return stacked.reshape(*array.shape[:axis], -1, *array.shape[axis + 1 :])


def team_size(problem: Problem) -> int:
    """In blocks."""
    return ceil_div(problem.hidden, 32) * 32 // _units(problem.hidden * problem.dtype.itemsize)


def _variants(problem: Problem, backward: bool) -> list[Variant]:
    """The kernels that can run a problem on this GPU: the clustered one, or else the cooperative ones."""
    gpu, blocks, is_wide = cuda.target(), team_size(problem), problem.dtype.itemsize == 4

    def fitting(depths: tuple[int, ...], tiles: int, clustered: bool) -> list[Variant]:
        """The shallowest that takes H, if there is one and the GPU holds a team of it."""
        deep = [Variant(problem.dtype, Sweep(problem, 1, 1, backward).element, backward, d, tiles, clustered) for d in depths if d >= problem.hidden]
        return [variant for variant in deep[:1] if variant.resident_blocks(gpu) >= blocks]

    # A cluster's step costs as much again for each tile, so it serves only one.
    may_cluster = problem.allow_clusters and blocks <= gpu.largest_cluster
    if may_cluster and (found := fitting((128, 256) if is_wide else (128, 256, 384, 512), 1, clustered=True)):
        return found
    # Up to 256 units of 16 bits, two blocks of one tile fit a multiprocessor, so more tiles gain nothing there.
    depths = {tiles: (256, 512, 1024) if tiles == 1 or is_wide else (512, 1024) for tiles in (1, 2, _MAX_TILES)}
    return [variant for tiles in depths for variant in fitting(depths[tiles], tiles, clustered=False)]


def load(problem: Problem) -> float:
    """How many times over one direction's rows fill the GPU."""
    return problem.batch * team_size(problem) / (TILE_ROWS * _MAX_TILES * cuda.target().multiprocessors)


def obstacle(problem: Problem) -> str | None:
    """Why no team can run this problem here, or None."""
    gpu = cuda.target()
    if gpu.capability < (8, 0):
        return "it needs compute capability 8.0, and this GPU has {}.{}".format(*gpu.capability)
    if problem.hidden > MAX_HIDDEN:
        return f"it takes H up to {MAX_HIDDEN}, not {problem.hidden}"
    if problem.steps > MAX_STEPS:
        return f"it takes at most {MAX_STEPS} steps, not {problem.steps}"
    if problem.batch > MAX_ROWS:
        return f"it takes at most {MAX_ROWS} rows, not {problem.batch}"
    if (blocks := team_size(problem)) > gpu.multiprocessors:
        return f"H = {problem.hidden} needs {blocks} multiprocessors, and this GPU has {gpu.multiprocessors}"
    if not all(_variants(problem, backward) for backward in (False, True)):
        return f"H = {problem.hidden} needs more than this GPU's {gpu.shared_bytes_per_block} bytes of shared memory"
    return None


def plan(sweep: Sweep) -> Plan:
    """The quickest launch of a sweep with no obstacle."""
    problem, backward = sweep.problem, sweep.backward
    gpu, blocks = cuda.target(), team_size(problem)

    def count(variant: Variant) -> int:
        return sweep.weight_sets * ceil_div(sweep.batch, variant.tiles * TILE_ROWS)

    def wave(variant: Variant) -> int:
        return min(count(variant), variant.resident_blocks(gpu) // blocks)

    # More tiles make a step longer, but by less than another wave of teams would.
    best = min(_variants(problem, backward), key=lambda v: ceil_div(count(v), wave(v)) * (_STEP_COST + v.tiles))
    grid = team.grid("Cluster" if best.clustered else "Grid", blocks, count(best), wave(best), best.shared_bytes)
    receivers = blocks if backward else 1  # Forward, all blocks read one message.
    counters, messages = team.mailboxes(grid, receivers, best.tiles, blocks * best.part_bytes)
    if best.tiles == 1 and not best.clustered:
        buffers = TERM_BUFFERS if backward else FACTOR_BUFFERS
        counters, messages = None, cuda.Output((grid.wave, buffers, *messages.shape[2:]), np.uint8, zeroed=True)
    return Plan(sweep, best, grid, {"first": cuda.WAVE_START, "counters": counters, "messages": messages})
