"""PyTorch's state dicts: finding a recurrent layer's keys, and writing them."""

import importlib.util
import re
from collections.abc import Collection, Mapping, Sequence
from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np

from jax_cudnn import CellWeights
from jax_cudnn._layers import names
from jax_cudnn.interop._params import to_params
from jax_cudnn.interop._reading import check_directions, check_keys, read_array
from jax_cudnn.interop._torch_folding import UNFOLDABLE, Folder

_KEY = re.compile(
    r"(?P<prefix>.*)(?P<stem>weight_[ih]h|bias_[ih]h|weight_hr)"
    r"(?:_l(?P<layer>\d{1,4})(?P<reverse>_reverse)?)?(?P<form>[._].*)?"
)
# The levels that DataParallel, weight dropout, torch.compile, FSDP and activation checkpointing add to a key.
_WRAPPERS = {"module", "_orig_mod", "_fsdp_wrapped_module", "_checkpoint_wrapped_module"}


class _Layer(NamedTuple):
    """A recurrent module's keys, parsed. Some may lie outside its prefix, in a wrapper."""

    prefix: str
    keys: list[re.Match[str]]

    @property
    def is_cell(self) -> bool:
        return self.keys[0]["layer"] is None


def from_torch(
    state_dict: Mapping[str, object], prefix: str | None = None, *, bidirectional: bool | None = None
) -> list[CellWeights]:
    """Reads a ``torch.nn.LSTM``, ``GRU`` or ``RNN``, one of their cells, or the parameters of one of our Flax layers.

    Weight normalization, spectral normalization, pruning and weight dropout are folded into the weights that the
    module uses after ``eval()``. Any other key of the layer is an error.

    Args:
      state_dict: Maps keys such as ``weight_ih_l0`` to tensors or arrays, which are copied and keep their dtype.
      prefix: The module's place in a larger model, such as ``"encoder.lstm"``, with or without the levels that
        wrappers add (``module``, ``_orig_mod``). It is needed only where there are several recurrent modules.
      bidirectional: What the module is expected to be. If ``None``, a bidirectional one whose shapes also fit a
        stack gets a warning.

    Returns:
      One ``CellWeights`` for each layer and direction.
    """
    if not isinstance(state_dict, Mapping):
        raise TypeError(f"from_torch: state_dict is a {type(state_dict).__name__}; expected module.state_dict()")
    state_dict = {str(key): value for key, value in state_dict.items() if key != "rngs"}  # NNX's dropout stream.
    layers = _find_layers(state_dict)
    layer = _with_raw_matrices(_choose(layers, prefix, state_dict), layers, state_dict)
    depth, has_reverse = 1 + max(int(key["layer"] or 0) for key in layer.keys), any(k["reverse"] for k in layer.keys)
    stems = {"weight_ih", "weight_hh", *(key["stem"] for key in layer.keys)}
    stems |= {"bias_ih", "bias_hh"} if stems & {"bias_ih", "bias_hh"} else set()
    wanted = [name for fields in names.of_stack(depth, has_reverse) for name in fields if name.startswith(tuple(stems))]
    saved_as = {name: name.removesuffix("_l0") if layer.is_cell else name for name in wanted}

    folder = Folder(state_dict, _local_names(layer, state_dict))
    params = {name: value for name, saved in saved_as.items() if (value := folder.fold(saved)) is not None}
    missing = [layer.prefix + saved for name, saved in saved_as.items() if name not in params]
    check_keys("from_torch", missing=missing, unknown=folder.unread, hint=UNFOLDABLE if folder.unread else "")
    weights = names.unflatten(params, depth, has_reverse)
    check_directions("from_torch", weights, has_reverse, bidirectional)
    return weights


def _find_layers(keys: Collection[str]) -> list[_Layer]:
    """Groups the keys by module, and gives those that a wrapper holds to the module that they belong to."""
    groups: dict[tuple[str, bool], _Layer] = {}
    for key in filter(None, (_KEY.fullmatch(key) for key in keys if not _is_quantized(key))):
        groups.setdefault((_prefix(key), key["layer"] is None), _Layer(_prefix(key), [])).keys.append(key)
    strays = [group for group in groups.values() if _is_stray(group, groups.values())]
    layers = [group for group in groups.values() if group not in strays]
    for stray in strays:
        kin = [layer for layer in layers if layer.is_cell == stray.is_cell]
        place = _parent(stray.prefix)
        while place and not any(layer.prefix.startswith(place) for layer in kin):
            place = _parent(place[:-1])
        near = [layer for layer in kin if layer.prefix.startswith(place)]
        owners = [layer for layer in near if _unwrapped(layer.prefix) == _unwrapped(place)] or near
        if len(owners) > 1:
            raise ValueError(
                f"from_torch: {stray.keys[0].string!r} may belong to any of {[layer.prefix for layer in owners]}; "
                "expected one. Move it under its module's prefix"
            )
        if owners:
            owners[0].keys.extend(stray.keys)
        else:
            layers.append(stray)
    return layers


def _is_stray(group: _Layer, groups: Collection[_Layer]) -> bool:
    """Whether these keys are part of another module, as when weight dropout keeps the raw matrices one level up."""
    place = _parent(group.prefix)
    inner = [other for other in groups if other.is_cell == group.is_cell and _parent(other.prefix) != place]
    wraps = any(other.prefix.startswith(place) for other in inner)
    is_partial = not {"weight_ih", "weight_hh"} <= {key["stem"] for key in group.keys}
    is_raw = all(map(_is_raw, group.keys))
    return (wraps and (is_partial or is_raw)) or (is_partial and is_raw)


def _choose(layers: list[_Layer], prefix: str | None, state_dict: Mapping[str, object]) -> _Layer:
    if not layers:
        nested = [k for k, v in state_dict.items() if isinstance(v, Mapping) and any(map(_KEY.fullmatch, map(str, v)))]
        hint = f". It looks like a whole checkpoint; pass its [{nested[0]!r}]" if nested else ""
        if any(map(_is_quantized, state_dict)):
            hint = ". It looks quantized; pass the state_dict of the float model"
        raise ValueError(
            f"from_torch: state_dict has no key like 'weight_ih_l0'; its first keys are {list(state_dict)[:8]}{hint}"
        )
    if prefix is None:
        fitting = layers
    elif not isinstance(prefix, str):
        raise TypeError(f"from_torch: prefix is {prefix!r}; expected a string or None")
    else:
        places = lambda layer: {_unwrapped(_prefix(key)) for key in layer.keys}
        fitting = [layer for layer in layers if layer.prefix in (prefix, prefix + ".")]
        fitting = fitting or [layer for layer in layers if _unwrapped(prefix) in places(layer)]
    fitting = [layer for layer in fitting if not layer.is_cell] or fitting
    if len(fitting) != 1:
        found = sorted(layer.prefix for layer in layers)
        raise ValueError(f"from_torch: prefix is {prefix!r}; expected one of {found}, where recurrent weights are")
    return fitting[0]


def _with_raw_matrices(layer: _Layer, layers: list[_Layer], state_dict: Mapping[str, object]) -> _Layer:
    """Follows a module that is saved under two names to the one where weight dropout keeps its raw matrices.

    Under the other name it shows only the dropped-out copies. Nothing but their equal values ties the two together.
    """

    def own(layer: _Layer) -> dict[str, str]:
        keys = [key.string for key in layer.keys if not _is_raw(key) and _prefix(key) == layer.prefix]
        return {key.removeprefix(layer.prefix): key for key in keys}

    def is_alias(other: _Layer) -> bool:
        ours, theirs = own(layer), own(other)
        read = lambda key: read_array("from_torch", key, state_dict[key])
        is_equal = lambda name: np.array_equal(read(ours[name]), read(theirs[name]))
        return ours.keys() == theirs.keys() and all(map(is_equal, ours))

    is_wrapped = lambda layer: any(map(_is_raw, layer.keys))
    return layer if is_wrapped(layer) else next(filter(is_alias, filter(is_wrapped, layers)), layer)


def _local_names(layer: _Layer, keys: Collection[str]) -> dict[str, str]:
    """Maps what the module itself would call each of its keys to that key."""
    strays = [key for key in layer.keys if _prefix(key) != layer.prefix]
    inside = [key for key in keys if key.startswith(layer.prefix) and all(key != stray.string for stray in strays)]
    local = {key.removeprefix(layer.prefix): key for key in inside}
    for stray in strays:
        name = stray.string.removeprefix(_parent(_prefix(stray)))
        if local.setdefault(name, stray.string) != stray.string:
            raise ValueError(f"from_torch: {local[name]!r} and {stray.string!r} name one weight; expected only one")
    return local


def _prefix(key: re.Match[str]) -> str:
    return key["prefix"].removesuffix("parametrizations.")


def _is_quantized(key: str) -> bool:
    return "_all_weight_values" in key or "_packed_weight" in key


def _is_raw(key: re.Match[str]) -> bool:
    return "_raw" in (key["form"] or "")


def _parent(key: str) -> str:
    """Everything up to and including the last dot."""
    return key[: key.rfind(".") + 1]


def _unwrapped(prefix: str) -> str:
    return ".".join(level for level in prefix.split(".") if level and level not in _WRAPPERS)


def to_torch(weights: Sequence[CellWeights], bidirectional: bool = False, prefix: str = "") -> dict[str, Any]:
    """A ``state_dict`` for the ``torch.nn.LSTM``, ``GRU`` or ``RNN`` at ``prefix``, such as ``"encoder.lstm"``.

    It holds CPU tensors, or NumPy arrays where PyTorch is not installed. Biases are as in ``to_params``. A dot follows
    a prefix that does not end in a separator.
    """
    prefix += "." if prefix[-1:].isalnum() else ""
    arrays = {prefix + name: np.array(value) for name, value in to_params(weights, bidirectional).items()}
    if importlib.util.find_spec("torch") is None:
        return arrays
    torch = importlib.import_module("torch")
    through_bits = lambda a: torch.from_numpy(a.view(np.int16)).view(torch.bfloat16)
    return {key: through_bits(a) if a.dtype == jnp.bfloat16 else torch.from_numpy(a) for key, a in arrays.items()}
