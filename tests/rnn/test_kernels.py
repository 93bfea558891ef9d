"""The recurrent kernels: every kind of plan and its boundaries, accuracy in float32, and the same bits on every run."""

import concurrent.futures
import dataclasses
import itertools
from functools import partial

import jax
import numpy as np
import pytest

import jax_cudnn as jc
from jax_cudnn import _cuda as cuda
from jax_cudnn._rnn import algorithms, choice
from rnn.problems import CELLS, TOLERANCES, Case, apply, forcing
from support import assert_close, bits, kernels_in, lower_for_cuda, needs_ampere, relative_error

gpu = pytest.mark.gpu
both_exchanges = pytest.mark.parametrize("clusters", ["1", "0"], ids=["clusters", "global"], indirect=True)


@pytest.fixture
def clusters(request, monkeypatch):
    monkeypatch.setenv("JAX_CUDNN_CLUSTERS", request.param)


needs_hopper = pytest.mark.skipif(cuda.target().capability != (9, 0), reason="it needs Hopper's instructions")
KINDS = [pytest.param(kind, marks=[needs_hopper] * (kind == "pipelined")) for kind in choice.KINDS]
every_kind = pytest.mark.parametrize("kind", KINDS, indirect=True)


@pytest.fixture
def kind(request):
    with forcing(request.param):
        yield request.param


def widths(kind):
    """A narrow team is one block at the first, and a cluster at the second."""
    return [56, 72][: 1 + bool(cuda.target().largest_cluster)] if kind == "narrow" else [72]


# Each variant's first and last width. Cells and 16-bit types take turns.
WIDTHS = [("bfloat16", "float16"), ("float32",)], (8, 128, 129, 256, 257, 384, 385, 512, 513, 640, 641, 768, 769, 1024)
BOUNDARIES = [
    (CELLS[(i + len(dtypes)) % 3], dtypes[i // 2 % len(dtypes)], hidden, clusters)
    for dtypes, (i, hidden), clusters in itertools.product(WIDTHS[0], enumerate(WIDTHS[1]), "10")
    if clusters == "1" or hidden in (8, 256, 257 * (len(dtypes) - 1), 512 * (len(dtypes) - 1))
]


@gpu
@needs_ampere
@pytest.mark.parametrize("cell, dtype, hidden, clusters", BOUNDARIES, indirect=["clusters"])
@forcing("teams")
def test_boundaries_between_widths(cell, dtype, hidden, clusters):
    case = Case(cell, dtype, 9, 6, hidden=hidden, reverses=(False, True), ragged=True, resets=True)
    if (dtype, hidden) == ("float32", 1024) and cuda.target().multiprocessors < 128:
        with pytest.raises(NotImplementedError, match="no teams plan fits"):
            case.check("fused")
    else:
        case.check("fused")


@gpu
@needs_ampere
@both_exchanges
@pytest.mark.parametrize(
    "dtype, batch, hidden",
    [("bfloat16", 1, 200), ("float16", 77, 512), ("bfloat16", 150, 512), ("float32", 701, 256), ("bfloat16", 90, 1024)],
)
@forcing("teams")
def test_batches_that_need_several_teams_and_waves(dtype, batch, hidden, clusters):
    Case("lstm", dtype, batch, 5, hidden=hidden, ragged=True, resets=True).check("fused")


@gpu
@needs_ampere
@pytest.mark.parametrize("hidden", [1, 32, 33, 64, 65, 96, 97, 128, 129, 256])
def test_narrow_layers(hidden):
    if hidden > 64 and not cuda.target().largest_cluster:
        pytest.skip("it needs clusters")
    dtype = ("bfloat16", "float16", "float32")[hidden % 3 if hidden <= 128 else hidden % 2]
    case = Case(CELLS[hidden % 5 % 3], dtype, 10, 11, hidden=hidden, reverses=(False, True), ragged=True)
    with forcing("narrow", hidden):
        dataclasses.replace(case, resets=hidden % 2 == 1).check("fused")


@gpu
@needs_ampere
@pytest.mark.parametrize("seed, hidden", list(enumerate([24, 72, 130, 200, 257, 384, 500, 600, 700, 768])))
def test_random_teams(seed, hidden):
    dtype = ("float32", "bfloat16", "float16")[seed % 3]
    case = Case(CELLS[seed // 3 % 3], dtype, 21, 9, hidden=hidden, reverses=(False, True), ragged=True, resets=seed % 2)
    with forcing("teams", seed):
        case.check("fused")


@gpu
@needs_ampere
@both_exchanges
@pytest.mark.parametrize(
    "cell, batch, hidden", [("lstm", 3, 20), ("gru", 77, 136), ("tanh", 9, 256), ("lstm", 200, 120), ("lstm", 9, 600)]
)
@forcing("teams")
def test_teams_in_float64(cell, batch, hidden, clusters):
    Case(cell, "float64", batch, 9, hidden=hidden, reverses=(False, True), ragged=True, resets=True).check("fused")


@gpu
@needs_ampere
@pytest.mark.parametrize("seed, hidden", list(enumerate([8, 24, 40, 64, 72, 96, 200, 120, 128, 32, 512, 56])))
def test_random_narrow_teams_at_the_highest_precision(seed, hidden):
    if hidden > 64 and 32 * cuda.target().largest_cluster < hidden:
        pytest.skip("it needs larger clusters")
    case = Case(CELLS[seed % 4], "float32", 7, 11, hidden=hidden, ragged=True, resets=seed < 6, precision="highest")
    with forcing("narrow", seed):
        case.check("fused")


@gpu
@needs_ampere
@pytest.mark.parametrize("seed, hidden", list(enumerate([200, 257, 440, 170, 230, 600])))
def test_random_tilings_that_stream_their_weights(seed, hidden):
    dtype = ("float32", "bfloat16", "float16")[(seed + seed // 3) % 3]
    case = Case(CELLS[seed % 3], dtype, 21, 6, hidden=hidden, reverses=(False, True), ragged=True, resets=seed % 2)
    with forcing("streamed", seed):
        case.check("fused")


@gpu
@pytest.mark.parametrize("cell, features, hidden", [("gru", 1030, 1024), ("lstm", 131, 40)])
def test_float32_inputs_that_are_padded_or_turned(cell, features, hidden):
    Case(cell, "float32", 5, 4, features, hidden, reverses=(False, True), ragged=True).check("fused")


@gpu
@needs_hopper
@pytest.mark.parametrize("seed, hidden", list(enumerate([8, 24, 72, 130, 200, 257, 384, 520, 600, 768, 40, 96])))
def test_random_pipelines(seed, hidden):
    """The larger batches take several waves, of which the last is not full."""
    dtype, batch = ("float32", "bfloat16", "float16")[seed % 3 if hidden < 300 else 1 + seed % 2], (70, 1100)[seed % 2]
    case = Case(CELLS[seed // 3 % 3], dtype, batch, 6, 3 + 11 * seed, hidden, reverses=(False, True), ragged=True)
    with forcing("pipelined", seed):
        dataclasses.replace(case, resets=seed % 4 < 2).check("fused")


@gpu
@needs_ampere
@pytest.mark.parametrize("seed, hidden", list(enumerate([24, 72, 130, 200, 257, 384, 520, 600, 768, 900, 1025, 1150])))
def test_random_tilings(seed, hidden):
    dtype = ("float32", "bfloat16", "float16")[seed % 3 if hidden < 700 else 1 + seed % 2]
    case = Case(CELLS[seed // 3 % 3], dtype, 70, 6, hidden=hidden, reverses=(False, True), ragged=True, resets=seed % 2)
    with forcing("tiled", seed):
        case.check("fused")


@gpu
@pytest.mark.parametrize("cell, steps", list(zip(CELLS * 2, (1, 15, 16, 17, 31, 32, 33, 49))))
@forcing("stepwise")
def test_stepwise_around_whole_turns_of_its_loop(cell, steps):
    Case(cell, "float32", 5, steps, hidden=20, reverses=(False, True), ragged=True, resets=True).check("fused")


@gpu
@pytest.mark.parametrize("cell, dtype", [("lstm", "bfloat16"), ("gru", "float16"), ("gru", "float32")])
@pytest.mark.parametrize("batch", [1, 700, 4100])
@forcing("stepwise")
def test_stepwise_with_few_and_many_units(cell, dtype, batch):
    Case(cell, dtype, batch, 5, hidden=128, ragged=True).check("fused")


@gpu
@needs_ampere
@every_kind
@pytest.mark.parametrize("steps", [1, 11])
def test_operands_that_are_slices_and_results_that_go_into_slices(steps, kind):
    """XLA pads a 16-bit product of 28 rows and slices its result, and would merge such slices with a launch."""
    case = Case("lstm", "bfloat16", 28, steps, hidden=16, ragged=True)
    case.check("fused")
    (x, weights, *_), _ = case.data()
    xs = np.stack([np.nan_to_num(x.astype("f")).astype(x.dtype)] * 2)
    run = lambda name: jax.lax.map(lambda x: jc.lstm(x, weights, implementation=name), xs)
    assert_close(run("fused"), run("xla"), TOLERANCES["bfloat16"])


@gpu
@needs_ampere
@pytest.mark.parametrize(
    "cell, dtype, batch, hidden, projection",
    [
        ("lstm", "bfloat16", 20, 2048, None),
        ("lstm", "float16", 9, 1536, 300),
        ("gru", "float32", 3, 2600, None),
        ("lstm", "float16", 1100, 384, None),
    ],
)
def test_wide_layers_and_large_batches(cell, dtype, batch, hidden, projection):
    Case(cell, dtype, batch, 12, hidden=hidden, projection=projection, ragged=True).check("fused")


@gpu
@needs_ampere
@every_kind
@pytest.mark.parametrize("cell, projection", [("gru", None), ("relu", None), ("lstm", 20), ("lstm", 90)])
def test_the_highest_precision_and_projections(cell, projection, kind):
    precision = None if kind == "pipelined" else "highest"  # That kind has no split products.
    options = dict(reverses=(False, True), ragged=True, resets=True, projection=projection, precision=precision)
    for hidden in widths(kind):
        Case(cell, "float32", 9, 20, hidden=hidden, **options).check("fused")


@gpu
@needs_ampere
@every_kind
@pytest.mark.parametrize("cell", ["lstm", "tanh"])
def test_inference(cell, kind):
    for hidden in widths(kind):
        case = Case(cell, "bfloat16", 9, 10, hidden=hidden, ragged=True)
        (x, weights, state, *_), indices = data = case.data()
        run = partial(apply, cell, weights=weights, state=state, **indices, implementation="fused")
        assert_close(jax.jit(run)(x), case.expected(*data)[0], TOLERANCES["bfloat16"])


@gpu
@needs_ampere
@pytest.mark.parametrize(
    "kind, clusters", [("teams", "0"), *(pytest.param(*k.values, "1", marks=k.marks) for k in KINDS)], indirect=True
)
def test_ten_thousand_steps(kind, clusters):
    Case("lstm", "float32", 2, 10_000, hidden=40, ragged=True).check("fused")


@gpu
@needs_ampere
@pytest.mark.parametrize("cell", ["lstm", "gru", "tanh"])
@pytest.mark.parametrize("scale", [1e-10, 1e6])
def test_float32_is_as_good_as_cudnn_with_tf32(cell, scale, monkeypatch):
    standard = algorithms.Algorithm(algorithms.STANDARD, np.dtype("float32"))  # The persistent one uses no TF32.
    monkeypatch.setattr(algorithms, "best", lambda *_: standard)
    case = Case(cell, "float32", 32, 40, 128, 128, cotangent_scale=scale)
    arrays, indices = case.data()
    expected = jax.tree.leaves(case.expected(arrays, indices))
    fused, cudnn = (
        np.array(list(map(relative_error, jax.tree.leaves(case.function(name)(*arrays, **indices)), expected)))
        for name in ("fused", "cudnn")
    )
    assert (fused <= 2 * cudnn).all(), (fused, cudnn)


@gpu
@pytest.mark.parametrize(
    "implementation, kind, hidden",
    [
        *(("cudnn", None, hidden) for hidden in (200, 600)),
        ("fused", "stepwise", 100),
        pytest.param("fused", "narrow", 30, marks=needs_ampere),
        *(pytest.param("fused", kind, 100, marks=needs_hopper) for kind in ("narrow", "pipelined")),
        *(
            pytest.param("fused", kind, hidden, marks=needs_ampere)
            for kind in ("teams", "tiled")
            for hidden in (200, 600)
        ),
        pytest.param("fused", "streamed", 200, marks=needs_ampere),
    ],
    indirect=["kind"],
)
def test_same_bits_over_100_runs_from_four_threads(implementation, kind, hidden):
    case = Case("lstm", "bfloat16", 21, 20, hidden=hidden, reverses=(False, True), ragged=True)
    arrays, indices = jax.device_put(case.data())
    fn = case.function(implementation)
    first = bits(fn(*arrays, **indices))
    with concurrent.futures.ThreadPoolExecutor(4) as pool:
        assert all(pool.map(lambda _: bits(fn(*arrays, **indices)) == first, range(100)))


@gpu
@needs_ampere
@every_kind
def test_nan_in_one_row_reaches_no_other(kind):
    (x, weights, *_), _ = Case(batch=8, hidden=40).data()
    x[3, 2] = np.nan
    y = jax.jit(lambda x: jc.lstm(x, weights, implementation="fused")[0])(x)
    assert np.isnan(y).any(-1).tolist() == [[row == 3 and t >= 2 for t in range(7)] for row in range(8)]


@gpu
@needs_ampere
@every_kind
@pytest.mark.parametrize("precision", [None, "highest"])
def test_an_infinite_state_only_saturates_the_gates(precision, kind):
    if precision and kind == "pipelined":
        pytest.skip("it has no split products")
    (x, weights, (h, c), *_), _ = Case(hidden=40).data()
    h[0, 1, 2] = np.inf
    run = lambda name: jax.jit(lambda h: jc.lstm(x, weights, (h, c), precision=precision, implementation=name))(h)
    assert_close(run("fused"), run("xla"), TOLERANCES["float32" if precision else "tf32"])


@pytest.mark.extension
@needs_ampere
def test_the_default_precision_is_obeyed():
    (x, weights, *_), _ = Case().data()
    run = lambda x: jc.lstm(x, weights, implementation="fused")
    with jax.default_matmul_precision("highest"):
        assert "<Single," in kernels_in(lower_for_cuda(run, x))[0]
    assert "<float," in kernels_in(lower_for_cuda(run, x))[0]


@pytest.mark.extension
@needs_ampere
@pytest.mark.parametrize("kind", [None, "teams", "tiled"])
def test_inference_saves_nothing_and_training_runs_only_kernels(kind):
    (x, weights, *_), _ = Case(dtype="bfloat16", hidden=16).data()
    run = lambda x: jc.lstm(x, weights, implementation="fused")[0].sum()
    with forcing(kind):
        inference, training = lower_for_cuda(run, x), lower_for_cuda(jax.grad(run), x)
    carries = "x2x16xf16>"
    (alone,), (forward, backward) = kernels_in(inference), kernels_in(training)
    assert "Forward" in alone and carries not in inference
    assert "Forward" in forward and "Backward" in backward and carries in training
    assert "stablehlo.while" not in training
