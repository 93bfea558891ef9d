"""Recurrent cells as people write them for `lax.scan`, with no thought of a compiler.

Each entry of CELLS is `cell(draw, features, H) -> (params, init, step)`:
  draw(*shape)            a random matrix or vector, scaled by its first axis
  init(B)                 the first carry
  step(params, carry, x)  one step; x is `(features [B, features], done [B])`
"""

import jax
import jax.numpy as jnp
from jax.nn import sigmoid


def layer_norm(v, scale, shift=0):
    wide = v.astype(jnp.float32)
    normal = (wide - wide.mean(-1, keepdims=True)) * jax.lax.rsqrt(wide.var(-1, keepdims=True) + 1e-5)
    return normal.astype(v.dtype) * (1 + scale) + shift


def zeros(like, H, count=None):
    one = lambda B: jnp.zeros((B, H), like.dtype)
    return one if count is None else lambda B: tuple(one(B) for _ in range(count))


def concat_lstm(draw, features, H):
    """One product of x and h joined, and a forget bias."""
    p = {"w": draw(features + H, 4 * H), "b": draw(4 * H)}

    def step(p, carry, x):
        h, c = carry
        i, g, f, o = jnp.split(jnp.concatenate([x[0], h], -1) @ p["w"] + p["b"], 4, -1)
        c = sigmoid(f + 1) * c + sigmoid(i) * jnp.tanh(g)
        h = sigmoid(o) * jnp.tanh(c)
        return (h, c), h

    return p, zeros(p["b"], H, 2), step


def reset_gru(draw, features, H):
    """Six separate matrices, and a state that an episode's end clears: the usual recurrent policy."""
    p = (
        {n: draw(features, H) for n in ("ir", "iz", "in")}
        | {n: draw(H, H) for n in ("hr", "hz", "hn")}
        | {"b": draw(H)}
    )

    def step(p, h, x):
        x, done = x
        h = jnp.where(done[:, None], jnp.zeros_like(h), h)
        r, z = sigmoid(x @ p["ir"] + h @ p["hr"]), sigmoid(x @ p["iz"] + h @ p["hz"])
        h = (1 - z) * jnp.tanh(x @ p["in"] + r * (h @ p["hn"] + p["b"])) + z * h
        return h, h

    return p, zeros(p["b"], H), step


def original_gru(draw, features, H):
    """Cho et al. (2014): the reset gate acts before the second product, so a step has two in a row."""
    p = {"x": draw(features, 3 * H), "h": draw(H, 3 * H), "b": draw(3 * H)}

    def step(p, h, x):
        a = x[0] @ p["x"] + p["b"]
        z, r = jnp.split(sigmoid(a[:, : 2 * H] + h @ p["h"][:, : 2 * H]), 2, -1)
        h = (1 - z) * h + z * jnp.tanh(a[:, 2 * H :] + (r * h) @ p["h"][:, 2 * H :])
        return h, h

    return p, zeros(p["b"], H), step


def norm_lstm(draw, features, H):
    """Ba et al. (2016): layer normalization of both products and of the cell state."""
    p = {"x": draw(features, 4 * H), "h": draw(H, 4 * H), "gx": draw(4 * H), "gh": draw(4 * H), "b": draw(4 * H)}
    p |= {"gc": draw(H), "bc": draw(H)}

    def step(p, carry, x):
        h, c = carry
        i, f, g, o = jnp.split(layer_norm(x[0] @ p["x"], p["gx"]) + layer_norm(h @ p["h"], p["gh"], p["b"]), 4, -1)
        c = sigmoid(f + 2) * c + sigmoid(i) * jnp.tanh(g)
        h = sigmoid(o) * jnp.tanh(layer_norm(c, p["gc"], p["bc"]))
        return (h, c), h

    return p, lambda B: (jnp.broadcast_to(p["bc"], (B, H)), jnp.zeros((B, H), p["b"].dtype)), step


def norm_gru(draw, features, H):
    """A world model's GRU: one joined product, normalized, and a mask that multiplies the state."""
    p = {"w": draw(H + features, 3 * H), "g": draw(3 * H), "b": draw(3 * H)}

    def step(p, h, x):
        x, done = x
        h = h * (1 - done.astype(h.dtype))[:, None]
        reset, new, update = jnp.split(layer_norm(jnp.concatenate([h, x], -1) @ p["w"], p["g"], p["b"]), 3, -1)
        update = sigmoid(update - 1)
        h = update * jnp.tanh(sigmoid(reset) * new) + (1 - update) * h
        return h, h

    return p, zeros(p["b"], H), step


def slstm(draw, features, H, heads=4):
    """Beck et al. (2024): exponential gates, four states, and one recurrent block for each head."""
    p = {"x": draw(features, 4 * H), "r": draw(H // heads, heads, 4, H // heads), "b": draw(4 * H)}

    def step(p, carry, x):
        h, c, n, m = carry
        from_h = jnp.einsum("bhk,khgn->bghn", h.reshape(len(h), heads, -1), p["r"]).reshape(len(h), -1)
        i, f, z, o = jnp.split(x[0] @ p["x"] + from_h + p["b"], 4, -1)
        log_f = jax.nn.log_sigmoid(f) + m
        m = jnp.maximum(log_f, i)
        i, f = jnp.exp(i - m), jnp.exp(log_f - m)
        c, n = f * c + i * jnp.tanh(z), f * n + i
        h = sigmoid(o) * c / n
        return (h, c, n, m), h

    return p, zeros(p["b"], H, 4), step


def rate_network(draw, features, H):
    """A continuous-time network with signed columns and learned time constants; the readout is inside the step."""
    p = {"x": draw(features, H), "h": draw(H, H), "tau": draw(H), "out": draw(H, 8)}
    sign = jnp.where(jnp.arange(H) % 2, 1, -1).astype(p["h"].dtype)

    def step(p, v, x):
        rate, signs = jax.nn.softplus(v), sign.astype(p["h"].dtype)
        v = v + 0.2 * sigmoid(p["tau"]) * (rate @ (signs[:, None] * jnp.abs(p["h"])) + x[0] @ p["x"] - v)
        return v, jnp.tanh(v) @ p["out"]

    return p, zeros(p["tau"], H), step


@jax.custom_vjp
def spike(v):
    return (v > 0).astype(v.dtype)


spike.defvjp(lambda v: (spike(v), v), lambda v, g: (g / (1 + 10 * jnp.abs(v)) ** 2,))


def spiking(draw, features, H):
    """Recurrent leaky integrate-and-fire units, with a surrogate gradient."""
    p = {"x": draw(features, H), "h": draw(H, H), "decay": draw(H)}

    def step(p, carry, x):
        v, s = carry
        v = sigmoid(p["decay"] + 2) * v + x[0] @ p["x"] + s @ p["h"] - jax.lax.stop_gradient(s)
        s = spike(v - 1)
        return (v, s), s

    return p, zeros(p["decay"], H, 2), step


def diagonal(draw, features, H):
    """No product on the state at all: a simple recurrent unit, whose gates see the state."""
    p = {"x": draw(features, 2 * H), "v": draw(H)}

    def step(p, c, x):
        new, f = jnp.split(x[0] @ p["x"], 2, -1)
        f = sigmoid(f + p["v"] * c)
        c = f * c + (1 - f) * new
        return c, c

    return p, zeros(p["v"], H), step


CELLS = {
    cell.__name__: cell
    for cell in (concat_lstm, reset_gru, original_gru, norm_lstm, norm_gru, slstm, rate_network, spiking, diagonal)
}
