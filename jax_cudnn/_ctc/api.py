"""The public CTC functions: argument checks, and what all implementations share."""

from collections.abc import Callable

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.typing import ArrayLike

from jax_cudnn._core import checks, numerics, sharding, transcripts
from jax_cudnn._core.dispatch import Implementation, Operation
from jax_cudnn._core.transcripts import Given, Targets
from jax_cudnn._core.types import Checked
from jax_cudnn._ctc import cudnn, fused, paths, xla
from jax_cudnn._ctc.problem import Problem


def ctc_loss(
    logits: ArrayLike,
    labels: ArrayLike,
    *,
    logit_lengths: ArrayLike | None = None,
    label_lengths: ArrayLike | None = None,
    blank: int = 0,
    zero_infinity: bool = False,
    time_major: bool = False,
    normalize: bool = True,
    implementation: str | None = None,
) -> Array:
    """The CTC loss: minus the log of the summed probability of all paths that collapse to each row's labels.

    See Graves et al., "Connectionist Temporal Classification" (ICML 2006).

    Args:
      logits: ``[B, T, V]`` scores, normalized or not. ``-inf`` forbids a token.
      labels: ``[B, L]`` tokens, none of them the blank; or, with ``label_lengths``, all rows' labels end to end.
      logit_lengths: ``[B]`` real frames per row; ``None`` means ``T``.
      label_lengths: ``[B]`` real labels per row; ``None`` means all but a row's trailing negatives.
      blank: Index of the blank; negative counts from the end.
      zero_infinity: Whether a row with no alignment costs 0 rather than ``inf``. Its gradient is 0 either way.
      time_major: Whether ``logits`` is ``[T, B, V]``.
      normalize: Whether each frame goes through a softmax. If not, ``logits`` are log-scores used as they are, and a
        loss may be negative.
      implementation: ``"fused"``, ``"cudnn"``, ``"xla"``, or ``None`` for the fastest that takes the call.

    Returns:
      ``[B]`` losses, in float32 (float64 for float64 logits). A row with a traced label or length out of range is NaN.

    Example:
      >>> loss = jc.ctc_loss(jnp.zeros((1, 2, 2)), jnp.array([[1]]))  # Three of the four paths spell "1".
      >>> print(f"{jnp.exp(-loss[0]):.2f}")
      0.75
    """
    zero_infinity = checks.static_bool("ctc_loss", "zero_infinity", zero_infinity)
    call = _check("ctc_loss", logits, labels, logit_lengths, label_lengths, blank, time_major, normalize, zero_infinity)
    return _LOSS(*call, implementation=implementation)


def ctc_align(
    logits: ArrayLike,
    labels: ArrayLike,
    *,
    logit_lengths: ArrayLike | None = None,
    label_lengths: ArrayLike | None = None,
    blank: int = 0,
    time_major: bool = False,
    normalize: bool = True,
    implementation: str | None = None,
) -> tuple[Array, Array]:
    """Forced alignment: the likeliest path that collapses to each row's labels.

    Of paths that tie, it takes the one that moves through the labels soonest. The arguments are ``ctc_loss``'s,
    except that there is no ``"cudnn"`` implementation.

    Returns:
      ``path``, the ``[B, T]`` token at each frame with -1 on padding, and ``score``, its ``[B]`` log-probability,
      which carries no gradient. A row with no alignment is all -1 and scores ``-inf``.

    Example:
      >>> path, score = jc.ctc_align(jnp.zeros((1, 4, 3)), jnp.array([[2, 2]]))
      >>> path.tolist()
      [[2, 0, 2, 0]]
    """
    call = _check("ctc_align", logits, labels, logit_lengths, label_lengths, blank, time_major, normalize)
    return _ALIGN(*call, implementation=implementation)


def ctc_greedy_decode(
    logits: ArrayLike, *, logit_lengths: ArrayLike | None = None, blank: int = 0, time_major: bool = False
) -> tuple[Array, Array]:
    """Takes each frame's likeliest token (the lowest, of a tie), merges repeats, then drops blanks.

    Args:
      logits: ``[B, T, V]`` scores, normalized or not.
      logit_lengths: ``[B]`` real frames per row; ``None`` means ``T``.
      blank: Index of the blank; negative counts from the end.
      time_major: Whether ``logits`` is ``[T, B, V]``.

    Returns:
      ``tokens``, ``[B, T]`` padded with -1, and ``token_lengths``, ``[B]``.

    Example:
      >>> logits = jax.nn.one_hot(jnp.array([[1, 1, 0, 1, 2]]), 3)
      >>> tokens, token_lengths = jc.ctc_greedy_decode(logits)
      >>> tokens.tolist()
      [[1, 1, 2, -1, -1]]
    """
    logits, (batch, frames, _), blank = transcripts.check_logits("ctc_greedy_decode", logits, blank, time_major)
    lengths = checks.lengths("ctc_greedy_decode", "logit_lengths", logit_lengths, batch, frames)
    return paths.greedy_decode(logits, lengths, blank, bool(time_major))


def ctc_label_spans(
    logits: ArrayLike,
    path: ArrayLike,
    *,
    logit_lengths: ArrayLike | None = None,
    max_labels: int | None = None,
    blank: int = 0,
    time_major: bool = False,
    normalize: bool = True,
) -> paths.LabelSpans:
    """Finds the first frame, last frame and confidence of each label that a path spells.

    Args:
      logits: ``[B, T, V]`` scores, normalized or not.
      path: ``[B, T]`` tokens with -1 on padding, as from ``ctc_align``.
      logit_lengths: ``[B]`` real frames per row, past which ``path`` is ignored; ``None`` means ``T``.
      max_labels: How many labels of each row to report, such as the ``L`` of ``ctc_align``; ``None`` means ``T``.
      blank: Index of the blank; negative counts from the end.
      time_major: Whether ``logits`` is ``[T, B, V]``.
      normalize: Whether each frame goes through a softmax. If not, a token's probability is ``exp`` of its score.

    Returns:
      ``labels``, ``first`` and ``last`` (included), each ``[B, max_labels]`` and padded with -1, and ``confidence``,
      each label's mean probability over its frames, padded with 0.

    Example:
      >>> spans = jc.ctc_label_spans(jnp.zeros((1, 5, 4)), jnp.array([[0, 3, 3, 0, 1]]), max_labels=2)
      >>> [field.tolist() for field in spans]
      [[[3, 1]], [[1, 4]], [[2, 4]], [[0.25, 0.25]]]
    """
    name = "ctc_label_spans"
    logits, (batch, frames, vocabulary), blank = transcripts.check_logits(name, logits, blank, time_major)
    path = checks.integers(name, "path", path)
    checks.shape(name, "path", path, (batch, frames), "[B, T]")
    lengths = checks.lengths(name, "logit_lengths", logit_lengths, batch, frames)
    _check_path(name, path, lengths, vocabulary)
    normalize = checks.static_bool(name, "normalize", normalize)
    size = frames if max_labels is None else max_labels
    if not jax.export.is_symbolic_dim(size):
        size = checks.static_int(name, "max_labels", size, minimum=0)
    return paths.label_spans(logits, transcripts.narrow(path), lengths, size, blank, bool(time_major), normalize)


def _check_path(name: str, path: Checked, lengths: ArrayLike | None, vocabulary: int) -> None:
    known = checks.concrete(path)
    frames = path.shape[1] if lengths is None else checks.concrete(lengths)
    if known is None or frames is None or jax.export.is_symbolic_dim(vocabulary):
        return
    real = np.arange(known.shape[1]) < np.reshape(frames, (-1, 1))
    for row, t in np.argwhere(real & ((known < -1) | (known >= vocabulary)))[:1]:
        raise ValueError(f"{name}: path[{row}, {t}] is {known[row, t]}; expected a token in 0..{vocabulary - 1}, or -1")


def _check(
    name: str,
    logits: ArrayLike,
    labels: ArrayLike,
    logit_lengths: ArrayLike | None,
    label_lengths: ArrayLike | None,
    blank: int,
    time_major: bool,
    normalize: bool,
    zero_infinity: bool = False,
) -> tuple[Problem, Checked, Given]:
    """Returns the problem, the logits and the rest of the arrays."""
    logits, shape, blank = transcripts.check_logits(name, logits, blank, time_major)
    normalize = checks.static_bool(name, "normalize", normalize)
    labels, label_lengths, width = transcripts.check_labels(name, labels, label_lengths, shape, blank, time_major)
    logit_lengths = checks.lengths(name, "logit_lengths", logit_lengths, *shape[:2])
    problem = Problem(shape, width, numerics.promote(logits), blank, bool(time_major), normalize, zero_infinity)
    return problem, logits, Given(labels, frames=logit_lengths, counts=label_lengths)


def _canonical(problem: Problem, logits: Array, given: Given) -> tuple[Array, Targets]:
    """Puts the batch first and the labels in rows, pads empty axes, and makes bad rows harmless."""
    logits = logits.swapaxes(0, 1) if problem.time_major else logits
    _, max_frames, vocabulary = problem.shape
    if given.labels.ndim == 1:
        (labels, counts), _ = sharding.align((given.labels, given.counts), logits)
        labels, counts = transcripts.split(labels, counts, problem.max_labels, vocabulary, problem.blank)
        given = given._replace(labels=labels, counts=counts)
    _, (logits, given) = sharding.align(None, (logits, given))
    if max_frames == 0:
        logits = jnp.pad(logits, [(0, 0), (0, 1), (0, 0)])
    return logits, transcripts.targets(given, max_frames, vocabulary, problem.blank)


def _loss(run: Callable[..., Array], problem: Problem, logits: Array, given: Given) -> Array:
    loss = run(problem, *_canonical(problem, logits, given))
    return jnp.where(jnp.isposinf(loss), 0, loss) if problem.zero_infinity else loss


def _align(
    run: Callable[..., tuple[Array, Array]], problem: Problem, logits: Array, given: Given
) -> tuple[Array, Array]:
    _, max_frames, _ = problem.shape
    path, score = run(problem, *_canonical(problem, lax.stop_gradient(logits), given))
    return path[:, :max_frames], score


_LOSS = Operation("ctc_loss", _loss, {"fused": fused.LOSS, "cudnn": cudnn.LOSS, "xla": Implementation(xla.loss)})
_ALIGN = Operation("ctc_align", _align, {"fused": fused.ALIGN, "xla": Implementation(xla.align)}, "forced alignment")
