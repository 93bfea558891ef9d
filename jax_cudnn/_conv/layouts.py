"""Lets a pass that is written for one layout take the other too, through transposes."""

import dataclasses
from collections.abc import Callable
from typing import NamedTuple

import jax.numpy as jnp
from jax import Array

from jax_cudnn._conv.problem import Problem

Pass = Callable[[Problem, Array, Array], Array]


class ChannelAxes(NamedTuple):
    """Where an array has its channels in each layout. Those that count the groups lead."""

    first: tuple[int, ...]
    last: tuple[int, ...]


DATA = ChannelAxes(first=(1,), last=(-1,))
KERNEL = ChannelAxes(first=(0, 1), last=(-1, -2))


class Signature(NamedTuple):
    """What a pass takes and gives."""

    first: ChannelAxes
    second: ChannelAxes
    result: ChannelAxes

    def in_layout(self, run: Pass, channels_first: bool = False) -> Pass:
        """Wraps a pass that needs this layout."""

        def in_either(problem: Problem, *arrays: Array) -> Array:
            if problem.channels_first == channels_first:
                return run(problem, *arrays)
            moved = (_move(array, axes, channels_first) for array, axes in zip(arrays, self))
            result = run(dataclasses.replace(problem, channels_first=channels_first), *moved)
            return _move(result, self.result, problem.channels_first)

        return in_either


DATA_GRAD = Signature(KERNEL, DATA, DATA)
FORWARD = Signature(DATA, KERNEL, DATA)
FILTER_GRAD = Signature(DATA, DATA, KERNEL)


def _move(array: Array, axes: ChannelAxes, to_first: bool) -> Array:
    return jnp.moveaxis(array, axes.last, axes.first) if to_first else jnp.moveaxis(array, axes.first, axes.last)
