"""The simulator: it agrees with the oracle on kernels that are right on a GPU, and catches those that are wrong."""

import dataclasses
from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import simulator
from ctc import problems as ctc_problems
from jax_cudnn import _cuda as cuda
from norm import problems as norm_problems
from rnn.problems import TOLERANCES, Case, forcing
from support import assert_close, stand_in
from support.gpus import GPUS

pytestmark = simulator.needs_compiler

# It holds one team at a time, so that a second one needs another wave.
SMALL = dataclasses.replace(GPUS["A100"], name="a small GPU", multiprocessors=2)
HIGHEST = {"precision": "highest"}


@pytest.mark.parametrize(
    "kind, record, cell, dtype, options",
    [
        ("teams", GPUS["H100"], "lstm", "float32", {}),
        ("teams", GPUS["H100"], "gru", "bfloat16", {}),
        ("teams", GPUS["H100"], "lstm", "float16", {"projection": 24}),
        ("teams", GPUS["A100"], "lstm", "bfloat16", {}),
        ("teams", SMALL, "gru", "float32", {}),
        ("teams", GPUS["H100"], "lstm", "float64", {}),
        ("teams", GPUS["A100"], "gru", "float64", {}),
        ("narrow", GPUS["H100"], "lstm", "float32", HIGHEST),
        ("narrow", SMALL, "gru", "float32", HIGHEST),
        ("narrow", GPUS["H100"], "lstm", "float32", {"hidden": 16, "batch": 99, "steps": 2, **HIGHEST}),
        ("narrow", GPUS["H100"], "tanh", "float32", {"hidden": 100, **HIGHEST}),
        ("narrow", GPUS["H100"], "tanh", "bfloat16", {}),
        ("narrow", GPUS["H100"], "gru", "float16", {"hidden": 70}),
        ("narrow", GPUS["H100"], "lstm", "float32", {"hidden": 72, "projection": 20, **HIGHEST}),
        ("tiled", GPUS["H100"], "gru", "float16", {}),
        ("tiled", SMALL, "lstm", "float32", HIGHEST),
        ("streamed", SMALL, "lstm", "bfloat16", {"hidden": 200, "reverses": (False,), "steps": 3}),
        ("stepwise", GPUS["H100"], "gru", "float32", {}),
        ("stepwise", GPUS["H100"], "lstm", "bfloat16", {}),
        ("stepwise", GPUS["H100"], "lstm", "float32", {"projection": 21, "steps": 17}),
    ],
    ids=lambda value: getattr(value, "name", str(value)),
)
def test_recurrent_kernels_agree_with_the_oracle(kind, record, cell, dtype, options, request):
    """A team has two blocks, and each direction two tiles of rows."""
    case = Case(cell, dtype, batch=9, steps=6, hidden=40, reverses=(False, True), ragged=True, resets=True)
    case = dataclasses.replace(case, **options)
    arrays, indices = case.data()
    request.addfinalizer(partial(jax.config.update, "jax_enable_x64", jax.config.jax_enable_x64))
    jax.config.update("jax_enable_x64", dtype == "float64")  # For all threads, as a launch may run on another.
    with simulator.gpu(record), stand_in.quick_compiles(), forcing(kind, seed=0 if kind == "tiled" else None):
        actual = case.function("fused")(*arrays, **indices)
    is_tf32 = dtype == "float32" and not case.precision
    assert_close(actual, case.expected(arrays, indices), TOLERANCES["tf32" if is_tf32 else dtype])


@pytest.mark.parametrize("operation", [ctc_problems, norm_problems], ids=["ctc", "norm"])
def test_other_kernels_agree_with_their_oracles(operation):
    with simulator.gpu(), stand_in.quick_compiles():
        assert operation.check_random_problem(0, "fused")


@pytest.mark.parametrize("seed", [4, 6, 7, 10, 15])
def test_the_normalization_kernels_take_every_option(seed):
    with simulator.gpu(), stand_in.quick_compiles():
        norm_problems.check_random_options(seed, "fused")


X = np.arange(64, dtype=np.float32)
ONE_BLOCK = cuda.Grid(1, len(X), shared_bytes=X.nbytes)
CLUSTER = dataclasses.replace(ONE_BLOCK, blocks=2, cluster=2)
KERNEL = """
#include "_cuda/kernels/async_copy.cuh"
__global__ void Kernel(float* x, float* y) {
  extern __shared__ float shared[];
  __shared__ uint64_t word;
  const Barrier barrier{SharedAddress(&word)};
  const int i = threadIdx.x;
  %s
}
"""


def run(body, grid=ONE_BLOCK, **options):
    """What a kernel with this body makes of X."""
    y = cuda.Output(X.shape, X.dtype)
    launch = lambda x: cuda.launch("_cuda/kernels/cluster.cuh", "Kernel", grid, x, y, source=KERNEL % body)[y]
    with simulator.gpu(**options):
        return np.asarray(jax.jit(launch)(jnp.asarray(X)))


SEND = """
  if (i == 0) barrier.Init(1);
  SyncCluster();
  asm("st.async.weak.shared::cluster.mbarrier::complete_tx::bytes.b32 [%0], %1, [%2];"
      :: "r"(InBlock(1 - blockIdx.x, SharedAddress(shared + i))), "r"(__float_as_uint(x[i])),
         "r"(InBlock(1 - blockIdx.x, barrier.address)));
  if (i == 0) barrier.ArriveExpecting(256);
"""
# Each reverses X, but only with its wait in place of WAIT.
RACES = {
    "read after write": ("shared[i] = x[i]; WAIT; y[i] = shared[63 - i];", "__syncthreads()", ONE_BLOCK),
    "write after read": (
        "shared[i] = x[i]; __syncthreads(); y[i] = shared[63 - i]; WAIT; shared[i] = 0;",
        "__syncthreads()",
        ONE_BLOCK,
    ),
    "within a warp": ("shared[i] = x[i ^ 32]; WAIT; y[i] = shared[i ^ 31];", "__syncwarp()", ONE_BLOCK),
    "cp.async": (
        "StartCopy(shared[i], x + i); CommitCopies(); WAIT; __syncthreads(); y[i] = shared[63 - i];",
        "AwaitCopies<0>()",
        ONE_BLOCK,
    ),
    "st.async": (SEND + "WAIT; y[i] = shared[63 - i]; barrier.Wait(0); SyncCluster();", "barrier.Wait(0)", CLUSTER),
}


@pytest.mark.parametrize("name", RACES)
def test_a_missing_wait_gives_wrong_numbers(name):
    body, wait, grid = RACES[name]
    is_right = lambda wait, seed: np.array_equal(run(body.replace("WAIT", wait), grid, seed=seed), X[::-1])
    assert all(is_right(wait, seed) for seed in range(3))
    assert not all(is_right("", seed) for seed in range(3))


def test_the_seed_fixes_the_order_of_threads():
    order = lambda seed: run("if (i == 0) *shared = 0; __syncthreads(); y[i] = atomicAdd(shared, 1);", seed=seed)
    assert order(0).tolist() == order(0).tolist() != order(1).tolist()


def test_unwritten_memory_holds_nan():
    assert np.isnan(run("if (i % 2) y[i] = shared[i];")).all()


SPIN = 'unsigned n; do asm("ld.acquire.gpu.global.u32 %0, [%1];" : "=r"(n) : "l"((unsigned*)x)); while (!n);'


@pytest.mark.parametrize(
    "body, message",
    [
        ("i ? __syncthreads() : __syncwarp();", "deadlock; 63 wait for __syncthreads.* 1 wait for other lanes"),
        ("if (i == 0) barrier.Init(1); __syncthreads(); barrier.Wait(0);", "deadlock; 64 wait for an mbarrier"),
        (SPIN, "deadlock; 64 wait for a change in global memory"),
        ("y[i + 1] = 0;", "thread 63,0,0 of block 0,0,0 reads or writes out of bounds"),
        ("y[i - 1] = 0;", "out of bounds, beside an array of 256 bytes"),
        ("y[i] = x[i + 1];", "thread 63,0,0 .* out of bounds"),
        ("x[i] = 0;", "writes to an operand"),
        ("shared[i + 1] = 0;", "thread 63,0,0 .* out of bounds"),
        ("shared[i - 1] = 0;", "out of bounds, beside shared memory"),
        ("__shared__ float few[63]; few[i] = 0;", "index 63 out of bounds"),
        ("if (i == 1) *y = __ldg((float4*)(x + i)).x;", "misaligned address"),
        ('asm("griddepcontrol.wait;");', "griddepcontrol_wait. is not a member of .ptx"),
    ],
)
def test_a_fault_is_an_error(body, message):
    with pytest.raises(RuntimeError, match=message):
        run(body)


def test_a_block_must_not_leave_before_its_messages():
    with pytest.raises(RuntimeError, match="a block that has exited"):
        run(SEND, CLUSTER)


def test_an_endless_loop_is_an_error():
    with pytest.raises(RuntimeError, match="timed out"):
        run("while (*(volatile float*)x == 0);", timeout=0.2)


def test_a_cooperative_grid_must_fit():
    with pytest.raises(RuntimeError, match="would refuse to launch"):
        run("", cuda.Grid(5, 1024, cooperative=True), record=SMALL)
