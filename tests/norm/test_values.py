"""Values and gradients of both normalizations, and their argument checks."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import jax_cudnn as jc
from norm import oracle
from norm.problems import check_random_problem, compare, draw, value_and_gradients
from support import assert_close, implementations

UNIT = {"alpha": 1.0, "beta": 1.0, "k": 1.0}
STRONG = {"alpha": 2.0, "beta": 0.75, "k": 0.5}  # The window's sum dominates, so an error in it shows.


def line(*values):
    return np.float32(values).reshape(1, -1, 1)


def assert_values(actual, expected, tolerance=1e-5):
    np.testing.assert_allclose(np.ravel(actual).astype(np.float64), expected, rtol=tolerance, atol=1e-5)


@implementations()
def test_subtracts_the_centers_mean_and_skips_places_outside(implementation):
    x, means = line(1, 2, 3, 4), line(2, 0, 1, 3)
    y, dx, dmeans = value_and_gradients(x, means, np.ones_like(x), size=3, **UNIT, implementation=implementation)
    assert_values(y, [0.75, 0.352941, 0.529412, 3])
    assert_values(dx, [1.083478, 0.031142, -0.072664, -0.936851])
    assert_values(dmeans, [-0.375, 0.249135, 0.373702, 1.5])


@implementations()
def test_an_even_window_reaches_ahead(implementation):
    y = jc.divisive_normalization(line(1, 2, 3, 4).reshape(1, 2, 2, 1), size=2, **UNIT, implementation=implementation)
    assert_values(y, [0.117647, 0.333333, 0.413793, 0.8])


@implementations()
def test_a_large_offset_does_not_cancel(implementation):
    x = line(10001, 10002, 10003, 10004)
    y = jc.divisive_normalization(x, x, size=3, **UNIT, implementation=implementation)
    assert_values(y, [7500.75, 6001.2, 6001.8, 7503])


@implementations()
def test_an_even_window_of_channels_reaches_ahead(implementation):
    x = np.float32([[[1, 2, 3, 4]]])
    y = jc.local_response_normalization(x, size=2, alpha=2.0, beta=1.0, k=1.0, implementation=implementation)
    assert_values(y, [0.166667, 0.142857, 0.115385, 0.235294])


@implementations()
def test_float16_squares_do_not_overflow(implementation, rng):
    y = jc.local_response_normalization(np.float16([[[100, 200, 300, 400]]]), implementation=implementation)
    assert y.dtype == np.float16
    assert_values(y, [30.836784, 42.044821, 63.067231, 85.701622], 1e-3)
    compare(*draw(rng, (2, 9, 8, 3), "float16", spread=1000), implementation)


def test_the_oracle_matches_finite_differences(rng):
    (x, means, dy), (vx, vmeans, _) = draw(rng, (2, 5, 4, 2), "float64"), draw(rng, (2, 5, 4, 2), "float64")
    loss = lambda h: np.vdot(dy, oracle.normalize(x + h * vx, means + h * vmeans, dy, size=4, **STRONG)[0])
    _, dx, dmeans = oracle.normalize(x, means, dy, size=4, **STRONG)
    assert (loss(1e-6) - loss(-1e-6)) / 2e-6 == pytest.approx(np.vdot(dx, vx) + np.vdot(dmeans, vmeans), rel=1e-7)


@implementations()
@pytest.mark.parametrize(
    ("shape", "size"), [((2, 40, 3), 6), ((2, 13, 11, 3), 9), ((1, 6, 7, 5, 2), 4), ((1, 5, 6, 7, 2), 3)]
)
def test_gradients_survive_a_large_offset(implementation, shape, size, rng):
    compare(*draw(rng, shape, offset=1e5), implementation, size=size, **STRONG)


@implementations()
@pytest.mark.parametrize("offset", [1e8, -1e8])
def test_float64_survives_a_large_offset(implementation, offset, rng):
    x, means, dy = draw(rng, (2, 12, 3), "float64", offset)
    x[0, :, 0], x[0, :, 1] = offset, 0  # Two flat channels.
    compare(x, means, dy, implementation, **STRONG)


@implementations()
@pytest.mark.parametrize("size", [6, 9, 16])
def test_an_outlier_costs_its_neighbors_no_digits(implementation, size, rng):
    x, means, dy = draw(rng, (1, 30, 30, 4))
    x[0, range(12, 16), 15, range(4)] = 1e6  # The kernels take four rows at a time.
    y = jc.divisive_normalization(x, means, size=size, **STRONG, implementation=implementation)
    np.testing.assert_allclose(y, oracle.normalize(x, means, dy, size=size, **STRONG)[0], rtol=1e-5)


@implementations("xla", "fused")
@pytest.mark.parametrize("size", range(1, 19))
def test_each_size_of_window(implementation, size, rng):
    """The kernels sum each size in its own way. The rows vary too, as they are finished four at a time."""
    compare(*draw(rng, (1, 21 + size // 2 % 4, 19, 2), offset=1e4), implementation, size=size, **STRONG)


@implementations("xla", "fused")
@pytest.mark.parametrize("size", [4, 19])
def test_nan_spreads_no_further_than_the_window(implementation, size, rng):
    x, means, dy = draw(rng, (2, 45, 45, 2))
    x[0, 2, 3, 1] = means[1, 44, 40, 0] = np.nan
    actual = value_and_gradients(x, means, dy, size=size, **STRONG, implementation=implementation)
    for a, e in zip(actual, oracle.normalize(x, means, dy, size=size, **STRONG), strict=True):
        np.testing.assert_allclose(a, e, rtol=1e-4, atol=1e-5, equal_nan=True)


@implementations("xla", "fused")
@pytest.mark.parametrize(
    "options",
    [{"size": 10**12, "alpha": 1e24}, {"k": 0.0, "alpha": 1.0}, {"alpha": 0.0}, {"beta": 0.0}, {"size": 1}],
    ids=str,
)
def test_extreme_options(implementation, options, rng):
    compare(*draw(rng, (2, 5, 6, 3)), implementation, **options)


@implementations("fused")
@pytest.mark.parametrize(
    ("shape", "size", "dtype"),
    [
        ((3, 61, 203, 3), 9, "float32"),
        ((2, 37, 150, 70), 5, "float32"),
        ((1, 300, 1100, 1), 2, "bfloat16"),
        ((2, 50, 140, 3), 11, "float32"),
        ((24, 200, 200, 1), 4, "float32"),
        ((2, 30, 60, 8), 10, "float32"),
        ((2, 50, 90, 19), 16, "float32"),
        ((2, 50, 41, 5), 18, "float32"),
        ((700, 5, 3, 2), 7, "float16"),
        ((3, 5000, 2), 49, "float32"),
        ((3, 500, 2), 50, "bfloat16"),
        ((2, 333, 77), 11, "float32"),
        ((2, 17, 31, 29, 9), 3, "float32"),
        ((1, 11, 27, 26, 2), 7, "float32"),
        ((1, 11, 10, 12, 2), 8, "float32"),
        ((2, 9, 14, 12, 3), 4, "float64"),
    ],
)
def test_across_the_edges_of_tiles(implementation, shape, size, dtype, rng):
    compare(*draw(rng, shape, dtype), implementation, size=size, **STRONG)


@pytest.mark.parametrize("size", [2, 9, 19], ids=["short", "with shared rows", "by axis"])
def test_each_kind_of_kernel(kernels, size, rng):
    compare(*draw(rng, (1, 21, 19, 2), offset=1e4), "fused", size=size, renormalize=size != 9, **STRONG)


@implementations()
@pytest.mark.parametrize("channels_first", [False, True])
@pytest.mark.parametrize("size", [4, 5])
def test_local_response(implementation, channels_first, size, rng):
    x, _, dy = draw(rng, (2, 11, 6, 13))
    compare(x, None, dy, implementation, across_channels=True, channels_first=channels_first, size=size, **STRONG)


@implementations("cudnn", "fused")
@pytest.mark.parametrize("across_channels", [False, True])
def test_a_batch_longer_than_a_grid_axis(implementation, across_channels, rng):
    x, _, dy = draw(rng, (70000, 3, 2))
    compare(x, None, dy, implementation, across_channels=across_channels, size=3, **STRONG)


@implementations()
@given(st.integers(0, 2**32 - 1))
def test_random_problems(implementation, seed):
    check_random_problem(seed, implementation)


@implementations()
@pytest.mark.parametrize("shape", [(0, 4, 3), (2, 0, 4, 3), (2, 4, 0)])
def test_empty_axes(implementation, shape, rng):
    assert [a.shape for a in value_and_gradients(*draw(rng, shape), implementation=implementation)] == [shape] * 3


@implementations()
def test_mixed_types_promote(implementation, rng):
    x, means, dy = draw(rng, (2, 7, 3))
    x = x.astype(jnp.bfloat16)
    y, dx, dmeans = value_and_gradients(x, means, dy, **STRONG, implementation=implementation)
    assert (y.dtype, dx.dtype, dmeans.dtype) == (jnp.float32, jnp.bfloat16, jnp.float32)
    assert_close((y, dmeans), oracle.normalize(x, means, dy, **STRONG)[::2], 1e-5)


@implementations("cudnn", "fused")
def test_every_run_gives_the_same_bits(implementation, rng):
    arrays = draw(rng, (3, 40, 50, 8))
    runs = [value_and_gradients(*arrays, **STRONG, implementation=implementation) for _ in range(2)]
    jax.tree.map(np.testing.assert_array_equal, *runs)


@pytest.mark.parametrize("function", [jc.divisive_normalization, jc.local_response_normalization])
@pytest.mark.parametrize(
    ("arguments", "error", "message"),
    [
        ({"size": 0}, ValueError, "size is 0; expected at least 1"),
        ({"size": 2.5}, TypeError, "size is 2.5"),
        ({"k": -1.0}, ValueError, "k is -1.0.*negative"),
        ({"alpha": -1e-4}, ValueError, "alpha is -0.0001.*negative"),
        ({"alpha": 0, "k": 0}, ValueError, "both 0"),
        ({"beta": float("nan")}, ValueError, "beta is nan; expected a finite"),
        ({"alpha": 1e41}, ValueError, "alpha times a weight of the window is .*; expected .* range of float32"),
        ({"beta": -1e39}, ValueError, r"beta is -1e\+39; expected .* range of float32"),
        ({"k": 1e39}, ValueError, r"k is 1e\+39; expected .* range of float32"),
        ({"alpha": 10**400}, ValueError, "alpha is too large; expected .* range of float64"),
        ({"k": "2"}, TypeError, "k is '2'"),
        ({"channels_first": "yes"}, TypeError, "channels_first is 'yes'"),
        ({"implementation": "fast"}, ValueError, "implementation is 'fast'"),
        ({"x": np.ones((4, 3))}, ValueError, r"x has shape \(4, 3\), of rank 2; expected 3, 4 or 5"),
        ({"x": np.ones((1,) * 6)}, ValueError, "of rank 6"),
        ({"x": np.ones((1, 4, 3), np.uint8)}, TypeError, "x has dtype uint8"),
    ],
)
def test_bad_arguments(function, arguments, error, message):
    with pytest.raises(error, match=f"{function.__name__}: .*{message}"):
        function(**{"x": np.ones((1, 4, 3)), **arguments})


def test_float64_takes_constants_past_the_range_of_float32(x64):
    y = jc.divisive_normalization(np.ones((1, 4, 3), np.float32), np.zeros(3), beta=1.0, k=1e39, implementation="xla")
    np.testing.assert_allclose(y, 1e-39, 1e-12)


def test_bad_means():
    with pytest.raises(
        ValueError, match=r"means has shape \(1, 2, 3\); expected one that broadcasts to x's, \(1, 4, 3\)"
    ):
        jc.divisive_normalization(np.ones((1, 4, 3)), np.ones((1, 2, 3)))
    with pytest.raises(ValueError, match=r"means has shape \(2, 4, 3\)"):
        jc.divisive_normalization(np.ones((1, 4, 3)), np.ones((2, 4, 3)))
    with pytest.raises(TypeError, match="means has dtype int"):
        jc.divisive_normalization(np.ones((1, 4, 3)), np.ones((1, 4, 3), int))


@pytest.mark.parametrize(("option", "value"), [("size", 17), ("k", 1e-6), ("beta", 0.001)])
def test_cudnn_refuses_what_it_cannot_take(option, value):
    with pytest.raises(NotImplementedError, match=f"{option} is {value}, and cuDNN takes"):
        jc.divisive_normalization(np.ones((1, 4, 3)), implementation="cudnn", **{option: value})


@implementations()
@pytest.mark.parametrize(("spread", "options"), [(1e13, {}), (1e11, UNIT)])
@pytest.mark.parametrize("across_channels", [False, True])
def test_gradients_of_huge_values(implementation, spread, options, across_channels, rng):
    x, means, dy = draw(rng, (2, 12, 6), spread=spread)
    options = {"size": 5, "alpha": 1e-4, "beta": 0.75, "k": 2.0, "across_channels": across_channels} | options
    compare(x, None if across_channels else means, dy, implementation, **options)


@implementations("xla", "fused")
@pytest.mark.parametrize(("k", "beta", "slope"), [(1e-20, 1.0, 1e20), (0.0, 0.0, 1.0)])
def test_gradients_at_zero_with_hardly_any_offset(implementation, k, beta, slope):
    x = line(0, 0, 0)
    y, dx, _ = value_and_gradients(x, None, x + 1, k=k, beta=beta, implementation=implementation)
    assert_values([y, dx], [0] * 3 + [slope] * 3)
