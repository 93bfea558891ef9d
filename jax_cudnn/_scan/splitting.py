"""Splits a product that is only partly serial, so that the rest can leave the loop."""

import functools

import jax.numpy as jnp
from jax import Array, lax

from jax_cudnn._core import numerics
from jax_cudnn._scan import products
from jax_cudnn._scan.cycles import Cycle
from jax_cudnn._scan.jaxprs import Atom, Equation, bind
from jax_cudnn._scan.products import Factor
from jax_cudnn._scan.step import Replacement, Step


def of_joined_factor(step: Step, cycle: Cycle, eqn: Equation) -> Replacement | None:
    """`concatenate([x, h]) @ w` is `x @ w[:n] + h @ w[n:]`."""
    if (side := _moving_side(step, cycle, eqn)) is None:
        return None
    moving, weight = eqn.invars[side], eqn.invars[1 - side]
    join, conversions = _before_conversions(step, moving)
    own, other = Factor.of(eqn, side).summed, Factor.of(eqn, 1 - side).summed
    if join is None or join.primitive.name != "concatenate" or (axis := join.params["dimension"]) not in own:
        return None
    if all(_is_serial(step, cycle, part, axis) for part in join.invars):
        return None
    dtype = eqn.outvars[0].aval.dtype
    widened = eqn.replace(params=eqn.params | {"preferred_element_type": numerics.promote(dtype, "float32")})

    def in_parts(weight: Array, *parts: Array) -> Array:
        slices = lax.split(weight, [part.shape[axis] for part in parts], other[own.index(axis)])
        pairs = zip((functools.reduce(lax.convert_element_type, conversions, part) for part in parts), slices)
        terms = [bind(widened, pair[:: -1 if side else 1])[0] for pair in pairs if pair[0].size]
        return functools.reduce(lax.add, terms).astype(dtype)

    return Replacement(eqn, [weight, *join.invars], in_parts)


def of_split_result(step: Step, cycle: Cycle, eqn: Equation) -> Replacement | None:
    """`split(g @ w)` is `g @ w[:, :n]` and `g @ w[:, n:]`. It is the gradient of a joined factor."""
    if eqn.primitive.name != "split" or all(var in cycle for var in eqn.outvars):
        return None
    product, conversions = _before_conversions(step, eqn.invars[0])
    if product is None or (side := _moving_side(step, cycle, product)) is None or _is_shared(step, product, eqn):
        return None
    moving, weight = Factor.of(product, side), Factor.of(product, 1 - side)
    free = eqn.params["axis"] - len(weight.batched) - (0 if side else len(moving.free))
    if free not in range(len(weight.free)) or product.invars[1 - side].aval.sharding.spec[weight.free[free]]:
        return None

    def in_parts(moving: Array, whole: Array) -> list[Array]:
        slices = lax.split(whole, eqn.params["sizes"], weight.free[free])
        results = (bind(product, (moving, part)[:: -1 if side else 1])[0] for part in slices)
        return [functools.reduce(lax.convert_element_type, conversions, result) for result in results]

    return Replacement(eqn, [product.invars[side], product.invars[1 - side]], in_parts)


def _moving_side(step: Step, cycle: Cycle, eqn: Equation) -> int | None:
    """Which operand is in the cycle, if this is a product with fixed weights."""
    if eqn.primitive.name != "dot_general" or not products.can_rewrite(eqn) or all(map(step.varies, eqn.invars)):
        return None
    return int(eqn.invars[1] in cycle)


def _before_conversions(step: Step, atom: Atom) -> tuple[Equation | None, list[jnp.dtype]]:
    """The equation that makes a value, and the types to which it is then converted, in order."""
    dtypes: list[jnp.dtype] = []
    while (eqn := step.source_of(atom)) and eqn.primitive.name == "convert_element_type":
        dtypes, atom = [atom.aval.dtype, *dtypes], eqn.invars[0]
    return eqn, dtypes


def _is_serial(step: Step, cycle: Cycle, part: Atom, axis: int) -> bool:
    """Whether all of a part is in the cycle, even if it is itself a join."""
    eqn, _ = _before_conversions(step, part)
    if eqn and eqn.primitive.name == "concatenate" and eqn.params["dimension"] == axis:
        return all(_is_serial(step, cycle, inner, axis) for inner in eqn.invars)
    return part in cycle


def _is_shared(step: Step, product: Equation, split: Equation) -> bool:
    """Whether anything but the split needs the whole product."""
    results = [*(carry.new for carry in step.carries), *step.outputs]
    return product.outvars[0] in step.ancestors(results, known=split.outvars)
