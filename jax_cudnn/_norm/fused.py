"""This project's kernels. The forward pass saves one array for the backward pass: each window's sum of squares.

Each pass is one tiled kernel where the type and the window allow it, and else one kernel for each axis.
"""

import math

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, ShapeDtypeStruct

from jax_cudnn import _cuda as cuda
from jax_cudnn._core import numerics
from jax_cudnn._core.differentiable import Differentiable
from jax_cudnn._core.dispatch import Implementation
from jax_cudnn._core.types import Shaped
from jax_cudnn._cuda import Output
from jax_cudnn._norm import by_axis, tiled, tiling, xla
from jax_cudnn._norm.formula import Backward, Forward, formulas, sums_like
from jax_cudnn._norm.problem import Constants, Inputs, Problem


def _reference(problem: Problem, constants: Constants, inputs: Inputs, indices: None) -> Array:
    return xla.normalize(problem, *inputs, constants)


def _shapes(problem: Problem, constants: Constants, inputs: Inputs, indices: None) -> tuple[Shaped, Shaped]:
    return inputs.x, ShapeDtypeStruct(inputs.x.shape, numerics.accumulator(inputs.x.dtype))


def _table(problem: Problem, constants: Constants) -> Array | None:
    """`[G, C, 3]`: each channel's alpha, beta and k, if any is learned. A static alpha is in `problem.scale`."""
    if not (learned := jax.tree.leaves(constants)):
        return None
    shape, dtype = (len(learned[0]), problem.example[problem.channel_axis - 1]), learned[0].dtype
    column = lambda array, static: jnp.full(shape, static if array is None else array.reshape(len(array), -1), dtype)
    return jnp.stack(list(map(column, constants, (1, problem.beta, problem.k))), -1)


def _as_one_batch(problem: Problem, arrays: Inputs) -> Inputs:
    """Learned constants come with an axis of groups."""
    return jax.tree.map(lambda a: a.reshape(-1, *problem.example), arrays)


def _plan(problem: Problem, x: Array, table: Array | None) -> tiled.Plan | by_axis.Plan:
    tiles = tiling.plan(problem, x.shape, x.dtype.itemsize, cuda.target(), 1 if table is None else len(table))
    return tiled.Plan(problem, tiles) if tiles else by_axis.Plan(problem)


def _forward(
    problem: Problem, constants: Constants, inputs: Inputs, indices: None, save: bool
) -> tuple[Array, Array | None]:
    (x, means), table = _as_one_batch(problem, inputs), _table(problem, constants)
    io = Forward(x, means, y=Output.like(x), squares=sums_like(x) if save else None)
    written = _plan(problem, x, table).forward(formulas(problem, x, table), io)
    return written[io.y], written[io.squares]


def _backward(
    problem: Problem, constants: Constants, inputs: Inputs, indices: None, squares: Array, dy: Array
) -> tuple[Constants, Inputs]:
    (x, means), table = _as_one_batch(problem, inputs), _table(problem, constants)
    plan = _plan(problem, x, table)
    io = Backward(x, means, squares, dy, dx=Output.like(x), dmeans=None if means is None else Output.like(x))
    if table is not None:
        shape = plan.term_shape(x.shape)
        io = io._replace(terms=Output((3, *shape), table.dtype), term_count=np.int64(math.prod(shape)))
    written = plan.backward(formulas(problem, x, table), io)
    d_constants = constants if table is None else _gradients(problem, constants, table, written[io.terms])
    return d_constants, Inputs(written[io.dx], written[io.dmeans])


def _gradients(problem: Problem, constants: Constants, table: Array, terms: Array) -> Constants:
    """Sums the `Terms` of kernels/formula.cuh, and adds the factors that those leave out."""
    sums, beta = terms.reshape(3, len(table), -1, *terms.shape[2:]).sum((2, 4)), table[..., 1]
    by_channel = Constants(alpha=-beta * problem.scale * sums[0], beta=-math.log(2) * sums[1], k=-beta * sums[2])
    like = lambda array, gradient: None if array is None else gradient.sum(1) if array.ndim == 1 else gradient
    return Constants(*map(like, constants, by_channel))


_normalize = Differentiable(
    "norm",
    reference=_reference,
    shapes=_shapes,
    forward=_forward,
    backward=_backward,
)


def _run(problem: Problem, x: Array, means: Array | None, constants: Constants) -> Array:
    wide = jax.tree.map(lambda a: a.astype(numerics.accumulator(x.dtype)), constants)
    return _normalize(problem, wide, Inputs(x, means))


IMPLEMENTATION = Implementation(_run, lacks=cuda.obstacle)
