"""Bad input to the recurrent layers gets an error that names the cause."""

import jax
import numpy as np
import pytest

import jax_cudnn as jc

X = np.zeros((2, 5, 3), "f")
W = jc.CellWeights(np.zeros((16, 3), "f"), np.zeros((16, 4), "f"))
H = np.zeros((1, 2, 4), "f")

BAD = [
    (dict(x=X[0, 0]), ValueError, r"x has shape \(3,\); expected at least 2 axes"),
    (dict(x=X.astype(int)), TypeError, "x has dtype int64"),
    (dict(x=None), TypeError, "x is a NoneType"),
    (dict(weights=W), TypeError, "Put a single one in a list"),
    (dict(weights={"w": W}), TypeError, "weights is a dict"),
    (dict(weights=[]), ValueError, "holds 0 CellWeights"),
    (dict(weights=[tuple(W)]), TypeError, r"weights\[0\] is a tuple"),
    (dict(weights=[W._replace(w_ih=W.w_ih.T)]), ValueError, r"w_ih has shape \(3, 16\).*x has 3 features.*transposed"),
    (dict(weights=[W._replace(w_hh=W.w_hh.T)]), ValueError, r"w_hh has shape \(4, 16\).*transposed"),
    (dict(weights=[W._replace(b_hh=np.zeros(4))]), ValueError, r"b_hh has shape \(4,\); expected \[4\*H\] = \(16,\)"),
    (dict(weights=[W, W]), ValueError, r"weights\[1\].w_ih.*the layer below has 4 features"),
    (dict(weights=[W, W._replace(w_hr=np.eye(4))]), ValueError, "only one of .* has w_hr"),
    (dict(bidirectional=True), ValueError, "two for each layer"),
    (dict(bidirectional=True, reverse=True), ValueError, "reverse and bidirectional"),
    (dict(reverse="no"), TypeError, "reverse is 'no'"),
    (dict(state=H), TypeError, r"expected \(h, c\)"),
    (dict(state=(H, H[0])), ValueError, r"state c has shape \(2, 4\)"),
    (dict(lengths=[1.0, 2.0]), TypeError, "lengths has dtype float64"),
    (dict(lengths=[1]), ValueError, r"lengths has shape \(1,\)"),
    (dict(lengths=[1, -1]), ValueError, r"lengths\[1\] is -1"),
    (dict(resets=np.zeros((5, 2), bool)), ValueError, r"resets has shape \(5, 2\)"),
    (dict(resets=np.zeros((2, 5), complex)), TypeError, "resets has dtype complex128"),
    (dict(mask=np.ones((2, 5, 1))), ValueError, r"mask has shape \(2, 5, 1\); expected \[\*batch, T\] = \(2, 5\)"),
    (dict(mask=np.ones((2, 5)), time_major=True, x=X[None]), ValueError, r"expected \[T, \*batch\] = \(1, 2, 5\)"),
    (dict(x=X[None], lengths=[[1, 6]]), ValueError, r"lengths\[0, 1\] is 6"),
    (dict(x=X[0], lengths=6), ValueError, "lengths is 6"),
    (dict(x=X[0], state=(H, H)), ValueError, r"state h has shape \(1, 2, 4\); expected .* = \(1, 4\)"),
    (dict(weights={"0": W, "2": W}), TypeError, "weights is a dict; expected a sequence"),
    (dict(weights=[W._asdict() | {"bias": H}]), ValueError, r"weights\[0\] has the keys .*'bias'"),
    (dict(weights=[{"w_ih": W.w_ih}]), ValueError, r"has the keys \['w_ih'\]; expected w_ih, w_hh"),
    (dict(dropout=1.0), ValueError, "dropout is 1.0"),
    (dict(dropout=0.5), ValueError, "key is None"),
    (dict(dropout=0.5, key=7), TypeError, "key is 7"),
    (dict(cell_clip=-1), ValueError, "cell_clip is -1"),
    (dict(cell_clip=float("nan")), ValueError, "cell_clip is nan"),
    (dict(precision="best"), ValueError, "precision is 'best'"),
    (dict(implementation="triton"), ValueError, "implementation is 'triton'"),
    (
        dict(implementation="fused", x=np.broadcast_to(X[0, 0], (1, 2**24 + 1, 3))),
        NotImplementedError,
        "16777216 steps",
    ),
    (dict(implementation="cudnn", x=np.zeros((1, 65536, 3), "f")), NotImplementedError, "at most 65535 steps"),
]


@pytest.mark.parametrize("arguments, error, message", BAD, ids=[message for *_, message in BAD])
def test_lstm(arguments, error, message):
    with pytest.raises(error, match=message):
        jc.lstm(**{"x": X, "weights": [W], **arguments})


def test_other_cells():
    with pytest.raises(ValueError, match=r"gru: weights\[0\].w_ih has shape \(16, 3\); expected \[3\*H, I\]"):
        jc.gru(X, [W])
    with pytest.raises(ValueError, match="only an LSTM projects"):
        jc.gru(X, [W._replace(w_hr=np.eye(4))])
    with pytest.raises(ValueError, match="activation is 'gelu'"):
        jc.rnn(X, [W], activation="gelu")
    with pytest.raises(ValueError, match="cell is 'LSTM'"):
        jc.init_weights(jax.random.key(0), "LSTM", 3, 4)


def test_a_traced_option_is_refused():
    with pytest.raises(TypeError, match=r"dropout is .*static"):
        jax.jit(lambda p: jc.lstm(X, [W], dropout=p))(0.1)


def test_an_empty_list_of_resets_is_no_error():
    y, _ = jc.gru(np.ones((2, 0, 3), "f"), jc.init_weights(jax.random.key(0), "gru", 3, 4), resets=[[], []])
    assert y.shape == (2, 0, 4)
