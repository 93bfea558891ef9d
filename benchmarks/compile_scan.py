"""Times tracing and compiling each scan row's gradient, and fails if ours adds too much to `lax.scan`'s time."""

import concurrent.futures
import multiprocessing
import os
import sys
import tempfile
import time

import numpy as np
from bench_scan import SHAPES, Shape
from measure import jax

LIMIT = 5  # Seconds more than `lax.scan`'s.


def seconds(shape: Shape, is_ours: bool) -> float:
    """Needs a new process, since XLA remembers the kernels that it has tuned, and we those compiled."""
    jax.config.update("jax_enable_compilation_cache", False)
    fn, types = shape.ours() if is_ours else shape.plain(), shape.types()
    jax.jit(lambda a: a @ a)(np.ones((8, 8), np.float32))  # Starts XLA, which is no part of the time.
    with tempfile.TemporaryDirectory() as os.environ["JAX_CUDNN_CACHE_DIR"]:
        start = time.perf_counter()
        jax.jit(fn).lower(*types).compile()
        return time.perf_counter() - start


def main() -> None:
    slow = []
    with concurrent.futures.ProcessPoolExecutor(1, multiprocessing.get_context("spawn"), max_tasks_per_child=1) as pool:
        for name in sys.argv[1:] or SHAPES:
            ours, plain = pool.map(seconds, [SHAPES[name][0]] * 2, (True, False))
            print(f"{name}: {ours:.1f} s, and {plain:.1f} s with lax.scan", flush=True)
            slow += [name] * (ours - plain > LIMIT)
    sys.exit(f"more than {LIMIT} s slower: {', '.join(slow)}" if slow else 0)


if __name__ == "__main__":
    main()
