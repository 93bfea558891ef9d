"""Weighted sums over a window along one axis, in plain JAX: the step that `xla.py` repeats for each axis."""

import dataclasses
import functools
from collections.abc import Callable, Sequence

import jax
import jax.numpy as jnp
from jax import Array, lax

from jax_cudnn._core.types import Shaped
from jax_cudnn._norm.problem import Problem

# So many taps are written out, and XLA fuses them into one pass. More run in a loop, to bound the time to compile.
_MOST_UNROLLED = 33
_TAPS_PER_STEP = 4


@dataclasses.dataclass(frozen=True)
class Taps:
    """The places of a window that can fall inside the array."""

    axis: int
    back: int
    ahead: int
    weights: tuple[float, ...] | None  # None is all ones.
    step: int = 1  # From one place to the next, where the axis holds their channels too.

    @classmethod
    def along(cls, problem: Problem, axis: int) -> "Taps":
        (back, ahead), window = problem.reach(axis), problem.window(axis)
        center = (window.size - 1) // 2
        return cls(axis, back, ahead, window.profile and window.profile[center - back : center + ahead + 1])

    def mirrored(self) -> "Taps":
        """The places whose windows hold this one."""
        return Taps(self.axis, self.ahead, self.back, self.weights and self.weights[::-1], self.step)

    @property
    def margins(self) -> tuple[int, int]:
        return self.back * self.step, self.ahead * self.step

    def crop(self, padded: Array) -> Array:
        """Takes this axis's padding off."""
        before, after = self.margins
        return lax.slice_in_dim(padded, before, padded.shape[self.axis] - after, axis=self.axis)

    def inside(self, x: Shaped) -> Array:
        """Ones for the places of `x` along this axis, padded with zeros, and shaped to broadcast."""
        return pad([self], jnp.ones([n if axis == self.axis else 1 for axis, n in enumerate(x.shape)], x.dtype))

    def sum(self, term: Callable[..., Array], *padded: Array) -> Array:
        """Sums `weight * term(*(a[q] for a in padded))` over each place's window. This axis loses its padding."""
        count = self.back + 1 + self.ahead
        length = padded[0].shape[self.axis] - sum(self.margins)

        def weighted(tap: int | Array) -> Array:
            start = tap * self.step
            value = term(
                *(lax.dynamic_slice_in_dim(a, start, length, self.axis, allow_negative_indices=False) for a in padded)
            )
            return value if self.weights is None else jnp.asarray(self.weights, value.dtype)[tap] * value

        first = count if count <= _MOST_UNROLLED else 1 + (count - 1) % _TAPS_PER_STEP
        total = functools.reduce(jnp.add, map(weighted, range(first)))
        if first < count:
            recomputed = jax.checkpoint(weighted, prevent_cse=False)  # Or a derivative would keep arrays for each tap.
            total = lax.fori_loop(
                first, count, lambda tap, total: total + recomputed(tap), total, unroll=_TAPS_PER_STEP
            )
        return _stored(total)


def pad(window: Sequence[Taps], a: Array) -> Array:
    """Adds the zeros that these axes' windows reach."""
    reaches = {taps.axis: taps.margins for taps in window}
    return _stored(jnp.pad(a, [reaches.get(axis, (0, 0)) for axis in range(a.ndim)]))


def _stored(a: Array) -> Array:
    """Keeps XLA from computing `a` anew for each tap that reads it."""
    return lax.optimization_barrier(a)
