"""Finds the tiling with the least estimate.

The search takes turns among terms, rows and columns: it tries every cut of one with the other two fixed. It does so for
all shapes of block at once, in arrays.
"""

import functools
import itertools
from typing import NamedTuple

import numpy as np

from jax_cudnn import _cuda as cuda
from jax_cudnn._conv import costs
from jax_cudnn._conv.gather import estimate
from jax_cudnn._conv.gather.contraction import Contraction, Index, Role
from jax_cudnn._conv.gather.tiling import Block, Tiling
from jax_cudnn._cuda import ceil_div

# A warp's fragments down and across, with the warps down and across that it is tried with.
_MMA = {
    (2, 2): [(2, 2), (4, 1), (1, 4), (2, 4), (4, 2)],
    (2, 1): [(4, 1), (1, 4), (2, 2)],
    (4, 2): [(2, 2), (4, 1), (1, 4), (2, 4), (4, 2), (2, 3), (1, 8), (8, 1)],
    (4, 1): [(4, 1), (8, 1)],
    (4, 4): [(2, 2), (4, 1), (4, 2), (2, 4)],
}
_WGMMA = {(1, 4): (4, 8), (2, 4): (4, 8), (4, 2): (8,)}
_WGMMA |= dict.fromkeys([(1, 6), (1, 8), (1, 12), (1, 16), (2, 6), (2, 8), (2, 12)], (8,))
_SCHEDULES = np.array(list(itertools.product((1, 2, 3), (0, 1, 2, 3, 4, 6))))  # `ahead` and `crowd`.
_FEW_SCHEDULES = np.array([(1, 0), (1, 1), (1, 2), (2, 2), (1, 4)])
_MOST_TERM_BYTES = 1024  # In a step.


class Found(NamedTuple):
    cycles: float
    tiling: Tiling


class _Cuts(NamedTuple):
    """The ways to cut the indices of one role."""

    indices: list[Index]
    extents: np.ndarray  # [cuts, indices]
    counts: np.ndarray  # [blocks, cuts]: the tiles that a cut makes, or infinity if the block is too small for it.


@functools.lru_cache(maxsize=1024)
def best(contraction: Contraction, gpu: cuda.Gpu) -> Found | None:
    found = finalists(contraction, gpu)
    return costs.quickest(found, lambda each: each.cycles) if found else None


def finalists(contraction: Contraction, gpu: cuda.Gpu) -> list[Found]:
    """The best tiling for each shape of block that has any."""
    blocks = _blocks(gpu)
    block, terms = Block(*blocks.T), np.full(len(blocks), _MOST_TERM_BYTES // contraction.dtype.itemsize)
    room = {Role.TERM: terms, Role.ROW: block.rows, Role.COLUMN: block.columns}
    cuts = {role: _cuts(contraction, role, most) for role, most in room.items()}
    blocks_fit = np.all([np.isfinite(its.counts).any(1) for its in cuts.values()], axis=0)
    if not blocks_fit.any():
        return []
    blocks, cuts = blocks[blocks_fit], {role: its._replace(counts=its.counts[blocks_fit]) for role, its in cuts.items()}

    tile = {index: np.ones(len(blocks), int) for index in contraction.indices}
    for its in cuts.values():
        tile |= dict(zip(its.indices, its.extents[its.counts.argmin(1)].T))
    for role in (Role.TERM, Role.ROW, Role.COLUMN, Role.TERM, Role.ROW):
        indices, extents, counts = cuts[role]
        which, cut = np.nonzero(counts <= (32 if role == Role.TERM else 1.4) * counts.min(1, keepdims=True))
        trial = {index: chosen[which] for index, chosen in tile.items()} | dict(zip(indices, extents[cut].T))
        tilings = Tiling(contraction, gpu, Block(*blocks[which].T), trial, *_FEW_SCHEDULES.T[..., None])
        # One that cannot run is only put last, so that a later turn can still mend it.
        excess = tilings.shared_bytes / gpu.shared_bytes_per_block
        scores = np.full(counts.shape, np.inf)
        penalty = np.where(excess > 1, 2 * excess, 1) * np.where(tilings.is_possible, 1, 1e6)
        scores[which, cut] = (estimate.cycles(tilings) * penalty).min(0)
        tile |= dict(zip(indices, extents[scores.argmin(1)].T))

    tilings = Tiling(contraction, gpu, Block(*blocks.T), tile, *_SCHEDULES.T[..., None])
    can_run = tilings.is_possible & (tilings.shared_bytes <= gpu.shared_bytes_per_block)
    times = np.where(can_run, estimate.cycles(tilings), np.inf)  # [schedules, blocks]

    def finalist(b: int) -> Found:
        ahead, crowd = _SCHEDULES[times[:, b].argmin()].tolist()
        extents = {index: int(chosen[b]) for index, chosen in tile.items()}
        return Found(times[:, b].min(), Tiling(contraction, gpu, Block(*blocks[b].tolist()), extents, ahead, crowd))

    return [finalist(b) for b in range(len(blocks)) if can_run[:, b].any()]


def _blocks(gpu: cuda.Gpu) -> np.ndarray:
    blocks = [Block(*fragments, *warps, is_wgmma=False) for fragments, choices in _MMA.items() for warps in choices]
    if gpu.capability == (9, 0):
        blocks += [
            Block(*fragments, warps, 1, is_wgmma=True) for fragments, choices in _WGMMA.items() for warps in choices
        ]
    return np.array(blocks)


def _cuts(contraction: Contraction, role: Role, room: np.ndarray) -> _Cuts:
    indices, extents = [index for index in contraction.indices if index.role == role], np.ones((1, 0), int)
    for index in indices:
        more = np.array([index.size] if index in contraction.whole else _extents(index, room.max()))
        extents = np.column_stack([extents.repeat(len(more), 0), np.tile(more, len(extents))])
        extents = extents[extents.prod(1) <= room.max()]
    counts = np.ceil([index.size for index in indices] / extents).prod(1)
    return _Cuts(indices, extents, np.where(extents.prod(1) <= room[:, None], counts, np.inf))


def _extents(index: Index, most: int) -> list[int]:
    """Those worth trying: the index in even shares, and multiples of 16 bytes."""
    if index.is_exact:
        return [n for n in range(1, min(index.size, most) + 1) if index.size % n == 0]
    shares = {ceil_div(index.size, count) for count in (1, 2, 3, 4, 6)}
    usual = {2**power for power in range(10)} | {24, 48, 96, 192}
    fillers = {3, 5, 7, 10, 14, 20, 28, 40} if index.name == "channel" else set()  # Beside odd windows.
    return sorted(n for n in shares | usual | fillers if n < min(2 * index.size, index.size + 16))
