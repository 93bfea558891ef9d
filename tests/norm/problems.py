"""Random normalization problems, checked against the oracle."""

import jax
import jax.numpy as jnp
import numpy as np

import jax_cudnn as jc
from norm import oracle
from support import assert_close

TOLERANCES = {"float64": 1e-11, "float32": 1e-5, "float16": 1e-3, "bfloat16": 8e-3}


def normalize(x, means, *, across_channels=False, **options):
    if across_channels:
        return jc.local_response_normalization(x, **options)
    return jc.divisive_normalization(x, means, **options)


def value_and_gradients(x, means, dy, **options):
    """`y`, `dx` and `dmeans`, as the oracle returns them."""

    @jax.jit
    def run(x, means, dy):
        y, pullback = jax.vjp(lambda x, means: normalize(x, means, **options), x, means)
        return y, *pullback(dy)

    return run(x, means, dy)


def draw(rng, shape, dtype="float32", offset=0.0, spread=1.0):
    """`x`, `means` and `dy`."""
    x, means, dy = rng.normal(size=(3, *shape))
    return [a.astype(jnp.dtype(dtype)) for a in (offset + spread * x, offset + spread * means / 2, dy)]


def compare(x, means, dy, implementation, **options):
    """Asserts that the value and the gradients have `x`'s dtype and match the oracle's."""
    with jax.enable_x64(x.dtype == np.float64):
        actual = value_and_gradients(x, means, dy, implementation=implementation, **options)
    assert all(a.dtype == x.dtype for a in jax.tree.leaves(actual))
    assert_close(actual, oracle.normalize(x, means, dy, **options), TOLERANCES[x.dtype.name])


def compare_learned(x, means, dy, constants, implementation, **options):
    """The same with traced `constants`, and their gradients too."""

    @jax.jit
    def run(x, means, constants):
        fn = lambda x, means, constants: normalize(x, means, implementation=implementation, **options | constants)
        y, pullback = jax.vjp(fn, x, means, constants)
        return y, *pullback(dy)

    with jax.enable_x64(x.dtype == np.float64):
        *actual, d_constants = run(x, means, constants)
    *expected, all_constants = oracle.with_constants(x, means, dy, **options | constants)
    assert all(a.dtype == x.dtype for a in jax.tree.leaves((actual, d_constants)))
    assert_close(actual[:2], expected[:2], TOLERANCES[x.dtype.name])
    # Rounding is relative to the terms, and a sum over the array may cancel to far less.
    sums = actual[2], d_constants
    assert_close(sums, (expected[2], {name: all_constants[name] for name in constants}), 30 * TOLERANCES[x.dtype.name])


def check_random_options(seed, implementation):
    """Checks one problem with weights, sizes for each axis, `renormalize`, broadcast means and learned constants."""
    rng = np.random.default_rng([seed, 1])
    pick = lambda *choices: choices[rng.integers(len(choices))]
    rank, channels, channels_first = pick(1, 2, 2, 3), pick(1, 2, 5), pick(False, True)
    spatial = [int(n) for n in rng.integers(1, (80, 30, 8)[rank - 1], rank)]
    shape = [pick(1, 3), *([channels, *spatial] if channels_first else [*spatial, channels])]
    sizes = tuple(pick(1, 2, 3, 4, 5, 9, 40) for _ in range(rank))
    weights = tuple(rng.random(n) * (rng.permutation(n) != 1) for n in sizes)  # With a zero among them.
    options = pick({"size": sizes}, {"window": weights}, {"window": weights[0]}) | {"renormalize": pick(False, True)}
    options = pick(options, options, options, {"across_channels": True, "size": sizes[0]})
    dtype = jnp.dtype(pick("float32", "float32", "float64", "bfloat16"))
    has_means = "across_channels" not in options and pick(False, True, True)
    x, means, dy = draw(rng, shape, dtype, offset=pick(0, 1e4) if has_means and dtype.itemsize > 2 else 0)
    means = means[tuple(pick(slice(None), slice(1)) for _ in shape)][(0,) * pick(0, 0, 1, len(shape) - 1)]
    constants = {}
    for name in ("alpha", "beta", "k"):
        if (like := pick(None, (), (channels,))) is None:
            options[name] = rng.uniform(0.3, 1.3)
        else:
            constants[name] = rng.uniform(0.3, 1.3, like).astype(dtype)
    options["channels_first"] = channels_first
    try:
        compare_learned(x, means if has_means else None, dy, constants, implementation, **options)
    except AssertionError as error:
        raise AssertionError(f"{seed=} {shape=} {dtype=} {has_means=} {constants=} {options}: {error}") from error


def check_random_problem(seed, implementation):
    """Checks one problem. Returns False if cuDNN refused it, as its documented limits say it must."""
    if implementation != "cudnn" and seed % 3 == 2:
        check_random_options(seed, implementation)
        return True
    rng = np.random.default_rng(seed)
    pick = lambda *choices: choices[rng.integers(len(choices))]
    rank = pick(1, 2, 2, 3)
    spatial = [int(rng.integers(1, pick(6, (700, 70, 16)[rank - 1]))) for _ in range(rank)]
    channels, channels_first = pick(1, 2, 3, 8, 21, 40), pick(False, True)
    shape = [pick(1, 2, 3), *([channels, *spatial] if channels_first else [*spatial, channels])]
    if rng.random() < 0.05:
        shape[rng.integers(len(shape))] = 0
    options = {
        "across_channels": pick(False, False, True),
        "size": pick(*range(1, 11), 5, 9, 13, 16, 17, 24),
        "alpha": pick(1e-4, 0.3, 2.0),
        "beta": pick(0.75, 0.75, 0.5, 1.0, 1.3, -0.25),
        "k": pick(2.0, 1.0, 0.5),
        "channels_first": channels_first,
    }
    dtype = pick("float32", "float32", "float32", "float16", "bfloat16", "float64")
    has_means = not options["across_channels"] and pick(False, True, True)
    offset = pick(0, 0, 1e4) if has_means and "16" not in dtype else 0
    x, means, dy = draw(rng, shape, dtype, offset)
    if dtype == "float16":  # Keeps the gradient in the means above float16's subnormals.
        options["alpha"] = max(options["alpha"], 0.3)
        dy = dy * np.float16(64)
    try:
        compare(x, means if has_means else None, dy, implementation, **options)
    except NotImplementedError:
        if implementation == "cudnn" and (options["size"] > 16 or options["beta"] < 0.01):
            return False
        raise
    except AssertionError as error:
        raise AssertionError(f"{seed=} {shape=} {dtype=} {has_means=} {offset=} {options}: {error}") from error
    return True
