"""The plans of the normalization's tiled kernels, for every GPU's record."""

import math

import numpy as np
import pytest

from jax_cudnn._norm import tiling
from jax_cudnn._norm.problem import Problem, Window
from support.gpus import GPUS

every_gpu = pytest.mark.parametrize("gpu", GPUS.values(), ids=GPUS)
WIDEST = {1: 49, 2: 17, 3: 7}  # The windows that the manual promises to tile, by their number of axes.


def plan(shape, size, gpu, element_bytes=4):
    axes = tuple(range(1, len(shape) - 1))
    problem = Problem(shape[1:], axes, False, (Window(size),) * len(axes), 1.0, 1.0, 1.0)
    return tiling.plan(problem, shape, element_bytes, gpu)


@every_gpu
def test_tiles_cover_the_array_within_the_limits(gpu, rng):
    for rank in [1, 2, 3] * 20:
        lengths = rng.integers(1, rng.choice([6, (50_000, 1200, 130)[rank - 1]], rank))
        shape = tuple(map(int, [rng.choice([1, 3, 128]), *lengths, rng.choice([1, 3, 32, 80, 1000])]))
        tiles = plan(shape, int(rng.integers(WIDEST[rank])) + 1, gpu, int(rng.choice([2, 4])))
        cuts = tiles.depth, tiles.width, tiles.channels

        assert tiles.planes * tiles.rows.length * math.prod(cut.axis.length for cut in cuts) == math.prod(shape)
        for cut in cuts:
            overlap = 2 * cut.axis.ahead
            assert cut.pieces * (cut.extent - overlap) + overlap >= cut.lines * cut.axis.length
        assert tiles.width.lines in (1, tiles.planes * tiles.segments)
        assert tiles.rows.ahead <= tiles.variant.reach
        assert tiles.tiles_per_block * math.prod(cut.extent for cut in cuts) <= tiles.threads <= tiles.variant.threads
        assert 0 < tiles.blocks < 2**31
        assert tiles.variant.shared_bytes(backward=True) <= min(48 * 1024, gpu.shared_bytes_per_block)  # It is static.


@every_gpu
@pytest.mark.parametrize(("rank", "channels"), [(1, 3), (1, 80), (2, 3), (3, 16)])
def test_another_batch_or_length_takes_the_same_kernels(gpu, rank, channels):
    shapes = [(batch, *[length] * rank, channels) for batch, length in [(1, 9), (7, 100), (512, 333)]]
    assert len({plan(shape, 5, gpu).variant for shape in shapes}) == 1


def test_a_hollow_window_is_not_tiled():
    windows = [(Window(3, 2.0, (1.5, own, 1.5)),) * 2 for own in (0.5, 0.0)]
    problems = [Problem((9, 9, 3), (1, 2), False, each, 1.0, 1.0, 1.0) for each in windows]
    assert [tiling.plan(problem, (2, 9, 9, 3), 4, GPUS["H100"]) is None for problem in problems] == [False, True]


@pytest.mark.parametrize(("rank", "widest"), WIDEST.items())
def test_wider_windows_and_float64_are_not_tiled(rank, widest):
    shape, gpu = (2, *[60] * rank, 3), GPUS["H100"]
    assert plan(shape, widest, gpu) is not None
    assert plan(shape, widest + 1, gpu) is None
    assert plan(shape, 3, gpu, np.float64().itemsize) is None
