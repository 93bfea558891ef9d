"""Evaluates the parts of a step that are not serial: in XLA, for all steps at once."""

import functools
from collections.abc import Callable, Iterator, Sequence

import jax
import jax.numpy as jnp
from jax import Array, lax

from jax_cudnn._scan import moves, pointwise
from jax_cudnn._scan.jaxprs import Atom, Equation, bind, value_of
from jax_cudnn._scan.step import Step

# `add_any` joins derivatives. The user's own `add` and `sub` are left out, since the totals of their terms may cancel.
_LINEAR = {"add_any", "neg", "reduce_sum", "psum_invariant", "convert_element_type"}
_BOUNDLESS = {"mul": jnp.inf, "div": 0}  # The scale at which each makes infinities.


class Timeline:
    """The values of a step's variables. One that varies has a first axis for the steps.

    `totals` holds the sums over all steps that kernels have made.
    """

    def __init__(self, step: Step, length: int, values: dict[Atom, Array]) -> None:
        self.step, self.length, self.values = step, length, values
        self.totals: dict[Atom, Array] = {}

    def get(self, atom: Atom) -> Array:
        """Computes a variable from those in `values`."""
        missing = self.step.ancestors([atom], self.values) - self.values.keys()
        for eqn in self.step.eqns if missing else ():
            if not missing.isdisjoint(eqn.outvars):
                operands = [value_of(a, self.values) for a in eqn.invars]
                axes = [0 if self.step.varies(a) else None for a in eqn.invars]
                apply = functools.partial(bind, eqn)
                out = jax.vmap(apply, (axes,))(operands) if 0 in axes else apply(operands)
                if 0 in axes and _is_shared_join(self.step, eqn):
                    out = lax.optimization_barrier(out)
                self.values.update((var, value) for var, value in zip(eqn.outvars, out) if var not in self.values)
        return jnp.asarray(value_of(atom, self.values), atom.aval.dtype)

    def at_every_step(self, atom: Atom) -> Array:
        return self.get(atom) if self.step.varies(atom) else lax.broadcast(self.get(atom), (self.length,))

    def total(self, atom: Atom) -> Array:
        """The sum over all steps, in at least float32. A weight's gradient becomes one large product."""
        dtype, eqn = pointwise.wide(atom.aval.dtype), _linear_source(self.step, atom)
        if not self.step.varies(atom):
            return self.get(atom).astype(dtype) * self.length
        if atom in self.totals:
            return self.totals[atom]
        if eqn is None or atom in self.values:
            return self.get(atom).sum(0, dtype)
        if eqn.primitive.name == "dot_general":
            summed, batched = jax.tree.map(lambda axis: axis + 1, eqn.params["dimension_numbers"])
            params = {
                "dimension_numbers": (tuple((0, *axes) for axes in summed), batched),
                "preferred_element_type": dtype,
            }
            return bind(eqn.replace(params=eqn.params | params), [self.get(factor) for factor in eqn.invars])[0]
        if eqn.primitive.name == "convert_element_type":
            return self.total(eqn.invars[0]).astype(dtype)
        linear = _linear_operands(self.step, eqn)
        widened = lambda fixed: self.get(fixed).astype(dtype if _is_float(fixed) else fixed.aval.dtype)
        operands = [self.total(operand) if i in linear else widened(operand) for i, operand in enumerate(eqn.invars)]
        if eqn.primitive.name in _BOUNDLESS and self.length > 1:
            # Infinite terms add up to NaN, unless all have one sign. Their total no longer shows that.
            scale = operands[1 - linear[0]]
            operands[1 - linear[0]] = jnp.where(abs(scale) == _BOUNDLESS[eqn.primitive.name], jnp.nan, scale)
        return bind(_without_output_type(eqn), operands)[eqn.outvars.index(atom)]


def summands(step: Step, atom: Atom, has_total: Callable[[Atom], bool]) -> Iterator[Atom]:
    """The variables that `Timeline.total` needs at every step, if it is given the totals that `has_total` agrees to."""
    if not step.varies(atom) or has_total(atom):
        return
    if (eqn := _linear_source(step, atom)) is None:
        yield atom
    elif eqn.primitive.name == "dot_general":
        yield from eqn.invars
    else:
        for operand in eqn.invars:
            yield from summands(step, operand, has_total)


def _linear_source(step: Step, atom: Atom) -> Equation | None:
    """The equation that makes a varying float, if a sum over steps can move into it."""
    if not step.varies(atom) or (eqn := step.source.get(atom)) is None or not _is_float(atom):
        return None
    if eqn.primitive.name == "dot_general":
        return eqn if all(step.varies(factor) and _is_float(factor) for factor in eqn.invars) else None
    linear = _linear_operands(step, eqn)
    is_fit = (_is_float(a) if i in linear else not step.varies(a) for i, a in enumerate(eqn.invars))
    return eqn if linear and all(is_fit) else None


def _linear_operands(step: Step, eqn: Equation) -> Sequence[int]:
    """The places of the operands in which an equation is linear, as long as its others are fixed."""
    name, places = eqn.primitive.name, range(len(eqn.invars))
    if name in moves.RULES or name in _LINEAR:
        return places
    return {"mul": [int(step.varies(eqn.invars[-1]))], "div": [0], "select_n": places[1:]}.get(name, ())


def _is_shared_join(step: Step, eqn: Equation) -> bool:
    """XLA would repeat such a join within each product that reads it, and keep its parts in memory beside it."""
    return eqn.primitive.name == "concatenate" and step.readers[eqn.outvars[0]] > 1


def _without_output_type(eqn: Equation) -> Equation:
    """A total keeps its width through a multiplication that names a narrower result."""
    return eqn.replace(params=eqn.params | {"out_dtype": None}) if "out_dtype" in eqn.params else eqn


def _is_float(atom: Atom) -> bool:
    return jnp.issubdtype(atom.aval.dtype, jnp.floating)
