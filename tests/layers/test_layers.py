"""The Flax layers: their stored trees, their agreement with the functions and with Flax, and Flax's transformations."""

import jax
import jax.numpy as jnp
import numpy as np
import orbax.checkpoint as ocp
import pytest
from flax import linen as nn
from flax import nnx, serialization

import jax_cudnn as jc
import jax_cudnn.linen as our_linen
import jax_cudnn.nnx as our_nnx
from jax_cudnn import interop
from support import assert_close, implementations

X = np.random.default_rng(0).normal(size=(2, 4, 3)).astype(np.float32)
LENGTHS = np.array([4, 2])


def noise(key, shape, dtype):
    """An initializer that compiles nothing."""
    return jnp.asarray(np.random.default_rng(shape).uniform(-0.5, 0.5, shape).astype(dtype))


INITS = {"kernel_init": noise, "recurrent_kernel_init": noise, "bias_init": noise}


def params_of(layer):
    return nnx.to_pure_dict(nnx.state(layer, nnx.Param))


@pytest.mark.parametrize(
    "name, options, tree",
    [
        (
            "LSTM",
            {"num_layers": 2, "bidirectional": True, "projection_features": 2},
            {
                **{"weight_ih_l0": (20, 3), "weight_ih_l0_reverse": (20, 3)},
                **{"weight_ih_l1": (20, 4), "weight_ih_l1_reverse": (20, 4)},
                **{
                    f"{stem}_{place}": shape
                    for stem, shape in dict(weight_hh=(20, 2), bias_ih=(20,), bias_hh=(20,), weight_hr=(2, 5)).items()
                    for place in ("l0", "l0_reverse", "l1", "l1_reverse")
                },
            },
        ),
        ("GRU", {}, {"weight_ih_l0": (15, 3), "weight_hh_l0": (15, 5), "bias_ih_l0": (15,), "bias_hh_l0": (15,)}),
        ("RNN", {"use_bias": False, "reverse": True}, {"weight_ih_l0": (5, 3), "weight_hh_l0": (5, 5)}),
        ("ConvTranspose", {"kernel_size": 2}, {"kernel": (2, 3, 5), "bias": (5,)}),
        ("ConvTranspose", {"kernel_size": 2, "transpose_kernel": True, "use_bias": False}, {"kernel": (2, 5, 3)}),
    ],
)
def test_stored_tree(standard_promotion, name, options, tree):
    options = {**options, "param_dtype": jnp.bfloat16}
    state = jax.eval_shape(
        lambda: nnx.to_pure_dict(nnx.state(getattr(our_nnx, name)(3, 5, **options, rngs=nnx.Rngs(0))))
    )
    variables = jax.eval_shape(getattr(our_linen, name)(5, **options).init, jax.random.key(0), X)
    expected = {key: jax.ShapeDtypeStruct(shape, jnp.bfloat16) for key, shape in tree.items()}
    assert state == expected
    assert variables == {"params": expected}


@pytest.mark.parametrize(
    "name, options",
    [("LSTM", {"cell_clip": 0.1}), ("GRU", {"reverse": True}), ("RNN", {"activation": "relu", "time_major": True})],
)
def test_recurrent_layers_call_the_functions(name, options):
    layer = getattr(our_nnx, name)(3, 5, **options, **INITS, rngs=nnx.Rngs(0))
    x = X.swapaxes(0, 1) if "time_major" in options else X
    h = np.full((1, 2, 5), 0.3, np.float32)
    state, ragged = (h, -h) if name == "LSTM" else h, {"lengths": LENGTHS, "resets": x[..., 0] > 0.5}
    expected = getattr(jc, name.lower())(x, layer.get_weights(), state, **options, **ragged)
    assert_close(layer(x, state, **ragged), expected, 0)
    linen = getattr(our_linen, name)(5, **options)
    assert_close(linen.apply({"params": params_of(layer)}, x, state, **ragged), expected, 0)


@pytest.mark.parametrize("name", ["DivisiveNormalization", "LocalResponseNormalization"])
def test_normalization_layers_call_the_functions(name):
    options = {"size": 2, "alpha": 0.5, "beta": 0.6, "k": 1.5, "channels_first": True}
    fn, args = (jc.divisive_normalization, (X, X / 2)) if name[0] == "D" else (jc.local_response_normalization, (X,))
    expected = fn(*(a.astype(jnp.bfloat16) for a in args), **options)
    layer, linen = (getattr(module, name)(**options, dtype=jnp.bfloat16) for module in (our_nnx, our_linen))
    y, variables = linen.init_with_output(jax.random.key(0), *args)
    assert not variables and not nnx.state(layer)
    assert y.dtype == layer(*args).dtype == jnp.bfloat16
    assert_close([y, layer(*args)], [expected, expected], 0)


@pytest.mark.parametrize(
    "name, sizes",
    [("GRU", [3, 5]), ("ConvTranspose", [3, 5, 2]), ("DivisiveNormalization", []), ("LocalResponseNormalization", [])],
)
def test_implementation_is_passed_on(name, sizes):
    layer = lambda x: getattr(our_nnx, name)(*sizes, implementation="xla", rngs=nnx.Rngs(0))(x)
    linen = lambda x: getattr(our_linen, name)(*sizes[1:], implementation="xla").init(jax.random.key(0), x)
    assert [line.split(": ")[1] for fn in (layer, linen) for line in jc.explain(fn, X)] == ["xla (as asked)"] * 2


def test_initializers():
    ones = nn.initializers.ones
    layer = our_nnx.RNN(400, 25, kernel_init=nn.initializers.lecun_normal(), bias_init=ones, rngs=nnx.Rngs(0))
    (weights,) = jax.device_get(layer.get_weights())
    assert weights.w_ih.std() == pytest.approx(400**-0.5, rel=0.05)  # The fan-in is I, though it is the last axis.
    assert 0.19 < -weights.w_hh.min() <= 0.2 and 0.19 < weights.w_hh.max() <= 0.2
    assert (weights.b_ih == 1).all() and (weights.b_hh == 1).all()


@implementations()
def test_mixed_precision_training(implementation):
    @nnx.jit
    def run(layer):
        state = jnp.zeros((1, 2, 5), layer.dtype), jnp.zeros((1, 2, 5), jnp.float32)
        loss = lambda y, state: (y.astype(jnp.float32).sum(), (y, state))
        return nnx.grad(lambda layer: loss(*layer(X, state)), has_aux=True)(layer)

    make = lambda **options: our_nnx.LSTM(3, 5, **INITS, **options, rngs=nnx.Rngs(0))
    gradients, (y, (h, c)) = actual = run(make(dtype=jnp.bfloat16, implementation=implementation))
    assert (y.dtype, h.dtype, c.dtype) == (jnp.bfloat16, jnp.bfloat16, jnp.float32)
    assert {g.dtype for g in jax.tree.leaves(gradients)} == {np.dtype(np.float32)}
    assert_close(actual, run(make(dtype=jnp.float32, implementation="xla")), 3e-2)


def test_nnx_dropout():
    make = lambda rngs, dropout=0.5: our_nnx.RNN(3, 5, num_layers=2, dropout=dropout, **INITS, rngs=rngs)
    layer, plain = make(nnx.Rngs(0)), make(nnx.Rngs(0), 0.0)(X)
    run = nnx.jit(lambda layer: layer(X)[0])
    assert not np.allclose(run(layer), run(layer))
    expected = jc.rnn(X, layer.get_weights(), dropout=0.5, key=nnx.Rngs(dropout=1).dropout())
    assert_close(layer(X, rngs=nnx.Rngs(dropout=1)), expected, 0)
    assert_close(layer(X, deterministic=True), plain, 0)
    assert_close(nnx.view(layer, deterministic=True)(X), plain, 0)
    layer.eval()
    assert_close(layer(X), plain, 0)
    layer.train()
    assert not np.allclose(layer(X)[0], plain[0])
    with pytest.raises(ValueError, match="no 'dropout' stream"):
        make(nnx.Rngs(params=0))(X)


def test_linen_dropout():
    layer = our_linen.RNN(5, num_layers=2, dropout=0.5, **INITS)
    plain, variables = layer.init_with_output(jax.random.key(0), X, deterministic=True)
    assert_close(plain, jc.rnn(X, interop.from_torch(variables["params"])), 0)
    run = lambda seed: layer.apply(variables, X, deterministic=False, rngs={"dropout": jax.random.key(seed)})[0]
    assert np.array_equal(run(0), run(0)) and not np.allclose(run(0), run(1))
    with pytest.raises(ValueError, match="deterministic"):
        layer.apply(variables, X)


def test_nnx_vmap_over_an_ensemble():
    ensemble = nnx.jit(nnx.vmap(lambda key: our_nnx.RNN(3, 5, use_bias=False, rngs=nnx.Rngs(key))))(
        jax.random.split(jax.random.key(0), 2)
    )
    y, _ = nnx.vmap(lambda layer: layer(X))(ensemble)
    members = [jax.tree.map(lambda w, i=i: np.asarray(w)[i], ensemble.get_weights()) for i in range(2)]
    assert_close(y, np.stack([jc.rnn(X, weights)[0] for weights in members]), 2e-3)
    assert not np.allclose(y[0], y[1])


def test_linen_remat_replays_dropout():
    def gradient(cls):
        layer = cls(5, num_layers=2, dropout=0.5, deterministic=False, **INITS)
        rngs = {"params": jax.random.key(0), "dropout": jax.random.key(1)}
        loss = lambda variables: layer.apply(variables, X, lengths=LENGTHS, rngs=rngs)[0].sum()
        return jax.jit(lambda: jax.grad(loss)(layer.init(rngs, X)))()

    assert_close(gradient(nn.remat(our_linen.RNN)), gradient(our_linen.RNN), 1e-5)


def test_orbax_round_trip(tmp_path):
    def make(**options):
        upsample = our_nnx.ConvTranspose(3, 3, 2, 2, rngs=nnx.Rngs(0), kernel_init=options.get("kernel_init", noise))
        return nnx.Sequential(upsample, our_nnx.RNN(3, 5, num_layers=2, dropout=0.5, **options, rngs=nnx.Rngs(0)))

    model = make(**INITS)
    model(X)  # Advances dropout's stream, which is saved too.
    graph, abstract = nnx.split(make(**dict.fromkeys(INITS, nn.initializers.zeros)))
    with ocp.StandardCheckpointer() as checkpointer:
        checkpointer.save(tmp_path / "nnx", nnx.state(model))
        checkpointer.save(tmp_path / "linen", {"params": params_of(model.layers[1])})
        checkpointer.wait_until_finished()
        restored = nnx.merge(graph, checkpointer.restore(tmp_path / "nnx", abstract))
        variables = checkpointer.restore(tmp_path / "linen")
    assert_close(restored(X), model(X), 0)
    assert_close(our_linen.RNN(5, num_layers=2).apply(variables, X), model.layers[1](X, deterministic=True), 0)


def test_set_weights():
    layer = our_nnx.RNN(3, 5, **INITS, rngs=nnx.Rngs(0))
    weights = jc.CellWeights(*(np.full(shape, 0.5, np.float16) for shape in [(5, 3), (5, 5), (5,)]))
    layer.set_weights([weights])
    assert_close(layer.get_weights(), [weights._replace(b_hh=np.zeros(5))], 0)
    assert layer.weight_ih_l0.dtype == jnp.float32
    with pytest.raises(ValueError, match=r"bias_ih_l0, weights have none and this layer has shape \(5,\)"):
        layer.set_weights([weights._replace(b_ih=None)])
    with pytest.raises(ValueError, match=r"weight_ih_l0, weights have shape \(5, 2\)"):
        layer.set_weights([weights._replace(w_ih=weights.w_ih[:, :2])])


# Three axes a case, so that one program holds a window below, at and above its stride, odd and even.
GEOMETRIES = [
    {"kernel_size": (3, 4, 2), "strides": (2, 1, 3)},
    {"kernel_size": (2, 3, 4), "strides": (2, 4, 3), "kernel_dilation": (1, 3, 2)},
]


def assert_like_flax(x, options):
    theirs = nn.ConvTranspose(2, **options, kernel_init=noise, bias_init=noise, precision="highest")
    ours = our_linen.ConvTranspose(2, **options, precision="highest")

    @jax.jit
    def run(x):
        expected, variables = theirs.init_with_output(jax.random.key(0), x)
        return ours.apply(variables, x), expected

    actual, expected = run(x)
    assert actual.dtype == expected.dtype
    assert_close(actual, expected, 1e-5 if actual.dtype == jnp.float32 else 2e-2)


@pytest.mark.parametrize("transpose_kernel", [False, True])
@pytest.mark.parametrize("padding", ["SAME", "VALID", "CIRCULAR", 1, [(0, 5), 2, (3, -1)]], ids=str)
def test_conv_transpose_is_flaxs(rng, padding, transpose_kernel):
    x = rng.normal(size=(1, 3, 4, 3, 3)).astype(np.float32)
    for geometry in GEOMETRIES:
        assert_like_flax(x, {**geometry, "padding": padding, "transpose_kernel": transpose_kernel})


def test_an_axis_can_be_circular_by_itself():
    options = {"kernel_size": (3, 1), "strides": (2, 1), "kernel_init": noise, "precision": "highest"}
    expected, variables = nn.ConvTranspose(2, padding="CIRCULAR", **options).init_with_output(jax.random.key(0), X)
    assert_close(our_linen.ConvTranspose(2, padding=("CIRCULAR", 0), **options).apply(variables, X), expected, 1e-5)


@pytest.mark.parametrize(
    "shape, options",
    [
        ((4, 3), {"kernel_size": 3, "use_bias": False}),
        ((2, 3, 4, 3), {"kernel_size": 2, "strides": 2, "mask": np.tri(3, 2, dtype=np.float32)[None].repeat(2, 0)}),
        ((2, 4, 4, 3), {"kernel_size": (3, 3), "strides": (2, 2), "dtype": jnp.bfloat16}),
        ((2, 4, 3), {"kernel_size": 3, "dtype": jnp.bfloat16, "preferred_element_type": jnp.float32}),
    ],
    ids=["no batch", "two batch axes and a mask", "bfloat16", "preferred_element_type"],
)
def test_conv_transpose_options_are_flaxs(standard_promotion, rng, shape, options):
    assert_like_flax(rng.normal(size=shape).astype(np.float32), options)


def test_flax_checkpoints_load_unchanged():
    options = {"kernel_size": 3, "strides": 2, "padding": "CIRCULAR", "precision": "highest"}
    theirs = nnx.ConvTranspose(3, 2, **options, kernel_init=noise, bias_init=noise, rngs=nnx.Rngs(0))
    ours = our_nnx.ConvTranspose(3, 2, **options, kernel_init=nn.initializers.ones, rngs=nnx.Rngs(0))
    assert_close(nnx.merge(nnx.graphdef(ours), nnx.state(theirs))(X), theirs(X), 1e-5)

    class Model(nn.Module):  # The layer's automatic name is part of the checkpoint.
        library: object

        @nn.compact
        def __call__(self, x):
            return self.library.ConvTranspose(2, **options, kernel_init=noise)(x)

    expected, variables = Model(nn).init_with_output(jax.random.key(0), X)
    restored = serialization.msgpack_restore(serialization.to_bytes(variables))
    assert_close(Model(our_linen).apply(restored, X), expected, 1e-5)


@pytest.mark.parametrize("transpose_kernel, shape", [(False, (3, 2, 6)), (True, (3, 3, 4))])
def test_conv_transpose_groups(rng, transpose_kernel, shape):
    x = rng.normal(size=(2, 5, 4)).astype(np.float32)
    options = {"kernel_size": 3, "strides": 2, "transpose_kernel": transpose_kernel, "precision": "highest"}
    layer = our_nnx.ConvTranspose(4, 6, **options, feature_group_count=2, kernel_init=noise, rngs=nnx.Rngs(0))
    kernel = np.asarray(layer.kernel[...])
    assert kernel.shape == shape
    one = lambda x, kernel: nn.ConvTranspose(3, **options, use_bias=False).apply({"params": {"kernel": kernel}}, x)
    expected = np.concatenate(list(map(one, np.split(x, 2, -1), np.split(kernel, 2, -1))), -1)
    linen = our_linen.ConvTranspose(6, **options, feature_group_count=2)
    assert_close([layer(x), linen.apply({"params": params_of(layer)}, x)], [expected, expected], 1e-5)


@pytest.mark.parametrize(
    "options, message",
    [
        ({"feature_group_count": 2}, "feature_group_count is 2; expected a divisor"),
        ({"padding": "CAUSAL"}, "padding is 'CAUSAL'"),
        ({"strides": (1, 2)}, r"strides is \(1, 2\)"),
        ({"mask": np.ones((2, 3))}, r"mask has shape \(2, 3\)"),
        ({"kernel_size": (2, 2, 2)}, "expected 3 spatial axes"),
    ],
)
def test_conv_transpose_errors(options, message):
    with pytest.raises(ValueError, match=message):
        jax.eval_shape(our_linen.ConvTranspose(4, **{"kernel_size": 2, **options}).init, jax.random.key(0), X)


def test_conv_transpose_checks_its_input_features():
    with pytest.raises(ValueError, match="expected 4 features in its last axis"):
        our_nnx.ConvTranspose(4, 4, 3, kernel_init=noise, rngs=nnx.Rngs(0))(X)


def test_conv_transpose_takes_a_numpy_window_and_an_empty_circle():
    layer = our_nnx.ConvTranspose(3, 4, np.array([3]), 2, padding="CIRCULAR", kernel_init=noise, rngs=nnx.Rngs(0))
    assert [y.shape for y in jax.eval_shape(lambda: [layer(X), layer(X[:, :0])])] == [(2, 8, 4), (2, 0, 4)]


@pytest.mark.parametrize(("given", "stored"), [(("in", "out"), ("out", "in")), (("in",), (None, "in"))])
def test_axis_names_follow_the_transposed_weights(given, stored):
    params = our_linen.GRU(4, kernel_init=nn.with_partitioning(noise, given)).init(jax.random.key(0), X)["params"]
    with jax.set_mesh(jax.make_mesh((1, 1), ("in", "out"), axis_types=(jax.sharding.AxisType.Auto,) * 2)):
        layer = our_nnx.GRU(3, 4, kernel_init=nnx.with_partitioning(noise, given), rngs=nnx.Rngs(0))
    specs = nn.get_partition_spec(params), nnx.to_pure_dict(nnx.get_partition_spec(nnx.state(layer)))
    for spec, tree in zip(specs, (params, nnx.state(layer))):
        assert spec["weight_ih_l0"] == jax.sharding.PartitionSpec(*stored)
        np.testing.assert_array_equal(interop.from_torch(tree)[0].w_ih, noise(None, (3, 12), "f").T)


def test_from_torch_skips_the_dropout_stream():
    layer = our_nnx.GRU(3, 4, dropout=0.1, rngs=nnx.Rngs(0))
    assert_close(interop.from_torch(nnx.state(layer)), layer.get_weights(), 0)


def test_a_narrow_recurrent_layer_works_under_strict_promotion():
    layer = our_nnx.GRU(3, 5, param_dtype=jnp.bfloat16, rngs=nnx.Rngs(0))
    assert layer(X)[0].dtype == jnp.float32
