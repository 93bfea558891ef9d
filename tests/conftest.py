"""Options, markers and fixtures for the whole suite."""

import json
import os
import sys
from pathlib import Path

os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")
# Autotuning would take most of the suite's time on a GPU.
os.environ["XLA_FLAGS"] = "--xla_gpu_autotune_level=0 --xla_gpu_enable_triton_gemm=false " + os.getenv("XLA_FLAGS", "")
sys.path.insert(0, str(Path(__file__).parent))

import hypothesis
import jax
import numpy as np
import pytest

from jax_cudnn._core import extension

jax.config.update("jax_num_cpu_devices", 4)
jax.config.update("jax_numpy_rank_promotion", "raise")
hypothesis.settings.register_profile("seeded", derandomize=True, deadline=None, database=None, max_examples=10)
hypothesis.settings.load_profile("seeded")


def pytest_addoption(parser):
    parser.addoption("--require-gpu", action="store_true", help="fail, not skip, without a GPU or the extension")
    parser.addoption("--vectors", type=Path, help="a folder with published test vectors: vectors.json and vectors.npz")


def pytest_runtest_setup(item):
    needs_gpu = item.get_closest_marker("gpu")
    if needs_gpu or item.get_closest_marker("extension"):
        missing = extension.obstacle() or (needs_gpu and extension.gpu() is None and "no NVIDIA GPU")
        if missing:
            (pytest.fail if item.config.getoption("--require-gpu") else pytest.skip)(missing)


@pytest.fixture
def rng():
    return np.random.default_rng(0)


@pytest.fixture
def x64():
    with jax.enable_x64():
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
