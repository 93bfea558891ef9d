"""`rnnt_loss` and `rnnt_joint_loss`. The tests of `all_operations` take them through transformations and sharding."""

from functools import partial

import jax
import numpy as np
import pytest
from jax.experimental import checkify

import jax_cudnn as jc
from jax_cudnn._rnnt import xla
from jax_cudnn._rnnt.problem import JointProblem
from rnnt import oracle
from rnnt.problems import check_random_problem, draw_joint, draw_logits, draw_targets, loss_and_gradients
from support import assert_close, implementations

zeros = partial(np.zeros, dtype=np.float32)
LOGITS = {"logits": zeros((1, 2, 2, 3)), "labels": [[1]]}
JOINT = {"encoder": zeros((1, 2, 4)), "predictor": zeros((1, 2, 4)), "kernel": zeros((4, 3)), "bias": None}
JOINT |= {"labels": [[1]]}


pytestmark = pytest.mark.usefixtures("unoptimized")


@pytest.mark.parametrize("seed", range(3))
def test_random_problems(seed):
    assert check_random_problem(seed, "xla")


def test_the_sum_over_every_alignment(rng, xla_or_fused):
    targets = draw_targets(rng, 8, 5, 4, 3, blank=2)
    targets[1][:] = targets[1].clip(1)
    logits = draw_logits(rng, (8, 5, 5, 3), *targets[1:], scale=2)
    expected = oracle.loss(logits, *targets, 2, oracle.by_enumeration)
    assert_close(oracle.loss(logits, *targets, 2), expected, 1e-12)
    assert_close(loss_and_gradients([logits], *targets, blank=-1, implementation=xla_or_fused), expected, 1e-6)


def test_torchaudio_agrees(rng):
    torch, torchaudio = pytest.importorskip("torch"), pytest.importorskip("torchaudio")
    labels, frames, counts = draw_targets(rng, 8, 5, 4, 3, blank=2)
    targets, logits = (labels.clip(0, 1), frames.clip(1), counts), rng.standard_normal((8, 5, 5, 3), np.float32)
    scores = torch.tensor(logits, requires_grad=True)
    losses = torchaudio.functional.rnnt_loss(scores, *map(torch.tensor, targets), reduction="none")
    expected = losses.detach(), *torch.autograd.grad(losses.sum(), scores)
    assert_close(loss_and_gradients([logits], *targets, blank=-1), expected, 1e-5)


@pytest.mark.parametrize("offset", [2**23, 3e7, -1e8, 3e38])
def test_an_offset_of_any_size_changes_nothing(rng, xla_or_fused, offset):
    targets = draw_targets(rng, 3, 20, 5, 4)
    targets[1][:] = targets[1].clip(1)
    logits = draw_logits(rng, (3, 20, 6, 4), *targets[1:], scale=4)
    logits[:, ::2] += offset
    losses, (gradient,) = loss_and_gradients([logits], *targets, implementation=xla_or_fused)
    assert_close((losses, gradient), oracle.loss(logits - logits.max(-1, keepdims=True), *targets), 1e-5)


def test_a_loss_far_past_1e7_stays_right(rng, xla_or_fused):
    targets = draw_targets(rng, 1, 20, 5, 4)
    logits = draw_logits(rng, (1, 20, 6, 4), *targets[1:])
    logits[..., targets[0][0, 0]] = -1e9
    losses, _ = loss_and_gradients([logits], *targets, implementation=xla_or_fused)
    assert_close(losses, oracle.loss(logits, *targets)[0], 1e-5)


def test_a_long_row_keeps_its_digits(rng, xla_or_fused):
    """At this scale, the row's log-probability is far below -10,000, where a float32 has three decimals."""
    targets = draw_targets(rng, 1, 2000, 150, 3)
    logits = draw_logits(rng, (1, 2000, 151, 3), *targets[1:], scale=3)
    logits[..., 0] -= 8
    losses, (gradient,) = loss_and_gradients([logits], *targets, implementation=xla_or_fused)
    expected = oracle.loss(logits, *targets)
    assert losses[0] > 1e4 and np.abs(gradient - expected[1]).max() < 5e-5
    np.testing.assert_allclose(losses, expected[0], 1e-6)


def test_unusual_rows(rng, xla_or_fused):
    """Rows: no labels; nothing; no frames; a label forbidden; NaN; +inf; a bad label; two bad lengths; ordinary."""
    logits, labels = rng.standard_normal((10, 2, 3, 4), np.float32), np.tile([1, 2], (10, 1))
    frames, counts = np.array([2, 0, 0, 2, 2, 2, 2, 3, 2, 2]), np.array([0, 0, 1, 2, 2, 2, 2, 2, -1, 2])
    logits[3, ..., 2], logits[4, 0, 2, 3], logits[5, 1, 0, 3], labels[6, 1] = -np.inf, np.nan, np.inf, 0
    losses, (gradient,) = loss_and_gradients([logits], labels, frames, counts, implementation=xla_or_fused)
    assert losses[1:4].tolist() == [0, np.inf, np.inf] and not gradient[1:4].any()
    assert np.isnan(losses[4:9]).all() and np.isnan(gradient[4:9]).all()
    assert_close((losses[::9], gradient[::9]), oracle.loss(*(a[::9] for a in (logits, labels, frames, counts))), 1e-6)


def test_a_bad_row_spoils_the_gradients_that_the_written_out_network_would(rng, xla_or_fused):
    targets = draw_targets(rng, 2, 2, 1, 3)
    floats = draw_joint(rng, (2, 2, 2, 3), 2, *targets[1:])
    options = {"zero_infinity": True, "implementation": xla_or_fused}
    losses, gradients = loss_and_gradients(floats, targets[0], np.array([2, 3]), targets[2], **options)
    for by_row in (losses, *gradients[:2]):
        assert np.isfinite(by_row[0]).all() and np.isnan(by_row[1]).all()
    assert all(np.isnan(gradient).all() for gradient in gradients[2:])


@pytest.mark.parametrize("shape, width, tile", [((3, 50, 9, 300), 7, (8, 9)), ((2, 3, 41, 6), 2000, (1, 14))])
def test_tiles_that_do_not_divide_the_lattice(rng, shape, width, tile):
    assert xla.tile_shape(JointProblem(shape, np.dtype("f"), 0, False, width, "tanh", None)) == tile
    targets = draw_targets(rng, shape[0], shape[1], shape[2] - 1, shape[3])
    floats, cotangents = draw_joint(rng, shape, width, *targets[1:]), rng.standard_normal(shape[0])
    actual = loss_and_gradients(floats, *targets, cotangents=cotangents, precision="highest", implementation="xla")
    assert_close(actual, oracle.joint_loss(floats, *targets, cotangents=cotangents), 1e-5)


@implementations("xla", "fused")
def test_the_joint_loss_never_holds_its_logits(implementation):
    """There are more than 2^31 of them, so this only compiles."""
    batch, frames, count, vocabulary, width = 2, 500, 1000, 4096, 64
    shapes = (batch, frames, width), (batch, count + 1, width), (width, vocabulary), (vocabulary,)
    total = lambda floats, labels: jc.rnnt_joint_loss(*floats, labels, implementation=implementation).sum()
    args = [jax.ShapeDtypeStruct(shape, "float32") for shape in shapes], np.ones((batch, count), np.int32)
    use = jax.jit(jax.grad(total)).lower(*args).compile().memory_analysis()
    assert 0 < use.temp_size_in_bytes < 4 * batch * frames * count * vocabulary / 40


def clean_problem(rng):
    """Both losses and their gradients, on rows that are full, short, impossible and empty; and the right results."""
    targets = np.array([[1, 2], [2, -1], [1, 3], [-1, -1]]), np.array([3, 2, 2, 0]), np.array([2, 1, 2, 0])
    floats = [np.nan_to_num(a) for a in draw_joint(rng, (4, 3, 3, 4), 2, *targets[1:])]
    logits = rng.standard_normal((4, 3, 3, 4), np.float32)
    floats[3][3] = logits[..., 3] = -np.inf

    def total(floats, logits, labels, frames):
        options = {"logit_lengths": frames, "zero_infinity": True}
        return (jc.rnnt_joint_loss(*floats, labels, **options) + jc.rnnt_loss(logits, labels, **options)).sum()

    losses, gradients = zip(oracle.joint_loss(floats, *targets), oracle.loss(logits, *targets))
    expected = np.nan_to_num(losses, posinf=0).sum(), gradients
    return jax.value_and_grad(total, (0, 1)), (floats, logits, *(a.astype(np.int32) for a in targets[:2])), expected


def test_checkify_raises_no_false_alarm(rng):
    fn, args, expected = clean_problem(rng)
    error, actual = jax.jit(checkify.checkify(fn, checkify.float_checks))(*args)
    assert error.get() is None
    assert_close(actual, expected, 5e-3)  # A GPU multiplies float32 as TF32.


def test_export_with_symbolic_sizes(rng):
    fn, args, expected = clean_problem(rng)
    sizes = ["b, t, _", "b, u + 1, _", "...", "..."], "b, t, u + 1, _", "b, u", "b"
    exported = jax.export.export(jax.jit(fn))(*jax.export.symbolic_args_specs(args, sizes))
    assert_close(exported.call(*args), expected, 5e-3)


@pytest.mark.parametrize("fn, arguments", [(jc.rnnt_loss, LOGITS), (jc.rnnt_joint_loss, JOINT)])
def test_explain_and_missing_implementations(fn, arguments):
    assert jc.explain(fn, platform="cuda", **arguments) == [f"{fn.__name__}: fused"]
    with pytest.raises(NotImplementedError, match=f"cuDNN has no kernel for {fn.__name__}"):
        fn(**arguments, implementation="cudnn")


@pytest.mark.parametrize(
    "shape, reason",
    [((1, 500_000, 2, 2), "500000 frames and labels in a row"), ((2**10, 2**10, 2**10 + 1, 2), "1073741824 nodes")],
)
def test_the_kernels_refuse_what_they_cannot_index(installed, shape, reason):
    arrays = jax.ShapeDtypeStruct(shape, "float32"), jax.ShapeDtypeStruct((shape[0], shape[2] - 1), "int32")
    with pytest.raises(NotImplementedError, match=f"it takes at most {reason}"):
        jax.eval_shape(partial(jc.rnnt_loss, implementation="fused"), *arrays)


@pytest.mark.parametrize(
    "change, error, message",
    [
        ({"labels": [1]}, ValueError, r"labels has shape \(1,\); expected 2 axes, \[B, U\]"),
        ({"labels": [[1], [1]]}, ValueError, r"expected \[B, U\] = \(1, 1\)"),
        ({"labels": [[1, 2]]}, ValueError, r"has 2 places along U\+1, and labels has shape \(1, 2\); expected 3"),
        ({"labels": [[1.0]]}, TypeError, "labels has dtype float64"),
        *(
            ({"labels": [[bad]]}, ValueError, rf"labels\[0, 0\] is {bad}; expected a token")
            for bad in (0, 3, 2**32 + 1)
        ),
        ({"logit_lengths": [3]}, ValueError, r"logit_lengths\[0\] is 3; expected a length in 0..2"),
        ({"label_lengths": [2]}, ValueError, r"label_lengths\[0\] is 2; expected a length in 0..1"),
        ({"blank": 3}, ValueError, "blank is 3; expected an index into the 3 tokens"),
        ({"zero_infinity": 1}, TypeError, "zero_infinity is 1"),
    ],
)
def test_bad_targets(change, error, message):
    for fn, arguments in [(jc.rnnt_loss, LOGITS), (jc.rnnt_joint_loss, JOINT)]:
        with pytest.raises(error, match=f"{fn.__name__}: .*{message}"):
            fn(**arguments | change)


@pytest.mark.parametrize(
    "change, error, message",
    [
        ({"logits": zeros((1, 2, 3))}, ValueError, r"logits has shape \(1, 2, 3\); expected 4 axes"),
        ({"logits": np.zeros((1, 2, 2, 3), int)}, TypeError, "logits has dtype int64"),
        ({"encoder": zeros((1, 2, 1, 4))}, ValueError, "encoder has shape .*; expected 3 axes"),
        ({"predictor": zeros((1, 2, 5))}, ValueError, r"expected \[B, U\+1, D\] = \(1, 2, 4\)"),
        ({"kernel": zeros((3, 4))}, ValueError, r"expected \[D, V\] = \(4, 3\); it looks transposed"),
        ({"bias": zeros(4)}, ValueError, r"bias has shape \(4,\); expected \[V\] = \(3,\)"),
        ({"activation": "gelu"}, ValueError, "activation is 'gelu'; expected 'tanh' or 'relu'"),
        ({"precision": "best"}, ValueError, "precision is 'best'"),
    ],
)
def test_bad_floats(change, error, message):
    with pytest.raises(error, match=message):
        jc.rnnt_loss(**LOGITS | change) if "logits" in change else jc.rnnt_joint_loss(**JOINT | change)
