"""Labels that are padded with negatives, or concatenated."""

import jax
import numpy as np
import pytest

import jax_cudnn as jc
from ctc import oracle
from ctc.problems import alignment, concatenate, draw, loss_and_gradient
from support import assert_close, implementations

LOGITS = np.random.default_rng(0).standard_normal((3, 5, 4), np.float32)
ROWS, COUNTS = np.array([[1, 2, 2], [0, 0, 0], [3, 0, 0]]), np.array([3, 0, 1])
FORMS = {
    "padded": (np.array([[1, 2, 2], [-1, -1, -1], [3, -100, -100]]), None),
    "concatenated": (np.array([1, 2, 2, 3]), COUNTS),
    "concatenated and padded": (np.array([1, 2, 2, 3, -100, 0, 0, 0]), COUNTS),
}


@implementations()
@pytest.mark.parametrize("form", FORMS)
def test_every_form_gives_the_same_rows(implementation, form):
    (labels, counts), expected = FORMS[form], oracle.loss(LOGITS, ROWS, None, COUNTS)
    assert_close(loss_and_gradient(LOGITS, labels, None, counts, implementation=implementation), expected, 1e-5)
    assert_close(jc.ctc_loss(LOGITS, labels, label_lengths=counts, implementation=implementation), expected[0], 1e-5)
    if implementation != "cudnn":
        found = alignment(LOGITS, labels, None, counts, implementation=implementation)
        oracle.check_alignment(*found, LOGITS, ROWS, None, COUNTS)


def test_a_greedy_reading_aligns_to_the_likeliest_tokens():
    path, _ = jc.ctc_align(LOGITS, jc.ctc_greedy_decode(LOGITS)[0])
    np.testing.assert_array_equal(path, LOGITS.argmax(2))


@pytest.mark.parametrize(
    "row, dtype", [([-1, 1], "int8"), ([1, 2**32 - 1], "uint32"), ([1, 2**32 + 1], "int64"), ([1, 2**64 - 1], "uint64")]
)
def test_only_trailing_negatives_are_padding(x64, row, dtype):
    losses = jax.jit(jc.ctc_loss)(LOGITS[:2], np.array([[1, 2], row], dtype))
    assert np.isnan(losses).tolist() == [False, True]


@pytest.mark.parametrize(
    "counts, bad",
    [
        ([3, 0, 2], [2]),
        ([3, -1, 1], [1, 2]),
        ([3, 2**31 - 1, 2**31 - 1], [1, 2]),
        ([3, 0, 0], [2]),
        ([5, 0, 0], [0, 1, 2]),
    ],
)
def test_traced_lengths_that_do_not_add_up(counts, bad):
    losses = jax.jit(jc.ctc_loss)(LOGITS, np.array([1, 2, 2, 3]), label_lengths=np.array(counts))
    expected = oracle.loss(LOGITS, ROWS, None, COUNTS)[0]
    expected[bad] = np.nan
    np.testing.assert_allclose(losses, expected, rtol=1e-5)


def test_concatenated_rows_longer_than_their_frames():
    """The second row's bad label lies past the T + 1 that are kept."""
    labels = np.array([1, 2] * 4 + [1, 2, 1, 2, 1, 2, 1, 9] + [3])
    losses = jax.jit(jc.ctc_loss)(LOGITS, labels, label_lengths=np.array([8, 8, 1]))
    np.testing.assert_allclose(losses, [np.inf, np.nan, oracle.loss(LOGITS, ROWS, None, COUNTS)[0][2]], rtol=1e-5)


@pytest.mark.parametrize("batch, count", [(0, 2), (2, 0)])
def test_no_concatenated_labels(rng, batch, count):
    logits, labels, frames, counts = draw(rng, batch, 4, 3, count)
    losses = jc.ctc_loss(logits, concatenate(labels, counts), logit_lengths=frames, label_lengths=counts)
    assert_close(losses, oracle.loss(logits, labels, frames, counts)[0], 1e-5)
