"""The convolution data gradient and its two gradients in float64 NumPy, one tap at a time, channels last."""

import numpy as np


def _taps(window, size, out, strides, low, dilation):
    """Yields each tap with the places of x and of y that it joins."""
    for tap in np.ndindex(*window):
        places = [np.arange(n) * s + w * d - p for n, s, w, d, p in zip(out, strides, tap, dilation, low)]
        inside = [(p >= 0) & (p < n) for p, n in zip(places, size)]
        at_x = np.ix_(*(p[keep] for p, keep in zip(places, inside)))
        yield tap, (slice(None), *at_x), (slice(None), *np.ix_(*map(np.flatnonzero, inside)))


def data_grad_and_pullback(dy, kernel, cotangent, *, strides, low, dilation, groups=1, flip=False):
    """Returns dx, shaped like `cotangent`, and the gradients of `<dx, cotangent>` in `dy` and `kernel`."""
    split = lambda a: np.asarray(a, np.float64).reshape(*a.shape[:-1], groups, a.shape[-1] // groups)
    y, w, x = split(dy), split(kernel), split(cotangent)
    dx, d_y, d_w = np.zeros_like(x), np.zeros_like(y), np.zeros_like(w)
    window = kernel.shape[:-2]
    for tap, at_x, at_y in _taps(window, x.shape[1:-2], y.shape[1:-2], strides, low, dilation):
        tap = tuple(n - 1 - t for n, t in zip(window, tap)) if flip else tap
        dx[at_x] += np.einsum("...gk,cgk->...gc", y[at_y], w[tap])
        d_y[at_y] += np.einsum("...gc,cgk->...gk", x[at_x], w[tap])
        rows = "nxyz"[: dy.ndim - 1]
        d_w[tap] = np.einsum(f"{rows}gc,{rows}gk->cgk", x[at_x], y[at_y])
    return dx.reshape(cotangent.shape), d_y.reshape(dy.shape), d_w.reshape(kernel.shape)
