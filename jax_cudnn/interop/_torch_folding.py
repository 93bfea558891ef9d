"""Folds the parts in which PyTorch saves a reparametrized weight into the weight that the module uses."""

import itertools
from collections.abc import Callable, Mapping

import jax.numpy as jnp
from jax import Array

from jax_cudnn._core import numerics
from jax_cudnn.interop._reading import read_array

UNFOLDABLE = (
    ". The keys do not say what the layer computes with these. If they reparametrize a weight, fold it before saving, "
    "with torch.nn.utils.parametrize.remove_parametrizations(module, name), remove_weight_norm, remove_spectral_norm "
    "or prune.remove. If they are no part of the recurrence, leave them out"
)


class Folder:
    """Reads one module's weights, and keeps track of the keys that went into them."""

    def __init__(self, state_dict: Mapping[str, object], keys: Mapping[str, str]) -> None:
        """`keys` maps the module's own names to keys of `state_dict`."""
        self._state_dict, self._keys = state_dict, keys
        self._used: set[str] = set()

    @property
    def unread(self) -> list[str]:
        return [key for name, key in self._keys.items() if name not in self._used]

    def fold(self, name: str) -> Array | None:
        """The weight, or None if its keys do not determine it. Its parts may be reparametrized in turn."""
        if self._has(f"{name}_raw"):  # Weight dropout. The plain key, if there is one, holds a dropped-out copy.
            self._used.add(name)
            return self.fold(f"{name}_raw")
        if name in self._keys:
            self._used.add(name)
            return read_array("from_torch", self._keys[name], self._state_dict[self._keys[name]])
        for formula, suffixes in _HOOKS:
            if all(self._has(name + suffix) for suffix in suffixes):
                return _apply(formula, name, *(self.fold(name + suffix) for suffix in suffixes))
        return self._fold_parametrizations(name)

    def _fold_parametrizations(self, name: str) -> Array | None:
        """A chain shows only what its steps store, so a lone `original` could stand for any function of it."""
        chain = f"parametrizations.{name}."
        if self._has(f"{chain}original0") and self._has(f"{chain}original1"):
            weight = _apply(_weight_norm, name, self.fold(f"{chain}original1"), self.fold(f"{chain}original0"))
            start = 1
        elif self._has(f"{chain}0._u"):
            weight, start = self.fold(f"{chain}original"), 0
        else:
            return None
        for step in itertools.takewhile(lambda step: self._has(f"{chain}{step}._u"), itertools.count(start)):
            weight = _apply(_spectral_norm, name, weight, *(self.fold(f"{chain}{step}.{v}") for v in ("_u", "_v")))
        return weight

    def _has(self, name: str) -> bool:
        return any(key == name or key.startswith((f"{name}_", f"parametrizations.{name}.")) for key in self._keys)


def _apply(formula: Callable[..., Array | None], name: str, *parts: Array | None) -> Array | None:
    """Computes in at least float32, and rounds to the type of the first part."""
    arrays = [part for part in parts if part is not None]
    if len(arrays) < len(parts):
        return None
    weight = formula(*(array.astype(numerics.accumulator(arrays[0].dtype)) for array in arrays))
    if weight is None:
        shapes, kind = [array.shape for array in arrays], formula.__name__.strip("_")
        raise ValueError(f"from_torch: the parts of {name} have shapes {shapes}; expected those of {kind}{UNFOLDABLE}")
    return weight.astype(arrays[0].dtype)


# Each formula gives None for shapes that are not its own.


def _weight_norm(v: Array, g: Array) -> Array | None:
    """The shape of `g` shows the axes of the norm."""
    g = g.reshape(g.shape or (1,) * v.ndim)
    if g.ndim != v.ndim or any(size not in (1, full) for size, full in zip(g.shape, v.shape)):
        return None
    axes = [axis for axis, size in enumerate(g.shape) if size == 1]
    if v.ndim > 1 and not axes:
        return None
    return v * (g / jnp.sqrt(jnp.square(v).sum(axes, keepdims=True)))


def _pruning(weight: Array, mask: Array) -> Array | None:
    return weight * mask if mask.shape == weight.shape else None


def _spectral_norm(weight: Array, u: Array, v: Array) -> Array | None:
    """Divides by `u W v` with the stored vectors, as after `eval()`. With `dim=1` they are those of the transpose."""
    if weight.ndim not in (1, 2):
        return None
    matrix = weight.reshape(len(weight), -1)
    estimates = [_singular_value(m, u, v) for m in (matrix, matrix.T) if ((len(m),), m.shape[1:]) == (u.shape, v.shape)]
    if len(estimates) < 2:
        return weight / estimates[0][0] if estimates else None
    # A square matrix hides `dim`. It is the default, unless power iteration has plainly run on the transpose.
    (sigma, cosine), (transposed_sigma, transposed_cosine) = estimates
    return weight / jnp.where(transposed_cosine > jnp.maximum(cosine, 0.95), transposed_sigma, sigma)


def _singular_value(matrix: Array, u: Array, v: Array) -> tuple[Array, Array]:
    """`u W v`, and a cosine that is 1 if either unit vector came from the other by a step of power iteration."""
    left, right = jnp.dot(matrix, v, precision="highest"), jnp.dot(u, matrix, precision="highest")
    sigma = (u * left).sum()
    return sigma, sigma / jnp.minimum(jnp.linalg.norm(left), jnp.linalg.norm(right))


# The reparametrizations that work by hooks, and the suffixes of their parts.
_HOOKS: list[tuple[Callable[..., Array | None], tuple[str, ...]]] = [
    (_weight_norm, ("_v", "_g")),
    (_spectral_norm, ("_orig", "_u", "_v")),
    (_pruning, ("_orig", "_mask")),
]
