"""Lets a kernel work on `[B, T, V]` scores in the caller's memory, where time may come first."""

import numpy as np
from jax import Array


def swap_if(time_major: bool, array: Array) -> Array:
    """XLA cancels this against the swap that put the batch first."""
    return array.swapaxes(0, 1) if time_major else array


def strides(time_major: bool, shape: tuple[int, ...]) -> tuple[np.int64, int]:
    """The elements from one row to the next, and from one frame to the next."""
    rows, frames, vocabulary = shape
    return np.int64(vocabulary * (1 if time_major else frames)), vocabulary * (rows if time_major else 1)
