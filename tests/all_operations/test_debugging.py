"""JAX's debugging tools raise no false alarm on clean input, and a true one on a NaN. CPU devices play the GPU."""

import contextlib

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.experimental import checkify

import jax_cudnn as jc
from all_operations.operations import ALL, arguments, expected, function, train
from jax_cudnn._core import numerics
from support import assert_close
from support.stand_in import cpu_as_gpu, quick_compiles

NAMES = ["conv_transpose", "divisive_normalization", "local_response_normalization"]
PAIRS = [(name, implementation) for name in NAMES for implementation in (*ALL, None)]
PAIRS += [("scan", "fused"), ("scan", None)]
MODES = ["eager", "jit", "disable_jit"]


@pytest.fixture(scope="module", autouse=True)
def machine():
    with cpu_as_gpu(), quick_compiles():
        yield


def run(mode, fn, *args):
    with jax.disable_jit() if mode == "disable_jit" else contextlib.nullcontext():
        return (jax.jit(fn) if mode == "jit" else fn)(*args)


@pytest.mark.parametrize("mode", MODES)
@pytest.mark.parametrize("name, implementation", PAIRS)
def test_debug_nans_and_infs_pass_clean_input(name, implementation, mode):
    fn, args = function(name, implementation), arguments(name)
    with jax.debug_nans(True), jax.debug_infs(True):
        value, trained = run(mode, fn, *args), run(mode, train(fn), *args)
    assert_close((value, trained), (expected(name)(*args)[0], expected(name)(*args)), 2e-5)


@pytest.mark.parametrize("name, implementation", PAIRS)
def test_checkify_passes_clean_input(name, implementation):
    fn, args = function(name, implementation), arguments(name)
    both = lambda *args: (fn(*args), train(fn)(*args))
    error, actual = jax.jit(checkify.checkify(both, checkify.float_checks))(*args)
    assert error.get() is None
    assert_close(actual, (expected(name)(*args)[0], expected(name)(*args)), 2e-5)


@pytest.mark.parametrize("mode", MODES)
@pytest.mark.parametrize("name, implementation", [(NAMES[0], None), (NAMES[2], "fused"), (NAMES[2], "xla")])
def test_a_true_nan_raises(name, implementation, mode):
    fn, (weights, x, _) = function(name, implementation), arguments(name)
    poisoned = np.full_like(x, np.nan)
    backward = lambda x, cotangent: jax.vjp(lambda x: fn(weights, x, None), x)[1](cotangent)
    cotangent = np.full_like(expected(name)(weights, x, None)[0], np.nan)
    with jax.debug_nans(True):
        for call, *args in [
            (fn, weights, poisoned, None),
            (train(fn), weights, poisoned, None),
            (backward, x, cotangent),
        ]:
            with pytest.raises(FloatingPointError, match="nan"):
                run(mode, call, *args)


@pytest.mark.parametrize("flag, value, kind", [(jax.debug_nans, np.inf, "nan"), (jax.debug_infs, -10.0, "inf")])
def test_the_alarm_names_the_kernel(flag, value, kind):
    x, kernel = jnp.array([[[0.0, 1e38]]]), jnp.array([[[value, 10.0]]])
    with flag(True), pytest.raises(FloatingPointError, match=rf"\({kind}\) encountered in jax_cudnn_conv_fused"):
        jc.conv_transpose(x, kernel, implementation="fused")


@pytest.mark.parametrize("dtype", ["float16", "bfloat16", "float32"])
def test_spoil_makes_a_nan_only_for_a_bad_row(dtype):
    x, none = jnp.full((2, 3), 0.3, dtype), jnp.array([False, False])
    both = lambda bad: (numerics.spoil(x, bad), jax.grad(lambda x: numerics.spoil(x, bad).sum())(x))
    for mode in MODES:
        with jax.debug_nans(True), jax.debug_infs(True):
            assert_close(run(mode, both, none), (x, jnp.ones_like(x)), 0)
        for a in run(mode, both, jnp.array([False, True])):
            assert jnp.isnan(a).tolist() == [[False] * 3, [True] * 3]
    assert checkify.checkify(both, checkify.float_checks)(none)[0].get() is None
