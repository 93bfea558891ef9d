"""`rnnt_loss` through our own kernels."""

import math

from jax import Array

from jax_cudnn import _cuda as cuda
from jax_cudnn._core.differentiable import Differentiable
from jax_cudnn._core.dispatch import Implementation
from jax_cudnn._core.transcripts import Targets
from jax_cudnn._rnnt import passes, xla
from jax_cudnn._rnnt.passes import Batch, Logits, Saved
from jax_cudnn._rnnt.problem import Problem


def _given(logits: Array) -> Logits:
    *nodes, vocabulary = logits.shape
    fields = {"nodes": {"size": math.prod(nodes)}, "values": logits, "vocabulary": vocabulary}
    return Logits(f"rnnt::GivenLogits<{cuda.ctype(logits.dtype)}>", fields, logits.shape, logits.dtype)


def _forward(problem: Problem, weights: None, logits: Array, targets: Targets, save: bool) -> tuple[Array, Saved]:
    batch = Batch(problem, targets)
    return batch.sweep(batch.find_moves(_given(logits)), save)


def _backward(
    problem: Problem, weights: None, logits: Array, targets: Targets, saved: Saved, cotangents: Array
) -> tuple[None, Array]:
    return None, Batch(problem, targets).gradient(_given(logits), saved, cotangents)


_loss = Differentiable(
    "rnnt_loss",
    reference=lambda problem, _, logits, targets: xla.loss(problem, logits, targets),
    shapes=passes.shapes,
    forward=_forward,
    backward=_backward,
    takes=passes.takes,
)

LOSS = Implementation(lambda problem, *rows: _loss(problem, None, *rows), passes.declines, lacks=cuda.obstacle)
