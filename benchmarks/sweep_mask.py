"""Times recurrent calls with and without a mask, output and all gradients, and says what the mask costs."""

from functools import partial
from typing import Any

import measure
import numpy as np
from bench_rnn import Shape, gru, lstm
from measure import jax

import jax_cudnn as jc

SHAPES = [
    lstm("bfloat16", 100, 64, 128, 128),
    lstm("bfloat16", 256, 32, 256, 256),
    lstm("bfloat16", 256, 32, 512, 512),
    gru("float32", 256, 32, 256, 256),
]
SKIPPED = (0.0, 0.2)  # The share of steps that the mask skips. With none, it saves no work.


def forward(shape: Shape, x: Any, weights: Any, mask: Any) -> Any:
    return getattr(jc, shape.cell)(x, weights, mask=mask)[0]


def make_contenders(shape: Shape) -> list[measure.Contender]:
    data, run = shape.data(), shape.with_gradients(partial(forward, shape))
    draws = np.random.default_rng(0).random((shape.batch, shape.steps))
    masks = [None, *(jax.device_put(draws >= share) for share in SKIPPED)]
    return [measure.in_jax("ours", run, data.x, data.weights, data.dy, mask, short=shape.is_short) for mask in masks]


if __name__ == "__main__":
    sweep = {shape: make_contenders(shape) for shape in SHAPES}
    for contenders in sweep.values():
        measure.prepare(contenders)
    for shape, contenders in sweep.items():
        plain, *masked = (contender().times["ours"] for contender in contenders)
        costs = ", ".join(f"{ms / plain - 1:+.1%} skipping {share:.0%}" for share, ms in zip(SKIPPED, masked))
        print(f"{shape}: {plain:.4f} ms with no mask; {costs}", flush=True)
