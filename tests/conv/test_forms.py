"""The forms that "xla" chooses among: each against the oracle, and what each platform gets."""

import re
from functools import partial
from unittest import mock

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.sharding import AxisType, NamedSharding
from jax.sharding import PartitionSpec as P

import jax_cudnn as jc
from conv.oracle import data_grad_and_pullback
from conv.problems import TOLERANCES, check, with_gradients
from jax_cudnn._conv import forms, xla
from support import assert_close, lower_for_cuda

# The form of the result on a CPU; then window, strides, dilation, channels, features, groups and dtype.
LAYERS = {
    "no_stride": (forms.swapped, (3, 2), (1, 1), (2, 1), 5, 4, 1, "float32"),
    "few_channels": (forms.swapped, (7,), (2,), (1,), 3, 9, 1, "bfloat16"),
    "dense": (forms.subpixel, (4, 6), (2, 3), (1, 1), 5, 4, 1, "float16"),
    "dense_3d": (forms.subpixel, (4, 2, 2), (2, 1, 2), (1, 2, 1), 3, 2, 1, "float32"),
    "depthwise": (forms.gathered, (16, 16), (8, 8), (1, 1), 3, 3, 3, "bfloat16"),
    "depthwise_undivided": (forms.gathered, (3, 5), (2, 3), (1, 1), 4, 4, 4, "float32"),
    "depthwise_long": (forms.overlap_add, (101,), (2,), (1,), 2, 2, 2, "float32"),
    "one_product": (forms.overlap_add, (2, 2, 2), (2, 2, 2), (1, 1, 1), 3, 4, 1, "float64"),
    "inverse_stft": (forms.overlap_add, (1024,), (256,), (1,), 1, 258, 1, "float32"),
    "undivided_by_period": (forms.overlap_add, (3, 5, 3), (2, 3, 1), (1, 1, 2), 4, 6, 2, "float32"),
    "undivided_by_tap": (forms.overlap_add, (7,), (5,), (1,), 64, 3, 1, "float16"),
    "gaps": (forms.overlap_add, (3, 2), (2, 3), (3, 1), 6, 9, 3, "float32"),
}
# Layers of one group, which `forms.channels_first` takes.
UNGROUPED = {name: layer for name, (_, *layer) in LAYERS.items() if layer[5] == 1}
UNGROUPED |= {"gaps": ((3, 2), (2, 3), (3, 1), 2, 3, 1, "float64")}


pytestmark = pytest.mark.usefixtures("unoptimized")


@pytest.fixture
def _looping():
    """Has even small examples taken one at a time, as on a machine with one device."""
    jax.clear_caches()
    with (
        mock.patch.object(xla, "_has_one_cpu_alone", return_value=True),
        mock.patch.object(xla, "_LEAST_PLACES_OF_EXAMPLE", 1),
        jax.default_device(jax.devices("cpu")[0]),
    ):
        yield
    jax.clear_caches()


def check_layer(rng, window, strides, dilation, channels, features, groups, dtype, channels_first=False):
    """With random sizes and padding, which may be negative."""
    out = rng.integers(3, 6, len(window))
    low, high = rng.integers(-2, 3, (2, len(window)))
    size = ((out - 1) * strides + (np.array(window) - 1) * dilation + 1 - low - high).tolist()
    options = {"strides": strides, "dilation": dilation, "groups": groups, "channels_first": channels_first}
    fn = partial(jc.conv_transpose, padding=list(zip(low, high)), precision="highest", implementation="xla", **options)
    sizes = {"batch": 2, "out": out, "size": size, "window": window, "channels": channels, "features": features}
    with jax.default_device(jax.devices("cpu")[0]):
        check(fn, rng, dtype=dtype, tolerance=TOLERANCES[dtype], low=low, **sizes, **options)


@pytest.mark.parametrize("name", LAYERS)
def test_each_form_matches_the_oracle(name, rng):
    form, *layer = LAYERS[name]
    with mock.patch.object(xla, "run", wraps=xla.run) as run:
        check_layer(rng, *layer)
    assert run.call_args_list[0].args[0].result is form


@pytest.mark.usefixtures("_looping")
@pytest.mark.parametrize("name", UNGROUPED)
def test_the_channels_first_form_matches_the_oracle(name, rng):
    with mock.patch.object(forms, "channels_first", wraps=forms.channels_first) as form:
        check_layer(rng, *UNGROUPED[name], channels_first=True)
    form.assert_called()


@pytest.mark.usefixtures("_looping")
def test_one_product_by_example_matches_the_oracle(rng):
    with mock.patch.object(xla, "run", wraps=xla.run) as run:
        check_layer(rng, *UNGROUPED["one_product"])
    assert run.call_args_list[0].args[0].result is forms.by_example


def looped_layer(channels_first):
    """A layer that takes a loop over the batch, and the shapes of its data, kernel and result."""
    fn = partial(jc.conv_transpose, strides=2, channels_first=channels_first, precision="highest", implementation="xla")
    if channels_first:
        return fn, (2, 3, 16, 16), (3, 5, 3, 4), (2, 5, 33, 34)
    return fn, (2, 16, 16, 3), (2, 2, 5, 3), (2, 32, 32, 5)


def looped_oracle(channels_first, x, kernel, y):
    if channels_first:
        x, kernel, y = x.transpose(0, 2, 3, 1), kernel.transpose(2, 3, 1, 0), y.transpose(0, 2, 3, 1)
    y, x, kernel = data_grad_and_pullback(x, kernel, y, strides=[2, 2], low=[0, 0], dilation=[1, 1], groups=1)
    if channels_first:
        return y.transpose(0, 3, 1, 2), x.transpose(0, 3, 1, 2), kernel.transpose(3, 2, 0, 1)
    return y, x, kernel


@pytest.mark.usefixtures("_looping")
@pytest.mark.parametrize("channels_first", [False, True])
def test_a_loop_over_the_batch_transforms(channels_first, rng):
    fn, *shapes = looped_layer(channels_first)
    x, kernel, y = (rng.standard_normal(shape, np.float32) for shape in shapes)
    expected = looped_oracle(channels_first, x, kernel, y)
    # The gradient in x is bilinear in the kernel and y, so its own gradients are the other two passes.
    in_x = lambda kernel, y: jnp.vdot(jax.vjp(fn, x, kernel)[1](y)[0], x)
    assert_close(jax.jit(jax.grad(in_x, (1, 0)))(kernel, y), expected[::2], 1e-5)
    assert_close(jax.jit(jax.linear_transpose(lambda x: fn(x, kernel), x))(y)[0], expected[1], 1e-5)
    assert_close(jax.jit(jax.linear_transpose(partial(fn, x), kernel))(y)[0], expected[2], 1e-5)
    assert_close(jax.jit(jax.vmap(fn, (0, None)))(x[:, None], kernel)[:, 0], expected[0], 1e-5)
    for spec in ("n, ...", "n, _, t, _"):
        symbolic = jax.ShapeDtypeStruct(jax.export.symbolic_shape(spec, like=x.shape), x.dtype)
        exported = jax.export.export(jax.jit(fn), platforms=["cpu"])(symbolic, kernel)
        assert_close(exported.call(x, kernel), expected[0], 1e-5)


@pytest.mark.parametrize("channels_first", [False, True])
def test_no_loop_gathers_a_batch_that_only_jit_knows_to_be_sharded(channels_first):
    fn, *shapes = looped_layer(channels_first)
    mesh = jax.make_mesh((2,), ("batch",), (AxisType.Auto,), devices=jax.devices("cpu")[:2])
    shardings = [NamedSharding(mesh, spec) for spec in (P("batch"), P(), P("batch"))]
    arrays = (np.zeros(shape, np.float32) for shape in shapes)
    assert "all-gather" not in jax.jit(with_gradients(fn), in_shardings=shardings).lower(*arrays).compile().as_text()


@pytest.mark.usefixtures("_looping")
@pytest.mark.parametrize("channels_first", [False, True])
def test_a_gpu_gets_no_loop_over_the_batch(channels_first):
    fn, *shapes = looped_layer(channels_first)
    text = lower_for_cuda(with_gradients(fn), *(jax.ShapeDtypeStruct(shape, jnp.float32) for shape in shapes))
    assert (text.count("stablehlo.convolution"), "stablehlo.while" in text) == (3, False)


@pytest.mark.parametrize("name", ["no_stride", "dense"])
def test_a_cpu_keeps_its_fast_convolution_inside_a_loop(name):
    _, window, strides, dilation, channels, features, *_ = LAYERS[name]
    fn = partial(jc.conv_transpose, strides=strides, dilation=dilation, implementation="xla")
    arrays = np.zeros((3, 2, 8, 8, features), np.float32), np.zeros((*window, channels, features), np.float32)
    looped = jax.jit(lambda xs, kernel: jax.lax.map(lambda x: fn(x, kernel), xs))
    text = looped.lower(*jax.device_put(arrays, jax.devices("cpu")[0])).compile().as_text()
    assert re.findall(r"dim_labels=([\w>-]+)", text) == ["b01f_01io->b01f"]


@pytest.mark.parametrize("out", [1, 3])
@pytest.mark.parametrize("name", LAYERS)
def test_each_form_keeps_an_explicitly_sharded_batch(name, out):
    _, window, strides, dilation, channels, features, groups, _ = LAYERS[name]
    mesh = jax.make_mesh((2,), ("batch",), (AxisType.Explicit,), devices=jax.devices("cpu")[:2])
    x = jax.ShapeDtypeStruct((4, *[out] * len(window), features), "float32", sharding=NamedSharding(mesh, P("batch")))
    kernel = jax.ShapeDtypeStruct((*window, channels // groups, features), "float32", sharding=NamedSharding(mesh, P()))
    fn = partial(jc.conv_transpose, strides=strides, dilation=dilation, groups=groups, implementation="xla")

    def both_ways(x, kernel):
        y, pullback = jax.vjp(fn, x, kernel)
        return y, *pullback(y)

    with jax.set_mesh(mesh):
        results = jax.jit(both_ways).trace(x, kernel).out_info
    assert [result.sharding.spec[0] for result in results] == ["batch", "batch", None]


def test_the_gpu_form_of_3d_gradients_matches_the_oracle(rng):
    with mock.patch.object(xla, "choose_for_cpu", return_value=xla.Choice(*[forms.zero_padded] * 3)) as choose:
        check_layer(rng, (3, 2, 2), (2, 1, 2), (1, 2, 3), 2, 3, 1, "float32")
    choose.assert_called()


@pytest.mark.parametrize(("channels", "groups"), [(9, 1), (1, 2)], ids=["overlap_add", "gathered"])
def test_a_nan_stays_inside_its_window(channels, groups):
    x, kernel = np.ones((1, 4, 2), np.float32), np.ones((3, channels, 2), np.float32)
    cotangent = np.ones((1, 9, channels * groups), np.float32)
    x[0, 1] = cotangent[0, 7] = np.nan
    fn = partial(jc.conv_transpose, strides=2, groups=groups, implementation="xla")
    y, dx, _ = with_gradients(fn)(*jax.device_put((x, kernel, cotangent), jax.devices("cpu")[0]))
    assert [np.flatnonzero(np.isnan(a).any((0, 2))).tolist() for a in (y, dx)] == [[2, 3, 4], [3]]


@pytest.mark.usefixtures("_looping")
def test_a_nan_stays_inside_its_window_with_channels_first():
    x, kernel, cotangent = (np.ones(shape, np.float32) for shape in [(1, 2, 4), (2, 3, 3), (1, 3, 9)])
    x[..., 1] = cotangent[..., 7] = np.nan
    fn = partial(jc.conv_transpose, strides=2, channels_first=True, implementation="xla")
    y, dx, _ = with_gradients(fn)(x, kernel, cotangent)
    assert [np.flatnonzero(np.isnan(a).any((0, 1))).tolist() for a in (y, dx)] == [[2, 3, 4], [3]]


@pytest.mark.parametrize(("channels", "groups"), [(9, 1), (3, 2)])
def test_linear_transpose(rng, channels, groups):
    x, kernel, y = (
        rng.standard_normal(s, np.float32) for s in [(2, 4, 2), (3, channels, 2), (2, 9, channels * groups)]
    )
    fn = partial(jc.conv_transpose, strides=2, groups=groups, precision="highest", implementation="xla")
    both = lambda y: (
        jax.linear_transpose(lambda x: fn(x, kernel), x)(y),
        jax.linear_transpose(partial(fn, x), kernel)(y),
    )
    expected = data_grad_and_pullback(x, kernel, y, strides=[2], low=[0], dilation=[1], groups=groups)
    assert_close(jax.jit(both)(y), expected[1:], 1e-5)


@pytest.mark.parametrize("platform", ["cpu", "cuda"])
@pytest.mark.parametrize("channels", [1, 2], ids=["depthwise", "grouped"])
def test_the_program_does_not_grow_with_the_window(platform, channels):
    mesh = jax.make_mesh((2,), ("batch",), (AxisType.Auto,), devices=jax.devices("cpu")[:2])
    x = jax.ShapeDtypeStruct((2, 8, 8, 4), jnp.float32, sharding=NamedSharding(mesh, P("batch")))
    loss = lambda x, kernel: jc.conv_transpose(x, kernel, strides=2, groups=4, implementation="xla").var()

    def lines(window):
        kernel = jax.ShapeDtypeStruct((window, window, channels, 4), jnp.float32)
        return (
            jax.jit(jax.grad(loss, (0, 1))).trace(x, kernel).lower(lowering_platforms=(platform,)).as_text().count("\n")
        )

    assert lines(16) == lines(48)


@pytest.mark.parametrize(("rank", "stride", "is_padded"), [(2, 2, False), (3, 2, True), (3, 4, False)])
def test_a_gpu_gets_convolutions(rank, stride, is_padded):
    shapes = (2, *[5] * rank, 8), (*[4] * rank, 6, 8), (2, *[5 * stride] * rank, 6)
    fn = with_gradients(partial(jc.conv_transpose, strides=stride, padding="SAME", implementation="xla"))
    text = lower_for_cuda(fn, *(jax.ShapeDtypeStruct(shape, jnp.float32) for shape in shapes))
    assert (text.count("stablehlo.convolution"), "dot_general" in text) == (3, False)
    assert ("optimization_barrier" in text) == is_padded
