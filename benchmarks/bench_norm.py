"""Normalization: the output and all gradients.

Divisive normalization's peer is the fast way in plain JAX, with the square expanded. LRN's peers are PyTorch and the
same plain JAX. The memory floor is the time to move each input and result of both passes once, at a copy's speed.
"""

from collections.abc import Callable
from functools import partial
from typing import Any

import measure
import numpy as np
from measure import TorchCall, jax, torch
from row import Row, ours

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


def make_row(
    fn: Callable[..., Any], size: int, axes: tuple[int, ...], arrays: list[Any], target: float | None = None
) -> Row:
    """`fn` beside plain JAX, on `[dy, *inputs]`."""
    x, plain = arrays[0], with_gradients(partial(expanded, size=size, axes=axes))
    call = lambda implementation: with_gradients(partial(fn, size=size, implementation=implementation, **OPTIONS))
    native = ("fused", "cudnn") if x.shape[-1] >= 64 else ("fused",)  # With few channels, cuDNN takes seconds.
    moved = (3 * (len(arrays) - 1) + 2) * x.nbytes  # Each input is read twice and has a gradient; y and dy move once.
    return Row(
        f"{'×'.join(map(str, x.shape))}; {size}" + f"; {x.dtype}" * (x.dtype != jnp.float32),
        target,
        ours(call, *arrays, short=False, native=native),
        [peer := measure.in_jax("JAX", plain, *arrays)],
        expected=lambda: peer().results,
        tolerance=1e-5 if x.dtype == jnp.float32 else 1e-2,
        floor=lambda: moved / measure.bytes_per_ms(),
    )


def draw(count: int, shape: tuple[int, ...], dtype: str) -> list[Any]:
    return [measure.normal(jax.ShapeDtypeStruct(shape, dtype)) for _ in range(count)]


def divisive(shape: tuple[int, ...], size: int, target: float | None = None, dtype: str = "float32") -> Row:
    return make_row(jc.divisive_normalization, size, tuple(range(1, len(shape) - 1)), draw(3, shape, dtype), target)


def pytorch(arrays: list[Any], size: int, layout: torch.memory_format) -> TorchCall:
    dy, x = (torch.from_dlpack(a).movedim(-1, 1).clone(memory_format=layout) for a in arrays)

    def run() -> list[torch.Tensor]:
        y = torch.nn.functional.local_response_norm(x.requires_grad_(), size, **OPTIONS)
        return [y.detach(), *torch.autograd.grad(y, x, dy)]

    return TorchCall(run, [x, dy], lambda results: [t.movedim(1, -1) for t in results])


def local_response(shape: tuple[int, ...], size: int) -> Row:
    arrays = draw(2, shape, "float32")
    row = make_row(jc.local_response_normalization, size, (3,), arrays)
    for layout in (torch.contiguous_format, torch.channels_last):
        row.peers.append(measure.in_torch(partial(pytorch, arrays, size, layout)))
    return row


ROWS = {
    "features5": partial(divisive, (32, 112, 112, 64), 5, 2.5),
    "features9": partial(divisive, (32, 112, 112, 64), 9, 2),
    "photos": partial(divisive, (16, 512, 512, 3), 9, 2),
    "gray": partial(divisive, (32, 768, 768, 1), 7),
    "features_bf16": partial(divisive, (32, 112, 112, 64), 5, dtype="bfloat16"),
    "audio": partial(divisive, (32, 8000, 80), 9),
    "volumes": partial(divisive, (4, 64, 64, 64, 16), 3),
    "lrn": partial(local_response, (128, 55, 55, 96), 5),
}
