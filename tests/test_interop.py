"""`jax_cudnn.interop` against PyTorch, Flax, Keras and Optax themselves."""

import os
import sys

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from flax import linen as nn
from flax import nnx
from support import assert_close

import jax_cudnn as jc
from jax_cudnn import interop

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
    with pytest.raises(ValueError, match=r"unknown keys \['rnn.weight_hh_l0_raw'\]"):
        interop.from_torch({**good, "rnn.weight_hh_l0_raw": X})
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
    cell = interop.from_flax(variables["params"]["cell"])
    assert_close(FLAX_CELLS[name](X, [cell])[0], jax.jit(model.apply)(variables, X), 1e-5)
    boxed = jax.tree.map(lambda a: nn.Partitioned(a, (None,) * a.ndim), variables)
    assert_close(interop.from_flax(boxed), cell, 0)


@pytest.mark.parametrize("name", FLAX_CELLS)
def test_from_nnx(name):
    zeros = dict.fromkeys(["kernel_init", "recurrent_kernel_init"], nn.initializers.zeros)
    module = getattr(nnx, name)(3, 5, **zeros, rngs=nnx.Rngs(0))
    nnx.update(module, jax.device_put(randomized(nnx.state(module, nnx.Param))))
    cell = interop.from_flax(module)
    expected = nnx.jit(lambda model: model(X))(nnx.RNN(module))
    assert_close(FLAX_CELLS[name](X, [cell])[0], expected, 1e-5)
    for form in (nnx.state(module), nnx.to_pure_dict(nnx.state(module)), nnx.RNN(module)):
        assert_close(interop.from_flax(form), cell, 0)


def test_from_flax_errors():
    init = lambda cell: randomized(jax.eval_shape(nn.RNN(cell).init, jax.random.key(0), X))["params"]["cell"]
    lstm = init(nn.LSTMCell(5))
    cases = {
        r"missing keys \['hg/bias'\]": {**lstm, "hg": {"kernel": lstm["hg"]["kernel"]}},
        r"unknown keys \['norm/scale'\]": {**lstm, "norm": {"scale": X}},
        r"unknown keys .*'hf/kernel'": init(nn.MGUCell(5)),
        r"unknown keys .*'ih/kernel'": init(nn.ConvLSTMCell(5, ())),
        "residual=True": nnx.eval_shape(lambda: nnx.SimpleCell(3, 3, residual=True, rngs=nnx.Rngs(0))),
        "activation_fn=relu": nnx.eval_shape(lambda: nnx.GRUCell(3, 3, activation_fn=nnx.relu, rngs=nnx.Rngs(0))),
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
