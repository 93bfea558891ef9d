"""Each way in which "fused" can run a pass, on layers that its estimates would give to another."""

import dataclasses
import random
from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jax_cudnn as jc
from conv.problems import TF32_TOLERANCE, TOLERANCES, check, check_random_problem, with_gradients
from conv.test_plans import draw
from conv.ways import forcing, random_tiling
from jax_cudnn import _cuda as cuda
from jax_cudnn._conv.gather import contraction, launch, tiling
from support import assert_close, bits, kernels_in, lower_for_cuda, needs_ampere
from support.gpus import GPUS, H100, planning_for


def check_layer(rng, out, window, stride, padding, channels, features, dtype, channels_first, groups=1, dilation=1):
    rank, size = len(out), [(n - 1) * stride + dilation * (window - 1) + 1 - 2 * padding for n in out]
    layer = {"strides": stride, "padding": padding, "dilation": dilation, "groups": groups}
    fn = partial(jc.conv_transpose, channels_first=channels_first, implementation="fused", **layer)
    sizes = {"batch": 3, "out": out, "size": size, "window": [window] * rank, "channels": channels}
    options = {"strides": [stride] * rank, "low": [padding] * rank, "dilation": [dilation] * rank, "groups": groups}
    tolerance = TF32_TOLERANCE if dtype == "float32" else TOLERANCES[dtype]
    check(
        fn, rng, features=features, dtype=dtype, tolerance=tolerance, channels_first=channels_first, **sizes, **options
    )


LAYOUTS = pytest.mark.parametrize("channels_first", [False, True], ids=["channels_last", "channels_first"])


@needs_ampere
@pytest.mark.parametrize("seed", range(8))
def test_random_problems_in_the_gather_kernel(kernels, seed):
    assert check_random_problem(seed, "fused", ways=["gather"])


@needs_ampere
@pytest.mark.gpu
@pytest.mark.parametrize("seed", range(8, 48))
def test_more_random_problems_in_any_way(seed):
    assert check_random_problem(seed, "fused", ways=["gather"] if seed % 2 else [])


@needs_ampere
@LAYOUTS
@pytest.mark.parametrize(
    ("layer", "more"),
    [
        (((40,), 4, 2, 1, 16, 32, "float32"), {}),
        (((5, 8), 3, 1, 1, 16, 16, "bfloat16"), {"dilation": 2}),
        (((7, 9), 5, 2, 2, 3, 21, "float16"), {}),
        (((6, 7), 3, 2, 1, 5, 5, "float32"), {"groups": 5}),
    ],
    ids=["aligned", "dilated", "odd", "depthwise"],
)
def test_typical_layers_in_the_gather_kernel(kernels, rng, layer, more, channels_first):
    with forcing("gather", seed=channels_first) as taken:
        check_layer(rng, *layer, channels_first, **more)
    assert taken == {"gather"}


@needs_ampere
@LAYOUTS
@pytest.mark.parametrize("layer", [((9,), 16, 8, 4, 5, 24, "float32"), ((4, 5), 5, 2, 1, 3, 8, "bfloat16")])
def test_gradients_as_matrix_products(kernels, rng, layer, channels_first):
    with forcing("products", "gather") as taken:
        check_layer(rng, *layer, channels_first)
    assert taken == {"products", "gather"}


@pytest.mark.gpu
@LAYOUTS
@pytest.mark.parametrize(
    ("layer", "more"),
    [
        (((41, 37), 4, 2, 1, 264, 72, "bfloat16"), {}),
        (((19, 18), 5, 2, 2, 192, 192, "float32"), {}),
        (((300,), 16, 8, 4, 40, 136, "float16"), {}),
        (((5, 6, 7), 2, 2, 0, 36, 40, "float32"), {}),
        (((12, 13), 3, 3, 2, 144, 80, "bfloat16"), {"groups": 2, "dilation": 2}),
    ],
)
def test_both_passes_of_the_boxes_kernel(rng, layer, more, channels_first):
    """A GPU other than a Hopper runs them in other ways."""
    with forcing("boxes", "cudnn") as taken:
        check_layer(rng, *layer, channels_first, **more)
    assert ("boxes" in taken) == (cuda.target().capability == (9, 0))


@needs_ampere
@pytest.mark.gpu
@pytest.mark.parametrize(
    "layer",
    [
        ((19, 21), 7, 2, 3, 3, 64, "bfloat16"),
        ((9, 10), 16, 8, 4, 21, 21, "float16"),
        ((5, 6, 9), 4, 2, 1, 1, 24, "float32"),
        ((33,), 11, 1, 2, 6, 8, "float16"),
    ],
)
def test_the_phases_kernel(rng, layer):
    with forcing("phases", "cudnn") as taken:
        check_layer(rng, *layer, channels_first=False)
    assert taken == {"phases", "cudnn"}


@needs_ampere
@LAYOUTS
def test_a_nan_stays_in_its_row_of_the_batch(kernels, rng, channels_first):
    """Lines are copied with their neighbours, and a fragment's spare terms hold whatever lay there."""
    dy, kernel = rng.normal(size=(3, 5, 5)).astype(np.float16), rng.normal(size=(5, 5, 5)).astype(np.float16)
    fn = partial(jc.conv_transpose, padding=2, channels_first=channels_first)
    dy[0] = dy[2] = np.nan
    with forcing("gather"):
        result, gradient, _ = with_gradients(partial(fn, implementation="fused"))(dy, kernel, dy)
    expected = with_gradients(partial(fn, implementation="xla"))(dy[1:2], kernel, dy[1:2])
    assert_close((result[1:2], gradient[1:2]), expected[:2], 2e-3)


@pytest.mark.parametrize("name", ["H100", "A100", "RTX3090"])
def test_tilings_fit_the_shared_memory_that_they_were_granted(rng, name):
    gpu, choices, planned = GPUS[name], random.Random(0), 0
    for problem in (dataclasses.replace(draw(rng), channels_first=bool(i % 2)) for i in range(25)):
        passes = [make(problem, choices.random() < 0.5) for make in (contraction.data_grad, contraction.forward)]
        for described in [*passes, contraction.filter_grad(problem)] * problem.tensor_cores:
            if found := random_tiling(described, gpu, choices):
                taken = launch.plan(found.tiling).grid.shared_bytes + tiling.STATIC_BYTES
                assert taken <= found.tiling.shared_bytes <= gpu.shared_bytes_per_block
                planned += 1
    assert planned > 30


@pytest.mark.extension
@LAYOUTS
def test_a_vocoders_last_layer_trains_in_three_kernels_with_no_transpose(channels_first):
    shapes = (
        [(16, 64, 4096), (64, 32, 4), (16, 32, 8192)]
        if channels_first
        else [(16, 4096, 64), (4, 32, 64), (16, 8192, 32)]
    )
    fn = with_gradients(partial(jc.conv_transpose, strides=2, padding=1, channels_first=channels_first))
    with planning_for(H100):
        program = lower_for_cuda(fn, *(jax.ShapeDtypeStruct(shape, jnp.float32) for shape in shapes))
    assert len(kernels_in(program)) == 3 and "@jax_cudnn_conv" not in program
    assert "stablehlo.transpose" not in program or not channels_first


@pytest.mark.gpu
@pytest.mark.parametrize("features", [40, 21])
def test_cudnn_is_first_planned_while_a_graph_is_recorded(rng, features):
    """No other test has these sizes. cuDNN pads 21 features, in steps of their own."""
    shapes = (5, 23, 19, features), (3, 3, 24, features), (5, 47, 39, 24)
    arrays = [rng.standard_normal(shape, np.float32) for shape in shapes]
    program = lambda name: with_gradients(partial(jc.conv_transpose, strides=2, implementation=name)).lower(*arrays)
    recorded = program("cudnn").compile({"xla_gpu_graph_min_graph_size": 1})
    plain = program("cudnn").compile({"xla_gpu_graph_min_graph_size": 1000})
    first = recorded(*arrays)
    assert bits(first) == bits(recorded(*arrays)) == bits(plain(*arrays))
    assert_close(first, program("xla").compile()(*arrays), TF32_TOLERANCE)
