"""The description of one call, in the terms of the forward convolution from `x` to `y`."""

import dataclasses
import math
from typing import NamedTuple

import numpy as np
from jax import lax

from jax_cudnn._core.dispatch import BaseProblem


class Axis(NamedTuple):
    """A spatial axis, on which tap `w` joins `y[o]` to `x[o*stride + w*dilation - low]`."""

    size: int  # Of x.
    out: int  # Of y.
    window: int
    stride: int
    dilation: int
    low: int

    @property
    def reach(self) -> int:
        """The extent of the dilated window."""
        return self.dilation * (self.window - 1) + 1

    @property
    def high(self) -> int:
        """The least padding after `x` that gives `out` results. Up to `stride - 1` more changes nothing."""
        return (self.out - 1) * self.stride + self.reach - self.size - self.low

    @property
    def step(self) -> int:
        """The spacing of the places of `y` that one period, `stride` places of `x`, is joined to."""
        return 1 if self.dilation % self.stride else self.dilation // self.stride

    @property
    def tap_step(self) -> int:
        """The spacing in the window of the taps that reach one place of `x`."""
        return self.stride // math.gcd(self.stride, self.dilation)

    @property
    def out_step(self) -> int:
        """The spacing of the places of `y` that those taps read."""
        return self.dilation // math.gcd(self.stride, self.dilation)

    @property
    def taps(self) -> int:
        """How many such places there are."""
        return (self.reach - 1) // (self.step * self.stride) + 1


@dataclasses.dataclass(frozen=True)
class Problem(BaseProblem):
    """Implementations get the arrays in the caller's layout, with the kernel already flipped."""

    axes: tuple[Axis, ...]
    batch: int  # Only guides the choice of implementation: `vmap` and sharding change the real one.
    channels: int  # C
    features: int  # K
    groups: int
    flip: bool
    channels_first: bool
    dtype: np.dtype
    precision: lax.Precision

    @property
    def size(self) -> tuple[int, ...]:
        return tuple(axis.size for axis in self.axes)

    @property
    def out(self) -> tuple[int, ...]:
        return tuple(axis.out for axis in self.axes)

    @property
    def window(self) -> tuple[int, ...]:
        return tuple(axis.window for axis in self.axes)

    def x_shape(self, batch: int) -> tuple[int, ...]:
        return (batch, self.channels, *self.size) if self.channels_first else (batch, *self.size, self.channels)

    def y_shape(self, batch: int) -> tuple[int, ...]:
        return (batch, self.features, *self.out) if self.channels_first else (batch, *self.out, self.features)

    @property
    def kernel_shape(self) -> tuple[int, ...]:
        each = self.channels // self.groups
        return (self.features, each, *self.window) if self.channels_first else (*self.window, each, self.features)

    @property
    def phases(self) -> int:
        """How many places of `x` there are to one of `y`."""
        return math.prod(axis.stride for axis in self.axes)

    @property
    def columns(self) -> int:
        """The elements of `x` in one period and group."""
        return self.phases * self.channels // self.groups

    @property
    def is_depthwise(self) -> bool:
        return self.channels == self.features == self.groups > 1

    @property
    def kernel_elements(self) -> int:
        return math.prod(self.window) * self.channels * self.features // self.groups

    @property
    def places(self) -> int:
        """Of `y`, in all rows."""
        return self.batch * math.prod(self.out)

    @property
    def x_bytes(self) -> int:
        return math.prod(self.x_shape(self.batch)) * self.dtype.itemsize

    @property
    def y_bytes(self) -> int:
        return self.places * self.features * self.dtype.itemsize

    @property
    def kernel_bytes(self) -> int:
        return self.kernel_elements * self.dtype.itemsize

    @property
    def all_bytes(self) -> int:
        return self.x_bytes + self.y_bytes + self.kernel_bytes

    @property
    def vector(self) -> int:
        """The elements in 16 bytes. Tensor cores are fed channels in such multiples."""
        return 16 // self.dtype.itemsize

    @property
    def tensor_cores(self) -> bool:
        """Whether the dtype and precision allow products of 16-bit or TF32 factors."""
        return self.dtype.itemsize == 2 or (self.dtype == np.float32 and self.precision != lax.Precision.HIGHEST)

    @property
    def suits_tensor_cores(self) -> bool:
        """Whether it suits tensor cores, which need a few features to sum over."""
        return self.tensor_cores and self.features >= 3 * self.groups

    def merged(self) -> "Problem":
        """The same arrays, with the last axis's window seen as more channels if the windows just tile that axis."""
        *others, last = self.axes
        if self.groups > 1 or last != Axis(last.out * last.window, last.out, last.window, last.window, 1, 0):
            return self
        axes = (*others, Axis(last.out, last.out, 1, 1, 1, 0))
        return dataclasses.replace(self, axes=axes, channels=self.channels * last.window)

    def with_axes(self, count: int) -> tuple[Axis, ...]:
        """The spatial axes, after enough axes of size 1 to make at least `count`."""
        return (Axis(1, 1, 1, 1, 1, 0),) * (count - len(self.axes)) + self.axes
