"""Traces any call, once for each signature: with keywords, with arguments that are not arrays, and with NNX layers."""

import argparse
import dataclasses
import functools
import inspect
import sys
import types
from collections.abc import Callable, Hashable, Iterable
from typing import Any

import jax
import numpy as np
from jax.tree_util import PyTreeDef

from jax_cudnn._core import callables
from jax_cudnn._core.types import Tree

_Function = Callable[..., Tree]


def transformed(fn: _Function, transform: Callable[[Callable[[], Tree]], Tree]) -> _Function:
    """Gives `fn`, run through `transform(thunk)`, where the thunk returns a tree of arrays."""

    def fused(structure: _Static, leaves: dict[int, object], layers: Tree) -> Tree:
        return transform(lambda: _call_copy(structure.value, _reveal(leaves), layers))

    call = functools.partial(_call, fused, jax.jit(fused, inline=True))
    if inspect.isfunction(fn):  # Linen takes only true functions for methods, and marks them with attributes.
        return functools.wraps(fn)(lambda *args, **kwargs: call(fn, *args, **kwargs))
    return functools.update_wrapper(callables.Wrapper(call, fn), fn, updated=())


def _call(uncached: _Function, cached: _Function, fn: _Function, /, *args: object, **kwargs: object) -> Tree:
    """NNX objects travel as their state, since a call may change it."""
    nnx: Any = sys.modules.get("flax.nnx")
    is_layer = lambda leaf: nnx is not None and isinstance(leaf, nnx.Pytree | nnx.Variable)
    leaves, structure = jax.tree.flatten((_as_tree(fn), args, kwargs), is_layer)
    phases = {_haiku_phase(), *map(_linen_phase, leaves)} - {None}
    if "init" in phases:
        return fn(*args, **kwargs)  # Weights that are made as a side effect could not leave a trace.
    layers = {number: leaf for number, leaf in enumerate(leaves) if is_layer(leaf)}
    others = {number: _hide(leaf) for number, leaf in enumerate(leaves) if number not in layers}
    may_differ = phases or any(leaf.key is _UNKNOWN for leaf in others.values() if isinstance(leaf, _Static))
    out, changed = (uncached if may_differ else cached)(
        _Static(structure), others, nnx.split(layers) if layers else None
    )
    if changed:
        nnx.update(layers, changed)
    return _reveal(out)


def _as_tree(fn: _Function) -> _Function:
    """Keras's `stateless_call` is given all of its layer's state, so it counts as a function."""
    return fn if getattr(fn, "__name__", None) == "stateless_call" else callables.as_tree(fn)


def _haiku_phase() -> str | None:
    """Within `hk.transform`, any function may reach weights that are not among its arguments."""
    if (haiku := sys.modules.get("haiku")) is None:
        return None
    try:
        return "init" if haiku.running_init() else "apply"
    except ValueError:
        return None


def _linen_phase(leaf: object) -> str | None:
    """So may a Linen module that is bound to its variables."""
    linen = sys.modules.get("flax.linen")
    if linen is None or not isinstance(leaf, linen.Module) or leaf.scope is None:
        return None
    return "init" if leaf.is_initializing() else "apply"


def _call_copy(structure: PyTreeDef, leaves: dict[int, object], split: Tree) -> tuple[Tree, Tree]:
    """Rebuilds a call and makes it. Gives its result, and the state that it changed."""

    def call(layers: dict[int, object]) -> Tree:
        fn, args, kwargs = structure.unflatten(leaf for _, leaf in sorted((leaves | layers).items()))
        return jax.tree.map(_hide, fn(*args, **kwargs))

    if split is None:
        return call({}), None
    nnx = sys.modules["flax.nnx"]
    layers = nnx.merge(*split, copy=True)
    arrays = lambda: {path: jax.tree.leaves(variable) for path, variable in nnx.to_flat_state(nnx.state(layers))}
    before, out, after = arrays(), call(layers), arrays()
    is_changed = lambda path, _: list(map(id, before.get(path, ()))) != list(map(id, after[path]))
    return out, nnx.state(layers, is_changed)


@jax.tree_util.register_static
class _Static:
    """Hides a leaf that is not an array from JAX."""

    def __init__(self, value: object) -> None:
        self.value, self.key = value, _key(value)

    def __eq__(self, other: object) -> bool:
        return self is other or (isinstance(other, _Static) and self.key is not _UNKNOWN and self.key == other.key)

    def __hash__(self) -> int:
        return hash(self.key)


_UNKNOWN = object()


def _key(value: object, holders: tuple[int, ...] = ()) -> Hashable:
    """What a value is now. An object that has nothing to compare, such as a Keras layer, may change unseen."""
    kind: type = type(value)
    is_code = inspect.isroutine(value) or inspect.isclass(value) or hasattr(value, "__wrapped__")
    if isinstance(value, float | np.floating):
        return kind, repr(value)  # -0.0 equals 0.0, and NaN does not equal itself.
    if (is_code or value is None or kind.__hash__ is not object.__hash__) and _is_hashable(value):
        return kind, value
    if (parts := _parts(value)) is None or id(value) in holders:
        return _UNKNOWN
    keys = tuple(_key(part, (*holders, id(value))) for part in parts)
    return _UNKNOWN if any(key is _UNKNOWN for key in keys) else (kind, keys)


def _is_hashable(value: object) -> bool:
    try:
        hash(value)
    except TypeError:
        return False
    return True


def _parts(value: object) -> Iterable[object] | None:
    """The contents of a value that holds others, such as a configuration, or a Linen module with a list in it."""
    if isinstance(value, tuple | list | set):
        return value
    if isinstance(value, dict):
        return value.items()
    if isinstance(value, functools.partial):
        return value.func, value.args, value.keywords
    if isinstance(value, types.SimpleNamespace | argparse.Namespace):
        return vars(value).items()
    if dataclasses.is_dataclass(value) and type(value).__eq__ is not object.__eq__:
        return [getattr(value, field.name, None) for field in dataclasses.fields(value)]
    return None


def _hide(leaf: object) -> object:
    is_array = isinstance(leaf, jax.Array) or (isinstance(leaf, np.ndarray) and leaf.dtype.kind not in "OSUTmM")
    return leaf if is_array else _Static(leaf)


def _reveal(tree: Tree) -> Tree:
    is_hidden = lambda leaf: isinstance(leaf, _Static)
    return jax.tree.map(lambda leaf: leaf.value if is_hidden(leaf) else leaf, tree, is_leaf=is_hidden)
