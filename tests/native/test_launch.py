"""The one handler, and how Python describes a launch to it."""

import concurrent.futures
import os
import subprocess
import sys
from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jax_cudnn as jc
from jax_cudnn import _cuda as cuda
from jax_cudnn._core import extension
from support import kernels_in, lower_for_cuda

pytestmark = pytest.mark.compiler

SOURCE = """
#include "_cuda/kernels/types.cuh"
namespace jax_cudnn {
struct Term { bool negate; double scale; int64_t shift; };
struct Sum { const float *x, *absent; float* y; Term terms[2]; int first_row; int* counter; };
// y[row] = kBias + the terms of x[row], and 1000 for each block of its wave that ran before it or beside it.
template <int kBias> __global__ void Add(const __grid_constant__ Sum sum, float factor) {
  const int row = sum.first_row + blockIdx.y;
  float total = kBias + (sum.absent != nullptr);
  for (const Term& t : sum.terms) total += (t.negate ? -1 : 1) * t.scale * sum.x[row] + (t.shift >> 32);
  sum.y[row] = factor * total + 1000 * (atomicAdd(sum.counter, 1) >= gridDim.y);
}
template <typename T> __global__ void Round(const float* x, T* y, float* back) {
  back[threadIdx.x] = y[threadIdx.x] = x[threadIdx.x];
}
}
"""


@pytest.fixture(scope="module")
def header(tmp_path_factory):
    path = tmp_path_factory.mktemp("kernels") / "sample.cuh"
    path.write_text(SOURCE)
    return str(path)


def add(header, x, bias=0, wave=3, **changes):
    """Gives 2 * (bias - x + 3)."""
    y = cuda.Output(x.shape, x.dtype, over=x)
    terms = [dict(negate=n, scale=np.float64(s), shift=np.int64(k << 32)) for n, s, k in ((True, 4, 1), (False, 3, 2))]
    counter = cuda.Output((1,), np.int32, zeroed=True)
    fields = dict(x=x, absent=None, y=y, terms=terms, first_row=cuda.WAVE_START, counter=counter) | changes
    return cuda.launch(header, f"Add<{bias}>", cuda.Grid((1, len(x)), 1, wave=wave), fields, 2.0)[y]


X = np.arange(8, dtype="f")


@pytest.mark.gpu
def test_scalars_structs_and_waves(header):
    np.testing.assert_array_equal(jax.jit(partial(add, header))(X), 2 * (3 - X))


@pytest.mark.gpu
@pytest.mark.parametrize("dtype", ["float16", "bfloat16"])
def test_16_bit_floats_round_as_numpy_does(header, rng, dtype):
    ties = 1 + np.arange(16) * 2.0**-11, 1 + np.arange(16) * 2.0**-8
    x = np.r_[rng.normal(size=200) * 10.0 ** rng.integers(-7, 4, 200), *ties, 0, np.inf, -np.inf, np.nan].astype("f")

    def there_and_back(x):
        y, back = cuda.Output(x.shape, dtype), cuda.Output(x.shape, x.dtype)
        return cuda.launch(header, f"Round<{cuda.ctype(dtype)}>", cuda.Grid(1, len(x)), x, y, back)[back]

    np.testing.assert_array_equal(jax.jit(there_and_back)(x), x.astype(jnp.dtype(dtype)).astype("f"))


@pytest.mark.parametrize(
    "changes", [dict(first_row=0.0), dict(first_row=np.int64(0)), dict(absent=np.int64(0)), dict(extra=None)], ids=str
)
def test_parameters_that_the_kernel_does_not_declare_fail_to_compile(header, changes):
    with pytest.raises(extension.CompileError, match="parameter 0"):
        jax.eval_shape(partial(add, header, wave=8, **changes), X)


def test_waves_need_a_kernel_that_is_told_of_them(header):
    with pytest.raises(NotImplementedError, match="cannot launch Add<0>"):
        jax.eval_shape(partial(add, header, first_row=0), X)


def test_the_image_travels_in_the_program(header):
    program = lower_for_cuda(partial(add, header), X)
    assert kernels_in(program) == ["Add<0>"] and len(program) > 2000


@pytest.mark.gpu
def test_old_images_are_unloaded_but_programs_keep_working(header):
    def chain(x):  # Long enough for XLA to make a CUDA graph of it.
        for _ in range(8):
            x = add(header, x, 1)
        return x

    native, device = extension.load(), extension.gpu().local_hardware_id
    programs = [jax.jit(partial(add, header, bias=bias)) for bias in range(2, 10)]
    chained, expected = jax.jit(chain), X
    for _ in range(8):
        expected = 2 * (4 - expected)
    before = native.set_most_images(2)
    try:
        for _ in range(3):
            np.testing.assert_array_equal(chained(X), expected)
            np.testing.assert_array_equal(programs[0](X), 2 * (5 - X))
            held = native.count_images(device)  # By graphs, also those of other tests.
            for bias, program in enumerate(programs, 2):
                np.testing.assert_array_equal(program(X), 2 * (bias + 3 - X))
            assert native.count_images(device) <= held + 2
    finally:
        native.set_most_images(before)


@pytest.mark.gpu
def test_threads_compile_and_launch_at_once(header):
    def run(thread):
        bias = 20 + thread // 2
        program = jax.jit(partial(add, header, bias=bias))
        return all((np.asarray(program(X)) == 2 * (bias + 3 - X)).all() for _ in range(20))

    with concurrent.futures.ThreadPoolExecutor(8) as pool:
        assert all(pool.map(run, range(8)))


@pytest.mark.gpu
def test_an_exported_program_needs_no_compiler(rng, tmp_path):
    logits = rng.normal(size=(2, 9, 5)).astype("f")
    loss = jax.jit(partial(jc.ctc_loss, labels=[[1, 2], [3, 3]], implementation="fused"))
    (tmp_path / "program").write_bytes(jax.export.export(loss, disabled_checks=jc.export_checks())(logits).serialize())
    np.save(tmp_path / "logits.npy", logits)
    script = (
        "import jax, jax_cudnn as jc, numpy as np; jc.register_targets();"
        "program = jax.export.deserialize(bytearray(open('program', 'rb').read()));"
        "np.save('loss.npy', program.call(np.load('logits.npy')))"
    )
    package = os.path.dirname(os.path.dirname(jc.__file__))
    absent = dict(JAX_CUDNN_NVRTC=str(tmp_path / "absent.so"), JAX_CUDNN_CACHE_DIR=str(tmp_path), PYTHONPATH=package)
    subprocess.run([sys.executable, "-c", script], cwd=tmp_path, env=os.environ | absent, check=True, timeout=120)
    np.testing.assert_array_equal(np.load(tmp_path / "loss.npy"), loss(logits))


@pytest.mark.gpu
def test_the_driver_describes_the_gpu():
    device = extension.gpu()
    record = cuda.Gpu(**extension.load().describe_device(device.local_hardware_id))
    assert "{}.{}".format(*record.capability) == device.compute_capability
    assert record.multiprocessors == device.core_count
    assert 48 * 1024 < record.shared_bytes_per_block <= record.shared_bytes_per_multiprocessor
    assert (record.largest_cluster > 1) == (record.capability >= (9, 0))
