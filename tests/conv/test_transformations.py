"""The convolution data gradient under JAX's transformations, and how it is lowered."""

from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.sharding import AxisType, NamedSharding
from jax.sharding import PartitionSpec as P

import jax_cudnn as jc
from conv.oracle import data_grad_and_pullback
from support import assert_close, implementations, lower_for_cuda

NATIVE = pytest.mark.parametrize("implementation", ["fused", "cudnn"])
X, KERNEL, Y = (4, 5, 8), (3, 3, 8), (4, 10, 6)


def layer(implementation, precision="highest"):
    options = {"strides": 2, "padding": "SAME", "groups": 2, "precision": precision}
    return partial(jc.conv_transpose, implementation=implementation, **options)


def oracle(x, kernel, cotangent):
    return data_grad_and_pullback(x, kernel, cotangent, strides=[2], low=[0], dilation=[1], groups=2)


def gradients(fn):
    """Of half the squared result, whose cotangent is the result."""
    return jax.grad(lambda x, kernel: (fn(x, kernel) ** 2).sum() / 2, (0, 1))


def expected_gradients(x, kernel):
    return oracle(x, kernel, oracle(x, kernel, np.zeros((len(x), *Y[1:])))[0])[1:]


def normal(rng, *shapes):
    return [rng.standard_normal(shape, np.float32) for shape in shapes]


@implementations()
@pytest.mark.parametrize("precision", ["highest", None])
@pytest.mark.parametrize("axes", [(0, None), (None, 0), (0, 0)])
def test_vmap_of_gradients(implementation, rng, axes, precision):
    args = normal(rng, *((3, *shape) if axis == 0 else shape for axis, shape in zip(axes, (X, KERNEL))))
    each = [expected_gradients(*(a[i] if axis == 0 else a for a, axis in zip(args, axes))) for i in range(3)]
    actual = jax.jit(jax.vmap(gradients(layer(implementation, precision)), axes))(*args)
    assert_close(actual, tuple(map(np.stack, zip(*each))), 1e-5 if precision else 3e-3)


@implementations()
def test_higher_derivatives_in_both_modes(implementation, rng):
    x, kernel, dx, dkernel = normal(rng, X, KERNEL, X, KERNEL)
    first = gradients(jax.checkpoint(layer(implementation)))
    along = lambda *args: sum(map(jnp.vdot, first(*args), (dx, dkernel)))
    both = lambda *args: (jax.jvp(first, args, (dx, dkernel))[1], jax.grad(along, (0, 1))(*args))
    step = 1e-5
    ahead, behind = (
        expected_gradients(x + h * np.float64(dx), kernel + h * np.float64(dkernel)) for h in (step, -step)
    )
    expected = tuple((a - b) / (2 * step) for a, b in zip(ahead, behind))
    assert_close(jax.jit(both)(x, kernel), (expected, expected), 1e-5)


@implementations()
def test_scan(implementation, rng):
    xs, kernel = normal(rng, (3, *X), KERNEL)
    fn = lambda xs, kernel: jax.lax.scan(lambda _, x: (None, layer(implementation)(x, kernel)), None, xs)[1]
    dxs, dkernel = expected_gradients(xs.reshape(-1, *X[1:]), kernel)
    assert_close(jax.jit(gradients(fn))(xs, kernel), (dxs.reshape(xs.shape), dkernel), 1e-5)


@implementations(None, "xla", "cudnn", "fused")
@pytest.mark.parametrize("mode", ["auto", "explicit", "shard_map"])
def test_a_sharded_batch_stays_sharded(implementation, rng, mode):
    devices = jax.devices("cpu" if implementation in (None, "xla") else "cuda")[:2]
    axis_type = AxisType.Explicit if mode == "explicit" else AxisType.Auto
    mesh = jax.make_mesh((len(devices),), ("batch",), (axis_type,), devices=devices)
    args, specs = normal(rng, X, KERNEL), (P("batch"), P())
    fn = layer(implementation)
    fn = jax.shard_map(fn, mesh=mesh, in_specs=specs, out_specs=P("batch")) if mode == "shard_map" else fn
    with jax.set_mesh(mesh):
        placed = [jax.device_put(a, NamedSharding(mesh, spec)) for a, spec in zip(args, specs)]
        compiled = jax.jit(gradients(fn)).lower(*placed).compile()
        actual = compiled(*placed)
    assert "all-gather" not in compiled.as_text()
    assert actual[0].sharding.is_equivalent_to(placed[0].sharding, len(X))
    assert_close(actual, expected_gradients(*args), 1e-5)


@pytest.mark.parametrize("padding", ["SAME", [(0, 1)]])
def test_export_with_symbolic_batch_and_size(rng, padding):
    x, kernel = normal(rng, X, KERNEL)

    def both(x, kernel):
        options = {"strides": 2, "padding": padding, "groups": 2, "precision": "highest"}
        return jc.conv_transpose(x, kernel, **options), jc.conv_data_grad(x, kernel, 2 * x.shape[1], **options)

    symbolic = jax.ShapeDtypeStruct(jax.export.symbolic_shape("n, t, 8"), jnp.float32)
    exported = jax.export.export(jax.jit(both))(symbolic, kernel)
    assert_close(exported.call(x, kernel), [oracle(x, kernel, np.zeros(Y))[0]] * 2, 1e-5)


@pytest.mark.extension
@NATIVE
def test_derivatives_stay_native(implementation, rng):
    second = jax.grad(lambda *args: sum((g**2).sum() for g in gradients(layer(implementation))(*args)), (0, 1))
    text = lower_for_cuda(second, *normal(rng, X, KERNEL))
    data_grad = "launch" if implementation == "fused" else "conv_data_grad"
    assert all(f"@jax_cudnn_{target}" in text for target in (data_grad, "conv_forward", "conv_filter_grad"))
    assert "stablehlo.convolution" not in text


@pytest.mark.extension
@NATIVE
def test_nested_vmap_is_one_launch(implementation, rng):
    fn = jax.vmap(jax.vmap(layer(implementation, None), (0, None)), (None, 0))
    text = lower_for_cuda(fn, *normal(rng, (3, *X), (2, *KERNEL)))
    assert text.count("custom_call @jax_cudnn_") == 1
    assert "stablehlo.while" not in text


@NATIVE
def test_named_implementations_raise_off_nvidia_gpus(implementation, rng):
    with pytest.raises(NotImplementedError, match=r"NVIDIA GPU|CUDA extension"):
        jax.jit(layer(implementation)).trace(*normal(rng, X, KERNEL)).lower(lowering_platforms=("cpu",))


@pytest.mark.extension
def test_timing_switch(rng, monkeypatch):
    def lower(value):
        monkeypatch.setenv("JAX_CUDNN_AUTOTUNE", value)
        jax.clear_caches()
        return lower_for_cuda(layer("cudnn"), *normal(rng, X, KERNEL))

    assert "autotune = false" in lower("0")
    assert "autotune = true" in lower("1")
    with pytest.raises(ValueError, match="JAX_CUDNN_AUTOTUNE is 'off'"):
        lower("off")


@pytest.mark.parametrize(("implementation", "size"), [("cudnn", (2**15, 2**15)), ("fused", (1, 2**30))])
def test_sizes_beyond_the_limits_are_declined(implementation, size):
    x, kernel = (jax.ShapeDtypeStruct(shape, jnp.bfloat16) for shape in [(1, *size, 1), (2, 2, 1, 1)])
    with pytest.raises(NotImplementedError, match=r"fewer than 2\*\*31"):
        jax.eval_shape(partial(jc.conv_transpose, strides=2, implementation=implementation), x, kernel)
