"""Random language models and beam searches, checked against the oracle."""

import tempfile
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np

import jax_cudnn as jc
from decode import oracle


def draw_model(rng, size, order, unknown=True, forbids=False):
    """A model that lacks some tokens, and has words that are no tokens. Some contexts and backoffs are missing."""
    vocabulary = [f"t{token}" for token in range(size)]
    words = [word for i, word in enumerate(vocabulary) if i == 0 or rng.random() < 0.85]
    words += ["other", *["<unk>"] * unknown]
    ngrams = latest = [(word,) for word in ("<s>", "</s>", *words)]
    for _ in range(order - 1):
        contexts = [ngram for ngram in latest if ngram[-1] != "</s>"] or [(words[0],) * len(latest[0])]
        endings = [*words, "</s>"]
        pairs = rng.integers([len(contexts), len(endings)], size=(6 * size + 10, 2))
        latest = list(dict.fromkeys((*contexts[i], endings[j]) for i, j in pairs))
        ngrams = [ngram for ngram in ngrams if len(ngram) == 1 or rng.random() < 0.9] + latest
    log_prob = lambda: -np.inf if forbids and rng.random() < 0.05 else round(rng.uniform(-3, 0), 5)
    backoff = lambda ngram: round(rng.uniform(-1, 0.4), 5) if len(ngram) < order and rng.random() < 0.8 else None
    shuffled = [ngrams[i] for i in rng.permutation(len(ngrams))]
    return oracle.Model({ngram: (log_prob(), backoff(ngram)) for ngram in shuffled}, vocabulary)


def load(model):
    """The oracle's model, by way of a file."""
    with tempfile.TemporaryDirectory() as folder:
        (path := Path(folder, "model.arpa")).write_text(model.text(), "utf-8")
        return jc.read_arpa(path, model.vocabulary)


def search(logits, logit_lengths=None, lm=None, **options):
    """The tokens, lengths and scores, as NumPy arrays, with the lengths and the model traced."""
    run = lambda logits, lengths, lm: jc.ctc_beam_search(logits, logit_lengths=lengths, lm=lm, **options)
    return jax.device_get(jax.jit(run)(logits, logit_lengths, lm))


def check_row(found, logits, tolerance=1e-5, **options):
    """Holds one row's results against the oracle. Returns False if rounding could have changed what the beam kept."""
    tokens, lengths, scores = found
    expected, margin = oracle.beam_search(logits, **options)
    assert np.array_equal(tokens >= 0, np.arange(tokens.shape[1]) < lengths[:, None]) and (tokens >= -1).all()
    prefixes = [tuple(row[:n].tolist()) for row, n, score in zip(tokens, lengths, scores) if score > -np.inf]
    assert len(set(prefixes)) == len(prefixes) and not lengths[len(prefixes) :].any()
    if margin < 10 * tolerance:
        return False
    best = [score for _, score in expected] + [-np.inf] * len(scores)
    np.testing.assert_allclose(scores, best[: len(scores)], tolerance, tolerance)
    np.testing.assert_allclose(scores[: len(prefixes)], [dict(expected)[p] for p in prefixes], tolerance, tolerance)
    return True


def rows_checked(found, logits, **options):
    """Checks each row of an unpadded batch. Returns how many had no near tie."""
    return sum(check_row([a[i] for a in found], row, **options) for i, row in enumerate(logits))


def check_random_problem(seed, implementation):
    """Checks a search. Returns False if the implementation declines it."""
    rng = np.random.default_rng(seed)
    batch, frames = rng.choice([0, 1, 4], p=[0.04, 0.16, 0.8]), rng.choice([0, 1, 6, 25], p=[0.05, 0.1, 0.35, 0.5])
    size, beam_size = int(rng.choice([1, 2, 3, 5, 12, 40, 150])), int(rng.choice([1, 2, 3, 8, 20]))
    dtype = jnp.dtype(rng.choice(["float16", "bfloat16", "float32", "float64"], p=[0.1, 0.1, 0.7, 0.1]))
    logits = rng.choice([0.3, 1, 3, 10]) * rng.standard_normal((batch, frames, size))
    if rng.random() < 0.4:
        logits[rng.random(logits.shape) < 0.2] = -np.inf
    lengths = rng.integers(0, frames + 1, batch, np.int32)
    lengths[:1] = frames
    logits[np.arange(frames) >= lengths[:, None]] = np.nan
    logits, given, good = logits.astype(dtype), lengths.copy(), np.ones(batch, bool)
    if batch > 1 and rng.random() < 0.3:
        good[-1] = False
        if lengths[-1] and rng.random() < 0.5:
            logits[-1, rng.integers(lengths[-1]), rng.integers(size)] = rng.choice([np.nan, np.inf])
        else:
            given[-1] = rng.choice([-1, frames + 1, 2**31 - 1])
    model = draw_model(rng, size, rng.integers(1, 6), rng.random() < 0.7, rng.random() < 0.2)
    model = model if rng.random() < 0.6 else None
    blank, time_major, n_best = int(rng.integers(-size, size)), bool(rng.integers(2)), rng.integers(1, beam_size + 1)
    shared = {
        "beam_size": beam_size,
        "lm_weight": rng.choice([0.5, 0.5, 2, 0.1, 0, -0.3]),
        "insertion_bonus": rng.choice([0, 1.5, -0.7]),
    }
    options = {"n_best": n_best, "blank": blank, "time_major": time_major, "implementation": implementation}
    with jax.enable_x64(dtype == np.float64):
        try:
            found = search(
                logits.swapaxes(0, 1) if time_major else logits, given, model and load(model), **shared, **options
            )
        except NotImplementedError:
            assert implementation in ("fused", "cudnn")
            return False

    tokens, token_lengths, scores = found
    assert (tokens.shape, scores.shape) == ((batch, n_best, frames), (batch, n_best))
    assert [a.dtype for a in found] == [np.int32, np.int32, np.float64 if dtype == np.float64 else np.float32]
    assert (tokens[~good] == -1).all() and (token_lengths[~good] == -1).all() and np.isnan(scores[~good]).all()
    for row in np.flatnonzero(good):
        check_row([a[row] for a in found], logits[row, : lengths[row]], blank=blank % size, model=model, **shared)
    return True
