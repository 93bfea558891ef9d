"""Times the three recurrent implementations over a grid of sizes, and says how far the default is behind the best."""

import argparse
import concurrent.futures
import itertools
import json
from pathlib import Path
from typing import Any

import measure
import numpy as np
from bench_rnn import Shape
from measure import jax

import jax_cudnn as jc

NAMES = ("fused", "cudnn", "xla")
MAX_CELLS = 2**27  # B * T * H, to bound time and memory.
SIZES = {"steps": (1, 4, 64, 4096), "batch": (1, 32, 256, 1024), "hidden": (32, 256, 512, 1024, 2048)}
NOISE = np.random.default_rng(0).uniform(-1, 1, 2**20 + 7).astype("f")


def arguments(shape: Shape) -> Any:
    """x, weights and dy, as shapes."""
    sequence = jax.ShapeDtypeStruct((shape.batch, shape.steps, shape.hidden), shape.dtype)
    init = lambda: jc.init_weights(jax.random.key(0), shape.cell, shape.hidden, shape.hidden, dtype=shape.dtype)
    return sequence, jax.eval_shape(init), sequence


def prepare(shape: Shape) -> tuple[Any, dict[str, Any]]:
    """Compiles what makes the data, and each implementation that takes the problem."""
    fill = lambda noise, s: (jax.numpy.resize(noise, s.shape) * shape.hidden**-0.5).astype(s.dtype)
    make = jax.jit(lambda noise: jax.tree.map(lambda s: fill(noise, s), arguments(shape))).lower(NOISE).compile()
    compiled = {}
    for name in NAMES:
        try:
            compiled[name] = jax.jit(shape.ours(name)).lower(*arguments(shape), None, None).compile()
        except NotImplementedError:
            continue
    return make, compiled


def measure_point(shape: Shape, make: Any, compiled: dict[str, Any]) -> dict[str, Any]:
    args = make(NOISE)
    times = {name: measure.milliseconds(lambda fn=fn: fn(*args, None, None)) for name, fn in compiled.items()}
    default = jc.explain(shape.ours(None), *args, None, None)[0].split()[1]
    sizes = {name: getattr(shape, name) for name in ("cell", "dtype", *SIZES)}
    return sizes | times | {"default": default, "behind": times[default] / min(times.values()) - 1}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--cell", default="lstm", choices=["lstm", "gru", "rnn"])
    parser.add_argument("--dtype", default="bfloat16", choices=["bfloat16", "float16", "float32"])
    for name, sizes in SIZES.items():
        parser.add_argument(f"--{name}", type=int, nargs="+", default=sizes)
    parser.add_argument("--json", type=Path, help="also write the figures to this file")
    options = parser.parse_args()
    grid = itertools.product(options.steps, options.batch, options.hidden)
    shapes = [Shape(options.cell, options.dtype, t, b, h, h) for t, b, h in grid if t * b * h <= MAX_CELLS]
    with concurrent.futures.ThreadPoolExecutor(8) as pool:
        prepared = list(pool.map(prepare, shapes))
    points = []
    for shape, programs in zip(shapes, prepared):
        points.append(measure_point(shape, *programs))
        print(*(f"{k} {v:.3f}" if isinstance(v, float) else f"{k} {v}" for k, v in points[-1].items()), flush=True)
    print(f"{len(points)} points; the default is at most {max(p['behind'] for p in points):.1%} behind the best")
    if options.json:
        options.json.write_text(json.dumps(points, indent=1) + "\n")


if __name__ == "__main__":
    main()
