"""Launches every variant of one operation's kernels on small, odd problems, for `compute-sanitizer` to watch.

float16 is left out: its kernels are bfloat16's, with other conversions.
"""

import itertools
import os
import sys
from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import random_ctc
import random_norm
from random_rnn import CELLS, Case

import jax_cudnn as jc

TYPES = ("bfloat16", "float32")
rng = np.random.default_rng(0)


def rnn():
    one_tile = [("1", 9, hidden) for hidden in (100, 250, 380, 500, 1000)] + [("0", 9, 250)]
    more_tiles = [("0", 100, 500), ("0", 200, 500), ("0", 30, 1000), ("0", 60, 1000), ("0", 500, 250)]
    for i, (dtype, (clusters, batch, hidden)) in enumerate(itertools.product(TYPES, one_tile + more_tiles)):
        os.environ["JAX_CUDNN_CLUSTERS"] = clusters
        batch //= 1 + (dtype == "float32" and batch > 9)
        case = Case(CELLS[i % 4], dtype, batch, 3, hidden=hidden, ragged=True, resets=True, reverses=(i % 2 == 1,))
        arrays, indices = case.data()
        indices["lengths"][:2] = 3, 2**31 - 1
        yield case.function("fused")(*arrays, **indices)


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
    windows = [((2, 37, 41, 3), size) for size in (4, 9, 13, 17, 19)] + [((2, 301, 3), 6), ((1, 9, 11, 13, 5), 3)]
    for dtype, (shape, size) in itertools.product(TYPES, windows):
        yield random_norm.value_and_gradients(*random_norm.draw(rng, shape, dtype), size=size, implementation="fused")


if __name__ == "__main__":
    for count, results in enumerate(globals()[sys.argv[1]](), 1):
        jax.block_until_ready(results)
        print(count, "calls done", flush=True)
