"""Estimates a tiling's cycles. The constants are fitted to 20,000 timings of tilings on an H200, within about 12%."""

from typing import NamedTuple

import numpy as np

from jax_cudnn._conv import costs
from jax_cudnn._conv.costs import Numbers
from jax_cudnn._conv.gather.contraction import Role, elements_of
from jax_cudnn._conv.gather.patches import PIECE_BYTES, Patch
from jax_cudnn._conv.gather.tiling import FRAGMENT_BYTES, MOST_THREADS, Tiling
from jax_cudnn._cuda import ceil_div


class _Cost(NamedTuple):
    """In cycles. The blocks on a multiprocessor add up their work, and wait for their latencies side by side."""

    work: Numbers
    latency: Numbers


def cycles(tiling: Tiling) -> Numbers:
    gpu, block, step, end = tiling.gpu, tiling.block, _step(tiling), _storing(tiling)
    work = tiling.rounds * (tiling.steps_per_part * step.work + end.work)
    latency = 3000 + tiling.rounds * (tiling.steps_per_part * step.latency + end.latency)

    each = ceil_div(tiling.blocks, gpu.multiprocessors)
    by_memory = gpu.shared_bytes_per_multiprocessor // (tiling.shared_bytes + 1024)
    resident = np.clip(np.minimum(by_memory, block.least_blocks * MOST_THREADS // block.threads), 1, each)
    waves, rest = np.divmod(each, resident)
    running = waves * costs.overlapped(resident * work, latency) + (rest > 0) * costs.overlapped(rest * work, latency)

    arrays = sum(map(elements_of, tiling.contraction.views)) * float(tiling.contraction.dtype.itemsize)
    parts = (tiling.parts > 1) * 4.0 * tiling.parts * elements_of(tiling.contraction.result)
    return 6100 + costs.overlapped(running, 0.00044 * (arrays + parts), power=3) + (parts > 0) * costs.moving(parts)


def _step(tiling: Tiling) -> _Cost:
    block, (left, right, _) = tiling.block, tiling.patches
    depth = ceil_div(tiling.extent(Role.TERM) * left.itemsize, FRAGMENT_BYTES)
    products = depth * block.warps * 2 * block.down * block.across * costs.slowness(tiling.gpu)
    products = products * np.where(block.is_wgmma, 1, 3.6)
    loads = depth * (block.down * _loading(left) + block.across * np.where(block.is_wgmma, block.down, _loading(right)))

    # A stage keeps the right factor if its next turn has the same columns and step.
    has_same_columns = tiling.blocks % tiling.count(Role.COLUMN, Role.GROUP) == 0
    is_kept = has_same_columns & (tiling.stages % tiling.steps_per_part == 0)
    shares = (left, 1), (right, np.where(is_kept, tiling.stages / (tiling.rounds * tiling.steps_per_part), 1))
    copying = sum(share * (0.33 * patch.pieces + 0.35 * _runs(patch)) for patch, share in shares)
    turns = sum(share * _turns(patch, block.threads) for patch, share in shares)
    rounding = block.is_wgmma * (left.itemsize == 4) * right.pieces / block.threads

    waits = 1320 + 34 / tiling.ahead + depth * (23 + 70 * block.is_wgmma)
    return _Cost(
        work=costs.overlapped(0.18 * products, block.warps * (1.39 * loads + 26) + copying),
        latency=waits + 0.265 * products + 1.9 * loads + 61 * turns + 81 * rounding,
    )


def _storing(tiling: Tiling) -> _Cost:
    block, result = tiling.block, tiling.patches.result
    stores = result.pieces * tiling.widening + result.has_parts * result.lines * PIECE_BYTES / result.itemsize
    fragments = block.down * block.across
    return _Cost(
        work=21 * fragments * block.warps + 0.63 * stores + 0.59 * _runs(result),
        latency=21 * fragments + 138 * stores / block.threads,
    )


def _runs(patch: Patch) -> Numbers:
    """Its lines, unless they follow each other in memory. Those that waste half a sector count eight times."""
    is_by_group = any(index.role == Role.GROUP for axis in patch.view[-2:] for index, _ in axis.steps)
    is_apart = is_by_group | (patch.line_bytes < patch.view[-1].size * patch.itemsize)
    return patch.lines * is_apart * np.where(patch.pieces_per_line > 1, 1, 8)


def _turns(patch: Patch, threads: Numbers) -> Numbers:
    """Of a thread's loop that copies it. Those of a ragged patch take twice as long."""
    lines = ceil_div(patch.lines, patch.lines_at_once(threads))
    return lines * ceil_div(patch.pieces_per_line, threads) * (1 + patch.is_ragged)


def _loading(patch: Patch) -> Numbers:
    """The cycles of shared memory for a fragment, as `banks.py` is likely to find them."""
    steps = patch.view[-1].steps
    roles = {index.role for index, _ in steps}
    may_run = len(roles) == 1 and steps[0][1] == 1 and (patch.itemsize == 2 or roles == {Role.TERM})
    conflicts = (
        np.clip(abs(steps[1][1]) * patch.itemsize / PIECE_BYTES, 1, 2) if len(steps) == 2 and len(roles) == 2 else 1
    )
    return np.where(may_run & ~patch.has_parts, 4, PIECE_BYTES // patch.itemsize * conflicts)
