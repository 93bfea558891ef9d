"""CTC prefix beam search in plain JAX, written for one row.

At each frame, every prefix in the beam either stays as it is, by a blank or by repeating its last token, or grows by a
token. If a prefix grows into another one in the beam, the two are merged. Then the best are kept.

Prefixes are known by their hashes, so a frame costs the same however long they are. Each frame records where its
prefixes came from, and the tokens are read back from those records at the end.
"""

import math
from functools import partial
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.typing import DTypeLike

from jax_cudnn._core import logspace, numerics
from jax_cudnn._core.transcripts import indices
from jax_cudnn._core.types import Tree
from jax_cudnn._decode import ngram
from jax_cudnn._decode.ngram import NGramModel, at
from jax_cudnn._decode.problem import Hypotheses, Problem

NO_TOKEN = -1


class Hash(NamedTuple):
    """64 bits as two uint32, which need no `jax_enable_x64`."""

    low: Array
    high: Array

    def extended(self, token: Array) -> "Hash":
        """The hash after one more token: a Feistel network, so two hashes never collide by growing alike."""
        low, high = self.low + token.astype(jnp.uint32), self.high
        for key in (0x9E3779B9, 0x3C6EF372, 0xDAA66D2B, 0x78DDE6E4):
            low, high = high ^ _mix(low + jnp.uint32(key)), low
        return Hash(low, high)


def _mix(x: Array) -> Array:
    """MurmurHash3's finalizer."""
    x = (x ^ x >> 16) * jnp.uint32(0x85EBCA6B)
    x = (x ^ x >> 13) * jnp.uint32(0xC2B2AE35)
    return x ^ x >> 16


class Beam(NamedTuple):
    """`[beam_size]` distinct prefixes. Scores include the model's share and the bonus, and are -inf where unused."""

    blank_score: Array  # Of the paths that end in a blank.
    token_score: Array  # Of the paths that end in the last token.
    last_token: Array
    last_gain: Array  # What the model and the bonus added for the last token.
    hash: Hash
    parent_hash: Hash  # Without the last token.
    state: Array  # The model's.


class Move(NamedTuple):
    """How prefixes come from those of the frame before."""

    source: Array  # The place in that beam.
    token: Array  # What it grows by, or NO_TOKEN if it stays.


class Candidates(NamedTuple):
    """Prefixes that compete for the next beam."""

    score: Array
    move: Move
    gain: Array  # As `Beam.last_gain`, for those that grow.
    state: Array


def _take(tree: Tree, places: Array) -> Tree:
    return jax.tree.map(lambda a: at(a, places), tree)


def _finite(score: Array) -> Array:
    return jnp.where(jnp.isneginf(score), 0, score)


def _log_add(a: Array, b: Array) -> Array:
    """`jnp.logaddexp`, but with no NaN on the way from two -inf, which `checkify` would report."""
    top = jnp.maximum(a, b)
    return top + jnp.log1p(jnp.exp(jnp.minimum(a, b) - _finite(top)))


def _top(scores: Array, count: int) -> tuple[Array, Array]:
    """The highest scores, from the top down, and their places."""
    # At this recall it is exact. For `lax.top_k`, XLA would gather a sharded batch.
    return lax.approx_max_k(scores, count, recall_target=1.0)


@jax.custom_batching.custom_vmap
def _in_any_row(condition: Array) -> Array:
    """One answer for all that `vmap` maps. `checkify` takes no loop whose rows stop at different times."""
    return condition.any()


_in_any_row.def_vmap(lambda size, is_mapped, condition: (_in_any_row(condition), False))


def _gain(problem: Problem, log_prob: Array, dtype: DTypeLike) -> Array:
    """The model's share of a score. What it forbids stays forbidden under a negative weight."""
    return jnp.where(jnp.isneginf(log_prob), -jnp.inf, problem.lm_weight * log_prob.astype(dtype))


def _before(beam: Beam, tokens: Array) -> Array:
    """The score of the paths that may go on to a new token. After the same token, they need a blank between."""
    return jnp.where(tokens == beam.last_token, beam.blank_score, _log_add(beam.blank_score, beam.token_score))


def _find_parents(beam: Beam) -> Array:
    """Each prefix's parent's place in the beam, or -1."""
    is_used = jnp.maximum(beam.blank_score, beam.token_score) > -jnp.inf
    is_parent = (is_used & (beam.last_token != NO_TOKEN))[:, None] & is_used[None]
    for wanted, held in zip(beam.parent_hash, beam.hash):
        is_parent &= wanted[:, None] == held[None]
    return jnp.where(is_parent, indices(len(is_used))[None], -1).max(1)


def _stay(problem: Problem, beam: Beam, parents: Array, log_probs: Array) -> Beam:
    """The same prefixes a frame later, each merged with its parent's growth into it."""
    from_parent = jnp.where(parents >= 0, _before(_take(beam, parents), beam.last_token) + beam.last_gain, -jnp.inf)
    return beam._replace(
        blank_score=_log_add(beam.blank_score, beam.token_score) + log_probs[problem.blank],
        token_score=_log_add(beam.token_score, from_parent) + at(log_probs, beam.last_token),
    )


def _grow(
    problem: Problem, model: NGramModel | None, beam: Beam, parents: Array, log_probs: Array, tokens: Array
) -> Candidates:
    """Every prefix grown by each of some tokens, but for those that `_stay` has merged."""
    gain, state = jnp.asarray(problem.insertion_bonus, log_probs.dtype), beam.state[:, None]
    if model is not None:
        lm_log_prob, state = ngram.look_up(model, beam.state, at(model.words, tokens))
        gain += _gain(problem, lm_log_prob, log_probs.dtype)
    score = jax.vmap(_before, (0, None))(beam, tokens) + log_probs[None] + gain
    is_last = beam.last_token[:, None] == tokens[None]
    is_merged = jnp.zeros_like(is_last).at[parents].max(is_last, mode="drop", wrap_negative_indices=False)
    move = Move(indices(problem.beam_size)[:, None], tokens[None])
    grown = Candidates(jnp.where(is_merged, -jnp.inf, score), move, gain, state)
    return jax.tree.map(lambda a: (a + jnp.zeros_like(score, a.dtype)).ravel(), grown)


def _select(
    problem: Problem, model: NGramModel | None, beam: Beam, stayed: Beam, parents: Array, log_probs: Array
) -> Candidates:
    """The best of all candidates. Tokens are tried likeliest first, and only as far as any can make a difference."""
    vocabulary, same = log_probs.shape[0], jnp.zeros_like(parents)
    move = Move(same + indices(problem.beam_size), same + NO_TOKEN)
    best = Candidates(_log_add(stayed.blank_score, stayed.token_score), move, beam.last_gain, beam.state)
    untried = jnp.where(indices(vocabulary) == problem.blank, -jnp.inf, log_probs)

    def try_tokens(count: int, so_far: tuple[Candidates, Array]) -> tuple[Candidates, Array]:
        best, untried = so_far
        likeliest, tokens = _top(untried, jax.core.min_dim(count, vocabulary))
        grown = _grow(problem, model, beam, parents, likeliest, tokens)
        both = jax.tree.map(lambda *parts: jnp.concatenate(parts), best, grown)
        return _take(both, _top(both.score, problem.beam_size)[1]), untried.at[tokens].set(-jnp.inf)

    if model is None:
        # One of these tokens may be a prefix's last. Its `beam_size` other children then outscore all the rest.
        return try_tokens(problem.beam_size + 1, (best, untried))[0]

    # The most that any prefix can score after growing, but for the token's own log-probability.
    scores = _log_add(beam.blank_score, beam.token_score) + problem.insertion_bonus
    most = (scores + _gain(problem, at(model.ceiling, beam.state), scores.dtype)).max()

    def may_improve(so_far: tuple[Candidates, Array]) -> Array:
        best, untried = so_far
        # Under a negative weight, the ceiling is no bound.
        may = most + untried.max() > best.score.min() if problem.lm_weight > 0 else untried.max() > -jnp.inf
        return _in_any_row(may)

    # The square root balances the lookups of one round against the passes over the vocabulary of all rounds.
    count = max(problem.beam_size + 1, math.isqrt(vocabulary))
    return lax.while_loop(may_improve, partial(try_tokens, count), (best, untried))[0]


def _advance(problem: Problem, model: NGramModel | None, beam: Beam, log_probs: Array) -> tuple[Beam, Move, Array]:
    """The beam after a frame, less its best score so that its scores keep their digits; its moves; and that score."""
    parents = _find_parents(beam)
    stayed = _stay(problem, beam, parents, log_probs)
    best = _select(problem, model, beam, stayed, parents, log_probs)
    source, token = _take(stayed, best.move.source), best.move.token
    never = jnp.full_like(best.score, -jnp.inf)
    grown = Beam(never, best.score, token, best.gain, source.hash.extended(token), source.hash, best.state)
    beam, top = logspace.where(token == NO_TOKEN, source, grown), _finite(best.score.max())
    return beam._replace(blank_score=beam.blank_score - top, token_score=beam.token_score - top), best.move, top


def _log_softmax(logits: Array) -> Array:
    """All -inf where every token is forbidden."""
    logits -= _finite(logits.max())
    return logits - _finite(jnp.log(jnp.exp(logits).sum()))


def _start(problem: Problem, model: NGramModel | None, zero: Array) -> Beam:
    """The empty prefix alone. `zero` gives the type of scores, and the sharding."""
    full = lambda value, dtype: jnp.full_like(zero, value, dtype, shape=(problem.beam_size,))
    never, empty = full(-jnp.inf, zero.dtype), Hash(full(0, jnp.uint32), full(0, jnp.uint32))
    state = full(0, jnp.int32) + (0 if model is None else ngram.start_state(model))
    certain = jnp.where(indices(problem.beam_size) == 0, 0, never)
    return Beam(certain, never, full(NO_TOKEN, jnp.int32), full(0, zero.dtype), empty, empty, state)


def _read_back(moves: Move, places: Array, exists: Array) -> Array:
    """The tokens of the prefixes at these places of the last beam, padded with -1."""

    def step_back(places: Array, move: Move) -> tuple[Array, Array]:
        return at(move.source, places), at(move.token, places)

    def pack(tokens: Array) -> Array:
        slots = jnp.where(tokens == NO_TOKEN, tokens.shape[0], jnp.cumsum(tokens != NO_TOKEN, dtype=jnp.int32) - 1)
        return jnp.full_like(tokens, -1).at[slots].set(tokens, mode="drop")

    _, tokens = lax.scan(step_back, places, moves, reverse=True)
    return jax.vmap(pack)(jnp.where(exists[:, None], tokens.T, NO_TOKEN))


def _search_row(problem: Problem, model: NGramModel | None, logits: Array, length: Array) -> Hypotheses:
    (frames, vocabulary), dtype = logits.shape, numerics.accumulator(logits.dtype)
    is_real, is_sound = indices(frames) < length, (logits < jnp.inf).all(1)
    only_blank = jnp.where(indices(vocabulary) == problem.blank, 0, -jnp.inf).astype(dtype)  # It changes no prefix.

    def step(beam: Beam, frame: tuple[Array, Array]) -> tuple[Beam, tuple[Move, Array]]:
        logits, is_used = frame
        log_probs = _log_softmax(jnp.where(is_used, logits.astype(dtype), only_blank))
        beam, move, top = _advance(problem, model, beam, log_probs)
        return beam, (move, top)

    start = _start(problem, model, jnp.zeros_like(length, dtype))
    beam, records = lax.scan(step, start, (logits, is_real & is_sound))
    moves, tops = records
    scores = _log_add(beam.blank_score, beam.token_score)
    if model is not None:
        end = jnp.full_like(beam.state[:1], ngram.END)
        scores += _gain(problem, ngram.look_up(model, beam.state, end)[0][:, 0], dtype)
    scores, places = _top(scores, problem.n_best)
    tokens = _read_back(moves, places, scores > -jnp.inf)
    scores = numerics.spoil(scores + tops.sum(), (is_real & ~is_sound).any()[None])
    return Hypotheses(tokens, (tokens >= 0).sum(1, dtype=jnp.int32), scores)


def search(problem: Problem, model: NGramModel | None, logits: Array, lengths: Array) -> Hypotheses:
    """Each row's best hypotheses."""
    return jax.vmap(partial(_search_row, problem, model))(logits, lengths)
