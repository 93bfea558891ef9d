"""CTC's errors and limits, and how it composes with JAX's transformations."""

import re
from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.sharding import AxisType, NamedSharding
from jax.sharding import PartitionSpec as P

import jax_cudnn as jc
from ctc import oracle
from ctc.problems import concatenate, draw
from support import assert_close, implementations, kernels_in, lower_for_cuda

Z = np.zeros((1, 3, 3), np.float32)


def loss_of(logits, labels, frames, counts, implementation=None):
    return jc.ctc_loss(logits, labels, logit_lengths=frames, label_lengths=counts, implementation=implementation)


def abstract(batch, frames, vocabulary, count, dtype=np.float32):
    return jax.ShapeDtypeStruct((batch, frames, vocabulary), dtype), jax.ShapeDtypeStruct((batch, count), np.int32)


@pytest.mark.parametrize("fn", [jc.ctc_loss, jc.ctc_align])
@pytest.mark.parametrize(
    "arguments, error, message",
    [
        ({"logits": Z[0]}, ValueError, r"logits has shape \(3, 3\); expected 3 axes"),
        ({"logits": Z.astype(int)}, TypeError, "logits has dtype int64"),
        ({"labels": [1]}, ValueError, r"labels has shape \(1,\); expected 2 axes"),
        ({"labels": [[1.0]]}, TypeError, "labels has dtype float64"),
        ({"labels": [[1]] * 3}, ValueError, "is time_major=False right"),
        ({"labels": [[3]]}, ValueError, r"labels\[0, 0\] is 3; expected a token in 0..2"),
        ({"labels": [[-1, 1]]}, ValueError, r"labels\[0, 0\] is -1.*pass label_lengths"),
        ({"labels": [[1, -1]], "label_lengths": [2]}, ValueError, r"labels\[0, 1\] is -1"),
        ({"labels": [1, 3], "label_lengths": [2]}, ValueError, r"labels\[1\] is 3"),
        ({"labels": [1, 2], "label_lengths": [1]}, ValueError, "label_lengths sum to 1; expected .* labels, 2"),
        ({"logits": Z.repeat(2, 0), "labels": [1, 2], "label_lengths": [1, 2]}, ValueError, "sum to 3; .* labels, 2"),
        ({"normalize": None}, TypeError, "normalize is None"),
        ({"labels": [[0]]}, ValueError, "other than the blank, 0"),
        ({"labels": [[2]], "blank": -1}, ValueError, "other than the blank, 2"),
        ({"logit_lengths": [4]}, ValueError, r"logit_lengths\[0\] is 4; expected a length in 0..3"),
        ({"label_lengths": [-1]}, ValueError, r"label_lengths\[0\] is -1"),
        ({"label_lengths": [1, 1]}, ValueError, r"label_lengths has shape \(2,\)"),
        ({"blank": 3}, ValueError, "blank is 3; expected an index into the 3 tokens"),
        ({"blank": 0.0}, TypeError, "blank is 0.0"),
        ({"time_major": "yes"}, TypeError, "time_major is 'yes'"),
        ({"implementation": "torch"}, ValueError, "implementation is 'torch'"),
    ],
)
def test_bad_arguments(fn, arguments, error, message):
    with pytest.raises(error, match=f"{fn.__name__}: .*{message}"):
        fn(**{"logits": Z, "labels": [[1]], **arguments})


def test_bad_paths_and_lengths():
    with pytest.raises(ValueError, match=r"path\[0, 1\] is 3"):
        jc.ctc_label_spans(Z, [[0, 3, 0]])
    with pytest.raises(ValueError, match=r"path has shape \(1, 2\)"):
        jc.ctc_label_spans(Z, [[0, 1]])
    with pytest.raises(ValueError, match="max_labels is -1"):
        jc.ctc_label_spans(Z, [[0, 1, 0]], max_labels=-1)
    with pytest.raises(ValueError, match=r"logit_lengths\[0\] is 4"):
        jc.ctc_greedy_decode(Z, logit_lengths=[4])
    with pytest.raises(ValueError, match=r"logit_lengths\[0\] is 4"):
        jc.ctc_label_spans(Z, [[0, 1, 0]], logit_lengths=[4])


@pytest.mark.parametrize(
    "fn, implementation, sizes, reason",
    [
        (jc.ctc_align, "cudnn", (1, 3, 3, 1), "cuDNN has no forced alignment"),
        (jc.ctc_loss, "cudnn", (1, 600, 3, 256), "at most 255 labels"),
        (jc.ctc_loss, "cudnn", (64, 1024, 32768, 1), r"fewer than 2\^31 logits"),
        (jc.ctc_loss, "fused", (1, 3, 3, 1, np.float64), "not float64"),
        (jc.ctc_loss, "fused", (1, 500_001, 3, 300), "at most 500000 frames"),
        (jc.ctc_align, "fused", (1, 3, 2**24 + 1, 1), "at most 16777216 tokens"),
    ],
)
def test_past_a_limit_the_default_still_answers(x64, fn, implementation, sizes, reason):
    with pytest.raises(NotImplementedError, match=reason):
        jax.eval_shape(partial(fn, implementation=implementation), *abstract(*sizes))
    assert jax.tree.leaves(jax.eval_shape(fn, *abstract(*sizes)))[-1].shape == sizes[:1]


@pytest.mark.extension
@pytest.mark.parametrize(
    "fn, kernels",
    [
        (jc.ctc_align, ["Normalizers", "Sweep", "Path"]),
        (jax.grad(lambda x, y: jc.ctc_loss(x, y).sum()), ["Normalizers", "Sweep", "Shares", "Gradient"]),
    ],
)
def test_a_gpu_gets_our_kernels(fn, kernels):
    launched = kernels_in(lower_for_cuda(fn, *abstract(2, 50, 7, 9)))
    assert [re.match(r"ctc::(\w+)", name)[1] for name in launched] == kernels


@pytest.mark.extension
def test_cudnn_is_called_once_for_the_loss_and_its_gradient():
    gradient = jax.grad(lambda x, y: jc.ctc_loss(x, y, implementation="cudnn").sum())
    program = lower_for_cuda(gradient, *abstract(2, 50, 7, 9))
    assert re.findall(r"custom_call @jax_cudnn_(\w+)", program) == ["ctc_loss"]


@implementations("fused")
@pytest.mark.parametrize("time_major", [False, True])
def test_fused_copies_no_logits(implementation, time_major):
    loss = partial(jc.ctc_loss, time_major=time_major, implementation=implementation)
    compiled = jax.jit(jax.grad(lambda x, y: loss(x, y).sum())).lower(*abstract(32, 32, 4096, 3)).compile()
    assert compiled.memory_analysis().temp_size_in_bytes < 32 * 32 * 4096


def test_plain_alignment_keeps_under_two_bytes_for_each_frame_and_label():
    compiled = jax.jit(partial(jc.ctc_align, implementation="xla")).lower(*abstract(2, 20_000, 32, 4000)).compile()
    assert compiled.memory_analysis().temp_size_in_bytes < 2 * (2 * 20_000 * 4000)


@implementations("fused")
def test_fused_loss_alone_stores_no_lattice(implementation):
    compiled = (
        jax.jit(partial(jc.ctc_loss, implementation=implementation)).lower(*abstract(4, 2000, 900, 800)).compile()
    )
    assert compiled.memory_analysis().temp_size_in_bytes < 4 * 2000 * 32


@implementations()
def test_derivatives_of_every_mode_and_order(implementation, rng):
    logits, *targets = draw(rng, 3, 9, 4, 3)
    direction = rng.standard_normal(logits.shape, np.float32)
    total = jax.checkpoint(lambda x: loss_of(x, *targets, implementation).sum())

    @jax.jit
    def derivatives(x):
        along = lambda fn: jax.jvp(fn, (x,), (direction,))[1]
        return along(total), along(jax.grad(total)), jax.grad(lambda x: jnp.vdot(jax.grad(total)(x), direction))(x)

    gradient = lambda step: oracle.loss(logits + step * direction.astype(np.float64), *targets)[1]
    curvature = (gradient(1e-5) - gradient(-1e-5)) / 2e-5
    assert_close(derivatives(logits), (np.vdot(gradient(0), direction), curvature, curvature), 1e-4)


@implementations()
def test_vmap(implementation, rng):
    logits, *targets = draw(rng, 3, 9, 4, 3)
    stack = np.stack([logits, 2 * logits], 1)
    gradient = jax.grad(lambda x: loss_of(x, *targets, implementation).sum())
    expected = np.stack([oracle.loss(stack[:, i], *targets)[1] for i in range(2)])
    assert_close(jax.jit(jax.vmap(gradient, 1))(stack), expected, 1e-5)


def everything(logits, labels, frames, counts):
    losses, pullback = jax.vjp(lambda x: loss_of(x, labels, frames, counts), logits)
    path, score = jc.ctc_align(logits, labels, logit_lengths=frames, label_lengths=counts)
    spans = jc.ctc_label_spans(logits, path, logit_lengths=frames, max_labels=labels.shape[1])
    return losses, pullback(losses), path, score, spans, jc.ctc_greedy_decode(logits, logit_lengths=frames)


@pytest.fixture(scope="module")
def example():
    arrays = draw(np.random.default_rng(0), 4, 12, 5, 3)
    return arrays, jax.jit(everything)(*arrays)


@pytest.mark.parametrize("mode", ["auto", "explicit", "shard_map"])
def test_a_sharded_batch_stays_sharded(example, mode):
    kind = AxisType.Explicit if mode == "explicit" else AxisType.Auto
    mesh = jax.make_mesh((2,), ("rows",), (kind,), devices=jax.devices("cpu")[:2])
    by_row = NamedSharding(mesh, P("rows"))
    fn = jax.shard_map(everything, mesh=mesh, in_specs=P("rows"), out_specs=P("rows"))
    with jax.set_mesh(mesh):
        out = jax.jit(fn if mode == "shard_map" else everything)(*jax.device_put(example[0], by_row))
    assert all(leaf.sharding.is_equivalent_to(by_row, leaf.ndim) for leaf in jax.tree.leaves(out))
    assert_close(out, example[1], 1e-5)


@pytest.mark.parametrize("kind", [AxisType.Auto, AxisType.Explicit])
def test_a_sharded_batch_takes_every_form_of_labels(example, kind):
    logits, labels, frames, counts = example[0]
    mesh = jax.make_mesh((2,), ("rows",), (kind,), devices=jax.devices("cpu")[:2])
    by_row = NamedSharding(mesh, P("rows"))
    joined = np.pad(concatenate(labels, counts), (0, counts.sum() % 2), constant_values=-1)
    for arrays in [(joined, frames, counts), (np.where(np.arange(3) < counts[:, None], labels, -1), frames, None)]:
        with jax.set_mesh(mesh):
            losses = jax.jit(loss_of)(*jax.device_put((logits, *arrays), by_row))
        assert losses.sharding.is_equivalent_to(by_row, 1)
        assert_close(losses, example[1][0], 1e-5)


def test_export_of_concatenated_labels(example):
    logits, labels, frames, counts = example[0]
    arrays = logits, concatenate(labels, counts), frames, counts
    specs = jax.export.symbolic_args_specs(arrays, ("b, t, v", "n", "b", "b"))
    assert_close(jax.export.export(jax.jit(loss_of))(*specs).call(*arrays), example[1][0], 1e-5)


def test_export_with_symbolic_shapes(example):
    specs = jax.export.symbolic_args_specs(example[0], ("b, t, v", "b, l", "b", "b"))
    assert_close(jax.export.export(jax.jit(everything))(*specs).call(*example[0]), example[1], 1e-5)


@pytest.mark.parametrize("dtype", [np.int64, np.uint64])
def test_wide_labels_do_not_wrap_into_range(dtype):
    labels = np.array([[1, 2], [1, 2**32 + 2], [1, 2**32 + 2]], dtype)
    loss = jax.jit(lambda counts: jc.ctc_loss(Z.repeat(3, 0), labels, label_lengths=counts))(np.array([2, 2, 1]))
    assert np.isnan(loss).tolist() == [False, True, False]
