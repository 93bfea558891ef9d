"""The transducer's lattice in plain JAX, written for one row.

At node (t, u), a path has read t frames and spelled u labels. A blank moves it down, and the next label to the right:

    u = 0     1     2
    t = 0 o --> o --> o       A node needs only the nodes above it and on its left, which lie on the anti-diagonal
          |     |     |       t + u - 1. So the sweep takes one anti-diagonal at a time.
        1 o --> o --> o
                      |       Past a row's last frame, its last column goes on with certain blanks.
                      :       All rows then end on the same anti-diagonal.
"""

from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax

from jax_cudnn._core import logspace, numerics
from jax_cudnn._core.logspace import Log
from jax_cudnn._core.transcripts import Targets, indices


class Moves(NamedTuple):
    """The log-probabilities of the two ways out of each node."""

    blank: Log
    label: Log


def losses(moves: Moves, targets: Targets) -> Array:
    """Minus the log of each row's paths' total probability. `moves` are `[B, T, U+1]`, with no NaN on padding."""
    return numerics.spoil(jax.vmap(_row_loss)(moves, targets.frames, targets.counts), targets.counts < 0)


def _row_loss(moves: Moves, frames: Array, count: Array) -> Array:
    has_nan = jnp.isnan(moves.blank.part).any()
    blank, label = jax.tree.map(_skew, moves)
    u = indices(blank.whole.shape[1])[None]
    t = indices(blank.whole.shape[0])[:, None] - u
    is_read = (t >= 0) & (t < frames)
    certain_where = lambda condition: Log.of(jnp.where(condition, 0, -jnp.inf).astype(blank.whole.dtype))
    blank = logspace.where(is_read & (u <= count), blank, certain_where((t >= frames) & (u == count)))
    label = logspace.where(is_read & (u < count), label, certain_where(jnp.zeros_like(is_read)))
    value = _loss_of_diagonals(Moves(blank, label), u[0] == count)
    value = numerics.spoil(value[None], has_nan[None])[0]
    return jnp.where(jnp.isposinf(value), jnp.inf, value)  # With no path, there is no gradient.


def _skew(nodes: Array) -> Array:
    """Puts node (t, u) at `[t + u, u]`. Where its columns lie end to end, each is simply cut one place shorter."""
    frames, columns = nodes.shape
    diagonals = frames + columns - 1
    end_to_end = jnp.pad(nodes.T, [(0, 0), (0, columns)]).ravel()
    return lax.slice_in_dim(end_to_end, 0, columns * diagonals).reshape(columns, diagonals).T


def _sweep(moves: Moves, is_end: Array) -> tuple[Array, Array]:
    """The loss; and for each node of each next anti-diagonal, the share of its probability that came by a label."""

    def step(reached: Log, moves: Moves) -> tuple[Log, Array]:
        return reached.times(moves.blank).plus_with_share(reached.times(moves.label).shifted())

    start = jnp.where(indices(is_end.shape[0]) == 0, 0, jnp.full_like(moves.blank.whole[0], -jnp.inf))
    reached, shares = lax.scan(step, Log.of(start), moves)
    whole, part = (jnp.where(is_end, a, 0).sum() for a in reached)
    return jnp.maximum(-(whole + part), 0), shares  # Rounding must not make it negative.


def _trace_back(shares: Array, is_end: Array) -> tuple[Array, Array]:
    """The share of all paths' probability that takes each blank and each label. It flows back from the end."""

    def step(passing: Array, share: Array) -> tuple[Array, tuple[Array, Array]]:
        by_blank, by_label = passing - passing * share, jnp.pad((passing * share)[1:], (0, 1))
        return by_blank + by_label, (by_blank, by_label)

    return lax.scan(step, is_end.astype(shares.dtype), shares, reverse=True)[1]


@jax.custom_jvp
def _loss_of_diagonals(moves: Moves, is_end: Array) -> Array:
    return _sweep(moves, is_end)[0]


@_loss_of_diagonals.defjvp
def _loss_jvp(primals: tuple[Moves, Array], tangents: tuple[Moves, Array]) -> tuple[Array, Array]:
    """A move's derivative is minus its share. JAX transposes this for gradients, and differentiates it for more."""
    (moves, is_end), (change, _) = primals, tangents
    value, shares = _sweep(moves, is_end)
    by_blank, by_label = _trace_back(shares, is_end)
    return value, -(by_blank * change.blank.part + by_label * change.label.part).sum()
