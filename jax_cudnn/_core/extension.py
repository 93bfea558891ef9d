"""Loads the CUDA extension on demand, and says why when it cannot serve."""

import ctypes
import functools
import importlib
import importlib.util
import re
from pathlib import Path
from types import ModuleType
from typing import Any

import jax

PLATFORM = "cuda"  # Where the FFI targets run.
_MODULE = "jax_cudnn._native"
_INSTALL = "run pip install 'jax-cudnn[cuda13]'"


@functools.cache
def gpu() -> Any | None:
    """This process's first NVIDIA GPU, or None."""
    try:
        return jax.local_devices(backend="cuda")[0]
    except RuntimeError:
        return None


def gpu_traits() -> tuple[int, int]:
    """The major compute capability and the number of multiprocessors; an H100's if this machine has no GPU."""
    device = gpu()
    return (9, 132) if device is None else (int(float(device.compute_capability)), device.core_count)


def _preload_cudnn() -> None:
    """Loads the cuDNN wheel's library, if installed, so that JAX and the extension share one copy."""
    nvidia = importlib.util.find_spec("nvidia")
    for root in (nvidia and nvidia.submodule_search_locations) or ():
        if (library := Path(root, "cudnn", "lib", "libcudnn.so.9")).exists():
            ctypes.CDLL(str(library))
            return


@functools.cache
def load() -> ModuleType:
    """Registers the FFI targets and returns the extension, or raises NotImplementedError with the cause and the fix."""
    if importlib.util.find_spec(_MODULE) is None:
        raise NotImplementedError(
            "jax_cudnn was installed without its CUDA extension, or a checkout hides the installed package; "
            "reinstall it on Linux with a C++20 compiler, using pip install -v to see why a build fails"
        )
    try:
        _preload_cudnn()
        native = importlib.import_module(_MODULE)
    except (ImportError, OSError) as error:
        cause = "cuDNN 9 is missing" if "libcudnn" in str(error) else "the CUDA extension did not load"
        raise NotImplementedError(f"{cause} ({error}); {_INSTALL}") from error
    for target, handler in native.targets().items():
        jax.ffi.register_ffi_target(target, handler, platform="CUDA")
    return native


def _driver_obstacle() -> str | None:
    if 0 < (version := load().driver_version()) < 13000:
        return f"the NVIDIA driver supports only CUDA {version // 1000}; update it to 580 or later, for CUDA 13"
    return None


@functools.cache
def obstacle() -> str | None:
    """Why native code cannot be used in this process, or None. It needs no GPU to be lowered for one."""
    try:
        load()
    except NotImplementedError as error:
        return str(error)
    if (device := gpu()) is None:
        return None
    if re.search(r"cuda 12\d{3}", device.client.platform_version):
        return f"this JAX is built for CUDA 12; uninstall jax-cuda12-plugin and jax-cuda12-pjrt, then {_INSTALL}"
    if float(device.compute_capability) < 8:
        return f"this GPU's compute capability is {device.compute_capability}; the kernels need 8.0 (Ampere) or later"
    return _driver_obstacle()


def _mapped_files() -> list[str]:
    return re.findall(r"/.*", Path("/proc/self/maps").read_text())


@functools.cache
def cudnn_obstacle() -> str | None:
    """Why cuDNN cannot be trusted in a process where the extension has loaded, or None."""
    if gpu() is None:
        return None
    load().cudnn_version()  # Makes cuDNN load one of its parts, from wherever the search path leads.
    folders = sorted({str(path.parent) for path in map(Path, _mapped_files()) if path.name.startswith("libcudnn")})
    if len(folders) > 1:
        return f"two cuDNNs are mixed, from {' and '.join(folders)}; take the one you don't want off LD_LIBRARY_PATH"
    return None


def why_no_gpu() -> str:
    """Why JAX has no NVIDIA GPU here, and the fix."""
    try:
        ctypes.CDLL("libcuda.so.1")
    except OSError:
        return "this machine has no NVIDIA driver; on one with a GPU, install driver 580 or later"
    if importlib.util.find_spec("jax_plugins") is None:
        return f"JAX was installed without CUDA; {_INSTALL}"
    old_driver = None if obstacle() else _driver_obstacle()
    return old_driver or "JAX finds no NVIDIA GPU; check nvidia-smi, CUDA_VISIBLE_DEVICES and JAX_PLATFORMS"
