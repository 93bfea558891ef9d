"""Lists the ways in which `"fused"` can run each pass, and takes the one with the least estimate.

The data gradient always runs in a kernel of ours. The other two passes may also be cuDNN's, or plain matrix products.
"""

import dataclasses
import itertools
from collections.abc import Callable, Iterator
from typing import NamedTuple

from jax_cudnn import _cuda as cuda
from jax_cudnn._conv import boxes, costs, cudnn, cudnn_estimate, direct, gather, layouts, phases, products
from jax_cudnn._conv.costs import Way
from jax_cudnn._conv.plan import Plan
from jax_cudnn._conv.problem import Problem
from jax_cudnn._core import extension


class Gradients(NamedTuple):
    forward: Way
    filter_grad: Way

    @property
    def cycles(self) -> float:
        return sum(way.cycles for way in self) + sum({way.copy: way.copying for way in self}.values())


def data_grad(problem: Problem, gpu: cuda.Gpu) -> Way:
    """`problem.batch` must be the real one."""
    return costs.quickest(list(ways_of_data_grad(problem, gpu)), lambda way: way.total)


def gradients(problem: Problem, gpu: cuda.Gpu) -> Gradients:
    pairs = itertools.product(ways_of_forward(problem, gpu), ways_of_filter_grad(problem, gpu))
    return costs.quickest([Gradients(*pair) for pair in pairs], lambda pair: pair.cycles)


def ways_of_data_grad(problem: Problem, gpu: cuda.Gpu) -> Iterator[Way]:
    """Those that are quick to plan come first."""
    planners: dict[str, Callable[[Problem, cuda.Gpu], Plan]] = (
        {"boxes": boxes.plan} if boxes.suits(problem, gpu) else {}
    )
    planners |= {"phases": phases.plan} if phases.suits(problem, gpu) else {}
    planners |= {"direct": direct.plan} if not planners or problem.groups > 1 else {}
    for name, planner in planners.items():
        plan = planner(problem, gpu)
        way = Way(name, plan.data_grad(), plan.cycles + _padding(problem.y_bytes, plan.problem.y_bytes))
        yield costs.with_transposes(way, problem) if problem.channels_first else way
    yield from gather.ways_of_data_grad(problem, gpu)


def ways_of_forward(problem: Problem, gpu: cuda.Gpu) -> list[Way]:
    ways = _gathering(gather.ways_of_forward, layouts.FORWARD, problem, gpu)
    if boxes.suits_forward(problem, gpu):
        plan = boxes.plan_forward(problem, gpu)
        way = Way("boxes", plan.forward(), plan.cycles + _padding(problem.x_bytes, plan.problem.y_bytes))
        ways.append(costs.with_own_order(way, problem))
    if products.suits(problem, gpu) and cudnn.may_autotune():
        ways.append(products.way_of_forward(problem, gpu))
    return [*ways, cudnn_estimate.way(cudnn.forward, problem, gpu)] if _lists_cudnn(problem, ways) else ways


def ways_of_filter_grad(problem: Problem, gpu: cuda.Gpu) -> list[Way]:
    ways = _gathering(gather.ways_of_filter_grad, layouts.FILTER_GRAD, problem, gpu)
    if products.suits(problem, gpu) and cudnn.may_autotune():
        ways.append(products.way_of_filter_grad(problem, gpu))
    return [*ways, cudnn_estimate.way(cudnn.filter_grad, problem, gpu)] if _lists_cudnn(problem, ways) else ways


def _gathering(
    list_ways: Callable[[Problem, cuda.Gpu], Iterator[Way]],
    signature: layouts.Signature,
    problem: Problem,
    gpu: cuda.Gpu,
) -> list[Way]:
    """Narrow groups have long lines only with channels first, so a transpose may pay for them."""
    ways = list(list_ways(problem, gpu))
    if problem.groups > 1 and not problem.channels_first:
        for way in list_ways(dataclasses.replace(problem, channels_first=True), gpu):
            run = signature.in_layout(way.run, channels_first=True)
            ways.append(costs.with_transposes(way._replace(run=run), problem))
    return ways


def _padding(size: int, padded_size: int) -> float:
    return costs.moving(size + padded_size) if padded_size > size else 0


def _lists_cudnn(problem: Problem, others: list[Way]) -> bool:
    """Where cuDNN may not run, it is listed only if nothing else can. It then raises an error that says why."""
    return not others or (cudnn.fits(problem) and not extension.cudnn_obstacle())
