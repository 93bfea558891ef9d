"""Where a fused scan runs in the tests."""

import contextlib
from unittest import mock

import jax

import simulator
from jax_cudnn._core import extension
from jax_cudnn._scan import pointwise
from support import stand_in


def jit(fn):
    """With its default library, XLA's CPU compiler fails on some products of bfloat16 that are summed in float32."""
    return jax.jit(fn, compiler_options={"xla_cpu_experimental_ynn_fusion_type": ""})


@contextlib.contextmanager
def interpreter():
    """Runs each program in plain JAX on the CPU, in any type. That leaves only the CUDA text untested."""
    wide = {"float64": "double", "int64": "long"}
    with stand_in.cpu_as_gpu(), stand_in.quick_compiles(), mock.patch.dict(pointwise.CTYPES, wide):
        yield


def kernels(**simulation):
    """Runs the real kernels: on the GPU, or without one in the simulator."""
    return contextlib.nullcontext() if extension.gpu() else simulator.gpu(**simulation)
