"""Checks of the window and of the formula's constants."""

import math
import numbers
from collections.abc import Mapping, Sequence
from typing import Any

import jax.numpy as jnp
import numpy as np

from jax_cudnn._core import checks
from jax_cudnn._core.types import Checked
from jax_cudnn._norm.problem import Window

DEFAULT_SIZE = 5


def box(operation: str, size: object) -> Window:
    return Window(checks.static_int(operation, "size", size, minimum=1))


def windows(operation: str, size: object, window: object, rank: int) -> tuple[Window, ...]:
    """The window of each of `rank` spatial axes."""
    if window is None:
        sizes = _per_axis(operation, "size", size, rank) if isinstance(size, list | tuple) else [size] * rank
        return tuple(box(operation, n) for n in sizes)
    if not isinstance(size, numbers.Integral) or size != DEFAULT_SIZE:
        raise ValueError(f"{operation}: size is {size!r}, and window is given too; expected only one of them")
    if isinstance(window, list | tuple) and any(isinstance(w, list | tuple) or getattr(w, "ndim", 0) for w in window):
        each = _per_axis(operation, "window", window, rank)
        return tuple(_weights(operation, f"window[{axis}]", weights) for axis, weights in enumerate(each))
    return (_weights(operation, "window", window),) * rank


def _per_axis(operation: str, name: str, values: Sequence[object], rank: int) -> Sequence[object]:
    if len(values) != rank:
        raise ValueError(f"{operation}: {name} has {len(values)} entries; expected {rank}, one for each spatial axis")
    return values


def _weights(operation: str, name: str, value: object) -> Window:
    if (weights := checks.concrete(_real(operation, name, value))) is None:
        raise TypeError(f"{operation}: {name} is traced; expected static weights, such as a NumPy array")
    if weights.ndim != 1:
        raise ValueError(
            f"{operation}: {name} has shape {weights.shape}; expected 1-D weights, or a tuple with those of each axis"
        )
    weights = weights.astype(np.float64)
    for i in np.flatnonzero(~np.isfinite(weights) | (weights < 0))[:1]:
        raise ValueError(f"{operation}: {name}[{i}] is {weights[i]}; expected a finite weight of at least 0")
    if not weights.any():
        raise ValueError(f"{operation}: {name} has no weight above 0; expected at least one")
    checks.in_range(operation, f"the sum of {name}", sum(weights.tolist()), np.float64)
    is_box = (weights == weights[0]).all()
    return Window(len(weights), math.fsum(weights), None if is_box else tuple((weights / weights.mean()).tolist()))


def constants(operation: str, given: Mapping[str, object], channels: int) -> tuple[dict[str, float], dict[str, Any]]:
    """Parts `alpha`, `beta` and `k` into numbers and arrays, and checks the values that are not traced."""
    static, arrays, known = {}, {}, {}
    for name, value in given.items():
        if value is None or isinstance(value, numbers.Number | str):
            static[name] = checks.static_float(operation, name, value)
            known[name] = np.asarray(static[name])
            continue
        arrays[name] = array = _real(operation, name, value)
        if array.shape not in ((), (channels,)):
            raise ValueError(f"{operation}: {name} has shape {array.shape}; expected a scalar or [C] = ({channels},)")
        if (values := checks.concrete(array)) is not None:
            known[name] = values.astype(np.float64)
    _check_values(operation, known)
    if static.get("beta") == 0:  # The power is then 1 for any base, but its logarithm needs one above 0.
        static["k"] = 1.0
        arrays.pop("k", None)
    return static, arrays


def _check_values(operation: str, known: dict[str, np.ndarray]) -> None:
    for name, values in known.items():
        for value in values[~np.isfinite(values)][:1]:
            raise ValueError(f"{operation}: {name} is {value}; expected a finite number")
        if name != "beta" and (least := values.min(initial=0)) < 0:
            raise ValueError(
                f"{operation}: {name} is {least}; expected at least 0, or the power's base could be negative"
            )
    if "alpha" in known and "k" in known and ((known["alpha"] == 0) & (known["k"] == 0)).any():
        raise ValueError(f"{operation}: k and alpha are both 0; expected one above 0, or the power's base is always 0")


def _real(operation: str, name: str, value: object) -> Checked:
    value = checks.array(operation, name, value)
    if value.dtype not in checks.FLOAT_TYPES and not jnp.issubdtype(value.dtype, jnp.integer):
        raise TypeError(f"{operation}: {name} has dtype {value.dtype}; expected floats or integers")
    return value
