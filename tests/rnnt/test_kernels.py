"""The fused transducer losses, in the simulator and on a GPU."""

from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jax_cudnn as jc
from jax_cudnn._rnnt import joint, passes
from rnnt import oracle
from rnnt.problems import GRADIENT_TOLERANCES, check_random_problem, draw_joint, draw_logits, draw_targets
from rnnt.problems import loss_and_gradients as in_any_implementation
from support import assert_close, bits

loss_and_gradients = partial(in_any_implementation, implementation="fused")


@pytest.fixture
def small_tiles(monkeypatch):
    """A sixteenth of the nodes, however few they are; and their products in parts."""
    monkeypatch.setattr(joint, "SMALL_TILE", 1)
    monkeypatch.setattr(joint, "_PART_NODES", 8)
    jax.clear_caches()
    yield
    jax.clear_caches()


@pytest.mark.parametrize("seed", [0, 4, 9, 21, 42])
def test_random_problems(kernels, seed):
    assert check_random_problem(seed, "fused")


@pytest.mark.parametrize(
    "frames, count, vocabulary, dtype",
    [
        (9, 1100, 3, "float32"),
        (40, 70, 28, "float32"),
        (3, 2, 2504, "float16"),
        (4, 3, 500, "bfloat16"),
        (2, 2, 4099, "float32"),
    ],
    ids=["three strips", "three warps", "a block to a node", "packs of 8 bytes", "single loads"],
)
def test_each_way_to_divide_the_work(kernels, rng, frames, count, vocabulary, dtype):
    targets = draw_targets(rng, 3, frames, count, vocabulary)
    logits = draw_logits(rng, (3, frames, count + 1, vocabulary), *targets[1:], dtype, scale=2)
    (losses, (gradient,)), expected = loss_and_gradients([logits], *targets), oracle.loss(logits, *targets)
    np.testing.assert_allclose(losses, expected[0], 1e-6)
    np.testing.assert_allclose(gradient.astype(float), expected[1], 0, GRADIENT_TOLERANCES[dtype])


@pytest.mark.parametrize("width, activation", [(7, "tanh"), (600, "relu")])
def test_tiles_that_end_within_frames_and_rows(kernels, small_tiles, rng, width, activation):
    """Each of two mapped models has its own rows, and so its own number of tiles."""
    shape, cotangents = (5, 11, 7, 13), rng.standard_normal((2, 5), np.float32)
    targets = [draw_targets(rng, 5, 11, 6, 13) for _ in range(2)]
    floats = [draw_joint(rng, shape, width, *own[1:]) for own in targets]

    def run(floats, targets, cotangents):
        options = dict(zip(("labels", "logit_lengths", "label_lengths"), targets), activation=activation)
        loss = partial(jc.rnnt_joint_loss, **options, precision="highest", zero_infinity=True, implementation="fused")
        losses, pullback = jax.vjp(loss, *floats)
        return losses, pullback(cotangents)

    stack = lambda trees: jax.tree.map(lambda *a: np.stack(a), *trees)
    losses, gradients = stack(
        [oracle.joint_loss(f, *t, 0, activation, c) for f, t, c in zip(floats, targets, cotangents)]
    )
    actual = jax.jit(jax.vmap(run))(stack(floats), stack(targets), cotangents)
    assert_close(actual, (np.nan_to_num(losses, posinf=0), gradients), 1e-5)


@pytest.mark.parametrize("most_rows", [1, 2, 4])
def test_per_example_gradients_in_parts(kernels, rng, monkeypatch, most_rows):
    """Three groups of two rows each, where a launch takes only so many rows."""
    targets = draw_targets(rng, 6, 5, 3, 7)
    targets[1][:] = targets[1].clip(1)
    encoder, predictor, *weights = draw_joint(rng, (6, 5, 4, 7), 8, *targets[1:])
    rows = [a.reshape(3, 2, 1, *a.shape[1:]) for a in (encoder, predictor, *targets)]
    monkeypatch.setattr(passes, "_MAX_NODES", most_rows * 5 * 4)
    jax.clear_caches()

    def gradients(implementation):
        def row_loss(weights, encoder, predictor, labels, frames, counts):
            options = dict(logit_lengths=frames, label_lengths=counts, implementation=implementation)
            return jc.rnnt_joint_loss(encoder, predictor, *weights, labels, precision="highest", **options)

        loss = lambda weights, *rows: jax.vmap(partial(row_loss, weights))(*rows).sum()
        return jax.jit(jax.vmap(partial(jax.value_and_grad(loss, (0, 1, 2)), weights)))(*rows)

    assert_close(gradients("fused"), gradients("xla"), 1e-5)


@pytest.mark.parametrize("cotangent", [1e-6, 3e4])
def test_float16_keeps_the_logits_gradients_at_any_scale(kernels, rng, cotangent):
    """The kernel's scale brings the features' gradients back within float16's range."""
    targets = draw_targets(rng, 1, 6, 3, 200)
    encoder, predictor, kernel, bias = draw_joint(rng, (1, 6, 4, 200), 8, *targets[1:])
    scale = 1e3 if cotangent < 1 else 1e-1
    floats = [a.astype(np.float16) for a in (encoder / scale, predictor / scale, kernel * scale, bias)]
    _, gradients = loss_and_gradients(floats, *targets, cotangents=np.float32([cotangent]), activation="relu")
    expected = oracle.joint_loss(floats, *targets, 0, "relu", cotangent)[1]
    assert_close(gradients[:2], expected[:2], 3e-3)


@pytest.mark.gpu
def test_more_than_two_billion_logits(rng):
    """Every frame has the same logits, so a smaller vocabulary's oracle serves: its last token stands for the rest."""
    frames, count, vocabulary = 520, 63, 2**16
    few, labels = rng.standard_normal((count + 1, 4)).astype(jnp.bfloat16), rng.integers(1, 3, (1, count))

    @jax.jit
    def run(few):
        logits = jnp.broadcast_to(
            jnp.pad(few, [(0, 0), (0, vocabulary - 4)], "edge"), (1, frames, count + 1, vocabulary)
        )
        losses, pullback = jax.vjp(partial(jc.rnnt_loss, labels=labels, implementation="fused"), logits)
        return losses, pullback(jnp.ones(1))[0][..., :3]

    merged = np.broadcast_to(few.astype(float) + np.log([1, 1, 1, vocabulary - 3]), (1, frames, count + 1, 4))
    (losses, gradient), expected = run(few), oracle.loss(merged, labels, [frames], [count])
    assert_close(losses, expected[0], 1e-5)
    assert_close((gradient, gradient[:, -1]), (expected[1][..., :3], expected[1][:, -1, :, :3]), 1e-2)


@pytest.mark.gpu
def test_the_same_bits_on_every_run(rng):
    shape, targets = (9, 120, 41, 200), draw_targets(rng, 9, 120, 40, 200)
    for floats in (draw_joint(rng, shape, 256, *targets[1:], "bfloat16"), [draw_logits(rng, shape, *targets[1:])]):
        assert len({bits(loss_and_gradients(floats, *targets)) for _ in range(3)}) == 1
