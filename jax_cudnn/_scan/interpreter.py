"""What a program's kernel computes, in plain JAX."""

import functools
from collections.abc import Callable, Sequence

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jax_cudnn._scan import pointwise
from jax_cudnn._scan.program import (
    Constant,
    Fixed,
    Node,
    Operands,
    Pointwise,
    Product,
    Program,
    Reduce,
    Stream,
    members,
)

_REDUCE: dict[str, Callable[..., Array]] = {"add": jnp.sum, "mul": jnp.prod, "max": jnp.max, "min": jnp.min}
_REDUCE |= {"and": jnp.bitwise_and.reduce, "or": jnp.bitwise_or.reduce}


def run(
    program: Program, matrices: Sequence[Array], operands: Operands, length: int, reverse: bool
) -> tuple[list[Array], list[Array]]:
    """The last carries `[B, N]`, and the stored arrays `[B, T, N]`, where a total has a T of 1."""
    shape = len(operands.inits[0]), program.width

    def evaluate(node: Node, args: list[Array], inputs: Sequence[Array]) -> Array:
        match node:
            case Constant():
                return jnp.broadcast_to(node.value, shape)
            case Fixed() | Stream():
                return (inputs if isinstance(node, Stream) else operands.fixed)[node.array][:, node.index]
            case Pointwise():
                return pointwise.OPERATIONS[node.name].jax(*args, *[node.option] * (node.option is not None))
            case Reduce():
                return _reduce(node, args[0])
        assert isinstance(node, Product)
        return _product(node, args, [matrices[number] for number in node.matrices])

    def advance(carries: list[Array], inputs: Sequence[Array]) -> tuple[list[Array], list[Array]]:
        widen = lambda node, value: value.astype(pointwise.wide(node.dtype))
        values: dict[Node, Array] = {node: widen(node, value) for node, value in zip(program.updates, carries)}
        for node in program.nodes:
            if node not in values:
                values[node] = widen(node, evaluate(node, [values[operand] for operand in node.operands], inputs))
        stored = [jnp.zeros((shape[0], output.size), output.dtype) for output in program.outputs]
        for array, index, node in program.stores:
            stored[array] = _write(stored[array], index, values[node])
        return [values[new].astype(old.dtype) for old, new in program.updates.items()], stored

    first = [operands.inits[carry.array][:, carry.index] for carry in program.updates]
    last, stored = lax.scan(advance, first, [a.swapaxes(0, 1) for a in operands.streams], length, reverse)
    finals = list(operands.inits)
    for carry, value in zip(program.updates, last):
        finals[carry.array] = _write(finals[carry.array], carry.index, value)
    summed = [a.sum(0, keepdims=True) if output.is_total else a for a, output in zip(stored, program.outputs)]
    return finals, [array.swapaxes(0, 1) for array in summed]


def _write(array: Array, index: np.ndarray, value: Array) -> Array:
    return array.at[:, index[index >= 0]].set(value[:, index >= 0].astype(array.dtype))


def _reduce(node: Reduce, value: Array) -> Array:
    padding = jnp.full((len(value), 1), pointwise.identity(node.combine, value.dtype))
    return _REDUCE[node.combine](jnp.concatenate([value, padding], 1)[:, members(node.segments, node.wanted)], axis=1)


def _product(node: Product, factors: Sequence[Array], matrices: Sequence[Array]) -> Array:
    dtype = pointwise.wide(node.factor_dtype)
    joined, matrix = jnp.concatenate([a.astype(node.factor_dtype) for a in factors], 1), jnp.concatenate(matrices)

    def with_head(result: Array, head: int) -> Array:
        own = jnp.where(node.heads.reshape(1, -1) == head, joined, 0)
        product = jnp.dot(own, matrix, precision="highest" if node.is_split else None, preferred_element_type=dtype)
        return jnp.where(node.wanted[None] == head, product, result)

    return functools.reduce(with_head, range(node.head_count), jnp.zeros(factors[0].shape, dtype))
