"""A recurrent stack's parameter names. They are PyTorch's, and the stored format of the Flax layers."""

from collections.abc import Mapping, Sequence

from jax import Array

from jax_cudnn import CellWeights

_STEMS = ("weight_ih", "weight_hh", "bias_ih", "bias_hh", "weight_hr")  # In the order of CellWeights.


def of_stack(layers: int, bidirectional: bool) -> list[list[str]]:
    """For each layer and direction, the name of each field."""
    suffixes = ("", "_reverse") if bidirectional else ("",)
    return [[f"{stem}_l{i}{suffix}" for stem in _STEMS] for i in range(layers) for suffix in suffixes]


def flatten(weights: Sequence[CellWeights], bidirectional: bool) -> dict[str, Array]:
    """Names the fields that are not None."""
    pairs = zip(of_stack(len(weights) // (1 + bidirectional), bidirectional), weights)
    return {name: value for names, fields in pairs for name, value in zip(names, fields) if value is not None}


def unflatten(params: Mapping[str, Array], layers: int, bidirectional: bool) -> list[CellWeights]:
    """The inverse of `flatten`."""
    return [CellWeights._make(map(params.get, names)) for names in of_stack(layers, bidirectional)]
