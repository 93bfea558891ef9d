"""The convolution data gradient beside PyTorch's transposed convolution and plain JAX, alone and with its gradients."""

import dataclasses
import itertools
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import measure
from measure import TorchCall, jax, torch
from row import Row, ours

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
    channels_first: bool = False

    def __str__(self) -> str:
        traits = {
            f"dilation {self.dilation}": self.dilation > 1,
            f"{self.groups} groups": self.groups > 1,
            self.dtype: self.dtype != "bfloat16",
            "channels first": self.channels_first,
        }
        data = f"{self.batch}, {self.features}→{self.channels}, {'×'.join(map(str, self.size))}"
        return "; ".join([data, f"{self.window}/{self.stride}", *(trait for trait, holds in traits.items() if holds)])

    @property
    def layouts(self) -> tuple[str, str, str]:
        axes = "DHW"[-len(self.size) :]
        data, kernel = (f"NC{axes}", f"OI{axes}") if self.channels_first else (f"N{axes}C", f"{axes}IO")
        return data, kernel, data

    def forward(self, x: jax.Array, kernel: jax.Array) -> jax.Array:
        rank = len(self.size)
        padding = self.padding if isinstance(self.padding, str) else [(self.padding,) * 2] * rank
        strides, dilation = (self.stride,) * rank, (self.dilation,) * rank
        return jax.lax.conv_general_dilated(x, kernel, strides, padding, None, dilation, self.layouts, self.groups)

    def shapes(self) -> list[jax.ShapeDtypeStruct]:
        """Of dy, the kernel and dx."""
        window, inputs = (self.window,) * len(self.size), self.channels // self.groups
        if self.channels_first:
            shapes = (self.batch, self.channels, *self.size), (self.features, inputs, *window)
        else:
            shapes = (self.batch, *self.size, self.channels), (*window, inputs, self.features)
        x, kernel = (jax.ShapeDtypeStruct(shape, self.dtype) for shape in shapes)
        return [jax.eval_shape(self.forward, x, kernel), kernel, x]

    def arrays(self) -> list[jax.Array]:
        return [measure.normal(shape) for shape in self.shapes()]

    def plain(self, dy: jax.Array, kernel: jax.Array) -> jax.Array:
        return jax.linear_transpose(lambda x: self.forward(x, kernel), self.shapes()[2])(dy)[0]

    def edges(self) -> list[tuple[int, int]]:
        """The zeros around dy, once it is spread out by the stride."""
        low, out = self.dilation * (self.window - 1) - self.padding, self.shapes()[0].shape[1 + self.channels_first :]
        return [(low, size + self.padding - (n - 1) * self.stride - 1) for size, n in zip(self.size, out)]

    def zero_padded(self, dy: jax.Array, kernel: jax.Array) -> jax.Array:
        """The same with the stride's zeros written out, for one group."""
        edges, rank = [(*pair, self.stride - 1) for pair in self.edges()], len(self.size)
        edges = [(0, 0, 0), (0, 0, 0), *edges] if self.channels_first else [(0, 0, 0), *edges, (0, 0, 0)]
        window, channels = (range(2, 2 + rank), (0, 1)) if self.channels_first else (range(rank), (-1, -2))
        flipped = jax.lax.rev(kernel, window).swapaxes(*channels)
        padded = jax.lax.optimization_barrier(jax.lax.pad(dy, dy.dtype.type(0), edges))  # Or XLA folds it back in.
        return dataclasses.replace(self, stride=1, padding=0).forward(padded, flipped)

    def ours(self, implementation: str | None) -> Callable[..., jax.Array]:
        options = {"strides": self.stride, "padding": self.padding, "dilation": self.dilation, "groups": self.groups}
        options |= {"channels_first": self.channels_first, "implementation": implementation}
        return partial(jc.conv_data_grad, input_size=self.size, **options)

    def default(self) -> str:
        return jc.explain(self.ours(None), *self.shapes()[:2])[0].split()[1]


def with_gradients(fn: Callable[..., jax.Array]) -> Callable[..., Any]:
    def run(dy: jax.Array, kernel: jax.Array, cotangent: jax.Array) -> Any:
        dx, pullback = jax.vjp(fn, dy, kernel)
        return dx, *pullback(cotangent)

    return run


def pytorch(layer: Layer, arrays: list[jax.Array], dtype: torch.dtype, channels_last: bool) -> TorchCall:
    """On dy, the kernel and, for the gradients, a cotangent. They are brought to PyTorch's layout beforehand."""
    torch.backends.cudnn.allow_tf32 = True
    rank, gradients = len(layer.size), len(arrays) == 3
    is_lifted = rank == 1 and channels_last  # PyTorch has that layout only from two axes up.
    kernel_axes = (0, 1) if layer.channels_first else (-1, -2), (0, 1)
    data_axes = 1 if layer.channels_first else -1, 1
    moves = [data_axes, kernel_axes, data_axes]

    def to_torch(array: jax.Array, move: Any) -> torch.Tensor:
        tensor = torch.from_dlpack(array).to(dtype).movedim(*move)
        tensor = tensor[:, :, None] if is_lifted else tensor
        layout = torch.channels_last_3d if rank == 3 else torch.channels_last
        return tensor.clone(memory_format=layout if channels_last else torch.contiguous_format)

    def per_axis(values: list[Any], neutral: int) -> list[Any]:
        return [neutral] * is_lifted + values

    dy, kernel, *cotangent = tensors = list(map(to_torch, arrays, moves))
    inputs = [dy.requires_grad_(gradients), kernel.requires_grad_(gradients)]
    extra = [(n + 2 * layer.padding - layer.dilation * (layer.window - 1) - 1) % layer.stride for n in layer.size]
    convolve = partial(
        getattr(torch, f"conv_transpose{rank + is_lifted}d"),
        stride=per_axis([layer.stride] * rank, 1),
        padding=per_axis([layer.padding] * rank, 0),
        output_padding=per_axis(extra, 0),
        dilation=per_axis([layer.dilation] * rank, 1),
        groups=layer.groups,
    )

    def run() -> list[torch.Tensor]:
        dx = convolve(dy, kernel)
        return [dx.detach(), *torch.autograd.grad(dx, inputs, cotangent)] if gradients else [dx]

    def as_ours(results: Sequence[torch.Tensor]) -> list[torch.Tensor]:
        squeezed = [t[:, :, 0] if is_lifted else t for t in results]
        return [t.movedim(*move[::-1]) for t, move in zip(squeezed, [data_axes, data_axes, kernel_axes])]

    return TorchCall(run, tensors, as_ours)


def make_row(layer: Layer, target: float | None, gradients: bool, native: Sequence[str] = ("fused", "cudnn")) -> Row:
    wrap, args = (with_gradients, layer.arrays()) if gradients else (lambda fn: fn, layer.arrays()[:2])
    forms = itertools.product(measure.torch_types(layer.dtype), (True, False))
    peers = [measure.in_torch(partial(pytorch, layer, args, *form)) for form in forms]
    peers.append(measure.in_jax("JAX", wrap(layer.plain), *args, short=True))
    if len(layer.size) == 3 and layer.groups == 1:
        peers.append(measure.in_jax("JAX, padded", wrap(layer.zero_padded), *args, short=True))
    own = ours(lambda implementation: wrap(layer.ours(implementation)), *args, short=True, native=native)
    return Row(str(layer), target, own, peers, lambda: pytorch(layer, args, torch.float32, True).results(), 1e-2)


ported = partial(Layer, dtype="float32", channels_first=True)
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
    "odd_channels": Layer(8, 48, 24, (32, 32), 4, 2, 1),
    "hifigan_first": ported(16, 512, 256, (256,), 16, 8, 4),
    "hifigan_last": ported(16, 64, 32, (8192,), 4, 2, 1),
    "codec": ported(8, 192, 192, (128, 128), 5, 2, 2),
}
# The ratios to reach.
ALONE = dict.fromkeys(["dcgan", "unet", "resnet", "vocoder", "unet3d", "depthwise", "dilated"], 0.95)
ALONE |= {"dcgan_rgb": 2, "stem": 3, "fcn8": 1.7, "odd_channels": None}
WITH_GRADIENTS = {"dcgan_rgb": 2, "vocoder": 1, "unet3d": 1, "volume": 4.4}
WITH_GRADIENTS |= {"hifigan_first": 1, "hifigan_last": 1.5, "codec": 1.2}
ROWS = {name: partial(make_row, LAYERS[name], target, False) for name, target in ALONE.items()} | {
    f"{name}_grads": partial(make_row, LAYERS[name], target, True) for name, target in WITH_GRADIENTS.items()
}
