"""Runs one cycle's kernel, and converts arrays between the step's shapes and the kernel's."""

import dataclasses
import math
from collections.abc import Sequence

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.sharding import PartitionSpec

from jax_cudnn import _cuda as cuda
from jax_cudnn._core.sharding import Axes
from jax_cudnn._scan import fused, plan
from jax_cudnn._scan.builder import Builder, Matrix
from jax_cudnn._scan.cycles import Cycle
from jax_cudnn._scan.hoisted import Timeline
from jax_cudnn._scan.program import Operands
from jax_cudnn._scan.rows import Rows, Value
from jax_cudnn._scan.step import Loop


@dataclasses.dataclass(frozen=True, eq=False)
class Recurrence:
    """`fixed`, `streams`, `matrices` and `stored` say what the program's arrays are."""

    cycle: Cycle
    rows: Rows
    problem: fused.Problem
    fixed: Sequence[Value]
    streams: Sequence[Value]
    matrices: Sequence[Matrix]
    stored: Sequence[Value]

    @classmethod
    def of(cls, built: Builder, loop: Loop, gpu: cuda.Gpu) -> "Recurrence":
        """Raises `Unfusable` if the program has outgrown the GPU since it was built."""
        problem = fused.Problem(built.program(), loop.length, loop.reverse)
        plan.best(problem.program, plan.TYPICAL, gpu)
        return cls(built.cycle, built.rows, problem, built.fixed, built.streams, built.matrices, built.stored)

    def run(self, inits: Sequence[Array], timeline: Timeline, by_default: bool) -> list[Array]:
        """Gives the last carries, and adds the `stored` variables to the timeline."""
        carries, get = [self.rows.values[carry.old] for carry in self.cycle.carries], timeline.get
        operands = Operands(
            inits=[self._by_row(init, value) for init, value in zip(inits, carries)],
            fixed=[self._by_row(get(value.atom), value) for value in self.fixed],
            streams=[self._by_row(get(value.atom), value) for value in self.streams],
        )
        matrices = [self._matrix(get(matrix.weight.atom), matrix) for matrix in self.matrices]
        axes = Axes(self.rows.groups, len(self._shape) - self.rows.groups)
        problem = dataclasses.replace(self.problem, by_default=by_default)
        finals, stored = fused.SWEEP(problem, matrices, operands, axes).rows
        for array, value, output in zip(stored, self.stored, problem.program.outputs):
            if output.is_total:
                timeline.totals[value.atom] = self._as_in_step(array, value)[0]
            else:
                timeline.values[value.atom] = self._as_in_step(array, value)
        return list(map(self._as_in_step, finals, carries))

    @property
    def _shape(self) -> tuple[int, ...]:
        """A kernel needs an axis of rows beside its groups."""
        return self.rows.shape + (1,) * (len(self.rows.shape) == self.rows.groups)

    def _by_row(self, array: Array, value: Value) -> Array:
        """Gives `[*rows, N]`, or `[*rows, T, N]` for an array that has a value for each step."""
        time = array.ndim - value.atom.aval.ndim
        moved = _lead_with(array, [None if axis is None else axis + time for axis in value.axes], self._shape)
        return moved.reshape(*moved.shape[: len(self._shape) + time], value.size)

    def _as_in_step(self, array: Array, value: Value) -> Array:
        """Undoes `_by_row`."""
        aval, time = value.atom.aval, array.shape[len(self._shape) : -1]
        features = [size for axis, size in enumerate(aval.shape) if axis not in value.axes]
        unflattened = array.reshape(*self.rows.shape, *time, *features)
        places = [axis + len(time) for axis in value.axes if axis is not None]
        moved = jnp.moveaxis(unflattened, range(len(places)), places)
        return _resharded(moved, [None] * len(time) + list(aval.sharding.spec))

    def _matrix(self, weight: Array, matrix: Matrix) -> Array:
        """`[*groups, width, width]`"""
        groups, factor = self.rows.shape[: self.rows.groups], matrix.factor
        axes = matrix.weight.axes[: len(groups)]
        depth = [axis for axis in factor.batched + factor.summed if axis not in axes]
        order = [axis for axis in axes if axis is not None] + depth + factor.free
        led = _lead_with(weight.transpose(order), [None if a is None else order.index(a) for a in axes], groups)
        flat = led.reshape(*groups, math.prod(weight.shape[axis] for axis in depth), -1).astype(matrix.dtype)
        cut = _take(_take(flat, matrix.depth, -2), matrix.columns, -1)
        if (matrix.heads == 0).all() and (matrix.wanted == 0).all():
            return cut
        heads, wanted = jnp.asarray(matrix.heads, jnp.int32)[:, None], jnp.asarray(matrix.wanted, jnp.int32)[None]
        return jnp.where(lax.broadcast_to_rank((heads == wanted) & (heads >= 0), cut.ndim), cut, 0)


def _lead_with(array: Array, axes: Sequence[int | None], sizes: Sequence[int]) -> Array:
    """Moves these axes to the front, and broadcasts along those that it lacks. Only they stay split over devices."""
    own = [axis for axis in axes if axis is not None]
    moved = jnp.moveaxis(array, own, range(len(own)))
    moved = _resharded(moved, tuple(jax.typeof(moved).sharding.spec)[: len(own)])
    kept = [i for i, axis in enumerate(axes) if axis is not None] + list(len(sizes) + np.arange(array.ndim - len(own)))
    return lax.broadcast_in_dim(moved, (*sizes, *moved.shape[len(own) :]), kept)


def _resharded(array: Array, spec: Sequence[object]) -> Array:
    is_explicit = jax.sharding.get_abstract_mesh().explicit_axes
    return jax.sharding.reshard(array, PartitionSpec(*spec)) if is_explicit else array


def _take(array: Array, index: np.ndarray, axis: int) -> Array:
    if np.array_equal(index, index[0] + np.arange(len(index))):
        return lax.slice_in_dim(array, int(index[0]), int(index[-1]) + 1, axis=axis)
    return jnp.take(array, index.astype(np.int32), axis, mode="clip")
