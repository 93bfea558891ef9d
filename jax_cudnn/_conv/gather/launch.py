"""Turns a tiling into the parameters and tables of `kernels/gather.cuh`, and launches it."""

import dataclasses
import itertools
from collections.abc import Sequence
from typing import NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import Array

from jax_cudnn import _cuda as cuda
from jax_cudnn._conv.gather import banks
from jax_cudnn._conv.gather.banks import Placed, Runs
from jax_cudnn._conv.gather.contraction import Index, Role, elements_of
from jax_cudnn._conv.gather.tiling import FRAGMENT_BYTES, MOST_THREADS, Tiling
from jax_cudnn._conv.plan import divisor
from jax_cudnn._cuda import ceil_div, round_up

_MOST_INDICES = 13
_BEYOND = 2**24  # The offset of a row or column that the tile lacks.


class Launch(NamedTuple):
    kernel: str
    grid: cuda.Grid
    result: cuda.Output  # With a leading axis of parts.
    tables: np.ndarray
    params: dict[str, object]  # After the arrays and the tables.


def run(tiling: Tiling, left: Array, right: Array) -> Array:
    """The result, flattened."""
    launch = plan(tiling)
    params = {"arrays": [left, right, launch.result], "tables": jnp.asarray(launch.tables), **launch.params}
    parts = cuda.launch("_conv/kernels/gather.cuh", launch.kernel, launch.grid, params)[launch.result]
    return parts[0] if len(parts) == 1 else parts.sum(0).astype(left.dtype)


def plan(tiling: Tiling) -> Launch:
    block, dtype = tiling.block, tiling.contraction.dtype
    stored = np.dtype(np.float32) if tiling.parts > 1 else dtype
    output = cuda.Output((int(tiling.parts), elements_of(tiling.contraction.result)), stored)
    left, right, result = tiling.patches
    placed = banks.place_all(block, left, right, dataclasses.replace(result, itemsize=stored.itemsize))

    tables = [*(its.patch.list_lines(its.pitches).ravel() for its in placed), *_offsets(tiling, *placed)]
    *starts, table_bytes = itertools.accumulate((4 * len(table) for table in tables), initial=0)
    lines_at, offsets_at = starts[: len(placed)], starts[len(placed) :]
    memory, shared_bytes = _divide_memory(tiling, table_bytes, *placed)
    params = {
        **memory,
        "offsets": [{"rows": rows, "terms": terms} for rows, terms in zip(offsets_at[::2], offsets_at[1::2])],
        "warps_across": block.warps_across,
        "ahead": tiling.ahead,
        "steps": tiling.count(Role.TERM),
        "terms": tiling.extent(Role.TERM),
        "steps_per_part": divisor(int(tiling.steps_per_part)),
        "tiles": divisor(tiling.tiles),
        "part_bytes": np.int64(output.shape[1] * stored.itemsize),
        "patches": [
            {"table": at, **its.patch.describe(block.threads, is_swizzled=its.runs == Runs.SWIZZLED)}
            for at, its in zip(lines_at, placed)
        ],
        **_cuts(tiling, placed),
    }
    types, runs = map(cuda.ctype, (dtype, stored)), (f"conv::Runs::{factor.runs}" for factor in placed[:2])
    variant = ", ".join(map(str, [*types, block.down, block.across, *runs, MOST_THREADS, block.least_blocks]))
    grid = cuda.Grid(int(tiling.blocks), block.threads, shared_bytes)
    return Launch(f"conv::GatherKernel<{variant}>", grid, output, np.concatenate(tables).astype(np.int32), params)


def _offsets(tiling: Tiling, left: Placed, right: Placed, result: Placed) -> list[np.ndarray]:
    """Each patch's rows and then its terms, as many as the block has room for. It reads a fragment's terms ahead."""
    block, each = tiling.block, FRAGMENT_BYTES // left.patch.itemsize
    terms = round_up(len(left.terms), each) + each
    fill = lambda offsets, size, filler=0: np.pad(offsets, (0, size - len(offsets)), constant_values=filler)
    return [
        *(fill(left.rows, block.rows), fill(left.terms, terms)),
        *(fill(right.rows, block.columns), fill(right.terms, terms)),
        *(fill(result.rows, block.rows, _BEYOND), fill(result.terms, block.columns, _BEYOND)),
    ]


def _divide_memory(
    tiling: Tiling, table_bytes: int, left: Placed, right: Placed, result: Placed
) -> tuple[dict[str, int], int]:
    """Where things lie in shared memory, and its bytes. `Tiling.shared_bytes` is a bound on those."""
    stages_at = round_up(table_bytes, int(tiling.block.alignment))
    stage_bytes = round_up(right.size + left.size, int(tiling.block.alignment))
    stages_end = stages_at + int(tiling.stages) * stage_bytes
    result_at = stages_end if tiling.rounds > 1 else stages_at
    fields = {
        "table_bytes": table_bytes,
        "stages_at": stages_at,
        "right_bytes": right.size,
        "stage_bytes": stage_bytes,
        "result_at": result_at,
        "result_end": result_at + result.size,
    }
    return fields, max(stages_end, result_at + result.size + 4 * tiling.block.threads)


def _cuts(tiling: Tiling, placed: Sequence[Placed]) -> dict[str, object]:
    cut = [index for index in tiling.contraction.indices if tiling.tile[index] < index.size]
    unused = [Index("", Role.GROUP, 1)] * (_MOST_INDICES - len(cut))
    count = lambda index: divisor(ceil_div(index.size, tiling.tile.get(index, 1)))
    return {
        "summed_cuts": sum(index.role == Role.TERM for index in cut),
        "all_cuts": len(cut),
        "cuts": [{"tiles": count(index), "moves": [its.patch.move(index) for its in placed]} for index in cut + unused],
    }
