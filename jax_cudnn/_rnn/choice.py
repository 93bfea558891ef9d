"""Picks the plan that runs a sweep."""

from typing import Any, Protocol

from jax import Array

from jax_cudnn import _cuda as cuda
from jax_cudnn._rnn import narrow, stepwise, teams, tiled
from jax_cudnn._rnn.sweep import Arrays, Sweep


class Plan(Protocol):
    def launch(self, arrays: Arrays, w_hh: Array, w_hr: Array | None) -> dict[Any, Any]:
        """Gives the array of each `Output`."""


def best(sweep: Sweep) -> Plan:
    gpu = cuda.target()
    if found := narrow.plans(sweep, gpu):
        return found[0]
    if not teams.obstacle(sweep.problem):
        return teams.plan(sweep)
    return min(tiled.plans(sweep, gpu), key=lambda plan: plan.microseconds, default=stepwise.Plan(sweep))
