"""Lets a pass that is written for channels last take channels first too, through transposes."""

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


def transposing(operands: tuple[ChannelAxes, ChannelAxes], result: ChannelAxes) -> Callable[[Pass], Pass]:
    def wrap(run: Pass) -> Pass:
        def in_either_layout(problem: Problem, *arrays: Array) -> Array:
            if not problem.channels_first:
                return run(problem, *arrays)
            moved = (jnp.moveaxis(array, axes.first, axes.last) for array, axes in zip(arrays, operands))
            out = run(dataclasses.replace(problem, channels_first=False), *moved)
            return jnp.moveaxis(out, result.last, result.first)

        return in_either_layout

    return wrap
