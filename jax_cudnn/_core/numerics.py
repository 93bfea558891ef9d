"""Dtypes and precision, and how a bad row is marked on the device."""

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.lax import PrecisionLike
from jax.typing import ArrayLike, DTypeLike


def to_int32(value: Array) -> Array:
    """Converts any integer type. A value that int32 cannot hold becomes -1 rather than wrapping into range."""
    narrow = value.astype(jnp.int32)
    return jnp.where(narrow.astype(value.dtype) == value, narrow, -1)


def spoil(value: Array, bad: Array) -> Array:
    """Makes NaN of the rows where `bad` `[B]` holds, and of their gradients."""
    nan_if_bad = jnp.sqrt(-bad.astype(jnp.float32))  # A NaN constant would set off `debug_nans` with no bad row.
    factor = jnp.where(bad, nan_if_bad, 1).astype(value.dtype)
    return value * lax.expand_dims(factor, range(1, value.ndim))


def promote(*arrays: ArrayLike | DTypeLike) -> np.dtype:
    """The dtype that `jnp` gives mixed arrays or dtypes by default, whatever `jax_numpy_dtype_promotion` is."""
    with jax.numpy_dtype_promotion("standard"):
        return jnp.result_type(*arrays)


def accumulator(dtype: DTypeLike) -> np.dtype:
    """The dtype of sums: at least float32."""
    return jnp.dtype(jnp.float64 if jnp.dtype(dtype) == jnp.float64 else jnp.float32)


def allows_tf32(value: PrecisionLike) -> bool:
    """Whether a checked `precision` lets float32 products round their factors to 11 bits."""
    if isinstance(value, tuple) and not isinstance(value, lax.DotAlgorithm):
        return all(map(allows_tf32, value))
    coarse = ("default", "fastest", "high", "bfloat16", "bfloat16_3x", "tensorfloat32")
    coarse_algorithms = ("tf32_tf32_f32", "bf16_bf16_f32", "f16_f16_f32")
    return value is None or str(getattr(value, "name", value)).lower() in coarse + coarse_algorithms
