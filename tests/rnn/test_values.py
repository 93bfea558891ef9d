"""Recurrent layers: known values, the oracle, and PyTorch."""

import dataclasses

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jax_cudnn as jc
from rnn.problems import CELLS, Case, apply, check_random_problem
from support import assert_close, implementations

S = (0.3, 0.7)
NAN = np.nan
# Name: (cell, setting, right values). B = I = H = 1. Gradients are of y's sum, or of y[of].
KNOWN = {
    "lstm": (
        "lstm",
        {},
        dict(y=[0.207730, 0.438413, 0.606109], h=0.606109, c=1.093536, dx=[0.170099, 0.108801, 0.082739]),
    ),
    "gru_with_state": (
        "gru",
        dict(state=S),
        dict(y=[0.417100, 0.555996, 0.676496], h=0.676496, db_hh=[0.099432, -0.378155, 0.639802]),
    ),
    "relu": ("relu", dict(x=[1, -9, 3]), dict(y=[0.4, 0, 0.6], dx=[0.1, 0, 0.1])),
    "nan_past_the_length": (
        "lstm",
        dict(x=[1, 2, NAN], lengths=[2]),
        dict(
            y=[0.207730, 0.438413, 0],
            h=0.438413,
            c=0.710087,
            dx=[0.153138, 0.098356, 0],
            dw_ih=[0.275588, 0.066686, 0.607999, 0.316388],
        ),
    ),
    "empty_row": ("lstm", dict(state=S, lengths=[0]), dict(y=[0, 0, 0], h=0.3, c=0.7, dh_dh=1)),
    "bidirectional_and_ragged": (
        "lstm",
        dict(bidirectional=True, lengths=[2]),
        dict(y=[0.207730, 0.363606, 0.438413, 0.313980, 0, 0], h=[0.438413, 0.363606], c=[0.710087, 0.686495]),
    ),
    "two_reversed_layers": (
        "lstm",
        dict(layers=2, reverse=True),
        dict(y=[0.294200, 0.242432, 0.139876], h=[0.432060, 0.294200], c=[0.969254, 0.571965]),
    ),
    "reset": (
        "gru",
        dict(state=S, resets=[[False, True, False]], of=2),
        dict(y=[0.417100, 0.224805, 0.421863], h=0.421863, dx=[0, 0.019951, 0.000997]),
    ),
    "reset_reversed": (
        "gru",
        dict(state=S, resets=[[False, True, False]], reverse=True),
        dict(y=[0.180275, 0.603716, 0.482055], h=0.180275),
    ),
    "reset_past_the_length": (
        "gru",
        dict(state=S, resets=[[False, False, True]], reverse=True, lengths=[2]),
        dict(y=[0.540471, 0.467198, 0], h=0.540471),
    ),
    "cell_clip": (
        "lstm",
        dict(cell_clip=0.5),
        dict(y=[0.207730, 0.331730, 0.357968], h=0.357968, c=0.5, dx=[0.104622, 0.035023, 0.032271]),
    ),
    "projection": ("lstm", dict(w_hr=[[2.0]]), dict(y=[0.415459, 0.870037, 1.128065], h=1.128065, c=1.146119)),
}


def tiny_weights(cell, w_hr=None):
    gates = {"lstm": 4, "gru": 3}.get(cell, 1)
    values = [[0.1], [0.2], [0.3], [0.4]], [[0.5], [-0.6], [0.7], [-0.8]], [0.1] * 4, [0.2] * 4
    return jc.CellWeights(*(np.float32(v)[:gates] for v in values), w_hr and np.float32(w_hr))


def run_known(cell, x=(1, 2, 3), state=(0, 0), layers=1, w_hr=None, of=slice(None), **options):
    weights = [tiny_weights(cell, w_hr)] * layers * (1 + options.get("bidirectional", False))
    state = tuple(np.full((len(weights), 1, 1), s, np.float32) for s in state[: 1 + (cell == "lstm")])

    @jax.jit
    def run(x, weights, state):
        (y, final), pullback = jax.vjp(lambda *args: apply(cell, *args, **options), x, weights, state)
        dx, (dw, *_), _ = pullback((jnp.zeros_like(y).at[:, of].set(1), jax.tree.map(jnp.zeros_like, final)))
        dh_dh = pullback((jnp.zeros_like(y), jax.tree.map(jnp.ones_like, final)))[2][0]
        return dict(y=y, h=final[0], c=final[-1], dx=dx, dw_ih=dw.w_ih, db_hh=dw.b_hh, dh_dh=dh_dh)

    return run(np.float32(x).reshape(1, 3, 1), weights, state)


@implementations()
@pytest.mark.parametrize("name", KNOWN)
def test_known_values(name, implementation):
    cell, setting, expected = KNOWN[name]
    run = lambda: run_known(cell, **setting, precision="highest", implementation=implementation)
    case = Case(hidden=1, resets="resets" in setting, projection=1 if "w_hr" in setting else None)
    if not case.is_taken_by(implementation):
        with pytest.raises(NotImplementedError, match=r"resets|projection"):
            run()
        return
    actual = run()
    for key, value in expected.items():
        np.testing.assert_allclose(actual[key].ravel(), np.ravel(value), 1e-5, 1e-5, err_msg=key)


@implementations()
def test_a_bad_length_raises_or_spoils_only_its_row(implementation):
    x, weights = np.float32([[1, 2, 3]] * 2)[..., None], [tiny_weights("lstm")]
    run = lambda lengths: jc.lstm(x, weights, lengths=lengths, precision="highest", implementation=implementation)[0]
    with pytest.raises(ValueError, match=r"lengths\[0\] is 4; expected a length in 0..3"):
        run(np.array([4, 3]))
    y = jax.jit(run)(np.array([4, 3]))
    assert np.isnan(y[0]).all()
    np.testing.assert_allclose(y[1, :, 0], KNOWN["lstm"][2]["y"], atol=1e-5)


@implementations()
@pytest.mark.parametrize("cell", CELLS)
@pytest.mark.parametrize("dtype", ["bfloat16", "float16", "float32", "float64"])
def test_every_cell_and_dtype(cell, dtype, implementation):
    reverses = {"bfloat16": (False, True), "float32": (True,)}.get(dtype, (False,))
    case = Case(cell, dtype, reverses=reverses, ragged=True, bad_row=True, time_major=dtype == "float16")
    case.check(implementation)


@implementations()
@pytest.mark.parametrize(
    "options", [dict(projection=5), dict(cell_clip=0.375), dict(projection=5, cell_clip=0.375)], ids=str
)
def test_projection_and_clip(options, implementation):
    case = Case("lstm", "float64", layers=2, reverses=(False, True), ragged=True, precision="highest", **options)
    case.check(implementation)
    if implementation == "fused":  # It takes other kernels.
        dataclasses.replace(case, dtype="float32").check(implementation)


@implementations("xla", "cudnn", "fused", None)
@pytest.mark.parametrize("seed", range(6))
def test_random_problems(seed, implementation):
    check_random_problem(seed + 10 * len(implementation or ""), implementation)


@implementations()
@pytest.mark.parametrize("empty", ["batch", "steps"])
def test_empty_axes(empty, implementation):
    Case(ragged=True, resets=implementation != "cudnn", **{empty: 0}).check(implementation)


@implementations()
def test_a_float32_state_carries_a_bfloat16_stream(implementation):
    (x, weights, state, *_), _ = Case(dtype="bfloat16", steps=8).data()
    state = (state[0], state[1].astype(np.float32) + 100)
    run = lambda x, state: jc.lstm(x, weights, state, implementation=implementation)
    first, middle = run(x[:, :4], state)
    second, (h, c) = run(x[:, 4:], middle)
    whole, (_, whole_c) = run(x, state)
    assert (first.dtype, h.dtype, c.dtype) == (jnp.bfloat16, jnp.bfloat16, jnp.float32)
    assert_close(np.concatenate([first, second], 1), whole, 4e-3)
    assert_close(c, whole_c, 3e-3 if implementation == "cudnn" else 1e-6)  # cuDNN rounds h only between calls.


@implementations()
def test_the_cell_state_is_not_rounded_between_steps(implementation):
    # With open gates c gains 1 a step, which bfloat16 could not add to 256.
    zeros = np.zeros((4, 1), jnp.bfloat16)
    weights = [jc.CellWeights(zeros, zeros, np.full(4, 30, jnp.bfloat16))]
    _, (_, c) = jc.lstm(np.zeros((1, 400, 1), jnp.bfloat16), weights, implementation=implementation)
    assert c.item() == 400


@implementations()
def test_dropout_is_one_scaled_mask_between_layers(implementation):
    # Two layers that pass positive inputs through leave the mask itself.
    weights = [jc.CellWeights(np.eye(16, dtype="f"), np.zeros((16, 16), "f"))] * 2
    x = np.ones((8, 20, 16), "f")
    run = lambda key, how: jc.rnn(x, weights, activation="relu", dropout=0.75, key=key, implementation=how)[0]
    y = run(jax.random.key(1), implementation)
    assert set(np.unique(y)) == {0, 4}
    assert abs(np.mean(y == 0) - 0.75) < 0.03
    np.testing.assert_array_equal(y, run(jax.random.PRNGKey(1), "xla"))
    assert (y != run(jax.random.key(2), implementation)).any()


def test_mixed_dtypes_promote_and_lengths_take_any_integer_type():
    (x, weights, *_), _ = Case(batch=2, steps=300).data()
    y, (h, _) = jc.lstm(x.astype(jnp.bfloat16), weights, lengths=np.uint8([200, 3]))
    assert y.dtype == h.dtype == jnp.float32
    assert np.asarray(y).any(-1).sum(1).tolist() == [200, 3]


def test_a_length_beyond_int32_does_not_wrap(x64):
    (x, weights, *_), _ = Case(batch=2).data()
    y = jax.jit(lambda lengths: jc.lstm(x, weights, lengths=lengths)[0])(np.array([2**32 + 1, 1]))
    assert np.isnan(y).any((1, 2)).tolist() == [True, False]


@pytest.mark.parametrize("cell, options", [("lstm", {"projection": 5}), ("gru", {}), ("relu", {})])
def test_the_oracle_agrees_with_pytorch(cell, options):
    torch = pytest.importorskip("torch")
    case = Case(cell, "float64", layers=2, reverses=(False, True), **options)
    arrays, indices = case.data()
    x, weights, state, dy, d_state = jax.tree.map(lambda a: torch.tensor(a, requires_grad=True), arrays)
    kind = {"lstm": torch.nn.LSTM, "gru": torch.nn.GRU, "relu": torch.nn.RNN}[cell]
    extra = {"lstm": {"proj_size": 5}, "gru": {}, "relu": {"nonlinearity": "relu"}}[cell]
    module = kind(case.features, case.hidden, 2, batch_first=True, bidirectional=True, **extra).double()
    for parameter, value in zip(module.parameters(), jax.tree.leaves(weights), strict=True):
        parameter.data = value.data
    out = jax.tree.leaves(module(x, state if cell == "lstm" else state[0]))
    gradients = torch.autograd.grad(out, [x, *module.parameters(), *state], [dy, *d_state])
    assert_close([t.detach() for t in (*out, *gradients)], case.expected(arrays, indices), 1e-12)


def test_init_weights():
    weights = jc.init_weights(jax.random.key(0), "lstm", 3, 25, num_layers=2, bidirectional=True, projection_size=7)
    assert jc.CellWeights._fields == ("w_ih", "w_hh", "b_ih", "b_hh", "w_hr")  # A stored format.
    assert [w.w_ih.shape for w in weights] == [(100, 3)] * 2 + [(100, 14)] * 2
    assert [a.shape for a in weights[3][1:]] == [(100, 7), (100,), (100,), (7, 25)]
    values = np.concatenate([a.ravel() for a in jax.tree.leaves(weights)])
    assert 0.199 < values.max() <= 0.2 and -0.2 <= values.min() < -0.199
    assert len(np.unique(values)) > 0.99 * len(values)
    (bare,) = jc.init_weights(jax.random.key(0), "gru", 3, 4, bias=False, dtype=jnp.bfloat16)
    assert (bare.w_hh.shape, bare.w_hh.dtype, bare[2:]) == ((12, 4), jnp.bfloat16, (None,) * 3)


def test_a_wrong_oracle_input_is_noticed():
    case = Case()
    arrays, indices = case.data()
    reversed_results = dataclasses.replace(case, reverses=(True,)).expected(arrays, indices)
    with pytest.raises(AssertionError):
        assert_close(case.function("xla")(*arrays, **indices), reversed_results, 3e-2)
