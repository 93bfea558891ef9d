"""Normalization and its gradients in float64 NumPy: a loop over the window's places, straight from the formula."""

import itertools
import math

import numpy as np


def normalize(x, means, dy, **options):
    """Returns `y` and the gradients of `sum(y * dy)` in `x` and in `means`."""
    return with_constants(x, means, dy, **options)[:3]


def with_constants(
    x,
    means,
    dy,
    *,
    across_channels=False,
    size=5,
    window=None,
    renormalize=False,
    alpha=1e-4,
    beta=0.75,
    k=2.0,
    channels_first=False,
):
    """The same, and then the gradients in `alpha`, `beta` and `k`, by name."""
    x, dy = np.asarray(x, np.float64), np.asarray(dy, np.float64)
    center = np.zeros_like(x) + (0 if means is None else np.asarray(means, np.float64))
    channel_axis = 1 if channels_first else x.ndim - 1
    axes = [channel_axis] if across_channels else [axis for axis in range(1, x.ndim) if axis != channel_axis]
    given = {"alpha": alpha, "beta": beta, "k": k}
    by_channel = [-1 if axis == channel_axis else 1 for axis in range(x.ndim)]
    alpha, beta, k = (np.asarray(value, np.float64).reshape(by_channel) for value in given.values())
    if window is None:
        windows = [np.broadcast_to(1 / n, n) for n in np.broadcast_to(size, len(axes))]
    else:
        windows = [np.asarray(w, np.float64) for w in (window if np.ndim(window[0]) else [window] * len(axes))]
    pairs = list(_pairs(x.shape, axes, windows))

    energy, inside = np.zeros_like(x), np.zeros_like(x)
    for p, q, weight in pairs:
        energy[p] += weight * (x[q] - center[p]) ** 2
        inside[p] += weight
    share = np.where(inside > 0, inside / math.prod(map(np.sum, windows)), 1) if renormalize else 1
    base = k + alpha * energy / share
    y = x * base**-beta
    d_base = -beta * dy * x * base ** (-beta - 1)
    d_energy = d_base * alpha / share
    dx, d_means = dy * base**-beta, np.zeros_like(x)
    for p, q, weight in pairs:
        flow = 2 * weight * d_energy[p] * (x[q] - center[p])
        dx[q] += flow
        d_means[p] -= flow
    terms = {"alpha": d_base * energy / share, "beta": -dy * y * np.log(base), "k": d_base}
    d_constants = {name: _sum_to(np.moveaxis(terms[name], channel_axis, -1), np.shape(given[name])) for name in given}
    return y, dx, None if means is None else _sum_to(d_means, np.shape(means)), d_constants


def _sum_to(a, shape):
    """Undoes a broadcast from `shape`."""
    a = a.sum(tuple(range(a.ndim - len(shape))))
    return a.sum(tuple(axis for axis, n in enumerate(shape) if n == 1), keepdims=True)


def _pairs(shape, axes, windows):
    """For each place in the window: the slices of the centers `p` that have it inside, those of `q`, and its weight."""
    centers = [(len(w) - 1) // 2 for w in windows]
    reaches = [range(max(-c, 1 - shape[a]), min(len(w) - c, shape[a])) for a, w, c in zip(axes, windows, centers)]
    for steps in itertools.product(*reaches):
        p, q = [slice(None)] * len(shape), [slice(None)] * len(shape)
        for axis, step in zip(axes, steps):
            p[axis] = slice(max(0, -step), shape[axis] - max(0, step))
            q[axis] = slice(max(0, step), shape[axis] - max(0, -step))
        yield tuple(p), tuple(q), math.prod(w[c + step] for w, c, step in zip(windows, centers, steps))
