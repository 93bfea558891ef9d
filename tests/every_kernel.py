"""Launches every variant of one operation's kernels on small, odd problems, for `compute-sanitizer` to watch.

float16 is left out: its kernels are bfloat16's, with other conversions.
"""

import itertools
import sys
from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import random_ctc
import random_norm
from random_rnn import CELLS

import jax_cudnn as jc
from jax_cudnn._core import extension
from jax_cudnn._rnn import fused
from jax_cudnn._rnn.problem import Problem

TYPES = ("bfloat16", "float32")
rng = np.random.default_rng(0)


def rnn():
    """The serial part alone, and with lengths unchecked."""
    one_tile = [(True, 9, hidden) for hidden in (104, 248, 376, 504, 1000)] + [(False, 9, 248)]
    more_tiles = [(False, 100, 504), (False, 200, 504), (False, 30, 1000), (False, 60, 1000), (False, 500, 248)]
    for i, (dtype, (clusters, batch, hidden)) in enumerate(itertools.product(TYPES, one_tile + more_tiles)):
        batch //= 1 + (dtype == "float32" and batch > 9)
        options = (i % 2 == 1,), True, True, 0.0, None, False, jnp.dtype(dtype), None, clusters
        problem = Problem(CELLS[i % 4], batch, 3, hidden, hidden, None, *options)
        normal = lambda *shape, dtype="float32": rng.normal(0, 0.1, (1, *shape)).astype(jnp.dtype(dtype))
        gates = hidden * (4 if problem.is_gated else 1)
        weights = normal(1, gates, hidden, dtype=dtype), normal(1, gates)
        inputs = normal(batch, 3, 1, gates, dtype=dtype), (normal(batch, 1, hidden),) * (1 + (problem.cell == "lstm"))
        indices = rng.choice([-1, 0, 1, 2, 3, 2**31 - 1], (1, batch)), normal(batch, 3, 1) > 0.1
        yield _both_sweeps(problem, weights, inputs, indices)


@partial(jax.jit, static_argnums=0)
def _both_sweeps(problem, *arrays):
    outputs, residuals = fused._forward(problem, *arrays, save=True)
    return fused._backward(problem, *arrays, residuals, outputs)


def ctc():
    for dtype, (frames, vocabulary, count) in itertools.product(TYPES, [(37, 29, 5), (9, 2504, 3), (600, 67, 530)]):
        logits, labels, *lengths = random_ctc.draw(rng, 3, frames, vocabulary, count, dtype=dtype)
        labels[1], lengths[0][2] = 2**31 - 1, frames + 1
        yield random_ctc.loss_and_gradient(logits, labels, *lengths, implementation="fused")
        yield random_ctc.alignment(logits, labels, *lengths, implementation="fused")
        yield jax.jit(partial(jc.ctc_loss, implementation="fused"))(logits, labels)


def conv():
    # The size of x, the window, the stride, the result's channels, the features and the groups.
    layers = [
        ((9, 11), 5, 2, 3, 20, 1),
        ((9, 11), 7, 3, 6, 40, 1),
        ((3, 4, 5), 3, 2, 24, 24, 24),
        ((17,), 3, 2, 3, 2, 1),
        ((9, 11), 3, 2, 80, 72, 2),
        ((30, 31), 3, 2, 264, 72, 1),
        ((40, 41), 3, 2, 128, 72, 1),
        ((50, 51), 3, 2, 40, 72, 1),
    ]
    for dtype, (size, window, stride, channels, features, groups) in itertools.product(TYPES, layers):
        shapes = (3, *size, features), (*[window] * len(size), channels // groups, features)
        arrays = [rng.normal(size=shape).astype(jnp.dtype(dtype)) for shape in shapes]
        yield jc.conv_transpose(*arrays, strides=stride, padding=1, groups=groups, implementation="fused")
    yield jc.conv_transpose(*arrays, precision="highest", implementation="fused")


def norm():
    windows = [((2, 37, 41, 3), size) for size in (4, 9, 13, 17, 19)] + [
        ((24, 200, 200, 1), 4),
        ((2, 301, 3), 6),
        ((1, 9, 11, 13, 5), 3),
    ]
    for dtype, (shape, size) in itertools.product(TYPES, windows):
        yield random_norm.value_and_gradients(*random_norm.draw(rng, shape, dtype), size=size, implementation="fused")


if __name__ == "__main__":
    extension.load()
    for count, results in enumerate(globals()[sys.argv[1]](), 1):
        jax.block_until_ready(results)
        print(count, "calls done", flush=True)
