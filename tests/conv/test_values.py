"""Values and gradients of the convolution data gradient, in every implementation."""

import os
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from jax import lax

import jax_cudnn as jc
from conv.problems import TF32_TOLERANCE, TOLERANCES, check, check_random_problem, with_gradients
from support import assert_close, bits, implementations
from support.gpus import H100, planning_for


def signal(*values):
    return np.array(values, np.float32).reshape(1, -1, 1)


def taps(*values):
    return np.array(values, np.float32).reshape(-1, 1, 1)


@implementations()
@pytest.mark.parametrize(
    ("options", "expected"),
    [
        ({}, [1, 10, 102, 20, 203, 30, 300]),
        ({"flip": True}, [100, 10, 201, 20, 302, 30, 3]),
        ({"padding": 1, "output_padding": 1}, [10, 102, 20, 203, 30, 300]),
        ({"padding": "SAME"}, [1, 10, 102, 20, 203, 30]),
        ({"dilation": 2, "padding": [(1, 2)]}, [0, 12, 0, 123, 0, 230]),
        ({"padding": [(-1, -2)]}, [0, 1, 10, 102, 20, 203, 30, 300, 0, 0]),
        ({"padding": [(8, -3)]}, [0, 0]),
    ],
    ids=["plain", "flip", "output_padding", "same", "dilation", "negative_padding", "only_padding"],
)
def test_worked_examples(implementation, options, expected):
    y = jc.conv_transpose(signal(1, 2, 3), taps(1, 10, 100), strides=2, implementation=implementation, **options)
    np.testing.assert_array_equal(y, signal(*expected))


@implementations()
def test_worked_gradients(implementation):
    fn = partial(jc.conv_transpose, strides=2, implementation=implementation)
    _, dx, dkernel = with_gradients(fn)(signal(1, 2, 3), taps(1, 10, 100), signal(*[1] * 7))
    np.testing.assert_array_equal(dx, signal(111, 111, 111))
    np.testing.assert_array_equal(dkernel, taps(6, 6, 6))


@implementations()
def test_gaps_and_tail_are_written(implementation):
    fn = partial(jc.conv_data_grad, signal(1, 2, 3), taps(1, 10), strides=3, implementation=implementation)
    np.testing.assert_array_equal(fn((10,)), signal(1, 10, 0, 2, 20, 0, 3, 30, 0, 0))
    with pytest.raises(ValueError, match=r"maps 11 to 4, where dy has 3; expected one of \[8, 9, 10\]"):
        fn((11,))


@implementations()
def test_groups_are_consecutive(implementation):
    x, kernel = np.arange(1.0, 5).reshape(1, 1, 4), np.arange(1.0, 9).reshape(1, 2, 4)
    y = jc.conv_transpose(x, kernel, strides=2, groups=2, implementation=implementation)
    np.testing.assert_array_equal(y, [[[5, 17, 25, 53]]])


@implementations()
def test_arrayfire_vectors(implementation, published):
    cases = [case for name, case in published.items() if name.startswith("arrayfire_")]
    assert cases
    for options, arrays in cases:
        x, kernel, y = (arrays[name].astype(np.float32) for name in ("signal", "filter", "output"))
        options = options | {"flip": True, "channels_first": True, "precision": "highest"}
        dx = jc.conv_data_grad(np.ones_like(y), kernel, x.shape[2:], implementation=implementation, **options)
        np.testing.assert_allclose(dx, arrays["data_grad"], rtol=1e-4, atol=1e-4)


@implementations()
@pytest.mark.parametrize("seed", range(20))
def test_random_problems(implementation, seed):
    assert check_random_problem(seed, implementation)


@implementations("xla")
@pytest.mark.parametrize("padding", [(-2, 2), (2, -2), (6, -1)])
def test_padding_beyond_the_window(implementation, rng, padding):
    fn = partial(jc.conv_transpose, strides=3, padding=[padding], precision="highest", implementation=implementation)
    sizes = {"batch": 3, "out": (51,), "size": (155 - sum(padding),), "window": (5,), "channels": 136, "features": 3}
    check(fn, rng, dtype="float32", tolerance=1e-5, strides=(3,), low=padding[:1], dilation=(1,), **sizes)


# Between them, these take each tile shape, store width and element size of the fused kernels.
@implementations("fused", "cudnn", None)
@pytest.mark.parametrize(
    ("out", "window", "stride", "padding", "channels", "features", "groups", "dtype"),
    [
        ((19, 21), 7, 2, 3, 3, 64, 1, "bfloat16"),
        ((9, 10), 16, 8, 4, 21, 21, 1, "float16"),
        ((5, 6, 9), 2, 2, 0, 16, 40, 1, "bfloat16"),
        ((5, 6, 9), 4, 2, 1, 1, 24, 1, "float32"),
        ((70,), 16, 8, 4, 16, 20, 2, "float32"),
        ((33,), 11, 1, 2, 6, 8, 1, "float16"),
        ((11, 12), 3, 2, 1, 24, 24, 24, "bfloat16"),
        ((11, 12), 5, 1, 2, 6, 6, 6, "float64"),
        ((41, 37), 4, 2, 1, 264, 72, 1, "bfloat16"),
        ((50, 51), 3, 2, 1, 128, 136, 1, "float16"),
        ((7, 6), 3, 1, 1, 144, 80, 2, "bfloat16"),
        ((12, 13, 14), 2, 3, 0, 40, 36, 1, "float16"),
        ((1500,), 16, 8, 4, 132, 36, 1, "float32"),
        ((9, 10), 3, 2, 0, 108, 51, 3, "float32"),
    ],
)
def test_typical_layers(implementation, rng, out, window, stride, padding, channels, features, groups, dtype):
    rank, size = len(out), [(n - 1) * stride + window - 2 * padding for n in out]
    fn = partial(jc.conv_transpose, strides=stride, padding=padding, groups=groups, implementation=implementation)
    sizes = {"batch": 3, "out": out, "size": size, "window": [window] * rank, "channels": channels}
    options = {"strides": [stride] * rank, "low": [padding] * rank, "dilation": [1] * rank, "groups": groups}
    tolerance = TF32_TOLERANCE if dtype == "float32" else TOLERANCES[dtype]
    check(fn, rng, features=features, dtype=dtype, tolerance=tolerance, **sizes, **options)


@implementations()
@settings(max_examples=8)
@given(data=st.data())
def test_is_the_adjoint_of_the_convolution(implementation, data):
    draw = lambda low, high: [data.draw(st.integers(low, high)) for _ in range(rank)]
    rank, groups = data.draw(st.integers(1, 3)), data.draw(st.integers(1, 3))
    size, window, strides, dilation = draw(7, 10), draw(1, 3), draw(1, 4), draw(1, 2)
    padding = data.draw(st.sampled_from([list(zip(draw(-1, 3), draw(-1, 3))), "SAME", "VALID"]))
    rng = np.random.default_rng(0)
    x = rng.standard_normal((2, 2 * groups, *size), np.float32)
    kernel = rng.standard_normal((3 * groups, 2, *window), np.float32)
    y = np.asarray(lax.conv_general_dilated(x, kernel, strides, padding, None, dilation, None, groups, 1, "highest"))
    dy = rng.standard_normal(y.shape, np.float32)
    options = {"strides": strides, "padding": padding, "dilation": dilation, "groups": groups, "channels_first": True}
    dx = jc.conv_data_grad(dy, kernel, size, precision="highest", implementation=implementation, **options)
    assert abs(np.vdot(y, dy) - np.vdot(x, dx)) < 1e-5 * np.linalg.norm(y) * np.linalg.norm(dy)


@implementations()
@pytest.mark.parametrize(
    ("size", "window", "strides", "padding", "output_padding", "groups", "dilation"),
    [
        ((9,), (4,), (2,), (1,), (2,), 1, (3,)),
        ((5, 6), (3, 2), (2, 3), (1, 0), (1, 2), 2, (1, 2)),
        ((3, 4, 5), (2, 3, 3), (2, 1, 2), (0, 1, 2), (1, 0, 0), 1, (1, 1, 2)),
    ],
)
def test_agrees_with_pytorch(
    implementation, rng, x64, size, window, strides, padding, output_padding, groups, dilation
):
    torch = pytest.importorskip("torch")
    x, kernel = rng.normal(size=(2, 4, *size)), rng.normal(size=(4, 3, *window))
    inputs = [torch.tensor(a, requires_grad=True) for a in (x, kernel)]
    options = {"padding": padding, "output_padding": output_padding, "groups": groups, "dilation": dilation}
    y = getattr(torch, f"conv_transpose{len(size)}d")(*inputs, stride=strides, **options)
    cotangent = rng.normal(size=y.shape)
    expected = [t.detach().numpy() for t in (y, *torch.autograd.grad(y, inputs, torch.tensor(cotangent)))]
    fn = partial(jc.conv_transpose, strides=strides, channels_first=True, implementation=implementation, **options)
    assert_close(with_gradients(fn)(x, kernel, cotangent), expected, 1e-12)


@implementations()
def test_default_matmul_precision_rules_out_tf32(implementation, rng):
    fn = partial(jc.conv_transpose, strides=2, padding=1, implementation=implementation)
    sizes = {"batch": 4, "out": (16, 16), "size": (32, 32), "window": (4, 4), "channels": 32, "features": 64}
    with jax.default_matmul_precision("highest"):
        check(fn, rng, dtype="float32", tolerance=3e-6, strides=(2, 2), low=(1, 1), dilation=(1, 1), **sizes)


@implementations()
@pytest.mark.parametrize("dtype", ["float16", "bfloat16"])
def test_sums_are_kept_in_float32(implementation, dtype):
    x, kernel = np.ones((1, 1, 4096), jnp.dtype(dtype)), np.ones((1, 1, 4096), jnp.dtype(dtype))
    assert jc.conv_transpose(x, kernel, implementation=implementation).item() == 4096


@implementations()
@pytest.mark.parametrize(
    ("x", "kernel", "expected"),
    [
        ((0, 3, 2), (3, 4, 2), (0, 7, 4)),
        ((2, 0, 2), (3, 4, 2), (2, 1, 4)),
        ((2, 0, 2), (1, 4, 2), (2, 0, 4)),
        ((2, 3, 0), (3, 4, 0), (2, 7, 4)),
        ((2, 3, 2), (3, 0, 2), (2, 7, 0)),
    ],
)
def test_empty_axes(implementation, x, kernel, expected):
    fn = partial(jc.conv_transpose, strides=2, implementation=implementation)
    results = with_gradients(fn)(*(np.full(shape, np.nan, np.float32) for shape in (x, kernel, expected)))
    for result, shape in zip(results, (expected, x, kernel)):
        np.testing.assert_array_equal(result, np.zeros(shape, np.float32), strict=True)


def test_mixed_dtypes_promote():
    x, kernel = signal(1, 2).astype(jnp.bfloat16), taps(1, 10)
    y, dx, dkernel = with_gradients(jc.conv_transpose)(x, kernel, signal(1, 1, 1))
    assert (y.dtype, dx.dtype, dkernel.dtype) == (jnp.float32, jnp.bfloat16, jnp.float32)
    np.testing.assert_array_equal(y, signal(1, 12, 20))


@implementations("fused", "cudnn")
def test_threads_and_repeats_get_the_same_bits(implementation, rng):
    shapes = (16, 24, 24, 48), (3, 3, 40, 48), (16, 49, 49, 40)
    arrays = [rng.standard_normal(shape, np.float32) for shape in shapes]
    run = with_gradients(partial(jc.conv_transpose, strides=2, implementation=implementation)).lower(*arrays).compile()
    with ThreadPoolExecutor(4) as pool:
        assert len(set(pool.map(lambda _: bits(run(*arrays)), range(12)))) == 1


@pytest.mark.gpu
def test_processes_get_the_same_bits_without_timing():
    script = """
import hashlib, jax, numpy as np, jax_cudnn as jc
x, kernel = (np.random.default_rng(0).standard_normal(s, np.float32) for s in [(16, 24, 24, 48), (3, 3, 40, 48)])
loss = lambda x, kernel: (jc.conv_transpose(x, kernel, strides=2, implementation="cudnn") ** 2).sum()
print([hashlib.sha256(np.asarray(a)).hexdigest() for a in jax.jit(jax.grad(loss, (0, 1)))(x, kernel)])
"""
    environment = os.environ | {"JAX_CUDNN_AUTOTUNE": "0"}
    first, second = (subprocess.check_output([sys.executable, "-P", "-c", script], env=environment) for _ in range(2))
    assert first == second and first.startswith(b"['")


@pytest.mark.gpu
@pytest.mark.parametrize(
    ("implementation", "batch", "features"), [("cudnn", 4, 8), ("fused", 4, 8), ("fused", 4, 1), (None, 1, 8)]
)
def test_more_than_2_to_the_31_elements(implementation, batch, features):
    out, window, channels = (8200 // batch, 8192), 2, 8
    kernel = np.arange(window * window * channels).reshape(window, window, channels, 1) % 7 + np.zeros(features)

    @jax.jit
    def mistakes(kernel):
        def pattern(shape, scale):
            n, i, j = (lax.broadcasted_iota(jnp.int32, shape, axis) for axis in range(3))
            return (n + i // scale * 2 + j // scale) % 3

        x = pattern((batch, *out, features), 1).astype(kernel.dtype)
        y = jc.conv_transpose(x, kernel, strides=window, implementation=implementation)
        assert y.size > 2**31
        i, j, c = (lax.broadcasted_iota(jnp.int32, y.shape, axis) for axis in (1, 2, 3))
        expected = pattern(y.shape, window) * features * (((i % window * window + j % window) * channels + c) % 7)
        return (y.astype(jnp.int32) != expected).any()

    assert not mistakes(kernel.astype(jnp.bfloat16))


@pytest.mark.extension
@pytest.mark.parametrize(
    ("channels", "stride", "dilation", "expected"),
    [
        (3, 2, 5, "fused"),
        (3, 2, 15, "cudnn"),
        (16, 2, 3, "fused"),
        (16, 2, 5, "cudnn"),
        (100, 2, 2, "fused"),
        (100, 2, 7, "cudnn"),
        (100, 1, 7, "fused"),
        (100, 2, 1, "fused"),
    ],
)
def test_the_default_keeps_strided_dilated_layers_from_plain_jax(channels, stride, dilation, expected):
    shapes = [jax.ShapeDtypeStruct(shape, jnp.bfloat16) for shape in ((16, 64, 64, 64), (3, 3, channels, 64))]
    fn = partial(jc.conv_transpose, strides=stride, dilation=dilation)
    with planning_for(H100):
        assert jc.explain(fn, *shapes, platform="cuda")[0].split()[1] == expected
