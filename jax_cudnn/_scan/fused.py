"""Launches a program's kernel."""

import dataclasses
from collections.abc import Sequence
from typing import Any

import jax.numpy as jnp
from jax import Array, ShapeDtypeStruct

from jax_cudnn import _cuda as cuda
from jax_cudnn._core.dispatch import BaseProblem
from jax_cudnn._core.kernel import Kernel, Results
from jax_cudnn._cuda import team
from jax_cudnn._scan import interpreter, plan, source
from jax_cudnn._scan.program import Carry, Fixed, Operands, Program, Store, Stream
from jax_cudnn._scan.stages import Multiplication


@dataclasses.dataclass(frozen=True)
class Problem(BaseProblem):
    program: Program
    length: int
    reverse: bool


def _shapes(problem: Problem, matrices: Sequence[Any], operands: Operands) -> Results:
    """The last carries, and the stored arrays."""
    batch, outputs = operands.inits[0].shape[0], problem.program.outputs
    stored = [ShapeDtypeStruct((batch, out.steps(problem.length), out.size), out.dtype) for out in outputs]
    return Results(rows=(list(operands.inits), stored))


def _reference(problem: Problem, matrices: Sequence[Array], operands: Operands) -> Results:
    return Results(rows=interpreter.run(problem.program, matrices, operands, problem.length, problem.reverse))


def _launch(problem: Problem, matrices: Sequence[Array], operands: Operands) -> Results:
    leading = operands.inits[0].shape[:-1]
    groups, batch = (1, *leading)[-2:]
    chosen = plan.best(problem.program, groups, batch, problem.length, cuda.target())
    blocks, teams = chosen.team.blocks, chosen.teams(groups, batch)
    grid = team.grid(chosen.team.link, blocks, teams, chosen.resident_teams, chosen.shared_bytes)
    finals = [cuda.Output.like(init) for init in operands.inits]
    # The kernel has time first. With one axis of rows, XLA cancels these swaps against those that put the rows first.
    outputs = problem.program.outputs
    stored = [cuda.Output((out.steps(problem.length), groups * batch, out.size), out.dtype) for out in outputs]
    streams = [_whole_words(a.reshape(groups * batch, *a.shape[-2:]).swapaxes(0, 1)) for a in operands.streams]
    by_kind: dict[Any, Sequence[Any]] = {Carry: operands.inits, Fixed: operands.fixed, Stream: streams}
    by_kind |= {Store: stored, "final": finals}
    for stage in chosen.stages:
        weights = stage.weights(matrices) if isinstance(stage, Multiplication) else []
        by_kind[stage] = [*team.mailboxes(grid, stage.receivers, blocks * stage.part_bytes), *weights]

    arrays: list[Any] = []
    slots = {}
    for kind, each in by_kind.items():
        slots[kind] = list(range(len(arrays), len(arrays) + len(each)))
        arrays += each
    sizes = {kind: [a.shape[-1] for a in each] for kind, each in zip((Carry, Fixed, Stream), operands)}
    counts = {"groups": groups, "batch": batch, "steps": problem.length, "reverse": problem.reverse}
    parameters = {"sizes": counts | {"first_team": cuda.WAVE_START}, "arrays": arrays}
    out = cuda.launch(source.HEADER, source.KERNEL, grid, parameters, source=source.write(chosen, slots, sizes))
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
