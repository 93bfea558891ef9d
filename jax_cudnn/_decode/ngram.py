"""A backoff n-gram model as a trie in flat arrays, and lookups in it."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax

START, END, UNKNOWN = range(3)  # The words <s>, </s> and <unk>.
FLOAT_TABLES = ("log_prob", "backoff", "ceiling")  # A model's other fields hold integers.


class NGramModel(NamedTuple):
    """A backoff n-gram language model over tokens, as ``read_arpa`` returns it: a tree of int32 and float32 arrays.

    Each n-gram is a node of a trie, under the n-gram that lacks its last word. Node 0 is the empty one. Nodes are
    sorted by order, parent and last word, so a node's children lie side by side, and word ``w`` alone is node
    ``1 + w``. The first ``S`` of the ``N`` nodes, those below the highest order, are *states*: the state of a history
    is its longest suffix among them. Logarithms are natural.
    """

    words: Array  # [V] The model's word for each token.
    counts: Array  # [order] How many nodes each order has.
    last_word: Array  # [N]
    log_prob: Array  # [N] Of the last word, after the others.
    next_state: Array  # [N] The state of a history that ends in this n-gram.
    first_child: Array  # [S + 1] The children of state s are the nodes from first_child[s] up to first_child[s + 1].
    backoff: Array  # [S] What a word that is no child pays to be looked up in the shorter state.
    shorter_state: Array  # [S] The state's longest proper suffix among the states.
    ceiling: Array  # [S] No word has a higher log-probability after this state.


jax.export.register_namedtuple_serialization(NGramModel, serialized_name="jax_cudnn.NGramModel")


def at(table: Array, index: Array) -> Array:
    """`table[index]`, split over devices like the index."""
    placement = jax.typeof(index).sharding
    placement = placement if placement.mesh.explicit_axes else None
    return table.at[index].get(mode="clip", wrap_negative_indices=False, out_sharding=placement)


def start_state(model: NGramModel) -> Array:
    """The state before the first token."""
    return model.next_state[1 + START]


def look_up(model: NGramModel, states: Array, words: Array) -> tuple[Array, Array]:
    """The log-probability of each of `[C]` words after each of `[K]` states, and the state it leads to: `[K, C]`."""

    def back_off(so_far: tuple[Array, Array], _: None) -> tuple[tuple[Array, Array], tuple[Array, Array]]:
        states, paid = so_far
        return (at(model.shorter_state, states), paid + at(model.backoff, states)), so_far

    # [order, K]: ever shorter suffixes. The last is the empty state, which has every word as a child.
    nothing = jnp.zeros_like(states, model.backoff.dtype)
    _, (suffixes, paid) = lax.scan(back_off, (states, nothing), length=len(model.counts))
    children = _find_children(model, suffixes, words)
    node = children.max(0)  # The longest n-gram comes last.
    paid = jnp.where(children == node[None], paid[..., None], -jnp.inf).max(0)
    return paid + at(model.log_prob, node), at(model.next_state, node)


def _find_children(model: NGramModel, states: Array, words: Array) -> Array:
    """Bisects for each word among each state's children. Gives their nodes, with an axis for the words, or 0."""
    first, stop = (at(model.first_child, states + i)[..., None] for i in (0, 1))
    words = lax.expand_dims(words, range(states.ndim))

    def advance(node: Array, stride: Array) -> tuple[Array, None]:
        ahead = node + stride
        return jnp.where((ahead < stop) & (at(model.last_word, ahead) <= words), ahead, node), None

    most_children = len(model.words) + 3  # Each token, and the three special words.
    strides = jnp.array([1 << bit for bit in reversed(range(most_children.bit_length()))], jnp.int32)
    node, _ = lax.scan(advance, first + jnp.zeros_like(words), strides)
    return jnp.where((node < stop) & (at(model.last_word, node) == words), node, 0)
