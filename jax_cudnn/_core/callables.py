"""Opens a callable up as a tree, so that a layer behind a method or a partial can be found among its leaves."""

import functools
import inspect
from collections.abc import Callable
from typing import Any

from jax.tree_util import Partial


class Wrapper(functools.partial):
    """A partial that stands for the function in its last argument. Like that function, it can be a method."""

    def __get__(self, instance: object, owner: object = None) -> Callable[..., Any]:
        return self if instance is None else functools.partial(self, instance)


def call(fn: Callable[..., Any], keywords: dict[str, object], /, *args: object, **more: object) -> object:
    """Holds keywords for a `Partial`, which keeps the name `func` to itself."""
    return fn(*args, **keywords | more)


def as_tree(fn: Callable[..., Any]) -> Callable[..., Any]:
    """Makes what a method or a partial is bound to part of a tree."""
    if inspect.ismethod(fn):
        return Partial(fn.__func__, fn.__self__)
    if isinstance(fn, Wrapper):
        return Partial(fn.func, *fn.args[:-1], as_tree(fn.args[-1]))
    if type(fn) is functools.partial:
        return Partial(call, as_tree(fn.func), fn.keywords, *fn.args)
    return fn
