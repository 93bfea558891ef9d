"""`from_keras`, against Keras itself."""

import os
import re
import warnings

import jax
import numpy as np
import pytest

import jax_cudnn as jc
from interop.inputs import X, randomized
from jax_cudnn import interop
from support import assert_close

pytestmark = pytest.mark.usefixtures("full_precision")


@pytest.fixture
def keras():
    os.environ["KERAS_BACKEND"] = "jax"
    return pytest.importorskip("keras")


def keras_layer(keras, name, **options):
    zeros = {"kernel_initializer": "zeros", "recurrent_initializer": "zeros"}
    layer = getattr(keras.layers, name)(5, return_sequences=True, **zeros, **options)
    layer.build(X.shape)
    layer.set_weights(randomized(layer.get_weights()))
    return layer


@pytest.mark.parametrize("use_bias", [True, False])
@pytest.mark.parametrize("name, cell", [("LSTM", "lstm"), ("GRU", "gru"), ("SimpleRNN", "rnn")])
def test_from_keras(keras, name, cell, use_bias):
    layer = keras_layer(keras, name, use_bias=use_bias)
    y, _ = getattr(jc, cell)(X, [interop.from_keras(layer.get_weights(), cell)])
    with jax.numpy_rank_promotion("allow"):
        assert_close(y, layer(X), 1e-5)
    for arguments in (layer,), (layer, cell), (layer.cell,), (keras.layers.RNN(layer.cell),), (layer.weights, cell):
        assert_close(interop.from_keras(*arguments), interop.from_keras(layer.get_weights(), cell), 0)


@pytest.mark.parametrize("name, cell", [("LSTM", "lstm"), ("GRU", "gru"), ("SimpleRNN", "rnn")])
def test_a_saved_keras_bidirectional(keras, tmp_path, name, cell):
    model = keras.Sequential([keras.Input(X.shape[1:]), keras.layers.Bidirectional(keras_layer(keras, name))])
    model.set_weights(randomized(model.get_weights()))
    model.save(tmp_path / "model.keras")
    with warnings.catch_warnings(action="error", category=UserWarning):
        weights = interop.from_keras(keras.saving.load_model(tmp_path / "model.keras").layers[0])
    y, _ = getattr(jc, cell)(X, weights, bidirectional=True)
    with jax.numpy_rank_promotion("allow"):
        assert_close(y, model(X), 1e-5)


def test_from_keras_warns_of_what_the_call_must_repeat(keras):
    layer = keras_layer(keras, "SimpleRNN", activation="relu")
    with pytest.warns(UserWarning, match="activation='relu'"):
        y, _ = jc.rnn(X, [interop.from_keras(layer)], activation="relu")
    with jax.numpy_rank_promotion("allow"):
        assert_close(y, layer(X), 1e-5)
    square = keras.layers.Bidirectional(keras.layers.GRU(5, recurrent_initializer="zeros"))
    square.build((2, 4, 5))
    with pytest.warns(UserWarning, match="bidirectional=True"):
        interop.from_keras(square)
    with warnings.catch_warnings(action="error"):
        interop.from_keras(square, bidirectional=True)


def test_from_keras_checks_options(keras):
    layers = keras.layers

    class Doubled(layers.LSTMCell):
        def call(self, x, states, training=False):
            return super().call(2 * x, states, training)

    backward = lambda **options: layers.LSTM(4, go_backwards=True, **options)
    for message, layer in [
        ("recurrent_activation='hard_sigmoid'", layers.LSTM(4, recurrent_activation="hard_sigmoid")),
        ("activation='relu'", layers.GRU(4, activation="relu")),
        ("activation='linear'", layers.SimpleRNN(4, activation=None)),
        ("reset_after=False", layers.GRU(4, reset_after=False, use_bias=False)),
        ("go_backwards=True", backward()),
        ("go_backwards=True", layers.Bidirectional(backward(), backward_layer=layers.LSTM(4))),
        ("merge_mode='sum'", layers.Bidirectional(layers.LSTM(4), merge_mode="sum")),
        ("activation='elu'", layers.Bidirectional(layers.LSTM(4), backward_layer=backward(activation="elu"))),
        ("backward_layer", layers.Bidirectional(layers.GRU(4), backward_layer=backward())),
        ("found a Doubled", layers.RNN(Doubled(4))),
        ("found a ConvLSTM1D", layers.ConvLSTM1D(4, 3)),
    ]:
        with pytest.raises((ValueError, TypeError), match=f"{message}.*fuse_scans"):
            interop.from_keras(layer)
    for message, arguments in [
        ("no weights yet", [layers.LSTM(4)]),
        ("cell is 'gru'; expected 'lstm'", [layers.LSTM(4), "gru"]),
        ("StackedRNNCells", [layers.RNN([layers.GRUCell(4), layers.GRUCell(4)])]),
        ("found a Sequential.*its layers", [keras.Sequential([layers.LSTM(4)])]),
    ]:
        with pytest.raises((ValueError, TypeError), match=message):
            interop.from_keras(*arguments)


@pytest.mark.parametrize(
    "form, cell, shapes",
    [
        ("CuDNNLSTM", "lstm", [(3, 20), (5, 20), (40,)]),
        ("CuDNNGRU", "gru", [(3, 15), (5, 15), (30,)]),
        ("Keras 1", "lstm", [(3, 5), (5, 5), (5,)] * 4),
        ("Keras 1", "gru", [(3, 5), (5, 5), (5,)] * 3),
        ("TensorFlow 1", "lstm", [(8, 20), (20,)]),
        ("TensorFlow 1", "lstm", [(5, 20), (20,), (5, 2)]),
        ("TensorFlow 1", "gru", [(8, 10), (10,), (8, 5), (5,)]),
        ("PeepholeLSTMCell", "lstm", [(3, 20), (5, 20), (20,), (5,), (5,), (5,)]),
    ],
)
def test_from_keras_names_older_forms(form, cell, shapes):
    with pytest.raises(ValueError, match=form) as error:
        interop.from_keras([np.zeros(shape, np.float32) for shape in shapes], cell)
    assert not re.search("reset_after|Bidirectional", str(error.value))


@pytest.mark.parametrize("cell, width, count", [("lstm", 20, 3), ("lstm", 20, 4), ("rnn", 5, 3), ("lstm", 20, 5)])
def test_the_arrays_of_several_keras_layers_are_no_older_form(cell, width, count):
    with pytest.raises(ValueError, match="several layers"):
        interop.from_keras([np.zeros(shape, np.float32) for shape in [(5, width), (5, width), (width,)] * count], cell)


def test_from_keras_errors(keras):
    weights = keras_layer(keras, "GRU", reset_after=False).get_weights()
    for arguments, message in [
        ((weights, "gru"), "reset_after=False"),
        ((weights, "lstm"), r"kernel has shape \(3, 15\); expected its shape for 'lstm'"),
        ((weights * 2, "gru"), "holds 6 arrays.*Bidirectional"),
        ((weights, "GRU"), "cell is 'GRU'"),
    ]:
        with pytest.raises(ValueError, match=message):
            interop.from_keras(*arguments)
