"""Refuses a cycle that no layout could make a kernel of."""

import jax.numpy as jnp

from jax_cudnn import _cuda as cuda
from jax_cudnn._scan import moves, plan, pointwise
from jax_cudnn._scan.cycles import Cycle
from jax_cudnn._scan.jaxprs import Atom, Equation, Unfusable
from jax_cudnn._scan.step import Loop, Step

_LONGEST_CHAIN = 200  # The builder recurses along it.


def check(step: Step, cycle: Cycle, loop: Loop, gpu: cuda.Gpu) -> None:
    """Raises `Unfusable`."""
    _check_operations(step, cycle)
    _check_gpu(cycle, loop, gpu)


def _check_operations(step: Step, cycle: Cycle) -> None:
    depths: dict[Atom, int] = {}
    for eqn in cycle.eqns:
        name = eqn.primitive.name
        if name == "dot_general":
            _check_product(step, eqn)
        elif not (name in moves.RULES or name in pointwise.REDUCTIONS or pointwise.describe(eqn)):
            raise Unfusable.at(eqn, "is not an operation that a kernel can do")
        depth = 1 + max(depths.get(atom, 0) for atom in eqn.invars if atom in cycle)
        depths.update(dict.fromkeys(eqn.outvars, depth))
        if depth > _LONGEST_CHAIN:
            raise Unfusable.at(eqn, f"ends a chain of more than {_LONGEST_CHAIN} operations")


def _check_product(step: Step, eqn: Equation) -> None:
    dtypes = [atom.aval.dtype for atom in (*eqn.invars, *eqn.outvars)]
    if all(map(step.varies, eqn.invars)):
        raise Unfusable.at(eqn, "has weights that change from step to step")
    if not all(jnp.issubdtype(dtype, jnp.floating) for dtype in dtypes):
        raise Unfusable.at(eqn, f"multiplies {dtypes[0]} by {dtypes[1]}")


def _check_gpu(cycle: Cycle, loop: Loop, gpu: cuda.Gpu) -> None:
    for eqn in cycle.eqns:
        for dtype in [atom.aval.dtype for atom in (*eqn.invars, *eqn.outvars)]:
            if not pointwise.is_native(dtype):
                raise Unfusable.at(eqn, f"works on {dtype}, and a kernel has only {', '.join(pointwise.CTYPES)}")
        if eqn.primitive.name == "dot_general" and gpu.capability < (8, 0):
            raise Unfusable.at(eqn, "needs compute capability 8.0, and this GPU has {}.{}".format(*gpu.capability))
    if not pointwise.is_native(dtype := cycle.carries[0].old.aval.dtype):
        raise Unfusable(f"a carry is {dtype}, and a kernel has only {', '.join(pointwise.CTYPES)}")
    if loop.length > plan.MAX_STEPS:
        raise Unfusable(f"it takes at most {plan.MAX_STEPS} steps, not {loop.length}")
