"""`jax_cudnn.interop` against PyTorch, Flax, Keras and Optax themselves."""

import ast
import os
import re
import sys
import warnings
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import optax
import orbax.checkpoint as ocp
import pytest
from flax import linen as nn
from flax import nnx, serialization, traverse_util
from jax.sharding import AxisType, NamedSharding
from jax.sharding import PartitionSpec as P

import jax_cudnn as jc
from jax_cudnn import interop
from jax_cudnn.nnx import GRU
from support import assert_close

X = np.random.default_rng(0).normal(size=(2, 4, 3)).astype(np.float32)


@pytest.fixture(autouse=True)
def full_precision():
    with jax.default_matmul_precision("highest"):
        yield


@pytest.fixture
def torch():
    torch = pytest.importorskip("torch")
    torch.manual_seed(0)
    return torch


@pytest.fixture
def keras():
    os.environ["KERAS_BACKEND"] = "jax"
    return pytest.importorskip("keras")


def randomized(tree):
    rng = np.random.default_rng(1)
    return jax.tree.map(lambda a: rng.uniform(-1, 1, a.shape).astype(a.dtype), tree)


@pytest.mark.filterwarnings("ignore:LSTM with projections")
@pytest.mark.parametrize(
    "name, options",
    [("LSTM", {"bidirectional": True, "num_layers": 2, "proj_size": 2}), ("GRU", {}), ("RNN", {"bias": False})],
)
def test_torch_both_ways(torch, name, options):
    module, other = (getattr(torch.nn, name)(3, 5, batch_first=True, **options) for _ in range(2))
    weights = interop.from_torch(dict(module.named_parameters()))
    expected = jax.tree.map(lambda t: t.detach().numpy(), module(torch.from_numpy(X)))
    assert_close(getattr(jc, name.lower())(X, weights, bidirectional=module.bidirectional), expected, 1e-5)
    other.load_state_dict(interop.to_torch(weights, module.bidirectional))
    torch.testing.assert_close(other.state_dict(), module.state_dict(), rtol=0, atol=0)


@pytest.mark.parametrize("dtype", ["bfloat16", "float16", "float64"])
def test_torch_dtypes_and_copies(torch, x64, dtype):
    state_dict = torch.nn.GRU(3, 5, dtype=getattr(torch, dtype)).state_dict()
    original = {key: value.clone() for key, value in state_dict.items()}
    weights = interop.from_torch(state_dict)
    for value in state_dict.values():
        value.zero_()
    assert {leaf.dtype.name for leaf in jax.tree.leaves(weights)} == {dtype}
    torch.testing.assert_close(interop.to_torch(weights), original, rtol=0, atol=0)


def test_torch_prefixes(torch):
    encoder = torch.nn.ModuleDict({"lstm": torch.nn.LSTM(3, 2, num_layers=11), "head": torch.nn.Linear(2, 2)})
    model = torch.nn.ModuleDict({"encoder": encoder})
    expected = interop.from_torch({key: value.numpy() for key, value in encoder.lstm.state_dict().items()})
    assert_close(expected[10].w_hh, encoder.lstm.weight_hh_l10.detach(), 0)
    assert_close(interop.from_torch(model.state_dict()), expected, 0)
    assert not model.load_state_dict(interop.to_torch(expected, prefix="encoder.lstm."), strict=False).unexpected_keys
    model["decoder"] = torch.nn.GRU(2, 2)
    for prefix in ("encoder.lstm.", "encoder.lstm"):
        assert_close(interop.from_torch(model.state_dict(), prefix), expected, 0)
    for prefix in (None, "encoder."):
        with pytest.raises(ValueError, match=r"expected one of \['decoder.', 'encoder.lstm.'\]"):
            interop.from_torch(model.state_dict(), prefix)


def test_from_torch_names_the_faulty_key(torch):
    module = torch.nn.LSTM(3, 5, num_layers=2, bidirectional=True, proj_size=2)
    good = module.state_dict(prefix="rnn.")
    for key in good:
        with pytest.raises(ValueError, match=rf"missing keys \['{key}'\]$"):
            interop.from_torch({k: v for k, v in good.items() if k != key})
    with pytest.raises(ValueError, match=r"unknown keys \['rnn.weight_hh_l0_scale'\]"):
        interop.from_torch({**good, "rnn.weight_hh_l0_scale": X})
    with pytest.raises(TypeError, match=r"rnn\.bias_ih_l1 has dtype int8"):
        interop.from_torch({**good, "rnn.bias_ih_l1": torch.zeros(20, dtype=torch.int8)})
    with pytest.raises(ValueError, match="no key like 'weight_ih_l0'"):
        interop.from_torch(torch.nn.Linear(2, 2).state_dict())
    with pytest.raises(TypeError, match=r"is a LSTM; expected module\.state_dict"):
        interop.from_torch(module)
    with pytest.raises(ValueError, match="Is bidirectional=False right"):
        interop.to_torch(interop.from_torch(good))


def test_to_torch_without_torch(monkeypatch):
    monkeypatch.setitem(sys.modules, "torch", None)
    state_dict = interop.to_torch([jc.CellWeights(X[0], X[1], b_hh=X[0, :, 0])])
    assert all(type(value) is np.ndarray for value in state_dict.values())
    assert_close(interop.from_torch(state_dict), [X[0], X[1], np.zeros(4), X[0, :, 0]], 0)


FLAX_CELLS = {"LSTMCell": jc.lstm, "OptimizedLSTMCell": jc.lstm, "GRUCell": jc.gru, "SimpleCell": jc.rnn}


@pytest.mark.parametrize("name", FLAX_CELLS)
def test_from_linen(name):
    model = nn.RNN(getattr(nn, name)(5))
    variables = randomized(jax.eval_shape(model.init, jax.random.key(0), X))
    weights = interop.from_flax(variables["params"]["cell"])
    assert_close(FLAX_CELLS[name](X, [weights])[0], jax.jit(model.apply)(variables, X), 1e-5)
    boxed = jax.tree.map(lambda a: nn.Partitioned(a, (None,) * a.ndim), variables)
    assert_close(interop.from_flax(boxed), weights, 0)


@pytest.mark.parametrize("name", FLAX_CELLS)
def test_from_nnx(name):
    zeros = dict.fromkeys(["kernel_init", "recurrent_kernel_init"], nn.initializers.zeros)
    module = getattr(nnx, name)(3, 5, **zeros, rngs=nnx.Rngs(0))
    nnx.update(module, jax.device_put(randomized(nnx.state(module, nnx.Param))))
    weights = interop.from_flax(module)
    expected = nnx.jit(lambda model: model(X))(nnx.RNN(module))
    assert_close(FLAX_CELLS[name](X, [weights])[0], expected, 1e-5)
    for form in (nnx.state(module), nnx.to_pure_dict(nnx.state(module)), nnx.RNN(module)):
        assert_close(interop.from_flax(form), weights, 0)


@pytest.mark.parametrize("name", FLAX_CELLS)
@pytest.mark.parametrize("leading", [(3,), (2, 1)])
def test_from_flax_keeps_leading_axes(name, leading):
    model = nn.RNN(getattr(nn, name)(3))  # Sizes that agree, so that a mixed-up axis is no shape error.
    one = jax.eval_shape(model.init, jax.random.key(0), X)
    seeds = randomized(jax.tree.map(lambda a: jax.ShapeDtypeStruct(leading + a.shape, a.dtype), one))
    ours, theirs = lambda weights: FLAX_CELLS[name](X, [weights])[0], lambda variables: model.apply(variables, X)
    to_params = lambda weights: interop.to_params([weights])
    for _ in leading:
        ours, theirs, to_params = map(jax.vmap, (ours, theirs, to_params))
    weights = interop.from_flax(seeds)
    assert_close(ours(weights), jax.jit(theirs)(seeds), 1e-5)
    assert_close(interop.to_params([weights]), to_params(weights), 0)


@pytest.mark.parametrize(
    "of_cell, of_layer, message, options",
    [
        ({"activation_fn": nnx.relu}, {}, "pass activation='relu'", {"activation": "relu"}),
        ({}, {"reverse": True, "keep_order": True}, "reverse=True; pass that to the call too$", {"reverse": True}),
        ({}, {"reverse": True}, "reverse each row's real outputs", {"reverse": True}),
        ({}, {"time_major": True}, "time_major=True; pass that to the call too", {"time_major": True}),
    ],
    ids=["relu", "reverse", "reversed outputs", "time_major"],
)
def test_from_flax_warns_of_what_the_call_must_be_told(of_cell, of_layer, message, options):
    model = nnx.RNN(nnx.SimpleCell(3, 5, **of_cell, rngs=nnx.Rngs(0)), **of_layer)
    with pytest.warns(UserWarning, match=message) as caught:
        weights = interop.from_flax(model)
    assert [w.filename for w in caught if "from_flax" in str(w.message)] == [__file__]
    y = jc.rnn(X, [weights], **options)[0]
    assert_close(y[:, ::-1] if model.reverse and not model.keep_order else y, model(X), 1e-5)


def test_a_relu_outside_the_cell_gets_no_warning():
    model = nnx.Module()
    model.cell, model.activation_fn = nnx.GRUCell(3, 5, rngs=nnx.Rngs(0)), nnx.relu
    assert_close(interop.from_flax(model), interop.from_flax(model.cell), 0)


def test_from_flax_reads_a_stack_of_nnx_cells():
    cells = nnx.vmap(lambda key: nnx.GRUCell(3, 5, rngs=nnx.Rngs(key)))(jax.random.split(jax.random.key(0), 3))
    expected = nnx.jit(nnx.vmap(lambda cell: cell(jnp.ones((2, 5)), X[:, 0])[0]))(cells)
    step = lambda weights: jc.gru(X[:, :1], [weights], jnp.ones((1, 2, 5)))[0][:, 0]
    assert_close(jax.vmap(step)(interop.from_flax(cells)), expected, 1e-5)


def restored(tree, path, *target):
    with ocp.StandardCheckpointer() as checkpointer:
        checkpointer.save(path, tree)
        checkpointer.wait_until_finished()
        return checkpointer.restore(path, *target)


def test_linen_checkpoints(tmp_path):
    model = nn.RNN(nn.GRUCell(5))
    variables = randomized(jax.eval_shape(model.init, jax.random.key(0), X))
    boxed = jax.tree.map(lambda a: nn.Partitioned(a, (None,) * a.ndim), variables)
    np.savez(tmp_path / "flat.npz", **traverse_util.flatten_dict(variables, sep="/"))
    expected = jax.jit(model.apply)(variables, X)
    for form in (
        serialization.msgpack_restore(serialization.to_bytes(variables)),
        restored(variables, tmp_path / "target", variables),
        restored(boxed, tmp_path / "boxed"),
        np.load(tmp_path / "flat.npz"),
        traverse_util.flatten_dict(variables),
        traverse_util.flatten_dict(variables, sep="."),
    ):
        assert_close(jc.gru(X, [interop.from_flax(form)])[0], expected, 1e-5)


def test_nnx_checkpoints(tmp_path):
    model = nnx.RNN(nnx.OptimizedLSTMCell(3, 5, rngs=nnx.Rngs(0)))
    state, expected = nnx.state(model, nnx.Param), nnx.jit(lambda model: model(X))(model)
    saved = restored(state, tmp_path / "target", state), restored(state, tmp_path / "none")
    for form in *saved, nnx.to_flat_state(state):
        assert_close(jc.lstm(X, [interop.from_flax(form)])[0], expected, 1e-5)


def test_our_own_checkpoints_restored_with_no_target(tmp_path):
    layer = GRU(3, 5, num_layers=2, use_bias=False, rngs=nnx.Rngs(0))
    weights = layer.get_weights()
    assert_close(interop.from_torch(restored(nnx.state(layer, nnx.Param), tmp_path / "layer")), weights, 0)
    for form in restored(weights, tmp_path / "list"), serialization.msgpack_restore(serialization.to_bytes(weights)):
        assert_close(interop.to_params(form), interop.to_params(weights), 0)


def test_cell_weights_kept_in_an_nnx_module(tmp_path):
    weights = jc.init_weights(jax.random.key(0), "gru", 3, 5, num_layers=2, bias=False)
    expected = jc.gru(X, weights)
    for i, boxed in enumerate([jax.tree.map(nnx.Param, weights), nnx.Param(weights)]):
        model = nnx.Module()
        model.weights = nnx.data(boxed)
        state = nnx.state(model)
        for form in boxed, state["weights"], restored(state, tmp_path / str(i))["weights"]:
            assert_close(jc.gru(X, form), expected, 0)
            assert_close(interop.to_params(form), interop.to_params(weights), 0)


def test_from_flax_errors():
    init = lambda cell: randomized(jax.eval_shape(nn.RNN(cell).init, jax.random.key(0), X))["params"]["cell"]
    lstm = init(nn.LSTMCell(5))
    cases = {
        r"missing keys \['hg/bias'\]": {**lstm, "hg": {"kernel": lstm["hg"]["kernel"]}},
        r"unknown keys \['norm/scale'\]": {**lstm, "norm": {"scale": X}},
        r"unknown keys .*'hf/kernel'": init(nn.MGUCell(5)),
        r"unknown keys .*'ih/kernel'": init(nn.ConvLSTMCell(5, ())),
        r"each cell's own part.*\['backward', 'forward'\]": {"forward": lstm, "backward": lstm},
        r"hg/kernel has shape \(2, 4, 3\)": {**lstm, "hg": {**lstm["hg"], "kernel": X}},
        "residual=True": nnx.eval_shape(lambda: nnx.SimpleCell(3, 3, residual=True, rngs=nnx.Rngs(0))),
        "activation_fn=relu": nnx.eval_shape(lambda: nnx.GRUCell(3, 3, activation_fn=nnx.relu, rngs=nnx.Rngs(0))),
        "gate_fn=relu": nnx.eval_shape(
            lambda: nnx.Sequential(nnx.RNN(nnx.GRUCell(3, 3, gate_fn=nnx.relu, rngs=nnx.Rngs(0))))
        ),
        "use from_torch": nnx.eval_shape(lambda: GRU(3, 3, rngs=nnx.Rngs(0))),
    }
    for message, params in cases.items():
        with pytest.raises(ValueError, match=message):
            interop.from_flax(params)
    with pytest.raises(TypeError, match="params is a LSTMCell"):
        interop.from_flax(nn.LSTMCell(5))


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


def test_optax_ctc_loss(rng):
    logits, labels = rng.normal(size=(4, 6, 4)).astype(np.float32), np.array([[0, 0, 1], [3, 1, 1]] * 2)
    frames = np.array([[0, 0, 0, 0, 0, 0], [0, 0, 0, 0, 1, 1], [1, 1, 0, 0, 0, 0], [0, 1, 0, 1, 0, 0]], np.float32)
    unused = np.array([[0, 0, 0], [0, 0, 1], [0, 0, 1], [1, 1, 1]], np.float32)

    def run(fn, *args):
        loss = lambda *args: (lambda rows: (rows.sum(), rows))(fn(*args, blank_id=2, log_epsilon=-1e5))
        return jax.jit(jax.grad(loss, has_aux=True))(*args)

    with jax.numpy_rank_promotion("allow"):
        expected = run(optax.ctc_loss, logits, frames, labels, unused)
    logits[frames == 1] = np.nan
    assert_close(run(interop.optax_ctc_loss, logits, frames, labels, unused), expected, 1e-5)
    assert jnp.isposinf(interop.optax_ctc_loss(logits, np.ones((4, 6)), labels, unused, blank_id=2)[:3]).all()
    with pytest.raises(ValueError, match=r"logit_paddings has shape \(4,\)"):
        interop.optax_ctc_loss(logits, frames.sum(1), labels, unused)


@pytest.mark.filterwarnings("ignore:jax.nn.one_hot input")
@pytest.mark.parametrize("dtype", [np.float32, np.float64, jnp.bfloat16])
def test_optax_ctc_loss_takes_float_labels(rng, dtype):
    logits, frames = rng.normal(size=(2, 6, 4)).astype(np.float32), np.zeros((2, 6), np.float32)
    labels, unused = np.array([[1, 3, 3], [2, 0.5, np.nan]], dtype), np.array([[0, 0, 0], [0, 1, 1]], np.float32)
    with jax.numpy_rank_promotion("allow"):
        expected = jax.jit(optax.ctc_loss)(logits, frames, labels, unused)
    for fn in interop.optax_ctc_loss, jax.jit(interop.optax_ctc_loss):
        assert_close(fn(logits, frames, labels, unused), expected, 1e-5)
    unused[1, 1] = 0
    with pytest.raises(ValueError, match=r"labels\[1, 1\] is 0.5; expected a whole number"):
        interop.optax_ctc_loss(logits, frames, labels, unused)
    assert np.isnan(jax.jit(interop.optax_ctc_loss)(logits, frames, labels, unused)).tolist() == [False, True]


@pytest.mark.parametrize(
    "axis_type, specs",
    [
        (AxisType.Auto, (P("b", "t"), P("b", "t"))),
        (AxisType.Explicit, (P("b", "t"), P("b", "t"))),
        (AxisType.Explicit, (P(None, "t"), P())),
    ],
)
def test_optax_ctc_loss_takes_a_sharded_time_axis(rng, axis_type, specs):
    logits, frames = rng.normal(size=(2, 6, 4)).astype(np.float32), np.eye(2, 6, 2, np.float32)
    labels = np.array([[1, 3], [2, 2]]), np.zeros((2, 2), np.float32)
    run = lambda fn: jax.jit(jax.value_and_grad(lambda *args: fn(*args, *labels).sum()))
    with jax.numpy_rank_promotion("allow"):
        expected = run(optax.ctc_loss)(logits, frames)
    mesh = jax.make_mesh((2, 2), ("b", "t"), (axis_type,) * 2, devices=jax.devices("cpu"))
    sharded = [jax.device_put(a, NamedSharding(mesh, spec)) for a, spec in zip((logits, frames), specs)]
    with jax.set_mesh(mesh):
        assert_close(run(interop.optax_ctc_loss)(*sharded), expected, 1e-5)


def test_the_manuals_order_of_onnx_gates(rng):
    """Against the equations of ONNX's LSTM, and of its GRU with `linear_before_reset=1`."""
    page = (Path(__file__).parents[2] / "docs/migrating.md").read_text()
    exec(re.search(r"def from_onnx.*?(?=```)", page, re.DOTALL)[0], scope := {"np": np, "jc": jc})
    sigmoid = lambda a: 1 / (1 + np.exp(-a))
    for name, gates in ("LSTM", 4), ("GRU", 3):
        w, r, b = (rng.normal(size=(1, *s)).astype(np.float32) for s in [(gates * 5, 3), (gates * 5, 5), (gates * 10,)])
        h = c = np.zeros((2, 5))
        for x in X.swapaxes(0, 1):
            on_x, on_h = (np.split(v @ m[0].T + k, gates, 1) for v, m, k in zip((x, h), (w, r), np.split(b[0], 2)))
            if name == "LSTM":
                i, o, f, g = np.add(on_x, on_h)
                c = sigmoid(f) * c + sigmoid(i) * np.tanh(g)
                h = sigmoid(o) * np.tanh(c)
            else:
                z, reset = sigmoid(np.add(on_x, on_h)[:2])
                h = (1 - z) * np.tanh(on_x[2] + reset * on_h[2]) + z * h
        blocks = ast.literal_eval(re.search(rf"\| `{name}` .*\| ([\d, ]+) \|", page)[1])
        assert_close(getattr(jc, name.lower())(X, scope["from_onnx"](w, r, b, blocks))[0][:, -1], h, 1e-5)
