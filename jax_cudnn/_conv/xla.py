"""Chooses among the plain-JAX forms of the data gradient.

XLA's convolution serves on an accelerator. On a CPU it is fast only for some dense layers, and for no gradient in the
kernel. There the result and each gradient get the form that suits them. No form's program grows with the window.
"""

import math
from collections.abc import Callable
from functools import partial, reduce
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.custom_derivatives import SymbolicZero

from jax_cudnn._conv import forms, layouts
from jax_cudnn._conv.problem import Problem
from jax_cudnn._core import numerics

Form = Callable[[Problem, Array, Array], Array]
_MOST_GATHERED_PERIODS = 49
_LEAST_PLACES_OF_EXAMPLE = 256  # Of `y`. Fewer do not repay a pass over the kernel for each example.


class Choice(NamedTuple):
    """The form of the result, and those whose transposes give its two gradients."""

    result: Form
    in_dy: Form
    in_kernel: Form


def data_grad(problem: Problem, dy: Array, kernel: Array) -> Array:
    transposed = partial(_channels_last, problem)
    if problem.channels_first and _suits_loop_over_batch(problem, dy, kernel):
        return lax.platform_dependent(dy, kernel, cpu=partial(forms.channels_first, problem), default=transposed)
    return transposed(dy, kernel)


@layouts.Signature(layouts.DATA, layouts.KERNEL, layouts.DATA).in_layout
def _channels_last(problem: Problem, dy: Array, kernel: Array) -> Array:
    if any(map(jax.export.is_symbolic_dim, kernel.shape)):
        return forms.dilated(problem, dy, kernel)
    choice = choose_for_cpu(problem)
    if _is_product_and_shuffle(problem) and _suits_loop_over_batch(problem, dy, kernel):
        choice = choice._replace(result=forms.by_example)
    on_cpu = partial(run, choice, problem)
    if problem.groups > 1 and _may_be_partitioned(dy):
        return on_cpu(dy, kernel)  # XLA gathers a sharded batch for any grouped convolution, and this has none.
    branches = {"cpu": on_cpu}
    if problem.groups == 1 and len(problem.axes) == 3 and max(axis.stride for axis in problem.axes) == 2:
        # There the gradients of `lhs_dilation` are tens of times slower. A longer stride would add too many zeros.
        branches["cuda"] = partial(run, Choice(forms.dilated, forms.zero_padded, forms.zero_padded), problem)
    return lax.platform_dependent(dy, kernel, default=partial(forms.dilated, problem), **branches)


def _may_be_partitioned(array: Array) -> bool:
    mesh = jax.typeof(array).sharding.mesh
    return math.prod(size for name, size in mesh.shape.items() if name not in mesh.manual_axes) > 1


def _suits_loop_over_batch(problem: Problem, dy: Array, kernel: Array) -> bool:
    if problem.groups > 1 or any(map(jax.export.is_symbolic_dim, (*kernel.shape, *problem.out, *problem.size))):
        return False
    is_whole = _has_one_cpu_alone() and jax.typeof(dy).sharding.mesh.empty
    return is_whole and math.prod(problem.out) >= _LEAST_PLACES_OF_EXAMPLE


def _has_one_cpu_alone() -> bool:
    """A loop would gather a sharded batch. Only the list of devices rules one out, as types miss `in_shardings`."""
    return [device.platform for device in jax.devices()] == ["cpu"]


def _is_product_and_shuffle(problem: Problem) -> bool:
    """Whether the window is one period, whose phases lie apart in the result."""
    is_period = all(axis.window == axis.reach == axis.stride for axis in problem.axes)
    return is_period and problem.phases > problem.axes[-1].stride


def choose_for_cpu(problem: Problem) -> Choice:
    in_dy = forms.dilated if _has_fast_convolution(problem) else _transposable
    return Choice(_form_of_result(problem), in_dy, _transposable)


def _has_fast_convolution(problem: Problem) -> bool:
    return problem.groups == 1 and len(problem.axes) < 3


def _form_of_result(problem: Problem) -> Form:
    periods = math.prod(axis.taps for axis in problem.axes)
    if problem.is_depthwise and forms.covers_periods(problem) and periods <= _MOST_GATHERED_PERIODS:
        return forms.gathered
    if problem.groups > 1 or periods == 1:
        return forms.overlap_add
    suits_periods = forms.fills_periods(problem) and problem.columns > 16
    if _has_fast_convolution(problem) and problem.phases <= (1 if suits_periods else 4):
        return forms.swapped
    # Each step of the loop makes a pass over the result, which a long sum over features hides.
    has_long_sums = problem.features >= (256 if _has_fast_convolution(problem) else problem.columns)
    return forms.overlap_add if has_long_sums or not forms.fills_periods(problem) else forms.subpixel


def _transposable(problem: Problem, dy: Array, kernel: Array) -> Array:
    """Widened outside the loop, so that the gradient in `dy` is summed in at least float32."""
    wide = numerics.accumulator(dy.dtype)
    return forms.overlap_add(problem, dy.astype(wide), kernel.astype(wide), forms.add_padded).astype(dy.dtype)


@partial(jax.custom_jvp, nondiff_argnums=(0, 1))
def run(choice: Choice, problem: Problem, dy: Array, kernel: Array) -> Array:
    return choice.result(problem, dy, kernel)


@partial(run.defjvp, symbolic_zeros=True)
def _product_rule(
    choice: Choice, problem: Problem, primals: tuple[Array, Array], tangents: tuple[Array | SymbolicZero, ...]
) -> tuple[Array, Array]:
    (dy, kernel), (d_dy, d_kernel), terms = primals, tangents, []
    if not isinstance(d_dy, SymbolicZero):
        terms.append(choice.in_dy(problem, d_dy, kernel))
    if not isinstance(d_kernel, SymbolicZero):
        terms.append(choice.in_kernel(problem, dy, d_kernel))
    return run(choice, problem, dy, kernel), reduce(jnp.add, terms)
