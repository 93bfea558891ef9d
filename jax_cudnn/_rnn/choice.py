"""Picks the plan that runs a sweep: of all that fit the GPU, the one that is estimated to be quickest.

The estimates follow kernels that were timed on an H200, and scale with a GPU's multiprocessors.
"""

import itertools
from collections.abc import Callable, Iterable
from typing import Protocol

from jax_cudnn import _cuda as cuda
from jax_cudnn._rnn import narrow, pipelined, stepwise, teams, tiled
from jax_cudnn._rnn.sweep import Arrays, Origins, Sweep, Written


class Plan(Protocol):
    """One way to divide a sweep's work."""

    @property
    def microseconds(self) -> float: ...

    def launch(self, arrays: Arrays, origins: Origins) -> Written:
        """Puts the sweep into the program that is being traced."""


KINDS: dict[str, Callable[[Sweep, cuda.Gpu], Iterable[Plan]]] = {
    "narrow": narrow.plans,
    "teams": teams.plans,
    "tiled": tiled.plans,
    "pipelined": pipelined.plans,
    "stepwise": stepwise.plans,
}


def fitting(sweep: Sweep) -> dict[str, list[Plan]]:
    """By kind. There always is a stepwise plan; the others need matrix instructions."""
    gpu = cuda.target()
    on_chip = ["teams"] if sweep.is_double else ["narrow", "teams", "tiled", "pipelined"]
    kinds = [*on_chip, "stepwise"] if gpu.capability >= (8, 0) else ["stepwise"]
    return {kind: plans for kind in kinds if (plans := list(KINDS[kind](sweep, gpu)))}


def best(sweep: Sweep) -> Plan:
    return min(itertools.chain(*fitting(sweep).values()), key=lambda plan: plan.microseconds)
