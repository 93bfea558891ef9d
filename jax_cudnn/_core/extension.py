"""Loads the CUDA extension on demand, and says why when it cannot serve."""

import ctypes
import functools
import importlib
import importlib.util
from pathlib import Path
from types import ModuleType
from typing import Any

import jax

PLATFORM = "cuda"  # Where the FFI targets run.
_MODULE = "jax_cudnn._native"


@functools.cache
def gpu() -> Any | None:
    """This process's first NVIDIA GPU, or None."""
    try:
        return jax.local_devices(backend="cuda")[0]
    except RuntimeError:
        return None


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
        raise NotImplementedError("jax_cudnn was installed without its CUDA extension; reinstall it on Linux")
    try:
        _preload_cudnn()
        native = importlib.import_module(_MODULE)
    except (ImportError, OSError) as error:
        raise NotImplementedError(f"the CUDA extension did not load ({error}); install jax-cudnn[cuda13]") from error
    for target, handler in native.targets().items():
        jax.ffi.register_ffi_target(target, handler, platform="CUDA")
    return native


@functools.cache
def obstacle() -> str | None:
    """Why native code cannot be used in this process, or None."""
    try:
        load()
    except NotImplementedError as error:
        return str(error)
    return None
