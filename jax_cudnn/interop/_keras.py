"""Keras's recurrent layers, and their arrays."""

import warnings
from collections.abc import Sequence
from typing import Any

import numpy as np

from jax_cudnn import CellWeights
from jax_cudnn._core import checks
from jax_cudnn.interop._reading import check_directions, read_array

_GATES = {"lstm": 4, "gru": 3, "rnn": 1}
_CELLS = {"LSTMCell": "lstm", "GRUCell": "gru", "SimpleRNNCell": "rnn"}
_LAYERS = {"LSTM", "GRU", "SimpleRNN", "RNN", "Bidirectional", *_CELLS}
# The values of each cell's options that our functions compute.
_OPTIONS: dict[str, dict[str, tuple[object, ...]]] = {
    "lstm": {"activation": ("tanh",), "recurrent_activation": ("sigmoid",)},
    "gru": {"activation": ("tanh",), "recurrent_activation": ("sigmoid",), "reset_after": (True,)},
    "rnn": {"activation": ("tanh", "relu")},
}
_KEEP_IN_KERAS = "To speed such a layer up, keep it in Keras's JAX backend, and use jax_cudnn.fuse_scans"
_REWRITE = "Load their HDF5 file into a tf.keras 2 model, which converts them, and read that layer"
_SEVERAL = "a Bidirectional, or of several layers. Pass each layer itself, or each direction's part of the list"
_KERAS_1 = f"Keras 1, which kept each gate apart and had hard_sigmoid gates. {_REWRITE}"
_TENSORFLOW_1 = "a TensorFlow 1 cell (tf.nn.rnn_cell), which stacks both kernels in one and has its own order of gates"
# Lists of arrays that are not one layer of today's Keras, by the rank of each array.
_OTHER_FORMS = {
    **dict.fromkeys([(2, 1), (2, 1) * 2, (2, 1, 2), (2, 1, 1, 1, 1), (2, 1, 1, 1, 1, 2)], _TENSORFLOW_1),
    (2, 2, 1, 1, 1, 1): "a PeepholeLSTMCell, and our LSTM has no peepholes",
}


def from_keras(weights: object, cell: str | None = None, *, bidirectional: bool | None = None) -> Any:
    """Reads a Keras ``LSTM``, ``GRU`` or ``SimpleRNN``, one of their cells, or a ``Bidirectional``.

    Args:
      weights: The layer, whose options are then checked, or ``layer.get_weights()``. Arrays do not show activations,
        and only a bias shows that a GRU has ``reset_after=True``.
      cell: ``"lstm"``, ``"gru"`` or ``"rnn"``. It is needed only with arrays.
      bidirectional: What the layer is expected to be. If ``None``, a ``Bidirectional`` whose shapes also fit a stack
        gets a warning.

    Returns:
      One ``CellWeights``; for a ``Bidirectional``, a list of the forward and the backward one.
    """
    is_layer = hasattr(weights, "get_weights")
    if cell not in tuple(_GATES) and not (is_layer and cell is None):
        raise ValueError(f"from_keras: cell is {cell!r}; expected 'lstm', 'gru' or 'rnn'")
    directions = _read_layer(weights, cell) if is_layer else [_read_arrays(weights, str(cell))]
    check_directions("from_keras", directions, len(directions) == 2, bidirectional)
    return directions if len(directions) == 2 else directions[0]


def _read_layer(layer: Any, stated: str | None) -> list[CellWeights]:
    """One `CellWeights` for each direction."""
    directions = [layer]
    if _keras_class(layer) == "Bidirectional":
        directions = [layer.forward_layer, layer.backward_layer]
        if layer.merge_mode != "concat":
            raise ValueError(
                f"from_keras: Bidirectional has merge_mode={layer.merge_mode!r}; expected 'concat'. Read the "
                "get_weights() of its forward_layer and backward_layer, and merge the two halves of y yourself. "
                + _KEEP_IN_KERAS
            )
    cells = [_cell_of(direction) for direction in directions]
    kinds = [_CELLS[_keras_class(cell)] for cell in cells]
    if stated not in (None, kinds[0]):
        raise ValueError(f"from_keras: cell is {stated!r}; expected {kinds[0]!r} or None for a {type(layer).__name__}")
    for cell, kind in zip(cells, kinds):
        _check_options(cell, kind)
    if getattr(directions[0], "go_backwards", False):
        raise ValueError(
            f"from_keras: {type(directions[0]).__name__} has go_backwards=True; expected False. Read its "
            f"get_weights(), call with reverse=True, and flip y in time for Keras's order. {_KEEP_IN_KERAS}"
        )
    forms = [(kind, cell.units, _option(cell, "activation")) for cell, kind in zip(cells, kinds)]
    if forms[0] != forms[-1]:
        raise ValueError(
            f"from_keras: the cell, units and activation of backward_layer are {forms[-1]}; expected forward_layer's, "
            f"{forms[0]}. {_KEEP_IN_KERAS}"
        )
    if not all(cell.built for cell in cells):
        raise ValueError(f"from_keras: the {type(layer).__name__} has no weights yet; call or build it first")
    if _option(cells[0], "activation") == "relu":
        warnings.warn("from_keras: this layer has activation='relu'; pass that to jax_cudnn.rnn too", stacklevel=3)
    return [_read_arrays(cell.get_weights(), kind) for cell, kind in zip(cells, kinds)]


def _cell_of(layer: Any) -> Any:
    cell = layer if _keras_class(layer) in _CELLS else layer.cell
    if hasattr(cell, "cells"):
        raise ValueError("from_keras: the layer holds StackedRNNCells; expected one cell. Read each of its cell.cells")
    return cell


def _keras_class(layer: object) -> str:
    """The name of the Keras class whose arithmetic the layer has. A subclass that changes it is refused."""
    for cls in type(layer).__mro__:
        if "keras" in cls.__module__ and cls.__name__ in _LAYERS and ".layers." in cls.__module__:
            return cls.__name__
        if {"call", "inner_loop"} & set(vars(cls)):
            break
    hint = "Pass each recurrent one of its layers" if hasattr(layer, "layers") else _KEEP_IN_KERAS
    raise TypeError(
        f"from_keras: found a {type(layer).__name__}; expected Keras's own LSTM, GRU or SimpleRNN, one of their "
        f"cells, or a Bidirectional. {hint}"
    )


def _option(cell: object, name: str) -> object:
    value = getattr(cell, name)
    return getattr(value, "__name__", value)


def _check_options(cell: object, kind: str) -> None:
    for name, allowed in _OPTIONS[kind].items():
        if (value := _option(cell, name)) not in allowed:
            raise ValueError(
                f"from_keras: {type(cell).__name__} has {name}={value!r}; expected {' or '.join(map(repr, allowed))}. "
                + _KEEP_IN_KERAS
            )


def _read_arrays(weights: object, cell: str) -> CellWeights:
    if not isinstance(weights, Sequence):
        raise TypeError(f"from_keras: weights is a {type(weights).__name__}; expected a layer, or its get_weights()")
    form = _other_form(list(map(np.shape, weights)), cell)
    if form or len(weights) not in (2, 3):
        raise ValueError(
            f"from_keras: weights holds {len(weights)} arrays; expected kernel, recurrent_kernel and perhaps bias"
            + (f". They look like those of {form}" if form else "")
        )
    roles = ("kernel", "recurrent_kernel", "bias")
    arrays = [read_array("from_keras", role, value) for role, value in zip(roles, weights)]
    for role, matrix in zip(roles, arrays[:2]):
        checks.rank("from_keras", role, matrix, 2, "[inputs, outputs]")
    hidden = len(arrays[1])
    width = _GATES[cell] * hidden
    shapes = (len(arrays[0]), width), (hidden, width), (2, width) if cell == "gru" else (width,)
    for role, array, shape in zip(roles, arrays, shapes):
        hint = _bias_hint(cell, array.shape, width)
        checks.shape("from_keras", role, array, shape, f"its shape for {cell!r} with {hidden} units", hint)
    if cell == "gru":  # Keras orders the gates z, r, n.
        arrays = [a[..., np.arange(width).reshape(3, hidden)[[1, 0, 2]].ravel()] for a in arrays]
    biases = [row for bias in arrays[2:] for row in bias.reshape(-1, width)]
    return CellWeights(arrays[0].T, arrays[1].T, *biases)


def _other_form(shapes: list[tuple[int, ...]], cell: str) -> str | None:
    """Names what has arrays of these shapes, unless that is one layer of today's Keras."""
    ranks = tuple(map(len, shapes))
    for layer in (2, 2, 1), (2, 2, 2), (2, 2):
        count = len(ranks) // len(layer)
        if count > 1 and ranks == layer * count:
            has_gates_apart = count > 2 and cell != "rnn" and shapes[1][0] == shapes[1][1]
            return _KERAS_1 if has_gates_apart else _SEVERAL
    return _OTHER_FORMS.get(ranks)


def _bias_hint(cell: str, shape: tuple[int, ...], width: int) -> str:
    """Names the form that has a bias of this shape."""
    if cell != "rnn" and shape == (2 * width,):
        return (
            f". These are the arrays of a CuDNN{cell.upper()}, whose kernels are laid out differently too. {_REWRITE}"
        )
    if cell == "gru" and shape == (width,):
        return f". This is a GRU with reset_after=False, once Keras's default, and a different cell. {_KEEP_IN_KERAS}"
    return ""
