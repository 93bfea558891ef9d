"""The CTC loss and its gradient, in every implementation."""

import itertools

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jax_cudnn as jc
from ctc import oracle
from ctc.problems import check_random_problem, concatenate, draw, loss_and_gradient
from support import bits, implementations

Z = np.array([[[0, 1, 2], [2, 0, 1], [1, 2, 0]]], np.float32)


def close(actual, expected, tolerance=1e-5):
    np.testing.assert_allclose(np.asarray(actual, np.float64), expected, rtol=tolerance, atol=tolerance)


def changed(index, value):
    logits = Z[0].copy()
    logits[index] = value
    return logits


# Name: logits, labels, frames, count, and then the loss and some frames of its gradient.
FIRST = {0: [0.070529, -0.735770, 0.665241]}
EDGE_CASES = {
    "two labels": (Z[0], [1, 2], 3, 2, 3.285548, FIRST),
    "large offset": (Z[0] + 1000, [1, 2], 3, 2, 3.285548, FIRST),
    "log-probabilities": (oracle.log_softmax(Z[0]), [1, 2], 3, 2, 3.285548, FIRST),
    "repeat": (Z[0], [1, 1], 3, 2, 2.222818, {}),
    "too few frames": (Z[0], [1, 1], 2, 2, np.inf, {0: 0, 1: 0, 2: 0}),
    "no labels": (Z[0], [0, 0], 3, 0, 4.222818, {0: [-0.909969, 0.244728, 0.665241]}),
    "no labels or frames": (Z[0], [0, 0], 0, 0, 0, {0: 0, 1: 0, 2: 0}),
    "forbidden token": (changed((0, 1), -np.inf), [1, 0], 3, 1, 2.772294, {0: [-0.880797, 0, 0.880797]}),
    "forbidden label": (changed(np.s_[:, 1], -np.inf), [1, 0], 3, 1, np.inf, {0: 0, 1: 0, 2: 0}),
    "forbidden frame": (changed(1, -np.inf), [1, 0], 3, 1, np.inf, {0: 0, 1: 0, 2: 0}),
    "masked frame": (changed(0, np.finfo("f4").min), [1, 0], 1, 1, np.log(3), {0: [1 / 3, -2 / 3, 1 / 3]}),
    "very unlikely label": (changed((0, 1), -2000), [1, 0], 1, 1, 2002.126928, {0: [0.119203, -1, 0.880797]}),
    "masked label": (changed((0, 1), -1e30), [1, 0], 1, 1, 1e30, {0: [0.119203, -1, 0.880797]}),
    "padding": (changed(2, np.nan), [1, -7], 2, 1, 1.645366, {1: [-0.178554, -0.066175, 0.244728], 2: 0}),
    "NaN logit": (changed((0, 2), np.nan), [1, 0], 2, 1, np.nan, {0: np.nan, 2: 0}),
    "label too high": (Z[0], [3, 1], 3, 1, np.nan, {0: np.nan, 2: np.nan}),
    "negative label": (Z[0], [-1, 1], 3, 1, np.nan, {0: np.nan, 2: np.nan}),
    "blank as label": (Z[0], [0, 1], 3, 1, np.nan, {0: np.nan, 2: np.nan}),
    "too many frames": (Z[0], [1, 2], 4, 2, np.nan, {0: np.nan, 2: np.nan}),
    "too many labels": (Z[0], [1, 2], 3, 3, np.nan, {0: np.nan, 2: np.nan}),
}


@implementations()
@pytest.mark.parametrize("zero_infinity", [False, True])
def test_edge_cases(implementation, zero_infinity):
    logits, labels, frames, counts, expected, gradients = zip(*EDGE_CASES.values())
    arrays = np.array(logits, np.float32), *map(np.array, (labels, frames, counts))
    losses, gradient = loss_and_gradient(*arrays, zero_infinity=zero_infinity, implementation=implementation)
    for row, name in enumerate(EDGE_CASES):
        wanted = 0 if zero_infinity and expected[row] == np.inf else expected[row]
        np.testing.assert_allclose(losses[row], wanted, rtol=1e-5, err_msg=name)
        for t, frame in gradients[row].items():
            np.testing.assert_allclose(gradient[row, t], frame, atol=1e-5, err_msg=name)


# Name: scores, labels, and then the loss and the gradient of the first frame.
RAW = np.log([[0.1, 0.9, 1], [0.9, 0.1, 1]])
UNNORMALIZED_CASES = {
    "wildcard": (RAW, [1, 2], -np.log(0.9), [0, -1, 0]),
    "negative loss": (RAW, [2, -1], -np.log(2), [-0.05, 0, -0.95]),
    "large offset": (RAW + 64, [1, 2], -np.log(0.9) - 128, [0, -1, 0]),
    "no labels": (RAW + 2, [-1, -1], -np.log(0.09) - 4, [-1, 0, 0]),
    "huge unused token": (RAW + np.array([0, 0, 1e30]), [1, -1], -np.log(0.91), [-1 / 91, -90 / 91, 0]),
    "huge token and no labels": (RAW + np.array([0, 0, 1e30]), [-1, -1], -np.log(0.09), [-1, 0, 0]),
    "forbidden blank": (RAW - [np.inf, 0, 0], [1, -1], -np.log(0.09), [0, -1, 0]),
    "forbidden frame": (RAW - [[0], [np.inf]], [1, -1], np.inf, [0, 0, 0]),
    "too few frames": (RAW, [1, 1], np.inf, [0, 0, 0]),
    "NaN score": (RAW + np.array([0, 0, np.nan]), [1, -1], np.nan, [np.nan] * 3),
    "infinite score": (RAW + np.array([0, 0, np.inf]), [1, -1], np.nan, [np.nan] * 3),
}


@implementations()
def test_unnormalized_edge_cases(implementation):
    scores, labels, expected, gradients = zip(*UNNORMALIZED_CASES.values())
    arrays = np.array(scores, np.float32), np.array(labels)
    losses, gradient = loss_and_gradient(*arrays, normalize=False, implementation=implementation)
    for row, name in enumerate(UNNORMALIZED_CASES):
        np.testing.assert_allclose(losses[row], expected[row], rtol=1e-5, atol=1e-5, err_msg=name)
        np.testing.assert_allclose(gradient[row, 0], gradients[row], atol=1e-5, err_msg=name)


@implementations()
def test_unnormalized_scores_and_concatenated_labels_match_pytorch(implementation, rng):
    torch = pytest.importorskip("torch")
    scores, labels, frames, counts = draw(rng, 5, 40, 6, 8)
    scores, labels = np.nan_to_num(scores), concatenate(labels, counts)
    theirs = torch.tensor(scores, dtype=torch.float64, requires_grad=True)
    targets = (torch.tensor(a, dtype=torch.int64) for a in (labels, frames, counts))
    expected = torch.nn.functional.ctc_loss(theirs.transpose(0, 1), *targets, reduction="none")
    expected.sum().backward()
    losses, gradient = loss_and_gradient(scores, labels, frames, counts, normalize=False, implementation=implementation)
    close(losses, expected.detach().numpy(), 1e-4)
    real = np.arange(40) < frames[:, None]
    added_by_pytorch = np.exp(scores.astype(np.float64)) * real[..., None]
    close(gradient, theirs.grad.numpy() - added_by_pytorch, 5e-5)


@implementations()
def test_blank_counts_from_the_end(implementation):
    close(jc.ctc_loss(Z, [[0, 1]], blank=-1, implementation=implementation), [1.035578])


@implementations()
@pytest.mark.parametrize("frames", [1, 3])
def test_certain_labels_have_no_gradient(implementation, frames):
    logits = np.tile(np.float32([0, 400]), (1, frames, 1))
    losses, gradient = loss_and_gradient(logits, np.array([[1]]), implementation=implementation)
    np.testing.assert_allclose([*losses, *gradient.ravel()], 0, atol=1e-6)


@implementations()
def test_loss_is_never_negative(implementation):
    logits = np.zeros((64, 2, 2), np.float32)
    logits[:, :, 1] = np.arange(9, 25, 0.25)[:, None]
    losses = np.asarray(jc.ctc_loss(logits, np.ones((64, 1), int), implementation=implementation))
    assert not np.signbit(losses).any() and losses.max() < 1e-6


@implementations()
@pytest.mark.parametrize(
    "batch, frames, count, expected", [(0, 3, 1, 0), (1, 0, 0, 0), (1, 0, 1, np.inf), (1, 3, 0, 4.222818)]
)
def test_empty_axes(implementation, batch, frames, count, expected):
    logits = Z[:batch, :frames]
    losses, gradient = loss_and_gradient(logits, np.ones((batch, count), int), implementation=implementation)
    assert losses.shape == (batch,) and gradient.shape == logits.shape
    close(losses, expected)


@implementations()
def test_loss_sums_every_path(implementation, rng):
    labels = np.array(list(itertools.product([0, 2], repeat=3)) * 4)
    logits, counts = rng.standard_normal((32, 4, 3), np.float32), np.arange(32) // 8
    totals = [
        np.exp([*oracle.every_path(x, y, 1).values()]).sum() for x, y in oracle.rows(logits, labels, None, counts)
    ]
    close(
        np.exp(-jc.ctc_loss(logits, labels, label_lengths=counts, blank=1, implementation=implementation)), totals, 1e-6
    )
    close(np.exp(-oracle.loss(logits, labels, None, counts, 1)[0]), totals, 1e-12)


@implementations()
@pytest.mark.parametrize("case", ["tensorflow_basic", "warpctc_options", "warpctc_small", "warpctc_tutorial"])
def test_published_vectors(implementation, published, case):
    options, data = published[case]
    arrays = (data[name] for name in ("logits", "labels", "logit_lengths", "label_lengths"))
    losses, gradient = loss_and_gradient(*arrays, **options, implementation=implementation)
    close(losses, data["loss"])
    if "grad" in data:
        close(gradient, data["grad"])


@implementations()
def test_long_rows_stay_accurate(implementation, rng):
    """Rows: mild, sharp and very sharp noise; confident and right; and twice confident of other labels."""
    frames, vocabulary, count = 3000, 12, 250
    labels = rng.integers(1, vocabulary, (6, count))
    logits = rng.standard_normal((6, frames, vocabulary)) * np.array([1, 10, 100, 1, 1, 1])[:, None, None]
    spoken = np.stack([labels[3], labels[0], labels[1]]).repeat(frames // count, 1) * (np.arange(frames) % 12 < 6)
    logits[3:] += np.eye(vocabulary)[spoken] * np.array([17, 50, 500])[:, None, None]
    logits = logits.astype(np.float32)
    losses, gradient = loss_and_gradient(logits, labels, implementation=implementation)
    expected, expected_gradient = oracle.loss(logits, labels)
    np.testing.assert_allclose(losses, expected, rtol=1e-6, atol=4e-4)  # Each frame may add float32's epsilon.
    assert np.abs(gradient - expected_gradient).max() < 1e-4


@implementations()
@pytest.mark.parametrize("seed", range(8))
def test_random_problems(implementation, seed):
    if not check_random_problem(seed, implementation):
        assert check_random_problem(seed, None)


@implementations("fused", "cudnn")
def test_runs_give_the_same_bits(implementation, rng):
    arrays = jax.device_put(draw(rng, 16, 300, 5, 120))
    loss = lambda x, y, *n: jc.ctc_loss(x, y, logit_lengths=n[0], label_lengths=n[1], implementation=implementation)
    step = jax.jit(jax.value_and_grad(lambda *arrays: loss(*arrays).sum()))
    assert len({bits(step(*arrays)) for _ in range(10)}) == 1


@implementations("fused")
@pytest.mark.parametrize(
    "batch, frames, vocabulary, count, dtype",
    [
        (4, 70, 40, 31, "float32"),  # The pairs fill one warp,
        (4, 70, 40, 32, "bfloat16"),  # or spill into a second.
        (3, 600, 40, 511, "float32"),  # They fill one strip,
        (3, 600, 40, 512, "float16"),  # or need two.
        (4, 1700, 30, 1300, "float32"),
        (2, 12, 250_000, 5, "float32"),
        (2, 12, 50_257, 5, "bfloat16"),
        (2, 50_000, 5, 40, "float32"),
    ],
)
def test_fused_sizes(implementation, rng, batch, frames, vocabulary, count, dtype):
    arrays = draw(rng, batch, frames, vocabulary, count, -1, dtype, scale=3)
    losses, gradient = loss_and_gradient(*arrays, blank=-1, implementation=implementation)
    expected, expected_gradient = oracle.loss(*arrays, -1)
    close(losses, expected)
    close(gradient, expected_gradient, 1e-4 if dtype == "float32" else 4e-3)
    alone = jc.ctc_loss(*arrays[:2], logit_lengths=arrays[2], label_lengths=arrays[3], blank=-1, implementation="fused")
    np.testing.assert_array_equal(alone, losses)


@implementations("fused")
def test_fused_takes_8000_labels(implementation, rng):
    arrays = draw(rng, 2, 9000, 40, 8000)
    losses, gradient = loss_and_gradient(*arrays, implementation=implementation)
    expected, expected_gradient = loss_and_gradient(*arrays, implementation="xla")
    assert np.isfinite(losses[0])
    close(losses, expected)
    close(gradient, expected_gradient, 1e-4)


@implementations("fused")
def test_fused_takes_over_2_to_the_31_logits(implementation, rng):
    """All rows are alike, so the last, which starts past 2^31, must answer as the oracle does for one."""
    batch, frames, vocabulary = 600, 20, 180_000
    if jax.devices()[0].memory_stats()["bytes_limit"] < 12e9:
        pytest.skip("needs 12 GB of GPU memory")
    row, labels, _, _ = draw(rng, 1, frames, vocabulary, 6, dtype="bfloat16")

    @jax.jit
    def last_row(row):
        fn = lambda logits: jc.ctc_loss(logits, labels.repeat(batch, 0), implementation=implementation)
        losses, pullback = jax.vjp(fn, jnp.tile(row, (batch, 1, 1)))
        return losses[-1:], pullback(jnp.ones(batch))[0][-1:]

    (losses, gradient), (expected, expected_gradient) = last_row(row), oracle.loss(row, labels)
    close(losses, expected)
    np.testing.assert_allclose(np.asarray(gradient, np.float64), expected_gradient, rtol=1e-2, atol=1e-6)


@pytest.mark.parametrize("offset", [2**23, 3e7, -1e8, 3e38])
def test_an_offset_of_any_size_changes_nothing(rng, xla_or_fused, offset):
    logits, *targets = draw(rng, 3, 150, 5, 40, scale=4)
    logits[:, 30:120:2] += offset
    losses, gradient = loss_and_gradient(logits, *targets, implementation=xla_or_fused)
    expected = oracle.loss(logits - logits.max(-1, keepdims=True), *targets)
    close(losses, expected[0])
    close(gradient, expected[1], 5e-5)


def test_a_loss_far_past_1e7_stays_right(rng, xla_or_fused):
    logits, *targets = draw(rng, 1, 40, 4, 6)
    logits[..., targets[0][0, 0]] = -1e9
    close(loss_and_gradient(logits, *targets, implementation=xla_or_fused)[0], oracle.loss(logits, *targets)[0])
