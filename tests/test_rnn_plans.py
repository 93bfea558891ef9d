"""The recurrent kernels' plans, for every kind of GPU. They need none."""

import dataclasses
import itertools
import math
import re
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from gpus import GPUS, planning_for
from random_rnn import forcing

import jax_cudnn as jc
from jax_cudnn._core import extension
from jax_cudnn._rnn import choice, fused, narrow, stepwise, teams, tiled
from jax_cudnn._rnn.cells import BY_ACTIVATION, GRU, LSTM
from jax_cudnn._rnn.problem import Problem
from jax_cudnn._rnn.sweep import Sweep

WIDTHS = 1, 128, 129, 256, 257, 384, 500, 512, 513, 1024
DTYPES, RELU = ("float16", "float32"), BY_ACTIVATION["relu"]


AMPERE_AND_LATER = [name for name in GPUS if name != "T4"]


def sweep_of(
    hidden, dtype="bfloat16", clusters=True, batch=1, steps=200, backward=False, groups=1, cell=LSTM, directions=1
):
    options = (False, True)[:directions], False, False, 0.0, None, False, jnp.dtype(dtype), None, clusters
    return Sweep(Problem(cell, batch, steps, hidden, hidden, None, *options), groups, batch, backward)


@pytest.mark.parametrize("name", AMPERE_AND_LATER)
def test_teams_cover_the_problem_within_the_limits(name):
    gpu, flags = GPUS[name], (False, True)
    for hidden, dtype, clusters, batch, backward in itertools.product(WIDTHS, DTYPES, flags, (1, 9, 100, 10**6), flags):
        plans = teams.plans(sweep_of(hidden, dtype, clusters, batch, backward=backward, groups=3, directions=2), gpu)
        assert plans or hidden > 8 * gpu.multiprocessors
        for plan in plans:
            variant, grid, (blocks, count) = plan.variant, plan.grid, plan.grid.blocks
            assert hidden <= blocks * variant.units <= variant.depth
            assert count == 3 * 2 * math.ceil(batch / (8 * variant.tiles))
            assert grid.shared_bytes + 16 <= gpu.shared_bytes_per_block
            if variant.clustered:
                assert clusters and grid.cluster == blocks <= gpu.largest_cluster
                continue
            resident = math.ceil(grid.wave * blocks / gpu.multiprocessors)
            assert grid.cooperative and 1 <= resident <= variant.launch_bound
            assert resident * (grid.shared_bytes + 1024) <= gpu.shared_bytes_per_multiprocessor
            counters, messages = plan.mailboxes()
            assert messages.shape[0] == grid.wave
            assert counters.shape[0] == grid.wave if variant.tiles > 1 else counters is None and messages.zeroed


@pytest.mark.parametrize("name", AMPERE_AND_LATER)
def test_tilings_cover_the_weights_and_the_units_within_the_limits(name):
    gpu, count = GPUS[name], 0
    for hidden, dtype, backward, cell in itertools.product((*WIDTHS, 1150, 2048), DTYPES, (False, True), (LSTM, RELU)):
        sweep = sweep_of(hidden, dtype, batch=1000, backward=backward, cell=cell)
        for plan in tiled.plans(sweep, gpu):
            tiling, count = plan.tiling, count + 1
            assert hidden <= tiling.width <= tiling.blocks * tiling.units
            assert tiling.width * sweep.sums <= tiling.groups * tiling.outputs
            assert tiling.width * sweep.factors * sweep.element_bytes <= tiling.slices * tiling.chunks * 64
            assert plan.grid.cooperative and 1 <= plan.grid.wave * tiling.blocks <= gpu.multiprocessors
            assert plan.grid.shared_bytes <= gpu.shared_bytes_per_block
    assert count > 1000


@pytest.mark.parametrize("name", AMPERE_AND_LATER)
def test_every_gpu_has_a_plan_for_every_size(name):
    with planning_for(GPUS[name]):
        for hidden, dtype, batch in itertools.product((1, 96, 128, 1025, 4096, 50_000), DTYPES, (1, 10**6)):
            assert 0 < choice.best(sweep_of(hidden, dtype, batch=batch, backward=True)).microseconds < math.inf


@pytest.mark.parametrize(
    "kind, hidden, batch",
    [(narrow, 32, 32), (teams, 128, 64), (teams, 512, 32), (tiled, 384, 1024), (tiled, 2048, 32), (stepwise, 4096, 32)],
)
def test_each_kind_of_plan_has_its_sizes(kind, hidden, batch):
    with planning_for(GPUS["H100"]):
        assert isinstance(choice.best(sweep_of(hidden, batch=batch)), kind.Plan)


def kernels_for_all_batches(hidden):
    """The distinct forward kernels that 299 batch sizes and lengths take."""
    sweeps = [sweep_of(hidden, batch=batch, steps=batch + 1, directions=2) for batch in range(1, 300)]
    with planning_for(GPUS["H100"]):
        plans = list(map(choice.best, sweeps))
    variants = {
        narrow.Plan: lambda plan: (plan.width, plan.ahead),
        teams.Plan: lambda plan: plan.variant.kernel,
        tiled.Plan: lambda plan: plan.tiling,
        stepwise.Plan: lambda plan: None,
    }
    return {variants[type(plan)](plan) for plan in plans}


@pytest.mark.parametrize("hidden, count", [(256, 1), (512, 1), (1024, 3)])
@forcing("teams")
def test_batches_and_lengths_share_the_kernels_of_teams(hidden, count):
    assert len(kernels_for_all_batches(hidden)) == count


@pytest.mark.parametrize("hidden, count", [(32, 1), (256, 1), (512, 5), (1024, 7)])
def test_batches_and_lengths_share_their_kernels(hidden, count):
    assert len(kernels_for_all_batches(hidden)) == count


def test_a_team_that_no_cluster_holds_is_cooperative():
    plans = [teams.plans(sweep_of(hidden), GPUS["RTX5090"])[0] for hidden in (256, 257)]
    assert [plan.grid.cooperative for plan in plans] == [False, True]


def test_too_little_shared_memory_rules_out_the_cluster_and_then_the_team():
    gpu = dataclasses.replace(GPUS["H100"], shared_bytes_per_block=40 * 1024)
    assert teams.plans(sweep_of(512, backward=True), gpu)[0].grid.cooperative
    assert not teams.plans(sweep_of(1024, backward=True), gpu)


def test_the_default_passes_over_the_kernels_on_a_t4(monkeypatch):
    monkeypatch.setattr(extension, "obstacle", lambda: None)
    x, weights = np.zeros((2, 20, 3), "f"), jc.init_weights(jax.random.key(0), "lstm", 3, 8)
    with planning_for(GPUS["T4"]):
        assert "not fused: it needs compute capability 8.0" in str(jc.explain(jc.lstm, x, weights, platform="cuda"))
        with pytest.raises(NotImplementedError, match=r"this GPU has 7\.5"):
            jc.lstm(x, weights, implementation="fused")


def test_the_kernels_number_the_cells_as_python_does():
    header = (Path(fused.__file__).parent / "kernels" / "sweep.cuh").read_text()
    names = re.search(r"enum class Cell \{ (.*) \}", header)[1].split(", ")
    cells = {"lstm": LSTM, "gru": GRU, **BY_ACTIVATION}
    assert {f"k{name.title()}": cell.in_kernels for name, cell in cells.items()} == dict(
        zip(names, range(4), strict=True)
    )
