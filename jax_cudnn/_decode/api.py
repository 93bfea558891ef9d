"""The public decoding functions: argument checks, and what all implementations share."""

from collections.abc import Callable

import jax.numpy as jnp
from jax import Array, lax
from jax.typing import ArrayLike, DTypeLike

from jax_cudnn._core import checks, numerics, sharding, transcripts
from jax_cudnn._core.dispatch import Implementation, Operation
from jax_cudnn._decode import distance, fused, xla
from jax_cudnn._decode.ngram import FLOAT_TABLES, NGramModel
from jax_cudnn._decode.problem import Hypotheses, Problem

MAX_BEAM_SIZE = 16_384  # A frame's time grows with its square.


def ctc_beam_search(
    logits: ArrayLike,
    *,
    beam_size: int = 16,
    n_best: int = 1,
    logit_lengths: ArrayLike | None = None,
    blank: int = 0,
    lm: NGramModel | None = None,
    lm_weight: float = 0.5,
    insertion_bonus: float = 0.0,
    time_major: bool = False,
    implementation: str | None = None,
) -> tuple[Array, Array, Array]:
    """Prefix beam search: after each frame, merges equal prefixes and then keeps the ``beam_size`` best.

    A prefix scores ``ln P_ctc + lm_weight * ln P_lm + insertion_bonus * len(prefix)``. The model starts from ``<s>``,
    and ``</s>`` is added after the last frame, before the final sort. See Hannun et al., "First-Pass Large Vocabulary
    Continuous Speech Recognition using Bi-Directional Recurrent DNNs" (2014).

    Args:
      logits: ``[B, T, V]`` scores, normalized or not. ``-inf`` forbids a token.
      beam_size: How many prefixes to keep.
      n_best: How many of them to return.
      logit_lengths: ``[B]`` real frames per row; ``None`` means ``T``.
      blank: Index of the blank; negative counts from the end.
      lm: A language model over the ``V`` tokens, from ``read_arpa``.
      lm_weight: The weight of its log-probability.
      insertion_bonus: What each token adds to a score, with or without a model.
      time_major: Whether ``logits`` is ``[T, B, V]``.
      implementation: ``"fused"``, ``"xla"``, or ``None`` for the fastest that takes the call.

    Returns:
      ``tokens``, ``[B, n_best, T]``, best first and padded with -1; ``lengths`` and ``scores``, ``[B, n_best]``. Where
      fewer hypotheses exist, the rest have length 0 and score ``-inf``. Scores carry no gradient. A row with a traced
      length out of range, or with NaN or ``+inf`` in a real frame, has lengths of -1 and scores of NaN.

    Example:
      >>> logits = jnp.log(jnp.array([[[0.6, 0.4], [0.6, 0.4]]]))  # Greedy decoding finds only blanks.
      >>> tokens, lengths, scores = jc.ctc_beam_search(logits, n_best=2)
      >>> tokens.tolist(), [f"{p:.2f}" for p in jnp.exp(scores[0])]
      ([[[1, -1], [-1, -1]]], ['0.64', '0.36'])
    """
    name = "ctc_beam_search"
    logits, shape, blank = transcripts.check_logits(name, logits, blank, time_major)
    lengths = checks.lengths(name, "logit_lengths", logit_lengths, *shape[:2])
    beam_size = checks.static_int(name, "beam_size", beam_size, minimum=1)
    n_best = checks.static_int(name, "n_best", n_best, minimum=1)
    if beam_size > MAX_BEAM_SIZE:
        raise ValueError(f"{name}: beam_size is {beam_size}; expected at most {MAX_BEAM_SIZE}")
    if n_best > beam_size:
        raise ValueError(f"{name}: n_best is {n_best}; expected at most beam_size, {beam_size}")
    dtype = numerics.promote(logits)
    weight = _check_finite("lm_weight", lm_weight, dtype)
    bonus = _check_finite("insertion_bonus", insertion_bonus, dtype)
    lm = None if lm is None else _check_model(lm, vocabulary=shape[2])
    if lm is None or weight == 0:
        lm, weight = None, 0.0
    problem = Problem(shape, dtype, blank, bool(time_major), beam_size, n_best, weight, bonus)
    return _SEARCH(problem, lm, logits, lengths, implementation=implementation)


def edit_distance(
    a: ArrayLike, b: ArrayLike, *, a_lengths: ArrayLike | None = None, b_lengths: ArrayLike | None = None
) -> Array:
    """Levenshtein's distance: the fewest insertions, deletions and substitutions that turn a row of ``a`` into ``b``'s.

    Args:
      a: ``[B, N]`` integers.
      b: ``[B, M]`` integers.
      a_lengths: ``[B]`` real tokens per row of ``a``; ``None`` means all but a row's trailing negatives.
      b_lengths: The same for ``b``.

    Returns:
      ``[B]`` distances in int32. A row with a traced length out of range gets -1.

    Example:
      >>> jc.edit_distance([[1, 2, 3, 4], [5, -1, -1, -1]], [[1, 3, 9], [5, -1, -1]]).tolist()
      [2, 0]
    """
    name = "edit_distance"
    first, second = checks.integers(name, "a", a), checks.integers(name, "b", b)
    checks.rank(name, "a", first, 2, "[B, N]")
    checks.rank(name, "b", second, 2, "[B, M]")
    checks.shape(name, "b", second, (first.shape[0], second.shape[1]), "[B, M]")
    return distance.levenshtein(
        distance.Rows.of(first, checks.lengths(name, "a_lengths", a_lengths, *first.shape)),
        distance.Rows.of(second, checks.lengths(name, "b_lengths", b_lengths, *second.shape)),
    )


def _check_finite(option: str, value: object, dtype: DTypeLike) -> float:
    number = checks.static_float("ctc_beam_search", option, value)
    checks.in_range("ctc_beam_search", option, number, dtype)
    return number


def _check_model(lm: object, vocabulary: int) -> NGramModel:
    """A model may have been stored and rebuilt. Lookups clip their indices, so a table cut short would pass unseen."""
    name = "ctc_beam_search"
    if not isinstance(lm, NGramModel):
        raise TypeError(f"{name}: lm is a {type(lm).__name__}; expected None or what read_arpa returns")
    lm = NGramModel(*(checks.array(name, f"lm.{field}", table) for field, table in lm._asdict().items()))
    for field, table in lm._asdict().items():
        if table.ndim != 1 or table.size == 0:
            raise ValueError(f"{name}: lm.{field} has shape {table.shape}; expected one axis, and not empty")
    if lm.words.shape != (vocabulary,):
        raise ValueError(
            f"{name}: lm was read with a vocabulary of {lm.words.size} tokens; expected the {vocabulary} of logits, "
            "the blank included"
        )
    for field, table in lm._asdict().items():
        (checks.floats if field in FLOAT_TABLES else checks.integers)(name, f"lm.{field}", table)
    for field in ("log_prob", "next_state"):
        checks.shape(name, f"lm.{field}", getattr(lm, field), lm.last_word.shape, "[N]", ", as lm.last_word has")
    for field in ("shorter_state", "ceiling"):
        checks.shape(name, f"lm.{field}", getattr(lm, field), lm.backoff.shape, "[S]", ", as lm.backoff has")
    checks.shape(name, "lm.first_child", lm.first_child, (lm.backoff.size + 1,), "[S + 1]", ", as lm.backoff is [S]")
    return lm


def _search(
    run: Callable[..., Hypotheses], problem: Problem, lm: NGramModel | None, logits: Array, lengths: Array | None
) -> tuple[Array, Array, Array]:
    """Puts the batch first, pads an empty time axis, and marks bad rows."""
    batch, frames, _ = problem.shape
    logits = logits.swapaxes(0, 1) if problem.time_major else logits
    lengths = jnp.full((batch,), frames, jnp.int32) if lengths is None else numerics.to_int32(lengths)
    lm, (logits, lengths) = sharding.align(*lax.stop_gradient((lm, (logits, lengths))))
    if frames == 0:
        logits = jnp.pad(logits, [(0, 0), (0, 1), (0, 0)])
    bad = (lengths < 0) | (lengths > frames)
    found = run(problem, lm, logits, jnp.where(bad, 0, lengths))
    bad |= jnp.isnan(found.scores).any(1)
    tokens = jnp.where(bad[:, None, None], -1, found.tokens[..., :frames])
    return tokens, jnp.where(bad[:, None], -1, found.lengths), numerics.spoil(found.scores, bad)


_SEARCH = Operation("ctc_beam_search", _search, {"fused": fused.SEARCH, "xla": Implementation(xla.search)})
