"""The public transducer functions: argument checks, and what all implementations share."""

from collections.abc import Callable

import jax
import jax.numpy as jnp
from jax import Array
from jax.lax import PrecisionLike
from jax.typing import ArrayLike

from jax_cudnn._core import checks, numerics, sharding, transcripts
from jax_cudnn._core.dispatch import Implementation, Operation
from jax_cudnn._core.transcripts import Given, Targets
from jax_cudnn._rnnt import fused, joint, xla
from jax_cudnn._rnnt.problem import Features, JointProblem, Problem, Projection


def rnnt_loss(
    logits: ArrayLike,
    labels: ArrayLike,
    *,
    logit_lengths: ArrayLike | None = None,
    label_lengths: ArrayLike | None = None,
    blank: int = 0,
    zero_infinity: bool = False,
    implementation: str | None = None,
) -> Array:
    """The transducer (RNN-T) loss: minus the log of the summed probability of all alignments of each row's labels.

    An alignment emits any number of labels at each frame, and then a blank. See Graves, "Sequence Transduction with
    Recurrent Neural Networks" (2012).

    Args:
      logits: ``[B, T, U+1, V]`` scores at frame ``t`` after ``u`` labels, normalized or not. ``-inf`` forbids a token.
      labels: ``[B, U]`` tokens, none of them the blank.
      logit_lengths: ``[B]`` real frames per row; ``None`` means ``T``.
      label_lengths: ``[B]`` real labels per row; ``None`` means all but a row's trailing negatives.
      blank: Index of the blank; negative counts from the end.
      zero_infinity: Whether a row with no alignment costs 0 rather than ``inf``. Its gradient is 0 either way.
      implementation: ``"fused"``, ``"xla"``, or ``None`` for the fastest that takes the call.

    Returns:
      ``[B]`` losses, in float32 (float64 for float64 logits). A row with a traced label or length out of range is NaN.

    Example:
      >>> loss = jc.rnnt_loss(jnp.zeros((1, 2, 2, 2)), jnp.array([[1]]))  # Two alignments, of three moves each.
      >>> print(f"{jnp.exp(-loss[0]):.2f}")
      0.25
    """
    name = "rnnt_loss"
    scores = checks.floats(name, "logits", logits)
    checks.rank(name, "logits", scores, 4, "[B, T, U+1, V]")
    batch, frames, columns, vocabulary = scores.shape
    blank = transcripts.check_blank(name, blank, vocabulary)
    zero_infinity = checks.static_bool(name, "zero_infinity", zero_infinity)
    problem = Problem((batch, frames, columns, vocabulary), numerics.promote(scores), blank, zero_infinity)
    given = _check_labels(name, problem, labels, logit_lengths, label_lengths, "logits")
    return _LOSS(problem, scores, given, implementation=implementation)


def rnnt_joint_loss(
    encoder: ArrayLike,
    predictor: ArrayLike,
    kernel: ArrayLike,
    bias: ArrayLike | None,
    labels: ArrayLike,
    *,
    activation: str = "tanh",
    precision: PrecisionLike = None,
    logit_lengths: ArrayLike | None = None,
    label_lengths: ArrayLike | None = None,
    blank: int = 0,
    zero_infinity: bool = False,
    implementation: str | None = None,
) -> Array:
    """``rnnt_loss(activation(encoder[:, :, None] + predictor[:, None]) @ kernel + bias, ...)``, without those logits.

    It makes them a tile at a time, and again in the backward pass. The result and the other arguments are as in
    ``rnnt_loss``.

    Args:
      encoder: ``[B, T, D]`` features of each frame.
      predictor: ``[B, U+1, D]`` features of the first ``u`` labels.
      kernel: ``[D, V]`` weights, as a Flax ``Linear`` has them.
      bias: ``[V]``, or ``None``. ``-inf`` forbids a token.
      labels: ``[B, U]`` tokens, none of them the blank.
      activation: ``"tanh"`` or ``"relu"``.
      precision: That of the product, as in ``jnp.dot``.

    Example:
      >>> encoder, predictor, kernel = jnp.ones((1, 2, 8)), jnp.ones((1, 2, 8)), jnp.zeros((8, 2))
      >>> print(f"{jnp.exp(-jc.rnnt_joint_loss(encoder, predictor, kernel, None, [[1]])[0]):.2f}")
      0.25
    """
    name = "rnnt_joint_loss"
    projection, features = _check_joint(name, encoder, predictor, kernel, bias)
    (batch, frames, width), vocabulary = features.encoder.shape, projection.kernel.shape[1]
    if not isinstance(activation, str) or activation not in xla.ACTIVATIONS:
        raise ValueError(f"{name}: activation is {activation!r}; expected 'tanh' or 'relu'")
    problem = JointProblem(
        shape=(batch, frames, features.predictor.shape[1], vocabulary),
        dtype=numerics.promote(*jax.tree.leaves((projection, features))),
        blank=transcripts.check_blank(name, blank, vocabulary, "kernel"),
        zero_infinity=checks.static_bool(name, "zero_infinity", zero_infinity),
        width=width,
        activation=activation,
        precision=checks.precision(name, precision),
    )
    given = _check_labels(name, problem, labels, logit_lengths, label_lengths, "predictor")
    return _JOINT_LOSS(problem, projection, features, given, implementation=implementation)


def _check_joint(
    name: str, encoder: ArrayLike, predictor: ArrayLike, kernel: ArrayLike, bias: ArrayLike | None
) -> tuple[Projection, Features]:
    encoder, predictor = checks.floats(name, "encoder", encoder), checks.floats(name, "predictor", predictor)
    kernel = checks.floats(name, "kernel", kernel)
    checks.rank(name, "encoder", encoder, 3, "[B, T, D]")
    checks.rank(name, "predictor", predictor, 3, "[B, U+1, D]")
    checks.rank(name, "kernel", kernel, 2, "[D, V]")
    batch, _, width = encoder.shape
    checks.shape(name, "predictor", predictor, (batch, predictor.shape[1], width), "[B, U+1, D]")
    is_transposed = kernel.shape[1] == width != kernel.shape[0]
    expected, hint = (width, kernel.shape[0 if is_transposed else 1]), "; it looks transposed" * is_transposed
    checks.shape(name, "kernel", kernel, expected, "[D, V]", hint)
    if bias is not None:
        bias = checks.floats(name, "bias", bias)
        checks.shape(name, "bias", bias, kernel.shape[1:], "[V]")
    return Projection(kernel, bias), Features(encoder, predictor)


def _check_labels(
    name: str, problem: Problem, labels: ArrayLike, frames: ArrayLike | None, counts: ArrayLike | None, source: str
) -> Given:
    """`source` is the argument that gives U."""
    batch, max_frames, columns, vocabulary = problem.shape
    labels = checks.integers(name, "labels", labels)
    checks.rank(name, "labels", labels, 2, "[B, U]")
    checks.shape(name, "labels", labels, (batch, labels.shape[1]), "[B, U]")
    if columns != labels.shape[1] + 1:
        raise ValueError(
            f"{name}: {source} has {columns} places along U+1, and labels has shape {labels.shape}; expected "
            f"{labels.shape[1] + 1}: one before the first label, and one after each"
        )
    counts = checks.lengths(name, "label_lengths", counts, batch, labels.shape[1])
    transcripts.check_rows(name, labels, counts, vocabulary, problem.blank)
    return Given(transcripts.narrow(labels), checks.lengths(name, "logit_lengths", frames, batch, max_frames), counts)


def _targets(problem: Problem, given: Given) -> Targets:
    return transcripts.targets(given, problem.max_frames, problem.vocabulary, problem.blank)


def _with_a_frame(by_frame: Array) -> Array:
    return jnp.pad(by_frame, [(0, 0), (0, 1)] + [(0, 0)] * (by_frame.ndim - 2)) if by_frame.shape[1] == 0 else by_frame


def _finish(problem: Problem, loss: Array) -> Array:
    return jnp.where(jnp.isposinf(loss), 0, loss) if problem.zero_infinity else loss


def _loss(run: Callable[..., Array], problem: Problem, logits: Array, given: Given) -> Array:
    _, (logits, given) = sharding.align(None, (logits, given))
    return _finish(problem, run(problem, _with_a_frame(logits), _targets(problem, given)))


def _joint_loss(
    run: Callable[..., Array], problem: JointProblem, projection: Projection, features: Features, given: Given
) -> Array:
    projection, features = jax.tree.map(lambda a: a.astype(problem.dtype), (projection, features))
    projection, (features, given) = sharding.align(projection, (features, given))
    features = features._replace(encoder=_with_a_frame(features.encoder))
    return _finish(problem, run(problem, projection, features, _targets(problem, given)))


_LOSS = Operation("rnnt_loss", _loss, {"fused": fused.LOSS, "xla": Implementation(xla.loss)})
_JOINT_LOSS = Operation("rnnt_joint_loss", _joint_loss, {"fused": joint.LOSS, "xla": Implementation(xla.joint_loss)})
