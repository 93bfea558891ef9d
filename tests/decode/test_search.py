"""`ctc_beam_search`: its results, transformations and errors."""

import itertools
import re

import jax
import numpy as np
import pytest
from jax.experimental import checkify
from jax.sharding import AxisType, Mesh
from jax.sharding import PartitionSpec as P

import jax_cudnn as jc
from ctc import oracle as ctc_oracle
from decode import oracle
from decode.problems import check_random_problem, check_row, draw_model, load, rows_checked, search
from jax_cudnn._decode.xla import Hash
from support import bits

pytestmark = pytest.mark.usefixtures("unoptimized")


@pytest.mark.parametrize("seed", range(3))
def test_random_problems(seed):
    assert check_random_problem(seed, "xla")


def test_a_wide_beam_gives_every_transcript_its_likelihood(rng, xla_or_fused):
    logits = rng.standard_normal((6, 4, 3), np.float32)
    logits[2, 1], logits[3, 0, 1] = -np.inf, np.nan
    frames = np.array([4, 0, 4, 4, 5, 3])
    tokens, lengths, scores = search(logits, frames, beam_size=20, n_best=20, implementation=xla_or_fused)
    found = {tuple(row[:n]): score for row, n, score in zip(tokens[0], lengths[0], scores[0]) if score > -np.inf}
    assert found.keys() == {tuple(ctc_oracle.collapse(path, 0)) for path in itertools.product(range(3), repeat=4)}
    for labels, score in found.items():
        assert score == pytest.approx(-ctc_oracle.row_loss(logits[0], np.array(labels, int), 0)[0], abs=1e-5)
    assert scores[1].tolist() == [0] + [-np.inf] * 19 and np.isneginf(scores[2]).all() and not lengths[1:3].any()
    assert np.isnan(scores[3:5]).all() and (lengths[3:5] == -1).all() and (tokens[1:5] == -1).all()
    assert check_row((tokens[5], lengths[5], scores[5]), logits[5, :3], beam_size=20)


@pytest.mark.parametrize("size, has_model", [(3, False), (7, False), (60, True)])
def test_narrow_beams_lose_nothing_to_shortcuts(rng, xla_or_fused, size, has_model):
    """Small vocabularies drop prefixes that later return. In flat logits, the model lifts tokens from far down."""
    logits, model = rng.standard_normal((12, 20, size), np.float32), draw_model(rng, size, 3) if has_model else None
    options = {"beam_size": 3, "lm_weight": 1.5, "insertion_bonus": 0.5}
    found = search(logits, None, model and load(model), n_best=3, implementation=xla_or_fused, **options)
    assert rows_checked(found, logits, model=model, **options) > 9


def test_hashes_tell_apart_what_polynomial_ones_confuse():
    """The Thue-Morse sequence and its complement collide under any polynomial hash modulo 2^64."""
    parity = np.array([i.bit_count() % 2 for i in range(4096)], np.int32)
    start = Hash(*np.zeros((2, 2), np.uint32))
    _, (low, high) = jax.lax.scan(lambda h, token: (h.extended(token),) * 2, start, np.stack([parity, 1 - parity], 1))
    assert len(np.unique(low)) == len(np.unique(high)) == 2 * 4096


@pytest.mark.parametrize("how", ["auto", "explicit", "shard_map"])
def test_a_sharded_batch_stays_sharded(rng, how):
    def run(lm, logits, lengths):
        found = jc.ctc_beam_search(logits, beam_size=2, logit_lengths=lengths, lm=lm)
        return found, jc.edit_distance(found[0][:, 0], truth if how != "shard_map" else truth[:1])

    model, truth = draw_model(rng, 5, 2), np.array([[1, 2]] * 4)
    logits, lengths, specs = rng.standard_normal((4, 5, 5), np.float32), np.array([5, 4, 0, 2]), (P(), P("d"), P("d"))
    fn = jax.shard_map(run, in_specs=specs, out_specs=P("d")) if how == "shard_map" else run
    with jax.set_mesh(
        Mesh(jax.devices("cpu"), "d", axis_types=(AxisType.Explicit if how == "explicit" else AxisType.Auto,))
    ):
        args = list(map(jax.device_put, (jax.device_get(load(model)), logits, lengths), specs))
        program = jax.jit(fn).lower(*args).compile()
        out = program(*args)
    assert not re.findall("all-gather|all-to-all|collective-permute", program.as_text())
    assert all(a.sharding.shard_shape(a.shape)[0] == 1 for a in jax.tree.leaves(out))
    found, distances = jax.device_get(out)
    for i, length in enumerate(lengths):
        assert check_row([a[i] for a in found], logits[i, :length], beam_size=2, model=model)
        assert distances[i] == oracle.edit_distance(found[0][i, 0, : found[1][i, 0]], truth[i])


def test_vmap_grad_and_checkify(rng):
    logits = rng.standard_normal((2, 1, 4, 3), np.float32)
    logits[0, 0, 1, 2] = -np.inf

    def total(logits):
        found = jc.ctc_beam_search(logits, beam_size=4, n_best=4)
        return found[2].sum(), found

    checked = checkify.checkify(jax.vmap(jax.grad(total, has_aux=True)), checkify.float_checks)
    error, (gradient, found) = jax.device_get(jax.jit(checked)(logits))
    assert error.get() is None and not gradient.any()
    assert all(check_row([a[i, 0] for a in found], logits[i, 0], beam_size=4) for i in range(2))


@pytest.mark.parametrize(
    "dtype, options, reason",
    [
        ("float32", {"beam_size": 128}, None),
        ("float32", {"beam_size": 129}, "it takes at most 128 prefixes in the beam, not 129"),
        ("float64", {}, "it takes float16, bfloat16 and float32, not float64"),
    ],
)
def test_the_default_is_fused_within_its_limits(x64, dtype, options, reason):
    (line,) = jc.explain(jc.ctc_beam_search, np.zeros((1, 2, 3), dtype), platform="cuda", **options)
    assert (line.startswith("ctc_beam_search: xla") and reason in line) if reason else line == "ctc_beam_search: fused"


def test_cudnn_has_no_search():
    with pytest.raises(NotImplementedError, match="has no kernel for ctc_beam_search"):
        jc.ctc_beam_search(np.zeros((1, 2, 3), np.float32), implementation="cudnn")


@pytest.mark.parametrize(
    "options, error, message",
    [
        ({"beam_size": 0}, ValueError, "beam_size is 0; expected at least 1"),
        ({"beam_size": 10**6}, ValueError, "expected at most 16384"),
        ({"beam_size": 2, "n_best": 3}, ValueError, "n_best is 3; expected at most beam_size, 2"),
        ({"lm_weight": np.nan}, ValueError, "lm_weight is nan"),
        ({"insertion_bonus": "1"}, TypeError, "insertion_bonus is '1'"),
        ({"lm": "model.arpa"}, TypeError, "lm is a str; expected None or what read_arpa returns"),
        ({"lm": jc.NGramModel(*np.zeros((9, 2)))}, ValueError, "vocabulary of 2 tokens; expected the 3"),
        ({"lm": jc.NGramModel(np.zeros(3), *np.zeros((8, 0)))}, ValueError, r"lm.counts has shape \(0,\)"),
        ({"logit_lengths": [3]}, ValueError, r"logit_lengths\[0\] is 3"),
        ({"blank": 3}, ValueError, "blank is 3"),
    ],
)
def test_bad_options(options, error, message):
    with pytest.raises(error, match=message):
        jc.ctc_beam_search(np.zeros((1, 2, 3), np.float32), **options)


@pytest.mark.parametrize("field", [field for field in jc.NGramModel._fields if field != "counts"])
def test_a_table_that_was_cut_short_is_refused(rng, field):
    lm = jax.device_get(load(draw_model(rng, 3, 2)))
    with pytest.raises(ValueError, match=rf"lm\.{field}|vocabulary of 2 tokens"):
        jc.ctc_beam_search(np.zeros((1, 2, 3), np.float32), lm=lm._replace(**{field: getattr(lm, field)[:-1]}))


def test_a_model_may_be_rebuilt_from_lists_but_keeps_its_kinds_of_numbers(rng):
    lm, logits = jax.device_get(load(draw_model(rng, 3, 2))), rng.standard_normal((1, 2, 3), np.float32)
    rebuilt = jc.NGramModel(*(table.tolist() for table in lm))
    assert bits(jc.ctc_beam_search(logits, lm=rebuilt)) == bits(jc.ctc_beam_search(logits, lm=lm))
    with pytest.raises(TypeError, match=r"lm\.next_state has dtype float16; expected an integer"):
        jc.ctc_beam_search(logits, lm=lm._replace(next_state=lm.next_state.astype(np.float16)))
    with pytest.raises(TypeError, match=r"lm\.backoff has dtype int32; expected float16"):
        jc.ctc_beam_search(logits, lm=lm._replace(backoff=lm.backoff.astype(np.int32)))


@pytest.mark.parametrize("option", ["lm_weight", "insertion_bonus"])
@pytest.mark.parametrize("value", [1e39, -1e39])
def test_an_option_must_fit_the_type_of_the_scores(option, value):
    with pytest.raises(
        ValueError, match=rf"{option} is -?1e\+39; expected a finite number within the range of float32"
    ):
        jc.ctc_beam_search(np.zeros((1, 1, 2), np.float16), **{option: value})


def test_float64_takes_a_bonus_past_the_range_of_float32(x64):
    _, lengths, scores = jc.ctc_beam_search(np.zeros((1, 1, 2)), insertion_bonus=1e39)
    assert lengths.item() == 1 and scores.item() == pytest.approx(1e39)
