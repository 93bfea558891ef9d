"""Checkpoints as PyTorch saves them: cells, wrappers and reparametrized weights, against the module's own output."""

import io
import warnings
from functools import partial

import jax
import numpy as np
import pytest

import jax_cudnn as jc
from jax_cudnn import interop
from support import assert_close

torch = pytest.importorskip("torch")
prune = pytest.importorskip("torch.nn.utils.prune")
nn, utils = torch.nn, torch.nn.utils
new = utils.parametrizations
pytestmark = pytest.mark.filterwarnings("ignore:.*weight_norm. is deprecated")
X = np.random.default_rng(0).normal(size=(4, 2, 3)).astype(np.float32)


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


def saved(module):
    file = io.BytesIO()
    torch.save(module.state_dict(), file)
    return torch.load(io.BytesIO(file.getvalue()))


def outputs(module):
    if not isinstance(module, nn.RNNCellBase):
        return module(torch.from_numpy(X))[0]
    states = [None]
    for x in torch.from_numpy(X):
        states.append(module(x, states[-1]))
    return torch.stack([state[0] if isinstance(state, tuple) else state for state in states[1:]])


def train(module, steps=2):
    """Moves the parts of a weight away from their first values, where most forms equal the plain weight."""
    optimizer = torch.optim.SGD(module.parameters(), 0.05)
    for _ in range(steps):
        optimizer.zero_grad()
        outputs(module).sum().backward()
        optimizer.step()
    return module


def assert_runs_as(module, weights, cell="lstm", **options):
    y, _ = getattr(jc, cell)(X, weights, time_major=True, precision="highest", implementation="xla", **options)
    assert_close(y, outputs(module.eval()).detach(), 1e-5)


@pytest.mark.parametrize("bias", [True, False])
@pytest.mark.parametrize("name", ["LSTM", "GRU", "RNN"])
def test_cells(name, bias):
    cell = getattr(nn, name + "Cell")(3, 5, bias=bias)
    assert_runs_as(cell, interop.from_torch(saved(cell)), name.lower())


def test_a_cell_beside_a_stack():
    model = nn.ModuleDict({"encoder": nn.LSTM(3, 5), "decoder": nn.LSTMCell(3, 5)})
    assert_runs_as(model.encoder, interop.from_torch(saved(model)))
    assert_runs_as(model.decoder, interop.from_torch(saved(model), "decoder"))
    model.decoder.norm = nn.LayerNorm(5)
    with pytest.raises(ValueError, match=r"unknown keys \['decoder.norm.weight'"):
        interop.from_torch(saved(model), "decoder")


pruned = partial(prune.l1_unstructured, amount=0.4)
FORMS = {
    **{f"weight_norm {d}": partial(utils.weight_norm, dim=d) for d in (0, 1, None)},
    **{f"parametrized weight_norm {d}": partial(new.weight_norm, dim=d) for d in (0, 1, None)},
    **{f"spectral_norm {d}": partial(utils.spectral_norm, dim=d) for d in (0, 1)},
    **{f"parametrized spectral_norm {d}": partial(new.spectral_norm, dim=d) for d in (0, 1)},
    "pruning": pruned,
    "both norms": lambda module, name: new.spectral_norm(new.weight_norm(module, name), name),
}


@pytest.mark.parametrize("form", FORMS)
@pytest.mark.parametrize(
    "kind, names",
    [
        ("LSTM", ["weight_hh_l0", "weight_ih_l1_reverse"]),
        ("RNN", ["weight_hh_l0"]),
        ("GRUCell", ["weight_ih", "weight_hh"]),
    ],
)
def test_reparametrized_weights(form, kind, names):
    options = {"bidirectional": True} if kind == "LSTM" else {}
    module = getattr(nn, kind)(3, 5, **options, **({"num_layers": 2} if options else {}))
    for name in names:
        FORMS[form](module, name)
    state_dict = saved(nn.ModuleDict({"rnn": train(module), "head": nn.Linear(2, 2)}))
    weights = interop.from_torch(state_dict)
    assert_runs_as(module, weights, kind.removesuffix("Cell").lower(), **options)
    assert_close(interop.from_torch({key: value.numpy() for key, value in state_dict.items()}, "rnn"), weights, 0)


@pytest.mark.parametrize("form", [utils.weight_norm, new.weight_norm, utils.spectral_norm, pruned])
def test_reparametrized_biases(form):
    module = nn.LSTM(3, 5)
    form(module, "bias_ih_l0")
    assert_runs_as(module, interop.from_torch(saved(train(module))))


def test_a_pruned_part_in_bfloat16():
    module = pruned(utils.weight_norm(nn.GRUCell(3, 5), "weight_hh"), "weight_hh_v")
    (weights,) = interop.from_torch({key: value.bfloat16() for key, value in saved(module).items()})
    assert weights.w_hh.dtype == "bfloat16"
    assert_close(weights.w_hh, torch._weight_norm(module.weight_hh_v, module.weight_hh_g).detach(), 1e-2)


@pytest.mark.parametrize("form", [new.orthogonal, utils.parametrize.register_parametrization])
def test_a_parametrization_that_the_keys_do_not_show(form):
    module = nn.RNN(3, 5)
    form(module, "weight_hh_l0", *([] if form is new.orthogonal else [nn.Tanh()]))
    with pytest.raises(ValueError, match=r"parametrizations\.weight_hh_l0\.original.*remove_parametrizations"):
        interop.from_torch(saved(module))
    utils.parametrize.remove_parametrizations(module, "weight_hh_l0")
    assert_runs_as(module, interop.from_torch(saved(module)), "rnn")


def test_two_factors_are_not_weight_norm():
    class LowRank(nn.Module):
        def forward(self, a, b):
            return a @ b

        def right_inverse(self, weight):
            return weight[:, :2].clone(), weight[:2].clone()

    module = utils.parametrize.register_parametrization(nn.LSTM(3, 5), "weight_hh_l0", LowRank())
    with pytest.raises(ValueError, match=r"parts of weight_hh_l0 have shapes.*remove_parametrizations"):
        interop.from_torch(saved(module))


def weight_dropped(module, inner, raw, names, keeps_copy):
    """A model's keys in training, with the module under `inner` and its raw matrices under `raw`."""
    state_dict = {inner + key: value for key, value in saved(module).items()}
    for name in names:
        state_dict[f"{raw}{name}_raw"] = state_dict.pop(inner + name)
        if keeps_copy:
            state_dict[inner + name] = nn.functional.dropout(state_dict[f"{raw}{name}_raw"])
    return state_dict


@pytest.mark.parametrize("keeps_copy", [True, False])
@pytest.mark.parametrize("names", [["weight_hh_l0"], ["weight_ih_l0", "weight_hh_l0"]])
@pytest.mark.parametrize(
    "inner, raw",
    [
        ("", ""),
        ("module.", "module."),
        ("module.", ""),
        ("a.module.", "a."),
        ("a.lstm.", "a."),
        ("a.b._orig_mod.", "a."),
    ],
)
def test_weight_dropout(inner, raw, names, keeps_copy):
    module = nn.LSTM(3, 5)
    state_dict = weight_dropped(module, inner, raw, names, keeps_copy)
    for prefix in None, inner, raw, raw.rstrip("."):
        assert_runs_as(module, interop.from_torch(state_dict, prefix))


def test_each_wrapper_keeps_to_its_own_layer():
    modules = [nn.LSTM(3, 5) for _ in range(11)]
    parts = [
        weight_dropped(m, f"rnns.{i}.module.", f"rnns.{i}.", ["weight_hh_l0"], True) for i, m in enumerate(modules)
    ]
    state_dict = {key: value for part in parts for key, value in part.items()}
    for i in 1, 10:
        assert_runs_as(modules[i], interop.from_torch(state_dict, f"rnns.{i}"))


@pytest.mark.parametrize("keeps_copy", [True, False])
@pytest.mark.parametrize("inner, raw", [("dropped.module.", "dropped."), ("dropped.", "dropped.")])
def test_a_module_under_two_names_of_which_one_has_weight_dropout(inner, raw, keeps_copy):
    module, other = nn.LSTM(3, 5), nn.LSTM(3, 5)
    wrapped = weight_dropped(module, inner, raw, ["weight_hh_l0"], keeps_copy)
    alias = {"lstm." + key.removeprefix(inner): value.clone() for key, value in wrapped.items() if "_raw" not in key}
    state_dict = {**alias, **wrapped, **other.state_dict(prefix="other.")}
    for prefix, expected in ("lstm", module), ("dropped", module), ("other", other):
        assert_runs_as(expected, interop.from_torch(state_dict, prefix))


def test_no_key_of_the_layer_is_ignored():
    module = nn.LSTM(3, 5)
    good, matrix = module.state_dict(prefix="a.module."), module.weight_hh_l0
    for key in "a.weight_hh_l0_mask", "a.raw_weight_hh_l0", "a.module.weight_hh_l0_g", "a.module.lora.weight":
        with pytest.raises(ValueError, match=rf"unknown keys \['{key}'\]"):
            interop.from_torch({**good, key: matrix}, "a.module.")
    with pytest.raises(ValueError, match="name one weight"):
        interop.from_torch({**good, "a.weight_hh_l0": matrix}, "a.module.")
    with pytest.raises(ValueError, match=r"'weight_hh_l0_raw' may belong to any of \['a.module.', 'b.'\]"):
        interop.from_torch({**good, **module.state_dict(prefix="b."), "weight_hh_l0_raw": matrix}, "b")
    beside = weight_dropped(module, "a.lstm.", "a.dropout.", ["weight_hh_l0"], True)
    assert_runs_as(module, interop.from_torch(beside, "a.lstm"))


@pytest.mark.parametrize("keys", [["_all_weight_values.0.param"], ["_packed_weight_ih", "_packed_weight_hh"]])
def test_a_quantized_stack_or_cell_is_named(keys):
    with pytest.raises(ValueError, match="looks quantized"):
        interop.from_torch({f"rnn.{key}": object() for key in keys})


def test_prefixes_through_wrappers():
    model = nn.ModuleDict({"encoder": nn.LSTM(3, 5), "decoder": nn.LSTM(3, 5)})
    state_dict = saved(torch.compile(nn.ModuleDict({"module": model}), backend="eager"))  # As in DataParallel.
    assert "_orig_mod.module.decoder.weight_ih_l0" in state_dict
    for prefix in "decoder", "module.decoder.", "_orig_mod.module.decoder":
        assert_runs_as(model.decoder, interop.from_torch(state_dict, prefix))
    with pytest.raises(ValueError, match=r"whole checkpoint; pass its \['model'\]"):
        interop.from_torch({"epoch": 3, "model": state_dict})


def test_to_torch_takes_the_prefixes_of_from_torch():
    model = nn.ModuleDict({"model": nn.ModuleDict({"gru": nn.GRU(3, 5)})})
    weights = interop.from_torch(nn.GRU(3, 5).state_dict())
    for prefix in "model.gru", "model.gru.":
        model.load_state_dict(interop.to_torch(weights, prefix=prefix))
    assert_runs_as(model.model.gru, weights, "gru")
    for prefix in "gru_", "gru/":
        flat = interop.to_torch(weights, prefix=prefix)
        assert prefix + "weight_ih_l0" in flat
        assert_close(interop.from_torch(flat, prefix), weights, 0)


@pytest.mark.parametrize("sizes", [{"hidden_size": 3}, {"hidden_size": 5, "proj_size": 3}])
@pytest.mark.filterwarnings("ignore:LSTM with projections")
def test_two_directions_that_fit_a_stack(sizes):
    module = nn.LSTM(3, **sizes, bidirectional=True)
    with pytest.warns(UserWarning, match="bidirectional=True") as caught:
        unstated = interop.from_torch(saved(module))
    assert caught[0].filename == __file__
    with warnings.catch_warnings(action="error"):
        weights = interop.from_torch(saved(module), bidirectional=True)
        interop.from_torch(nn.LSTM(3, **sizes, num_layers=2).state_dict())
    assert type(unstated) is list and jax.tree.structure(unstated) == jax.tree.structure(weights)
    assert_runs_as(module, weights, bidirectional=True)
    with pytest.raises(ValueError, match="bidirectional is False; expected True"):
        interop.from_torch(saved(module), bidirectional=False)


@pytest.mark.parametrize("hidden, layers, bidirectional", [(5, 1, True), (3, 2, True), (5, 2, True), (5, 2, False)])
def test_a_shape_error_names_bidirectional(hidden, layers, bidirectional):
    with warnings.catch_warnings(action="error"):
        weights = interop.from_torch(nn.GRU(3, hidden, layers, bidirectional=bidirectional).state_dict())
    with pytest.raises(ValueError, match=f"pass bidirectional={bidirectional}"):
        jc.gru(X, weights, bidirectional=not bidirectional)
