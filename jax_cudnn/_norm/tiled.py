"""Launches `kernels/tiled.cuh`, as `tiling.py` has planned it. `kernels/tiling.cuh` declares its structs."""

import math
from typing import NamedTuple

import numpy as np

from jax_cudnn import _cuda as cuda
from jax_cudnn._norm import tiling
from jax_cudnn._norm.formula import Axis, Backward, Fields, Formulas, Forward
from jax_cudnn._norm.problem import Problem
from jax_cudnn._norm.tiling import Cut, Tiling

_ROW_TAPS = 2 * tiling.MOST_ROW_REACH + 1


class Plan(NamedTuple):
    """One kernel for each pass."""

    problem: Problem
    tiles: Tiling

    @property
    def row_stride(self) -> int:
        return math.prod(cut.axis.length for cut in (self.tiles.depth, self.tiles.width, self.tiles.channels))

    def term_shape(self, shape: tuple[int, ...]) -> tuple[int, int, int]:
        """Of each constant's partial sums: the channels, and all before and after them. A segment is one row there."""
        tiles, channels = self.tiles, shape[self.problem.channel_axis]
        after = math.prod(shape[self.problem.channel_axis + 1 :])
        if after * channels > self.row_stride:
            after = after // tiles.rows.length * tiles.segments
        return tiles.planes * tiles.segments * self.row_stride // (channels * after), channels, after

    def forward(self, formulas: Formulas, io: Forward) -> cuda.OutputArrays:
        return self._launch("TiledForward", formulas, io, self.tiles.variant.shared_bytes(backward=False))

    def backward(self, formulas: Formulas, io: Backward) -> cuda.OutputArrays:
        variant = self.tiles.variant
        return self._launch(
            "TiledBackward", formulas, io, variant.shared_bytes(backward=True), variant.resident_threads
        )

    def _launch(self, name: str, formulas: Formulas, io: Forward | Backward, *sizes: int) -> cuda.OutputArrays:
        constants = cuda.ctype(io.x.dtype), self._variant(), tiling.ROWS_PER_STEP, *sizes
        kernel = f"norm::{name}<{', '.join(map(str, constants))}>"
        grid = cuda.Grid(self.tiles.blocks, self.tiles.threads)
        arguments = _tiling(self.tiles), self._loops(io.x.shape), _weights(self.tiles), *formulas, io
        return cuda.launch("_norm/kernels/tiled.cuh", kernel, grid, *arguments)

    def _variant(self) -> str:
        problem, tiles = self
        return cuda.struct(
            "norm::Variant",
            reach=tiles.variant.reach,
            threads=tiles.variant.threads,
            row_taps=_ROW_TAPS,
            cross_taps=tiling.MOST_CROSS_WINDOW,
            weighs=any(window.profile for window in problem.windows),
            renormalizes=problem.renormalize,
            learns=bool(problem.arrays),
        )

    def _loops(self, shape: tuple[int, ...]) -> Fields:
        problem, tiles = self
        _, *places, inner = problem.folded(shape)
        place_bytes, row_places = tiles.channels.extent * tiling.STAGED_BYTES, self.row_stride // inner
        return {
            "row_stride": np.int64(self.row_stride),
            "first_step": tiles.variant.reach // tiling.ROWS_PER_STEP * (tiles.segments == 1),  # Skips rows before 0.
            "steps": tiles.steps,
            "back": tiles.rows.back,
            "ahead": tiles.rows.ahead,
            "place_bytes": place_bytes,
            "line_bytes": tiles.width.extent * place_bytes,
            "line_taps": 2 * tiles.width.axis.ahead + 1,
            "correction_stride": np.int64(row_places if row_places < math.prod(places) else 0),
        }


def _tiling(tiles: Tiling) -> Fields:
    return {
        "planes": np.int64(tiles.planes),
        "rows": tiles.rows.fields(),
        "segments": np.int64(tiles.segments),
        "segment_rows": tiles.segment_rows,
        "depth": _cut(tiles.depth),
        "width": _cut(tiles.width),
        "channels": _cut(tiles.channels),
        "tiles_per_block": tiles.tiles_per_block,
    }


def _cut(cut: Cut) -> Fields:
    return {
        "length": np.int64(cut.axis.length),
        "count": np.int64(cut.pieces),
        "back": cut.axis.back,
        "ahead": cut.axis.ahead,
        "extent": cut.extent,
        "lines": np.int64(cut.lines),
    }


def _weights(tiles: Tiling) -> Fields:
    cross = np.outer(_along(tiles.depth.axis), _along(tiles.width.axis))
    return {"rows": _centered(_along(tiles.rows), _ROW_TAPS), "cross": _centered(cross, tiling.MOST_CROSS_WINDOW)}


def _along(axis: Axis) -> np.ndarray:
    """An axis's weights, as far back as ahead."""
    return np.pad(axis.weights or np.ones(axis.back + 1 + axis.ahead), (axis.ahead - axis.back, 0))


def _centered(weights: np.ndarray, count: int) -> list[float]:
    return np.pad(weights.ravel(), (count - weights.size) // 2).tolist()
