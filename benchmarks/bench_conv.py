"""The convolution data gradient beside PyTorch's transposed convolution and plain JAX, alone and with its gradients."""

import dataclasses
from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np
from measure import Row, check, jax, normal, time_jax, time_torch, torch

import jax_cudnn as jc


@dataclasses.dataclass(frozen=True)
class Layer:
    """`features` are the channels of dy, and `channels` and `size` those of dx."""

    batch: int
    features: int
    channels: int
    size: tuple[int, ...]
    window: int
    stride: int
    padding: int | str
    dilation: int = 1
    groups: int = 1
    dtype: str = "bfloat16"

    def forward(self, x: jax.Array, kernel: jax.Array) -> jax.Array:
        rank = len(self.size)
        axes = "DHW"[-rank:]
        padding = self.padding if isinstance(self.padding, str) else [(self.padding,) * 2] * rank
        layout = f"N{axes}C", f"{axes}IO", f"N{axes}C"
        strides, dilation = (self.stride,) * rank, (self.dilation,) * rank
        return jax.lax.conv_general_dilated(x, kernel, strides, padding, None, dilation, layout, self.groups)

    def shapes(self) -> list[jax.ShapeDtypeStruct]:
        """Of dy, the kernel and dx."""
        window = (self.window,) * len(self.size)
        x = jax.ShapeDtypeStruct((self.batch, *self.size, self.channels), self.dtype)
        kernel = jax.ShapeDtypeStruct((*window, self.channels // self.groups, self.features), self.dtype)
        return [jax.eval_shape(self.forward, x, kernel), kernel, x]

    def arrays(self) -> list[jax.Array]:
        return [normal(shape) for shape in self.shapes()]

    def plain(self, dy: jax.Array, kernel: jax.Array) -> jax.Array:
        return jax.linear_transpose(lambda x: self.forward(x, kernel), self.shapes()[2])(dy)[0]

    def ours(self, implementation: str | None) -> Callable[..., jax.Array]:
        options = {"strides": self.stride, "padding": self.padding, "dilation": self.dilation, "groups": self.groups}
        return partial(jc.conv_data_grad, input_size=self.size, implementation=implementation, **options)

    def default(self) -> str:
        return jc.explain(self.ours(None), *self.shapes()[:2])[0].split()[1]


def with_gradients(fn: Callable[..., jax.Array]) -> Callable[..., Any]:
    def run(dy: jax.Array, kernel: jax.Array, cotangent: jax.Array) -> Any:
        dx, pullback = jax.vjp(fn, dy, kernel)
        return dx, *pullback(cotangent)

    return run


def run_torch(layer: Layer, arrays: list[jax.Array], gradients: bool) -> tuple[float, float, list[torch.Tensor]]:
    """The ms, the peak MB, and the results in our layouts. PyTorch's tensors are channels-last too."""
    dy, kernel, cotangent = map(torch.from_dlpack, arrays)
    dy, kernel, cotangent = (t.movedim(-1, 1) for t in (dy, kernel.movedim(-1, 0).contiguous(), cotangent))
    extra = [(n + 2 * layer.padding - layer.dilation * (layer.window - 1) - 1) % layer.stride for n in layer.size]
    convolve = getattr(torch, f"conv_transpose{len(layer.size)}d")
    inputs = [dy.requires_grad_(gradients), kernel.requires_grad_(gradients)]

    def run() -> list[torch.Tensor]:
        dx = convolve(dy, kernel, None, layer.stride, layer.padding, extra, layer.groups, layer.dilation)
        return [dx, *torch.autograd.grad(dx, inputs, cotangent)] if gradients else [dx]

    elapsed, peak = time_torch(run, *inputs, *[cotangent] * gradients)
    results = [t.movedim(1, -1) for t in run()]
    return elapsed, peak, results[:2] + [t.movedim(0, -1) for t in results[2:]]


def measure_row(name: str, layer: Layer, target: float, gradients: bool) -> Row:
    arrays = layer.arrays()
    wrap, args = (with_gradients, arrays) if gradients else (lambda fn: fn, arrays[:2])
    row = Row(name, {}, {}, target, {"default": layer.default()})
    row.peers["torch"], row.notes["torch MB"], expected = run_torch(layer, arrays, gradients)
    is_short = not (gradients and len(layer.size) == 3)
    row.peers["jax"], row.notes["jax MB"], _ = time_jax(wrap(layer.plain), *args, short=is_short)
    errors = []
    for implementation in (None, "fused", "cudnn"):
        label = implementation or "default"
        row.ours[label], peak, results = time_jax(wrap(layer.ours(implementation)), *args, short=True)
        errors.append(check(f"{name}, {label}", results, expected, 1e-2))
        row.notes.setdefault("MB", peak)
    row.notes["error"] = float(np.max(errors))
    return row


LAYERS = {
    "dcgan": Layer(128, 512, 256, (16, 16), 4, 2, 1),
    "dcgan_rgb": Layer(128, 64, 3, (64, 64), 4, 2, 1),
    "unet": Layer(16, 256, 128, (128, 128), 2, 2, 0),
    "resnet": Layer(64, 128, 128, (28, 28), 3, 1, 1),
    "stem": Layer(64, 64, 3, (224, 224), 7, 2, 3),
    "vocoder": Layer(16, 256, 128, (2048,), 16, 8, 4),
    "unet3d": Layer(2, 128, 64, (64, 64, 64), 2, 2, 0),
    "depthwise": Layer(64, 144, 144, (56, 56), 3, 2, 1, groups=144),
    "dilated": Layer(16, 256, 256, (64, 64), 3, 1, 4, dilation=4),
    "fcn8": Layer(8, 21, 21, (512, 512), 16, 8, 4),
    "volume": Layer(2, 64, 1, (96, 96, 96), 4, 2, 1),
}
TARGETS = {name: 0.95 for name in LAYERS if name != "volume"} | {"dcgan_rgb": 2, "stem": 3, "fcn8": 1.7}
ROWS = {name: partial(measure_row, name, LAYERS[name], target, False) for name, target in TARGETS.items()} | {
    f"{name}_grads": partial(measure_row, f"{name}_grads", LAYERS[name], 0.95, True)
    for name in ("dcgan_rgb", "vocoder", "unet3d", "volume")
}
