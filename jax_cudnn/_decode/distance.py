"""Levenshtein's distance in plain JAX, one line of its table at a time."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jax_cudnn._core import numerics, sharding
from jax_cudnn._core.transcripts import count_unpadded, indices


class Rows(NamedTuple):
    """Sequences of integers of any type, in 32-bit halves: `jit` would wrap 64-bit ones, such as words' hashes."""

    low: Array  # [B, N] uint32
    high: Array  # [B, N] int32
    lengths: Array  # [B]

    @classmethod
    def of(cls, tokens: Any, lengths: Array | None) -> "Rows":
        high = (tokens >> 32).astype(np.int32) if tokens.dtype.itemsize == 8 else -(tokens < 0).astype(np.int32)
        return cls(tokens.astype(np.uint32), high, count_unpadded(tokens) if lengths is None else lengths)


@jax.jit
def levenshtein(a: Rows, b: Rows) -> Array:
    """Each row's distance, or -1 if a length is out of range."""
    sizes = a.low.shape[1], b.low.shape[1]
    is_a_longer = not any(map(jax.export.is_symbolic_dim, sizes)) and sizes[0] > sizes[1]
    with sharding.in_mesh_of((a, b)):
        _, (a, b) = sharding.align(None, (a, b))
        return jax.vmap(_row_distance)(*((b, a) if is_a_longer else (a, b)))  # The loop is over the first.


def _row_distance(a: Rows, b: Rows) -> Array:
    a_length, b_length = numerics.to_int32(a.lengths), numerics.to_int32(b.lengths)
    columns = indices(b.low.shape[0] + 1) + jnp.zeros_like(b_length)

    def next_line(above: Array, token: tuple[Array, Array, Array]) -> tuple[Array, None]:
        """`above[j]` is the distance from the tokens of `a` so far to the first j of `b`."""
        place, low, high = token
        substituted = above[:-1] + ((b.low != low) | (b.high != high)).astype(jnp.int32)
        line = jnp.concatenate([above[:1] + 1, jnp.minimum(substituted, above[1:] + 1)])
        inserted = lax.cummin(line - columns) + columns  # The best of line[i] + (j - i), over i up to j.
        return jnp.where(place < a_length, inserted, above), None

    last = lax.scan(next_line, columns, (indices(a.low.shape[0]), a.low, a.high))[0] if a.low.shape[0] != 0 else columns
    good = (a_length >= 0) & (a_length <= a.low.shape[0]) & (b_length >= 0) & (b_length <= b.low.shape[0])
    return jnp.where(good, jnp.where(columns == b_length, last, 0).max(), -1)
