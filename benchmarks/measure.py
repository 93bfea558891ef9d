"""Timing and peak memory, measured the same way for us and for our peers."""

import dataclasses
import os
import statistics
import time
from collections.abc import Callable
from typing import Any

os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")
import jax
import numpy as np
import torch

torch.backends.cudnn.benchmark = True
COPIES = 8


@dataclasses.dataclass
class Row:
    """One problem's figures. `ours` holds "default" and the named implementations; times are in ms."""

    name: str
    ours: dict[str, float]
    peers: dict[str, float]  # The ratio is taken against the fastest of these.
    target: float | None = None
    notes: dict[str, Any] = dataclasses.field(default_factory=dict)  # Memory, errors and other figures to report.

    @property
    def ratio(self) -> float:
        return min(self.peers.values()) / self.ours["default"]


def normal(like: Any, scale: float = 1.0) -> jax.Array:
    """Random values of a shape and dtype. PyTorch draws them, as it needs no compiling."""
    draw = torch.randn(like.shape, device="cuda", dtype=getattr(torch, like.dtype.name)) * scale
    return jax.dlpack.from_dlpack(draw)


def milliseconds(fn: Callable[[], Any]) -> float:
    """Warms up, then queues about 30 ms of calls and waits once; the median of five such runs."""
    calls = 1
    for _ in range(3):
        calls = int(np.clip(30 / _run(fn, calls), 1, 500))
    return statistics.median(_run(fn, calls) for _ in range(5))


def _run(fn: Callable[[], Any], calls: int) -> float:
    start = time.perf_counter()
    for _ in range(calls):
        out = fn()
    jax.block_until_ready(out)
    torch.cuda.synchronize()
    return (time.perf_counter() - start) / calls * 1e3


def time_jax(fn: Callable[..., Any], *args: Any, short: bool = False) -> tuple[float, float, Any]:
    """Returns the ms, the peak MB (arguments, results and temporaries) and the results of `jit(fn)(*args)`.

    A `short` operation is timed as several copies in one program, so that the cost of calling it hides nothing.
    """
    compiled = jax.jit(fn).lower(*args).compile()
    use = compiled.memory_analysis()
    peak = (use.argument_size_in_bytes + use.output_size_in_bytes + use.temp_size_in_bytes) / 1e6
    if not short:
        return milliseconds(lambda: compiled(*args)), peak, compiled(*args)
    copies = [args] * COPIES  # Separate arguments, so that XLA cannot merge the copies.
    many = jax.jit(lambda copies: [fn(*copy) for copy in copies]).lower(copies).compile()
    return milliseconds(lambda: many(copies)) / COPIES, peak, compiled(*args)


def time_torch(fn: Callable[[], Any], *inputs: torch.Tensor) -> tuple[float, float]:
    """Returns the ms and the peak MB of `fn()`, counting the `inputs` that it reads."""
    elapsed = milliseconds(fn)
    torch.cuda.reset_peak_memory_stats()
    before = torch.cuda.memory_allocated()
    fn()
    return elapsed, (torch.cuda.max_memory_allocated() - before + sum(t.nbytes for t in inputs)) / 1e6


def check(name: str, actual: Any, expected: Any, tolerance: float) -> float:
    """Returns the worst relative error among two trees' leaves, and raises if it is above `tolerance`."""

    def tensor(v: Any) -> torch.Tensor:
        v = v if torch.is_tensor(v) else torch.from_dlpack(v) if isinstance(v, jax.Array) else torch.tensor(v)
        return v.detach().to("cuda", torch.float64)

    def error(a: Any, e: Any) -> float:
        a, e = tensor(a), tensor(e)
        return float((a.reshape(e.shape) - e).norm() / e.norm())

    worst = np.max([error(a, e) for a, e in zip(jax.tree.leaves(actual), jax.tree.leaves(expected), strict=True)])
    if not worst <= tolerance:
        raise AssertionError(f"{name}: relative error {worst:.1e} is above {tolerance:.1e}")
    return float(worst)
