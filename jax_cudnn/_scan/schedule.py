"""A whole scan as a sequence of kernels, with XLA's work for all steps between them."""

import dataclasses
import functools
import weakref
from collections.abc import Hashable, Iterator, Sequence
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.core import ShapedArray
from jax.extend import core

from jax_cudnn import _cuda as cuda
from jax_cudnn._scan import choice, cycles, decompose, hoisted, keys, moves, pointwise
from jax_cudnn._scan.builder import Builder
from jax_cudnn._scan.cycles import Cycle
from jax_cudnn._scan.hoisted import Timeline
from jax_cudnn._scan.jaxprs import Atom, Unfusable, variables
from jax_cudnn._scan.recurrence import Recurrence
from jax_cudnn._scan.step import Carry, Loop, Step, read


class Delay(NamedTuple):
    """A carry that does not depend on itself."""

    carry: Carry


class Total(NamedTuple):
    """A carry that is only added to. If it `is_read` before the end, it is an integer, whose sums are exact."""

    carry: Carry
    terms: Sequence[Atom]
    is_read: bool


@dataclasses.dataclass(frozen=True, eq=False)
class Schedule:
    """`hoisted` holds the variables that exist for all steps at once."""

    step: Step
    length: int
    reverse: bool
    parts: Sequence[Delay | Total | Recurrence]
    hoisted: frozenset[Atom]

    def run(self, operands: Sequence[Array], results: Sequence[ShapedArray], by_default: bool) -> list[Array]:
        """Takes and gives what the scan's primitive does. `results` are the types of what it gives."""
        given = dict(zip(self.step.operands, map(keys.words, operands), strict=True))
        lasts = {old: given.pop(old) if new is not old else given[old] for old, new in self.step.carries}
        timeline = Timeline(self.step, self.length, self.step.captured | given)
        for part in self.parts:
            if isinstance(part, Recurrence):
                olds = [carry.old for carry in part.cycle.carries]
                lasts.update(zip(olds, part.run([lasts[old] for old in olds], timeline, by_default)))
            else:
                lasts[part.carry.old] = self._run_in_xla(part, lasts[part.carry.old], timeline)
        out = [*lasts.values(), *map(timeline.at_every_step, self.step.outputs)]
        return [keys.restore(array, aval) for array, aval in zip(out, results, strict=True)]

    def _run_in_xla(self, part: Delay | Total, init: Array, timeline: Timeline) -> Array:
        if isinstance(part, Total) and not part.is_read:
            wide = init.astype(pointwise.wide(init.dtype))
            return functools.reduce(jnp.add, map(timeline.total, part.terms), wide).astype(init.dtype)
        if isinstance(part, Total):
            rank = lambda term: term.reshape(self.length, *(term.shape[1:] or (1,) * init.ndim))
            added = functools.reduce(jnp.add, [rank(timeline.at_every_step(term)) for term in part.terms])
            after = init[None] + lax.cumsum(added, reverse=self.reverse)
        else:
            after = timeline.at_every_step(part.carry.new)
        entering = [after[1:], init[None]] if self.reverse else [init[None], after[:-1]]
        timeline.values[part.carry.old] = jnp.concatenate(entering)
        return after[0 if self.reverse else -1]


_found: "weakref.WeakKeyDictionary[core.ClosedJaxpr, dict[Hashable, Schedule | str]]" = weakref.WeakKeyDictionary()


def of(loop: Loop) -> Schedule:
    """The loop's schedule on the GPU at hand, or `Unfusable`. Each body is compiled once."""
    known, key = _found.setdefault(loop.body, {}), (loop[1:], cuda.target(), jax.threefry_partitionable.value)
    if key not in known:
        try:
            known[key] = _make(loop, cuda.target())
        except Unfusable as error:
            known[key] = str(error)
    if isinstance(found := known[key], str):
        raise Unfusable(found)
    return found


def _make(loop: Loop, gpu: cuda.Gpu) -> Schedule:
    step = decompose.within_cycles(loop, read(loop))
    parts = [_in_xla(step, cycle) or choice.quickest(step, cycle, loop, gpu) for cycle in cycles.find(step)]
    builders = [part for part in parts if isinstance(part, Builder)]
    # XLA would need another pass over memory for an output that a kernel has all but computed, such as a slope.
    holders = {var: built for var in variables(step.outputs) for built in builders if built.extend(var)}
    holders |= {var: built for built in builders for var in built.cycle.variables}

    needed: set[Atom] = set()
    unread = variables([*step.outputs, *_needs(step, parts, builders)])
    while unread:
        if (var := unread.pop()) not in needed and step.varies(var):
            needed.add(var)
            if var in holders and _is_worth_storing(step, holders[var], var):
                holders[var].store(var)
            elif var in step.source:
                unread += variables(step.source[var].invars)
    finished = [Recurrence.of(part, loop, gpu) if isinstance(part, Builder) else part for part in parts]
    return Schedule(step, loop.length, loop.reverse, finished, frozenset(needed))


def _in_xla(step: Step, cycle: Cycle) -> Delay | Total | None:
    """The part for a cycle that needs no kernel."""
    carry = cycle.carries[0]
    if not cycle.variables:
        return Delay(carry)
    if terms := cycles.terms(cycle):
        is_read = cycles.is_read_outside(step, cycle)
        if not is_read or jnp.issubdtype(carry.old.aval.dtype, jnp.integer):
            return Total(carry, terms, is_read)
    return None


def _needs(step: Step, parts: Sequence[Delay | Total | Builder], builders: Sequence[Builder]) -> Iterator[Atom]:
    """What the parts read at every step. Where it can, a kernel sums a total itself, such as a bias's gradient."""
    has_total = lambda var: any(built.accumulate(var) for built in builders)
    for part in parts:
        if isinstance(part, Delay):
            yield part.carry.new
        elif isinstance(part, Total):
            for term in part.terms:
                yield from [term] if part.is_read else hoisted.summands(step, term, has_total)
    yield from (value.atom for built in builders for value in built.streams)


def _is_worth_storing(step: Step, built: Builder, var: Atom) -> bool:
    """XLA takes over what the kernel computes only in part, and moves of what it has whole, which cost XLA nothing."""
    eqn = step.source.get(var)
    if eqn is None or eqn.primitive.name not in moves.RULES:
        return built.has(var)
    moved = [atom for atom in eqn.invars if step.varies(atom)]
    return built.has(var) and all(atom in built.cycle for atom in moved) and (len(moved) > 1 or not built.has(moved[0]))
