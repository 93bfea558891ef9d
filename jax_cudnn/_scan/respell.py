"""Spells operations that a kernel lacks in terms of those that it has. That pays only within a cycle."""

from collections.abc import Callable
from functools import partial
from typing import Any

import jax.numpy as jnp
from jax import Array, lax
from jax.extend import core

from jax_cudnn._scan import cycles, parting, products
from jax_cudnn._scan.jaxprs import Equation
from jax_cudnn._scan.step import Loop, Replacement, Step, replace

LONGEST = 16  # Of an inner loop, and of an axis that is indexed.
_CUMULATIVE: dict[str, Any] = {"cumsum": jnp.add, "cumprod": jnp.multiply, "cummax": jnp.maximum, "cummin": jnp.minimum}


def within_cycles(loop: Loop, step: Step) -> Step:
    while found := [new for cycle in cycles.find(step) for e in cycle.eqns if (new := _replacement(step, cycle, e))]:
        step = replace(loop, step, found)
    return step


def _replacement(step: Step, cycle: cycles.Cycle, eqn: Equation) -> Replacement | None:
    if rule := _rule(step, cycle, eqn):
        return Replacement(eqn, eqn.invars, partial(rule, eqn))
    return parting.of_joined_factor(step, cycle, eqn) or parting.of_split_result(step, cycle, eqn)


def _rule(step: Step, cycle: cycles.Cycle, eqn: Equation) -> Callable[..., Any] | None:
    """A function of the equation and its operands that gives its results."""
    name = eqn.primitive.name.removeprefix("jax_cudnn_")
    if products.is_better_pointwise(eqn, step.varies):
        return products.as_pointwise
    if name == "scan" and 0 < eqn.params["length"] <= LONGEST:
        return _unrolled
    if name in ("gather", "scatter", "scatter-add") and eqn.invars[1] not in cycle and _indexed_axis(eqn) is not None:
        return _pick if name == "gather" else _put
    return _position if name in ("argmax", "argmin") else _cumulative if name in _CUMULATIVE else None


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


def _indexed_axis(eqn: Equation) -> int | None:
    """The axis, if this is `a.at[..., i, ...]` with one index along one short axis."""
    numbers, (whole, index) = eqn.params["dimension_numbers"], (atom.aval.shape for atom in eqn.invars[:2])
    if eqn.primitive.name == "gather":
        indexed, dropped, part = numbers.start_index_map, numbers.collapsed_slice_dims, eqn.outvars[0]
    else:
        indexed, dropped, part = numbers.scatter_dims_to_operand_dims, numbers.inserted_window_dims, eqn.invars[2]
    if index != (1,) or indexed != dropped or whole[axis := indexed[0]] > LONGEST:
        return None
    return axis if part.aval.shape == whole[:axis] + whole[axis + 1 :] else None


def _is_chosen(eqn: Equation, a: Array, index: Array) -> tuple[int, Array]:
    axis = _indexed_axis(eqn)
    assert axis is not None
    mode, modes = eqn.params["mode"], lax.GatherScatterMode
    clips = mode == modes.CLIP or (mode != modes.FILL_OR_DROP and eqn.primitive.name == "gather")
    at = index[0].clip(0, a.shape[axis] - 1) if clips else index[0]
    return axis, lax.broadcast_in_dim(jnp.arange(a.shape[axis], dtype=at.dtype) == at, a.shape, [axis])


def _pick(eqn: Equation, a: Array, index: Array) -> Array:
    axis, is_chosen = _is_chosen(eqn, a, index)
    picked = eqn.primitive.bind(jnp.zeros(a.shape, a.dtype), index, **eqn.params)  # The fill, if nothing is chosen.
    for is_this, this in zip(jnp.unstack(is_chosen, axis=axis), jnp.unstack(a, axis=axis)):
        picked = jnp.where(is_this, this, picked)
    return picked


def _put(eqn: Equation, a: Array, index: Array, update: Array) -> Array:
    axis, is_chosen = _is_chosen(eqn, a, index)
    update = jnp.expand_dims(update, axis)
    return jnp.where(is_chosen, a + update if eqn.primitive.name == "scatter-add" else update, a)
