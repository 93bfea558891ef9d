"""`read_arpa`: the probabilities that it gives, the forms of files that it takes, and those that it refuses."""

import gzip

import jax
import numpy as np
import pytest

import jax_cudnn as jc
from decode.problems import draw_model, load
from jax_cudnn._decode import ngram
from support import bits
from support.stand_in import quick_compiles

VOCABULARY = ["<blank>", "a", "é", "\u3000", "missing"]
TEXT = """\\data\\
ngram 1=6
ngram 2=3

\\1-grams:
-1.5\t<unk>\t0
-99\t<s>\t-0.25
-0.7\t</s>\t0
-0.5\ta\t-0.125
-0.6\té\t0
-0.9\t\u3000\t-0.5

\\2-grams:
-0.2\t<s> a
-0.3\ta \u3000
-0.4\té </s>

\\end\\
"""


@pytest.fixture
def read(tmp_path):
    def read(content, name="model.arpa", vocabulary=VOCABULARY):
        (tmp_path / name).write_bytes(content.encode() if isinstance(content, str) else content)
        return jc.read_arpa(tmp_path / name, vocabulary)

    return read


def all_log_probs(lm):
    """For every state and word, as NumPy arrays: the log-probability and the next state."""
    states, words = (np.arange(size, dtype=np.int32) for size in (len(lm.backoff), int(lm.counts[0])))
    with quick_compiles():
        return jax.device_get(jax.jit(ngram.look_up)(lm, states, words))


@pytest.mark.parametrize("size, order, unknown", [(4, 1, True), (3, 6, True), (40, 3, False)])
def test_lookups_agree_with_backing_off(rng, size, order, unknown):
    model = draw_model(rng, size, order, unknown, forbids=True)
    lm = jax.device_get(load(model))
    log_probs, next_states = all_log_probs(lm)
    assert (log_probs.max(1) <= lm.ceiling + 1e-5).all()
    tokens = {word: token for token, word in enumerate(model.vocabulary)}
    pieces = [[tokens[word] for word in entry if word in tokens] for entry in model.entries]
    for _ in range(100):
        sentence = [token for i in rng.integers(len(pieces), size=3) for token in (*pieces[i], rng.integers(size))]
        state, total = ngram.start_state(lm), 0.0
        for word in (*lm.words[sentence], ngram.END):
            state, total = next_states[state, word], total + float(log_probs[state, word])
        assert total == pytest.approx(model.sentence_log_prob(sentence), rel=1e-6)


@pytest.mark.parametrize("unknown, log10", [("<unk>", -1.5), ("<UNK>", -1.5), ("other", -100)])
def test_a_missing_token(read, unknown, log10):
    lm = jax.device_get(read(TEXT.replace("<unk>", unknown)))
    np.testing.assert_allclose(lm.log_prob[1 + lm.words] / np.log(10), [log10, -0.5, -0.6, -0.9, log10], 1e-6)


FORMS = {
    "spaces": TEXT.replace("\t", "  ").replace("\n", " \n"),
    "tabs": TEXT.replace(" ", "\t"),
    "CRLF": TEXT.replace("\n", "\r\n"),
    "CR": TEXT.replace("\n", "\r"),
    "byte-order mark": "\ufeff" + TEXT,
    "text around": "# Caf\xe9, see \\data\\ below\nngram 1=2\n\n".encode("latin-1") + TEXT.encode() + b"Thanks\n",
    "no backoffs of 0": TEXT.replace("\t0\n", "\n"),
    "no empty lines or last newline": TEXT.replace("\n\n", "\n").rstrip(),
    "padded counts": TEXT.replace("ngram 1=", "ngram  1=    "),
    "exponents": TEXT.replace("-0.25", "-2.5e-01"),
}


@pytest.mark.parametrize("form", FORMS)
def test_forms_of_one_model(read, form):
    assert bits(read(FORMS[form])) == bits(read(TEXT))


def test_gzip(read):
    packed = gzip.compress(TEXT.encode())
    assert bits(read(packed, "model.arpa.gz")) == bits(read(TEXT))
    for damaged in (packed[:-20], packed[:-8] + bytes(8), packed[:20] + bytes(9) + packed[29:], TEXT):
        with pytest.raises(ValueError, match=r"line \d+: the gzip data is damaged or truncated"):
            read(damaged, "model.arpa.gz")
    with pytest.raises(ValueError, match=r"must end in \.gz"):
        read(packed)


def test_an_order_with_no_entries(read):
    padded = TEXT.replace("2=3\n", "2=3\nngram 3=0\n").replace("\\end", "\\3-grams:\n\\end")
    expected = all_log_probs(read(TEXT))[0]
    np.testing.assert_array_equal(all_log_probs(read(padded))[0][: len(expected)], expected)


@pytest.mark.parametrize(
    "old, new, message",
    [
        ("\\data\\", "data", r"line 18: the file ends here.*expected \\data\\"),
        ("ngram 2=3", "ngram 3=3", "line 3: found 'ngram 3=3'; expected 'ngram 2='"),
        ("2=3", "2=4", r"line 18: found '\\end\\'; expected 4 2-grams, as the header says, but there are only 3"),
        ("1=6", "1=5", "line 11: .* expected the end of the 1-grams"),
        ("2=3", "2=50000000", "line 3: the model has 50,000,006 entries.*the limits are 50,000,000"),
        ("\\2-grams:", "\\3-grams:", r"line 13: .*expected \\2-grams:"),
        *(("-0.6", bad, "line 10: .*expected a log-probability") for bad in ("-0,6", "nan", "0.6", "")),
        *(("-0.125", bad, "line 9: .*perhaps a backoff") for bad in ("x", "nan", "inf", "0 0")),
        ("<s> a", "<s>", "line 14: .*2 words"),
        ("<s> a", "<s> b", "line 14: the word 'b' is not among the 1-grams"),
        ("é </s>", "<s> a", "line 16: this n-gram is also on line 14"),
        ("\té\t", "\ta\t", "line 10: this n-gram is also on line 9"),
        pytest.param("-0.6", "6" * 70_000, "line 10: the line has 65,536 characters or more", id="a long line"),
        pytest.param("\\end", "\n" * 20_000 + "\\end", "the last 10,000 lines are empty", id="empty lines"),
        pytest.param("\\data", "text\n" * 20_000 + "\\data", "line 10000: found 'text'", id="a corpus"),
        ("</s>", "end", "has no 1-gram for </s>"),
    ],
)
def test_damage_is_named(read, old, new, message):
    with pytest.raises(ValueError, match=message):
        read(TEXT.replace(old, new))


def test_every_truncation_is_refused(read):
    for size in range(len(TEXT.rstrip().encode())):
        with pytest.raises(ValueError, match=r"model\.arpa, line \d+"):
            read(TEXT.encode()[:size])


def test_another_encoding(read):
    with pytest.raises(ValueError, match=r"line 10: the word b'\\xe9' is not UTF-8"):
        read(TEXT.encode("latin-1", "replace"))


def test_a_word_model(read, rng):
    with pytest.raises(ValueError, match=r"shares no token with the vocabulary: its words are such as \['a'"):
        read(TEXT, vocabulary=["<s>", "</s>", "<unk>", "A", "B"])
    with pytest.warns(UserWarning, match=r"only 1 of the \d+ words"):
        read(draw_model(rng, 30, 2).text(), vocabulary=["_", "t0"])


@pytest.mark.parametrize("vocabulary, message", [({"a": 1}, "is a dict"), (5, "is a int"), (["a", 1], r"\[1\] is 1")])
def test_a_bad_vocabulary(read, vocabulary, message):
    with pytest.raises(TypeError, match=message):
        read(TEXT, vocabulary=vocabulary)
