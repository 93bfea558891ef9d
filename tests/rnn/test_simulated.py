"""Each kind of recurrent kernel in the simulator, which needs no GPU."""

import dataclasses
from functools import partial

import jax
import pytest

import simulator
from rnn.problems import TOLERANCES, Case, forcing
from support import assert_close, stand_in
from support.gpus import GPUS, SMALL

pytestmark = simulator.needs_compiler

HIGHEST = {"precision": "highest"}


@pytest.mark.parametrize(
    "kind, record, cell, dtype, options",
    [
        ("teams", GPUS["H100"], "lstm", "float32", {}),
        ("teams", GPUS["H100"], "gru", "bfloat16", {}),
        ("teams", GPUS["H100"], "lstm", "float16", {"projection": 24}),
        ("teams", GPUS["A100"], "lstm", "bfloat16", {}),
        ("teams", SMALL, "gru", "float32", {}),
        ("teams", GPUS["H100"], "lstm", "float64", {}),
        ("teams", GPUS["A100"], "gru", "float64", {}),
        ("narrow", GPUS["H100"], "lstm", "float32", HIGHEST),
        ("narrow", SMALL, "gru", "float32", HIGHEST),
        ("narrow", GPUS["H100"], "lstm", "float32", {"hidden": 16, "batch": 99, "steps": 2, **HIGHEST}),
        ("narrow", GPUS["H100"], "tanh", "float32", {"hidden": 100, **HIGHEST}),
        ("narrow", GPUS["H100"], "tanh", "bfloat16", {}),
        ("narrow", GPUS["H100"], "gru", "float16", {"hidden": 70}),
        ("narrow", GPUS["H100"], "lstm", "float32", {"hidden": 72, "projection": 20, **HIGHEST}),
        ("tiled", GPUS["H100"], "gru", "float16", {}),
        ("tiled", SMALL, "lstm", "float32", HIGHEST),
        ("streamed", SMALL, "lstm", "bfloat16", {"hidden": 200, "reverses": (False,), "steps": 3}),
        ("stepwise", GPUS["H100"], "gru", "float32", {}),
        ("stepwise", GPUS["H100"], "lstm", "bfloat16", {}),
        ("stepwise", GPUS["H100"], "lstm", "float32", {"projection": 21, "steps": 17}),
    ],
    ids=lambda value: getattr(value, "name", str(value)),
)
def test_recurrent_kernels_agree_with_the_oracle(kind, record, cell, dtype, options, request):
    """A team has two blocks, and each direction two tiles of rows."""
    case = Case(cell, dtype, batch=9, steps=6, hidden=40, reverses=(False, True), ragged=True, resets=True)
    case = dataclasses.replace(case, **options)
    arrays, indices = case.data()
    request.addfinalizer(partial(jax.config.update, "jax_enable_x64", jax.config.jax_enable_x64))
    jax.config.update("jax_enable_x64", dtype == "float64")  # For all threads, as a launch may run on another.
    with simulator.gpu(record), stand_in.quick_compiles(), forcing(kind, seed=0 if kind == "tiled" else None):
        actual = case.function("fused")(*arrays, **indices)
    is_tf32 = dtype == "float32" and not case.precision
    assert_close(actual, case.expected(arrays, indices), TOLERANCES["tf32" if is_tf32 else dtype])
