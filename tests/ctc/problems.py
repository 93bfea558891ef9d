"""Random CTC problems, checked against the oracle."""

import jax
import jax.numpy as jnp
import numpy as np

import jax_cudnn as jc
from ctc import oracle

GRADIENT_TOLERANCES = {"float16": 2e-3, "bfloat16": 2e-2, "float32": 5e-5, "float64": 1e-9}


def loss_and_gradient(logits, labels, logit_lengths=None, label_lengths=None, *, cotangents=None, **options):
    """The losses and their gradient, as NumPy arrays, with labels and lengths traced."""

    @jax.jit
    def run(logits, labels, frames, counts, cotangents):
        fn = lambda logits: jc.ctc_loss(logits, labels, logit_lengths=frames, label_lengths=counts, **options)
        losses, pullback = jax.vjp(fn, logits)
        return losses, pullback(jnp.ones_like(losses) if cotangents is None else cotangents.astype(losses.dtype))[0]

    return jax.device_get(run(logits, labels, logit_lengths, label_lengths, cotangents))


def alignment(logits, labels, logit_lengths=None, label_lengths=None, **options):
    """The paths and scores, as NumPy arrays, with labels and lengths traced."""
    run = lambda x, y, frames, counts: jc.ctc_align(x, y, logit_lengths=frames, label_lengths=counts, **options)
    return jax.device_get(jax.jit(run)(logits, labels, logit_lengths, label_lengths))


def draw(rng, batch, frames, vocabulary, count, blank=0, dtype="float32", scale=1.0):
    """A ragged batch with NaN and garbage as padding. Its first row is full."""
    logits = (scale * rng.standard_normal((batch, frames, vocabulary))).astype(jnp.dtype(dtype))
    labels = ((blank + rng.integers(1, max(vocabulary, 2), (batch, count))) % vocabulary).astype(np.int32)
    logit_lengths = rng.integers(frames // 2, frames + 1, batch, np.int32)
    label_lengths = rng.integers(0, count + 1, batch, np.int32)
    logit_lengths[:1], label_lengths[:1] = frames, count
    logits[np.arange(frames) >= logit_lengths[:, None]] = np.nan
    labels[np.arange(count) >= label_lengths[:, None]] = rng.choice([-7, 0, 2**31 - 1])
    return logits, labels, logit_lengths, label_lengths


def _draw_problem(rng):
    batch, frames = rng.choice([0, 1, 3, 5], p=[0.04, 0.16, 0.4, 0.4]), rng.choice([0, 1, 7, 15, 16, 17, 48, 95, 700])
    vocabulary = rng.choice([1, 2, 3, 8, 29, 64, 1025, 2056, 2501])
    count = int(frames * rng.choice([0, 0.1, 0.4, 0.8]) + rng.integers(3)) * (vocabulary > 1)
    blank, dtype = int(rng.integers(-vocabulary, vocabulary)), str(rng.choice([*GRADIENT_TOLERANCES, "float32"]))
    logits, *targets = draw(rng, batch, frames, vocabulary, count, blank, dtype, scale=rng.choice([0.1, 1, 5, 40, 400]))
    if rng.random() < 0.3:
        forbidden = rng.random(logits.shape) < 0.1
        forbidden[..., rng.integers(vocabulary)] = False
        logits[forbidden] = -np.inf
    if rng.random() < 0.25:
        logits, targets[1] = np.where(np.isnan(logits), np.zeros_like(logits), logits), None
    if rng.random() < 0.25:
        invalid = (targets[0] < 0) | (targets[0] >= vocabulary) | (targets[0] == blank % vocabulary)
        targets[0], targets[2] = np.where(invalid, (blank + 1) % vocabulary, targets[0]).astype(np.int32), None
    return logits, targets, blank


def _spoil_one_row(rng, targets, logits, blank):
    """Sometimes puts a bad value in the last row. Returns the new targets, and which rows are good."""
    targets, good = [None if a is None else a.copy() for a in targets], np.ones(len(logits), bool)
    which = rng.integers(6)
    if len(logits) and which < 3 and targets[which] is not None and targets[which].size:
        vocabulary = logits.shape[2]
        beyond = [[vocabulary, blank % vocabulary], [logits.shape[1] + 1], [targets[0].shape[1] + 1]][which]
        targets[which][-1], good[-1] = rng.choice([-1, -(2**31), 2**31 - 1, *beyond]), False
        if which == 0 and targets[2] is None:
            targets[0][-1, -1] = vocabulary  # Negatives at the end would be padding.
        if which == 0 and targets[2] is not None:
            targets[2][-1] = max(targets[2][-1], 1)
    return targets, good


def concatenate(labels, counts):
    """All rows' labels end to end."""
    return labels[np.arange(labels.shape[1]) < counts[:, None]]


def _draw_label_form(rng, labels, frames, counts, good):
    """Sometimes gives the same labels padded with negatives, or concatenated."""
    form = rng.integers(3)
    if form == 0 or counts is None or not good.all():
        return labels, frames, counts
    if form == 1:
        padding = rng.choice([-1, -100, -(2**31)], labels.shape).astype(np.int32)
        return np.where(np.arange(labels.shape[1]) < counts[:, None], labels, padding), frames, None
    return np.pad(concatenate(labels, counts), (0, rng.integers(3)), constant_values=-1), frames, counts


def check_random_problem(seed, implementation):
    """Checks a loss, its gradient and an alignment. Returns False if the documented limits rule the problem out."""
    rng = np.random.default_rng(seed)
    logits, targets, blank = _draw_problem(rng)
    given, good = _spoil_one_row(rng, targets, logits, blank)
    time_major, zero_infinity = map(bool, rng.integers(2, size=2))
    order = lambda a: a.swapaxes(0, 1) if time_major else a
    options = {"blank": blank, "time_major": time_major, "implementation": implementation}
    is_wide, cotangents = logits.dtype == np.float64, rng.uniform(-1, 1, len(logits)).astype(np.float32)
    given = _draw_label_form(rng, *given, good)
    normalize = options["normalize"] = bool(rng.random() < 0.6)
    width = given[0].shape[1] if given[0].ndim == 2 else min(len(given[0]), logits.shape[1] + 1)
    refused = {"fused": is_wide, "cudnn": width > 255}.get(implementation, False)
    with jax.enable_x64(bool(is_wide)):
        try:
            losses, gradient = loss_and_gradient(
                order(logits), *given, cotangents=cotangents, zero_infinity=zero_infinity, **options
            )
        except NotImplementedError:
            assert refused
            return False
        assert not refused
        aligned = None if implementation == "cudnn" else alignment(order(logits), *given, **options)

    assert (losses.dtype, gradient.dtype) == (np.float64 if is_wide else np.float32, logits.dtype)
    gradient, tolerance = order(gradient).astype(np.float64), 1e-10 if is_wide else 1e-5
    assert np.isnan(losses[~good]).all() and np.isnan(gradient[~good]).all()
    kept = [None if a is None else a[good] for a in (logits, *targets)]
    expected, expected_gradient = oracle.loss(*kept, blank, normalize)
    scale = oracle.error_scale(kept[0], normalize)
    shown = np.where(np.isinf(expected) & zero_infinity, 0, expected)
    np.testing.assert_allclose(losses[good], shown, rtol=tolerance, atol=tolerance * scale)
    expected_gradient *= cotangents[good, None, None]
    largest = expected[np.isfinite(expected)].max(initial=0) if normalize else 20 * scale
    oracle_error = 1e-13 * largest  # It keeps plain logarithms.
    np.testing.assert_allclose(
        gradient[good], expected_gradient, 0, GRADIENT_TOLERANCES[logits.dtype.name] + oracle_error
    )
    assert not normalize or (losses[good] >= 0).all()
    assert not gradient[good][np.isnan(kept[0])].any()
    if aligned:
        path, score = aligned
        assert (path[~good] == -1).all() and np.isnan(score[~good]).all()
        oracle.check_alignment(path[good], score[good], *kept, blank, tolerance, normalize)
        assert (score[good] <= -expected * (1 - tolerance * np.sign(expected)) + tolerance * scale).all()
    return True
