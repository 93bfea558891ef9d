"""The persistent kernels' plans, for every kind of GPU. They need none."""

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

import jax_cudnn as jc
from jax_cudnn._core import extension
from jax_cudnn._rnn import fused, teams
from jax_cudnn._rnn.cells import BY_ACTIVATION, GRU, LSTM
from jax_cudnn._rnn.problem import Problem

WIDTHS = 1, 128, 129, 256, 257, 384, 500, 512, 513, 1024


def problem_of(hidden, dtype="bfloat16", clusters=True, batch=1, steps=5):
    options = (False, True), False, False, 0.0, None, False, jnp.dtype(dtype), None, clusters
    return Problem(LSTM, batch, steps, hidden, hidden, None, *options)


@pytest.mark.parametrize("name", [name for name in GPUS if name != "T4"])
def test_teams_cover_the_problem_within_the_limits(name):
    gpu = GPUS[name]
    with planning_for(gpu):
        for problem in itertools.starmap(problem_of, itertools.product(WIDTHS, ("float16", "float32"), (True, False))):
            if reason := teams.obstacle(problem):
                assert problem.hidden > 8 * gpu.multiprocessors and "multiprocessors" in reason
                continue
            for batch, backward in itertools.product((1, 9, 100, 10**6), (False, True)):
                variant, grid, workspace = teams.plan(problem, 3, batch, backward)
                blocks, count = grid.blocks
                assert problem.hidden <= blocks * variant.units <= variant.depth
                assert count == 3 * 2 * math.ceil(batch / (8 * variant.tiles))
                assert grid.shared_bytes + 16 <= gpu.shared_bytes_per_block
                if variant.clustered:
                    assert problem.allow_clusters and grid.cluster == blocks <= gpu.largest_cluster
                    continue
                resident = math.ceil(grid.wave * blocks / gpu.multiprocessors)
                assert grid.cooperative and 1 <= resident <= variant.launch_bound
                assert resident * (grid.shared_bytes + 1024) <= gpu.shared_bytes_per_multiprocessor
                assert workspace["counters"].shape[0] == workspace["messages"].shape[0] == grid.wave


@pytest.mark.parametrize("hidden, count", [(256, 1), (512, 1), (1024, 3)])
def test_batches_and_lengths_share_their_kernels(hidden, count):
    problems = [problem_of(hidden, batch=batch, steps=batch + 1) for batch in range(1, 300)]
    with planning_for(GPUS["H100"]):
        assert len({teams.plan(problem, 1, problem.batch, False).variant.kernel for problem in problems}) == count


def test_a_team_that_no_cluster_holds_is_cooperative():
    with planning_for(GPUS["RTX5090"]):
        assert [teams.plan(problem_of(hidden), 1, 1, False).grid.cooperative for hidden in (256, 257)] == [False, True]


def test_too_little_shared_memory_rules_out_the_cluster_and_then_the_call():
    with planning_for(dataclasses.replace(GPUS["H100"], shared_bytes_per_block=40 * 1024)):
        assert teams.plan(problem_of(512), 1, 1, True).grid.cooperative
        assert "shared memory" in teams.obstacle(problem_of(1024))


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
