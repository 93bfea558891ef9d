"""The definition, in plain JAX.

Expanding `(x - means)**2` would make the window's sum separable, but it cancels when the data has a large offset.
Instead each axis merges means and sums of squared deviations, and no step subtracts anything but nearby values.
"""

from collections.abc import Callable
from functools import partial

import jax
import jax.numpy as jnp
from jax import Array, lax

from jax_cudnn._core import checks
from jax_cudnn._norm.problem import Problem


def normalize(problem: Problem, x: Array, means: Array | None) -> Array:
    """Normalizes `x`. The backward pass keeps only the inputs."""
    return jax.checkpoint(partial(_normalize, problem), prevent_cse=False)(x, means)


def _normalize(problem: Problem, x: Array, means: Array | None) -> Array:
    wide = x.astype(checks.accumulator(x.dtype))
    squares = _squares(problem, wide) if means is None else _deviations(problem, wide, means.astype(wide.dtype))
    return (wide * _power(problem.k + problem.scale * squares, -problem.beta)).astype(x.dtype)


@partial(jax.custom_jvp, nondiff_argnums=(1,))
def _power(base: Array, exponent: float) -> Array:
    return base**exponent


@_power.defjvp
def _power_jvp(exponent: float, primals: tuple[Array], tangents: tuple[Array]) -> tuple[Array, Array]:
    """JAX's own rule forms `base ** (exponent - 1)`, which leaves float32's range long before the gradient does."""
    (base,), (tangent,) = primals, tangents
    power = _power(base, exponent)
    return power, exponent * power * (tangent / base)


def _squares(problem: Problem, x: Array) -> Array:
    """Each window's sum of `x[q]**2`."""
    total = x * x
    for axis in problem.axes:
        total = _box(problem, axis, total)
    return total


def _deviations(problem: Problem, x: Array, means: Array) -> Array:
    """Each window's sum of `(x[q] - means[p])**2`."""
    # Over the axes merged so far, a window has `count` values, their mean is `x + shift`, and their squared deviations
    # from it sum to `spread`. Rounding `x + shift` to one number would lose the digits that matter.
    zeros = jnp.zeros_like(x)
    count, shift, spread = jnp.ones((), x.dtype), zeros, None
    for axis in problem.axes:
        (back, ahead), p = problem.reach(axis), _places(x, axis)
        parts = (jnp.minimum(p, back) + 1 + jnp.minimum(x.shape[axis] - 1 - p, ahead)).astype(x.dtype)
        gaps = partial(_sum_gaps, problem, axis, x, shift)
        if axis == problem.axes[-1]:  # The last deviations are from `means`.
            squares = gaps(means, zeros, jnp.square)
        else:
            shift = gaps(x, zeros, jnp.positive) / parts
            squares = gaps(x, shift, jnp.square)
        spread = count * squares if spread is None else count * squares + _box(problem, axis, spread)
        count = count * parts
    assert spread is not None
    return spread


def _box(problem: Problem, axis: int, a: Array) -> Array:
    """Sums `a` over the window along one axis."""
    padding = _padding(problem, axis, a.ndim)
    window = [back + 1 + ahead for back, ahead in padding]
    return lax.reduce_window(a, 0.0, lax.add, window, (1,) * a.ndim, padding)


def _sum_gaps(
    problem: Problem,
    axis: int,
    x: Array,
    shift: Array,
    center: Array,
    center_shift: Array,
    power: Callable[[Array], Array],
) -> Array:
    """Sums `power((x + shift)[q] - (center + center_shift)[p])` over the window along one axis."""
    padding, length = _padding(problem, axis, x.ndim), x.shape[axis]
    back, ahead = padding[axis]
    padded = jnp.pad(x, padding), jnp.pad(shift, padding)

    @partial(jax.checkpoint, prevent_cse=False)
    def term(step: Array) -> Array:
        x_q, shift_q = (lax.dynamic_slice_in_dim(a, step, length, axis) for a in padded)
        q = _places(x, axis) + (step - back)
        return power(jnp.where((q >= 0) & (q < length), (x_q - center) + (shift_q - center_shift), 0))

    add = lambda total, step: (total + term(step), None)
    return lax.scan(add, jnp.zeros_like(x), jnp.arange(back + 1 + ahead))[0]


def _places(x: Array, axis: int) -> Array:
    """The indices along one axis, shaped to broadcast against `x`."""
    return lax.expand_dims(jnp.arange(x.shape[axis]), [i for i in range(x.ndim) if i != axis])


def _padding(problem: Problem, axis: int, rank: int) -> list[tuple[int, int]]:
    return [problem.reach(axis) if i == axis else (0, 0) for i in range(rank)]
