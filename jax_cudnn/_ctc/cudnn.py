"""The CTC loss through cuDNN, with its quirks corrected.

It always runs in float64: in float32, its gradient is off by 5e-3 after 2,000 frames.
"""

from functools import partial
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, ShapeDtypeStruct, lax

from jax_cudnn._core import numerics
from jax_cudnn._core.differentiable import Differentiable
from jax_cudnn._core.dispatch import Implementation
from jax_cudnn._core.transcripts import Targets, indices
from jax_cudnn._core.types import Shaped
from jax_cudnn._ctc import xla
from jax_cudnn._ctc.problem import Problem

_MAX_LABELS = 255  # Above this, cuDNN has no deterministic algorithm.
_FLOOR = -700.0  # cuDNN works with probabilities, and float64 ends at exp(-708).


class _Saved(NamedTuple):
    """What the backward pass needs. cuDNN finds the gradient with the loss."""

    losses: Array
    gradient: Array


def _declines(problem: Problem) -> str | None:
    batch, frames, vocabulary = problem.shape
    if problem.max_labels > _MAX_LABELS:
        return f"cuDNN takes at most {_MAX_LABELS} labels in a row, not {problem.max_labels}"
    if batch * frames * vocabulary >= 2**31:
        return f"cuDNN takes fewer than 2^31 logits, not {batch * frames * vocabulary}"
    return None


def _call(problem: Problem, log_probs: Array, targets: Targets, usable: Array) -> tuple[Array, Array]:
    """cuDNN's losses and gradients. A row that is not `usable` is swapped for one frame and one label."""
    labels, frames, counts = targets
    vocabulary = log_probs.shape[2]
    frames, counts = jnp.where(usable, frames, 1), jnp.where(usable, counts, 1)
    # cuDNN's blank is token 0, and it wants the rows' labels end to end.
    inputs = jnp.roll(jnp.where(usable[:, None, None], log_probs, 0), -problem.blank, 2)
    inputs = jnp.pad(inputs, [(0, 0), (0, 0), (0, int(vocabulary == 1))])
    labels = jnp.where(usable[:, None], (labels - problem.blank) % vocabulary, 1)
    columns = indices(labels.shape[1])[None]
    places = jnp.where(columns < counts[:, None], (jnp.cumsum(counts) - counts)[:, None] + columns, labels.size)
    labels = jnp.ones(labels.size, jnp.int32).at[places].set(labels, mode="drop").reshape(labels.shape)
    results = ShapeDtypeStruct(counts.shape, inputs.dtype), ShapeDtypeStruct(inputs.shape, inputs.dtype)
    losses, gradient = jax.ffi.ffi_call("jax_cudnn_ctc_loss", results)(inputs, labels, frames, counts)
    return losses, jnp.roll(gradient[..., :vocabulary], problem.blank, 2)


def _corrected(problem: Problem, logits: Array, targets: Targets) -> tuple[Array, Array, Array]:
    """The losses and gradients of float64 logits, and which rows are beyond cuDNN's range."""
    labels, frames, counts = targets
    real = (indices(logits.shape[1])[None] < frames[:, None])[..., None]
    logits = jnp.where(real, logits, 0)
    log_probs = jax.nn.log_softmax(logits)
    undefined = jnp.isnan(log_probs).any((1, 2))
    repeats = ((labels[:, 1:] == labels[:, :-1]) & (labels[:, 1:] != problem.blank)).sum(1, dtype=jnp.int32)
    usable = (counts > 0) & (frames >= counts + repeats) & ~undefined
    losses, gradient = _call(problem, jnp.maximum(log_probs, _FLOOR), targets, usable)
    # Raising a token to the floor changes nothing unless likely paths then go through it.
    uses_floor = usable & (real & (log_probs < _FLOOR) & (gradient < -1e-15)).any((1, 2))
    # A frame's gradient sums to 0. Where a row's labels are certain, cuDNN returns the bare softmax, which sums to 1.
    unbalanced = usable & (real & (abs(gradient.sum(2, keepdims=True)) > 1e-3)).any((1, 2))

    losses = jnp.where(losses <= 0, 0, losses)
    if not problem.normalize:  # Undo cuDNN's softmax, which divides every path's score by the same sums.
        losses -= jnp.where(real, jax.nn.logsumexp(logits, 2, keepdims=True), 0).sum((1, 2))
        gradient -= jnp.exp(log_probs)

    empty, is_blank = counts == 0, (indices(logits.shape[2]) == problem.blank)[None, None]
    scores, softmax = (log_probs, jnp.exp(log_probs)) if problem.normalize else (logits, jnp.zeros_like(logits))
    all_blank = -jnp.where(real & is_blank, scores, 0).sum((1, 2))
    losses = jnp.where(empty, jnp.where(all_blank == 0, 0, all_blank), jnp.where(usable, losses, jnp.inf))
    gradient = jnp.where(empty[:, None, None], softmax - jnp.where(is_blank, 1, 0), gradient)
    answered = real & (usable | empty)[:, None, None]
    return losses, jnp.where(answered, gradient, 0), uses_floor | unbalanced | undefined


def _redo(
    problem: Problem, logits: Array, targets: Targets, rows: Array, losses: Array, gradient: Array
) -> tuple[Array, Array]:
    """Replaces the results of `rows` by the definition's."""
    exact, pullback = jax.vjp(lambda logits: xla.loss(problem, logits, targets), logits)
    return jnp.where(rows, exact, losses), jnp.where(rows[:, None, None], pullback(jnp.ones_like(exact))[0], gradient)


def _shapes(problem: Problem, weights: None, logits: Shaped, targets: Targets) -> tuple[Shaped, _Saved]:
    dtype = numerics.accumulator(logits.dtype)
    losses = ShapeDtypeStruct(logits.shape[:1], dtype)
    return losses, _Saved._make([losses, ShapeDtypeStruct(logits.shape, dtype)])


def _forward(problem: Problem, weights: None, logits: Array, targets: Targets, save: bool) -> tuple[Array, _Saved]:
    with jax.enable_x64(True):
        *wide, beyond = _corrected(problem, logits.astype(jnp.float64), targets)
        losses, gradient = (a.astype(numerics.accumulator(logits.dtype)) for a in wide)
    redo = partial(_redo, problem, logits.astype(losses.dtype), targets, beyond)
    losses, gradient = lax.cond(beyond.any(), redo, lambda *results: results, losses, gradient)
    losses = jnp.where(targets.counts < 0, jnp.nan, losses)
    return losses, _Saved(losses, gradient)


def _backward(
    problem: Problem, weights: None, logits: Array, targets: Targets, saved: _Saved, cotangents: Array
) -> tuple[None, Array]:
    flows = (indices(logits.shape[1])[None] < targets.frames[:, None]) & ~jnp.isposinf(saved.losses)[:, None]
    gradient = jnp.where(flows[..., None], saved.gradient * cotangents[:, None, None], 0)
    return None, numerics.spoil(gradient, targets.counts < 0).astype(logits.dtype)


_loss = Differentiable(
    "ctc_loss_cudnn",
    reference=lambda problem, _, logits, targets: xla.loss(problem, logits, targets),
    shapes=_shapes,
    forward=_forward,
    backward=_backward,
    takes=lambda problem, groups, rows: not _declines(problem.with_batch(rows)),
)

LOSS = Implementation(lambda problem, logits, targets: _loss(problem, None, logits, targets), _declines)
