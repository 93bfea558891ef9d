"""CTC in float64 NumPy: the textbook recursions over 2L+1 states, and the enumeration of every path."""

import itertools

import numpy as np


def log_softmax(logits):
    shifted = np.asarray(logits, np.float64) - np.asarray(logits, np.float64).max(-1, keepdims=True)
    return shifted - np.log(np.exp(shifted).sum(-1, keepdims=True))


def collapse(path, blank):
    return [token for token, _ in itertools.groupby(path) if token not in (blank, -1)]


def _arrivals(emissions, states, combine):
    """[T+1, S]: the log-probability of arriving at each state, before that frame's emission."""
    out = np.full((len(emissions) + 1, len(states)), -np.inf)
    out[0, :2] = 0
    skips = np.where(states[2:] != states[:-2], 0, -np.inf)
    for t, emission in enumerate(emissions):
        here = out[t + 1] = out[t] + emission
        out[t + 1, 1:] = combine(here[1:], here[:-1])
        out[t + 1, 2:] = combine(out[t + 1, 2:], here[:-2] + skips)
    return out


def _lattice(logits, labels, blank, normalize):
    states = np.full(2 * len(labels) + 1, blank)
    states[1::2] = labels
    log_probs = log_softmax(logits) if normalize else logits
    return log_probs, states, log_probs[:, states]


def row_loss(logits, labels, blank, normalize=True):
    """The loss of one unpadded row, and its gradient."""
    if len(logits) == 0:
        return np.inf if len(labels) else 0.0, np.zeros(logits.shape)
    log_probs, states, emissions = _lattice(logits, labels, blank, normalize)
    alpha = _arrivals(emissions, states, np.logaddexp)
    total = alpha[-1, -1]
    if total == -np.inf:
        return np.inf, np.zeros(logits.shape)
    beta = _arrivals(emissions[::-1, ::-1], states[::-1], np.logaddexp)[-2::-1, ::-1]
    gradient = np.exp(log_probs) if normalize else np.zeros(logits.shape)
    np.subtract.at(gradient.T, states, np.exp(alpha[:-1] + emissions + beta - total).T)
    return -total, gradient


def row_best_score(logits, labels, blank, normalize=True):
    if len(logits) == 0:
        return -np.inf if len(labels) else 0.0
    _, states, emissions = _lattice(logits, labels, blank, normalize)
    return _arrivals(emissions, states, np.maximum)[-1, -1]


def rows(logits, labels, logit_lengths=None, label_lengths=None):
    """Each row's logits and labels, without padding."""
    for b in range(len(logits)):
        frames, count = (None if lengths is None else lengths[b] for lengths in (logit_lengths, label_lengths))
        yield np.asarray(logits[b][:frames], np.float64), np.asarray(labels[b][:count], np.int64)


def loss(logits, labels, logit_lengths=None, label_lengths=None, blank=0, normalize=True):
    """The [B] losses and the [B, T, V] gradient of their sum."""
    losses, gradient = np.zeros(len(logits)), np.zeros(logits.shape)
    for b, (x, y) in enumerate(rows(logits, labels, logit_lengths, label_lengths)):
        losses[b], gradient[b, : len(x)] = row_loss(x, y, blank % logits.shape[2], normalize)
    return losses, gradient


def error_scale(logits, normalize):
    """What absolute tolerances are multiplied by. Raw scores have both signs, so a sum may be far below its terms."""
    sizes = np.abs(np.nan_to_num(np.asarray(logits, np.float64), neginf=0)).max(-1, initial=1)
    return 1 if normalize else 1 + sizes.sum(-1).max(initial=0) / 10


def check_alignment(
    path, score, logits, labels, logit_lengths=None, label_lengths=None, blank=0, tolerance=1e-5, normalize=True
):
    """Holds that each path spells its labels, has the score given, and that no other path scores more."""
    blank %= logits.shape[2]
    assert path.shape == logits.shape[:2]
    for b, (x, y) in enumerate(rows(logits, labels, logit_lengths, label_lengths)):
        best, slack = row_best_score(x, y, blank, normalize), tolerance * error_scale(x, normalize)
        frames = len(x) if best > -np.inf else 0
        np.testing.assert_allclose(score[b], best, rtol=tolerance, atol=slack)
        assert (path[b, frames:] == -1).all() and (path[b, :frames] >= 0).all()
        if frames:
            assert collapse(path[b], blank) == list(y)
            walked = (log_softmax(x) if normalize else x)[np.arange(frames), path[b, :frames]].sum()
            np.testing.assert_allclose(walked, best, rtol=tolerance, atol=slack)


def every_path(logits, labels, blank):
    """Maps each path that spells `labels` to its log-probability."""
    frames, vocabulary = logits.shape
    log_probs = log_softmax(logits)
    paths = itertools.product(range(vocabulary), repeat=frames)
    return {path: log_probs[np.arange(frames), path].sum() for path in paths if collapse(path, blank) == list(labels)}
