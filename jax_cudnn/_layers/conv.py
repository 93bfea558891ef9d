"""Flax's `ConvTranspose` in terms of `conv_transpose`."""

import math
import numbers
from collections.abc import Callable, Sequence
from functools import partial
from typing import Protocol, TypeVar

import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.typing import ArrayLike, DTypeLike

import jax_cudnn as jc
from jax_cudnn._core import checks, numerics

_T = TypeVar("_T")


class Layer(Protocol):
    """It also has `strides`, `kernel_dilation` and `padding`, which `_per_axis` reads."""

    mask: Array | None
    transpose_kernel: bool
    preferred_element_type: DTypeLike | None
    feature_group_count: int
    implementation: str | None

    @property
    def precision(self) -> lax.PrecisionLike: ...


def as_array(inputs: ArrayLike) -> Array:
    """Takes whatever the functions take for an array."""
    x = checks.array("ConvTranspose", "inputs", inputs)
    if not x.ndim:
        raise ValueError("ConvTranspose: inputs has shape (); expected spatial axes, then features")
    return x


def kernel_shape(
    window: int | Sequence[int], inputs: int, outputs: int, groups: int, transposed: bool
) -> tuple[int, ...]:
    """Flax's kernel shape. Groups divide the first of its two channel axes, as in Flax's `Conv`."""
    if not isinstance(groups, numbers.Integral) or groups < 1 or inputs % groups or outputs % groups:
        raise ValueError(
            f"ConvTranspose: feature_group_count is {groups!r}; expected a divisor of both the {inputs} input features "
            f"and the {outputs} output features"
        )
    first, second = (outputs, inputs) if transposed else (inputs, outputs)
    return (*np.atleast_1d(window).tolist(), first // groups, second)


def masked(layer: Layer, kernel: Array) -> Array:
    """The kernel times the layer's mask."""
    if layer.mask is not None and layer.mask.shape != kernel.shape:
        raise ValueError(f"ConvTranspose: mask has shape {layer.mask.shape}; expected the kernel's, {kernel.shape}")
    return kernel if layer.mask is None else kernel * layer.mask


def apply(layer: Layer, x: Array, kernel: Array, bias: Array | None) -> Array:
    """Runs on promoted arrays. `x` has any number of batch axes."""
    window, groups = kernel.shape[:-2], layer.feature_group_count
    rank = len(window)
    if x.ndim <= rank:
        raise ValueError(f"ConvTranspose: inputs has shape {x.shape}; expected {rank} spatial axes, then features")
    if x.shape[-1] != (features := kernel.shape[-1] if layer.transpose_kernel else kernel.shape[-2] * groups):
        raise ValueError(f"ConvTranspose: inputs has shape {x.shape}; expected {features} features in its last axis")
    batch = x.shape[: -rank - 1]
    x = x.reshape(math.prod(batch), *x.shape[-rank - 1 :])
    if not layer.transpose_kernel:  # [*window, in/groups, out] becomes [*window, out/groups, in].
        by_group = kernel.reshape(*kernel.shape[:-1], groups, kernel.shape[-1] // groups).swapaxes(-1, -3)
        kernel = by_group.reshape(*by_group.shape[:-2], groups * by_group.shape[-1])
    strides, dilation = (_per_axis(layer, option, rank, 1) for option in ("strides", "kernel_dilation"))
    paddings = _per_axis(layer, "padding", rank, "SAME")
    spans = [d * (w - 1) + 1 for w, d in zip(window, dilation)]
    dtype = x.dtype if layer.preferred_element_type is None else layer.preferred_element_type
    if jnp.iscomplexobj(x) and not jnp.issubdtype(dtype, jnp.complexfloating):
        raise TypeError(
            f"ConvTranspose: preferred_element_type is {jnp.dtype(dtype)}; "
            f"expected None or a complex type, as the arrays are {x.dtype}"
        )
    convolve = partial(
        jc.conv_transpose,
        strides=strides,
        padding=list(map(_crop, paddings, spans, strides)),
        dilation=dilation,
        groups=groups,
        flip=not layer.transpose_kernel,
        precision=layer.precision,
        implementation=layer.implementation,
    )
    x = x.astype(numerics.promote(x.dtype, dtype))
    y = (_by_parts(convolve, x, kernel) if jnp.iscomplexobj(x) else convolve(x, kernel)).astype(dtype)
    for axis, (padding, stride) in enumerate(zip(paddings, strides), 1):
        if padding == "CIRCULAR":
            y = _wrap(y, axis, x.shape[axis] * stride, round_up=not layer.transpose_kernel)
    if bias is not None:
        y += lax.expand_dims(bias, range(rank + 1))
    return y.reshape(*batch, *y.shape[1:])


def _by_parts(convolve: Callable[[Array, Array], Array], x: Array, kernel: Array) -> Array:
    """A complex convolution as four real ones. As in Flax, nothing is conjugated."""
    real = convolve(x.real, kernel.real) - convolve(x.imag, kernel.imag)
    return lax.complex(real, convolve(x.real, kernel.imag) + convolve(x.imag, kernel.real))


def _per_axis(layer: Layer, option: str, rank: int, default: _T) -> list[_T]:
    value = getattr(layer, option)
    if value is None:
        return [default] * rank
    value = [value] * rank if isinstance(value, str | numbers.Integral) else value
    if len(value) != rank:
        raise ValueError(f"ConvTranspose: {option} is {value!r}; expected one entry for each spatial axis, so {rank}")
    return list(value)


def _crop(padding: str | int | Sequence[int], span: int, stride: int) -> Sequence[int]:
    """What to crop from each end of the full result. Flax's numbers instead pad the dilated input."""
    if not isinstance(padding, str):
        sides = np.asarray(padding).tolist()
        return [span - 1 - side for side in (sides if isinstance(sides, list) else [sides] * 2)]
    overlap = span - stride
    if padding in ("VALID", "CIRCULAR"):
        return 0, min(overlap, 0)
    if padding == "SAME":
        return max(overlap, 0) // 2, overlap - max(overlap, 0) // 2
    raise ValueError(f"ConvTranspose: padding is {padding!r}; expected 'SAME', 'VALID', 'CIRCULAR' or numbers")


def _wrap(y: Array, axis: int, period: int, round_up: bool) -> Array:
    """Centers an axis in an odd number of periods, and sums them."""
    if not period:
        return lax.slice_in_dim(y, 0, 0, axis=axis)
    spare = (period - y.shape[axis]) % (2 * period)
    low = (spare + round_up) // 2
    y = jnp.pad(y, [(low, spare - low) if a == axis else (0, 0) for a in range(y.ndim)])
    return y.reshape(*y.shape[:axis], y.shape[axis] // period, period, *y.shape[axis + 1 :]).sum(axis)
