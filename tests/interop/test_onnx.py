"""The manual's converter for ONNX."""

import ast
import re
from pathlib import Path

import numpy as np
import pytest

import jax_cudnn as jc
from interop.inputs import X
from support import assert_close

pytestmark = pytest.mark.usefixtures("full_precision")


def test_the_manuals_order_of_onnx_gates(rng):
    """Against the equations of ONNX's LSTM, and of its GRU with `linear_before_reset=1`."""
    page = (Path(__file__).parents[2] / "docs/migrating.md").read_text()
    exec(re.search(r"def from_onnx.*?(?=```)", page, re.DOTALL)[0], scope := {"np": np, "jc": jc})
    sigmoid = lambda a: 1 / (1 + np.exp(-a))
    for name, gates in ("LSTM", 4), ("GRU", 3):
        w, r, b = (rng.normal(size=(1, *s)).astype(np.float32) for s in [(gates * 5, 3), (gates * 5, 5), (gates * 10,)])
        h = c = np.zeros((2, 5))
        for x in X.swapaxes(0, 1):
            on_x, on_h = (np.split(v @ m[0].T + k, gates, 1) for v, m, k in zip((x, h), (w, r), np.split(b[0], 2)))
            if name == "LSTM":
                i, o, f, g = np.add(on_x, on_h)
                c = sigmoid(f) * c + sigmoid(i) * np.tanh(g)
                h = sigmoid(o) * np.tanh(c)
            else:
                z, reset = sigmoid(np.add(on_x, on_h)[:2])
                h = (1 - z) * np.tanh(on_x[2] + reset * on_h[2]) + z * h
        blocks = ast.literal_eval(re.search(rf"\| `{name}` .*\| ([\d, ]+) \|", page)[1])
        assert_close(getattr(jc, name.lower())(X, scope["from_onnx"](w, r, b, blocks))[0][:, -1], h, 1e-5)
