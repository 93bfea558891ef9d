"""The plan of the fused CTC kernels, which is the same for every GPU."""

import math

import jax.numpy as jnp
import numpy as np
import pytest

from jax_cudnn._ctc.plan import Plan

# Rows, frames and labels, up to the limits.
SIZES = [(1, 1, 1), (3, 31, 31), (5, 32, 32), (7, 601, 511), (2, 1100, 512), (4294, 500_000, 500_000)]
VOCABULARIES = [1, 28, 64, 65, 68, 1024, 1025, 2048, 2056, 2**24]


def launches(plan):
    return plan.normalizers(), plan.sweep("kInflows"), plan.shares(), plan.path(), plan.gradient()


def constants(launch):
    """A kernel's template arguments that are numbers."""
    return [int(word) for word in launch.kernel.partition("<")[2][:-1].split(", ") if word.isdigit()]


@pytest.fixture(params=["bfloat16", "float32"])
def plans(request):
    dtype = jnp.dtype(request.param)
    return [Plan(b, t, v, count, dtype, legs) for b, t, count in SIZES for v in VOCABULARIES for legs in (1, 2)]


def test_every_gpu_can_launch_the_grids(plans):
    for grid in (launch.grid for plan in plans for launch in launches(plan)):
        blocks, threads = np.ravel(grid.blocks), np.prod(grid.threads)
        assert blocks.min() > 0 and blocks[0] < 2**31 and (blocks[1:] < 2**16).all()
        assert threads % 32 == 0 and 0 < threads <= 1024
        assert not (grid.shared_bytes or grid.cluster or grid.cooperative)


def test_blocks_cover_every_logit_and_packs_stay_within_a_frame(plans):
    for plan in plans:
        normalizers, gradient = plan.normalizers(), plan.gradient()
        (pack, threads), (gradient_pack, gradient_warps, tile) = constants(normalizers), constants(gradient)
        assert normalizers.grid.threads == (threads, 128 // threads) and gradient.grid.threads == (32, gradient_warps)
        assert normalizers.grid.blocks == (math.ceil(plan.rows * plan.frames / normalizers.grid.threads[1]),)
        assert threads >= 32 or threads * pack >= plan.vocabulary
        assert gradient.grid.blocks[0] == math.ceil(plan.rows * plan.frames / gradient_warps)
        assert gradient.grid.blocks[1] == math.ceil(plan.vocabulary / tile)
        assert plan.vocabulary % pack == plan.vocabulary % gradient_pack == tile % (32 * gradient_pack) == 0


def test_a_leg_has_whole_chunks_and_the_fewest_strips(plans):
    for plan in plans:
        sweep = plan.sweep("kInflows")
        (chunk, warps), pairs = constants(sweep), plan.labels + 1
        assert plan.steps % chunk == 0 and 0 < plan.steps - plan.frames // plan.legs <= chunk
        assert sweep.grid.threads <= 32 * warps
        assert math.ceil(pairs / sweep.grid.threads) == math.ceil(pairs / (32 * warps))


def test_another_batch_or_length_takes_the_same_kernels(plans):
    kernels = {(plan.vocabulary, *(launch.kernel for launch in launches(plan))) for plan in plans}
    assert len(kernels) == len(VOCABULARIES)
