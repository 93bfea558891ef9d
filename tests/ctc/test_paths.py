"""Forced alignment, greedy decoding and label spans."""

import itertools

import jax
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import jax_cudnn as jc
from ctc import oracle
from ctc.problems import alignment, draw
from support import implementations

Z = np.array([[[0, 1, 2], [2, 0, 1], [1, 2, 0]]], np.float32)
aligners = implementations("xla", "fused")


@aligners
def test_alignment_is_forced(implementation):
    """Rows: a repeat; too few frames for it; a bad label; a bad length."""
    labels, frames = np.array([[1, 1], [1, 1], [1, 3], [1, 1]]), np.array([3, 2, 3, 4])
    path, score = alignment(Z.repeat(4, 0), labels, frames, implementation=implementation)
    assert path.tolist() == [[1, 0, 1], [-1] * 3, [-1] * 3, [-1] * 3]
    np.testing.assert_allclose(score, [-2.222818, -np.inf, np.nan, np.nan], rtol=1e-6)


@aligners
def test_alignment_is_the_best_of_every_path(implementation, rng):
    labels = np.array(list(itertools.product([0, 2], repeat=3)) * 4)
    logits, counts = rng.standard_normal((32, 5, 3), np.float32), np.arange(32) // 8
    path, score = alignment(logits, labels, None, counts, blank=1, implementation=implementation)
    for row, (x, y) in enumerate(oracle.rows(logits, labels, None, counts)):
        scores = oracle.every_path(x, y, 1)
        assert tuple(path[row]) == max(scores, key=scores.get)
        np.testing.assert_allclose(score[row], max(scores.values()), rtol=1e-5)


@aligners
def test_alignment_of_scores_with_a_wildcard(implementation):
    scores = np.log(np.float32([[[0.1, 0.9, 1], [0.9, 0.1, 1]]]))
    path, score = jc.ctc_align(scores, [[1, 2]], normalize=False, implementation=implementation)
    assert path.tolist() == [[1, 2]]
    np.testing.assert_allclose(score, np.log(0.9), rtol=1e-6)
    np.testing.assert_allclose(jc.ctc_label_spans(scores, path, normalize=False).confidence, [[0.9, 1]], rtol=1e-6)


@aligners
def test_ties_move_on_soonest(implementation):
    path, _ = jc.ctc_align(np.zeros((2, 6, 3), np.float32), [[1, 2, 1], [1, 1, 2]], implementation=implementation)
    assert path.tolist() == [[1, 2, 1, 0, 0, 0], [1, 0, 1, 2, 0, 0]]


@aligners
@given(seed=st.integers(0, 2**32 - 1), scale=st.sampled_from([0, 1, 30]))
def test_path_spells_the_labels_and_scores_at_most_minus_the_loss(implementation, seed, scale):
    arrays = draw(np.random.default_rng(seed), 6, 70, 4, 35, scale=scale)
    options = {"logit_lengths": arrays[2], "label_lengths": arrays[3], "implementation": implementation}
    path, score = jax.device_get(jc.ctc_align(*arrays[:2], **options))
    oracle.check_alignment(path, score, *arrays)
    assert (score <= -np.asarray(jc.ctc_loss(*arrays[:2], **options)) * (1 - 1e-6)).all()


@implementations("fused")
@pytest.mark.parametrize(
    "frames, count, dtype", [(50, 32, "bfloat16"), (1000, 200, "float16"), (1700, 1300, "float32")]
)
def test_fused_finds_the_same_paths_as_xla(implementation, rng, frames, count, dtype):
    logits, *targets = draw(rng, 6, frames, 9, count, dtype=dtype)
    logits[::2] = logits[::2].round()  # Many ties.
    path, score = alignment(logits, *targets, implementation=implementation)
    np.testing.assert_array_equal(path, alignment(logits, *targets, implementation="xla")[0])
    oracle.check_alignment(path, score, logits, *targets)


@aligners
def test_score_has_no_gradient(implementation):
    weighted = lambda z: (jc.ctc_align(z, [[1, 1]], implementation=implementation)[1][0] * z).sum()
    np.testing.assert_allclose(jax.jit(jax.grad(weighted))(Z), -2.222818, rtol=1e-6)


@aligners
@pytest.mark.parametrize("case", ["tensorflow_basic", "warpctc_small"])
def test_published_paths(implementation, published, case):
    options, data = published[case]
    arrays = (data[name] for name in ("logits", "labels", "logit_lengths", "label_lengths"))
    path, score = alignment(*arrays, **options, implementation=implementation)
    np.testing.assert_array_equal(path, data["only_path"])
    np.testing.assert_allclose(score, -data["loss"], rtol=1e-5)


def test_greedy_merges_before_it_drops_blanks():
    logits = np.eye(3, dtype=np.float32)[[[1, 1, 0, 1, 2]] * 3]
    tokens, counts = jax.jit(lambda n: jc.ctc_greedy_decode(logits, logit_lengths=n))(np.array([4, 0, 6]))
    assert tokens.tolist() == [[1, 1, -1, -1, -1], [-1] * 5, [-1] * 5] and counts.tolist() == [2, 0, -1]


@pytest.mark.parametrize("shape", [(5, 20, 4), (0, 3, 4), (2, 0, 4)])
def test_greedy_breaks_ties_low(rng, shape):
    logits, _, frames, _ = draw(rng, *shape, 0)
    logits = logits.round()
    tokens, counts = jc.ctc_greedy_decode(logits.swapaxes(0, 1), logit_lengths=frames, blank=-2, time_major=True)
    expected = [oracle.collapse(row[:n].argmax(1), 2) for row, n in zip(logits, frames)]
    assert tokens.shape == shape[:2] and counts.tolist() == [len(row) for row in expected]
    assert tokens.tolist() == [row + [-1] * (shape[1] - len(row)) for row in expected]


@pytest.mark.parametrize("blank", ["last", "2", "minus_2"])
def test_published_greedy_readings(published, blank):
    options, data = published[f"tensorflow_greedy_blank_{blank}"]
    tokens, counts = jc.ctc_greedy_decode(data["logits"], logit_lengths=data["logit_lengths"], **options)
    np.testing.assert_array_equal(tokens, data["tokens"])
    np.testing.assert_array_equal(counts, data["token_lengths"])


@pytest.mark.parametrize("frames, max_labels", [(30, None), (30, 3), (30, 40), (30, 0), (0, 2)])
def test_spans_are_the_runs_of_a_path(rng, frames, max_labels):
    logits, _, lengths, _ = draw(rng, 4, frames, 3, 0)
    path = np.where(np.arange(frames) < lengths[:, None], rng.integers(0, 3, (4, frames)), -1)
    spans = jc.ctc_label_spans(logits.swapaxes(0, 1), path, max_labels=max_labels, blank=1, time_major=True)
    size = frames if max_labels is None else max_labels
    for row in range(4):
        runs = [(token, list(ts)) for token, ts in itertools.groupby(range(frames), path[row].__getitem__)]
        chance = lambda token, ts, row=row: np.exp(oracle.log_softmax(logits[row, ts]))[:, token].mean()
        expected = [(token, ts[0], ts[-1], chance(token, ts)) for token, ts in runs if token in (0, 2)]
        expected = np.reshape((expected + [(-1, -1, -1, 0)] * size)[:size], (size, 4))
        np.testing.assert_allclose(np.stack(spans, -1)[row], expected, rtol=1e-5)


@pytest.mark.parametrize("normalize", [True, False])
def test_spans_stop_at_the_lengths(rng, normalize):
    logits, _, lengths, _ = draw(rng, 4, 12, 3, 0)
    path = np.where(np.arange(12) < lengths[:, None], rng.integers(0, 3, (4, 12)), [[1], [2], [-100], [7]])
    find = lambda x: jc.ctc_label_spans(x, path, logit_lengths=lengths, normalize=normalize)
    spans, gradient = jax.device_get((find(logits), jax.grad(lambda x: find(x).confidence.sum())(logits)))
    assert np.isfinite(gradient).all() and not gradient[np.isnan(logits)].any()
    for row, frames in enumerate(lengths):
        chances = np.exp(oracle.log_softmax(logits[row, :frames]) if normalize else logits[row, :frames])
        runs = [(token, list(ts)) for token, ts in itertools.groupby(range(frames), path[row].__getitem__) if token]
        expected = [(token, ts[0], ts[-1], chances[ts, token].mean()) for token, ts in runs]
        np.testing.assert_allclose(np.stack(spans, -1)[row], (expected + [(-1, -1, -1, 0)] * 12)[:12], rtol=1e-5)


def test_spans_of_a_bad_traced_length_are_void():
    spans = jax.jit(jc.ctc_label_spans)(Z.repeat(3, 0), np.ones((3, 3), int), logit_lengths=np.array([-1, 4, 2]))
    assert spans.last[:, 0].tolist() == [-1, -1, 1]
    assert np.isnan(spans.confidence).all(1).tolist() == [True, True, False]


def test_spans_of_a_bad_traced_path_are_void():
    spans = jax.jit(jc.ctc_label_spans)(Z.repeat(2, 0), np.array([[1, 3, 0], [1, 1, 2]]))
    assert spans.last.tolist() == [[-1, -1, -1], [1, 2, -1]]
    assert np.isnan(spans.confidence).tolist() == [[True] * 3, [False] * 3]
