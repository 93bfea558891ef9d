"""Reads a scan's step as one flat list of equations, with no calls, branches or random keys in it."""

import dataclasses
import functools
from collections.abc import Callable, Container, Iterable, Mapping, Sequence
from typing import Any, NamedTuple, TypeAlias, cast

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.core import AbstractValue, ParamDict, ShapedArray
from jax.extend import core, source_info_util
from jax.interpreters import batching
from jax.interpreters import partial_eval as pe

from jax_cudnn._scan import keys, products
from jax_cudnn._scan.jaxprs import (
    Atom,
    Equation,
    Jaxpr,
    Unfusable,
    bind,
    equations,
    is_variable,
    nested,
    reads,
    value_of,
    variables,
)

# Derivatives are taken before a step is read, so a custom rule has done its work.
_CALLS = {"jit", "closed_call", "core_call", "eval_jaxpr", "remat2", "checkpoint", "custom_jvp_call", "custom_vjp_call"}
_OPAQUE = {"pure_callback", "ffi_call", "custom_lin"}  # They have a rule for `vmap`, but it may refuse.
_ACROSS_DEVICES = {"pvary", "psum_invariant"}  # `shard_map` puts these around weights and their gradients.

_Traceback: TypeAlias = Any  # JAX exports no name for it.


class Loop(NamedTuple):
    """One use of `lax.scan`. Its operands are the constants, then the carries, then the inputs."""

    body: core.ClosedJaxpr
    constants: int
    carries: int
    length: int
    reverse: bool
    unroll: int

    @classmethod
    def of(cls, operands: Sequence[AbstractValue], results: Sequence[AbstractValue], params: ParamDict) -> "Loop":
        """Takes the types of a scan's operands and results. Its parameters count them differently in each JAX."""
        body = params["jaxpr"]
        rank = lambda aval: getattr(aval, "ndim", None)  # A token has none.
        same_rank = lambda outer, inner: sum(rank(a) == rank(b) for a, b in zip(outer, inner, strict=True))
        unscanned, carries = same_rank(operands, body.in_avals), same_rank(results, body.out_avals)
        return cls(body, unscanned - carries, carries, params["length"], params["reverse"], params["unroll"])


class Carry(NamedTuple):
    """A carry as it enters a step, and as it leaves."""

    old: Atom
    new: Atom


class Replacement(NamedTuple):
    """Makes an equation's results as `fn(*inputs)`. The inputs are its operands, or what those were made from."""

    eqn: Equation
    inputs: Sequence[Atom]
    fn: Callable[..., Array | list[Array]]


@dataclasses.dataclass(frozen=True, eq=False)
class Step:
    """A loop's body. `operands` are in the loop's order, and `captured` holds the arrays that the body closed over."""

    eqns: Sequence[Equation]
    operands: Sequence[Atom]
    captured: dict[Atom, Array]
    carries: Sequence[Carry]
    inputs: Sequence[Atom]
    outputs: Sequence[Atom]

    @functools.cached_property
    def source(self) -> dict[Atom, Equation]:
        """The equation that makes each variable."""
        return {var: eqn for eqn in self.eqns for var in eqn.outvars}

    @functools.cached_property
    def readers(self) -> Mapping[Atom, int]:
        """How often each variable is read."""
        return reads(self.eqns)

    @functools.cached_property
    def varying(self) -> set[Atom]:
        """The variables that may change from step to step."""
        return self.descendants(self.inputs) | self.serial

    @functools.cached_property
    def serial(self) -> set[Atom]:
        """The variables that depend on earlier steps."""
        return self.descendants(old for old, new in self.carries if new is not old)

    def source_of(self, atom: Atom) -> Equation | None:
        """None for a literal or an operand."""
        return self.source.get(atom) if is_variable(atom) else None

    def varies(self, atom: Atom) -> bool:
        return is_variable(atom) and atom in self.varying

    def descendants(self, roots: Iterable[Atom]) -> set[Atom]:
        """These variables, and all that depend on them."""
        found = set(roots)
        for eqn in self.eqns:
            if not found.isdisjoint(variables(eqn.invars)):
                found.update(eqn.outvars)
        return found

    def ancestors(self, roots: Iterable[Atom], known: Container[Atom] = ()) -> set[Atom]:
        """These variables, and all that they depend on. The search stops at those in `known`, but includes them."""
        found, unread = set(), variables(roots)
        while unread:
            if (var := unread.pop()) not in found:
                found.add(var)
                unread += variables(self.source[var].invars) if var in self.source and var not in known else []
        return found


def read(loop: Loop) -> Step:
    """Raises `Unfusable` if the step's operations could not run in another order, or for all steps at once."""
    _check_effects(loop.body)
    _check_arrays(loop.body)
    types = [keys.type_of_words(aval) for aval in loop.body.in_avals]
    return _trace(loop, lambda *operands: _Inliner().call(loop.body, operands, None), types)


def replace(loop: Loop, step: Step, replacements: Sequence[Replacement]) -> Step:
    """The same step, with some equations replaced."""

    def evaluate(*operands: Array) -> list[Array]:
        values = step.captured | dict(zip(step.operands, operands))
        _Inliner(replacements).evaluate(step.eqns, values, None)
        return [value_of(atom, values) for atom in (*(carry.new for carry in step.carries), *step.outputs)]

    return _trace(loop, evaluate, [atom.aval for atom in step.operands])


def _trace(loop: Loop, flat_body: Callable[..., list[Array]], types: Sequence[ShapedArray]) -> Step:
    closed = _within_shard_map(types, lambda: jax.make_jaxpr(flat_body)(*types))
    jaxpr = cast(Jaxpr, pe.dce_jaxpr(closed.jaxpr, True, instantiate=True)[0])
    for eqn in jaxpr.eqns:
        _check_batching(eqn)
    first_input = loop.constants + loop.carries
    return Step(
        eqns=jaxpr.eqns,
        operands=jaxpr.invars,
        captured=dict(zip(jaxpr.constvars, closed.consts, strict=True)),
        carries=[Carry(*pair) for pair in zip(jaxpr.invars[loop.constants : first_input], jaxpr.outvars)],
        inputs=jaxpr.invars[first_input:],
        outputs=jaxpr.outvars[loop.carries :],
    )


def _within_shard_map(types: Sequence[ShapedArray], trace: Callable[[], core.ClosedJaxpr]) -> core.ClosedJaxpr:
    """A loop from within `shard_map` may be read outside it, where its axes' names are unbound."""
    if not (meshes := [aval.sharding.mesh for aval in types if aval.sharding.mesh.manual_axes]):
        return trace()
    axes, traced = meshes[0].manual_axes, []
    with jax.sharding.use_abstract_mesh(meshes[0].update_axis_types(dict.fromkeys(axes, jax.sharding.AxisType.Auto))):
        jax.eval_shape(jax.shard_map(lambda: traced.append(trace()), in_specs=(), out_specs=None, axis_names=set(axes)))
    return traced[0]


def _is_call(eqn: Equation) -> bool:
    """Whether it holds other equations, which answer for it."""
    return bool(list(core.jaxprs_in_params(eqn.params)))


def _check_effects(body: core.ClosedJaxpr) -> None:
    for eqn in (each for outer in equations(body) if outer.effects for each in nested(outer)):
        if eqn.effects and not _is_call(eqn) and eqn.primitive.name not in _ACROSS_DEVICES:
            raise Unfusable.at(eqn, "has side effects, or talks to other devices")


def _check_arrays(body: core.ClosedJaxpr) -> None:
    eqns = (each for outer in equations(body) for each in nested(outer))
    for aval in (*body.in_avals, *(atom.aval for eqn in eqns for atom in (*eqn.invars, *eqn.outvars))):
        if not isinstance(aval, ShapedArray):
            raise Unfusable(f"its step has a value of type {aval.str_short()}, which is not an array")


def _check_batching(outer: Equation) -> None:
    for eqn in nested(outer):
        has_rule = _is_call(eqn) or not eqn.invars or eqn.primitive in batching.fancy_primitive_batchers
        if eqn.primitive.name in _OPAQUE or not has_rule:
            raise Unfusable.at(outer, "cannot run for all steps at once")
        if eqn.primitive.name == "rng_bit_generator" or any(keys.is_foreign(atom.aval) for atom in eqn.invars):
            raise Unfusable.at(outer, "draws other numbers when it runs for all steps at once; use threefry keys")


class _Inliner:
    """Evaluates a body. Tracing this gives the flat step."""

    def __init__(self, replacements: Sequence[Replacement] = ()) -> None:
        self._replacements = {id(each.eqn): each for each in replacements}

    def call(self, closed: core.Jaxpr | core.ClosedJaxpr, operands: Sequence[Array], caller: _Traceback) -> list[Array]:
        """`caller` is the traceback to report for operations within JAX's own functions."""
        jaxpr = cast(Jaxpr, getattr(closed, "jaxpr", closed))
        values = dict(zip(jaxpr.constvars, map(keys.words, getattr(closed, "consts", ()))))
        values.update(zip(jaxpr.invars, operands, strict=True))
        self.evaluate(jaxpr.eqns, values, caller)
        return [value_of(atom, values) for atom in jaxpr.outvars]

    def evaluate(self, eqns: Sequence[Equation], values: dict[Atom, Array], caller: _Traceback) -> None:
        """Adds the equations' results to `values`."""
        for eqn in eqns:
            traceback = eqn.source_info.traceback if source_info_util.summarize(eqn.source_info) else caller
            with source_info_util.user_context(traceback), eqn.ctx.manager:
                if replacement := self._replacements.get(id(eqn)):
                    closed = jax.make_jaxpr(replacement.fn)(*(atom.aval for atom in replacement.inputs))
                    out = self.call(closed, [value_of(atom, values) for atom in replacement.inputs], traceback)
                else:
                    out = self._apply(eqn, [value_of(atom, values) for atom in eqn.invars], traceback)
                # An empty array depends on nothing.
                values.update((var, a if jnp.size(a) else jnp.zeros_like(a)) for var, a in zip(eqn.outvars, out))

    def _apply(self, eqn: Equation, operands: list[Array], traceback: _Traceback) -> list[Array]:
        name = eqn.primitive.name
        if name in _CALLS:
            return self.call(eqn.params.get("jaxpr") or eqn.params["call_jaxpr"], operands, traceback)
        if name == "cond" and not eqn.effects and not eqn.params.get("branches_platforms"):
            branches = [self.call(branch, operands[1:], traceback) for branch in eqn.params["branches"]]
            return [lax.select_n(operands[0], *cases) for cases in zip(*branches)]
        if any(keys.is_threefry(atom.aval) for atom in (*eqn.invars, *eqn.outvars)):
            inline = lambda fn, *args: self.call(jax.make_jaxpr(fn)(*args), args, traceback)
            return keys.apply(eqn, operands, inline)
        return [products.simplified(eqn, operands)] if name == "dot_general" else bind(eqn, operands)
