"""Calls that pass a size limit only through `vmap` or a derivative, where dispatch cannot see it."""

import re
from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import ShapeDtypeStruct, lax

import jax_cudnn as jc
from conv.ways import forcing
from jax_cudnn._conv import cudnn
from support import assert_close, kernels_in, lower_for_cuda
from support.gpus import H100, planning_for

pytestmark = pytest.mark.extension


def halves(*shape):
    return ShapeDtypeStruct(shape, jnp.bfloat16)


def first_operands(target, fn, *args):
    """The shape of the first operand in each call of an FFI target."""
    return re.findall(rf"@jax_cudnn_{target}\(.* : \(tensor<([\dx]+)x[a-z]", lower_for_cuda(fn, *args))


def test_mapped_recurrent_rows_are_launched_in_parts():
    weights = jax.eval_shape(lambda: jc.init_weights(jax.random.key(0), "lstm", 8, 2048))
    fn = jax.vmap(partial(jc.lstm, implementation="cudnn"), (0, None))
    assert first_operands("rnn_forward", fn, halves(8, 64, 600, 8), weights) == ["1x256"] * 2


@pytest.mark.parametrize(
    ("implementation", "target", "shape", "part", "calls"),
    [
        ("cudnn", "ctc_loss", (2, 64, 1000, 32000), "64x1000x32000", 2),
        ("fused", "launch", (2, 2**15, 2**15, 2), "32768x32768x2", 6),  # Three kernels for each half.
    ],
)
def test_mapped_ctc_rows_are_launched_in_parts(implementation, target, shape, part, calls):
    fn = jax.vmap(partial(jc.ctc_loss, implementation=implementation))
    assert first_operands(target, fn, halves(*shape), ShapeDtypeStruct((*shape[:2], 3), np.int32)) == [part] * calls


def test_per_example_transducer_gradients_are_launched_in_parts():
    """Each example has 2**29 nodes, and is a group of its own in the backward pass."""

    def loss(kernel, encoder, predictor, labels):
        return jc.rnnt_joint_loss(encoder, predictor, kernel, None, labels, implementation="fused").sum()

    rows = halves(8, 1, 2**15, 8), halves(8, 1, 2**14, 8), ShapeDtypeStruct((8, 1, 2**14 - 1), np.int32)
    kernels = kernels_in(lower_for_cuda(jax.vmap(jax.grad(loss), (None, 0, 0, 0)), halves(8, 8), *rows))
    assert [sum(f"::{name}<" in kernel for kernel in kernels) for name in ("Sweep", "FeatureGradients")] == [4, 4]


def test_mapped_recurrent_weights_are_launched_in_parts():
    """All members have 2**32 steps together, which is one too many."""
    init = jax.vmap(lambda key: jc.init_weights(key, "gru", 8, 8, dtype=jnp.bfloat16))
    weights = jax.eval_shape(lambda: init(jax.random.split(jax.random.key(0), 256)))
    fn = jax.vmap(partial(jc.gru, implementation="fused"), (None, 0))
    with planning_for(H100):
        assert len(kernels_in(lower_for_cuda(fn, halves(1, 2**24, 8), weights))) == 2


def upsample(kernel, x, implementation=None):
    y = jc.conv_transpose(x, kernel, strides=2, precision="highest", implementation=implementation)
    return jnp.sin(y.astype(np.float32)).sum()


def test_per_example_convolution_gradients_are_launched_in_parts():
    fn = jax.vmap(jax.grad(partial(upsample, implementation="cudnn")), (None, 0))
    parts = first_operands("conv_filter_grad", fn, halves(2, 2, 2, 32, 64), halves(32, 1, 64, 64, 64, 64))
    assert parts == ["1x128x128x128x512"] * 2


@pytest.mark.gpu
@pytest.mark.parametrize("implementation", ["fused", "cudnn"])
def test_convolutions_in_parts_give_the_same_gradients(implementation, rng, monkeypatch):
    kernels, x = rng.normal(size=(5, 3, 2, 4)).astype("f"), rng.normal(size=(5, 3, 9, 4)).astype("f")
    gradients = lambda name: jax.jit(jax.vmap(jax.grad(partial(upsample, implementation=name), (0, 1))))(kernels, x)
    monkeypatch.setattr(cudnn, "MOST_ELEMENTS", 80)  # Two rows of one member, or one row of two.
    assert_close(gradients(implementation), gradients("xla"), 1e-5)


@pytest.mark.gpu
@pytest.mark.parametrize("channels", [8, 64])
def test_fused_gradients_of_a_row_of_more_than_2_to_the_31_elements(channels):
    places = 8200, 2**16 // channels

    @jax.jit
    def gradients(kernel):
        x = jnp.ones((1, *places, 8), kernel.dtype)
        y, pull_back = jax.vjp(partial(jc.conv_transpose, strides=2, implementation="fused"), x, kernel)
        assert y.size > 2**31
        in_last_rows = lambda a, count: lax.broadcasted_iota(np.int32, a.shape, 1) >= a.shape[1] - count
        dx, dkernel = pull_back(in_last_rows(y, 16).astype(y.dtype))  # They lie past element 2**31.
        return (dx == 4 * channels * in_last_rows(x, 8).astype(dx.dtype)).all(), dkernel

    dx_is_right, dkernel = gradients(jnp.ones((2, 2, channels, 8), jnp.bfloat16))
    assert dx_is_right and (dkernel == 8 * places[1]).all()


def test_a_wide_dilation_is_not_filled_with_zeros():
    def loss(kernel, x, implementation=None):
        return jc.conv_transpose(x, kernel, strides=2, dilation=63, implementation=implementation).sum()

    args = halves(3, 3, 16, 64), halves(8, 64, 64, 64)
    with planning_for(H100):
        assert "cudnn (not fused: its kernels are estimated to be slower" in jc.explain(loss, *args, platform="cuda")[0]
    assert first_operands("conv_data_grad", loss, *args) == ["64x3x3x16"]
    with forcing("cudnn"):
        gradient = jax.grad(partial(loss, implementation="fused"), 1)
        assert first_operands("conv_forward", gradient, *args) == ["8x253x253x16"]
