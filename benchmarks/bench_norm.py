"""Normalization: the output and all gradients.

Divisive normalization's peer is the fast way in plain JAX, with the square expanded. LRN's peers are PyTorch and the
same plain JAX. The memory floor is the time to move each input and result of both passes once, at a copy's speed.
"""

import functools
import math
from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np
from measure import Row, check, jax, time_jax, time_torch, torch

import jax_cudnn as jc

jnp, lax = jax.numpy, jax.lax
OPTIONS = {"alpha": 0.5, "beta": 0.75, "k": 2.0}  # At the default alpha, a wrong sum would hardly show.


def expanded(x: Any, means: Any = None, *, size: int, axes: tuple[int, ...]) -> Any:
    """Separable sums of `x` and `x**2`. They cancel when the data has a large offset."""

    def box(a: Any) -> Any:
        for axis in axes:
            padding = [((size - 1) // 2, size // 2) if i == axis else (0, 0) for i in range(a.ndim)]
            a = lax.reduce_window(a, 0.0, lax.add, [sum(p) + 1 for p in padding], (1,) * a.ndim, padding)
        return a

    wide = x.astype(jnp.float32)
    total = box(wide * wide)
    if means is not None:
        count = 1.0
        for axis in axes:
            p = np.arange(x.shape[axis]).reshape([-1 if i == axis else 1 for i in range(x.ndim)])
            count = count * jnp.asarray(np.minimum(p, (size - 1) // 2) + 1 + np.minimum(p.max() - p, size // 2), "f4")
        means = means.astype(jnp.float32)
        total += means * (count * means - 2 * box(wide))
    return (wide * (OPTIONS["k"] + OPTIONS["alpha"] / size ** len(axes) * total) ** -OPTIONS["beta"]).astype(x.dtype)


def with_gradients(fn: Callable[..., Any]) -> Callable[..., Any]:
    def run(dy: Any, *inputs: Any) -> Any:
        y, pullback = jax.vjp(fn, *inputs)
        return y, *pullback(dy)

    return run


@functools.cache
def bytes_per_ms() -> float:
    x = jnp.zeros(2**27, jnp.float32)
    return 2 * x.nbytes / time_jax(jnp.negative, x)[0]


def compare(
    name: str, ours: Callable[..., Any], peer: Callable[..., Any], arrays: list[Any], named: tuple[str, ...]
) -> tuple[Row, Any]:
    """Times `ours` beside `peer` on `[dy, *inputs]`, and checks each result against the peer's, which it returns."""
    peer_ms, peer_mb, expected = time_jax(with_gradients(peer), *arrays)
    row = Row(name, {}, {"plain JAX": peer_ms}, notes={"plain JAX MB": peer_mb})
    for implementation in (None, *named):
        label = implementation or "default"
        row.ours[label], megabytes, actual = time_jax(
            with_gradients(partial(ours, implementation=implementation)), *arrays
        )
        error = check(f"{name}, {label}", actual, expected, 1e-5 if arrays[0].dtype == jnp.float32 else 1e-2)
        if implementation is None:
            row.notes |= {"MB": megabytes, "error": error}
    # Each input is read twice and has a gradient; y is written and dy read.
    floor = (3 * (len(arrays) - 1) + 2) * arrays[0].nbytes / bytes_per_ms()
    row.notes |= {"floor ms": floor, "share of floor": floor / row.ours["default"]}
    return row, expected


def draw(count: int, shape: tuple[int, ...], dtype: Any) -> list[Any]:
    return [jax.random.normal(jax.random.key(i), (math.prod(shape),), dtype).reshape(shape) for i in range(count)]


def divisive(
    name: str, shape: tuple[int, ...], size: int, target: float | None = None, dtype: Any = jnp.float32
) -> Row:
    ours = partial(jc.divisive_normalization, size=size, **OPTIONS)
    peer = partial(expanded, size=size, axes=tuple(range(1, len(shape) - 1)))
    named = ("xla", "cudnn") if shape[-1] >= 64 else ("xla",)  # With few channels, cuDNN takes seconds.
    row, _ = compare(name, ours, peer, draw(3, shape, dtype), named if target else ())
    row.target = target
    return row


def local_response(name: str, shape: tuple[int, ...], size: int) -> Row:
    ours = partial(jc.local_response_normalization, size=size, **OPTIONS)
    arrays = draw(2, shape, jnp.float32)
    row, expected = compare(name, ours, partial(expanded, size=size, axes=(3,)), arrays, ("xla", "cudnn"))

    def run(x: torch.Tensor, dy: torch.Tensor) -> tuple[torch.Tensor, ...]:
        y = torch.nn.functional.local_response_norm(x, size, **OPTIONS)
        return y, *torch.autograd.grad(y, x, dy)

    trials = []
    for layout in (torch.contiguous_format, torch.channels_last):
        dy, x = (torch.from_dlpack(a).permute(0, 3, 1, 2).clone(memory_format=layout) for a in arrays)
        trials.append(time_torch(partial(run, x.requires_grad_(), dy), x, dy))
        check(f"{name}, PyTorch", [t.permute(0, 2, 3, 1) for t in run(x, dy)], expected, 1e-5)
    row.peers["PyTorch"], row.notes["PyTorch MB"] = min(trials)
    return row


ROWS = {
    row.args[0]: row
    for row in (
        partial(divisive, "features5", (32, 112, 112, 64), 5, 2.5),
        partial(divisive, "features9", (32, 112, 112, 64), 9, 2),
        partial(divisive, "photos", (16, 512, 512, 3), 9, 2),
        partial(divisive, "gray", (32, 768, 768, 1), 7),
        partial(divisive, "features_bf16", (32, 112, 112, 64), 5, dtype=jnp.bfloat16),
        partial(divisive, "audio", (32, 8000, 80), 9),
        partial(divisive, "volumes", (4, 64, 64, 64, 16), 3),
        partial(local_response, "lrn", (128, 55, 55, 96), 5),
    )
}
