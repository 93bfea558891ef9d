"""Flax's recurrent cells."""

import re
import sys
import warnings
from collections.abc import Iterator, Mapping
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array

from jax_cudnn import CellWeights
from jax_cudnn._core import checks
from jax_cudnn.interop._reading import check_keys, read_array


class _Cell(NamedTuple):
    """The names of a Flax cell's dense layers, in our order of gates."""

    on_x: list[str]
    on_h: list[str]
    biased: list[str]

    @property
    def keys(self) -> list[str]:
        return [f"{name}/kernel" for name in self.on_x + self.on_h] + [f"{name}/bias" for name in self.biased]


_LSTM_ON_H = ["hi", "hf", "hg", "ho"]
_CELLS = [
    _Cell(["ii", "if", "ig", "io"], _LSTM_ON_H, biased=_LSTM_ON_H),  # Linen's LSTMCell and OptimizedLSTMCell
    _Cell(["ii", "if_", "ig", "io"], _LSTM_ON_H, biased=_LSTM_ON_H),  # NNX's LSTMCell
    _Cell(["ir", "iz", "in"], ["hr", "hz", "hn"], biased=["ir", "iz", "in", "hn"]),  # Linen's GRUCell
    _Cell(["i"], ["h"], biased=["i"]),  # Linen's SimpleCell
    _Cell(["dense_i"], ["dense_h"], biased=["dense_i"]),  # NNX's GRUCell and SimpleCell
    _Cell(["dense_i"], ["dense_h"], biased=["dense_h"]),  # NNX's OptimizedLSTMCell
]


def from_flax(params: object) -> CellWeights:
    """Reads one Flax ``LSTMCell``, ``OptimizedLSTMCell``, ``GRUCell`` or ``SimpleCell``.

    Leading axes, as in a checkpoint of many seeds, are kept. Flax's LSTM state is ``(c, h)``, and ours is ``(h, c)``.

    Args:
      params: A Linen cell's parameters, or an NNX cell or its state, nested or flat; levels with one key, such as
        ``"params"`` and ``"cell"``, are skipped. Parameters do not show ``gate_fn``, ``activation_fn``, ``residual``,
        ``reverse`` or ``time_major``, so only an NNX module itself is checked for those. It gets a warning if the call
        must be told of its ``relu``, ``reverse`` or ``time_major``.
    """
    nnx = sys.modules.get("flax.nnx")
    if nnx and isinstance(params, nnx.Module):
        for _, node in nnx.iter_graph(params):
            if isinstance(node, nnx.RNNCellBase):
                _check_options(node)
                if getattr(node, "activation_fn", None) is jax.nn.relu:
                    _warn("this cell uses relu; pass activation='relu' to jax_cudnn.rnn")
            if isinstance(node, nnx.RNN) and node.reverse:
                order = "" if node.keep_order else ", and reverse each row's real outputs, as it has keep_order=False"
                _warn(f"this RNN has reverse=True; pass that to the call too{order}")
            if isinstance(node, nnx.RNN) and node.time_major:
                _warn("this RNN has time_major=True; pass that to the call too")
        params = nnx.state(params, nnx.Param)
    elif nnx and isinstance(params, nnx.FlatState):
        params = dict(params)
    if not isinstance(params, Mapping):
        raise TypeError(f"from_flax: params is a {type(params).__name__}; expected a cell's parameters, or an NNX cell")
    # A variable that was restored with no target is one more level, "value".
    leaves = {p[:-1] if p[1:] and p[-1] == "value" else p: leaf for p, leaf in _leaves(params) if "rngs" not in p}
    while leaves and len({path[0] for path in leaves}) == 1 and min(map(len, leaves)) > 2:
        leaves = {path[1:]: leaf for path, leaf in leaves.items()}
    given = {"/".join(path): leaf for path, leaf in leaves.items()}
    cell = min(_CELLS, key=lambda cell: len(set(cell.keys) ^ set(given)))
    missing, unknown = [key for key in cell.keys if key not in given], [key for key in given if key not in cell.keys]
    hint = "; expected one LSTMCell, OptimizedLSTMCell, GRUCell or SimpleCell"
    if subtrees := sorted({path[0] for path in leaves if len(path) > 2}):
        hint += f". Pass each cell's own part of the tree, which has {subtrees}"
    if any("weight_ih_l0" in path for path in leaves):
        hint += ". These are PyTorch's keys, which our own layers have too; use from_torch"
    check_keys("from_flax", missing=missing, unknown=unknown, hint=hint)
    arrays = {key: read_array("from_flax", key, leaf) for key, leaf in given.items()}
    _check_shapes(arrays, cell.on_x, cell.on_h)
    (w_ih, b_ih), (w_hh, b_hh) = _join(arrays, cell.on_x), _join(arrays, cell.on_h)
    return CellWeights(w_ih, w_hh, b_ih, b_hh)


def _warn(message: str) -> None:
    warnings.warn(f"from_flax: {message}", stacklevel=3)


def _leaves(tree: Mapping[object, object]) -> Iterator[tuple[tuple[str, ...], object]]:
    """The keys of a flat tree are tuples, or are joined with slashes or dots."""
    for key, value in tree.items():
        levels = tuple(map(str, key) if isinstance(key, tuple) else re.split("[/.]", str(key)))
        if isinstance(value, Mapping):
            yield from ((levels + path, leaf) for path, leaf in _leaves(value))
        else:  # An NNX variable or a Linen box is a tree of one array.
            yield from ((levels, leaf) for leaf in jax.tree.leaves(value))


def _check_shapes(arrays: Mapping[str, Array], on_x: list[str], on_h: list[str]) -> None:
    for key in f"{on_x[0]}/kernel", f"{on_h[0]}/kernel":
        if arrays[key].ndim < 2:
            raise ValueError(f"from_flax: {key} has shape {arrays[key].shape}; expected [..., inputs, outputs]")
    *leading, inputs, outputs = arrays[f"{on_x[0]}/kernel"].shape
    hidden = arrays[f"{on_h[0]}/kernel"].shape[-2]
    for key, array in arrays.items():
        layer, kind = key.split("/")
        rows = () if kind == "bias" else (inputs if layer in on_x else hidden,)
        checks.shape("from_flax", key, array, (*leading, *rows, outputs), f"the shape that fits {on_x[0]}/kernel")


def _join(arrays: Mapping[str, Array], layers: list[str]) -> tuple[Array, Array | None]:
    """The dense layers as one matrix and one bias."""
    matrices = [arrays[f"{layer}/kernel"].mT for layer in layers]
    biases = [arrays.get(f"{layer}/bias") for layer in layers]
    weight = jnp.concatenate(matrices, -2)
    if all(bias is None for bias in biases):
        return weight, None
    return weight, jnp.concatenate(
        [jnp.zeros_like(m[..., 0]) if b is None else b for m, b in zip(matrices, biases)], -1
    )


def _check_options(cell: object) -> None:
    activations = (jnp.tanh, jax.nn.relu) if hasattr(cell, "residual") else (jnp.tanh,)
    allowed: dict[str, tuple[object, ...]] = {
        "gate_fn": (jax.nn.sigmoid,),
        "activation_fn": activations,
        "residual": (False,),
    }
    for option, values in allowed.items():
        if (value := getattr(cell, option, values[0])) not in values:
            shown, *expected = (getattr(v, "__name__", str(v)) for v in (value, *values))
            raise ValueError(f"from_flax: {type(cell).__name__} has {option}={shown}; expected {' or '.join(expected)}")
