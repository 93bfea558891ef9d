"""The kernels, grids and workspaces of fused CTC. They ask so little that every GPU gets the same."""

import dataclasses
from typing import Literal, NamedTuple

import numpy as np

from jax_cudnn._core import structs
from jax_cudnn._core.structs import NORMALIZER, WIDE, Struct
from jax_cudnn._cuda import Grid, ceil_div, ctype, wavefront
from jax_cudnn._cuda.softmax import Softmax
from jax_cudnn._cuda.wavefront import CHUNK, STRIP_WARPS

_FRAME_WARPS = 4  # In a block that writes the gradient.
_LARGE_TILE = 1024  # Tokens whose gradient one warp writes.
_SMALL_TILE = 64  # For alphabets, which gain more from warps in flight than from wide loads.
_PAIR, _INFLOW = Struct("ctc::Pair<Wide>", 4), Struct("ctc::Inflow", 2)
STRUCT_SIZES = structs.assertions(NORMALIZER, WIDE, _PAIR, _INFLOW)


class Launch(NamedTuple):
    """The first arguments of `cuda.launch`."""

    header: str
    kernel: str
    grid: Grid


def _launch(file: str, kernel: str, constants: list[str | int], grid: Grid) -> Launch:
    return Launch(f"_ctc/kernels/{file}.cuh", f"ctc::{kernel}<{', '.join(map(str, constants))}>", grid)


@dataclasses.dataclass(frozen=True)
class Plan:
    """One device's share of a call. The shapes of its workspaces count 32-bit words."""

    rows: int
    frames: int
    vocabulary: int
    labels: int
    dtype: np.dtype
    legs: int  # Blocks for each row: two for the loss, and one for an alignment.

    @property
    def steps(self) -> int:
        """Of the longest leg: its frames, one more for the meeting, and padding to whole chunks."""
        return (self.frames // self.legs // CHUNK + 1) * CHUNK

    @property
    def normalizers_shape(self) -> tuple[int, ...]:
        return self.rows, self.frames, NORMALIZER.words

    @property
    def strip_edges_shape(self) -> tuple[int, ...]:
        return self.rows, self.legs, self.steps, WIDE.words

    @property
    def ends_shape(self) -> tuple[int, ...]:
        return self.rows, self.legs, self.labels + 1, _PAIR.words

    @property
    def inflows_shape(self) -> tuple[int, ...]:
        return self.rows, self.legs, self.steps, self.labels + 2, _INFLOW.words

    @property
    def shares_shape(self) -> tuple[int, ...]:
        return self.rows, self.legs, self.steps, self.labels

    @property
    def pointers_shape(self) -> tuple[int, ...]:
        return self.rows, self.steps // CHUNK, self.labels + 1

    def normalizers(self) -> Launch:
        grid = self._softmax.grid(self.rows * self.frames)
        return _launch("softmax", "Normalizers", [ctype(self.dtype), *self._softmax], grid)

    def sweep(self, record: Literal["kNothing", "kInflows", "kPointers"]) -> Launch:
        constants: list[str | int] = [ctype(self.dtype), f"ctc::Record::{record}", CHUNK, STRIP_WARPS]
        return _launch("sweep", "Sweep", constants, self._wavefront)

    def shares(self) -> Launch:
        return _launch("trace", "Shares", [CHUNK, STRIP_WARPS], self._wavefront)

    def path(self) -> Launch:
        return _launch("trace", "Path", [CHUNK], Grid(self.rows, 32))

    def gradient(self) -> Launch:
        pack, tile = (1, _SMALL_TILE) if self.vocabulary <= _SMALL_TILE else (self._softmax.pack, _LARGE_TILE)
        grid = Grid(
            (ceil_div(self.rows * self.frames, _FRAME_WARPS), ceil_div(self.vocabulary, tile)), (32, _FRAME_WARPS)
        )
        return _launch("softmax", "Gradient", [ctype(self.dtype), pack, _FRAME_WARPS, tile], grid)

    @property
    def _softmax(self) -> Softmax:
        return Softmax.of(self.vocabulary, self.dtype)

    @property
    def _wavefront(self) -> Grid:
        return Grid((self.rows, self.legs), wavefront.threads(self.labels + 1))
