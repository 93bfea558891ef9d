"""Times the three recurrent implementations over grids of sizes, and says how far the default is behind the best.

All matrix products are cuBLAS's here, since XLA would take minutes at each size to tune its own.
"""

import concurrent.futures
import itertools
import os
from typing import Any

os.environ["XLA_FLAGS"] = "--xla_gpu_autotune_level=0 --xla_gpu_enable_triton_gemm=false " + os.getenv("XLA_FLAGS", "")

import measure
from bench_rnn import Shape
from measure import jax

import jax_cudnn as jc

QUEUED_MS = 5  # In each timed run.


def grid(cell: str, dtype: str, *sizes: tuple[int, ...], **options: Any) -> list[Shape]:
    """Every combination of the steps, the batches and the widths."""
    return [Shape(cell, dtype, t, b, h, h, **options) for t, b, h in itertools.product(*sizes)]


SWEEP = [
    *grid("lstm", "bfloat16", (1, 4), (1, 32, 1024), (32, 256, 1024, 2048)),
    *grid("lstm", "bfloat16", (64,), (1, 64, 128, 256, 1024), (32, 256, 512, 768, 1024, 2048)),
    *grid("lstm", "bfloat16", (4096,), (1, 32), (32, 1024)),
    *grid("lstm", "float32", (2, 64), (32, 128, 1024), (256, 512, 1024)),
    *grid("gru", "bfloat16", (64,), (128, 256, 1024), (256, 512, 1024)),
    *grid("rnn", "bfloat16", (64,), (32, 128, 1024), (256, 512, 1024)),
    *grid("lstm", "float32", (64,), (1, 64, 1024), (64, 512), precision="highest"),
    *grid("lstm", "float32", (64,), (16, 256), (1024, 2048), precision="highest"),
    *grid("gru", "float32", (32,), (64, 512, 4096), (64, 1024)),
    *grid("lstm", "bfloat16", (8, 64), (16, 512), (96, 1536, 4096)),
    *grid("lstm", "bfloat16", (4, 64), (8, 256), (512, 2048, 4096), projection=256),
]


def arguments(shape: Shape) -> Any:
    """x, weights and dy, as shapes; no lengths and no resets."""
    sequence = lambda width: jax.ShapeDtypeStruct((shape.batch, shape.steps, width), shape.dtype)
    return sequence(shape.hidden), shape.weights(), sequence(shape.projection or shape.hidden), None, None


def prepare(shape: Shape) -> dict[str, Any]:
    """Compiles each implementation that takes the problem."""
    compiled = {}
    for name in ("fused", "cudnn", "xla"):
        try:
            compiled[name] = jax.jit(shape.ours(name)).lower(*arguments(shape)).compile()
        except NotImplementedError:
            continue
    return compiled


def measure_point(shape: Shape, compiled: dict[str, Any]) -> float:
    """Prints the times, and returns the share by which the default's is above the least."""
    args = jax.tree.map(lambda s: measure.normal(s, shape.hidden**-0.5), arguments(shape))
    times = {name: measure.milliseconds(lambda fn=fn: fn(*args), QUEUED_MS) for name, fn in compiled.items()}
    default = jc.explain(shape.ours(None), *args)[0].split()[1]
    print(
        f"{shape.cell}; {shape}: {default} | ms:",
        ", ".join(f"{name} {ms:.3f}" for name, ms in times.items()),
        flush=True,
    )
    return times[default] / min(times.values()) - 1


if __name__ == "__main__":
    with concurrent.futures.ThreadPoolExecutor(8) as pool:
        programs = list(pool.map(prepare, SWEEP))
    worst = max(map(measure_point, SWEEP, programs))
    print(f"{len(SWEEP)} points; the default is at most {worst:.1%} behind the best")
