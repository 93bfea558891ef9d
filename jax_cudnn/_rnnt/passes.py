"""Launches the kernels that both losses share. `kernels/nodes.cuh` describes their arrays."""

import dataclasses
import math
from typing import NamedTuple

import numpy as np
from jax import Array, ShapeDtypeStruct

from jax_cudnn import _cuda as cuda
from jax_cudnn._core import structs
from jax_cudnn._core.structs import NORMALIZER, WIDE, Struct
from jax_cudnn._core.transcripts import Targets
from jax_cudnn._core.types import Shaped, Tree
from jax_cudnn._cuda import wavefront
from jax_cudnn._cuda.softmax import MAX_VOCABULARY, Softmax
from jax_cudnn._rnnt.problem import Problem

_MAX_NODES = 2**30
_MOVES, _SHARES, _INFLOW = Struct("rnnt::Moves<Wide>", 4), Struct("rnnt::Moves<float>", 2), Struct("float", 1)


def declines(problem: Problem) -> str | None:
    """Why the kernels cannot take a problem, or None."""
    batch, frames, columns, vocabulary = problem.shape
    limits = {
        "frames and labels in a row": (frames + columns - 1, wavefront.MAX_STEPS),
        "tokens": (vocabulary, MAX_VOCABULARY),
        "nodes, B·T·(U+1)": (batch * frames * columns, _MAX_NODES),
    }
    return cuda.why_not_float32(problem.dtype) or cuda.why_too_large(limits)


def takes(problem: Problem, groups: int, rows: int) -> bool:
    """As in `Kernel`."""
    return groups * rows * problem.max_frames * problem.columns <= _MAX_NODES


class Found(NamedTuple):
    """What the first pass over the logits finds at each node."""

    normalizers: Array
    moves: Array


class Saved(NamedTuple):
    """What the backward pass needs."""

    normalizers: Shaped
    shares: Shaped
    losses: Shaped


class Logits(NamedTuple):
    """A struct of `kernels/logits.cuh`."""

    ctype: str
    fields: dict[str, object]
    shape: tuple[int, ...]  # The last axis is the tokens'.
    dtype: np.dtype

    @property
    def nodes(self) -> int:
        return math.prod(self.shape[:-1])

    @property
    def softmax(self) -> Softmax:
        return Softmax.of(self.shape[-1], self.dtype)


@dataclasses.dataclass(frozen=True)
class Batch:
    """One device's rows. Their leading axes are those of `targets.frames`."""

    problem: Problem
    targets: Targets

    @property
    def max_frames(self) -> int:
        return max(self.problem.max_frames, 1)

    @property
    def columns(self) -> int:
        return self.problem.columns

    @property
    def fields(self) -> dict[str, object]:
        """The first parameter of every kernel."""
        sizes = {"max_frames": self.max_frames, "columns": self.columns, "max_labels": self.targets.labels.shape[-1]}
        return self.targets._asdict() | sizes | {"blank": self.problem.blank}

    @property
    def found(self) -> Found:
        """As shapes."""
        return Found._make([self._by_node(NORMALIZER), self._by_node(_MOVES)])

    @property
    def saved(self) -> Saved:
        """As shapes."""
        return Saved(
            self.found.normalizers, self._by_node(_SHARES), ShapeDtypeStruct(self.targets.frames.shape, np.float32)
        )

    def _by_node(self, struct: Struct) -> ShapeDtypeStruct:
        return ShapeDtypeStruct((*self.targets.frames.shape, self.max_frames, self.columns, struct.words), cuda.WORD)

    def find_moves(self, logits: Logits, so_far: Found | None = None) -> Found:
        """Adds these logits' nodes to those found so far."""
        outputs = [cuda.Output.like(shape, over) for shape, over in zip(self.found, so_far or (None, None))]
        softmax = logits.softmax
        kernel, grid = f"rnnt::FindMoves<{logits.ctype}, {softmax.pack}, {softmax.threads}>", softmax.grid(logits.nodes)
        out = cuda.launch("_rnnt/kernels/logits.cuh", kernel, grid, self.fields, logits.fields, *outputs)
        return Found(*(out[output] for output in outputs))

    def sweep(self, found: Found, save: bool) -> tuple[Array, Saved]:
        """The losses and, if asked to `save` them, the moves' shares."""
        rows, steps = self.targets.frames.size, cuda.round_up(self.max_frames + self.columns - 1, wavefront.CHUNK)
        inflows = cuda.Output.like(self._by_node(_INFLOW)) if save else None
        shares = cuda.Output.like(self.saved.shares) if save else None
        losses = cuda.Output.like(self.saved.losses)
        lattice = {
            "moves": found.moves,
            "inflows": inflows,
            "shares": shares,
            "losses": losses,
            "strip_edges": cuda.Output((rows, steps, WIDE.words), cuda.WORD),
            "max_steps": steps,
        }
        kernel = f"rnnt::Sweep<{wavefront.CHUNK}, {wavefront.STRIP_WARPS}>"
        grid = cuda.Grid(rows, wavefront.threads(self.columns))
        sizes = structs.assertions(NORMALIZER, WIDE, _MOVES, _SHARES)
        out = cuda.launch("_rnnt/kernels/sweep.cuh", kernel, grid, self.fields, lattice, source=sizes)
        return out[losses], Saved(found.normalizers, out[shares], out[losses])

    def gradient(self, logits: Logits, saved: Saved, cotangents: Array) -> Array:
        """That of these logits, in the problem's type."""
        softmax, gradient = logits.softmax, cuda.Output(logits.shape, self.problem.dtype)
        packs = 1 if softmax.threads < 32 else max(4, 8 // softmax.pack)  # For each thread.
        grid = softmax.grid(logits.nodes, cuda.ceil_div(logits.shape[-1], packs * softmax.pack * softmax.threads))
        constants = logits.ctype, cuda.ctype(self.problem.dtype), *softmax, packs
        kernel = f"rnnt::Gradient<{', '.join(map(str, constants))}>"
        arguments = self.fields, logits.fields, saved, cotangents, gradient
        return cuda.launch("_rnnt/kernels/logits.cuh", kernel, grid, *arguments)[gradient]


def shapes(problem: Problem, weights: Tree, inputs: Tree, targets: Targets) -> tuple[Shaped, Saved]:
    """As in `Differentiable`."""
    saved = Batch(problem, targets).saved
    return saved.losses, saved
