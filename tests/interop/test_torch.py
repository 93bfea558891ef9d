"""`from_torch` and `to_torch`, against PyTorch itself."""

import sys

import jax
import numpy as np
import pytest

import jax_cudnn as jc
from interop.inputs import X
from jax_cudnn import interop
from support import assert_close

pytestmark = pytest.mark.usefixtures("full_precision")


@pytest.fixture
def torch():
    torch = pytest.importorskip("torch")
    torch.manual_seed(0)
    return torch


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
