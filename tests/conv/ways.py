"""Makes "fused" run its passes in ways that its estimates would not choose."""

import contextlib
import dataclasses
import random
from unittest import mock

from jax_cudnn._conv import choice
from jax_cudnn._conv.gather import search


def random_tiling(contraction, gpu, rng):
    """Any shape of block, for a GPU so small that blocks are persistent, or so large that sums are parted."""
    found = search.finalists(contraction, dataclasses.replace(gpu, multiprocessors=rng.choice([1, 3, 132])))
    if not found:
        return None
    chosen = rng.choice(found)
    tiling = dataclasses.replace(chosen.tiling, ahead=rng.randint(1, 3), crowd=rng.randint(0, 2))
    return chosen._replace(tiling=tiling) if tiling.shared_bytes <= gpu.shared_bytes_per_block else chosen


@contextlib.contextmanager
def forcing(*names, seed=0):
    """Each pass takes a random way among those of the first name that it has, or among all without one.

    Yields the names of the ways that were taken.
    """
    rng, taken = random.Random(seed), set()

    def pick(list_ways, problem, gpu):
        ways = list(list_ways(problem, gpu))
        named = (same for name in names if (same := [way for way in ways if way.name == name]))
        way = rng.choice(next(named, ways))
        return way._replace(run=lambda *args: taken.add(way.name) or way.run(*args))

    def gradients(*args):
        return choice.Gradients(pick(choice.ways_of_forward, *args), pick(choice.ways_of_filter_grad, *args))

    with (
        mock.patch.multiple(choice, data_grad=lambda *args: pick(choice.ways_of_data_grad, *args), gradients=gradients),
        mock.patch.object(search, "best", lambda *args: random_tiling(*args, rng)),
    ):
        yield taken
