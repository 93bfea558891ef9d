"""Launches teams: the blocks that serve some rows of a recurrence for its whole sequence. See `kernels/team.cuh`."""

import dataclasses
from typing import Literal

import numpy as np

from jax_cudnn._cuda.gpu import Gpu
from jax_cudnn._cuda.launch import Grid, ceil_div
from jax_cudnn._cuda.parameters import Output

THREADS, WARPS, TILE_ROWS = 256, 8, 8
COUNTER_BYTES = 128
CHUNK_BYTES, BAND, FRAGMENT_REGISTERS = 64, 16, 8  # A fragment of weights: its depth, its outputs, a lane's share.
FRAGMENT_BYTES = 4 * FRAGMENT_REGISTERS
FACTOR_BUFFERS, TERM_BUFFERS = 8, 2  # As in `kernels/polling.cuh`.
BARRIER_BYTES = 16  # The static shared memory of one exchange within a cluster.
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
