"""Recurrent weights from PyTorch, Flax and Keras, and CTC with Optax's arguments. It needs none of those libraries."""

import importlib.util
import sys
from collections.abc import Collection, Iterator, Mapping, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.typing import ArrayLike

from jax_cudnn import CellWeights, ctc_loss
from jax_cudnn._core import checks
from jax_cudnn._layers import names

__all__ = ["from_flax", "from_keras", "from_torch", "optax_ctc_loss", "to_params", "to_torch"]


def from_torch(state_dict: Mapping[str, Any], prefix: str | None = None) -> list[CellWeights]:
    """Reads the weights of a ``torch.nn.LSTM``, ``GRU`` or ``RNN``, or the parameters of one of our Flax layers.

    Args:
      state_dict: Maps keys such as ``weight_ih_l0`` to tensors or arrays, which are copied and keep their dtype.
      prefix: The module's place in a larger model, such as ``"encoder.lstm."``; keys outside it are ignored. It is
        needed only where there are several recurrent modules.

    Returns:
      One ``CellWeights`` for each layer and direction.
    """
    if not isinstance(state_dict, Mapping):
        raise TypeError(f"from_torch: state_dict is a {type(state_dict).__name__}; expected module.state_dict()")
    matches = [match for key in state_dict if (match := names.PATTERN.fullmatch(str(key)))]
    prefix = _choose_prefix(sorted({match["prefix"] for match in matches}), prefix, list(state_dict))
    own = [match for match in matches if match["prefix"] == prefix]
    layers, bidirectional = 1 + max(int(match["layer"]) for match in own), any(match["reverse"] for match in own)
    stems = {"weight_ih", "weight_hh", *(match["stem"] for match in own)}
    stems |= {"bias_ih", "bias_hh"} if stems & {"bias_ih", "bias_hh"} else set()
    keys = [name for cell in names.of_stack(layers, bidirectional) for name in cell if name.startswith(tuple(stems))]
    given = [k for k in map(str, state_dict) if k.startswith(prefix) and k != "rngs"]  # That is NNX's dropout stream.
    _check_keys("from_torch", given, [prefix + k for k in keys])
    params = {key: _array("from_torch", prefix + key, state_dict[prefix + key]) for key in keys}
    return names.unflatten(params, layers, bidirectional)


def _choose_prefix(found: list[str], prefix: str | None, keys: list[str]) -> str:
    if not found:
        raise ValueError(f"from_torch: state_dict has no key like 'weight_ih_l0'; its first keys are {keys[:8]}")
    fitting = found if prefix is None else [p for p in found if p in (prefix, prefix + ".")]
    if len(fitting) != 1:
        raise ValueError(f"from_torch: prefix is {prefix!r}; expected one of {found}, where recurrent weights are")
    return fitting[0]


def to_params(weights: Sequence[CellWeights], bidirectional: bool = False) -> dict[str, Array]:
    """The parameter tree of our Flax layers: JAX arrays under PyTorch's keys.

    A layer has all its biases or none, so if there is any, the missing ones become zeros.
    """
    if not isinstance(weights, Sequence) or not all(isinstance(cell, CellWeights) for cell in weights):
        raise TypeError(f"weights is a {type(weights).__name__}; expected a sequence of CellWeights")
    if not weights or len(weights) % (1 + bidirectional):
        expected = "two for each layer, as bidirectional is set" if bidirectional else "at least one"
        raise ValueError(f"weights holds {len(weights)} CellWeights; expected {expected}")
    directions = 1 + bidirectional
    for i, cell in enumerate(weights):
        inputs = weights[0].w_ih.shape[1] if i < directions else directions * weights[0].w_hh.shape[1]
        if cell.w_ih.shape[1] != inputs:
            raise ValueError(
                f"weights[{i}].w_ih has shape {cell.w_ih.shape}; expected {inputs} input features. "
                f"Is bidirectional={bidirectional} right?"
            )
    if any(cell.b_ih is not None or cell.b_hh is not None for cell in weights):
        fill = lambda cell, bias: jnp.zeros_like(cell.w_hh[:, 0]) if bias is None else bias
        weights = [cell._replace(b_ih=fill(cell, cell.b_ih), b_hh=fill(cell, cell.b_hh)) for cell in weights]
    return {name: jnp.asarray(value) for name, value in names.flatten(weights, bidirectional).items()}


def to_torch(weights: Sequence[CellWeights], bidirectional: bool = False, prefix: str = "") -> dict[str, Any]:
    """A ``state_dict`` for ``torch.nn.LSTM``, ``GRU`` or ``RNN``, with ``prefix`` before each key.

    It holds CPU tensors, or NumPy arrays where PyTorch is not installed. Biases are as in ``to_params``.
    """
    arrays = {prefix + name: np.array(value) for name, value in to_params(weights, bidirectional).items()}
    if importlib.util.find_spec("torch") is None:
        return arrays
    torch = importlib.import_module("torch")
    through_bits = lambda a: torch.from_numpy(a.view(np.int16)).view(torch.bfloat16)
    return {key: through_bits(a) if a.dtype == jnp.bfloat16 else torch.from_numpy(a) for key, a in arrays.items()}


# For each Flax cell: its dense layers on x and on h, in our order of gates, and those of them that have a bias.
_FLAX_CELLS = [
    ("ii if ig io", "hi hf hg ho", "hi hf hg ho"),  # Linen's LSTMCell and OptimizedLSTMCell
    ("ii if_ ig io", "hi hf hg ho", "hi hf hg ho"),  # NNX's LSTMCell
    ("ir iz in", "hr hz hn", "ir iz in hn"),  # Linen's GRUCell
    ("i", "h", "i"),  # Linen's SimpleCell
    ("dense_i", "dense_h", "dense_i"),  # NNX's GRUCell and SimpleCell
    ("dense_i", "dense_h", "dense_h"),  # NNX's OptimizedLSTMCell
]


def from_flax(params: Any) -> CellWeights:
    """Reads one Flax ``LSTMCell``, ``OptimizedLSTMCell``, ``GRUCell`` or ``SimpleCell``.

    Flax's LSTM state is ``(c, h)``, and ours is ``(h, c)``.

    Args:
      params: A Linen cell's parameters, or an NNX cell or its state; levels with one key, such as ``"params"`` and
        ``"cell"``, are skipped. Parameters do not show a changed ``gate_fn``, ``activation_fn`` or ``residual``, so
        only an NNX cell itself is checked for those.
    """
    if (nnx := sys.modules.get("flax.nnx")) and isinstance(params, nnx.Module):
        _check_flax_options(getattr(params, "cell", params))
        params = nnx.state(params, nnx.Param)
    if not isinstance(params, Mapping):
        raise TypeError(f"from_flax: params is a {type(params).__name__}; expected a cell's parameters, or an NNX cell")
    leaves = dict(_flax_leaves(params))
    while leaves and len({path[0] for path in leaves}) == 1 and min(map(len, leaves)) > 2:
        leaves = {path[1:]: leaf for path, leaf in leaves.items()}
    given = {"/".join(path): leaf for path, leaf in leaves.items()}
    keys = lambda cell: [f"{d}/{kind}" for kind, part in zip(("kernel", "kernel", "bias"), cell) for d in part.split()]
    cell = min(_FLAX_CELLS, key=lambda cell: len(set(keys(cell)) ^ set(given)))
    _check_keys("from_flax", given, keys(cell), "; expected one LSTMCell, OptimizedLSTMCell, GRUCell or SimpleCell")
    arrays = {key: _array("from_flax", key, leaf) for key, leaf in given.items()}

    def join(layers: list[str]) -> tuple[Array, Array | None]:
        kernels = [arrays[f"{layer}/kernel"] for layer in layers]
        biases = [arrays.get(f"{layer}/bias") for layer in layers]
        weight = jnp.concatenate([kernel.T for kernel in kernels])
        if all(bias is None for bias in biases):
            return weight, None
        return weight, jnp.concatenate([jnp.zeros_like(k[0]) if b is None else b for k, b in zip(kernels, biases)])

    (w_ih, b_ih), (w_hh, b_hh) = join(cell[0].split()), join(cell[1].split())
    return CellWeights(w_ih, w_hh, b_ih, b_hh)


def _flax_leaves(tree: Mapping[Any, Any]) -> Iterator[tuple[tuple[str, ...], Any]]:
    for key, value in tree.items():
        if isinstance(value, Mapping):
            if key != "rngs":
                yield from (((str(key), *path), leaf) for path, leaf in _flax_leaves(value))
        else:  # An NNX variable or a Linen box is a tree of one array.
            yield from (((str(key),), leaf) for leaf in jax.tree.leaves(value))


def _check_flax_options(cell: Any) -> None:
    activations = (jnp.tanh, jax.nn.relu) if hasattr(cell, "residual") else (jnp.tanh,)
    allowed: dict[str, Any] = {"gate_fn": (jax.nn.sigmoid,), "activation_fn": activations, "residual": (False,)}
    for option, values in allowed.items():
        if (value := getattr(cell, option, values[0])) not in values:
            shown, *expected = (getattr(v, "__name__", str(v)) for v in (value, *values))
            raise ValueError(f"from_flax: {type(cell).__name__} has {option}={shown}; expected {' or '.join(expected)}")


def from_keras(weights: Sequence[Any], cell: str) -> CellWeights:
    """Reads a Keras ``LSTM``, ``GRU`` or ``SimpleRNN`` that has the default activations.

    Args:
      weights: ``layer.get_weights()``. For a ``Bidirectional``, read its ``forward_layer`` and ``backward_layer``.
      cell: ``"lstm"``, ``"gru"`` or ``"rnn"``. A GRU needs ``reset_after=True``, which only a bias can show.
    """
    if cell not in ("lstm", "gru", "rnn"):
        raise ValueError(f"from_keras: cell is {cell!r}; expected 'lstm', 'gru' or 'rnn'")
    if not isinstance(weights, Sequence):
        raise TypeError(f"from_keras: weights is a {type(weights).__name__}; expected layer.get_weights()")
    if len(weights) not in (2, 3):
        raise ValueError(
            f"from_keras: weights holds {len(weights)} arrays; expected kernel, recurrent_kernel and perhaps bias. "
            "For a Bidirectional, read its forward_layer and backward_layer one by one"
        )
    roles = ("kernel", "recurrent_kernel", "bias")
    arrays = [_array("from_keras", role, value) for role, value in zip(roles, weights)]
    for role, matrix in zip(roles, arrays[:2]):
        checks.rank("from_keras", role, matrix, 2, "[inputs, outputs]")
    hidden = len(arrays[1])
    width = {"lstm": 4, "gru": 3, "rnn": 1}[cell] * hidden
    shapes = (len(arrays[0]), width), (hidden, width), (2, width) if cell == "gru" else (width,)
    for role, array, shape in zip(roles, arrays, shapes):
        hint = "; a GRU with reset_after=False is a different cell" if cell == "gru" and array.ndim == 1 else ""
        checks.shape("from_keras", role, array, shape, f"its shape for {cell!r} with {hidden} units", hint)
    if cell == "gru":  # Keras orders the gates z, r, n.
        arrays = [a[..., np.arange(width).reshape(3, hidden)[[1, 0, 2]].ravel()] for a in arrays]
    biases = [row for bias in arrays[2:] for row in bias.reshape(-1, width)]
    return CellWeights(arrays[0].T, arrays[1].T, *biases)


def optax_ctc_loss(
    logits: ArrayLike,
    logit_paddings: ArrayLike,
    labels: ArrayLike,
    label_paddings: ArrayLike,
    *,
    blank_id: int = 0,
    log_epsilon: float | None = None,
    implementation: str | None = None,
) -> Array:
    """``jax_cudnn.ctc_loss`` with the arguments of ``optax.ctc_loss``.

    A row with no alignment costs ``inf`` and has a zero gradient, so ``log_epsilon`` is not used. As in Optax, padded
    frames may lie anywhere and padded labels come last. Moving such frames to the end costs a copy of ``logits``,
    which ``ctc_loss`` with lengths avoids.
    """
    op = "optax_ctc_loss"
    scores, tokens = checks.floats(op, "logits", logits), checks.integers(op, "labels", labels)
    checks.rank(op, "logits", scores, 3, "[B, T, V]")
    checks.rank(op, "labels", tokens, 2, "[B, L]")
    skipped = checks.array(op, "logit_paddings", logit_paddings) != 0
    unused = checks.array(op, "label_paddings", label_paddings) != 0
    checks.shape(op, "logit_paddings", skipped, scores.shape[:2], "[B, T]")
    checks.shape(op, "label_paddings", unused, tokens.shape, "[B, L]")
    order = jnp.argsort(skipped, axis=1, stable=True)
    return ctc_loss(
        jnp.take_along_axis(scores, order[..., None], 1, mode="promise_in_bounds"),
        tokens,
        logit_lengths=(~skipped).sum(1),
        label_lengths=(~unused).sum(1),
        blank=blank_id,
        implementation=implementation,
    )


def _check_keys(op: str, given: Collection[str], expected: Collection[str], hint: str = "") -> None:
    faults = {"missing": [k for k in expected if k not in given], "unknown": [k for k in given if k not in expected]}
    if any(faults.values()):
        raise ValueError(
            f"{op}: " + " and ".join(f"{kind} keys {keys}" for kind, keys in faults.items() if keys) + hint
        )


def _array(op: str, name: str, value: Any) -> Array:
    """Copies a tensor or an array of floats."""
    if hasattr(value, "detach"):  # NumPy cannot read a tensor that is bfloat16, on a GPU, or in a graph.
        tensor = value.detach().cpu()
        value = tensor.float().numpy().astype(jnp.bfloat16) if "bfloat16" in str(tensor.dtype) else tensor.numpy()
    elif hasattr(value, "get_value"):  # An NNX variable.
        value = value[...]
    elif hasattr(value, "unbox"):  # A Linen parameter with metadata.
        value = value.unbox()
    return jnp.asarray(checks.floats(op, name, value).copy())
