"""The definition, in plain JAX.

Expanding `(x - means)**2` would make the window's sum separable, but it cancels when the data has a large offset.
Instead each axis merges means and sums of squared deviations, and no step subtracts anything but nearby values.
"""

import dataclasses
import math
from functools import partial, reduce
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax

from jax_cudnn._core import numerics
from jax_cudnn._core.types import Shaped
from jax_cudnn._norm.problem import Constants, Problem
from jax_cudnn._norm.taps import Taps, pad

Stencil = tuple[Taps, ...]  # A window, by axis.
_ALL_STATIC = Constants()


def normalize(problem: Problem, x: Array, means: Array | None, constants: Constants = _ALL_STATIC) -> Array:
    """Normalizes `x`. The backward pass keeps only the inputs."""
    return jax.checkpoint(partial(_normalize, problem), prevent_cse=False)(x, means, constants)


def _normalize(problem: Problem, x: Array, means: Array | None, constants: Constants) -> Array:
    wide = x.astype(numerics.accumulator(x.dtype))
    window, shape = tuple(Taps.along(problem, axis) for axis in problem.axes), x.shape
    if means is not None and problem.channel_axis == x.ndim - 1 and _is_awkward(shape[-1]):
        *others, last = window
        window, shape = (*others, dataclasses.replace(last, step=shape[-1])), (*shape[:-2], shape[-2] * shape[-1])
    energy = _energy(window, wide.reshape(shape), None if means is None else means.astype(wide.dtype).reshape(shape))

    def constant(array: Array | None, static: float) -> Array | float:
        if array is None:
            return static
        return array.astype(wide.dtype).reshape([-1 if axis == problem.channel_axis else 1 for axis in range(x.ndim)])

    alpha, beta, k = map(constant, constants, (1.0, problem.beta, problem.k))
    scale = problem.scale * edge_corrections(problem, wide) if problem.renormalize else problem.scale
    base = k + alpha * scale * energy.reshape(x.shape)
    # The derivative of `**` forms `base ** (-beta - 1)`, which leaves float32's range long before the gradient does.
    return (wide * jnp.exp(-beta * jnp.log(base))).astype(x.dtype)


def _is_awkward(channels: int) -> bool:
    """Whether XLA's vectors would not fit the channels. They then join the last spatial axis."""
    return not jax.export.is_symbolic_dim(channels) and channels % 4 != 0


def edge_corrections(problem: Problem, x: Shaped) -> Array:
    """The window's weight over that which lies inside `x`, shaped to broadcast."""
    inside = reduce(jnp.multiply, (_weight_inside(Taps.along(problem, axis), x) for axis in problem.axes))
    return float(math.prod(window.size for window in problem.windows)) / _nonzero(inside)


@partial(jax.custom_jvp, nondiff_argnums=(0,))
def _energy(window: Stencil, x: Array, means: Array | None) -> Array:
    """Each window's weighted sum of `(x[q] - means[p])**2`."""
    return _filter(window, x * x) if means is None else _moments(window, x, means).squares()


@_energy.defjvp
def _energy_jvp(
    window: Stencil, primals: tuple[Array, Array | None], tangents: tuple[Array, Array]
) -> tuple[Array, Array]:
    """The transpose of a gradient that gathers from neighbors. JAX's own would scatter, at several times the cost."""
    (x, means), (dx, d_means) = primals, tangents
    (change,) = jax.linear_transpose(partial(_gradient_in_x, window, x, means), x)(dx)
    if means is None:
        return _energy(window, x, means), change
    moments = _moments(window, x, means)
    return moments.squares(), change - 2 * moments.weight * moments.shift * d_means


class _Moments(NamedTuple):
    """The values in each place's window. Rounding their mean to one number would lose the digits that matter."""

    weight: Array  # The sum of their weights.
    shift: Array  # Their mean, less a center: the place's own value, and after the last axis `means`.
    spread: Array  # The weighted sum of their squared deviations from that mean.

    def squares(self) -> Array:
        """The weighted sum of their squared deviations from the center."""
        return self.spread + self.weight * jnp.square(self.shift)


def _moments(window: Stencil, x: Array, means: Array) -> _Moments:
    padded = pad(window, x)
    moments = _Moments(jnp.ones((), x.dtype), jnp.zeros_like(padded), jnp.zeros_like(padded))
    for taps in window[:-1]:
        center = taps.crop(padded)
        moments, padded = _merge(taps, padded, moments, center), center
    return _merge(window[-1], padded, moments, means)


def _merge(taps: Taps, padded: Array, parts: _Moments, center: Array) -> _Moments:
    """Merges the moments of the neighbors along one more axis."""
    inside, weight = taps.inside(center), _weight_inside(taps, center)

    def gap(inside: Array, x_q: Array, shift_q: Array) -> Array:
        return inside * ((x_q - center) + shift_q)

    shift = taps.sum(gap, inside, padded, parts.shift) / _nonzero(weight)

    def squares(inside: Array, x_q: Array, shift_q: Array, spread_q: Array) -> Array:
        # With `x_q - center` here too, XLA would store that difference for each tap.
        return spread_q + parts.weight * jnp.square(inside * ((center - x_q) + (shift - shift_q)))

    return _Moments(parts.weight * weight, shift, taps.sum(squares, inside, padded, parts.shift, parts.spread))


def _gradient_in_x(window: Stencil, x: Array, means: Array | None, cotangent: Array) -> Array:
    """At each place `q`, the weighted sum of `2 * cotangent[p] * (x[q] - means[p])` over the windows that hold it."""
    # In the forward order, XLA would share differences with `_merge`, and store one for each tap.
    window = tuple(taps.mirrored() for taps in reversed(window))
    if means is None:
        return 2 * x * _filter(window, cotangent)
    # Over the axes merged so far, `weight` sums `cotangent[p]`, and `moment` sums `cotangent[p] * (x - means[p])`.
    weight, moment, padded = pad(window, cotangent), pad(window, cotangent * (x - means)), pad(window, x)
    for taps in window:
        center = taps.crop(padded)
        moment = taps.sum(partial(_moment_about, center), moment, weight, padded)
        weight, padded = taps.sum(_itself, weight), center
    return 2 * moment


def _moment_about(center: Array, moment: Array, weight: Array, x: Array) -> Array:
    return moment + weight * (center - x)


def _filter(window: Stencil, a: Array) -> Array:
    """Each window's weighted sum of `a`."""
    for taps in window:
        if taps.weights:
            a = taps.sum(_itself, pad([taps], a))
        else:
            padding = [(taps.back, taps.ahead) if axis == taps.axis else (0, 0) for axis in range(a.ndim)]
            a = lax.reduce_window(a, 0.0, lax.add, [sum(pair) + 1 for pair in padding], (1,) * a.ndim, padding)
    return a


def _weight_inside(taps: Taps, x: Shaped) -> Array:
    """The sum of the weights that fall inside `x`, at each place of one axis."""
    return taps.sum(_itself, taps.inside(x))


def _itself(a: Array) -> Array:
    return a


def _nonzero(weight: Array) -> Array:
    """For dividing a weighted sum, which is 0 where no weight is inside."""
    return jnp.where(weight > 0, weight, 1)
