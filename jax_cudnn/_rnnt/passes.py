"""Launches the kernels that both losses share. `kernels/nodes.cuh` describes their arrays."""

import dataclasses
import math
from typing import Any, NamedTuple

import numpy as np
from jax import Array, ShapeDtypeStruct

from jax_cudnn import _cuda as cuda
from jax_cudnn._core.transcripts import Targets
from jax_cudnn._core.types import Tree
from jax_cudnn._cuda import wavefront
from jax_cudnn._cuda.softmax import MAX_VOCABULARY, Softmax
from jax_cudnn._rnnt.problem import Problem

_MAX_NODES = 2**30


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
    return groups * rows * math.prod(problem.shape[1:3]) <= _MAX_NODES


class Found(NamedTuple):
    """What the first pass over the logits finds at each node."""

    normalizers: Any
    moves: Any


class Saved(NamedTuple):
    """What the backward pass needs."""

    normalizers: Any
    shares: Any
    losses: Any


class Logits(NamedTuple):
    """A struct of `kernels/logits.cuh`."""

    ctype: str
    fields: dict[str, Any]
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
        return max(self.problem.shape[1], 1)

    @property
    def columns(self) -> int:
        return self.problem.shape[2]

    @property
    def fields(self) -> dict[str, Any]:
        """The first parameter of every kernel."""
        sizes = {"max_frames": self.max_frames, "columns": self.columns, "max_labels": self.targets.labels.shape[-1]}
        return self.targets._asdict() | sizes | {"blank": self.problem.blank}

    @property
    def found(self) -> Found:
        """As shapes."""
        return Found(self._by_node(2), self._by_node(4))

    @property
    def saved(self) -> Saved:
        """As shapes."""
        return Saved(self.found.normalizers, self._by_node(2), ShapeDtypeStruct(self.targets.frames.shape, np.float32))

    def _by_node(self, words: int) -> ShapeDtypeStruct:
        return ShapeDtypeStruct((*self.targets.frames.shape, self.max_frames, self.columns, words), cuda.WORD)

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
        inflows, shares = (cuda.Output.like(like) if save else None for like in (self._by_node(1), self.saved.shares))
        losses, edges = cuda.Output.like(self.saved.losses), cuda.Output((rows, steps, 2), cuda.WORD)
        lattice = dict(moves=found.moves, inflows=inflows, shares=shares, losses=losses, edges=edges, max_steps=steps)
        kernel = f"rnnt::Sweep<{wavefront.CHUNK}, {wavefront.STRIP_WARPS}>"
        grid = cuda.Grid(rows, wavefront.threads(self.columns))
        out = cuda.launch("_rnnt/kernels/sweep.cuh", kernel, grid, self.fields, lattice)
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


def shapes(problem: Problem, weights: Tree, inputs: Tree, targets: Targets) -> tuple[Any, Saved]:
    """As in `Differentiable`."""
    saved = Batch(problem, targets).saved
    return saved.losses, saved
