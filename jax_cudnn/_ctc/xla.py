"""CTC in plain JAX, written for one row.

The lattice has L+1 pairs of states: label j, and the blank before it. At each frame a blank is reached from itself
or from the label on its left. A label is reached from itself, from its blank or, if the two differ, from the label on
its left. Every row gets at least one more frame in which only the blank is possible, so all paths end in blank L.
"""

from functools import partial

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.typing import DTypeLike

from jax_cudnn._core import logspace, numerics
from jax_cudnn._core.logspace import Log
from jax_cudnn._core.transcripts import Targets, indices
from jax_cudnn._ctc.problem import Problem


def _frames(problem: Problem, logits: Array, targets: Targets) -> tuple[Array, Array, Array]:
    """The logits, widened and with 0 in padding; and the two `[T+1, 1]` terms that normalize each frame."""
    real = _is_real(logits, targets)[:, None]
    logits = jnp.where(real[:-1], logits, 0).astype(numerics.accumulator(logits.dtype))
    if problem.normalize:
        peak, log_sum = logspace.normalizers(logits)
    else:
        is_bad = ~(logits < jnp.inf).all()[None]  # It spoils the row as a softmax would, whichever the token.
        logits = numerics.spoil(logits, is_bad)
        peak = log_sum = numerics.spoil(jnp.zeros_like(logits[:, :1]), is_bad)
    return logits, jnp.where(real, _one_more(peak), 0), jnp.where(real, _one_more(log_sum), 0)


def _is_real(logits: Array, targets: Targets) -> Array:
    return indices(logits.shape[0] + 1) < targets.frames


def _one_more(frames: Array) -> Array:
    return jnp.pad(frames, [(0, 1), (0, 0)])


def _tokens(problem: Problem, targets: Targets) -> Array:
    """Each label and, last, the blank."""
    return jnp.pad(targets.labels, (0, 1), constant_values=problem.blank)


def _only(index: int, tokens: Array, dtype: DTypeLike) -> Array:
    """Log-probabilities that allow one of the `L+1` places."""
    return jnp.where(indices(tokens.shape[0]) == index, 0, jnp.full_like(tokens, -jnp.inf, dtype))


def _start(tokens: Array, dtype: DTypeLike) -> tuple[Array, Array]:
    """The log-probabilities of the blanks and of the labels before the first frame."""
    return _only(0, tokens, dtype), jnp.full_like(tokens, -jnp.inf, dtype)


def _may_skip(targets: Targets) -> Array:
    return jnp.pad(targets.labels != logspace.shift(targets.labels, -1), (0, 1))


def _pick(values: Array, index: Array) -> Array:
    return jnp.where(indices(values.shape[0]) == index, values, 0).sum(dtype=values.dtype)


def _row_loss(problem: Problem, logits: Array, targets: Targets) -> Array:
    (logits, peak, log_sum), tokens = _frames(problem, logits, targets), _tokens(problem, targets)
    chosen = jnp.take_along_axis(logits, tokens[None], axis=1, mode="promise_in_bounds")
    only_blank = _only(tokens.shape[0] - 1, tokens, logits.dtype)
    chosen = jnp.where(_is_real(logits, targets)[:, None], _one_more(chosen), only_blank[None])
    emissions = logspace.log_prob(chosen, peak, log_sum)
    may_skip = _may_skip(targets)

    def step(states: tuple[Log, Log], emission: Log) -> tuple[tuple[Log, Log], None]:
        blank, label = states
        to_blank = blank.plus(label.shifted())
        to_label = label.plus(logspace.where(may_skip, to_blank, blank))
        return (to_blank.times(Log(emission.whole[-1], emission.part[-1])), to_label.times(emission)), None

    blank, label = map(Log.of, _start(tokens, logits.dtype))
    (blank, _), _ = lax.scan(step, (blank, label), emissions)
    value = -(_pick(blank.whole, targets.counts) + _pick(blank.part, targets.counts))
    if problem.normalize:  # Rounding must not make it negative.
        value -= lax.stop_gradient(jnp.where(value <= 0, value, 0))
    return jnp.where(jnp.isposinf(value), jnp.inf, value)  # With no alignment, there is no gradient.


def loss(problem: Problem, logits: Array, targets: Targets) -> Array:
    """Each row's negative log-likelihood."""
    bad = targets.counts < 0
    return numerics.spoil(jax.vmap(partial(_row_loss, problem))(numerics.spoil(logits, bad), targets), bad)


def _row_alignment(problem: Problem, logits: Array, targets: Targets) -> tuple[Array, Array]:
    (_, peak, log_sum), tokens = _frames(problem, logits, targets), _tokens(problem, targets)
    may_skip, only_blank = _may_skip(targets), _only(tokens.shape[0] - 1, tokens, peak.dtype)

    def emissions(frame: Array) -> Array:
        """Read in the loop, so that the moves' one byte is all that is kept for each frame and label."""
        chosen = jnp.take(lax.dynamic_index_in_dim(logits, frame, keepdims=False), tokens, mode="clip")
        return jnp.where(frame < targets.frames, chosen.astype(peak.dtype) - peak[frame], only_blank)

    def step(states: tuple[Array, Array], frame: Array) -> tuple[tuple[Array, Array], Array]:
        """Also returns how many states back each best path came from: bit 0 for blanks, the next two for labels."""
        (blank, label), emission = states, emissions(frame)
        left = logspace.shift(label, -jnp.inf)
        from_left = left > blank  # A tie stays in its state.
        to_blank = jnp.where(from_left, left, blank)
        entering = jnp.where(may_skip, to_blank, blank)
        enters = entering > label
        moves = jnp.where(from_left, 1, 0) + 2 * jnp.where(enters, jnp.where(may_skip & from_left, 2, 1), 0)
        return (to_blank + emission[-1], jnp.where(enters, entering, label) + emission), moves.astype(jnp.uint8)

    def step_back(state: Array, moves: Array) -> tuple[Array, Array]:
        both = _pick(moves, state // 2).astype(state.dtype)
        return state - jnp.where(state % 2 == 1, both >> 1, both & 1), state

    (blank, _), moves = lax.scan(step, _start(tokens, peak.dtype), indices(peak.shape[0]))
    score = _pick(blank, targets.counts) - log_sum.sum()
    states = lax.scan(step_back, 2 * targets.counts, moves, reverse=True)[1][:-1]
    path = jnp.where(states % 2 == 1, jnp.take_along_axis(targets.labels, states // 2, 0, mode="clip"), problem.blank)
    return jnp.where(jnp.isfinite(score) & (indices(path.shape[0]) < targets.frames), path, -1), score


def align(problem: Problem, logits: Array, targets: Targets) -> tuple[Array, Array]:
    """Each row's best path, and its log-probability."""
    path, score = jax.vmap(partial(_row_alignment, problem))(logits, targets)
    return path, numerics.spoil(score, targets.counts < 0)
