"""Rounds sizes up to whole tiles, and reads the sizes that the shared headers fix."""

import re
from collections.abc import Mapping
from pathlib import Path

import jax.numpy as jnp
from jax import Array


def ceil_div(size: int, each: int) -> int:
    """How many parts of `each` cover `size`."""
    return -(-size // each)


def round_up(size: int, each: int) -> int:
    return ceil_div(size, each) * each


def pad(array: Array, sizes: Mapping[int, int]) -> Array:
    """Appends zeros to bring these axes to these sizes."""
    sizes = {axis % array.ndim: size for axis, size in sizes.items()}
    return jnp.pad(array, [(0, sizes.get(axis, size) - size) for axis, size in enumerate(array.shape)])


def fixed_by(header: str, name: str) -> int:
    """A constant that a file in `kernels/` defines as a plain number. Plans read it there, so it has one owner."""
    text = (Path(__file__).parent / "kernels" / header).read_text(encoding="utf-8")
    (value,) = re.findall(rf"^constexpr int {name} = (\d+);", text, re.MULTILINE)
    return int(value)
