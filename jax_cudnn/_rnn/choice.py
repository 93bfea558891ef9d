"""Picks the plan that runs a sweep: of all that fit the GPU, the one that is estimated to be quickest.

The estimates follow kernels that were timed on an H200, and scale with a GPU's multiprocessors.
"""

from collections.abc import Callable, Iterable
from typing import Any, Protocol

from jax import Array

from jax_cudnn import _cuda as cuda
from jax_cudnn._rnn import narrow, stepwise, teams, tiled
from jax_cudnn._rnn.sweep import Arrays, Sweep


class Plan(Protocol):
    """One way to divide a sweep's work."""

    @property
    def microseconds(self) -> float: ...

    def launch(self, arrays: Arrays, w_hh: Array, w_hr: Array | None) -> dict[Any, Any]:
        """Gives the array of each `Output`."""


KINDS: dict[str, Callable[[Sweep, cuda.Gpu], Iterable[Plan]]] = {
    "narrow": narrow.plans,
    "teams": teams.plans,
    "tiled": tiled.plans,
    "stepwise": stepwise.plans,
}


def best(sweep: Sweep) -> Plan:
    """There always is one, as a stepwise plan takes any size."""
    fitting = (plan for plans in KINDS.values() for plan in plans(sweep, cuda.target()))
    return min(fitting, key=lambda plan: plan.microseconds)
