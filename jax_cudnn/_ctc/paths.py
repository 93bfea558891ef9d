"""Reads labels off paths, which hold one token for each frame and -1 on padding."""

from functools import partial
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array

from jax_cudnn._core import numerics, sharding
from jax_cudnn._core.transcripts import indices


class LabelSpans(NamedTuple):
    """Where each label of a path lies. Every field is ``[B, max_labels]``."""

    labels: Array  # Padded with -1.
    first: Array  # The label's first frame, padded with -1.
    last: Array  # Its last frame, included; padded with -1.
    confidence: Array  # Its mean probability over those frames, padded with 0.


def _number_labels(path: Array, blank: int, size: int) -> Array:
    """The place among the labels that each frame spells, or `size` for blanks and padding."""
    spells = (path >= 0) & (path != blank)
    starts = spells & (path != jnp.pad(path, (1, 0), constant_values=-1)[:-1])
    return jnp.where(spells, jnp.cumsum(starts, dtype=jnp.int32) - 1, size)


def _largest(values: Array, places: Array, size: int) -> Array:
    """The largest value at each place, or -1."""
    return jnp.full_like(values, -1, shape=(size,)).at[places].max(values, mode="drop")


@partial(jax.jit, static_argnums=(2, 3))
def greedy_decode(logits: Array, lengths: Array | None, blank: int, time_major: bool) -> tuple[Array, Array]:
    """The labels that each frame's likeliest token spells, and their count."""
    _, (path, lengths) = sharding.align(None, ((logits.swapaxes(0, 1) if time_major else logits).argmax(2), lengths))
    frames = path.shape[1]

    def decode(path: Array, length: Array | None) -> tuple[Array, Array]:
        length = jnp.asarray(frames) if length is None else numerics.to_int32(length)
        good = (length >= 0) & (length <= frames)
        path = jnp.where(good & (indices(frames) < length), path.astype(jnp.int32), -1)
        tokens = _largest(path, _number_labels(path, blank, frames), frames)
        return tokens, jnp.where(good, (tokens >= 0).sum(dtype=jnp.int32), -1)

    return jax.vmap(decode)(path, lengths)


@partial(jax.jit, static_argnums=(3, 4, 5, 6))
def label_spans(
    logits: Array, path: Array, lengths: Array | None, size: int, blank: int, time_major: bool, normalize: bool
) -> LabelSpans:
    """The first `size` spans of each path."""
    frames = path.shape[1]

    def spans(logits: Array, path: Array, length: Array | None) -> tuple[LabelSpans, Array]:
        length = jnp.asarray(frames) if length is None else numerics.to_int32(length)
        tokens = numerics.to_int32(path)
        is_padding = (path < 0) & (path + 1 == 0) | (indices(frames) >= length)
        bad = (~is_padding & ((tokens < 0) | (tokens >= logits.shape[1]))).any() | (length < 0) | (length > frames)
        tokens = jnp.where(bad | is_padding, -1, tokens)
        places = _number_labels(tokens, blank, size)
        scores = jnp.where((places < size)[:, None], logits, 0).astype(numerics.accumulator(logits.dtype))
        on_path = tokens[:, None] == indices(logits.shape[1])[None]
        chosen = lambda values: jnp.where(on_path, values, 0).sum(1)
        chances = chosen(jax.nn.softmax(scores)) if normalize else jnp.exp(chosen(scores))
        total = lambda values: jnp.zeros_like(values, shape=(size,)).at[places].add(values, mode="drop")
        last = _largest(jnp.zeros_like(tokens) + indices(frames), places, size)
        width = jnp.maximum(total(jnp.ones_like(tokens)), 1)
        confidence = total(chances) / width.astype(chances.dtype)
        return LabelSpans(_largest(tokens, places, size), last - width + 1, last, confidence), bad

    _, rows = sharding.align(None, (logits.swapaxes(0, 1) if time_major else logits, path, lengths))
    found, bad = jax.vmap(spans)(*rows)
    return found._replace(confidence=numerics.spoil(found.confidence, bad))
