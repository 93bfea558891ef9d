"""`from_flax` and Flax's checkpoints, against Flax itself."""

import jax
import jax.numpy as jnp
import numpy as np
import orbax.checkpoint as ocp
import pytest
from flax import linen as nn
from flax import nnx, serialization, traverse_util

import jax_cudnn as jc
from interop.inputs import X, randomized
from jax_cudnn import interop
from jax_cudnn.nnx import GRU
from support import assert_close

pytestmark = pytest.mark.usefixtures("full_precision")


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
