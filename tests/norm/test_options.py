"""Normalization with weighted windows, `renormalize`, broadcast means and constants that are arrays."""

import contextlib
from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import nnx
from jax.sharding import AxisType, NamedSharding
from jax.sharding import PartitionSpec as P

import jax_cudnn as jc
import simulator
from all_operations.operations import stack
from jax_cudnn import linen as our_linen
from jax_cudnn import nnx as our_nnx
from norm import oracle
from norm.problems import check_random_options, compare, compare_learned, draw, normalize
from support import assert_close, implementations, lower_for_cuda, stand_in

STRONG = {"alpha": 2.0, "beta": 0.75, "k": 0.5}
LEARNED = {"alpha": np.float32([2, 0.5]), "beta": np.asarray(0.75, np.float32), "k": np.float32([0.5, 1])}
GAUSSIAN = np.exp(-0.5 * np.linspace(-3, 3, 9) ** 2)
SKEWED = [0.1, 0.5, 0.3, 0.2]
X = np.ones((1, 4, 5, 3), np.float32)


@pytest.mark.parametrize(
    ("options", "bases"),
    [
        ({"window": [1, 2]}, [10, 23, 10]),
        ({"window": [1, 2], "renormalize": True}, [10, 23, 28]),
        ({"window": [1, 0, 0], "renormalize": True}, [1, 2, 5]),  # The first window has no weight inside.
        ({"size": 3, "renormalize": True}, [3.5, 17 / 3, 7.5]),
    ],
)
def test_worked_examples(options, bases):
    x = np.float32([1, 2, 3])
    y = jc.divisive_normalization(x.reshape(1, 3, 1), alpha=1, beta=1, k=1, **options)
    np.testing.assert_allclose(y.ravel(), x / bases, rtol=1e-6)


def test_the_oracle_matches_finite_differences(rng):
    x, means, dy = draw(rng, (2, 5, 4, 2), "float64")
    at = {"x": x, "means": means[0, :, :1]} | LEARNED
    by_oracle = partial(oracle.with_constants, dy=dy, window=(SKEWED, [1, 2]), renormalize=True)
    _, dx, dmeans, d_constants = by_oracle(**at)
    for name, gradient in ({"x": dx, "means": dmeans} | d_constants).items():
        along = np.asarray(rng.normal(size=gradient.shape))
        ahead, behind = (np.vdot(dy, by_oracle(**at | {name: at[name] + h * along})[0]) for h in (1e-6, -1e-6))
        assert (ahead - behind) / 2e-6 == pytest.approx(np.vdot(gradient, along), rel=1e-6)


@pytest.mark.parametrize("seed", range(8))
def test_random_options(seed):
    check_random_options(seed, "xla")


@simulator.needs_compiler
@pytest.mark.parametrize("seed", [4, 6, 7, 10, 15])
def test_the_simulated_kernels_take_every_option(seed):
    with simulator.gpu(), stand_in.quick_compiles():
        check_random_options(seed, "fused")


@pytest.mark.gpu
@pytest.mark.parametrize("seed", range(32))
def test_random_options_in_the_kernels(seed):
    check_random_options(seed, "fused")


@pytest.mark.gpu
@pytest.mark.parametrize("size", [3, 6, 9, 12, 17, 19])
def test_weighted_windows_of_each_reach_in_several_segments(size, rng):
    options = {"window": rng.uniform(0.5, 1, size), "renormalize": True}
    compare_learned(*draw(rng, (2, 150, 300, 2), offset=1e4), LEARNED, "fused", **options)


@pytest.mark.parametrize("channels_first", [False, True])
@pytest.mark.parametrize("across_channels, spatial", [(True, (40,)), (False, (9,)), (False, (30, 5))])
def test_the_kernels_give_each_group_and_channel_its_constants(kernels, across_channels, spatial, channels_first, rng):
    x, _, dy = draw(rng, (3, 2, *spatial) if channels_first else (3, *spatial, 2))
    members = [LEARNED, {name: np.asarray(1.5 * value) for name, value in LEARNED.items()}]
    options = {"across_channels": across_channels, "channels_first": channels_first, "size": 3}

    def run(constants):
        y, pullback = jax.vjp(lambda x, c: normalize(x, None, implementation="fused", **c, **options), x, constants)
        return y, *pullback(dy)

    actual = jax.jit(jax.vmap(run))(stack(members))
    expected = (oracle.with_constants(x, None, dy, **constants, **options) for constants in members)
    assert_close(actual, stack([(y, dx, d_constants) for y, dx, _, d_constants in expected]), 1e-5)


@implementations("xla", "fused")
def test_a_gaussian_survives_an_offset_and_an_outlier(implementation, rng):
    x, means, dy = draw(rng, (1, 20, 20, 2), offset=1e5)
    compare_learned(x, means, dy, LEARNED, implementation, window=GAUSSIAN, renormalize=True)
    x[0, 9, 9] += 1e6
    y = jc.divisive_normalization(x, means, window=GAUSSIAN, implementation=implementation, **STRONG)
    np.testing.assert_allclose(y, oracle.normalize(x, means, dy, window=GAUSSIAN, **STRONG)[0], rtol=1e-5)


@pytest.mark.parametrize("window", [SKEWED, np.linspace(1, 2, 34)], ids=["written_out", "in_a_loop"])
def test_forward_mode_and_second_derivatives(window, rng, x64):
    x, means, dy = draw(rng, (1, 18, 2), "float64")
    at = x, means[:, :1], {name: np.float64(value) for name, value in LEARNED.items()}
    along = jax.tree.map(lambda a: np.asarray(rng.normal(size=a.shape)), at)
    options = {"window": window, "renormalize": True}

    def run(*at):
        y, pullback = jax.vjp(lambda x, means, more: jc.divisive_normalization(x, means, **more, **options), *at)
        return y, *pullback(dy)

    def moved(h):
        x, means, constants = jax.tree.map(lambda a, v: a + h * v, at, along)
        return oracle.with_constants(x, means, dy, **constants, **options)

    expected = jax.tree.map(lambda a, b: (a - b) / 2e-6, moved(1e-6), moved(-1e-6))
    assert_close(jax.jit(lambda *at: jax.jvp(run, at, along)[1])(*at), expected, 1e-7)


def test_vmap_over_a_constant(rng):
    x, _, dy = draw(rng, (2, 3, 6))
    betas = np.float32([0, 0.5, 1])
    actual = jax.vmap(lambda beta: jc.local_response_normalization(x, alpha=1.0, beta=beta))(betas)
    assert_close(
        list(actual),
        [oracle.normalize(x, None, dy, across_channels=True, alpha=1, beta=b)[0] for b in betas],
        1e-5,
    )


@pytest.mark.parametrize("mode", ["auto", "explicit", "shard_map"])
@pytest.mark.parametrize("machine", [contextlib.nullcontext, stand_in.cpu_as_gpu], ids=["xla", "fused"])
def test_shared_means_and_constants_leave_a_batch_sharded(machine, mode, rng):
    kind = AxisType.Explicit if mode == "explicit" else AxisType.Auto
    mesh = jax.make_mesh((4,), ("data",), (kind,), devices=jax.devices("cpu"))
    x, means, _ = draw(rng, (4, 6, 2))
    args, specs, options = (x, means[0, 0], LEARNED), (P("data"), P(), P()), {"window": SKEWED, "renormalize": True}
    fn = lambda x, means, constants: jc.divisive_normalization(x, means, **constants, **options)
    fn = jax.shard_map(fn, mesh=mesh, in_specs=specs, out_specs=P("data")) if mode == "shard_map" else fn
    with machine(), jax.set_mesh(mesh):
        placed = [jax.device_put(a, NamedSharding(mesh, spec)) for a, spec in zip(args, specs)]
        compiled = jax.jit(jax.grad(lambda *args: fn(*args).sum(), (0, 1, 2))).lower(*placed).compile()
        actual = compiled(*placed)
    assert "all-gather" not in compiled.as_text()
    assert_close(actual, oracle.with_constants(*args[:2], np.ones_like(x), **LEARNED, **options)[1:], 1e-5)


def test_export_with_symbolic_shapes(rng):
    x, means, dy = draw(rng, (2, 3, 2))
    options = {"window": GAUSSIAN, "renormalize": True}
    fn = jax.jit(lambda x, means, k: jc.divisive_normalization(x, means, k=k, alpha=1.0, **options))
    specs = jax.export.symbolic_args_specs((x, means[:, :1], LEARNED["k"]), ("n, t, c", "n, 1, c", "c"))
    actual = jax.export.export(fn)(*specs).call(x, means[:, :1], LEARNED["k"])
    assert_close(actual, oracle.normalize(x, means[:, :1], dy, k=LEARNED["k"], alpha=1, **options)[0], 1e-5)


def test_arrays_promote_and_python_numbers_do_not():
    dtype = lambda *args, **options: (
        jax.eval_shape(jc.divisive_normalization, X.astype(jnp.bfloat16), *args, **options).dtype
    )
    assert dtype(0.5, alpha=0.5, k=2) == jnp.bfloat16
    assert jc.divisive_normalization(X.astype(jnp.bfloat16), 0).dtype == jnp.bfloat16
    assert dtype(k=np.ones(3, np.float32)) == dtype(np.ones(3, np.float32)) == jnp.float32


@implementations()
def test_what_is_a_box_runs_everywhere(implementation, rng):
    x, means, dy = draw(rng, (2, 6, 7, 3))
    compare(x, means[:, :1, :1], dy, implementation, window=([0.5] * 3, [2] * 3), **STRONG)


@pytest.mark.extension
@pytest.mark.parametrize("implementation", ["fused", "cudnn"])
def test_what_is_a_box_lowers_as_one(implementation):
    def lowered(**options):
        return lower_for_cuda(lambda x: jc.divisive_normalization(x, implementation=implementation, **options), X)

    assert lowered(size=4, alpha=4.0) == lowered(size=(4, 4), alpha=4.0) == lowered(window=[0.5] * 4, alpha=1.0)


@pytest.mark.parametrize(
    ("options", "reason"),
    [
        ({"window": SKEWED}, "weights differ"),
        ({"size": (3, 5)}, r"sizes are \(3, 5\)"),
        ({"renormalize": True}, "cannot renormalize"),
        ({"beta": np.ones(3)}, "beta is an array"),
    ],
)
def test_only_cudnn_declines_the_rest(options, reason):
    with pytest.raises(NotImplementedError, match=reason):
        jc.divisive_normalization(X, implementation="cudnn", **options)
    assert jc.explain(jc.divisive_normalization, X, platform="cuda", **options)[0].split()[1] == "fused"


@pytest.mark.parametrize(
    ("options", "error", "message"),
    [
        ({"window": [1, -1]}, ValueError, r"window\[1\] is -1.0; expected a finite weight"),
        ({"window": ([1], [np.nan])}, ValueError, r"window\[1\]\[0\] is nan"),
        ({"window": [0, 0]}, ValueError, "window has no weight above 0"),
        ({"window": []}, ValueError, "window has no weight above 0"),
        ({"window": np.ones((2, 3))}, ValueError, r"window has shape \(2, 3\); expected 1-D"),
        ({"window": 3}, ValueError, r"window has shape \(\); expected 1-D"),
        ({"window": (SKEWED,) * 3}, ValueError, "window has 3 entries; expected 2"),
        ({"window": "gaussian"}, TypeError, "window is a str"),
        ({"window": SKEWED, "size": 4}, ValueError, "size is 4, and window is given too"),
        ({"window": [1e308, 1e308]}, ValueError, "the sum of window is inf; expected .* range of float64"),
        ({"means": 10**400}, ValueError, "means is too large; expected .* range of float64"),
        ({"size": (3,)}, ValueError, "size has 1 entries; expected 2"),
        ({"size": (3, 0)}, ValueError, "size is 0"),
        ({"size": 10**30, "renormalize": True}, ValueError, "places in the window is 10+; .* range of float32"),
        ({"size": 10**200}, ValueError, "places in the window is 10+; expected"),
        ({"renormalize": 1}, TypeError, "renormalize is 1"),
        ({"alpha": np.ones(4)}, ValueError, r"alpha has shape \(4,\); expected a scalar or \[C\] = \(3,\)"),
        ({"k": np.float32([1, -2, 1])}, ValueError, "k is -2.0.*negative"),
        ({"beta": [1, np.inf, 1]}, ValueError, "beta is inf"),
        ({"alpha": [1, 0, 1], "k": 0}, ValueError, "both 0"),
        ({"k": np.ones(3, complex)}, TypeError, "k has dtype complex"),
    ],
)
def test_bad_options(options, error, message):
    with pytest.raises(error, match=f"divisive_normalization: .*{message}"):
        jc.divisive_normalization(X, **options)


def test_a_traced_window_is_refused():
    with pytest.raises(TypeError, match="window is traced"):
        jax.jit(lambda window: jc.divisive_normalization(X, window=window))(GAUSSIAN)


@pytest.mark.parametrize("across_channels", [False, True])
def test_layers_learn_their_constants(across_channels, rng):
    name = "LocalResponseNormalization" if across_channels else "DivisiveNormalization"
    options = LEARNED | ({} if across_channels else {"window": (np.array(SKEWED), [1, 2]), "renormalize": True})
    x, _, dy = draw(rng, (2, 4, 5, 2))
    *_, d = oracle.with_constants(x, None, dy, across_channels=across_channels, **options)
    expected = {"beta": d["beta"], "log_k": d["k"] * LEARNED["k"]}
    layer, linen = (getattr(module, name)(**options, learn=("beta", "k")) for module in (our_nnx, our_linen))
    variables = linen.init(jax.random.key(0), x)

    by_nnx = nnx.to_pure_dict(nnx.jit(nnx.grad(lambda layer: jnp.vdot(layer(x), dy)))(layer))
    by_linen = jax.jit(jax.grad(lambda variables: jnp.vdot(linen.apply(variables, x), dy)))(variables)["params"]
    assert set(nnx.state(layer)) == set(by_linen) == set(expected)
    assert_close([by_nnx, by_linen], [expected, expected], 1e-5)


def test_a_layer_keeps_its_dtype_beside_wider_parameters():
    layer = our_nnx.LocalResponseNormalization(learn="alpha", dtype=jnp.bfloat16)
    assert (layer(X).dtype, layer.log_alpha.dtype) == (jnp.bfloat16, jnp.float32)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"learn": "gamma"}, "learn is 'gamma'"),
        ({"learn": True}, "learn is True"),
        ({"learn": "k", "k": 0}, "k is 0.0; expected .* above 0"),
        ({"window": np.ones((2, 3))}, r"window has shape \(2, 3\)"),
    ],
)
def test_bad_layer_options(options, message):
    with pytest.raises(ValueError, match=message):
        our_nnx.DivisiveNormalization(**options)
    with pytest.raises(ValueError, match=message):
        our_linen.DivisiveNormalization(**options).init(jax.random.key(0), X)
