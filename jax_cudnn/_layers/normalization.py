"""The normalization layers' parameters and call."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any, Protocol

import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.typing import ArrayLike, DTypeLike

from jax_cudnn._core import checks, numerics

# The parameter that holds each learned constant. As logarithms, alpha and k stay above 0 under any update.
PARAMETERS = {"alpha": "log_alpha", "beta": "beta", "k": "log_k"}


class Layer(Protocol):
    """It also has those of `alpha`, `beta` and `k` that it does not learn."""

    size: int | Sequence[int]
    channels_first: bool
    dtype: DTypeLike | None
    implementation: str | None


def initial_parameters(layer: object, learn: object, constants: Mapping[str, ArrayLike]) -> dict[str, np.ndarray]:
    """The first values of the parameters that `learn` asks for, shaped like their constants."""
    title, names = type(layer).__name__, [learn] if isinstance(learn, str) else learn
    if not isinstance(names, list | tuple | set) or any(name not in PARAMETERS for name in names):
        raise ValueError(f"{title}: learn is {learn!r}; expected any of 'alpha', 'beta' and 'k'")
    parameters = {}
    for name in sorted(names):
        value, is_log = np.asarray(checks.array(title, name, constants[name]), np.float64), name != "beta"
        if value.ndim > 1 or not np.isfinite(value).all() or (is_log and (value <= 0).any()):
            expected = f"a scalar or [C], finite{' and above 0' * is_log}"
            raise ValueError(f"{title}: {name} is {value}; expected {expected}, as it is learned")
        parameters[PARAMETERS[name]] = np.log(value) if is_log else value
    return parameters


def frozen(layer: object, name: str, option: object) -> Any:
    """Makes tuples of an option's arrays and lists. NNX would take an array for state, and trace it."""
    if isinstance(option, Array | np.ndarray):
        if option.ndim > 1:  # As nested tuples, it would pass for the weights of several axes.
            raise ValueError(f"{type(layer).__name__}: {name} has shape {option.shape}; expected at most one axis")
        option = option.tolist()
    return tuple(frozen(layer, name, item) for item in option) if isinstance(option, list | tuple) else option


def apply(
    layer: Layer, normalize: Callable[..., Array], params: Mapping[str, Array], **arrays: ArrayLike | None
) -> Array:
    """Casts the arrays to the layer's dtype, and normalizes."""

    def constant(name: str) -> ArrayLike:
        if (value := params.get(PARAMETERS[name])) is None:
            return getattr(layer, name)
        return value if name == "beta" else jnp.exp(value.astype(numerics.accumulator(value.dtype)))

    options = {"size": layer.size, "channels_first": layer.channels_first, "implementation": layer.implementation}
    constants = {name: constant(name) for name in PARAMETERS}
    given = {name: checks.array(type(layer).__name__, name, a) for name, a in arrays.items() if a is not None}
    cast = {name: a if layer.dtype is None else jnp.asarray(a, layer.dtype) for name, a in given.items()}
    y = normalize(**(arrays | cast), **options, **constants)
    return y if layer.dtype is None else y.astype(layer.dtype)  # The constants keep their digits, and may widen it.
