"""The operations that only move elements, in NumPy. Run on arrays of positions, they say where each element came from.

An axis of rows has size 1 in those arrays, so the work does not grow with the batch.
"""

from collections.abc import Callable, Sequence

import numpy as np
from jax.core import ParamDict

Shape = tuple[int, ...]
# (operands, the equation's parameters, which of its results, that result's shape) -> that result
Rule = Callable[[Sequence[np.ndarray], ParamDict, int, Shape], np.ndarray]


def _reshape(operands: Sequence[np.ndarray], params: ParamDict, result: int, shape: Shape) -> np.ndarray:
    return operands[0].transpose(params["dimensions"] or range(operands[0].ndim)).reshape(shape)


def _broadcast(operands: Sequence[np.ndarray], params: ParamDict, result: int, shape: Shape) -> np.ndarray:
    kept = params["broadcast_dimensions"]
    added = tuple(axis for axis in range(len(shape)) if axis not in kept)
    return np.broadcast_to(np.expand_dims(operands[0].transpose(np.argsort(kept)), added), shape)


def _slice(operands: Sequence[np.ndarray], params: ParamDict, result: int, shape: Shape) -> np.ndarray:
    strides = params["strides"] or [1] * len(shape)
    return operands[0][tuple(map(slice, params["start_indices"], params["limit_indices"], strides))]


def _split(operands: Sequence[np.ndarray], params: ParamDict, result: int, shape: Shape) -> np.ndarray:
    return np.split(operands[0], np.cumsum(params["sizes"]), params["axis"])[result]


def _pad(operands: Sequence[np.ndarray], params: ParamDict, result: int, shape: Shape) -> np.ndarray:
    array, padding = operands
    config = params["padding_config"]
    targets = [low + np.arange(size) * (gap + 1) for size, (low, _, gap) in zip(array.shape, config)]
    inside = [(at >= 0) & (at < size) for at, size in zip(targets, shape)]
    padded = np.full(shape, padding)
    padded[np.ix_(*(at[kept] for at, kept in zip(targets, inside)))] = array[np.ix_(*inside)]
    return padded


_IDENTITIES = "copy stop_gradient name pvary sharding_constraint reshard mesh_cast optimization_barrier"
RULES: dict[str, Rule] = {
    **dict.fromkeys(_IDENTITIES.split(), lambda operands, params, result, shape: operands[result]),
    "reshape": _reshape,
    "broadcast_in_dim": _broadcast,
    "slice": _slice,
    "split": _split,
    "pad": _pad,
    "squeeze": lambda operands, params, result, shape: operands[0].reshape(shape),
    "transpose": lambda operands, params, result, shape: operands[0].transpose(params["permutation"]),
    "rev": lambda operands, params, result, shape: np.flip(operands[0], params["dimensions"]),
    "tile": lambda operands, params, result, shape: np.tile(operands[0], params["reps"]),
    "concatenate": lambda operands, params, result, shape: np.concatenate(operands, params["dimension"]),
    "stack": lambda operands, params, result, shape: np.stack(operands, params["axis"]),
    "unstack": lambda operands, params, result, shape: operands[0].take(result, params["axis"]),
}
