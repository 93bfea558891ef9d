"""Lines of handwritten digits, for the examples that learn to read them.

The lines are joined from scikit-learn's 8x8 digits, and the test lines use only images that training never sees.
"""

from collections.abc import Callable
from functools import partial
from typing import NamedTuple

import numpy as np
from jax import Array
from sklearn.datasets import load_digits
from sklearn.model_selection import train_test_split

import jax_cudnn as jc

SIDE, MAX_GAP, MAX_DIGITS = 8, 2, 8
WIDTH = MAX_DIGITS * (SIDE + MAX_GAP)
COLUMNS = 2  # In each of the LSTM's steps.
BLANK = 10
TEST_LINES = 1000


class Lines(NamedTuple):
    """A batch of lines, padded to one size."""

    frames: np.ndarray  # [B, WIDTH / COLUMNS, COLUMNS * SIDE]
    frame_counts: np.ndarray
    digits: np.ndarray  # [B, MAX_DIGITS]
    digit_counts: np.ndarray


def write_lines(rng: np.random.Generator, images: np.ndarray, digits: np.ndarray, count: int) -> Lines:
    """Joins random images into lines of random length, with random gaps."""
    chosen = rng.integers(len(images), size=(count, MAX_DIGITS))
    digit_counts = rng.integers(2, MAX_DIGITS + 1, count)
    ends = np.cumsum(SIDE + rng.integers(MAX_GAP + 1, size=chosen.shape), 1)
    columns = np.zeros((count, WIDTH, SIDE), np.float32)
    for row, place in np.argwhere(np.arange(MAX_DIGITS) < digit_counts[:, None]):
        columns[row, ends[row, place] - SIDE : ends[row, place]] = images[chosen[row, place]].T
    frame_counts = -(-ends[np.arange(count), digit_counts - 1] // COLUMNS)
    return Lines(columns.reshape(count, -1, COLUMNS * SIDE), frame_counts, digits[chosen], digit_counts)


def load() -> tuple[Callable[[int], Lines], Lines]:
    """A function that writes so many training lines, and the test lines."""
    data, rng = load_digits(), np.random.default_rng(0)
    images, test_images, digits, test_digits = train_test_split(data.images / 16, data.target, random_state=0)
    return partial(write_lines, rng, images, digits), write_lines(rng, test_images, test_digits, TEST_LINES)


def error_rate(readings: Array, lines: Lines) -> float:
    """The edits that would correct the readings, which are padded with -1, for each digit of the lines."""
    edits = jc.edit_distance(readings, lines.digits, b_lengths=lines.digit_counts)
    return float(edits.sum() / lines.digit_counts.sum())
