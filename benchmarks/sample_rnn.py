"""Holds the default against PyTorch and `"xla"` on recurrent problems that are drawn at random.

Use a new seed after any change to the plans' estimates. All matrix products are cuBLAS's here, since XLA would take
minutes at each size to tune its own.
"""

import dataclasses
import os

os.environ["XLA_FLAGS"] = "--xla_gpu_enable_triton_gemm=false " + os.getenv("XLA_FLAGS", "")

import numpy as np
import sampling
from bench_rnn import Shape, beside_pytorch
from measure import jax

LEAST_RATIO = 0.95
TYPES = [("bfloat16", None), ("float16", None), ("float32", None), ("float32", "highest"), ("float64", None)]
# Past these a problem is drawn again, so that the whole sample takes minutes.
MOST_STATES, MOST_MULTIPLICATIONS, MOST_WEIGHTS_OF_ALL_STEPS = 2**26, 2**38, 2**34


def draw(rng: np.random.Generator) -> Shape:
    """Sizes are uniform in their logarithms. Half are multiples of 16 or 64, which suit PyTorch best."""

    def size(least: int, most: int) -> int:
        drawn = sampling.log_uniform(rng, least, most)
        each = (64 if drawn > 256 else 16 if drawn > 16 else 1) if rng.random() < 0.5 else 1
        return round(drawn / each) * each

    cell, (dtype, precision) = ("lstm", "lstm", "gru", "rnn")[rng.integers(4)], TYPES[rng.integers(len(TYPES))]
    hidden = size(16, 4096)
    features = hidden if rng.random() < 0.5 else size(16, 1024)
    shape = Shape(cell, dtype, size(16, 4096), size(1, 4096), features, hidden, precision=precision)
    projection = hidden // int(rng.integers(2, 5)) if cell == "lstm" and rng.random() < 0.3 else None
    shape = dataclasses.replace(
        shape, bidirectional=rng.random() < 0.2, training=rng.random() < 0.8, projection=projection
    )
    weights = sum(w.size for w in jax.tree.leaves(shape.weights())) * shape.steps
    is_small = shape.steps * shape.batch * hidden <= MOST_STATES and weights <= MOST_WEIGHTS_OF_ALL_STEPS
    return shape if is_small and weights * shape.batch <= MOST_MULTIPLICATIONS else draw(rng)


def sample(seed: int, count: int) -> list[Shape]:
    jax.config.update("jax_enable_x64", True)
    rng = np.random.default_rng(seed)
    return [draw(rng) for _ in range(count)]


if __name__ == "__main__":
    options = sampling.parse(__doc__, points=60)
    sampling.judge([beside_pytorch(shape, LEAST_RATIO, native=())[0] for shape in sample(options.seed, options.points)])
