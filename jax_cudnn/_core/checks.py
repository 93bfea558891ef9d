"""Argument checks. Each error names the operation, the argument, what was given and what was expected.

A checked array is JAX's or NumPy's. Its type is `Any`, as it then joins trees of `Array`, which it becomes in `jit`.
"""

import functools
import numbers
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.lax import PrecisionLike
from jax.typing import DTypeLike

from jax_cudnn._core import numerics
from jax_cudnn._core.types import Checked, Tree

FLOAT_TYPES = tuple(map(jnp.dtype, ("float16", "bfloat16", "float32", "float64")))


def array(operation: str, name: str, value: object) -> Any:
    """Returns a JAX array as it is and anything else as a NumPy array, whose values stay visible under `jit`."""
    value = _unboxed(value)
    if isinstance(value, Array):
        return value
    if isinstance(value, list | tuple) and any(isinstance(leaf, jax.core.Tracer) for leaf in jax.tree.leaves(value)):
        return jnp.asarray(value)
    try:
        converted = np.asarray(value)
    except (TypeError, ValueError, RuntimeError) as error:
        raise TypeError(f"{operation}: {name} is a {type(value).__name__} that is no array: {error}") from error
    if converted.dtype.kind in "OSU":
        raise TypeError(f"{operation}: {name} is a {type(value).__name__}; expected an array")
    return converted


def _unboxed(value: object) -> Tree:
    """Takes arrays out of boxes such as `nnx.Param`, in nested lists too."""
    if isinstance(value, list | tuple):
        items = [_unboxed(item) for item in value]
        return items if isinstance(value, list) else tuple(items)
    unbox = None if isinstance(value, Array) else getattr(value, "__jax_array__", None)
    return value if unbox is None else unbox()


def floats(operation: str, name: str, value: object) -> Any:
    """Checks for an array of one of the four float types."""
    value = array(operation, name, value)
    if value.dtype not in FLOAT_TYPES:
        raise TypeError(f"{operation}: {name} has dtype {value.dtype}; expected float16, bfloat16, float32 or float64")
    return value


def typed_if_empty(value: Checked, dtype: DTypeLike) -> Checked:
    """Gives an empty NumPy array this dtype, as NumPy makes float64 of an empty list."""
    return value.astype(dtype) if isinstance(value, np.ndarray) and not value.size else value


def integers(operation: str, name: str, value: object) -> Any:
    """Checks for an array of any integer type."""
    value = typed_if_empty(array(operation, name, value), np.int32)
    if not jnp.issubdtype(value.dtype, jnp.integer):
        raise TypeError(f"{operation}: {name} has dtype {value.dtype}; expected an integer type")
    return value


def shape(operation: str, name: str, value: Checked, expected: tuple[int, ...], axes: str, hint: str = "") -> None:
    """Checks a shape. `axes` spells it for the message, as in "[B, T]"."""
    if value.shape != expected:
        raise ValueError(f"{operation}: {name} has shape {value.shape}; expected {axes} = {expected}{hint}")


def rank(operation: str, name: str, value: Checked, expected: int, axes: str) -> None:
    """Checks the number of axes."""
    if value.ndim != expected:
        raise ValueError(f"{operation}: {name} has shape {value.shape}; expected {expected} axes, {axes}")


def static_int(operation: str, name: str, value: object, minimum: int | None = None) -> int:
    """Checks for a Python or NumPy integer."""
    if isinstance(value, bool) or not isinstance(value, numbers.Integral):
        raise TypeError(f"{operation}: {name} is {value!r}; expected a Python int, as this option is static")
    if minimum is not None and int(value) < minimum:
        raise ValueError(f"{operation}: {name} is {value}; expected at least {minimum}")
    return int(value)


def static_float(operation: str, name: str, value: object) -> float:
    """Checks for a Python or NumPy number."""
    if isinstance(value, bool) or not isinstance(value, numbers.Real):
        raise TypeError(f"{operation}: {name} is {value!r}; expected a Python number, as this option is static")
    try:
        return float(value)
    except OverflowError as error:
        raise ValueError(f"{operation}: {name} is too large; expected a number within the range of float64") from error


def in_range(operation: str, name: str, value: float, dtype: DTypeLike) -> None:
    """Checks that a number stays finite in the type in which inputs of `dtype` are summed."""
    wide = numerics.accumulator(dtype)
    if not abs(value) <= float(np.finfo(wide).max):
        raise ValueError(f"{operation}: {name} is {value}; expected a finite number within the range of {wide}")


def static_bool(operation: str, name: str, value: object) -> bool:
    """Checks for a Python or NumPy boolean."""
    if not isinstance(value, bool | np.bool_):
        raise TypeError(f"{operation}: {name} is {value!r}; expected True or False, as this option is static")
    return bool(value)


def concrete(value: object) -> np.ndarray | None:
    """An array's values, or None if it is traced or partly on other hosts."""
    if isinstance(value, jax.core.Tracer) or not getattr(value, "is_fully_addressable", True):
        return None
    return np.asarray(value)


def lengths(operation: str, name: str, value: object, batch: int, limit: int) -> Any | None:
    """Checks optional `[B]` lengths and, if they are concrete, that they lie in `0..limit`."""
    if value is None:
        return None
    value = integers(operation, name, value)
    shape(operation, name, value, (batch,), "[B]")
    if (known := concrete(value)) is not None and not jax.export.is_symbolic_dim(limit):
        for row in np.flatnonzero((known < 0) | (known > limit))[:1]:
            raise ValueError(f"{operation}: {name}[{row}] is {known[row]}; expected a length in 0..{limit}")
    return value


def precision(operation: str, value: object) -> Any:
    """Checks what `jnp.dot` takes as `precision`, and fills in `jax.default_matmul_precision`. The result hashes."""
    value = jax.default_matmul_precision.value if value is None else value
    value = tuple(value) if isinstance(value, list) else value
    try:
        _try_precision(value)
    except (TypeError, ValueError) as error:
        raise ValueError(
            f"{operation}: precision is {value!r}; expected what jnp.dot takes, such as None or 'highest'"
        ) from error
    return value


@functools.cache
def _try_precision(value: PrecisionLike) -> None:
    vector = jax.ShapeDtypeStruct((1,), jnp.float32)
    jax.eval_shape(functools.partial(jnp.dot, precision=value), vector, vector)
