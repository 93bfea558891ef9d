"""Options, markers and fixtures for the whole suite."""

import contextlib
import dataclasses
import json
import os
from pathlib import Path

os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")
# Autotuning would take most of the suite's time on a GPU.
os.environ["XLA_FLAGS"] = "--xla_gpu_autotune_level=0 --xla_gpu_enable_triton_gemm=false " + os.getenv("XLA_FLAGS", "")

import hypothesis
import jax
import numpy as np
import pytest

import simulator
from jax_cudnn._core import extension
from jax_cudnn._cuda import gpu, nvrtc
from support import stand_in
from support.gpus import GPUS

jax.config.update("jax_num_cpu_devices", 4)
jax.config.update("jax_numpy_rank_promotion", "raise")
jax.config.update("jax_numpy_dtype_promotion", "strict")
hypothesis.settings.register_profile("seeded", derandomize=True, deadline=None, database=None, max_examples=10)
hypothesis.settings.load_profile("seeded")


def pytest_addoption(parser):
    parser.addoption("--require-gpu", action="store_true", help="fail, not skip, without a GPU or the extension")
    parser.addoption("--as-gpu", choices=GPUS, help="plan and compile for this GPU; a newer one runs its PTX")
    parser.addoption("--vectors", type=Path, help="a folder with published test vectors: vectors.json and vectors.npz")
    parser.addoption("--quick-compiles", action="store_true", help="have XLA spend less time on its CPU code")


def pytest_configure(config):
    if config.getoption("--quick-compiles"):
        jax.config.update("jax_disable_most_optimizations", True)
        os.environ["XLA_FLAGS"] += "".join(f" --{option}=false" for option in stand_in.DEFAULT_EMITTERS)
    if name := config.getoption("--as-gpu"):
        gpu.present = lambda: [dataclasses.replace(GPUS[name], takes_ptx=True)]


def pytest_runtest_setup(item):
    needs = {marker.name for marker in item.iter_markers()}
    missing = needs & {"gpu", "extension"} and (extension.obstacle() or extension.cudnn_obstacle())
    missing = missing or (needs & {"gpu", "extension", "compiler"} and nvrtc.obstacle())
    missing = missing or ("gpu" in needs and extension.gpu() is None and "no NVIDIA GPU")
    if missing:
        (pytest.fail if item.config.getoption("--require-gpu") else pytest.skip)(missing)
    for marker in item.iter_markers("capability"):
        if gpu.target().capability < marker.args:
            pytest.skip(f"needs compute capability {marker.args}")


@pytest.fixture(scope="session", autouse=True)
def _real_machine():
    """Looks at the machine once, before any test plays another."""
    if not extension.obstacle():
        extension.cudnn_obstacle()
    gpu.obstacle()


@pytest.fixture(scope="module")
def unoptimized():
    """Has XLA compile a whole file's programs quickly."""
    with stand_in.quick_compiles():
        yield


@pytest.fixture
def installed():
    with stand_in.all_installed():
        yield


PLACES = [pytest.param("simulated", marks=simulator.needs_compiler), pytest.param("gpu", marks=pytest.mark.gpu)]


def _at(place):
    return simulator.gpu() if place == "simulated" else contextlib.nullcontext()


@pytest.fixture(params=PLACES)
def kernels(request):
    """Runs a test of `"fused"` in the simulator, and on the GPU."""
    with _at(request.param), stand_in.quick_compiles():
        yield


@pytest.fixture(params=["xla", *PLACES])
def xla_or_fused(request):
    """An implementation's name. `"fused"` runs as with `kernels`."""
    with _at(request.param):
        yield "xla" if request.param == "xla" else "fused"


@pytest.fixture
def rng():
    return np.random.default_rng(0)


@pytest.fixture
def x64():
    with jax.enable_x64():
        yield


@pytest.fixture
def standard_promotion():
    """For code of Flax's, Optax's or a user's that mixes dtypes."""
    with jax.numpy_dtype_promotion("standard"):
        yield


@pytest.fixture(scope="session")
def published(request):
    """Maps a case's name to its options and arrays."""
    if (folder := request.config.getoption("--vectors")) is None:
        pytest.skip("no --vectors folder")
    arrays = np.load(folder / "vectors.npz")
    return {
        name: (case["attrs"], {key: arrays[f"{name}/{key}"] for key in case["arrays"]})
        for name, case in json.loads((folder / "vectors.json").read_text()).items()
    }
