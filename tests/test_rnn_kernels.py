"""The persistent kernels: every variant and its boundaries, accuracy in float32, and the same bits on every run."""

import concurrent.futures
import itertools

import jax
import numpy as np
import pytest
from random_rnn import CELLS, Case, implementations
from support import bits, kernels_in, lower_for_cuda, needs_ampere, relative_error

import jax_cudnn as jc
from jax_cudnn import _cuda as cuda

gpu = pytest.mark.gpu
both_exchanges = pytest.mark.parametrize("clusters", ["1", "0"], ids=["clusters", "global"], indirect=True)


@pytest.fixture
def clusters(request, monkeypatch):
    monkeypatch.setenv("JAX_CUDNN_CLUSTERS", request.param)


# Each variant's first and last width. Cells and 16-bit types take turns.
WIDTHS = [("bfloat16", "float16"), ("float32",)], (8, 128, 129, 256, 257, 384, 385, 512, 513, 1024)
BOUNDARIES = [
    (CELLS[(i + len(dtypes)) % 3], dtypes[i // 2 % len(dtypes)], hidden, clusters)
    for dtypes, (i, hidden), clusters in itertools.product(WIDTHS[0], enumerate(WIDTHS[1]), "10")
    if clusters == "1" or hidden in (8, 256, 257 * (len(dtypes) - 1), 512 * (len(dtypes) - 1))
]


@gpu
@needs_ampere
@pytest.mark.parametrize("cell, dtype, hidden, clusters", BOUNDARIES, indirect=["clusters"])
def test_boundaries_between_widths(cell, dtype, hidden, clusters):
    case = Case(cell, dtype, 9, 6, hidden=hidden, reverses=(False, True), ragged=True, resets=True)
    if (dtype, hidden) == ("float32", 1024) and cuda.target().multiprocessors < 128:
        with pytest.raises(NotImplementedError, match="H = 1024 needs 128 multiprocessors"):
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
def test_batches_that_need_several_tiles_and_waves(dtype, batch, hidden, clusters):
    Case("lstm", dtype, batch, 5, hidden=hidden, ragged=True, resets=True).check("fused")


@gpu
@needs_ampere
@both_exchanges
def test_ten_thousand_steps(clusters):
    Case("lstm", "float32", 2, 10_000, hidden=40, ragged=True).check("fused")


@gpu
@needs_ampere
@pytest.mark.parametrize("cell", ["lstm", "gru", "tanh"])
@pytest.mark.parametrize("scale", [1e-10, 1e6])
def test_float32_is_as_good_as_cudnn_with_tf32(cell, scale):
    case = Case(cell, "float32", 32, 40, 128, 128, cotangent_scale=scale)
    arrays, indices = case.data()
    expected = jax.tree.leaves(case.expected(arrays, indices))
    fused, cudnn = (
        np.array(list(map(relative_error, jax.tree.leaves(case.function(name)(*arrays, **indices)), expected)))
        for name in ("fused", "cudnn")
    )
    assert (fused <= 2 * cudnn).all(), (fused, cudnn)


@implementations("fused", "cudnn")
@pytest.mark.parametrize("hidden", [200, 600])
def test_same_bits_over_100_runs_from_four_threads(hidden, implementation):
    case = Case("lstm", "bfloat16", 21, 20, hidden=hidden, reverses=(False, True), ragged=True)
    arrays, indices = jax.device_put(case.data())
    fn = case.function(implementation)
    first = bits(fn(*arrays, **indices))
    with concurrent.futures.ThreadPoolExecutor(4) as pool:
        assert all(pool.map(lambda _: bits(fn(*arrays, **indices)) == first, range(100)))


@gpu
@needs_ampere
def test_nan_in_one_row_reaches_no_other():
    (x, weights, *_), _ = Case(batch=8, hidden=40).data()
    x[3, 2] = np.nan
    y, _ = jc.lstm(x, weights, implementation="fused")
    assert np.isnan(y).any(-1).tolist() == [[row == 3 and t >= 2 for t in range(7)] for row in range(8)]


@pytest.mark.extension
@needs_ampere
def test_inference_saves_nothing_and_training_runs_only_kernels():
    (x, weights, *_), _ = Case(dtype="bfloat16", hidden=16).data()
    run = lambda x: jc.lstm(x, weights, implementation="fused")[0].sum()
    inference, training = lower_for_cuda(run, x), lower_for_cuda(jax.grad(run), x)
    carries = "x16x2xi16>"
    forward, backward = kernels_in(training)
    assert kernels_in(inference) == [forward] and carries not in inference
    assert "BackwardSweep" in backward and carries in training
    assert "stablehlo.while" not in training
