"""`edit_distance`."""

import jax
import numpy as np
import pytest

import jax_cudnn as jc
from decode import oracle

pytestmark = pytest.mark.usefixtures("unoptimized")


@pytest.mark.parametrize("n, m", [(9, 14), (6, 2), (3, 0)])
def test_edit_distance(rng, n, m):
    a, b = rng.integers(3, size=(50, n), dtype=np.int32), rng.integers(3, size=(50, m), dtype=np.uint8)
    a_lengths, b_lengths = rng.integers(n + 1, size=50), rng.integers(m + 1, size=50)
    expected = [oracle.edit_distance(x[:i], y[:j]) for x, y, i, j in zip(a, b, a_lengths, b_lengths)]
    a[np.arange(n) >= a_lengths[:, None]] = -100
    b_lengths[:2], expected[:2] = (-1, m + 1), (-1, -1)
    assert jax.jit(jc.edit_distance)(a, b, b_lengths=b_lengths).tolist() == expected


def test_edit_distance_of_64_bit_tokens():
    a, b = np.array([[2**32 + 5, 2**31, 7], [-3, 1, -(2**40)]]), np.array([[5, 2**31, 7], [-3, 1, -1]])
    assert jc.edit_distance(a, b).tolist() == [1, 0]


@pytest.mark.parametrize(
    "b, options, error, message",
    [
        ([1, 2], {}, ValueError, r"b has shape \(2,\); expected 2 axes"),
        ([[1], [2]], {}, ValueError, r"b has shape \(2, 1\); expected \[B, M\] = \(1, 1\)"),
        ([[1.0]], {}, TypeError, "b has dtype float64"),
        ([[1]], {"a_lengths": [3]}, ValueError, r"a_lengths\[0\] is 3"),
    ],
)
def test_bad_sequences(b, options, error, message):
    with pytest.raises(error, match=message):
        jc.edit_distance([[1, 2]], b, **options)
