"""Reads a `dot_general`, and rewrites the kinds that a kernel does better in another form."""

import itertools
from collections.abc import Callable, Sequence
from typing import NamedTuple

import jax.numpy as jnp
from jax import Array, lax

from jax_cudnn._core import numerics
from jax_cudnn._scan.jaxprs import Atom, Equation, bind


class Factor(NamedTuple):
    """The axes of one operand of a product."""

    batched: list[int]
    free: list[int]
    summed: list[int]

    @classmethod
    def of(cls, eqn: Equation, side: int) -> "Factor":
        summed, batched = (list(axes[side]) for axes in eqn.params["dimension_numbers"])
        return cls(batched, [a for a in range(eqn.invars[side].aval.ndim) if a not in batched + summed], summed)


def simplified(eqn: Equation, operands: Sequence[Array]) -> Array:
    """Evaluates a product. An inner product or a scaling needs no matrix instruction."""
    return as_pointwise(eqn, *operands) if can_rewrite(eqn) and _kinds_of_axes(eqn) < 2 else bind(eqn, operands)[0]


def is_better_pointwise(eqn: Equation, varies: Callable[[Atom], bool]) -> bool:
    """Whether it is a matrix times a vector, or an outer product, with no fixed matrix to keep in registers."""
    if eqn.primitive.name != "dot_general" or not can_rewrite(eqn):
        return False
    fixed = [Factor.of(eqn, side) for side, atom in enumerate(eqn.invars) if not varies(atom)]
    return _kinds_of_axes(eqn) < 3 and not any(factor.free and factor.summed for factor in fixed)


def as_pointwise(eqn: Equation, *operands: Array) -> Array:
    """Evaluates a product as a multiplication and a sum. Both its factors may then change from step to step."""
    dtype, (left, right) = eqn.outvars[0].aval.dtype, (Factor.of(eqn, side) for side in (0, 1))
    middle = len(left.batched) + len(left.free)
    lacks = range(middle, middle + len(right.free)), range(len(left.batched), middle)
    a, b = (
        lax.expand_dims(
            jnp.asarray(operand, numerics.promote(dtype, "float32")).transpose([*itertools.chain(*factor)]), added
        )
        for operand, factor, added in zip(operands, (left, right), lacks)
    )
    return (a * b).sum(tuple(range(-len(left.summed), 0))).astype(dtype)


def _kinds_of_axes(eqn: Equation) -> int:
    """How many it has of a matrix product's three: the left factor's own, the summed, and the right factor's own."""
    left, right = (Factor.of(eqn, side) for side in (0, 1))
    return sum(map(bool, (left.free, left.summed, right.free)))


def can_rewrite(eqn: Equation) -> bool:
    """With Explicit mesh axes, other operations would refuse some of the splits that a product takes."""
    is_split = any(eqn.invars[side].aval.sharding.spec[a] for side in (0, 1) for a in Factor.of(eqn, side).summed)
    is_float = jnp.issubdtype(eqn.outvars[0].aval.dtype, jnp.floating)
    return is_float and not is_split and all(atom.aval.size for atom in eqn.invars)
