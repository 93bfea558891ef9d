"""The transducer in float64 NumPy: Graves's forward and backward variables, and a sum over every alignment."""

import itertools

import numpy as np

ACTIVATIONS = {"tanh": (np.tanh, lambda y: 1 - y**2), "relu": (lambda x: np.maximum(x, 0), lambda y: y > 0)}


def _log_softmax(logits):
    total = np.logaddexp.reduce(logits, -1, keepdims=True)
    return logits - np.where(np.isfinite(total), total, 0)


def by_enumeration(logits, labels, blank):
    """The loss of one unpadded row and its gradient, from each way to give the labels their frames."""
    log_probs, total, uses = _log_softmax(logits.astype(np.float64)), 0, np.zeros(logits.shape)
    for frames in itertools.combinations_with_replacement(range(len(logits)), len(labels)):
        moves = [(t, u, labels[u]) for u, t in enumerate(frames)]
        moves += [(t, sum(frame <= t for frame in frames), blank) for t in range(len(logits))]
        taken = tuple(zip(*moves))
        total += (probability := np.exp(log_probs[taken].sum()))
        uses[taken] += probability
    return -np.log(total), (np.exp(log_probs) * uses.sum(-1, keepdims=True) - uses) / total


def _arrivals(down, right):
    """The log-probability of reaching each node of a grid from its corner, given those of its edges."""
    out = np.full((len(right), down.shape[1]), -np.inf)
    out[0, 0] = 0
    for diagonal in range(1, sum(out.shape) - 1):
        t = np.arange(max(0, diagonal - out.shape[1] + 1), min(diagonal + 1, len(out)))
        above, left = t[t > 0], t[t < diagonal]
        out[above, diagonal - above] = out[above - 1, diagonal - above] + down[above - 1, diagonal - above]
        from_left = out[left, diagonal - left - 1] + right[left, diagonal - left - 1]
        out[left, diagonal - left] = np.logaddexp(out[left, diagonal - left], from_left)
    return out


def row_loss(logits, labels, blank):
    """The loss of one unpadded row, and its gradient."""
    if len(logits) == 0:
        return np.inf if len(labels) else 0.0, np.zeros(logits.shape)
    log_probs, places = _log_softmax(logits.astype(np.float64)), np.arange(len(labels))
    down = log_probs[..., blank]
    right = np.pad(log_probs[:, places, labels], [(0, 1), (0, 0)], constant_values=-np.inf)
    alpha, beta = _arrivals(down, right), np.flip(_arrivals(np.flip(down), np.flip(right)))
    total, uses = alpha[-1, -1], np.zeros(logits.shape)
    if total > -np.inf:
        uses[..., blank] = np.exp(alpha[:-1] + down + beta[1:] - total)
        uses[:, places, labels] = np.exp(alpha[:, :-1] + right + beta[:, 1:] - total)[:-1]
    return -total, np.exp(log_probs) * uses.sum(-1, keepdims=True) - uses


def loss(logits, labels, frames, counts, blank=0, row_loss=row_loss):
    """A padded batch's losses, and the gradient of each."""
    losses, gradient = np.zeros(len(logits)), np.zeros(logits.shape)
    for b, (t, u) in enumerate(zip(frames, counts)):
        losses[b], gradient[b, :t, : u + 1] = row_loss(logits[b, :t, : u + 1], labels[b, :u], blank)
    return losses, gradient


def joint_loss(floats, labels, frames, counts, blank=0, activation="tanh", cotangents=1.0):
    """The losses, and the gradients in `floats`: the encoder, the predictor, the kernel, and the bias or None."""
    encoder, predictor, kernel = (np.nan_to_num(a.astype(np.float64)) for a in floats[:3])
    function, slope = ACTIVATIONS[activation]
    hidden = function(encoder[:, :, None] + predictor[:, None])
    bias = 0 if floats[3] is None else floats[3].astype(np.float64)
    losses, d_logits = loss(hidden @ kernel + bias, labels, frames, counts, blank)
    d_logits *= np.reshape(cotangents, (-1, 1, 1, 1))
    d_sum = d_logits @ kernel.T * slope(hidden)
    d_kernel, d_bias = np.tensordot(hidden, d_logits, [(0, 1, 2)] * 2), d_logits.sum((0, 1, 2))
    return losses, (d_sum.sum(2), d_sum.sum(1), d_kernel, None if floats[3] is None else d_bias)
