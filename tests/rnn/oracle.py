"""Recurrent layers in float64 NumPy, with gradients written out by hand."""

import numpy as np


def sigmoid(x):
    return 0.5 + 0.5 * np.tanh(0.5 * x)


def step(cell, w, from_x, h, c, clip):
    """One step for a batch. Returns h, c, and a pullback giving the gradients of from_x, from_h, h, c and w_hr."""
    from_h = h @ w["w_hh"].T + w["b_hh"]
    if cell == "lstm":
        i, f, g, o = np.split(from_x + from_h, 4, -1)
        i, f, g, o = sigmoid(i), sigmoid(f), np.tanh(g), sigmoid(o)
        free = f * c + i * g
        new_c = np.clip(free, -clip, clip)
        tanh_c = np.tanh(new_c)

        def pullback(dh, dc):
            dw_hr = 0
            if "w_hr" in w:
                dw_hr, dh = dh.T @ (o * tanh_c), dh @ w["w_hr"]
            dc = (dc + dh * o * (1 - tanh_c**2)) * (free == new_c)
            parts = dc * g * i * (1 - i), dc * c * f * (1 - f), dc * i * (1 - g**2), dh * tanh_c * o * (1 - o)
            d = np.concatenate(parts, -1)
            return d, d, 0, dc * f, dw_hr

        return (o * tanh_c) @ w["w_hr"].T if "w_hr" in w else o * tanh_c, new_c, pullback
    if cell == "gru":
        (r_x, z_x, n_x), (r_h, z_h, n_h) = np.split(from_x, 3, -1), np.split(from_h, 3, -1)
        r, z = sigmoid(r_x + r_h), sigmoid(z_x + z_h)
        n = np.tanh(n_x + r * n_h)

        def pullback(dh, dc):
            dn = dh * (1 - z) * (1 - n**2)
            dr, dz = dn * n_h * r * (1 - r), dh * (h - n) * z * (1 - z)
            return np.concatenate([dr, dz, dn], -1), np.concatenate([dr, dz, dn * r], -1), dh * z, dc, 0

        return (1 - z) * n + z * h, c, pullback
    new = np.tanh(from_x + from_h) if cell == "tanh" else np.maximum(from_x + from_h, 0)
    slope = 1 - new**2 if cell == "tanh" else new > 0
    return new, c, lambda dh, dc: (dh * slope, dh * slope, 0, dc, 0)


def direction(cell, w, x, h, c, real, resets, reverse, clip):
    """One layer in one direction. Returns y, h, c and a pullback giving the gradients of x, h, c and w."""
    batch, steps, _ = x.shape
    from_x, y, tape = x @ w["w_ih"].T + w["b_ih"], np.zeros((batch, steps, h.shape[1])), []
    h, c, ended = h.copy(), c.copy(), np.zeros(batch, bool)
    for t in range(steps)[:: -1 if reverse else 1]:
        rows = np.flatnonzero(real[:, t])
        keep = ~(ended[rows] if reverse else resets[rows, t])[:, None]
        ended[rows] = resets[rows, t]  # In reverse, an episode's first step is the last to run.
        entering = h[rows] * keep
        h[rows], c[rows], back = step(cell, w, from_x[rows, t], entering, c[rows] * keep, clip)
        y[rows, t] = h[rows]
        tape.append((t, rows, keep, entering, back))

    def pullback(dy, dh, dc):
        dh, dc, dw_hr = dh.copy(), dc.copy(), np.zeros_like(w.get("w_hr", 0.0))
        d_x, d_h, hs = np.zeros_like(from_x), np.zeros_like(from_x), np.zeros_like(y)
        for t, rows, keep, entering, back in reversed(tape):
            d_x[rows, t], d_h[rows, t], direct, dc_before, dw = back(dh[rows] + dy[rows, t], dc[rows])
            dh[rows], dc[rows] = (direct + d_h[rows, t] @ w["w_hh"]) * keep, dc_before * keep
            hs[rows, t], dw_hr = entering, dw_hr + dw
        outer = lambda a, b: np.tensordot(a, b, ((0, 1), (0, 1)))
        dw = dict(w_ih=outer(d_x, x), w_hh=outer(d_h, hs), b_ih=d_x.sum((0, 1)), b_hh=d_h.sum((0, 1)), w_hr=dw_hr)
        return d_x @ w["w_ih"], dh, dc, dw

    return y, h, c, pullback


def run(
    cell, x, weights, state, dy, d_state, *, lengths=None, mask=None, resets=None, reverses=(False,), cell_clip=None
):
    """Returns `(y, state)` and the gradients `(x, weights, state)`. States are tuples, `(h,)` or `(h, c)`."""
    wide = lambda a: np.asarray(a, np.float64)
    (batch, steps, _), count = x.shape, len(reverses)
    lengths = np.full(batch, steps) if lengths is None else np.asarray(lengths, np.int64)
    resets = np.zeros((batch, steps), bool) if resets is None else resets != 0
    real = (np.arange(steps) < lengths[:, None]) & (True if mask is None else mask != 0)
    x = np.where(real[..., None], wide(x), 0)
    (h, c), (dh, dc) = ((wide(s[0]).copy(), wide(s[-1]).copy()) for s in (state, d_state))
    pullbacks = {}
    for first in range(0, len(weights), count):
        ys = []
        for i, reverse in enumerate(reverses, first):
            w = {"b_ih": 0, "b_hh": 0} | {k: wide(a) for k, a in weights[i]._asdict().items() if a is not None}
            y, h[i], c[i], pullbacks[i] = direction(cell, w, x, h[i], c[i], real, resets, reverse, cell_clip or np.inf)
            ys.append(y)
        x = np.concatenate(ys, -1)
    dy, d_weights = wide(dy), list(weights)
    for first in reversed(range(0, len(weights), count)):
        parts, dy = np.split(dy, count, -1), 0
        for i, part in enumerate(parts, first):
            dx, dh[i], dc[i], dw = pullbacks[i](part, dh[i], dc[i])
            d_weights[i] = weights[i]._replace(**{k: dw[k] for k, a in weights[i]._asdict().items() if a is not None})
            dy = dy + dx
    return (x, (h, c)[: len(state)]), (dy, d_weights, (dh, dc)[: len(state)])
