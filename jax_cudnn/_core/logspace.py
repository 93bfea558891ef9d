"""Probabilities as logarithms that keep their digits along a lattice, for the sequence losses in plain JAX.

Probability 0 is an ordinary value here: it makes no NaN, in values or in derivatives.
"""

from functools import partial
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax

from jax_cudnn._core.types import Tree


class Log(NamedTuple):
    """A logarithm as a whole number plus a small part, so that it loses no digits as it grows."""

    whole: Array  # -inf for probability 0. It has no gradient.
    part: Array

    @classmethod
    def of(cls, value: Array) -> "Log":
        whole = jnp.round(lax.stop_gradient(value))
        finite = lambda a: jnp.where(jnp.isneginf(whole), 0, a)
        return cls(whole, finite(value) - finite(whole))

    def plus(self, other: "Log") -> "Log":
        return self.plus_with_share(other)[0]

    def plus_with_share(self, other: "Log") -> tuple["Log", Array]:
        """The sum, and the share of it that is `other`'s."""
        top = jnp.maximum(self.whole, other.whole)
        is_zero = jnp.isneginf(top)
        base = jnp.where(is_zero, 0, top)
        mine, theirs = (jnp.exp(term.whole - base + term.part) for term in (self, other))
        total = jnp.where(is_zero, 1, mine + theirs)
        return Log(top, jnp.log(total)), theirs / total

    def times(self, other: "Log") -> "Log":
        part = self.part + other.part
        carry = jnp.round(lax.stop_gradient(part))
        return Log(self.whole + other.whole + carry, part - carry)

    def shifted(self) -> "Log":
        """Gives each place the value on its left, and the first one probability 0."""
        return Log(shift(self.whole, -jnp.inf), shift(self.part, 0))


def where(condition: Array, a: Tree, b: Tree) -> Tree:
    """`jnp.where` on two trees."""
    return jax.tree.map(partial(jnp.where, condition), a, b)


def shift(values: Array, fill: object) -> Array:
    """Gives each place the value on its left."""
    return lax.pad(values, jnp.asarray(fill, values.dtype), [(1, -1, 0)])


def normalizers(logits: Array) -> tuple[Array, Array]:
    """The last axis's peak, and its log-sum-exp less that. Both are 0 where every token is forbidden."""
    peak = lax.stop_gradient(logits).max(-1, keepdims=True)
    is_void = jnp.isneginf(peak)
    peak = jnp.where(is_void, 0, peak)
    return peak, jnp.log(jnp.where(is_void, 1, jnp.exp(logits - peak).sum(-1, keepdims=True)))


def log_prob(logit: Array, peak: Array, log_sum: Array) -> Log:
    """A token's log-probability, from `normalizers`. It keeps its digits even far below the peak."""
    token, top = Log.of(logit), Log.of(peak)
    return Log(token.whole - top.whole, token.part - top.part - log_sum)
