"""Draws a convolution problem, and checks an implementation's result and gradients against the oracle."""

import contextlib

import jax
import jax.numpy as jnp
import numpy as np

import jax_cudnn as jc
from conv.oracle import data_grad_and_pullback
from conv.ways import forcing
from support import assert_close

TOLERANCES = {"float16": 2e-3, "bfloat16": 1.5e-2, "float32": 1e-5, "float64": 1e-12}
TF32_TOLERANCE = 3e-3


def with_gradients(fn):
    """Jits `(data, kernel, cotangent) -> (result, both gradients)`."""

    def run(data, kernel, cotangent):
        result, pullback = jax.vjp(fn, data, kernel)
        return result, *pullback(cotangent)

    return jax.jit(run)


def check(fn, rng, *, batch, out, size, window, channels, features, dtype, tolerance, channels_first=False, **options):
    """Compares `fn(data, kernel)` with the oracle, which takes the `options`."""
    shapes = (
        (batch, *out, features),
        (*window, channels // options.get("groups", 1), features),
        (batch, *size, channels),
    )
    arrays = [rng.normal(size=shape).astype(jnp.dtype(dtype)) for shape in shapes]
    expected = data_grad_and_pullback(*arrays, **options)
    if channels_first:
        data, kernel = lambda a: np.moveaxis(a, -1, 1), lambda a: np.moveaxis(a, (-1, -2), (0, 1))
        arrays = data(arrays[0]), kernel(arrays[1]), data(arrays[2])
        expected = data(expected[0]), data(expected[1]), kernel(expected[2])
    with jax.enable_x64(dtype == "float64"):
        actual = with_gradients(fn)(*arrays)
    assert [a.dtype for a in actual] == [jnp.dtype(dtype)] * 3
    # Rounding is relative to the terms, and a lone sum may cancel to far less.
    assert_close(actual, expected, tolerance * (1 if min(e.size or 8 for e in expected) >= 8 else 30))


def _draw_axis(rng, longest, same, transposed):
    """Returns out, size, window, stride, dilation, (low, high) and output_padding."""
    while True:
        out = int(rng.integers(1, longest + 1)) if rng.random() < 0.97 else 0
        window, stride = int(rng.integers(1, 7 if longest > 6 else 4)), int(rng.choice([1, 1, 2, 2, 3, 4]))
        dilation = int(rng.choice([1, 1, 1, 2, 3, 4]))
        full = (out - 1) * stride + dilation * (window - 1) + 1
        if same:
            size = out * stride - (0 if transposed or not out else int(rng.integers(stride)))
            return out, size, window, stride, dilation, (max(full - size, 0) // 2, None), 0
        low, high = map(int, rng.integers(-2, 6, 2)) if rng.random() < 0.5 else [int(rng.integers(window))] * 2
        extra = int(rng.integers(max(stride, dilation) if transposed else stride))
        if (size := full - low - high + extra) >= 0:
            return out, size, window, stride, dilation, (low, high), extra


def check_random_problem(seed, implementation, ways=None):
    """Raises on a wrong result. Every implementation takes every problem drawn here, so it returns True.

    With a list of `ways` for `forcing`, the problem is one for tensor cores. Every third problem gets any way.
    """
    rng = np.random.default_rng(seed)
    rank, same, transposed = int(rng.integers(1, 4)), rng.random() < 0.2, rng.random() < 0.5
    axes = [_draw_axis(rng, (70, 19, 6)[rank - 1], same, transposed) for _ in range(rank)]
    out, size, window, strides, dilation, pairs, extras = zip(*axes)
    groups = int(rng.choice([1, 1, 1, 2, 3]))
    channels, features = int(rng.choice([1, 2, 3, 4, 8, 21, 32, 72, 136])), int(rng.choice([1, 3, 8, 16, 21, 40, 72]))
    if rng.random() < 0.15:
        groups, channels, features = int(rng.choice([2, 5, 8, 24])), 1, 1
    dtype = str(rng.choice([*TOLERANCES, "float32"]))
    precision = "highest" if rng.random() < 0.5 else None
    if ways is not None:
        dtype, precision = dtype.replace("float64", "bfloat16"), None
    is_forced = implementation == "fused" and (ways is not None or seed % 3 == 2)
    shared = {"strides": strides, "dilation": dilation, "groups": groups}
    shared |= {"flip": rng.random() < 0.5, "channels_first": rng.random() < 0.3}
    options = shared | {"padding": "SAME" if same else pairs, "precision": precision, "implementation": implementation}
    if transposed:
        fn = lambda x, kernel: jc.conv_transpose(x, kernel, output_padding=extras, **options)
    else:
        fn = lambda dy, kernel: jc.conv_data_grad(dy, kernel, size, **options)
    sizes = {"batch": int(rng.choice([0, 1, 2, 3], p=[0.03, 0.27, 0.4, 0.3])), "out": out, "size": size}
    sizes |= {"window": window, "channels": channels * groups, "features": features * groups, "dtype": dtype}
    tolerance = TF32_TOLERANCE if dtype == "float32" and not precision else TOLERANCES[dtype]
    try:
        with forcing(*ways or (), seed=seed) if is_forced else contextlib.nullcontext():
            check(fn, rng, tolerance=tolerance, low=[low for low, _ in pairs], **sizes, **shared)
    except Exception as error:
        error.add_note(f"seed {seed}: {sizes | options}")
        raise
    return True
