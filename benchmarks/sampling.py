"""What the samples of random problems share: their options, how they draw a size, and their verdict."""

import argparse
import math
import sys

import numpy as np
from measure import jax, torch
from row import Row
from run import describe


def parse(description: str, points: int) -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=description)
    parser.add_argument("seed", type=int)
    parser.add_argument("--points", type=int, default=points)
    options = parser.parse_args()
    if jax.default_backend() != "gpu" or not torch.cuda.is_available():
        sys.exit("The sample needs an NVIDIA GPU that both JAX and PyTorch can use.")
    return options


def log_uniform(rng: np.random.Generator, least: int, most: int) -> int:
    return round(math.exp(rng.uniform(math.log(least), math.log(most))))


def judge(rows: list[Row]) -> None:
    """Measures the rows, freeing each in turn, and fails if any misses its target or a limit."""
    for row in rows:
        row.prepare()
    points = []
    while rows:
        row = rows.pop(0)
        points.append({"name": row.about, **row.measure()})
        print(describe(points[-1]), f"| {points[-1]['MB']:.1f} MB", flush=True)
    ratios = [point["ratio"] for point in points]
    print(f"Ratios from {min(ratios):.2f} to {max(ratios):.2f}, with a median of {np.median(ratios):.2f}")
    faults = {
        "short of the target": sum(point["ratio"] < point["target"] for point in points),
        "over a limit": sum(any(value > limit for value, limit in point["costs"].values()) for point in points),
        "wrong": sum(bool(point["wrong"]) for point in points),
    }
    sys.exit("; ".join(f"{count} points are {fault}" for fault, count in faults.items() if count) or 0)
