"""The recurrent Flax layers take what the functions take."""

import jax
import numpy as np
import pytest
from flax import nnx

import jax_cudnn.linen
import jax_cudnn.nnx
from jax_cudnn import interop
from rnn.problems import Case
from support import assert_close


@pytest.fixture(params=["nnx", "linen"])
def make_layer(request):
    def make(name, weights, **options):
        if request.param == "linen":
            model = getattr(jax_cudnn.linen, name)(12, precision="highest", **options)
            return lambda *args, **kwargs: model.apply({"params": interop.to_params(weights)}, *args, **kwargs)
        layer = getattr(jax_cudnn.nnx, name)(6, 12, precision="highest", **options, rngs=nnx.Rngs(0))
        layer.set_weights(weights)
        return layer

    return make


@pytest.mark.parametrize("name, cell, batch", [("LSTM", "lstm", (2, 3)), ("GRU", "gru", ()), ("RNN", "tanh", (2,))])
def test_masks_and_batch_axes(make_layer, name, cell, batch):
    case = Case(
        cell, batch=np.prod(batch, dtype=int), ragged=True, masked=True, resets=True, flag_dtype="float32", seed=1
    )
    (x, weights, state, *_), indices = data = case.data()
    (y, final), _ = case.expected(*data)
    rows = lambda tree: jax.tree.map(lambda a: a.reshape(batch + a.shape[1:]), tree)
    states = lambda state: [s.reshape(1, *batch, 12) for s in state]
    actual = make_layer(name, weights)(rows(x), states(state) if cell == "lstm" else states(state)[0], **rows(indices))
    assert_close(actual, (rows(y), states(final)), 2e-5)


@pytest.mark.parametrize("kind", ["list", "tensor", "param"])
def test_inputs_that_are_not_arrays(make_layer, kind):
    convert = {"list": np.ndarray.tolist, "param": nnx.Param}.get(kind) or pytest.importorskip("torch").tensor
    case = Case("gru", ragged=True, masked=True)
    (x, weights, (h,), *_), indices = data = case.data()
    actual = make_layer("GRU", weights)(convert(x), convert(h), **jax.tree.map(convert, indices))
    assert_close(actual, case.expected(*data)[0], 2e-5)


def test_an_input_without_steps_is_refused(make_layer):
    with pytest.raises(ValueError, match=r"gru: x has shape \(\); expected at least 2 axes"):
        make_layer("GRU", Case("gru").data()[0][1])(1.0)
