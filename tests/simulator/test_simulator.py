"""The simulator: it agrees with the oracle on kernels that are right on a GPU, and catches those that are wrong."""

import dataclasses

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import simulator
from ctc import problems as ctc_problems
from jax_cudnn import _cuda as cuda
from norm import problems as norm_problems
from support import stand_in
from support.gpus import SMALL

pytestmark = simulator.needs_compiler


@pytest.mark.parametrize("operation", [ctc_problems, norm_problems], ids=["ctc", "norm"])
def test_kernels_agree_with_their_oracles(operation):
    with simulator.gpu(), stand_in.quick_compiles():
        assert operation.check_random_problem(0, "fused")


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
