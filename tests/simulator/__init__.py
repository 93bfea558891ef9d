"""Runs the real kernels on the CPU. Only `cuda.launch` is replaced, so plans and headers are tested as they are.

| File         | Holds                                                                  |
| ------------ | ---------------------------------------------------------------------- |
| `build.py`   | Turns a kernel's source into a program for the host, with g++ 12+      |
| `cuda.h`     | CUDA's keywords, types and intrinsics. Add an intrinsic here.          |
| `ptx.h`      | A function for each PTX instruction. Add an instruction here.          |
| `runtime.cc` | Threads as fibers, their random order, barriers and guarded memory     |

Each launch is a process of its own, so a faulty kernel raises an error and harms no other test. `printf` works.

It reports deadlocks, misaligned accesses, indices past an array of fixed size, and writes to an operand or beside a
buffer. Races show as wrong numbers: unwritten memory holds NaN, and a warp or a block may run far ahead of the others.
It does not model caches, fences, registers, speed or the error of approximate functions, and has no TMA.
"""

import contextlib
import math
import shutil
import subprocess
import tempfile
from functools import partial
from unittest import mock

import jax
import numpy as np
import pytest

from jax_cudnn import _cuda as cuda
from jax_cudnn._core import extension
from jax_cudnn._cuda import parameters
from jax_cudnn._cuda.launch import buffers_of, bytes_of, geometry_of, pointers_of
from simulator import build
from support import gpus, stand_in

needs_compiler = pytest.mark.skipif(shutil.which("g++") is None, reason="the simulator needs g++")


@contextlib.contextmanager
def gpu(record=gpus.H100, seed=0, timeout=120):
    """Lets CPU devices play a GPU. `seed` fixes the order of its threads, and a launch may take `timeout` seconds."""
    cpu_without_cudnn = dict(PLATFORM="cpu", cudnn_obstacle=lambda: "the simulator has no cuDNN")
    with (
        stand_in.all_installed(),
        mock.patch.multiple(extension, **cpu_without_cudnn),
        mock.patch.object(cuda, "launch", partial(_launch, seed, timeout)),
        jax.default_device(jax.devices("cpu")[0]),
        gpus.planning_for(record),
    ):
        yield


def _launch(seed, timeout, header, kernel, grid, *arguments, source=""):
    layouts = [parameters.lay_out(argument) for argument in arguments]
    packed, _ = parameters.pack(layouts)
    if any(isinstance(leaf.value, cuda.TensorMap) for leaf in packed.leaves):
        raise NotImplementedError(f"{kernel} takes a TensorMap, and the simulator has no TMA")
    geometry = geometry_of(kernel, grid, packed)
    _check_fit(kernel, grid)
    program = build.program(header, source, kernel, layouts, cuda.target())

    # An output shares one buffer with the operand that it takes over.
    operands, outputs = buffers_of(packed)
    numbers = {id(array): number for number, array in enumerate(operands)}
    fresh = [output for output in outputs if output.over is None]
    numbers |= {id(output): number for number, output in enumerate(fresh, len(operands))}
    numbers |= {id(output): numbers[id(output.over)] for output in outputs if output.over is not None}
    shapes = [jax.ShapeDtypeStruct(buffer.shape, buffer.dtype) for buffer in [*operands, *fresh]]
    sizes = [shape.size * shape.dtype.itemsize for shape in shapes]
    written, zeroed = [numbers[id(o)] for o in outputs], [numbers[id(o)] for o in outputs if o.zeroed]
    pointers = pointers_of(packed, numbers)
    buffers = [(size, number in written, number in zeroed) for number, size in enumerate(sizes)]
    words = [*geometry, seed, packed.size, len(pointers), len(buffers), *np.ravel(pointers), *np.ravel(buffers)]
    plan = np.array(words, np.int64).tobytes() + bytes_of(packed).tobytes()
    nans = [b"\xff" * size for size in sizes[len(operands) :]]

    def run(*arrays):
        memory = _execute(program, kernel, timeout, plan, [*(np.asarray(array).tobytes() for array in arrays), *nans])
        return [np.frombuffer(memory[number], shapes[number].dtype).reshape(shapes[number].shape) for number in written]

    results = jax.pure_callback(run, [shapes[number] for number in written], *operands)
    return {None: None, **dict(zip(outputs, results))}


def _check_fit(kernel, grid):
    """Refuses what the driver would, as far as that is known without counting registers."""
    record, threads, (x, y, z, *_) = cuda.target(), np.prod(grid.threads), (*np.ravel(grid.blocks), 1, 1)
    each = min(2048 // threads, record.shared_bytes_per_multiprocessor // (grid.shared_bytes + 1024))
    too_many = grid.cooperative and math.prod((x, min(y, grid.wave), z)) > each * record.multiprocessors
    if threads > 1024 or too_many or grid.cluster > record.largest_cluster or x % (grid.cluster or 1):
        raise RuntimeError(f"{record.name} would refuse to launch {kernel} as {grid}")


def _execute(program, kernel, timeout, plan, buffers):
    """The buffers' bytes after the launch. `main`, in runtime.cc, reads the file and writes them back into it."""
    with tempfile.NamedTemporaryFile() as file:
        file.writelines([plan, *buffers])
        file.flush()
        ended = subprocess.run([program, file.name], stderr=subprocess.PIPE, text=True, timeout=timeout)
        if ended.returncode:
            raise RuntimeError(f"{kernel} failed with status {ended.returncode}: {ended.stderr}")
        with open(file.name, "rb") as result:
            result.seek(len(plan))
            return [result.read(len(buffer)) for buffer in buffers]
