"""Normalization and its gradients in float64 NumPy: a loop over the window's places, straight from the formula."""

import itertools

import numpy as np


def normalize(x, means, dy, *, across_channels=False, size=5, alpha=1e-4, beta=0.75, k=2.0, channels_first=False):
    """Returns `y` and the gradients of `sum(y * dy)` in `x` and in `means`."""
    x, dy = np.asarray(x, np.float64), np.asarray(dy, np.float64)
    center = np.zeros_like(x) if means is None else np.asarray(means, np.float64)
    channel_axis = 1 if channels_first else x.ndim - 1
    axes = [channel_axis] if across_channels else [axis for axis in range(1, x.ndim) if axis != channel_axis]
    pairs = list(_pairs(x.shape, axes, size))
    scale = alpha / size ** len(axes)

    base = np.full_like(x, k)
    for p, q in pairs:
        base[p] += scale * (x[q] - center[p]) ** 2
    d_base = -beta * dy * x * base ** (-beta - 1)
    dx, d_means = dy * base**-beta, np.zeros_like(x)
    for p, q in pairs:
        flow = 2 * scale * d_base[p] * (x[q] - center[p])
        dx[q] += flow
        d_means[p] -= flow
    return x * base**-beta, dx, None if means is None else d_means


def _pairs(shape, axes, size):
    """For each place in the window: the slices of all centers `p` that have it inside the array, and of those `q`."""
    reaches = [range(max(-((size - 1) // 2), 1 - shape[axis]), min(size // 2 + 1, shape[axis])) for axis in axes]
    for steps in itertools.product(*reaches):
        p, q = [slice(None)] * len(shape), [slice(None)] * len(shape)
        for axis, step in zip(axes, steps):
            p[axis] = slice(max(0, -step), shape[axis] - max(0, step))
            q[axis] = slice(max(0, step), shape[axis] - max(0, -step))
        yield tuple(p), tuple(q)
