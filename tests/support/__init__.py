"""What the tests of all operations share."""

import hashlib
import re

import jax
import numpy as np
import pytest

FUSED, CUDNN = (pytest.param(name, marks=pytest.mark.gpu) for name in ("fused", "cudnn"))
needs_ampere = pytest.mark.capability(8, 0)


def implementations(*names):
    """Parametrizes a test over the named implementations, or all three. A refusal by any of them fails the test."""
    marked = {"xla": "xla", "cudnn": CUDNN, "fused": FUSED, None: None}
    return pytest.mark.parametrize("implementation", [marked[name] for name in names or ("xla", "cudnn", "fused")])


def relative_error(actual, expected):
    """The norm of the difference over the norm of `expected`."""
    actual, expected = np.asarray(actual, np.float64), np.asarray(expected, np.float64)
    assert actual.shape == expected.shape
    return np.linalg.norm(actual - expected) / (np.linalg.norm(expected) or 1)


def assert_close(actual, expected, tolerance):
    """Holds each leaf's relative error below `tolerance`. NaN never passes."""
    pairs = zip(jax.tree.leaves_with_path(actual), jax.tree.leaves(expected), strict=True)
    errors = {jax.tree_util.keystr(path): relative_error(a, e) for (path, a), e in pairs}
    assert all(error <= tolerance for error in errors.values()), errors


def bits(tree):
    """A digest that two results share only if all their bits agree."""
    return hashlib.sha256(b"".join(np.asarray(a).tobytes() for a in jax.tree.leaves(tree))).digest()


def lower_for_cuda(fn, *args):
    """The StableHLO that an NVIDIA GPU would get; needs none."""
    return jax.jit(fn).trace(*args).lower(lowering_platforms=("cuda",)).as_text()


def kernels_in(program):
    """The names of our kernels that a lowered program launches, in order."""
    return re.findall(r'@jax_cudnn_launch\b.*? kernel = "(.*?)"', program)
