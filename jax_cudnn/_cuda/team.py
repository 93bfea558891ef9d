"""Launches teams: the blocks that serve some rows of a recurrence for its whole sequence. See `kernels/team.cuh`."""

import dataclasses
from typing import Literal

import numpy as np

from jax_cudnn._cuda.gpu import Gpu
from jax_cudnn._cuda.launch import Grid
from jax_cudnn._cuda.parameters import Output
from jax_cudnn._cuda.sizes import ceil_div, fixed_by

THREADS = fixed_by("exchange.cuh", "kThreads")
WARPS = THREADS // 32
COUNTER_BYTES = fixed_by("exchange.cuh", "kCounterBytes")
BARRIER_BYTES = fixed_by("exchange.cuh", "kBarrierBytes")
FACTOR_BUFFERS, TERM_BUFFERS = fixed_by("polling.cuh", "kFactorBuffers"), fixed_by("polling.cuh", "kTermBuffers")
# `kernels/product.cuh` draws these.
TILE_ROWS, CHUNK_BYTES = fixed_by("product.cuh", "kTileRows"), fixed_by("product.cuh", "kChunkBytes")
BAND = 16  # The M of mma.sync.
FRAGMENT_BYTES = BAND * CHUNK_BYTES // 32  # A lane's share.
FRAGMENT_REGISTERS = FRAGMENT_BYTES // 4
_CLUSTERS_FILL = 0.9  # A cluster lies within one group of multiprocessors, so some are left over.

Link = Literal["None", "Block", "Cluster", "Grid"]


def grid(link: Link, blocks: int, teams: int, resident_teams: int, shared_bytes: int, threads: int = THREADS) -> Grid:
    """The hardware queues clusters itself. Teams that meet in global memory run in waves that are sure to fit."""
    whole = Grid((blocks, teams), threads, shared_bytes)
    if link == "Grid":
        return dataclasses.replace(whole, cooperative=True, wave=min(teams, resident_teams))
    return dataclasses.replace(whole, cluster=blocks) if link == "Cluster" else whole


def cluster_waves(blocks: int, teams: int, gpu: Gpu) -> int:
    """About how many turns clusters take, with one block on a multiprocessor."""
    return ceil_div(teams, max(1, int(_CLUSTERS_FILL * gpu.multiprocessors) // blocks))


def mailboxes(grid: Grid, *message_bytes: int) -> tuple[Output, Output] | tuple[None, None]:
    """An exchange's counters and messages in global memory, if it needs any. The sizes are those of one step's."""
    if not grid.cooperative:
        return None, None
    return Output((grid.wave, COUNTER_BYTES), np.uint8, zeroed=True), Output((grid.wave, 2, *message_bytes), np.uint8)
