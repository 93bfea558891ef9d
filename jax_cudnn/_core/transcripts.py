"""Tokens, the blank and labels, for the sequence losses and decoders.

Labels are `Given` as rows with lengths, as rows padded with negatives, or concatenated. Implementations get `Targets`.
"""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.typing import ArrayLike

from jax_cudnn._core import checks, numerics
from jax_cudnn._core.types import Checked


class Given(NamedTuple):
    """Labels and lengths as the caller gave them, in any integer type. Traced values may be out of range."""

    labels: Array  # [B, L], or all rows' end to end.
    frames: Array | None  # [B]
    counts: Array | None  # [B]


class Targets(NamedTuple):
    """Each row's labels and lengths, as int32 and in range. A bad row has no frames and a count of -1."""

    labels: Array  # [B, L], padded with the blank.
    frames: Array  # [B]
    counts: Array  # [B]


def indices(size: int) -> Array:
    """`0..size-1` in the type of `Targets`, with or without `jax_enable_x64`."""
    return jnp.arange(size, dtype=jnp.int32)


def check_blank(name: str, blank: int, vocabulary: int, source: str = "logits") -> int:
    """Returns the blank, counted from the start. `source` is the argument that gives the vocabulary's size."""
    blank = checks.static_int(name, "blank", blank)
    if not jax.export.is_symbolic_dim(vocabulary) and not -vocabulary <= blank < vocabulary:
        raise ValueError(f"{name}: blank is {blank}; expected an index into the {vocabulary} tokens of {source}")
    return blank + vocabulary if blank < 0 else blank


def check_logits(
    name: str, logits: ArrayLike, blank: int, time_major: bool
) -> tuple[Checked, tuple[int, int, int], int]:
    """Checks the scores of frames. Returns them, (B, T, V), and the blank counted from the start."""
    time_major = checks.static_bool(name, "time_major", time_major)
    logits = checks.floats(name, "logits", logits)
    checks.rank(name, "logits", logits, 3, "[T, B, V]" if time_major else "[B, T, V]")
    batch, frames, vocabulary = (logits.shape[axis] for axis in ((1, 0, 2) if time_major else (0, 1, 2)))
    return logits, (batch, frames, vocabulary), check_blank(name, blank, vocabulary)


def check_labels(
    name: str, labels: ArrayLike, lengths: ArrayLike | None, shape: tuple[int, int, int], blank: int, time_major: bool
) -> tuple[Array, Array | None, int]:
    """Returns the labels, their lengths, and L: how many labels the implementations get for each row."""
    batch, frames, vocabulary = shape
    labels = checks.integers(name, "labels", labels)
    if labels.ndim == 1 and lengths is not None:
        lengths = checks.lengths(name, "label_lengths", lengths, batch, labels.shape[0])
        longest = labels.shape[0]
        if (counts := checks.concrete(lengths)) is not None:
            longest = int(counts.max(initial=0))
            _check_concatenated(name, labels, sum(counts.tolist()), vocabulary, blank)
        width = jax.core.min_dim(longest, frames + 1)  # A row cut to T + 1 labels still has no alignment.
    else:
        checks.rank(name, "labels", labels, 2, "[B, L], or with label_lengths one axis of all rows' labels")
        width = labels.shape[1]
        hint = f"; is time_major={time_major} right?" if labels.shape[0] == frames else ""
        checks.shape(name, "labels", labels, (batch, width), "[B, L]", hint)
        lengths = checks.lengths(name, "label_lengths", lengths, batch, width)
        check_rows(name, labels, lengths, vocabulary, blank)
    return narrow(labels), lengths, width


def narrow(tokens: Checked) -> Any:
    """Clips 64-bit NumPy tokens to 32 bits, as `jit` would wrap them into range."""
    if isinstance(tokens, np.ndarray) and tokens.itemsize == 8:
        return tokens.clip(-(2**31) if tokens.dtype.kind == "i" else 0, 2**31 - 1).astype(np.int32)
    return tokens


def is_label(tokens: Checked, vocabulary: int, blank: int) -> Checked:
    """Which tokens a row may spell."""
    return (tokens >= 0) & (tokens < vocabulary) & (tokens != blank)


def count_unpadded(labels: Checked) -> Array:
    """Each row's length without its trailing negatives."""
    return jnp.where(labels < 0, 0, indices(labels.shape[1])[None] + 1).max(1, initial=0)


def targets(given: Given, max_frames: int, vocabulary: int, blank: int) -> Targets:
    """Fills in missing lengths, gives empty labels one column, and makes bad rows harmless."""
    labels, frames, counts = given
    max_labels = labels.shape[1]
    counts = count_unpadded(labels) if counts is None else numerics.to_int32(counts)
    frames = jnp.full_like(counts, max_frames) if frames is None else numerics.to_int32(frames)
    labels = numerics.to_int32(labels)
    if max_labels == 0:
        labels = jnp.pad(labels, [(0, 0), (0, 1)])
    real = indices(labels.shape[1])[None] < counts[:, None]
    valid = is_label(labels, vocabulary, blank)
    bad = (real & ~valid).any(1) | (frames < 0) | (frames > max_frames) | (counts < 0) | (counts > max_labels)
    return Targets(jnp.where(real & valid, labels, blank), jnp.where(bad, 0, frames), jnp.where(bad, -1, counts))


def split(labels: Array, lengths: Array, width: int, vocabulary: int, blank: int) -> tuple[Array, Array]:
    """Cuts concatenated labels into `[B, width]` rows. Returns those and their lengths, which are -1 for bad rows.

    A length out of range spoils all later rows too, as their starts are unknown. Labels left over spoil the last row.
    """
    total, batch = labels.shape[0], lengths.shape[0]
    labels, lengths = jnp.pad(numerics.to_int32(labels), (0, 1), constant_values=-1), numerics.to_int32(lengths)
    ends = jnp.cumsum(lengths)
    starts = ends - lengths
    is_lost = jnp.cumsum((lengths < 0) | (lengths > total) | (ends > total)) > 0
    labels_before = jnp.pad(jnp.cumsum(is_label(labels, vocabulary, blank), dtype=jnp.int32), (1, 0))
    stops = jnp.where(indices(batch) == batch - 1, total, ends)
    count_between = lambda a, b: labels_before.take(b, mode="clip") - labels_before.take(a, mode="clip")
    bad = is_lost | (count_between(starts, ends) != lengths) | (count_between(ends, stops) != 0)
    rows = labels.take(starts[:, None] + indices(width)[None], mode="clip")
    return rows, jnp.where(bad, -1, jnp.minimum(lengths, width))


def check_rows(name: str, labels: ArrayLike, lengths: ArrayLike | None, vocabulary: int, blank: int) -> None:
    """Checks the tokens of `[B, L]` labels, if they and their lengths are concrete."""
    if (known := checks.concrete(labels)) is None:
        return
    if lengths is None:
        real = np.logical_or.accumulate(known[:, ::-1] >= 0, axis=1)[:, ::-1]
        hint = "; if it is padding, pass label_lengths or end the row with negative labels"
        _check_tokens(name, known, real, vocabulary, blank, hint)
    elif (counts := checks.concrete(lengths)) is not None:
        _check_tokens(name, known, np.arange(known.shape[1]) < counts[:, None], vocabulary, blank)


def _check_concatenated(name: str, labels: Checked, total: int, vocabulary: int, blank: int) -> None:
    size, known = labels.shape[0], checks.concrete(labels)
    mismatch = f"{name}: label_lengths sum to {total}; expected the number of concatenated labels"
    if not jax.export.is_symbolic_dim(size) and total > size:
        raise ValueError(f"{mismatch}, {size}")
    if known is None or jax.export.is_symbolic_dim(vocabulary):
        return
    for j in np.flatnonzero(is_label(known[total:], vocabulary, blank))[-1:] + total:
        raise ValueError(f"{mismatch}, {j + 1}; if labels ends in padding, make that negative")
    _check_tokens(name, known, np.arange(size) < total, vocabulary, blank)


def _check_tokens(name: str, labels: np.ndarray, real: np.ndarray, vocabulary: int, blank: int, hint: str = "") -> None:
    if jax.export.is_symbolic_dim(vocabulary):
        return
    for index in np.argwhere(real & ~is_label(labels, vocabulary, blank))[:1]:
        raise ValueError(
            f"{name}: labels{index.tolist()} is {labels[tuple(index)]}; expected a token in 0..{vocabulary - 1} "
            f"other than the blank, {blank}{hint}"
        )
