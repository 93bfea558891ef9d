"""Whatever stands for an array is taken as that array, by the functions and by the layers."""

import flax.linen
import jax
import jax.numpy as jnp
import numpy as np
import pytest
import torch
from flax import nnx

import jax_cudnn as jc
import jax_cudnn.linen
import jax_cudnn.nnx
from all_operations.operations import OPERATIONS, arguments
from support import assert_close, implementations


class Box:
    """No tree, and nothing of an array but the protocol."""

    def __init__(self, array):
        self.array = array

    def __jax_array__(self):
        return self.array


@pytest.mark.parametrize("box", [nnx.Param, Box, lambda a: [Box(row) for row in a]], ids=["param", "box", "list"])
@pytest.mark.parametrize(
    "name", [name for name in OPERATIONS if name not in ("lstm", "gru", "rnn", "scan") and "+" not in name]
)
def test_boxes_under_jit(name, box):
    call = lambda *args: OPERATIONS[name].call(*args, "xla")
    boxed = lambda *args: call(*jax.tree.map(box, args))
    assert_close(jax.jit(boxed)(*arguments(name)), jax.jit(call)(*arguments(name)), 1e-5)


@pytest.mark.parametrize("box", [nnx.Param, Box])
def test_boxes_in_a_recurrent_call_and_its_gradient(box, rng):
    weights = jc.init_weights(jax.random.key(0), "lstm", 2, 3)
    x, h, c = (rng.normal(size=shape).astype("f") for shape in [(2, 4, 2), (1, 2, 3), (1, 2, 3)])

    def gradients(box):
        def loss(*args):
            x, weights, state, lengths = jax.tree.map(box, args)
            return jc.lstm(x, weights, state, lengths=lengths, implementation="xla")[0].sum()

        return jax.jit(jax.value_and_grad(loss, (0, 1, 2)))(x, weights, (h, c), np.array([4, 2]))

    assert_close(gradients(box), gradients(lambda a: a), 1e-5)


@pytest.mark.parametrize("make_key", [jax.random.key, jax.random.PRNGKey])
def test_a_dropout_key_and_a_state_in_variables(make_key, rng):
    weights = jc.init_weights(jax.random.key(0), "lstm", 2, 3, num_layers=2)
    x, h, c = (jnp.asarray(rng.normal(size=shape), "f") for shape in [(2, 4, 2), (2, 2, 3), (2, 2, 3)])
    call = jax.jit(lambda state, key: jc.lstm(x, weights, state, dropout=0.5, key=key, implementation="xla"))
    assert_close(call(nnx.Variable((h, c)), nnx.Variable(make_key(1))), call((h, c), make_key(1)), 0)


def test_params_in_the_decoders(rng):
    decode = lambda logits, path: (jc.ctc_greedy_decode(logits), jc.ctc_label_spans(logits, path))
    logits = jnp.asarray(rng.normal(size=(2, 4, 3)), jnp.float32)
    actual = jax.jit(decode)(nnx.Param(logits), nnx.Variable(logits.argmax(-1)))
    jax.tree.map(np.testing.assert_array_equal, actual, jax.jit(decode)(logits, logits.argmax(-1)))


def build(library, name, x, **options):
    """A layer as a function of its inputs."""
    if library == "nnx":
        sizes = (x.shape[-1], 2, (3,)) if name == "ConvTranspose" else ()
        return getattr(jax_cudnn.nnx, name)(*sizes, rngs=nnx.Rngs(0), **options)
    layer = getattr(jax_cudnn.linen, name)(*((2, (3,)) if name == "ConvTranspose" else ()), **options)
    return lambda *inputs: layer.init_with_output(jax.random.key(0), *inputs)[0]


@pytest.mark.parametrize("dtype", [None, jnp.bfloat16])
@pytest.mark.parametrize("name", ["ConvTranspose", "DivisiveNormalization", "LocalResponseNormalization"])
@pytest.mark.parametrize("library", ["nnx", "linen"])
def test_layers_take_lists_tensors_and_params(library, name, dtype, rng):
    inputs = list(rng.normal(size=(1 + (name == "DivisiveNormalization"), 2, 4, 3)).astype("f"))
    layer = build(library, name, inputs[0], dtype=dtype, implementation="xla")
    expected, param = layer(*inputs), lambda a: nnx.Param(jnp.asarray(a))
    for convert in (np.ndarray.tolist, torch.from_numpy, param):
        actual = layer(*map(convert, inputs))
        assert actual.dtype == expected.dtype
        assert_close(actual, expected, 1e-5)
    with pytest.raises(TypeError, match=f"{name}: (x|inputs) is a str; expected an array"):
        layer("x")


@implementations("xla", "fused")
@pytest.mark.parametrize(
    "dtype, param_dtype, options",
    [
        ("complex64", "float32", dict(padding="SAME")),
        ("float32", "complex64", dict(padding="CIRCULAR")),
        ("complex64", "complex64", dict(padding="VALID", transpose_kernel=True)),
    ],
)
def test_complex_conv_transpose(standard_promotion, dtype, param_dtype, options, implementation, rng):
    x = rng.normal(size=(2, 4, 3, 2)) @ [1, 1j]
    x = (x if dtype == "complex64" else x.real).astype(dtype)
    options = dict(options, strides=(2,), param_dtype=param_dtype, precision="highest", bias_init=nnx.initializers.ones)
    theirs = flax.linen.ConvTranspose(2, (3,), **options)
    ours = jax_cudnn.linen.ConvTranspose(2, (3,), implementation=implementation, **options)

    def train(layer, variables):
        y, pullback = jax.vjp(layer.apply, variables, x)
        return y, pullback(jnp.sin(y))

    with jax.default_device(jax.devices("cpu")[0]):
        variables = jax.device_get(theirs.init(jax.random.key(0), x))
        expected = jax.device_get(train(theirs, variables))
    layer = jax_cudnn.nnx.ConvTranspose(3, 2, (3,), implementation=implementation, rngs=nnx.Rngs(0), **options)
    nnx.update(layer, jax.tree.map(jnp.asarray, variables["params"]))
    pairs = zip(
        jax.tree.leaves((layer(x), train(ours, variables))), jax.tree.leaves((expected[0], expected)), strict=True
    )
    for actual, right in pairs:
        assert actual.dtype == right.dtype
        np.testing.assert_allclose(actual, right, atol=1e-4 * np.abs(right).max())


def test_a_complex_conv_transpose_never_drops_the_imaginary_part(
    standard_promotion,
):
    layer = jax_cudnn.linen.ConvTranspose(2, (3,), preferred_element_type=jnp.float32)
    with pytest.raises(TypeError, match="preferred_element_type is float32; expected None or a complex type"):
        layer.init(jax.random.key(0), np.ones((1, 2, 1), np.complex64))
