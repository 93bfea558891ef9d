"""cuDNN's recurrent layers: each algorithm, the state's precision, and when the reserve space is used."""

import dataclasses
from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jax_cudnn as jc
from jax_cudnn._core import extension
from jax_cudnn._rnn import algorithms, cudnn
from jax_cudnn._rnn.algorithms import PERSIST_STATIC, PERSIST_STATIC_SMALL_H, STANDARD
from rnn.problems import TOLERANCES, Case, apply, problem_of
from support import assert_close, bits, relative_error
from support.gpus import GPUS, planning_for

gpu = pytest.mark.gpu
ALGORITHMS = [
    (Case("tanh", "float16", 200, hidden=320, reverses=(False, True)), PERSIST_STATIC, "float16"),
    (Case("relu", "float16", 8, hidden=1024), PERSIST_STATIC, "float16"),
    (Case("tanh", "float16", 5, hidden=256), PERSIST_STATIC_SMALL_H, "float16"),
    (Case("tanh", "bfloat16", 5, hidden=250), PERSIST_STATIC_SMALL_H, "float32"),
    (Case("lstm", "float16", 512, hidden=128), PERSIST_STATIC_SMALL_H, "float32"),
    (Case("gru", "bfloat16", 3, hidden=127, reverses=(False, True)), PERSIST_STATIC_SMALL_H, "float32"),
    (Case("relu", "float32", 5, hidden=256, precision="highest"), PERSIST_STATIC_SMALL_H, "float32"),
    (Case("tanh", "bfloat16", 8, hidden=320), STANDARD, "bfloat16"),
    (Case("tanh", "float16", 9, hidden=301), STANDARD, "float16"),
    (Case("lstm", "float16", 8, hidden=192), STANDARD, "float32"),
    (Case("tanh", "float16", 8, hidden=192, ragged=True), STANDARD, "float32"),
    (Case("lstm", "float32", 5, hidden=40, projection=12), STANDARD, "float32"),
    (Case("gru", "float64", 5, hidden=40), STANDARD, "float64"),
]
every_algorithm = pytest.mark.parametrize("case, number, dtype", ALGORITHMS)


@every_algorithm
def test_which_algorithm_runs(case, number, dtype):
    with planning_for(GPUS["H100"]):
        assert algorithms.best(problem_of(case), case.batch) == (number, dtype)


def test_a_float32_state_widens_the_data_and_other_gpus_keep_the_standard_algorithm():
    problem = problem_of(ALGORITHMS[0][0])
    with planning_for(GPUS["H100"]):
        assert algorithms.best(dataclasses.replace(problem, has_own_state_type=True), 8) == (STANDARD, "float32")
    for name, dtype in {"A100": "float16", "H100-MIG": "float16", "T4": "float32"}.items():
        with planning_for(GPUS[name]):
            assert algorithms.best(problem, 8) == (STANDARD, dtype)


@gpu
@every_algorithm
def test_each_algorithm_agrees_with_the_oracle(case, number, dtype):
    case.check("cudnn")


@gpu
@pytest.mark.parametrize("cell", ["lstm", "gru"])
@pytest.mark.parametrize("dtype", ["float16", "bfloat16"])
@pytest.mark.parametrize("hidden", [64, 192])
@pytest.mark.parametrize("implementation", ["cudnn", "fused"])
def test_the_state_keeps_changes_that_16_bits_would_lose(cell, dtype, hidden, implementation):
    """Each step changes a state near 1, and then its gradient, by an eighth of the type's precision."""
    batch, steps, kept = 8, 256, np.log(8 / float(jnp.finfo(dtype).eps))
    gates = {"lstm": [20, kept, 0, 0], "gru": [0, kept, 0]}[cell]
    zeros = partial(jnp.zeros, dtype=dtype)
    bias = jnp.repeat(jnp.array(gates, dtype), hidden)
    weights = [jc.CellWeights(zeros((len(bias), 8)), zeros((len(bias), hidden)), bias, None)]

    def last(first):
        state = (first, first) if cell == "lstm" else (first,)
        return apply(cell, zeros((batch, steps, 8)), weights, state, implementation=implementation)[1][-1]

    ones = jnp.ones((1, batch, hidden), dtype)
    final, pullback = jax.vjp(jax.jit(last), ones)
    expected = np.full(ones.shape, (1 + np.exp(-float(bias[hidden]))) ** -steps)
    assert_close([final, *pullback(ones)], [expected] * 2, TOLERANCES[dtype])


@gpu
@every_algorithm
def test_the_backward_pass_reads_what_was_saved_for_the_same_rows(case, number, dtype):
    """It is given another x than the forward pass had, so dx shows which of the two it went by."""
    problem, lengths = problem_of(case), jnp.full((1, case.batch), case.steps, jnp.int32)
    (x, weights, state, dy, d_state), _ = dataclasses.replace(case, ragged=False).data()
    extension.load()

    @jax.jit
    def dx(x, later_x, order):
        own = jax.tree.map(lambda *w: jnp.stack(w)[None], *weights)
        by_row = lambda sequence, state: (sequence[None], tuple(s.swapaxes(0, 1)[None] for s in state))
        _, residuals = cudnn._forward(problem, own, by_row(x, state), lengths, save=True)
        residuals = jax.tree.map(lambda a: a[:, order], residuals)
        return cudnn._backward(problem, own, by_row(later_x, state), lengths, residuals, by_row(dy, d_state))[1][0]

    same = np.arange(case.batch)
    with jax.enable_x64(case.dtype == "float64"):
        first, second = dx(x, x, same), dx(-x, -x, same)
        assert relative_error(first, second) > 0.1
        assert bits(dx(x, -x, same)) == bits(first)
        assert bits(dx(x, -x, same[::-1])) == bits(second)


@gpu
@pytest.mark.parametrize("spare_bytes", [None, -4096], ids=["saved", "too little room"])
def test_a_pullback_can_be_called_again_and_mapped(spare_bytes, monkeypatch):
    if spare_bytes:
        monkeypatch.setattr(cudnn, "_SPARE_BYTES", spare_bytes)
    jax.clear_caches()
    (x, weights, _, dy, _), _ = Case(steps=20).data()

    def gradients(name):
        _, pullback = jax.vjp(lambda *args: jc.lstm(*args, precision="highest", implementation=name)[0], x, weights)
        return pullback(dy), pullback(-dy), jax.vmap(pullback)(np.stack([dy, 2 * dy]))

    expected = gradients("xla")
    assert_close([gradients("cudnn"), jax.jit(partial(gradients, "cudnn"))()], [expected] * 2, TOLERANCES["float32"])
    jax.clear_caches()
