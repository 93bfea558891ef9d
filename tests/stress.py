"""Stresses every operation on a GPU. Each part runs in fresh processes, and any failure makes the exit status 1."""

import argparse
import collections
import concurrent.futures
import gc
import importlib
import itertools
import multiprocessing
import os
import resource
import subprocess
import sys
import tempfile
import time
from functools import partial
from pathlib import Path

os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")
os.environ.setdefault("OPENBLAS_NUM_THREADS", "1")  # The oracles run in a process for each core.
os.environ["XLA_FLAGS"] = "--xla_gpu_autotune_level=0 --xla_gpu_enable_triton_gemm=false " + os.getenv("XLA_FLAGS", "")

import jax
import numpy as np

import every_kernel
import jax_cudnn as jc
from support import assert_close, bits

NATIVE = ("cudnn", "fused")
PAIRS = [(operation, "fused") for operation in ("scan", "decode", "rnnt", "joint")]
PAIRS += itertools.product(("rnn", "ctc", "conv", "norm"), NATIVE)
WITH_ORACLES = sorted(path.parent.name for path in Path(__file__).parent.glob("*/problems.py"))


def one_problem(implementations, seed):
    """Returns each implementation's outcome: "agreed", "declined", or what went wrong."""
    operation = WITH_ORACLES[seed % len(WITH_ORACLES)]
    check, outcomes = importlib.import_module(f"{operation}.problems").check_random_problem, []
    for implementation in implementations:
        try:
            outcome = "agreed" if check(seed, implementation) else "declined"
        except Exception as error:
            outcome = "FAILED"
            print(f"{operation} {implementation}, seed {seed}: {error!r:.1500}", flush=True)
        outcomes.append((operation, implementation, outcome))
    return outcomes


def random(options):
    """Every implementation agrees with the float64 oracle on random problems."""
    seeds, counts = range(options.seed, options.seed + options.problems), collections.Counter()
    with concurrent.futures.ProcessPoolExecutor(options.workers, multiprocessing.get_context("spawn")) as pool:
        for done, outcomes in enumerate(pool.map(partial(one_problem, options.implementations), seeds), 1):
            counts.update(outcomes)
            if done % 200 == 0:
                print(f"{done} problems", flush=True)
    for key, count in sorted(counts.items()):
        print(*key, count)
    assert not any(outcome == "FAILED" for *_, outcome in counts)


def gated_scan(x, w, implementation):
    def step(h, x):
        new, gate = jax.numpy.split(h @ w, 2, 1)
        return (h + jax.nn.sigmoid(gate) * (jax.numpy.tanh(new + x) - h),) * 2

    return jc.scan(step, x[0], x, implementation=implementation)[1]


def workload(operation, implementation, batch, steps, width, dtype="float32", line=32):
    """A jitted value-and-gradient, and its arguments."""
    rng = np.random.default_rng(0)
    normal = lambda *shape, scale=1.0: (scale * np.resize(rng.standard_normal(100_003, "f"), shape)).astype(dtype)
    if operation == "scan":
        fn, args = gated_scan, (normal(steps, batch, width), normal(width, 2 * width, scale=width**-0.5))
    elif operation == "rnn":
        weights = [jc.CellWeights(*(normal(4 * width, width, scale=width**-0.5) for _ in range(2)))]
        fn, args = lambda *args, **how: jc.lstm(*args, **how)[0], (normal(batch, steps, width), weights)
    elif operation == "ctc":
        fn, args = jc.ctc_loss, (normal(batch, steps, width), rng.integers(1, width, (batch, min(steps // 2, 100))))
    elif operation == "decode":
        fn, args = lambda x, **how: jc.ctc_beam_search(x, **how)[2], (normal(batch, steps, width, scale=3.0),)
    elif operation == "rnnt":
        fn, args = jc.rnnt_loss, (normal(batch, steps, line + 1, width), rng.integers(1, width, (batch, line)))
    elif operation == "joint":
        features = normal(batch, steps, width), normal(batch, line + 1, width)
        fn = lambda floats, labels, **how: jc.rnnt_joint_loss(*floats, None, labels, **how)
        args = (*features, normal(width, width, scale=width**-0.5)), rng.integers(1, width, (batch, line))
    elif operation == "conv":
        fn, args = partial(jc.conv_transpose, strides=2), (normal(batch, steps, line, width), normal(4, 4, 3, width))
    else:
        fn, args = partial(jc.divisive_normalization, alpha=1.0), (normal(batch, steps, line, width),) * 2
    loss = lambda *args: (fn(*args, implementation=implementation).astype("f") ** 2).sum()
    return jax.jit(jax.value_and_grad(loss)), jax.device_put(args)


def small_workloads():
    return [workload(*pair, 4, 12, 16) for pair in PAIRS]


def run(fn, args):
    return bits(fn(*args))


def threads(options):
    """Eight threads calling at once get the bits that one thread gets, from their first call on."""
    jobs, rounds = small_workloads(), 10_000  # A dropped wait shows once in thousands of calls.
    with concurrent.futures.ThreadPoolExecutor(8) as pool:
        results = list(pool.map(lambda job: run(*job), jobs * rounds))
    alone = [run(*job) for job in jobs]
    names = itertools.cycle(PAIRS)
    differing = collections.Counter(name for name, a, b in zip(names, results, alone * rounds) if a != b)
    assert not differing, differing
    print(f"{len(results)} calls from 8 threads agree")


def compiling(options):
    """Eight threads that compile at once, into an empty cache, get the bits that programs made later get."""
    sizes = [(*pair, 4, 12, width) for width in (16, 24, 40) for pair in PAIRS]
    with tempfile.TemporaryDirectory() as folder, concurrent.futures.ThreadPoolExecutor(8) as pool:
        os.environ["JAX_CUDNN_CACHE_DIR"] = folder
        together = list(pool.map(lambda size: run(*workload(*size)), sizes))
        jax.clear_caches()
        assert together == [run(*workload(*size)) for size in sizes]
    print(f"{len(sizes)} programs from 8 threads agree")


def run_small_workloads(_):
    return [run(*job) for job in small_workloads()]


def cold_cache(options):
    """Four processes that fill one empty cache at once get the bits of a fifth, which finds it full."""
    with tempfile.TemporaryDirectory() as folder:
        os.environ |= {"JAX_CUDNN_CACHE_DIR": folder, "JAX_CUDNN_AUTOTUNE": "0"}
        results, entries = [], []
        for count in (4, 1):
            with concurrent.futures.ProcessPoolExecutor(count, multiprocessing.get_context("spawn")) as pool:
                results += pool.map(run_small_workloads, range(count))
            entries.append({path.name: path.stat().st_ino for path in Path(folder).iterdir()})
    assert entries[0] and entries[0] == entries[1], "the fifth process compiled again"
    assert all(result == results[0] for result in results)
    print(f"5 processes agree, with {len(entries[0])} kernels")


def memory_in_use():
    """MB on the host, in XLA's allocator, and on the device in all, which counts what cuDNN takes for itself."""
    gc.collect()
    host = int(Path("/proc/self/statm").read_text().split()[1]) * resource.getpagesize()
    query = ["nvidia-smi", "--query-compute-apps=pid,used_memory", "--format=csv,noheader,nounits"]
    by_process = dict(map(int, line.split(",")) for line in subprocess.check_output(query, text=True).splitlines())
    device = by_process.get(os.getpid(), sum(by_process.values())) * 2**20  # A container hides the process's number.
    assert device, "nvidia-smi shows no process"
    return np.array([host, jax.devices()[0].memory_stats()["bytes_in_use"], device]) / 1e6


def assert_bounded(name, work, rounds, limits):
    """Memory may grow in the first two rounds, while caches fill, but hardly in the rest."""
    use = []
    for index in range(rounds):
        work(index)
        use.append(memory_in_use())
        print(
            f"{name}, round {index + 1}:",
            "host {:.0f} MB, XLA {:.1f} MB, device {:.0f} MB".format(*use[-1]),
            flush=True,
        )
    assert (use[-1] - use[1] < limits).all()


def steps(options):
    """Memory stays bounded over 10,000 steps."""
    jobs = small_workloads()

    def thousand_steps(_):
        for _ in range(1000):
            jax.block_until_ready([fn(*args) for fn, args in jobs])

    assert_bounded("10,000 steps", thousand_steps, 10, (20, 1, 10))


def shapes(options):
    """Memory stays bounded over 500 shapes, apart from the programs that JAX keeps."""

    def one_shape(n):
        fn, args = workload(*PAIRS[n % len(PAIRS)], 1 + n % 25, 4 + n // 25, 16)
        assert np.isfinite(fn(*args)[0])

    with concurrent.futures.ThreadPoolExecutor(4) as pool:

        def hundred_shapes(index):
            list(pool.map(one_shape, range(100 * index, 100 * index + 100)))
            jax.clear_caches()

        assert_bounded("500 shapes", hundred_shapes, 5, (300, 1, 100))


def numbered_cell(number, x, w, implementation):
    """A scan whose step is written otherwise for each number below 256."""
    jnp = jax.numpy
    functions = jnp.tanh, jax.nn.sigmoid, jnp.sin, jax.nn.soft_sign
    first, second, third, last = (functions[number >> shift & 3] for shift in (0, 2, 4, 6))

    def step(h, x):
        return (last(first(h @ w / 2 + x) * second(h) + third(x - h)) / 2,) * 2

    return jc.scan(step, x[0], x, implementation=implementation)[1]


def cells(options):
    """200 different cells agree with `lax.scan`, and memory stays bounded."""
    rng = np.random.default_rng(0)
    x, w = rng.standard_normal((12, 4, 16), "f"), rng.standard_normal((16, 16), "f") / 4

    def one_cell(number):
        actual, expected = (jax.jit(partial(numbered_cell, number, implementation=i))(x, w) for i in ("fused", "xla"))
        assert_close(actual, expected, 3e-3)

    with concurrent.futures.ThreadPoolExecutor(4) as pool:

        def forty_cells(index):
            list(pool.map(one_cell, range(40 * index, 40 * index + 40)))
            jax.clear_caches()

        assert_bounded("200 cells", forty_cells, 5, (300, 1, 100))


def plans(options):
    """Memory stays bounded over more convolutions than cuDNN's plans are kept for, and dropped plans come back."""
    x, kernel = np.arange(8, dtype="f").reshape(1, 2, 2, 2), np.eye(2, dtype="f").reshape(2, 1, 1, 2)

    def one_call(dilation):  # It changes nothing in a window of 1, but makes a problem of its own.
        ints = {"strides": np.ones(2, int), "padding": np.zeros(2, int), "dilation": np.array([1, dilation])}
        results = x, jax.ShapeDtypeStruct((2**20,), np.uint8)  # With a workspace.
        return jax.ffi.ffi_call("jax_cudnn_conv_forward", results)(x, kernel, **ints, tf32=False, autotune=False)[0]

    def many_calls(index):
        first = 1 + 1100 * (index % 3)
        assert (np.array(jax.jit(lambda: [one_call(first + i) for i in range(1100)])()) == x).all()
        jax.clear_caches()

    jc.register_targets()
    assert_bounded("1,100 plans", many_calls, 4, (100, 1, 10))


def out_of_memory(options):
    """Running out of memory raises an error, and the next call works."""
    os.environ["XLA_PYTHON_CLIENT_MEM_FRACTION"] = "0.02"
    for implementation in NATIVE:
        small = workload("rnn", implementation, 4, 12, 16)
        before = run(*small)
        rows = jax.devices()[0].memory_stats()["bytes_limit"] // (5 * 1000 * 256 * 4)  # x fits; its gates don't.
        try:
            run(*workload("rnn", implementation, rows, 1000, 256))
        except (jax.errors.JaxRuntimeError, ValueError) as error:
            assert "RESOURCE_EXHAUSTED" in str(error), error
            print(f"{implementation}: {str(error)[:110]}")
        else:
            raise AssertionError("the call fitted in memory")
        assert run(*small) == before


def cost(fn, args):
    """The least of five times in ms, and the peak MB."""
    compiled, times = fn.lower(*args).compile(), []
    for _ in range(6):
        start = time.perf_counter()
        jax.block_until_ready([compiled(*args) for _ in range(3)])
        times.append((time.perf_counter() - start) / 3)
    use = compiled.memory_analysis()
    peak = use.argument_size_in_bytes + use.output_size_in_bytes + use.temp_size_in_bytes
    return np.array([min(times[1:]) * 1e3, peak / 1e6])


def scaling(options):
    """At ten times a benchmark's batch or length, time and memory grow no faster than the work, on an idle GPU."""
    sizes = {
        "scan": (32, 256, 256, "float32"),
        "rnn": (32, 256, 256, "bfloat16"),
        "ctc": (32, 500, 1024, "float32"),
        "decode": (32, 400, 500, "float32"),
        "rnnt": (32, 150, 28, "float32", 40),
        "joint": (30, 400, 512, "float16", 90),
        "conv": (128, 32, 64, "bfloat16"),
        "norm": (32, 112, 64, "float32", 112),
    }
    for operation, (batch, length, *rest) in sizes.items():
        base, *larger = (
            cost(*workload(operation, None, b * batch, t * length, *rest)) for b, t in ((1, 1), (10, 1), (1, 10))
        )
        for axis, (slower, bigger) in zip(("batch", "length"), larger / base):
            print(f"{operation}, 10 times the {axis}: {slower:.1f} times the time, {bigger:.1f} times the memory")
            assert slower < 12 and bigger < 10.5


def sanitizer(options):
    """NVIDIA's compute-sanitizer finds no bad access and no race in any of our kernels."""
    os.environ["XLA_FLAGS"] += " --xla_gpu_enable_command_buffer="  # The tools then see each launch by itself.
    os.environ["XLA_FLAGS"] += f" --xla_gpu_gemm_rewrite_size_threshold={2**40}"  # racecheck crashes on cuBLAS.

    def watch(tool, job):
        command = ["compute-sanitizer", "--tool", tool, "--error-exitcode", "1", "--kernel-name", "kns=jax_cudnn"]
        command += ["--report-api-errors", "no"] * (tool == "memcheck")  # XLA probes with calls that may fail.
        command += ["--target-processes", "application-only"]  # Not XLA's compiler.
        command += [sys.executable, every_kernel.__file__, *job]
        # Each array then is an allocation of its own, whose bounds the tool knows.
        environment = os.environ | {"XLA_PYTHON_CLIENT_ALLOCATOR": "platform"}
        done = subprocess.run(command, env=environment, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True)
        print(tool, *job, done.stdout[:6000] if done.returncode else done.stdout.splitlines()[-2:], flush=True)
        return done.returncode

    with concurrent.futures.ThreadPoolExecutor(options.workers) as pool:
        runs = [pool.submit(watch, tool, job) for job in every_kernel.JOBS for tool in ("memcheck", "racecheck")]
        written, launched = every_kernel.written(), every_kernel.launched()
        print(f"The jobs launch {len(written & launched)} of {len(written)} kinds of kernel", *written ^ launched)
    assert launched == written and not any(run.result() for run in runs)


PARTS = {
    part.__name__: part
    for part in (random, threads, compiling, cold_cache, steps, shapes, cells, plans, out_of_memory, scaling, sanitizer)
}


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--parts", nargs="+", choices=PARTS, default=list(PARTS))
    parser.add_argument("--problems", type=int, default=500 * len(WITH_ORACLES))
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--implementations", nargs="+", choices=("xla", *NATIVE), default=("xla", *NATIVE))
    parser.add_argument("--workers", type=int, default=min(os.cpu_count(), 16))
    options, failed = parser.parse_args(), []
    for name in options.parts:
        print(f"== {name}: {PARTS[name].__doc__}", flush=True)
        process = multiprocessing.get_context("spawn").Process(target=PARTS[name], args=(options,))
        process.start()
        process.join()
        failed += [name] * bool(process.exitcode)
    sys.exit(f"failed: {', '.join(failed)}" if failed else 0)


if __name__ == "__main__":
    main()
