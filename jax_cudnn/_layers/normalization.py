"""The normalization layers' call."""

from collections.abc import Callable
from typing import Any

import jax.numpy as jnp
from jax import Array


def apply(layer: Any, normalize: Callable[..., Array], *arrays: Any) -> Array:
    """Casts the arrays to the layer's dtype, and normalizes."""
    options = ("size", "alpha", "beta", "k", "channels_first", "implementation")
    cast = [a if a is None or layer.dtype is None else jnp.asarray(a, layer.dtype) for a in arrays]
    return normalize(*cast, **{option: getattr(layer, option) for option in options})
