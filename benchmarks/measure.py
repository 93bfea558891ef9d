"""Timing and peak memory, measured the same way for us and for our peers.

A contender is one way to compute a row's problem.
"""

import concurrent.futures
import contextlib
import dataclasses
import functools
import os
import statistics
import threading
import time
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import Executor, Future
from typing import Any, NamedTuple
from unittest import mock

os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")
import jax
import numpy as np
import torch

torch.backends.cudnn.benchmark = True
torch.backends.cudnn.CUDNN_TENSOR_DTYPES.add(torch.bfloat16)  # Or a recurrent layer copies its weights in every call.
torch.manual_seed(0)
ON_GPU = jax.default_backend() == "gpu"
DEVICE, CLOCK = ("cuda", time.perf_counter) if ON_GPU else ("cpu", time.process_time)
if not ON_GPU:
    torch.set_num_threads(1)  # More would take more CPU time.
COPIES = 8  # A short call is also timed as this many in one program or graph, so that launching it hides nothing.
SHORT_MS, LONG_MS = 1.0, 3000.0
_CORES = threading.Semaphore(os.cpu_count() or 1)
_COMPILING: list[Future[jax.stages.Compiled]] = []


class Measurement(NamedTuple):
    """What a contender did."""

    times: dict[str, float]  # In ms, by column of the table.
    megabytes: float | None  # The peak of arguments, results and temporaries, if it is known.
    results: Any  # None where it has weights of its own, so that its results cannot be compared.


@dataclasses.dataclass(frozen=True)
class Contender:
    """Calling it measures it. `prepare` starts its compilation beforehand, on a given thread."""

    measure: Callable[[], Measurement]
    prepare: Callable[[Executor], None] = lambda thread: None

    def __call__(self) -> Measurement:
        prepare([self])
        wait_for_compiler()
        return self.measure()


class TorchCall(NamedTuple):
    """A PyTorch computation whose arguments are on the device."""

    run: Callable[[], Sequence[torch.Tensor]]
    inputs: Sequence[torch.Tensor]
    as_ours: Callable[[Sequence[torch.Tensor]], Any] = list  # Brings the results to our layouts, untimed.

    def results(self) -> Any:
        return self.as_ours(self.run())


def normal(like: Any, scale: float = 1.0) -> jax.Array:
    """Random values of a shape and dtype. PyTorch draws them, as it needs no compiling."""
    return _from_torch(torch.randn(like.shape, device=DEVICE, dtype=getattr(torch, like.dtype.name)) * scale)


def uniform(like: Any, bound: float) -> jax.Array:
    return _from_torch(
        torch.empty(like.shape, device=DEVICE, dtype=getattr(torch, like.dtype.name)).uniform_(-bound, bound)
    )


def _synchronize() -> None:
    torch.get_device_module(DEVICE).synchronize()


def _from_torch(tensor: torch.Tensor) -> jax.Array:
    _synchronize()
    return jax.dlpack.from_dlpack(tensor)


def torch_types(dtype: Any) -> list[torch.dtype]:
    """The types that PyTorch may choose from for data of this type."""
    dtype = jax.numpy.dtype(dtype)
    return [torch.bfloat16, torch.float16] if dtype.itemsize == 2 else [getattr(torch, dtype.name)]


def milliseconds(fn: Callable[[], Any], queued_ms: float = 30) -> float:
    """Warms up, then queues about so many ms of calls and waits once; the median of five such runs.

    On a CPU, a call that takes seconds is only timed twice, and the less counts.
    """
    calls = 1
    for _ in range(3):
        if (ms := _run(fn, calls)) > LONG_MS and not ON_GPU:
            return min(ms, _run(fn, 1))
        calls = int(np.clip(queued_ms / ms, 1, 500))
    return statistics.median(_run(fn, calls) for _ in range(5))


@functools.cache
def bytes_per_ms() -> float:
    x = normal(jax.ShapeDtypeStruct((2**27,), "float32"))
    return 2 * x.nbytes / in_jax("copy", jax.numpy.negative, x)().times["copy"]


@functools.cache
def multiplications_per_ms(dtype: str, tf32: bool) -> float:
    """Of a large matrix product."""
    torch.backends.cuda.matmul.allow_tf32, size = tf32, 4096
    square = torch.ones(size, size, device="cuda", dtype=getattr(torch, dtype))
    return size**3 / milliseconds(lambda: square @ square)


def _run(fn: Callable[[], Any], calls: int) -> float:
    start = CLOCK()
    for _ in range(calls):
        out = fn()
    jax.block_until_ready(out)
    _synchronize()
    return (CLOCK() - start) / calls * 1e3


@contextlib.contextmanager
def _unrolling(unroll: int) -> Iterator[None]:
    """Unrolls every scan that is traced, also in a library that has no option for it."""
    scan = jax.lax.scan
    jax.clear_caches()
    with mock.patch.object(jax.lax, "scan", lambda *args, **options: scan(*args, **options | {"unroll": unroll})):
        yield
    jax.clear_caches()


def prepare(contenders: Sequence[Contender]) -> None:
    """Starts to compile them one after another, so that XLA tunes a kernel that they share only once."""
    thread = concurrent.futures.ThreadPoolExecutor(1)
    for contender in contenders:
        contender.prepare(thread)
    thread.shutdown(wait=False)


def _compile(thread: Executor, fn: Callable[..., Any], *args: Any) -> Future[jax.stages.Compiled]:
    lowered = jax.jit(fn).lower(*args)

    def on_a_free_core() -> jax.stages.Compiled:
        with _CORES:
            return lowered.compile()

    _COMPILING.append(thread.submit(on_a_free_core))
    return _COMPILING[-1]


def in_jax(
    label: str, fn: Callable[..., Any], *args: Any, short: bool = False, unroll: bool = False, comparable: bool = True
) -> Contender:
    """`jit(fn)(*args)`. It may be `short`, and with `unroll` its scans take 16 steps at a time."""
    copies = [args] * COPIES  # Separate arguments, so that XLA cannot merge the copies.
    programs: dict[str, Future[jax.stages.Compiled]] = {}

    def start_compiling(thread: Executor) -> None:
        if programs:
            return
        with _unrolling(16) if unroll else contextlib.nullcontext():
            programs["one"] = _compile(thread, lambda *args: fn(*args), *args)
            if short:
                programs["copies"] = _compile(thread, lambda copies: [fn(*copy) for copy in copies], copies)

    def measure() -> Measurement:
        program = programs["one"].result()
        ms = milliseconds(lambda: program(*args))
        if short and ms < SHORT_MS:
            repeated = programs["copies"].result()
            ms = min(ms, milliseconds(lambda: repeated(copies)) / COPIES)
        use = program.memory_analysis()
        peak = use.argument_size_in_bytes + use.output_size_in_bytes + use.temp_size_in_bytes
        return Measurement(
            {f"{label} ×16" if unroll else label: ms}, peak / 1e6, program(*args) if comparable else None
        )

    return Contender(measure, start_compiling)


def wait_for_compiler() -> None:
    """XLA times kernels while it compiles, so compiling and measuring would disturb each other."""
    concurrent.futures.wait(_COMPILING)
    _COMPILING.clear()


def in_torch(make: Callable[[], TorchCall], capture: bool = True) -> Contender:
    """The call that `make` gives, run eagerly and, if it can be captured, replayed as a CUDA graph."""

    def measure() -> Measurement:
        call = make()
        times = {"PyTorch eager": milliseconds(call.run)}
        if not ON_GPU:
            return Measurement(times, None, call.results())
        torch.cuda.reset_peak_memory_stats()
        before = torch.cuda.memory_allocated()
        results = call.run()
        peak = torch.cuda.max_memory_allocated() - before + sum(t.nbytes for t in call.inputs)
        if capture:
            ms, results = _replay(call, 1)
            times["PyTorch graph"] = min(ms, _replay(call, COPIES)[0]) if ms < SHORT_MS else ms
        return Measurement(times, peak / 1e6, call.as_ours(results))

    return Contender(measure)


def _replay(call: TorchCall, copies: int) -> tuple[float, Sequence[torch.Tensor]]:
    """The ms of each call in a graph of `copies`, and the results that its replay left."""
    graph, stream = torch.cuda.CUDAGraph(), torch.cuda.Stream()
    torch.cuda.synchronize()
    with torch.cuda.stream(stream):  # Libraries set up each stream at its first use, which cannot be captured.
        call.run()
    with torch.cuda.graph(graph, stream=stream, capture_error_mode="thread_local"):
        results = [call.run() for _ in range(copies)]
    return milliseconds(graph.replay) / copies, results[0]


def kernel_milliseconds(call: TorchCall) -> float:
    """The sum of a call's kernels' times on the device. The profiler may slow later launches, so call this last."""
    milliseconds(call.run)
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CUDA]) as profile:
        call.run()
        torch.cuda.synchronize()
    events = profile.profiler.kineto_results.events()  # profile.events() is too slow for 30,000 kernels.
    on_device = [event for event in events if event.device_type() == torch.autograd.DeviceType.CUDA]
    return sum(event.duration_ns() for event in on_device if not event.name().startswith(("Memcpy", "Memset"))) / 1e6


def relative_error(actual: Any, expected: Any) -> float:
    """The worst among two trees' leaves, or NaN."""

    def tensor(v: Any) -> torch.Tensor:
        return (v if torch.is_tensor(v) else torch.from_dlpack(v)).detach().to(torch.float64)

    def error(a: Any, e: Any) -> float:
        a, e = tensor(a), tensor(e)
        return float((a.reshape(e.shape) - e).norm() / e.norm())

    return float(np.max([error(a, e) for a, e in zip(jax.tree.leaves(actual), jax.tree.leaves(expected), strict=True)]))
