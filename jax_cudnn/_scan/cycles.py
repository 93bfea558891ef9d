"""Divides a step into cycles: carries that depend on each other, with the work between them. Only that work is serial.

They are the strongly connected components of the carries. An LSTM's h and c are one cycle. A second layer, a
counter, a key or a running total is each another, which runs over the whole sequence before or after it.
"""

import dataclasses
from collections.abc import Sequence

from jax_cudnn._scan.jaxprs import Atom, Equation, is_variable, variables
from jax_cudnn._scan.step import Carry, Step


@dataclasses.dataclass(frozen=True, eq=False)
class Cycle:
    """`variables` depend on these carries, and their next values on them. `eqns` make those, in order.

    A carry that does not depend on itself is a cycle with no variables.
    """

    carries: Sequence[Carry]
    variables: frozenset[Atom]
    eqns: Sequence[Equation]

    def __contains__(self, atom: Atom) -> bool:
        return is_variable(atom) and atom in self.variables


def find(step: Step) -> list[Cycle]:
    """The cycles of the carries that change, each after those that it reads."""
    carries = {carry.old: carry for carry in step.carries if carry.new is not carry.old}
    before = {old: step.ancestors([new]) for old, new in carries.values()}
    reads = {old: carries.keys() & before[old] | {old} for old in carries}
    for through in carries:  # Warshall's transitive closure.
        for read in reads.values():
            read |= reads[through] if through in read else set()

    cycles = []
    for old in sorted(carries, key=lambda old: len(reads[old])):
        members = [other for other in carries if reads[other] == reads[old]]
        if members[0] is old:
            inside = step.descendants(members) & set().union(*(before[member] for member in members))
            eqns = [eqn for eqn in step.eqns if not inside.isdisjoint(eqn.outvars)]
            cycles.append(Cycle([carries[member] for member in members], frozenset(inside), eqns))
    return cycles


def terms(cycle: Cycle) -> list[Atom] | None:
    """What a step adds to the cycle's one carry, if it does nothing else to it."""
    eqns = [eqn for eqn in cycle.eqns if not _drops_weak_type(eqn)]
    added = [[atom for atom in eqn.invars if atom not in cycle] for eqn in eqns]
    is_sum = all(eqn.primitive.name in ("add", "add_any") and len(each) == 1 for eqn, each in zip(eqns, added))
    return [each[0] for each in added] if is_sum and len(cycle.carries) == 1 else None


def _drops_weak_type(eqn: Equation) -> bool:
    return eqn.primitive.name == "convert_element_type" and eqn.invars[0].aval.dtype == eqn.outvars[0].aval.dtype


def is_read_outside(step: Step, cycle: Cycle) -> bool:
    """Whether anything needs the cycle's values before the last step."""
    own = set(map(id, cycle.eqns))
    readers = [atom for eqn in step.eqns if id(eqn) not in own for atom in eqn.invars]
    others = [carry.new for carry in step.carries if carry.old not in cycle]
    return not cycle.variables.isdisjoint(variables([*readers, *others, *step.outputs]))
