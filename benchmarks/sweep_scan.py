"""Checks over grids of sizes that the default `scan` is never more than 5% slower than `lax.scan`.

It also times `"fused"`, which shows where jax_cudnn/_scan/heuristic.py is too careful. All products are cuBLAS's
here, since XLA would take minutes at each size to tune its own.
"""

import argparse
import concurrent.futures
import contextlib
import itertools
import os
import sys
from typing import Any, NamedTuple

os.environ["XLA_FLAGS"] = "--xla_gpu_autotune_level=0 --xla_gpu_enable_triton_gemm=false " + os.getenv("XLA_FLAGS", "")

import measure
from bench_scan import CELLS, Shape
from measure import jax

import jax_cudnn as jc

LIMIT = 1.05
ROUNDS = 3  # A point past the limit is timed up to this often, and each contender's least time counts.


class Point(NamedTuple):
    """A problem, and the `unroll` that its user passes."""

    shape: Shape
    unroll: int

    def __str__(self) -> str:
        return f"{self.shape}; unroll {self.unroll}"

    @property
    def copies(self) -> int:
        """The calls in one program. The time to launch it would hide a small problem's."""
        if self.unroll > 1 and self.shape.cell == "norm_lstm":  # XLA takes minutes to compile each copy.
            return 1
        return measure.COPIES if self.shape.steps <= 16 and self.shape.batch <= 1024 else 1


def grid(
    cells: tuple[str, ...], *sizes: tuple[int, ...], dtype: str = "float32", training: bool = True, unroll: int = 1
) -> list[Point]:
    """Every combination of the cells, the steps, the batches and the widths."""
    return [Point(Shape(cell, dtype, *each, training), unroll) for cell, *each in itertools.product(cells, *sizes)]


# A step with one exchange, one with many, and one with none.
KINDS = ("reset_gru", "norm_lstm", "diagonal")
SWEEP = [
    *grid(KINDS, (1, 4, 8, 16), (32,), (256,)),  # Short loops.
    *grid(KINDS, (4, 8, 16), (32,), (256,), training=False),
    *grid(KINDS, (16, 32, 128), (32,), (64,), unroll=16),
    *grid(KINDS, (32, 128), (32,), (64,), training=False, unroll=16),
    *grid(KINDS, (64,), (1, 256, 1024, 4096), (32, 256)),  # From one row to huge batches.
    *grid(KINDS, (16,), (16384, 65536), (16, 128)),
    *grid(KINDS, (64,), (1024, 16384), (128,), training=False),
    *grid(KINDS, (64,), (16, 128, 1024), (512, 1024), dtype="bfloat16"),  # Wide cells.
    *grid(("concat_lstm", "reset_gru"), (64,), (16, 128), (1536, 2048), dtype="bfloat16"),  # Weights in shared memory.
    *grid(("concat_lstm", "original_gru"), (64,), (16, 256), (512,)),
    *grid(KINDS, (4096,), (1,), (32,)),  # Long loops.
    *grid(tuple(cell for cell in CELLS if cell not in KINDS), (8, 64), (32, 2048), (128,)),
]


def prepare(point: Point) -> dict[str, Any]:
    """Compiles each contender that takes the problem."""
    shape, unroll = point

    def program(fn: Any) -> Any:
        return jax.jit(lambda copies: [fn(*each) for each in copies]).lower([shape.types()] * point.copies).compile()

    programs = {"default": program(shape.ours(None, unroll)), "lax.scan": program(shape.plain(unroll))}
    with contextlib.suppress(NotImplementedError):
        programs["fused"] = program(shape.ours("fused", unroll))
    return programs


def measure_point(point: Point, programs: dict[str, Any]) -> float:
    """Prints the times, and returns the default's over `lax.scan`'s."""
    copies, times = [point.shape.data()] * point.copies, dict.fromkeys(programs, float("inf"))
    for _ in range(ROUNDS):
        for name, program in programs.items():
            times[name] = min(times[name], measure.milliseconds(lambda fn=program: fn(copies)) / point.copies)
        if (ratio := times["default"] / times["lax.scan"]) <= LIMIT:
            break
    passes = jc.explain(point.shape.ours(None, point.unroll), *copies[0])
    choices = ", ".join(line.split(" (")[0] for line in passes)
    figures = ", ".join(f"{name} {ms:.3f}" for name, ms in times.items())
    print(
        f"{point} | {choices} | {ratio:.2f} of lax.scan's time{', SLOWER' * (ratio > LIMIT)} | ms: {figures}",
        flush=True,
    )
    return ratio


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--cells", nargs="+", choices=CELLS, default=CELLS, help="only the points of these cells")
    cells = parser.parse_args().cells
    if jax.default_backend() != "gpu" or not measure.torch.cuda.is_available():
        sys.exit("The sweep needs an NVIDIA GPU that both JAX and PyTorch can use.")
    points = [point for point in SWEEP if point.shape.cell in cells]
    print(f"Compiling {len(points)} points", flush=True)
    with concurrent.futures.ThreadPoolExecutor(8) as pool:
        programs = list(pool.map(prepare, points))
    ratios = list(map(measure_point, points, programs))
    print(f"{len(points)} points; the default takes at most {max(ratios):.2f} of lax.scan's time")
    if slower := sum(ratio > LIMIT for ratio in ratios):
        sys.exit(f"At {slower} of them it is more than {LIMIT - 1:.0%} slower.")


if __name__ == "__main__":
    main()
