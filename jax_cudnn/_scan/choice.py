"""Builds a cycle's program in each of its layouts, and takes the quickest."""

from jax_cudnn import _cuda as cuda
from jax_cudnn._scan import builder, checks, layout, plan, rows
from jax_cudnn._scan.builder import Builder
from jax_cudnn._scan.cycles import Cycle
from jax_cudnn._scan.jaxprs import Unfusable
from jax_cudnn._scan.step import Loop, Step

_MOST_PIECES = 256
_MOST_EXTRA_WORK = 600  # Operations that a layout may spend to save messages. Building more would take seconds.


def quickest(step: Step, cycle: Cycle, loop: Loop, gpu: cuda.Gpu) -> Builder:
    """Raises `Unfusable`."""
    checks.check(step, cycle, loop, gpu)
    found, costs, refusals, limit = rows.find(cycle), {}, [], builder.MAX_SIZE
    for candidate in layout.candidates(cycle, found):
        try:
            if candidate.thickness() > _MOST_PIECES:
                raise Unfusable(f"each unit would hold more than {_MOST_PIECES} elements of one array")
            built = Builder(step, cycle, found, candidate, limit)
            limit = min(limit, built.size + _MOST_EXTRA_WORK)
            microseconds = plan.best(built.program(), plan.TYPICAL, gpu).microseconds(plan.TYPICAL)
            costs[built] = microseconds, len(candidate.held)
        except Unfusable as error:
            refusals.append(error)
    if not costs:
        blamed = [eqn for eqn in cycle.eqns if eqn.primitive.name == "dot_general"] or cycle.eqns
        raise Unfusable.at(blamed[0], f"is in a step that is too large: {refusals[0]}") if blamed else refusals[0]
    return min(costs, key=costs.__getitem__)
