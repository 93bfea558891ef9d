"""JAX's debugging tools raise no false alarm on CTC."""

import contextlib

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.experimental import checkify

import jax_cudnn as jc
from ctc import oracle
from support import assert_close, implementations

# Rows: full; short, with a forbidden token; no labels; no alignment; no frames.
LOGITS = np.random.default_rng(0).standard_normal((5, 3, 4), np.float32)
LOGITS[1, 0, 2] = -np.inf
LABELS = np.array([[1, 2], [3, -1], [-1, -1], [1, 1], [-1, -1]])
FRAMES, COUNTS = np.array([3, 2, 2, 2, 0]), np.array([2, 1, 0, 2, 0])


def with_debug_nans(fn, disable_jit=False):
    with jax.debug_nans(True), jax.disable_jit() if disable_jit else contextlib.nullcontext():
        return fn(jnp.asarray(LOGITS))


def with_float_checks(fn):
    error, out = jax.jit(checkify.checkify(fn, checkify.float_checks))(LOGITS)
    error.throw()
    return out


TOOLS = {
    "debug_nans": with_debug_nans,
    "debug_nans and jit": lambda fn: with_debug_nans(jax.jit(fn)),
    "debug_nans and disable_jit": lambda fn: with_debug_nans(fn, disable_jit=True),
    "float_checks": with_float_checks,
}


@implementations("xla", "cudnn", "fused", None)
@pytest.mark.parametrize("normalize", [True, False])
@pytest.mark.parametrize("tool", TOOLS)
def test_loss_and_gradient(implementation, normalize, tool):
    options = {"zero_infinity": True, "normalize": normalize, "implementation": implementation}
    total = lambda x: jc.ctc_loss(x, LABELS, logit_lengths=FRAMES, **options).sum()
    losses, gradient = oracle.loss(LOGITS, LABELS, FRAMES, COUNTS, normalize=normalize)
    assert_close(TOOLS[tool](jax.value_and_grad(total)), (losses[np.isfinite(losses)].sum(), gradient), 1e-5)


@implementations("xla", "fused")
@pytest.mark.parametrize("tool", TOOLS)
def test_paths(implementation, tool):
    def read(x):
        path, score = jc.ctc_align(x, LABELS, logit_lengths=FRAMES, implementation=implementation)
        spans = jc.ctc_label_spans(x, path, logit_lengths=FRAMES, max_labels=2)
        return path, score, spans, jc.ctc_greedy_decode(x, logit_lengths=FRAMES)

    path, score, spans, _ = jax.device_get(TOOLS[tool](read))
    oracle.check_alignment(path, score, LOGITS, LABELS, FRAMES, COUNTS)
    np.testing.assert_array_equal(spans.labels[:3], LABELS[:3])


def test_fused_returns_no_floats_that_it_leaves_unwritten(installed):
    loss = lambda x: jc.ctc_loss(x, LABELS, implementation="fused")
    results = jax.tree.leaves(jax.eval_shape(lambda x: jax.vjp(loss, x), LOGITS))
    assert {a.shape for a in results if a.dtype == np.float32} <= {LOGITS.shape, LOGITS.shape[:1]}
