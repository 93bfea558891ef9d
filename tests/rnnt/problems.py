"""Random transducer problems, checked against the oracle."""

import jax
import jax.numpy as jnp
import numpy as np

import jax_cudnn as jc
from rnnt import oracle

GRADIENT_TOLERANCES = {"float16": 2e-3, "bfloat16": 2e-2, "float32": 5e-5, "float64": 1e-9}


def loss_and_gradients(floats, labels, frames=None, counts=None, *, cotangents=None, **options):
    """The losses and their gradients in `floats`, the logits or the joint's four. Labels and lengths are traced."""
    loss = jc.rnnt_loss if len(floats) == 1 else jc.rnnt_joint_loss

    @jax.jit
    def run(floats, labels, frames, counts, cotangents):
        fn = lambda *floats: loss(*floats, labels, logit_lengths=frames, label_lengths=counts, **options)
        losses, pullback = jax.vjp(fn, *floats)
        return losses, pullback(jnp.ones_like(losses) if cotangents is None else cotangents.astype(losses.dtype))

    return jax.device_get(run(floats, labels, frames, counts, cotangents))


def draw_targets(rng, batch, frames, count, vocabulary, blank=0):
    """Labels with garbage as padding, and both lengths. The first row is full."""
    labels = ((blank + rng.integers(1, max(vocabulary, 2), (batch, count))) % vocabulary).astype(np.int32)
    logit_lengths, label_lengths = (rng.integers(0, size + 1, batch, np.int32) for size in (frames, count))
    logit_lengths[:1], label_lengths[:1] = frames, count
    labels[np.arange(count) >= label_lengths[:, None]] = rng.choice([-7, 0, 2**31 - 1])
    return labels, logit_lengths, label_lengths


def draw_logits(rng, shape, frames, counts, dtype="float32", scale=1.0):
    """Logits with NaN as padding."""
    logits = (scale * rng.standard_normal(shape)).astype(jnp.dtype(dtype))
    logits[np.arange(shape[1]) >= frames[:, None]] = np.nan
    logits.swapaxes(1, 2)[np.arange(shape[2]) > counts[:, None]] = np.nan
    return logits


def draw_joint(rng, shape, width, frames, counts, dtype="float32"):
    """An encoder and a predictor with NaN as padding, a kernel and a bias."""
    batch, max_frames, columns, vocabulary = shape
    shapes = (batch, max_frames, width), (batch, columns, width), (width, vocabulary), (vocabulary,)
    encoder, predictor, kernel, bias = map(rng.standard_normal, shapes)
    encoder[np.arange(max_frames) >= frames[:, None]] = np.nan
    predictor[np.arange(columns) > counts[:, None]] = np.nan
    return [a.astype(jnp.dtype(dtype)) for a in (encoder, predictor, kernel / np.sqrt(max(width, 1)), bias)]


def _check_logits(rng, shape, dtype, targets, given, good, options):
    logits = draw_logits(rng, shape, *targets[1:], dtype, scale=rng.choice([0.1, 1, 5, 40, 400]))
    if rng.random() < 0.3:
        logits[rng.random(shape) < 0.05] = -np.inf
    losses, (gradient,) = loss_and_gradients([logits], *given, **options)
    expected, expected_gradient = oracle.loss(logits, *targets, options["blank"])
    expected_gradient *= options["cotangents"][:, None, None, None]
    assert gradient.dtype == logits.dtype
    gradient, oracle_error = gradient.astype(np.float64), 1e-13 * expected[np.isfinite(expected)].max(initial=0)
    np.testing.assert_allclose(gradient[good], expected_gradient[good], 0, GRADIENT_TOLERANCES[dtype] + oracle_error)
    assert np.isnan(gradient[~good]).all() and not gradient[good][np.isnan(logits[good])].any()
    return losses, expected, 1e-10 if dtype == "float64" else 1e-5


def _check_joint(rng, shape, dtype, targets, given, good, options):
    floats = draw_joint(rng, shape, rng.choice([0, 1, 8, 33, 200]), *targets[1:], dtype)
    floats[3], activation = floats[3] if rng.random() < 0.7 else None, str(rng.choice(["tanh", "relu"]))
    losses, gradients = loss_and_gradients(floats, *given, activation=activation, precision="highest", **options)
    expected, expected_gradients = oracle.joint_loss(
        floats, *targets, options["blank"], activation, options["cotangents"]
    )
    tolerance = GRADIENT_TOLERANCES[dtype]
    for i, (actual, right) in enumerate(zip(*map(jax.tree.leaves, (gradients, expected_gradients)), strict=True)):
        assert actual.dtype == jnp.dtype(dtype)
        actual = actual.astype(np.float64)
        if i < 2:
            assert np.isnan(actual[~good]).all() and not actual[good][np.isnan(floats[i][good])].any()
            actual, right = actual[good], right[good]
        elif not good.all():
            right = np.full_like(right, np.nan)
        np.testing.assert_allclose(actual, right, 0, tolerance * np.nanmax(np.abs(right), initial=1))
    return losses, expected, tolerance


def check_random_problem(seed, implementation):
    """Checks one of the two losses, and its gradients. Returns False if the implementation declines it."""
    rng = np.random.default_rng(seed)
    batch, frames = rng.choice([0, 1, 3, 5], p=[0.04, 0.16, 0.4, 0.4]), rng.choice([0, 1, 2, 7, 16, 33, 95])
    vocabulary, dtype = rng.choice([1, 2, 3, 8, 29, 64, 513]), str(rng.choice([*GRADIENT_TOLERANCES, "float32"]))
    count, blank = rng.choice([0, 1, 4, 15, 32, 70]) * (vocabulary > 1), int(rng.integers(-vocabulary, vocabulary))
    targets = draw_targets(rng, batch, frames, count, vocabulary, blank)
    given, good, which = [a.copy() for a in targets], np.ones(batch, bool), rng.integers(9)
    if which < 3 and given[which].size and (which or targets[2][-1]):
        beyond = [[vocabulary, blank % vocabulary], [frames + 1], [count + 1]][which]
        given[which][-1], good[-1] = rng.choice([-1, -(2**31), 2**31 - 1, *beyond]), False
    elif which < 5:
        given[0][np.arange(count) >= given[2][:, None]], given[2] = -100, None
    zero_infinity, cotangents = bool(rng.integers(2)), rng.uniform(-1, 1, batch).astype(np.float32)
    options = dict(blank=blank, zero_infinity=zero_infinity, cotangents=cotangents, implementation=implementation)
    check = _check_joint if rng.integers(2) else _check_logits
    with jax.enable_x64(dtype == "float64"):
        try:
            losses, expected, tolerance = check(
                rng, (batch, frames, count + 1, vocabulary), dtype, targets, given, good, options
            )
        except NotImplementedError:
            assert implementation in ("fused", "cudnn")
            return False
    assert losses.dtype == (np.float64 if dtype == "float64" else np.float32)
    assert np.isnan(losses[~good]).all() and (losses[good] >= 0).all()
    shown = np.where(np.isinf(expected) & zero_infinity, 0, expected)
    np.testing.assert_allclose(losses[good], shown[good], tolerance, tolerance)
    return True
