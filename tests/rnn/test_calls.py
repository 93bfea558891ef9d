"""Recurrent calls as people make them: masks, batch axes, infinities, restored weights, and JAX's debugging tools.

A `route` is an implementation, or "fused" on the CPU through the stand-in.
"""

import contextlib
import re
from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.experimental import checkify
from jax.sharding import AxisType, Mesh, NamedSharding
from jax.sharding import PartitionSpec as P

import jax_cudnn as jc
from rnn.problems import Case, apply, forcing
from support import CUDNN, FUSED, assert_close, implementations, kernels_in, lower_for_cuda, needs_ampere
from support.gpus import GPUS, planning_for
from support.stand_in import LAUNCHES, cpu_as_gpu, quick_compiles

BOTH = (False, True)
STAND_IN = "stand-in"


@pytest.fixture(params=["xla", STAND_IN, FUSED, CUDNN])
def route(request):
    with cpu_as_gpu() if request.param == "stand-in" else contextlib.nullcontext():
        yield request.param.replace("stand-in", "fused")


def tolerance():
    return 2e-5 if jax.default_backend() == "cpu" else 3e-3


@implementations()
@pytest.mark.parametrize(
    "options",
    [
        dict(cell="lstm", layers=2, reverses=BOTH, ragged=True, bad_row=True, resets=True, flag_dtype="float32"),
        dict(
            cell="gru", reverses=(True,), resets=True, flag_dtype="uint8", batch=6, batch_shape=(2, 3), time_major=True
        ),
        dict(cell="lstm", cell_clip=0.375, batch=1, batch_shape=(), ragged=True, seed=1),
        dict(cell="tanh", dtype="bfloat16", batch=4, batch_shape=(2, 1, 2), steps=40),
        dict(batch=0, batch_shape=(0, 2)),
        dict(steps=0),
    ],
    ids=["stack", "two axes", "no axes", "three axes", "no rows", "no steps"],
)
def test_masks_and_batch_axes(options, implementation):
    Case(masked=True, **options | ({"resets": False} if implementation == "cudnn" else {})).check(implementation)


def test_a_mask_gives_what_pytorch_gives_without_those_steps():
    torch = pytest.importorskip("torch")
    ((x,), weights, *_), _ = Case("gru", layers=2, reverses=BOTH, batch=1).data()
    mask = np.array([0, 1, 1, 0, 0, 1, 0], bool)
    module = torch.nn.GRU(6, 12, 2, bidirectional=True)
    module.load_state_dict(dict(zip(module.state_dict(), map(torch.tensor, jax.tree.leaves(weights)))))
    y, h = jc.gru(x, weights, mask=mask, bidirectional=True, precision="highest")
    assert_close((np.asarray(y)[mask], h), [t.detach() for t in module(torch.tensor(x[mask]))], 2e-5)
    assert not np.asarray(y)[~mask].any()


def test_dropout_draws_for_the_rows_as_one_batch_without_the_masked_steps():
    (x, weights, *_), _ = Case("gru", batch=4, layers=2).data()
    run = partial(jc.gru, weights=weights, dropout=0.5, key=jax.random.key(0), precision="highest")
    kept = np.array([1, 2, 5])
    y, _ = run(x.reshape(2, 2, 7, 6), mask=np.broadcast_to(np.isin(np.arange(7), kept), (2, 2, 7)))
    expected, _ = run(np.pad(x[:, kept], [(0, 0), (0, 4), (0, 0)]), lengths=[3] * 4)
    assert_close(np.reshape(y, (4, 7, 12))[:, kept], expected[:, :3], 2e-5)


def test_any_nonzero_flag_is_true():
    (x, weights, *_), _ = Case("gru", batch=1, steps=3).data()
    expected = jc.gru(x, weights, mask=[[True, False, True]], resets=[[False, False, True]])
    assert_close(jc.gru(x, weights, mask=[[1e-300, -0.0, -1]], resets=[[0, 0, 2**32]]), expected, 0)


def test_a_mask_has_derivatives_of_every_mode():
    (x, weights, *_), _ = Case("gru", batch=2, steps=4, features=2, hidden=3).data()
    mask = np.array([[0, 1, 0, 1]] * 2)
    loss = lambda x, **options: jnp.sin(jc.gru(x, weights, precision="highest", **options)[0]).sum()
    derivatives = lambda fn: jax.jit(lambda x: (jax.jacfwd(fn)(x), jax.hessian(fn)(x)))(x)
    assert_close(derivatives(partial(loss, mask=mask)), derivatives(lambda x: loss(x[:, 1::2])), 2e-5)


@pytest.mark.extension
@needs_ampere
@forcing("teams")
def test_a_masked_gradient_is_two_kernels_and_scatters_no_floats():
    (x, weights, *_), _ = Case(dtype="bfloat16", batch=6, hidden=16).data()
    run = lambda x, weights, mask: jc.lstm(x, weights, mask=mask)[0].sum()
    text = lower_for_cuda(jax.value_and_grad(run, (0, 1)), x.reshape(2, 3, 7, 6), weights, np.ones((2, 3, 7)))
    assert [re.match(r"rnn::TeamSweep<rnn::(\w+)", name)[1] for name in kernels_in(text)] == ["Gather", "Scatter"]
    assert "stablehlo.while" not in text
    assert set(re.findall(r"stablehlo.scatter.*\n.*?tensor<(\w+)>", text)) == {"i32"}


@pytest.mark.extension
def test_the_default_counts_the_rows_of_all_batch_axes_and_of_vmap():
    run = partial(jc.gru, weights=jc.init_weights(jax.random.key(0), "gru", 8, 512))
    kernels = lambda fn, *rows: kernels_in(lower_for_cuda(fn, jax.ShapeDtypeStruct((*rows, 64, 8), "f")))
    with planning_for(GPUS["H100"]):
        assert kernels(run, 8) != kernels(run, 512) == kernels(run, 64, 8) == kernels(jax.vmap(run), 64, 8)


@needs_ampere
@pytest.mark.parametrize("kind", [AxisType.Auto, AxisType.Explicit], ids=["auto", "explicit"])
@pytest.mark.parametrize(
    "implementation, spec", [("fused", ("d", "e")), ("cudnn", (None, ("d", "e"))), ("xla", (("d", "e"), None))]
)
def test_sharded_batch_axes_stay_sharded(implementation, spec, kind):
    case = Case("gru", batch=16, steps=3, hidden=3, ragged=True, masked=True, resets=implementation != "cudnn")
    (x, weights, (h,), dy, (dh,)), indices = data = case.data()
    (y, _), (dx, d_weights, _) = case.expected(*data)
    mesh = Mesh(np.reshape(jax.devices("cpu"), (2, 2)), ("d", "e"), axis_types=(kind,) * 2)
    split = lambda tree: jax.tree.map(lambda a: a.reshape(4, 4, *a.shape[1:]), tree)

    def step(x, dy, h, dh, indices):
        run = lambda x, weights: jc.gru(x, weights, h[None], **indices, implementation=implementation)
        (y, _), pullback = jax.vjp(run, x, weights)
        return y, pullback((dy, dh[None]))

    LAUNCHES.clear()
    with cpu_as_gpu(), quick_compiles(), jax.set_mesh(mesh):
        args = *jax.device_put(split((x, dy, h[0], dh[0])), NamedSharding(mesh, P(*spec))), split(indices)
        compiled = jax.jit(step).lower(*args).compile()
        actual = compiled(*args)
    assert not re.findall("all-gather|all-to-all|collective-permute", compiled.as_text())
    assert {rows for _, rows in LAUNCHES} == (set() if implementation == "xla" else {4})
    assert_close(actual, (split(y), (split(dx), d_weights)), 2e-5)


@pytest.mark.parametrize("check_vma", [True, False])
def test_a_mask_in_shard_map(check_vma):
    case = Case("gru", batch=4, steps=3, hidden=3, masked=True)
    (x, weights, *_), indices = case.data()
    run = lambda x, weights, mask: jc.gru(x, weights, mask=mask)[0]
    mesh = Mesh(jax.devices("cpu"), ("d",))
    mapped = jax.shard_map(run, mesh=mesh, in_specs=(P("d"), P(), P("d")), out_specs=P("d"), check_vma=check_vma)
    gradient = lambda fn: jax.jit(jax.grad(lambda *args: jnp.sin(fn(*args)).sum(), (0, 1)))(x, weights, indices["mask"])
    with jax.default_device(jax.devices("cpu")[0]):
        assert_close(gradient(mapped), gradient(run), 2e-5)


@pytest.mark.parametrize("route", ["xla", STAND_IN, FUSED], indirect=True)
@pytest.mark.parametrize(
    "cell, hidden, where",
    [("gru", 16, "x"), ("gru", 13, "x"), ("lstm", 100, "x"), ("tanh", 13, "x"), ("lstm", 13, "h")],
)
def test_an_infinity_only_saturates_the_gates(cell, hidden, where, route):
    case = Case(cell, hidden=hidden, reverses=BOTH)
    arrays, indices = case.data()
    array, matrix = (arrays[0], "w_ih") if where == "x" else (arrays[2][0], "w_hh")
    array[1, 2, 3] = -1e30
    expected = case.expected(arrays, indices)
    array[1, 2, 3] = -np.inf
    actual = jax.tree.map(np.array, case.function(route)(*arrays, **indices))
    for got, wanted in zip(actual[1][1], expected[1][1]):  # This column is 0 * inf, in PyTorch too.
        getattr(got, matrix)[:, 3] = getattr(wanted, matrix)[:, 3] = 0
    assert_close(actual, expected, tolerance())


def test_an_infinite_relu_spoils_only_the_rest_of_its_row(xla_or_fused):
    weights = [jc.CellWeights(np.ones((5, 1), np.float32), np.full((5, 5), 0.25, np.float32))]
    x = np.float32([[1, np.inf, 1], [1, 1, 1]])[..., None]
    y = np.asarray(jc.rnn(x, weights, activation="relu", precision="highest", implementation=xla_or_fused)[0])
    np.testing.assert_allclose(y[0, :2, 0], [1, np.inf], 1e-6)
    np.testing.assert_allclose(y[1, :, 0], [1, 2.25, 3.8125], 1e-6)
    assert not np.isfinite(y[0, 2]).any()


@pytest.mark.filterwarnings("error::RuntimeWarning")
def test_a_clip_past_the_range_of_float32_clips_nothing(xla_or_fused):
    (x, weights, *_), _ = Case(steps=3, hidden=8).data()
    run = partial(jc.lstm, x, weights, precision="highest", implementation=xla_or_fused)
    assert_close(run(cell_clip=1e39), run(), 1e-5)


def test_weights_restored_without_a_target(tmp_path):
    ocp = pytest.importorskip("orbax.checkpoint")
    serialization = pytest.importorskip("flax.serialization")
    (x, weights, state, *_), _ = Case(layers=11, bias=False, hidden=2, steps=2).data()
    with ocp.StandardCheckpointer() as checkpointer:
        checkpointer.save(tmp_path / "saved", {"weights": weights})
        checkpointer.wait_until_finished()
        restored = checkpointer.restore(tmp_path / "saved")["weights"]
    expected = jc.lstm(x, weights, state)
    assert_close(jc.lstm(x, restored, state), expected, 0)
    numbered = jax.tree.map(np.asarray, serialization.to_state_dict((weights, state)))  # Sorts "10" before "2".
    assert_close(jc.lstm(x, numbered["0"], numbered["1"]), expected, 0)


def gradient_of_a_ragged_call(implementation, **indices):
    (x, weights, *_), _ = Case(batch=3, steps=3, hidden=5).data()

    def gradient(implementation):
        loss = lambda x, weights: apply("lstm", x, weights, **indices, implementation=implementation)[0].sum()
        return partial(jax.grad(loss, (0, 1)), x, weights)

    return gradient(implementation), gradient("xla")()


RAGGED = pytest.mark.parametrize("indices", [dict(lengths=[3, 1, 0]), dict(mask=np.eye(3))], ids=["lengths", "mask"])


@RAGGED
def test_debug_nans_raises_no_false_alarm(indices, route):
    run, expected = gradient_of_a_ragged_call(route, **indices)
    with jax.debug_nans():
        assert_close(run(), expected, 2 * tolerance())


@RAGGED
def test_debug_nans_without_jit_raises_no_false_alarm(indices):
    run, expected = gradient_of_a_ragged_call("xla", **indices)
    with jax.debug_nans(), jax.disable_jit():
        assert_close(run(), expected, 2 * tolerance())


@RAGGED
def test_checkify_raises_no_false_alarm(indices, route):
    run, expected = gradient_of_a_ragged_call(route, **indices)
    error, actual = jax.jit(checkify.checkify(run, checkify.float_checks))()
    assert error.get() is None
    assert_close(actual, expected, 2 * tolerance())


def test_inference_on_a_cpu_keeps_no_gates():
    x = jax.ShapeDtypeStruct((4, 2000, 64), "float32")
    weights = jc.init_weights(jax.random.key(0), "lstm", 64, 64)
    with jax.default_device(jax.devices("cpu")[0]):
        compiled = jax.jit(lambda x: jc.lstm(x, jax.device_get(weights))[0]).lower(x).compile()
    assert compiled.memory_analysis().temp_size_in_bytes < 3 * 4 * x.size  # The gates alone are four times x.


@pytest.mark.parametrize("cell", ["lstm", "gru"])
def test_both_ways_to_project_the_inputs_agree(monkeypatch, rng, cell):
    weights = jc.init_weights(jax.random.key(0), cell, 5, 4, bidirectional=True)
    x = rng.standard_normal((3, 7, 5), np.float32)
    options = {"lengths": [7, 2, 5], "bidirectional": True, "precision": "highest", "implementation": "xla"}
    loss = lambda weights, x: (getattr(jc, cell)(x, weights, **options)[0] ** 2).sum()

    def results(by_step):
        monkeypatch.setattr("jax_cudnn._rnn.xla._defaults_to_cpu", lambda: by_step)
        jax.clear_caches()
        return jax.jit(jax.value_and_grad(loss, (0, 1)))(weights, x)

    assert_close(results(by_step=True), results(by_step=False), 1e-5)
    jax.clear_caches()
