"""Holds the default against PyTorch and `"xla"` on recurrent problems that are drawn at random.

Use a new seed after any change to the plans' estimates. All matrix products are cuBLAS's here, since XLA would take
minutes at each size to tune its own.
"""

import argparse
import dataclasses
import math
import os
import sys

os.environ["XLA_FLAGS"] = "--xla_gpu_enable_triton_gemm=false " + os.getenv("XLA_FLAGS", "")

import numpy as np
from bench_rnn import MEMORY_LIMIT, Shape, beside_pytorch
from measure import jax, torch
from run import describe

LEAST_RATIO = 0.95
TYPES = [("bfloat16", None), ("float16", None), ("float32", None), ("float32", "highest"), ("float64", None)]
# Past these a problem is drawn again, so that the whole sample takes minutes.
MOST_STATES, MOST_MULTIPLICATIONS, MOST_WEIGHTS_OF_ALL_STEPS = 2**26, 2**38, 2**34


def draw(rng: np.random.Generator) -> Shape:
    """Sizes are uniform in their logarithms. Half are multiples of 16 or 64, which suit PyTorch best."""

    def size(least: int, most: int) -> int:
        drawn = round(math.exp(rng.uniform(math.log(least), math.log(most))))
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


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("seed", type=int)
    parser.add_argument("--points", type=int, default=60)
    options = parser.parse_args()
    if jax.default_backend() != "gpu" or not torch.cuda.is_available():
        sys.exit("The sample needs an NVIDIA GPU that both JAX and PyTorch can use.")
    rows = [beside_pytorch(shape, LEAST_RATIO, native=())[0] for shape in sample(options.seed, options.points)]
    for row in rows:
        row.prepare()
    points = []
    while rows:
        row = rows.pop(0)
        points.append({"name": row.about, **row.measure()})
        print(describe(points[-1]), f"| {points[-1]['MB']:.1f} MB", flush=True)
    ratios = [point["ratio"] for point in points]
    memory = [point["costs"]["Memory ratio"].value for point in points]
    print(f"Ratios from {min(ratios):.2f} to {max(ratios):.2f}, with a median of {np.median(ratios):.2f}")
    print(f"Memory from {min(memory):.2f} to {max(memory):.2f} of PyTorch's")
    faults = {
        "slower than a peer": sum(ratio < LEAST_RATIO for ratio in ratios),
        "over the memory limit": sum(ratio > MEMORY_LIMIT for ratio in memory),
        "wrong": sum(bool(point["wrong"]) for point in points),
    }
    sys.exit("; ".join(f"{count} points are {fault}" for fault, count in faults.items() if count) or 0)


if __name__ == "__main__":
    main()
