"""Launches a program's kernel."""

import dataclasses
from collections.abc import Sequence
from typing import TypeAlias

import jax.numpy as jnp
from jax import Array, ShapeDtypeStruct

from jax_cudnn import _cuda as cuda
from jax_cudnn._core.dispatch import BaseProblem
from jax_cudnn._core.kernel import Kernel, Results
from jax_cudnn._cuda import team
from jax_cudnn._scan import interpreter, plan, source
from jax_cudnn._scan.program import Operands, Program
from jax_cudnn._scan.source import Arrays, StageArrays
from jax_cudnn._scan.stages import Multiplication, Stage

_Buffer: TypeAlias = "Array | cuda.Output | None"


@dataclasses.dataclass(frozen=True)
class Problem(BaseProblem):
    program: Program
    length: int
    reverse: bool


def _shapes(problem: Problem, matrices: Sequence[ShapeDtypeStruct], operands: Operands) -> Results:
    """The last carries, and the stored arrays."""
    batch, outputs = operands.inits[0].shape[0], problem.program.outputs
    stored = [ShapeDtypeStruct((batch, out.steps(problem.length), out.size), out.dtype) for out in outputs]
    return Results(rows=(list(operands.inits), stored))


def _reference(problem: Problem, matrices: Sequence[Array], operands: Operands) -> Results:
    return Results(rows=interpreter.run(problem.program, matrices, operands, problem.length, problem.reverse))


def _launch(problem: Problem, matrices: Sequence[Array], operands: Operands) -> Results:
    leading = operands.inits[0].shape[:-1]
    groups, batch = (1, *leading)[-2:]
    sizes = plan.Sizes(groups, batch, problem.length)
    chosen = plan.best(problem.program, sizes, cuda.target())
    blocks = chosen.team.blocks
    grid = team.grid(chosen.team.link, blocks, chosen.teams(sizes), chosen.resident_teams, chosen.shared_bytes)

    def of_stage(stage: Stage) -> StageArrays[_Buffer]:
        counters, messages = team.mailboxes(grid, stage.receivers, blocks * stage.part_bytes)
        return StageArrays(counters, messages, stage.weights(matrices) if isinstance(stage, Multiplication) else [])

    finals = [cuda.Output.like(init) for init in operands.inits]
    # The kernel has time first. With one axis of rows, XLA cancels these swaps against those that put the rows first.
    outputs = problem.program.outputs
    stored = [cuda.Output((out.steps(problem.length), groups * batch, out.size), out.dtype) for out in outputs]
    streams = [_whole_words(a.reshape(groups * batch, *a.shape[-2:]).swapaxes(0, 1)) for a in operands.streams]
    arrays = Arrays(operands.inits, operands.fixed, streams, stored, finals, list(map(of_stage, chosen.stages)))

    run = sizes._asdict() | {"reverse": problem.reverse, "first_team": cuda.WAVE_START}
    text = source.write(chosen, arrays.names(), operands)
    out = cuda.launch(source.HEADER, source.KERNEL, grid, {"sizes": run, "arrays": arrays.leaves()}, source=text)
    by_row = [out[array].swapaxes(0, 1).reshape(*leading, array.shape[0], -1) for array in stored]
    return Results(rows=([out[final] for final in finals], by_row))


def _whole_words(array: Array) -> Array:
    """The kernel fetches four bytes at a time."""
    extra = -array.size % (4 // array.dtype.itemsize)
    return jnp.pad(array.ravel(), (0, extra)) if extra else array


SWEEP = Kernel(
    "sweep",
    shapes=_shapes,
    launch=_launch,
    reference=_reference,
    takes=lambda problem, groups, rows: groups * rows <= plan.MAX_ROWS,
)
