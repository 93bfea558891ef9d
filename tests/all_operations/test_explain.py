"""What `explain` takes, and what it leaves alone."""

import functools
import types

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import nnx

import jax_cudnn as jc
import jax_cudnn.linen
import jax_cudnn.nnx
from all_operations.operations import PAIRS, arguments, expected, function, train
from jax_cudnn._core import extension
from support import assert_close

X, LENGTHS = np.ones((2, 3, 4), np.float32), np.array([3, 1])
LINES = ["gru: fused"]
explain = functools.partial(jc.explain, platform="cuda")


class Model(nnx.Module):
    def __init__(self):
        rngs = nnx.Rngs(0)
        self.norm, self.drop = nnx.BatchNorm(4, rngs=rngs), nnx.Dropout(0.5, rngs=rngs)
        self.gru = jax_cudnn.nnx.GRU(4, 4, num_layers=2, dropout=0.5, rngs=rngs)
        self.calls = 0

    def __call__(self, x, **options):
        self.calls += 1
        return self.gru(self.drop(self.norm(x)), **options)[0]

    def loss(self, x, **options):
        return self(x, **options).sum()


class NoTree(Model, pytree=False):
    pass


def snapshot(model):
    plain = lambda a: jax.random.key_data(a) if jnp.issubdtype(a.dtype, jax.dtypes.prng_key) else a
    return model.calls, [plain(a).tolist() for a in jax.tree.leaves(nnx.state(model))]


WAYS = {
    "layer": lambda model: explain(model, X, lengths=LENGTHS),
    "method": lambda model: explain(model.loss, X, lengths=LENGTHS, deterministic=False),
    "partial": lambda model: explain(functools.partial(model.loss, deterministic=True), X),
    "argument": lambda model: explain(Model.loss, model, X),
    "keyword": lambda model: explain(lambda x, net: (net, net(x), "anything"), X, net=model),
    "func": lambda model: explain(functools.partial(lambda x, func: func(x), func=None), X, func=model),
    "jit": lambda model: explain(nnx.jit(nnx.grad(Model.loss)), model, X),
}


@pytest.mark.parametrize("kind, way", [(Model, way) for way in WAYS] + [(NoTree, "layer"), (NoTree, "argument")])
def test_an_nnx_layer_is_left_unchanged(kind, way):
    model = kind()
    before = snapshot(model)
    assert WAYS[way](model) == LINES
    assert snapshot(model) == before
    assert_close(model(X), kind()(X), 1e-5)


def test_shapes_stand_for_arrays_anywhere():
    like = lambda a: jax.ShapeDtypeStruct(a.shape, jax.dtypes.canonicalize_dtype(a.dtype))
    assert explain(nnx.eval_shape(Model), like(X), lengths=like(LENGTHS)) == LINES


def test_what_is_no_array_stays_static():
    model = jax_cudnn.linen.GRU(4, num_layers=2, dropout=0.5)
    variables = model.init(jax.random.key(0), X, deterministic=True)
    assert explain(model.apply, variables, X, deterministic=True) == LINES
    assert explain(model.apply, variables, X, deterministic=False, rngs={"dropout": jax.random.key(0)}) == LINES
    options = dict(input_size=6, strides=np.array([2]), padding="SAME", implementation="xla")
    assert explain(jc.conv_data_grad, X, np.ones((2, 1, 4), "f"), **options) == ["conv_data_grad: xla (as asked)"]


def test_positional_numbers_are_traced():
    run = lambda x, step, name: jc.local_response_normalization(x * step.astype(x.dtype), implementation=name)
    assert explain(run, X, 3, "xla") == ["local_response_normalization: xla (as asked)"]


@pytest.fixture
def bare_machine(monkeypatch):
    monkeypatch.setattr(extension, "_MODULE", "jax_cudnn._absent")
    monkeypatch.setattr(extension, "gpu", lambda: None)
    for name in ("load", "obstacle", "cudnn_obstacle"):
        monkeypatch.setattr(extension, name, getattr(extension, name).__wrapped__)


@pytest.mark.parametrize("name, implementation", [pair for pair in PAIRS if pair[1] in ("cudnn", "fused")])
def test_a_bare_machine_answers_for_a_named_implementation(bare_machine, name, implementation):
    lines = explain(train(function(name, implementation)), *arguments(name))
    assert lines == [f"{name}: {implementation} (as asked)"]


@pytest.mark.parametrize("name", ["lstm", "ctc_loss", "divisive_normalization"])
def test_a_bare_machine_answers_as_an_h100_and_real_calls_do_not(bare_machine, name):
    fn, args = jax.jit(function(name, None)), arguments(name)
    assert explain(fn, *args) == [f"{name}: fused"]
    assert "jax_cudnn_" not in str(jax.make_jaxpr(fn)(*args))
    assert_close(fn(*args), expected(name)(*args)[0], 5e-3)
    assert explain(fn, *args) == [f"{name}: fused"]
    named = jax.jit(function(name, "fused"))
    explain(named, *args)
    with pytest.raises(NotImplementedError, match="without its CUDA extension"):
        named(*args)


def test_a_gpu_with_a_broken_install_gets_the_truth(bare_machine, monkeypatch):
    monkeypatch.setattr(extension, "gpu", lambda: types.SimpleNamespace(compute_capability="9.0", core_count=132))
    monkeypatch.setattr(extension, "warn_once", lambda reason: None)
    (line,) = explain(function("lstm", None), *arguments("lstm"))
    assert line.startswith("lstm: xla (not fused: jax_cudnn was installed without its CUDA extension")
