"""Every operation in one form, `(weights, inputs, indices) -> [B, N]`, with small arguments for it.

`inputs` and `indices` are trees of `[B, ...]` arrays, and `indices` are the integers. Either of the others may be None.
"""

import functools
from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

import jax_cudnn as jc

B, T, H, V = 4, 3, 2, 3
ALL = ("xla", "cudnn", "fused")


class Operation(NamedTuple):
    call: Callable  # (weights, inputs, indices, implementation) -> a tree of [B, ...] arrays
    draw: Callable  # (normal, rng) -> (weights, inputs, indices)
    implementations: tuple  # The default is listed once for each family: it only picks one of the others.


def _recurrent(fn, gates, implementations, directions=1, **options):
    def call(weights, inputs, lengths, implementation):
        x, *state = inputs
        state = tuple(s.swapaxes(0, 1) for s in state)
        state = state if fn is jc.lstm else state[0]
        y, state = fn(x, weights, state, lengths=lengths, implementation=implementation, **options)
        return y, jax.tree.map(lambda s: s.swapaxes(0, 1), state)

    def draw(normal, rng):
        shapes = (gates * H, 1), (gates * H, H), (gates * H,), (gates * H,)
        weights = [jc.CellWeights(*(normal(*shape) for shape in shapes)) for _ in range(directions)]
        state = [normal(B, directions, H) for _ in range(1 + (fn is jc.lstm))]
        return weights, (normal(B, T, 1), *state), rng.permutation(np.arange(B, dtype=np.int32))

    return Operation(call, draw, implementations)


def _ctc(fn, implementations):
    def call(_, logits, indices, implementation):
        labels, frames, counts = indices
        return fn(logits, labels, logit_lengths=frames, label_lengths=counts, implementation=implementation)

    def draw(normal, rng):
        frames, counts = rng.permutation(np.array([[3, 2], [3, 1], [2, 1], [1, 0]], np.int32)).T
        return None, normal(B, T, V), (rng.integers(1, V, (B, 2), np.int32), frames, counts)

    return Operation(call, draw, implementations)


def _decode(logits, labels, *, logit_lengths, **_):
    path = jnp.concatenate([labels, jnp.zeros_like(labels[:, :1])], 1)
    return jc.ctc_greedy_decode(logits, logit_lengths=logit_lengths), jc.ctc_label_spans(logits, path)


def _scan(weights, inputs, lengths, implementation):
    """A product, a sum over features, a counter and a mask."""
    (w_x, w_h, scale), (x, h) = weights, inputs

    def step(carry, x):
        h, t = carry
        new = jnp.tanh(x @ w_x + h @ w_h)
        new = scale[None] * new * jax.lax.rsqrt(1 + (new**2).sum(1, keepdims=True))
        return (jnp.where((t < lengths)[:, None], new, h), t + 1), new

    (h, _), y = jc.scan(step, (h, 0), x.swapaxes(0, 1), implementation=implementation)
    return h, y.swapaxes(0, 1)


def _draw_scan(normal, rng):
    lengths = rng.permutation(np.arange(B, dtype=np.int32))
    return (normal(V, H), normal(H, H), normal(H)), (normal(B, T, V), normal(B, H)), lengths


def _search(logits, labels, *, label_lengths, **options):
    return jc.ctc_beam_search(logits, beam_size=2, **options)


def _score(logits, labels, *, label_lengths, **options):
    found = jc.ctc_beam_search(logits, beam_size=2, **options)
    return found, jc.edit_distance(found[0][:, 0], labels, b_lengths=label_lengths)


def _transducer(fn, draw_floats, implementations):
    def call(weights, inputs, indices, implementation):
        labels, frames, counts = indices
        floats = (*inputs, *(weights or ()))
        return fn(*floats, labels, logit_lengths=frames, label_lengths=counts, implementation=implementation)

    draw = lambda normal, rng: (*draw_floats(normal), OPERATIONS["ctc_loss"].draw(normal, rng)[2])
    return Operation(call, draw, implementations)


OPERATIONS = {
    "scan": Operation(_scan, _draw_scan, ("xla", "fused", None)),
    "lstm": _recurrent(jc.lstm, 4, (*ALL, None)),
    "gru": _recurrent(jc.gru, 3, ALL, reverse=True),
    "rnn": _recurrent(jc.rnn, 1, ALL, directions=2, bidirectional=True),
    "ctc_loss": _ctc(jc.ctc_loss, (*ALL, None)),
    "ctc_align": _ctc(jc.ctc_align, ("xla", "fused")),
    "ctc_greedy_decode+ctc_label_spans": _ctc(_decode, ("xla",)),
    "ctc_beam_search": _ctc(_search, ("fused",)),
    "ctc_beam_search+edit_distance": _ctc(_score, ("xla",)),
    "rnnt_loss": _transducer(jc.rnnt_loss, lambda normal: (None, (normal(B, T, 3, V),)), ("xla", "fused")),
    "rnnt_joint_loss": _transducer(
        jc.rnnt_joint_loss,
        lambda normal: ((normal(H, V), normal(V)), (normal(B, T, H), normal(B, 3, H))),
        ("xla", "fused", None),
    ),
    "conv_data_grad": Operation(
        lambda kernel, dy, _, name: jc.conv_data_grad(dy, kernel, 5, strides=2, groups=2, implementation=name),
        lambda normal, rng: (normal(2, 1, 4), normal(B, 2, 4), None),
        ALL,
    ),
    "conv_transpose": Operation(
        lambda kernel, x, _, name: jc.conv_transpose(x, kernel, strides=2, padding=1, implementation=name),
        lambda normal, rng: (normal(3, 3, 2, 8), normal(B, 2, 2, 8), None),
        (*ALL, None),
    ),
    "divisive_normalization": Operation(
        lambda _, inputs, __, name: jc.divisive_normalization(*inputs, size=3, alpha=2.0, implementation=name),
        lambda normal, rng: (None, (normal(B, 3, 2, 1), normal(B, 3, 2, 1)), None),
        (*ALL, None),
    ),
    "local_response_normalization": Operation(
        lambda _, x, __, name: jc.local_response_normalization(x, size=3, alpha=2.0, implementation=name),
        lambda normal, rng: (None, normal(B, 1, 4), None),
        ALL,
    ),
}
PAIRS = [(name, implementation) for name, op in OPERATIONS.items() for implementation in op.implementations]
# Without a GPU, only the primitives' rules can be tested. These pairs have every kind of primitive between them.
KINDS = [
    ("lstm", None),
    ("rnn", "cudnn"),
    ("ctc_loss", "fused"),
    ("ctc_align", "fused"),
    ("conv_data_grad", "fused"),
    ("local_response_normalization", "fused"),
    ("scan", "fused"),
    ("rnnt_joint_loss", "fused"),
]


def function(name, implementation):
    def fn(*args):
        outputs = jax.tree.leaves(OPERATIONS[name].call(*args, implementation))
        return jnp.concatenate([a.reshape(a.shape[0], -1).astype(jnp.float32) for a in outputs], 1)

    return fn


def arguments(name, seed=0):
    rng = np.random.default_rng(seed)
    return OPERATIONS[name].draw(lambda *shape: rng.normal(0, 0.7, shape).astype(np.float32), rng)


def loss(fn):
    """The sine gives every output its own cotangent, and linear operations a second derivative."""
    return lambda *args: jnp.sin(fn(*args)).sum()


def train(fn):
    """`fn`'s result, and the loss's gradients in the weights and the inputs."""

    def step(weights, inputs, indices):
        out, pullback = jax.vjp(lambda *floats: fn(*floats, indices), weights, inputs)
        return out, pullback(jnp.cos(out))

    return step


def on_cpu(fn):
    """Jits `fn` for one CPU device, whatever the default is, and gives its results as NumPy arrays."""
    jitted = jax.jit(fn)

    def call(*args):
        with jax.default_device(jax.devices("cpu")[0]):
            return jax.device_get(jitted(*args))

    return call


@functools.cache
def expected(name):
    """`train` of "xla", with no other transformation."""
    return on_cpu(train(function(name, "xla")))


def stack(trees, axis=0):
    return jax.tree.map(lambda *leaves: np.stack(leaves, axis), *trees)
