"""Rewrites operations that a kernel lacks in terms of those that it has. That pays only within a cycle."""

from collections.abc import Callable
from functools import partial

import jax.numpy as jnp
from jax import Array, lax
from jax.extend import core

from jax_cudnn._scan import cycles, products, splitting
from jax_cudnn._scan.indexing import Indexing
from jax_cudnn._scan.jaxprs import Equation
from jax_cudnn._scan.step import Loop, Replacement, Step, replace

_LONGEST_LOOP = 16
_CUMULATIVE: dict[str, Callable[..., Array]] = {
    "cumsum": jnp.add,
    "cumprod": jnp.multiply,
    "cummax": jnp.maximum,
    "cummin": jnp.minimum,
}


def within_cycles(loop: Loop, step: Step) -> Step:
    """Repeats until nothing changes, since an unrolled loop may hold more such operations."""
    while found := [new for cycle in cycles.find(step) for e in cycle.eqns if (new := _replacement(step, cycle, e))]:
        step = replace(loop, step, found)
    return step


def _replacement(step: Step, cycle: cycles.Cycle, eqn: Equation) -> Replacement | None:
    if rule := _rule(step, cycle, eqn):
        return Replacement(eqn, eqn.invars, rule)
    return splitting.of_joined_factor(step, cycle, eqn) or splitting.of_split_result(step, cycle, eqn)


def _rule(step: Step, cycle: cycles.Cycle, eqn: Equation) -> Callable[..., Array | list[Array]] | None:
    """A function of the equation's operands that gives its results."""
    name = eqn.primitive.name.removeprefix("jax_cudnn_")
    if products.is_better_pointwise(eqn, step.varies):
        return partial(products.as_pointwise, eqn)
    if name == "scan" and 0 < eqn.params["length"] <= _LONGEST_LOOP:
        return partial(_unrolled, eqn)
    if (found := Indexing.of(eqn)) and not any(index in cycle for index in found.indices):
        return found.as_selects
    if name in ("argmax", "argmin"):
        return partial(_position, eqn)
    return partial(_cumulative, eqn) if name in _CUMULATIVE else None


def _unrolled(eqn: Equation, *operands: Array) -> list[Array]:
    loop = Loop.of([atom.aval for atom in eqn.invars], [atom.aval for atom in eqn.outvars], eqn.params)
    constants, others = operands[: loop.constants], operands[loop.constants :]
    carries, inputs, order = others[: loop.carries], others[loop.carries :], slice(None, None, 1 - 2 * loop.reverse)
    outputs = []
    for t in range(loop.length)[order]:
        out = core.jaxpr_as_fun(loop.body)(*constants, *carries, *(lax.index_in_dim(a, t, 0, False) for a in inputs))
        carries = out[: loop.carries]
        outputs.append(out[loop.carries :])
    return [*carries, *(jnp.stack(each) for each in zip(*outputs[order]))]


def _position(eqn: Equation, a: Array) -> Array:
    """The first place that has the extreme value, or a NaN."""
    (axis,), extreme = eqn.params["axes"], jnp.max if eqn.primitive.name == "argmax" else jnp.min
    places = lax.broadcasted_iota(eqn.params["index_dtype"], a.shape, axis)
    return jnp.where((a == extreme(a, axis, keepdims=True)) | (a != a), places, a.shape[axis]).min(axis)


def _cumulative(eqn: Equation, a: Array) -> Array:
    """Each round doubles the number of terms that an element has."""
    axis, reverse, combine = eqn.params["axis"], eqn.params["reverse"], _CUMULATIVE[eqn.primitive.name]
    size, a = a.shape[axis], jnp.flip(a, axis) if reverse else a
    for gap in (2**n for n in range((size - 1).bit_length())):
        done, rest = lax.split(a, [gap, size - gap], axis)
        a = jnp.concatenate([done, combine(lax.slice_in_dim(a, 0, size - gap, axis=axis), rest)], axis)
    return jnp.flip(a, axis) if reverse else a
