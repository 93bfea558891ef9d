"""Recurrent models as each library's users write them, with no thought of `fuse_scans`.

Each entry of MODELS makes a `Model`. `apply(params, x)` maps `[B, T, I]` to a tree of floats.
"""

import os
from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import nnx

os.environ.setdefault("KERAS_BACKEND", "jax")
B, T, I, H = 3, 64, 5, 8  # noqa: E741
X = np.random.default_rng(0).standard_normal((B, T, I), np.float32)
LENGTHS = np.array([T, 1, 7])
RESETS = np.random.default_rng(1).random((B, T)) < 0.2


class Model(NamedTuple):
    apply: Callable[..., Any]
    params: Any
    scans: int = 1


def key():
    return jax.random.key(0)


def drawn(init):
    """Random weights of the shapes that `init` gives. Biases are not zero then, and nothing is compiled."""
    rng = np.random.default_rng(2)
    return jax.tree.map(lambda like: rng.normal(0, 0.3, like.shape).astype(like.dtype), jax.eval_shape(init))


def linen(module, scans=1, **options):
    rngs = lambda: {"params": key(), "dropout": key()}
    params = drawn(lambda: module.init(rngs(), X, **options))
    return Model(lambda params, x: module.apply(params, x, rngs=rngs(), **options), params, scans)


class Policy(nn.Module):
    """The loop of most recurrent agents, with dropout on its state."""

    @partial(nn.scan, variable_broadcast="params", split_rngs={"params": False, "dropout": True}, in_axes=1, out_axes=1)
    @nn.compact
    def loop(self, h, now):
        x, resets = now
        h = jnp.where(resets[:, None], nn.MGUCell(H).initialize_carry(key(), x.shape), h)
        h, y = nn.MGUCell(H)(nn.Dropout(0.25, deterministic=False)(h), x)
        return h, nn.Dense(2)(y)

    def __call__(self, x):
        return self.loop(jnp.zeros((len(x), H)), (x, RESETS))


def in_nnx(make, **options):
    graph, params, rest = nnx.split(make(nnx.Rngs(0)), nnx.Param, ...)
    return Model(lambda params, x: nnx.merge(graph, params, rest, copy=True)(x, **options), drawn(lambda: params))


def nnx_cell(kind, rngs):
    return kind(I, H, kernel_init=nnx.initializers.ones, recurrent_kernel_init=nnx.initializers.ones, rngs=rngs)


class NnxScanned(nnx.Module):
    def __init__(self, rngs):
        self.cell, self.drop = nnx_cell(nnx.SimpleCell, rngs), nnx.Dropout(0.25, rngs=rngs)

    def __call__(self, x):
        @nnx.scan(in_axes=(nnx.StateAxes({nnx.RngState: nnx.Carry, ...: None}), nnx.Carry, 1), out_axes=(nnx.Carry, 1))
        def loop(self, h, x):
            return self.cell(self.drop(h), x)

        return loop(self, jnp.zeros((len(x), H)), x)


def haiku():
    hk = pytest.importorskip("haiku")

    def unroll(x):
        core = hk.ResetCore(hk.DeepRNN([hk.LSTM(H), jax.nn.relu, hk.Linear(2)]))
        return hk.dynamic_unroll(core, (x, RESETS), core.initial_state(B), time_major=False)

    model = hk.without_apply_rng(hk.transform(unroll))
    return Model(model.apply, drawn(lambda: model.init(key(), X)))


def equinox():
    eqx = pytest.importorskip("equinox")

    class Net(eqx.Module):
        cell: eqx.nn.GRUCell

        def __call__(self, x):
            return jax.lax.scan(lambda h, x: (self.cell(x, h), jax.nn.gelu(h)), jnp.zeros(H), x)

    net = drawn(lambda: Net(eqx.nn.GRUCell(I, H, key=key())))
    return Model(eqx.filter_jit(lambda net, x: jax.vmap(net)(x)), net)


def keras_layer(name, **options):
    layers = pytest.importorskip("keras").layers
    layer = getattr(layers, name)(H, kernel_initializer="ones", recurrent_initializer="ones", **options)
    layer.build(X.shape)
    return layer


def in_keras(layer, **options):
    params, rest = ([v.value for v in each] for each in (layer.trainable_variables, layer.non_trainable_variables))
    return Model(lambda params, x: layer.stateless_call(params, rest, x, **options)[0], drawn(lambda: params))


MODELS = {
    "linen_lstm": lambda: linen(nn.RNN(nn.LSTMCell(H)), seq_lengths=LENGTHS, return_carry=True),
    "linen_bidirectional": lambda: linen(
        nn.Bidirectional(nn.RNN(nn.SimpleCell(H)), nn.RNN(nn.GRUCell(H))), scans=2, seq_lengths=LENGTHS
    ),
    "linen_scan": lambda: linen(Policy()),
    "nnx_rnn": lambda: in_nnx(lambda rngs: nnx.RNN(nnx_cell(nnx.OptimizedLSTMCell, rngs)), seq_lengths=LENGTHS),
    "nnx_scan": lambda: in_nnx(NnxScanned),
    "haiku_lstm": haiku,
    "equinox_gru": equinox,
    "keras_lstm": lambda: in_keras(keras_layer("LSTM", return_sequences=True), mask=~RESETS),
    "keras_dropout": lambda: in_keras(keras_layer("SimpleRNN", recurrent_dropout=0.25, seed=0), training=True),
}
