"""CTC through our own kernels. `plan.py` divides the work, and `kernels/batch.cuh` describes the arrays."""

from typing import Any, NamedTuple

import numpy as np
from jax import Array, ShapeDtypeStruct

from jax_cudnn import _cuda as cuda
from jax_cudnn._core.differentiable import Differentiable
from jax_cudnn._core.dispatch import Implementation
from jax_cudnn._core.kernel import Kernel, Results
from jax_cudnn._core.transcripts import Targets
from jax_cudnn._core.types import Shaped
from jax_cudnn._ctc import xla
from jax_cudnn._ctc.plan import STRUCT_SIZES, Plan
from jax_cudnn._ctc.problem import Problem
from jax_cudnn._cuda.frames import strides, swap_if
from jax_cudnn._cuda.softmax import MAX_VOCABULARY
from jax_cudnn._cuda.wavefront import MAX_STEPS

_Buffer = Array | cuda.Output | None


class _Workspace(NamedTuple):
    """The struct `Workspace`. A kernel reads its arrays, and writes its `Output`s."""

    normalizers: Array
    strip_edges: _Buffer = None
    ends: _Buffer = None
    inflows: _Buffer = None
    pointers: _Buffer = None


class _Saved(NamedTuple):
    """What the backward pass needs."""

    normalizers: Shaped
    shares: Shaped
    losses: Shaped


def _declines(problem: Problem) -> str | None:
    batch, frames, vocabulary = problem.shape
    limits = {
        "frames in a row": (frames, MAX_STEPS),
        "labels in a row": (problem.max_labels, MAX_STEPS),
        "tokens": (vocabulary, MAX_VOCABULARY),
        "frames in all": (batch * frames, 2**31 - 1),
        "time-major logits at each time": (batch * vocabulary * problem.time_major, 2**30 - 1),
    }
    return cuda.why_not_float32(problem.dtype) or cuda.why_too_large(limits)


def _takes(problem: Problem, groups: int, rows: int) -> bool:
    return not _declines(problem.with_batch(rows))


def _plan(logits: Shaped, targets: Targets, legs: int) -> Plan:
    rows, frames, vocabulary = logits.shape
    return Plan(rows, frames, vocabulary, targets.labels.shape[1], logits.dtype, legs)


def _batch(problem: Problem, plan: Plan, logits: Array, targets: Targets) -> dict[str, Any]:
    """The first parameter of every kernel."""
    row_stride, frame_stride = strides(problem.time_major, logits.shape)
    return {
        "logits": swap_if(problem.time_major, logits),
        **targets._asdict(),
        "row_stride": row_stride,
        "frame_stride": frame_stride,
        "rows": plan.rows,
        "max_frames": plan.frames,
        "vocabulary": plan.vocabulary,
        "max_labels": plan.labels,
        "blank": problem.blank,
        "max_steps": plan.steps,
        "normalize": problem.normalize,
    }


def _sweep(
    plan: Plan, batch: dict[str, Any], inflows: cuda.Output | None = None, pointers: cuda.Output | None = None
) -> _Workspace:
    """Normalizes the frames and sweeps the lattice: for the best path with `pointers`, or else for all paths."""
    normalizers, strip_edges, ends = (
        cuda.Output(shape, cuda.WORD) for shape in (plan.normalizers_shape, plan.strip_edges_shape, plan.ends_shape)
    )
    found = cuda.launch(*plan.normalizers(), batch, normalizers)[normalizers]
    work = _Workspace(found, strip_edges, ends, inflows, pointers)
    sweep = plan.sweep("kPointers" if pointers else "kInflows" if inflows else "kNothing")
    out = cuda.launch(*sweep, batch, work, source=STRUCT_SIZES)
    return _Workspace(found, ends=out[ends], inflows=out[inflows], pointers=out[pointers])


def _loss_shapes(problem: Problem, weights: None, logits: Shaped, targets: Targets) -> tuple[Shaped, _Saved]:
    plan = _plan(logits, targets, legs=2)
    losses = ShapeDtypeStruct((plan.rows,), np.float32)
    normalizers, shares = (ShapeDtypeStruct(shape, cuda.WORD) for shape in (plan.normalizers_shape, plan.shares_shape))
    return losses, _Saved(normalizers, shares, losses)


def _forward(problem: Problem, weights: None, logits: Array, targets: Targets, save: bool) -> tuple[Array, _Saved]:
    plan = _plan(logits, targets, legs=2)
    batch, losses = _batch(problem, plan, logits, targets), cuda.Output((plan.rows,), np.float32)
    inflows, strip_edges, shares = (
        cuda.Output(shape, cuda.WORD) if save else None
        for shape in (plan.inflows_shape, plan.strip_edges_shape, plan.shares_shape)
    )
    work = _sweep(plan, batch, inflows=inflows)
    out = cuda.launch(*plan.shares(), batch, work._replace(strip_edges=strip_edges), losses, shares)
    return out[losses], _Saved(work.normalizers, out[shares], out[losses])


def _backward(
    problem: Problem, weights: None, logits: Array, targets: Targets, saved: _Saved, cotangents: Array
) -> tuple[None, Array]:
    plan = _plan(logits, targets, legs=2)
    batch = _batch(problem, plan, logits, targets)
    gradient = cuda.Output.like(batch["logits"])
    out = cuda.launch(*plan.gradient(), batch, {**saved._asdict(), "cotangents": cotangents, "gradient": gradient})
    return None, swap_if(problem.time_major, out[gradient])


def _align_shapes(problem: Problem, weights: None, rows: tuple[Shaped, Targets]) -> Results:
    logits, _ = rows
    batch, frames, _ = logits.shape
    return Results(rows=(ShapeDtypeStruct((batch, frames), np.int32), ShapeDtypeStruct((batch,), np.float32)))


def _launch_align(problem: Problem, weights: None, rows: tuple[Array, Targets]) -> Results:
    plan = _plan(*rows, legs=1)
    batch = _batch(problem, plan, *rows)
    path, scores = map(cuda.Output.like, _align_shapes(problem, None, rows).rows)
    work = _sweep(plan, batch, pointers=cuda.Output(plan.pointers_shape, cuda.WORD))
    out = cuda.launch(*plan.path(), batch, work, scores, path)
    return Results(rows=(out[path], out[scores]))


_loss = Differentiable(
    "ctc_loss",
    reference=lambda problem, _, logits, targets: xla.loss(problem, logits, targets),
    shapes=_loss_shapes,
    forward=_forward,
    backward=_backward,
    takes=_takes,
)
_align = Kernel(
    "ctc_align",
    shapes=_align_shapes,
    launch=_launch_align,
    reference=lambda problem, _, rows: Results(rows=xla.align(problem, *rows)),
    takes=_takes,
)

LOSS = Implementation(
    lambda problem, logits, targets: _loss(problem, None, logits, targets), _declines, lacks=cuda.obstacle
)
ALIGN = Implementation(lambda problem, *rows: _align(problem, None, rows).rows, _declines, lacks=cuda.obstacle)
