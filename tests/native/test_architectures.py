"""Every kind of kernel compiles for every supported GPU, and fits its registers and shared memory."""

import math
import re
from unittest import mock

import jax
import numpy as np
import pytest

import every_kernel
import jax_cudnn as jc
from jax_cudnn import _cuda as cuda
from jax_cudnn._cuda import compiler, nvrtc
from support import kernels_in, lower_for_cuda
from support.gpus import GPUS, planning_for

pytestmark = pytest.mark.compiler

REGISTERS = 65_536  # Of a multiprocessor, on all of them.
DTYPES = ("float32", "bfloat16", "float16")


@pytest.fixture
def launches(installed):
    """Each launch's grid, and the assembler's report on its kernel."""
    reports, logs, found, real_launch = {}, [], [], cuda.launch

    def build(source, kernel, gpu):
        if (source, kernel) not in reports:
            options = [*compiler.options_for(gpu), "--ptxas-options=-v"]
            options += ["--no-cache"] * (nvrtc.load().version >= (12, 9))  # A cached kernel comes with no report.
            reports[source, kernel] = nvrtc.load().compile(source, compiler.headers_of(source), kernel, options)
        logs.append(reports[source, kernel].log)
        return reports[source, kernel]

    def launch(header, kernel, grid, *arguments, **generated):
        results = real_launch(header, kernel, grid, *arguments, **generated)
        found.append((kernel, grid, logs[-1]))
        return results

    with mock.patch.object(compiler, "build", build), mock.patch.object(cuda, "launch", launch):
        yield found


@pytest.mark.parametrize("operation", every_kernel.OPERATIONS)
@pytest.mark.parametrize("name", GPUS)
def test_kernels_compile_and_fit(launches, name, operation):
    """The GPUs take turns with the dtypes, and each compiles every third problem; the oldest, all."""
    gpu, turn = GPUS[name], list(GPUS).index(name)
    if 10 * gpu.capability[0] + gpu.capability[1] not in nvrtc.load().architectures:
        pytest.skip(f"{nvrtc.load()} is older than this GPU")
    with planning_for(gpu):
        problems = list(every_kernel.OPERATIONS[operation](DTYPES[turn // 3]))
        for fn, args in problems[turn % 3 :: 3] if turn else problems:
            lower_for_cuda(fn, *args)
    assert_fit(launches, gpu)


@pytest.mark.parametrize("name", ["A100", "RTX5090"])
def test_recurrent_kernels_compile_and_fit_in_float64(launches, name, x64):
    with planning_for(GPUS[name]):
        for fn, args in list(every_kernel.rnn("float64"))[2::3]:
            lower_for_cuda(fn, *args)
    assert any("TeamSweep" in kernel for kernel, *_ in launches)
    assert_fit(launches, GPUS[name])


def assert_fit(launches, gpu):
    assert launches
    for kernel, grid, report in launches:
        registers = int(re.search(r"Used (\d+) registers", report)[1])
        static_bytes = sum(map(int, re.findall(r"(\d+) bytes smem", report)))
        warps = math.ceil(np.prod(grid.threads) / 32)
        assert warps <= 32 and warps * 32 * 8 * math.ceil(registers / 8) <= REGISTERS, kernel
        assert static_bytes + grid.shared_bytes <= gpu.shared_bytes_per_block, kernel
        assert grid.cluster <= gpu.largest_cluster, kernel
        if grid.cooperative:
            by_registers = REGISTERS // (warps * 32 * 8 * math.ceil(registers / 8))
            by_memory = gpu.shared_bytes_per_multiprocessor // (static_bytes + grid.shared_bytes + 1024)
            wave = grid.blocks[0] * min(grid.blocks[1], grid.wave)
            assert wave <= gpu.multiprocessors * min(by_registers, by_memory), kernel


def shaped(*shape, dtype="float32"):
    return jax.ShapeDtypeStruct(shape, dtype)


WEIGHTS = jax.eval_shape(lambda: jc.init_weights(jax.random.key(0), "lstm", 16, 64))


def scan(x, w):
    return jc.scan(lambda h, x: (jax.numpy.tanh(h @ w + x),) * 2, x[0], x)[1]


CALLS = {
    "scan": lambda b, t: (scan, shaped(t, b, 64), shaped(64, 64)),
    "lstm": lambda b, t: (lambda x, w: jc.lstm(x, w)[0], shaped(b, t, 16), WEIGHTS),
    "ctc_loss": lambda b, t: (jc.ctc_loss, shaped(b, t, 29), shaped(b, t // 4, dtype="int32")),
    "beam_search": lambda b, t: (lambda x: jc.ctc_beam_search(x)[2], shaped(b, t, 29)),
    "rnnt_loss": lambda b, t: (jc.rnnt_loss, shaped(b, t, t // 4 + 1, 29), shaped(b, t // 4, dtype="int32")),
    "normalization": lambda b, t: (jc.divisive_normalization, shaped(b, t, 40, 8)),
    "convolution": lambda b, t: (lambda x, k: jc.conv_transpose(x, k, strides=2), shaped(b, t, 64), shaped(4, 3, 64)),
}


@pytest.mark.parametrize("call", CALLS)
def test_another_batch_or_length_compiles_nothing(installed, call):
    def kernels(batch, length):
        fn, *args = CALLS[call](batch, length)
        return set(kernels_in(lower_for_cuda(jax.value_and_grad(lambda *args: fn(*args).sum()), *args)))

    with planning_for(GPUS["H100"]):
        first, misses = kernels(8, 50), compiler.build.cache_info().misses
        assert first and kernels(13, 50) == kernels(32, 177) == first
        assert compiler.build.cache_info().misses == misses


def test_a_t4_gets_all_that_it_can_run(installed):
    with planning_for(GPUS["T4"]):
        choices = {call: jc.explain(*CALLS[call](8, 50), platform="cuda")[0].split()[1] for call in CALLS}
    assert {choices[call] for call in ("lstm", "ctc_loss", "beam_search", "rnnt_loss", "normalization")} == {"fused"}
