"""`fuse_scans` on unchanged models, through JAX's transformations, and with any arguments."""

import dataclasses
import gc
import inspect
import types
import weakref
from functools import partial, reduce

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import nnx
from jax import lax
from jax.experimental import pallas

import jax_cudnn as jc
from rnn.problems import TOLERANCES
from scan import machines
from scan.models import MODELS, B, I, T, X, drawn, keras_layer, key
from support import assert_close, lower_for_cuda, stand_in

W = np.random.default_rng(3).normal(0, 0.3, (I, I)).astype(np.float32)
fused = partial(jc.fuse_scans, implementation="fused")
TOLERANCE = TOLERANCES["tf32"] if jax.default_backend() == "gpu" else 1e-5  # A GPU multiplies float32 as TF32.


@pytest.fixture(autouse=True)
def _settings():
    with jax.numpy_rank_promotion("allow"), stand_in.quick_compiles():  # The libraries' layers promote ranks.
        yield


@pytest.fixture(scope="class")
def interpreter():
    with machines.interpreter():
        yield


def recur_with(activation, w, x):
    step = lambda h, x: (activation(h @ w + x),) * 2
    return lax.scan(step, jnp.zeros_like(x[:, 0]), x.swapaxes(0, 1))[1].swapaxes(0, 1)


def recur(w, x):
    return recur_with(jnp.tanh, w, x)


def unfusable(w, x):
    return recur_with(lambda a: jax.nn.relu(jnp.sort(a)), w, x)


def with_gradients(fn):
    def run(*args):
        y, pullback = jax.vjp(fn, *args)
        return y, pullback(jax.tree.map(jnp.cos, y))

    return run


def with_custom_vjp(fn):
    """Its gradient is twice the true one, which shows that the rule is used."""
    custom = jax.custom_vjp(fn)
    custom.defvjp(lambda *args: (fn(*args), args), lambda args, dy: jax.vjp(fn, *args)[1](2 * dy))
    return custom


def with_custom_jvp(fn):
    custom = jax.custom_jvp(fn)
    custom.defjvp(lambda args, dots: jax.jvp(fn, args, tuple(2 * dot for dot in dots)))
    return custom


AROUND = {
    "jit": jax.jit,
    "vmap": lambda fn: lambda w, x: jax.vmap(fn, (0, None))(jnp.stack([w, -w]), x),
    "remat": jax.checkpoint,
    "cond": lambda fn: lambda w, x: lax.cond(x[0, 0, 0] < 9, fn, lambda w, x: x, w, x),
    "scan": lambda fn: lambda w, x: lax.scan(lambda x, w: (fn(w, x), None), x, jnp.stack([w, -w]))[0],
    "while": lambda fn: lambda w, x: lax.while_loop(lambda c: c[0] < 2, lambda c: (c[0] + 1, fn(w, c[1])), (0, x))[1],
    "custom_vjp": with_custom_vjp,
    "custom_jvp": with_custom_jvp,
    "linear_solve": lambda fn: lambda w, x: lax.custom_linear_solve(lambda v: v, x, lambda _, b: fn(w, b)),
}


def nested(names, fn):
    """Puts transformations around `fn`, the outermost first."""
    return reduce(lambda fn, name: AROUND[name](fn), reversed(names.split()), fn)


@pytest.mark.usefixtures("interpreter")
class TestFusedResults:
    def check(self, ours, plain, args, launches):
        stand_in.LAUNCHES.clear()
        actual = jax.jit(ours)(*args)
        assert len(stand_in.LAUNCHES) >= launches
        assert_close(actual, jax.jit(plain)(*args), 1e-4)

    @pytest.mark.parametrize("name", MODELS)
    def test_a_model_fuses_by_default_in_both_passes(self, name):
        apply, params, scans = MODELS[name]()
        ours = jax.jit(with_gradients(jc.fuse_scans(apply)))
        assert jc.explain(ours, params, X, platform="cpu") == ["scan: fused"] * scans
        self.check(ours, with_gradients(apply), (params, X), 2 * scans)

    @pytest.mark.parametrize("names, launches", [("vmap scan cond remat jit", 2), ("custom_vjp", 3), ("custom_jvp", 2)])
    def test_a_scan_within_transformations(self, names, launches):
        fn = nested(names, recur)
        self.check(with_gradients(jc.fuse_scans(fn)), with_gradients(fn), (W, X), launches)

    @pytest.mark.parametrize("name", ["custom_jvp", "custom_vjp", "remat", "jit", "cond"])
    def test_a_function_with_constants_of_its_own(self, name):
        scale = jnp.linspace(0.5, 1, I)
        fn = AROUND[name](partial(recur_with, lambda a: jnp.tanh(a * scale) + W[0]))
        self.check(with_gradients(fused(fn)), with_gradients(fn), (W, X), 2)

    def test_a_jvp_rule_with_primals_and_tangents_in_one_scan(self):
        def rule(args, dots):
            (w, x), (w_dot, x_dot) = args, dots
            cell = lambda w, h, x: jnp.tanh(h @ w + x)
            step = lambda h, x: (jax.jvp(cell, (w, h[0], x[0]), (w_dot, h[1], x[1])),) * 2
            _, ys = lax.scan(step, (np.zeros((B, I), "f"),) * 2, (x.swapaxes(0, 1), x_dot.swapaxes(0, 1)))
            return tuple(y.swapaxes(0, 1) for y in ys)

        fn = jax.custom_jvp(recur)
        fn.defjvp(rule)
        self.check(with_gradients(fused(fn)), with_gradients(recur), (W, X), 2)

    def test_a_scan_within_loops_of_unknown_length(self):
        fn = nested("while linear_solve", recur)
        self.check(fused(fn), fn, (W, X), 1)

    def test_transformations_around_fuse_scans(self):
        ours, plain = (with_gradients(nested("vmap scan cond remat", fn)) for fn in (fused(recur), recur))
        self.check(ours, plain, (W, X), 2)

    def test_a_whole_training_step(self):
        self.check(fused(with_gradients(recur)), with_gradients(recur), (W, X), 2)


@pytest.mark.usefixtures("installed")
class TestPrograms:
    @pytest.mark.parametrize("name", ["jit", "remat", "custom_vjp"])
    def test_a_scan_that_cannot_be_fused_is_lowered_as_it_was(self, name):
        once = AROUND[name](unfusable)
        twice = lambda w, x: once(w, once(w, x))
        ours, plain = (lower_for_cuda(with_gradients(fn), W, X) for fn in (jc.fuse_scans(twice), twice))
        assert "stablehlo.while" in plain
        assert ours == plain

    def test_a_short_loop_and_xla_by_name_are_lowered_as_they_were(self):
        for implementation, x in [(None, X[:, :2]), ("xla", X)]:
            ours = jc.fuse_scans(recur, implementation=implementation)
            assert lower_for_cuda(with_gradients(ours), W, x) == lower_for_cuda(with_gradients(recur), W, x)

    def test_on_another_platform_the_program_is_as_it_was(self):
        assert jc.explain(jc.fuse_scans(recur), W, X, platform="cuda") == ["scan: fused"]
        lower = lambda fn: jax.jit(fn).trace(W, X).lower(lowering_platforms=("cpu",)).as_text()
        assert lower(jc.fuse_scans(recur)) == lower(recur)

    @pytest.mark.parametrize("name", AROUND)
    def test_fused_by_name_refuses_at_any_depth(self, name):
        with pytest.raises(NotImplementedError, match=r"sort at .*test_fuse_scans\.py"):
            jax.eval_shape(fused(AROUND[name](unfusable)), W, X)

    def test_a_loop_in_a_pallas_kernel_is_left_to_pallas(self):
        def kernel(x, out):
            out[...] = lax.fori_loop(0, T, lambda _, h: jnp.tanh(h) + 1, x[...])

        call = pallas.pallas_call(kernel, out_shape=W, interpret=True)
        assert "scan" in str(jax.make_jaxpr(call)(W))
        assert "jax_cudnn" not in str(jax.make_jaxpr(fused(call))(W))


@dataclasses.dataclass
class Config:
    sizes: list


class Counted:
    """A fused function that counts its traces."""

    def __init__(self, fn):
        self.traces = 0
        self.fused = jc.fuse_scans(lambda *args, **kwargs: self._count() or fn(*args, **kwargs))

    def _count(self):
        self.traces += 1


def test_keywords_and_values_that_are_not_arrays_pass_both_ways():
    @jc.fuse_scans
    def fn(x, steps, *, mode, activation, fn=None, names=()):
        """Its docstring."""
        assert (type(steps), type(mode), type(names)) == (int, str, np.ndarray)
        return {"y": recur_with(activation, W, x[:, :steps]), "mode": mode, "steps": steps, "fn": fn}

    out = fn(X, 3, mode="train", activation=jnp.sin, names=np.array(["a"]), fn=0.5)
    assert_close(out.pop("y"), recur_with(jnp.sin, W, X[:, :3]), 1e-6)
    assert out == {"mode": "train", "steps": 3, "fn": 0.5}
    assert (fn.__name__, fn.__doc__, next(iter(inspect.signature(fn).parameters))) == ("fn", "Its docstring.", "x")


def test_values_that_are_equal_but_differ_are_told_apart():
    fn, values = jc.fuse_scans(repr), [1, True, 1.0, 0.0, -0.0]
    assert list(map(fn, values)) == list(map(repr, values))


@pytest.mark.parametrize(
    "make",
    [
        lambda: "train",
        lambda: float("nan"),
        lambda: jax.nn.relu,
        lambda: {"params"},
        lambda: Config([1, 2]),
        lambda: types.SimpleNamespace(rate=0.5),
        lambda: partial(jax.nn.gelu, approximate=False),
        lambda: nn.DenseGeneral([2, 3]),
    ],
)
def test_a_second_call_is_not_traced(make):
    counted = Counted(lambda x, option: x)
    for _ in range(2):
        counted.fused(W, option=make())
    assert counted.traces == 1


def test_a_second_call_is_not_traced_or_compiled_under_grad_either(caplog):
    counted = Counted(lambda w, x: recur(w, x).sum())
    jax.grad(counted.fused)(W, X)
    with jax.log_compiles():
        jax.grad(counted.fused)(2 * W, X)
    assert counted.traces == 1
    assert "Compiling" not in caplog.text


@pytest.mark.parametrize("make", [Config, lambda sizes: type("Plain", (), {"sizes": sizes})()])
def test_an_argument_that_has_changed_is_seen(make):
    fn, config = jc.fuse_scans(lambda config: sum(config.sizes)), make([1])
    assert fn(config) == 1
    config.sizes.append(2)
    assert fn(config) == 3


def test_an_argument_may_hold_itself_and_is_then_not_kept():
    fn, config = jc.fuse_scans(lambda config: len(config.sizes)), Config([])
    config.sizes.append(config)
    assert fn(config) == 1
    kept = weakref.ref(config)
    del config
    gc.collect()
    assert kept() is None


@pytest.mark.parametrize(
    "call, error, message",
    [
        (lambda: jc.fuse_scans(W), TypeError, "fn is a ndarray"),
        (lambda: jc.fuse_scans(recur, implementation="fast"), ValueError, "implementation is 'fast'"),
        (lambda: jc.fuse_scans(implementation="cudnn"), NotImplementedError, "cuDNN has no scan"),
    ],
)
def test_errors(call, error, message):
    with pytest.raises(error, match=message):
        call()


class Stateful(nnx.Module):
    def __init__(self):
        self.w, self.last = nnx.Param(jnp.asarray(W)), nnx.Variable(jnp.zeros((B, 1, I)))
        self.rngs = nnx.Rngs(0)

    def __call__(self, x):
        y = recur(self.w[...], x * self.rngs.uniform(()) + self.last[...])
        self.last[...] = y[:, -1:]
        return y


call_stateful = nnx.jit(Stateful.__call__)


@pytest.mark.parametrize(
    "wrap",
    [
        lambda layer: jc.fuse_scans(layer.__call__),
        lambda layer: partial(nnx.jit(jc.fuse_scans(Stateful.__call__)), layer),
    ],
    ids=["method", "argument"],
)
def test_an_nnx_layer_keeps_its_changes_of_state_and_shows_ours(wrap):
    ours, plain = Stateful(), Stateful()
    fn = wrap(ours)
    assert jc.explain(fn, X, platform="cuda") == ["scan: fused"]
    for _ in range(2):
        assert_close(fn(X), call_stateful(plain, X), TOLERANCE)
        ours.w[...], plain.w[...] = -W, -W
    assert_close(ours.last[...], plain.last[...], TOLERANCE)


def test_linen_returns_its_mutable_collections():
    model = nn.Sequential([partial(recur, W), nn.BatchNorm(use_running_average=False)])
    variables = drawn(lambda: model.init(key(), X))
    ours = jc.fuse_scans(model.apply)(variables, X, mutable=["batch_stats"])
    assert_close(ours, jax.jit(partial(model.apply, mutable=["batch_stats"]))(variables, X), TOLERANCE)


def linen_method():
    class Net(nn.Module):
        @jc.fuse_scans
        @nn.compact
        def __call__(self, x):
            return recur(self.param("w", lambda _: jnp.asarray(W)), x)

    return Net().init, Net().apply


def within_haiku():
    hk = pytest.importorskip("haiku")
    forward = jc.fuse_scans(lambda x: recur(hk.get_parameter("w", W.shape, init=lambda *_: jnp.asarray(W)), x))
    return hk.without_apply_rng(hk.transform(forward))


@pytest.mark.parametrize("make", [linen_method, within_haiku])
def test_weights_that_a_library_supplies_are_made_and_never_stale(make):
    init, apply = make()
    params = init(key(), X)
    assert jc.explain(apply, params, X, platform="cuda") == ["scan: fused"]
    for scale in (1, -1):
        assert_close(apply(jax.tree.map(partial(jnp.multiply, scale), params), X), recur(scale * W, X), TOLERANCE)


def test_a_keras_layer_shows_new_weights_and_its_stateless_call_is_traced_once(monkeypatch):
    layer = keras_layer("SimpleRNN")
    fn = jc.fuse_scans(layer)
    assert np.all(fn(X))
    layer.set_weights([0 * w for w in layer.get_weights()])
    assert not np.any(fn(X))

    calls, call = [], layer.cell.call
    monkeypatch.setattr(layer.cell, "call", lambda *args, **kwargs: calls.append(1) or call(*args, **kwargs))
    stateless, state = jc.fuse_scans(layer.stateless_call), [v.value for v in layer.non_trainable_variables]
    for traces in (1, 0):
        stateless(layer.get_weights(), state, X)
        assert len(calls) == traces
        calls.clear()
