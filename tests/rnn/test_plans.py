"""The recurrent kernels' plans, for every kind of GPU. They need none."""

import dataclasses
import itertools
import math
import random
import re

import pytest

from jax_cudnn._cuda import compiler
from jax_cudnn._rnn import choice, fused, narrow, pipelined, stepwise, teams, tiled
from jax_cudnn._rnn.cells import BY_ACTIVATION, GRU, LSTM
from jax_cudnn._rnn.sweep import Sweep
from rnn.problems import Case, forcing, problem_of
from support.gpus import GPUS, planning_for

WIDTHS = 1, 128, 129, 256, 257, 384, 500, 512, 513, 1024
DTYPES, FLAGS = ("float16", "float32"), (False, True)
AMPERE_AND_LATER = [name for name in GPUS if name != "T4"]


def sweep_of(
    hidden,
    dtype="bfloat16",
    clusters=True,
    batch=1,
    steps=200,
    backward=False,
    groups=1,
    cell="lstm",
    directions=1,
    **options,
):
    case = Case(cell, dtype, batch, steps, hidden, hidden, reverses=FLAGS[:directions], **options)
    return Sweep(problem_of(case, clusters), groups, batch, hidden, backward)


@pytest.mark.parametrize("name", AMPERE_AND_LATER)
def test_teams_cover_the_problem_within_the_limits(name):
    gpu = GPUS[name]
    for hidden, dtype, clusters, batch, backward in itertools.product(
        WIDTHS, (*DTYPES, "float64"), FLAGS, (1, 9, 100, 10**6), FLAGS
    ):
        sweep = sweep_of(hidden, dtype, clusters, batch, backward=backward, groups=3, directions=2)
        plans = list(teams.plans(sweep, gpu))
        assert plans or hidden > 8 * gpu.multiprocessors or (dtype == "float64" and hidden > 256)
        for plan in plans:
            team, grid, (blocks, count) = plan.team, plan.grid, plan.grid.blocks
            covered = (
                16 * team.bands * team.warps if backward else 64 * team.chunks * team.slices // sweep.element_bytes
            )
            assert hidden <= min(blocks * team.units, covered)
            assert count == 3 * 2 * math.ceil(batch / team.rows)
            assert grid.shared_bytes + 16 * team.is_cluster <= gpu.shared_bytes_per_block
            if team.is_cluster:
                assert clusters and grid.cluster == blocks <= gpu.largest_cluster
                continue
            resident = math.ceil(grid.wave * blocks / gpu.multiprocessors)
            assert grid.cooperative and 1 <= resident <= plan.launch_bound
            assert resident * (grid.shared_bytes + 1024) <= gpu.shared_bytes_per_multiprocessor
            awaited = next(filter(None, plan.mailboxes()))
            assert awaited.shape[0] == grid.wave and awaited.zeroed


@pytest.mark.parametrize("name", AMPERE_AND_LATER)
def test_tilings_cover_the_weights_and_the_units_within_the_limits(name):
    gpu, count = GPUS[name], 0
    for hidden, dtype, backward, cell in itertools.product((*WIDTHS, 1150, 2048), DTYPES, FLAGS, ("lstm", "relu")):
        sweep = sweep_of(hidden, dtype, batch=1000, backward=backward, cell=cell)
        for plan in tiled.plans(sweep, gpu):
            tiling, gates, count = plan.tiling, sweep.padded_gates, count + 1
            assert hidden <= tiling.width <= tiling.blocks * tiling.units
            assert tiling.width * sweep.sums(gates) <= tiling.panels * tiling.outputs
            depth = tiling.slices * tiling.warp_slices * tiling.chunks * 64
            assert tiling.width * sweep.factors(gates) * sweep.element_bytes <= depth
            assert plan.grid.cooperative and 1 <= plan.grid.wave * tiling.blocks <= gpu.multiprocessors
            assert plan.grid.shared_bytes <= gpu.shared_bytes_per_block
    assert count > 1000


@pytest.mark.parametrize("name", GPUS)
def test_pipelines_are_for_hopper_and_within_its_limits(name):
    gpu, count = GPUS[name], 0
    for hidden, dtype, backward, cell in itertools.product(WIDTHS, DTYPES, FLAGS, ("lstm", "gru", "relu")):
        for plan in pipelined.plans(sweep_of(hidden, dtype, batch=1000, backward=backward, cell=cell), gpu):
            (blocks, teams), count = plan.grid.blocks, count + 1
            assert hidden <= blocks * plan.pipeline.units and teams * plan.pipeline.warpgroups * 64 >= 1000
            assert plan.grid.cooperative and 1 <= plan.grid.wave * blocks <= gpu.multiprocessors
            assert plan.grid.shared_bytes <= gpu.shared_bytes_per_block
    assert (count > 100) == (count > 0) == (gpu.capability == (9, 0))


@pytest.mark.parametrize("name", GPUS)
def test_every_gpu_has_a_plan_for_every_size(name):
    with planning_for(GPUS[name]):
        for hidden, dtype, batch in itertools.product((1, 96, 128, 1025, 4096, 50_000), DTYPES, (1, 10**6)):
            assert 0 < choice.best(sweep_of(hidden, dtype, batch=batch, backward=True)).microseconds < math.inf


@pytest.mark.parametrize(
    "kind, hidden, batch",
    [
        (narrow, 32, 32),
        (narrow, 128, 64),
        (teams, 512, 32),
        (pipelined, 384, 1024),
        (tiled, 2048, 32),
        (tiled, 3072, 16),
        (stepwise, 4096, 256),
    ],
)
def test_each_kind_of_plan_has_its_sizes(kind, hidden, batch):
    with planning_for(GPUS["H100"]):
        assert isinstance(choice.best(sweep_of(hidden, batch=batch)), kind.Plan)


def kernels_for_all_batches(hidden):
    """The distinct forward kernels that 299 batch sizes and lengths take."""
    sweeps = [sweep_of(hidden, batch=batch, steps=batch + 1, directions=2) for batch in range(1, 300)]
    with planning_for(GPUS["H100"]):
        plans = list(map(choice.best, sweeps))
    return {getattr(plan, "kernel", "stepwise") for plan in plans}


@pytest.mark.parametrize("hidden, count", [(256, 2), (512, 2), (1024, 2)])
@forcing("teams")
def test_batches_and_lengths_share_the_kernels_of_teams(hidden, count):
    assert len(kernels_for_all_batches(hidden)) == count


@pytest.mark.parametrize("hidden, count", [(32, 1), (128, 2), (256, 4), (512, 9), (1024, 8)])
def test_batches_and_lengths_share_their_kernels(hidden, count):
    assert len(kernels_for_all_batches(hidden)) == count


def is_cooperative(sweep, gpu):
    return min(teams.plans(sweep, gpu), key=lambda plan: plan.microseconds).grid.cooperative


def test_a_team_that_no_cluster_holds_is_cooperative():
    assert [is_cooperative(sweep_of(hidden), GPUS["RTX5090"]) for hidden in (256, 385)] == [False, True]


def test_too_little_shared_memory_rules_out_the_cluster_and_then_the_team():
    gpu = dataclasses.replace(GPUS["H100"], shared_bytes_per_block=24 * 1024)
    assert is_cooperative(sweep_of(512, backward=True), gpu)
    assert not list(teams.plans(sweep_of(1536, backward=True), gpu))


@pytest.mark.parametrize("dtype", [*DTYPES, "float64"])
def test_without_matrix_instructions_the_plan_is_stepwise(dtype):
    with planning_for(GPUS["T4"]):
        assert list(choice.fitting(sweep_of(64, dtype))) == ["stepwise"]


@pytest.mark.parametrize("name", ["A100", "H100"])
def test_float64_has_teams_while_its_weights_fit(name):
    with planning_for(GPUS[name]):
        assert isinstance(choice.best(sweep_of(128, "float64")), teams.Plan)
        assert list(choice.fitting(sweep_of(1024, "float64"))) == ["stepwise"]


@pytest.mark.parametrize("hidden, is_streamed", [(2048, False), (2560, True)])
def test_weights_are_streamed_only_if_the_chip_is_full(hidden, is_streamed):
    with planning_for(GPUS["H100"]):
        assert bool(choice.best(sweep_of(hidden, batch=16)).tiling.streamed) == is_streamed


def test_a_launch_has_fewer_than_2_to_the_32_steps_in_all():
    problem = sweep_of(8, steps=2**24, directions=2).problem
    assert fused._takes(problem, 1, 127) and not fused._takes(problem, 2, 64)


def test_each_cell_names_its_own_kernels():
    cells = {"lstm": LSTM, "gru": GRU, **BY_ACTIVATION}
    assert [cell.in_kernels for cell in cells.values()] == [f"k{name.title()}" for name in cells]


@pytest.mark.compiler
@pytest.mark.parametrize("kind", [narrow, teams, tiled, pipelined], ids=lambda kind: kind.__name__)
def test_plans_give_the_resources_that_their_kernels_need(kind):
    """Each kernel asserts this as it compiles. Its layout alone compiles quickly, so many more fit in here."""
    gpu, names = GPUS["H100"], set()
    for hidden, dtype, precision, clusters, backward, cell in itertools.product(
        (8, 40, 129, 384, 700, 2600), (*DTYPES, "float64"), (None, "highest"), FLAGS, FLAGS, ("lstm", "gru", "relu")
    ):
        sweep = sweep_of(hidden, dtype, clusters, backward=backward, cell=cell, precision=precision)
        names |= {plan.kernel for plan in kind.plans(sweep, gpu) if kind is teams or not sweep.is_double}
    lines = [f'#include "_rnn/kernels/{kind.__name__.split(".")[-1]}.cuh"', "using namespace jax_cudnn;"]
    for name in random.Random(0).sample(sorted(names), 100):
        body, given = re.fullmatch(r"rnn::\w+<(.*>), (?:\d, )?(rnn::Resources.*)>", name).groups()
        lines.append(f"static_assert({body}::kResources == {given});")
    compiler.build("\n".join([*lines, "__global__ void Empty() {}", ""]), "Empty", gpu)
