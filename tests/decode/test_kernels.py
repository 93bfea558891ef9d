"""The fused beam search, in the simulator and on a GPU."""

from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jax_cudnn as jc
from decode.problems import check_random_problem, draw_model, load, rows_checked, search
from support import bits

fused = partial(search, implementation="fused")


@pytest.mark.parametrize("seed", [0, 4, 10, 12, 28])
def test_random_problems(kernels, seed):
    assert check_random_problem(seed, "fused")


@pytest.mark.parametrize(
    "size, beam_size, lm_weight", [(600, 3, None), (40, 128, None), (300, 5, 1.5), (9, 128, 0.5), (70, 9, -0.4)]
)
def test_flat_logits_take_many_rounds(kernels, rng, size, beam_size, lm_weight):
    """There are more tokens than threads, or more pairs of a prefix and a token."""
    logits, model = 0.5 * rng.standard_normal((4, 5, size), np.float32), lm_weight and draw_model(rng, size, 3)
    options = {"beam_size": beam_size, "lm_weight": lm_weight or 0, "insertion_bonus": 0.5}
    found = fused(logits, None, model and load(model), n_best=beam_size, **options)
    assert rows_checked(found, logits, model=model, **options) >= 2


def test_ties_fill_the_beam_with_distinct_prefixes_and_the_same_bits(kernels):
    logits = np.zeros((3, 2, 300), np.float32)
    tokens, lengths, scores = found = fused(logits, beam_size=100, n_best=100)
    assert len({tuple(row) for row in tokens[0]}) == 100 and (lengths[:, :99] == 1).all()
    np.testing.assert_allclose(scores[:, :99], np.log(3 / 300**2), 1e-6)
    assert all(bits([a[i] for a in found]) == bits([a[0] for a in found]) for i in (1, 2))


def test_each_mapped_model_serves_its_own_rows(kernels, rng):
    model, logits = draw_model(rng, 6, 3), rng.standard_normal((2, 3, 8, 6), np.float32)
    lm = load(model)
    models = jax.tree.map(lambda *a: jnp.stack(a), lm, lm._replace(log_prob=2 * lm.log_prob, backoff=2 * lm.backoff))
    run = lambda logits, lm: jc.ctc_beam_search(logits, beam_size=4, lm=lm, time_major=True, implementation="fused")
    found = jax.device_get(jax.jit(jax.vmap(run))(logits.swapaxes(1, 2), models._replace(ceiling=models.ceiling + 9)))
    for group, weight in enumerate([0.5, 1.0]):
        assert rows_checked([a[group] for a in found], logits[group], beam_size=4, model=model, lm_weight=weight) == 3


def test_a_damaged_model_reads_nothing_beside_its_arrays(kernels, rng):
    lm = load(draw_model(rng, 6, 3))
    damage = lambda a: rng.choice([-(2**30), -1, 0, 3, 2**30], a.shape).astype(a.dtype) if a.dtype == np.int32 else a
    tokens, _, _ = fused(rng.standard_normal((2, 9, 6), np.float32), None, jax.tree.map(damage, lm), n_best=16)
    assert ((tokens >= -1) & (tokens < 6)).all()


@pytest.mark.gpu
@pytest.mark.parametrize("frames, size", [(20_000, 5), (4, 2**22 + 1)])
def test_long_rows_and_large_vocabularies(rng, frames, size):
    """Each frame all but rules out every token but one, so the best prefix is the greedy one."""
    logits = rng.standard_normal((2, frames, size), np.float32)
    np.put_along_axis(logits, rng.integers(size, size=(2, frames, 1)), 40, 2)
    tokens, lengths, scores = fused(logits, beam_size=128)
    expected = jax.device_get(jc.ctc_greedy_decode(logits))
    assert np.array_equal(tokens[:, 0], expected[0]) and np.array_equal(lengths[:, 0], expected[1])
    np.testing.assert_allclose(scores, 0, atol=1e-5)


@pytest.mark.gpu
def test_the_same_bits_on_every_run(rng):
    logits, lm = rng.standard_normal((140, 60, 300), np.float32), load(draw_model(rng, 300, 4))
    run = jax.jit(partial(jc.ctc_beam_search, beam_size=40, n_best=40, implementation="fused"))
    assert len({bits(run(logits, lm=lm)) for _ in range(5)}) == 1
