"""Loads the CUDA extension and cuDNN on demand, and says why when they cannot serve."""

import ctypes
import functools
import importlib
import importlib.util
import re
import warnings
from pathlib import Path
from types import ModuleType

import jax

PLATFORM = "cuda"  # Where the FFI targets run.
LAUNCH = "jax_cudnn_launch"  # The target of all our kernels. The others are cuDNN's.
_MODULE = "jax_cudnn._native"
_OLDEST_CUDNN = 91900
_warned: set[str] = set()


class CompileError(NotImplementedError):
    """A kernel could not be compiled."""


@functools.cache
def gpu() -> jax.Device | None:
    """This process's first NVIDIA GPU, or None."""
    try:
        return jax.local_devices(backend="cuda")[0]
    except RuntimeError:
        return None


def warn_once(reason: str, topic: str | None = None) -> None:
    """Tells why the default is slower than it could be; once for each `topic`, which by default is the reason."""
    if (topic := topic or reason) not in _warned:
        _warned.add(topic)
        warnings.warn(f"jax_cudnn passes over a fast implementation on this GPU: {reason}", RuntimeWarning, 2)


def in_wheels(path: str) -> str | None:
    """Where one of NVIDIA's wheels has installed a file, or None."""
    nvidia = importlib.util.find_spec("nvidia")
    files = (Path(root, path) for root in (nvidia and nvidia.submodule_search_locations) or ())
    return next((str(file) for file in files if file.exists()), None)


def advice() -> str:
    """How to install NVIDIA's libraries for the CUDA that JAX is built for. The two cuDNN wheels share a folder."""
    device = gpu()
    is_cuda12 = re.search(r"cuda 12\d{3}", device.client.platform_version) if device else 0 < driver_version() < 13000
    return f"run pip install 'jax-cudnn[cuda{12 if is_cuda12 else 13}]'"


@functools.cache
def load() -> ModuleType:
    """Registers our kernels' handler and returns the extension, or raises NotImplementedError with the cause."""
    if importlib.util.find_spec(_MODULE) is None:
        raise NotImplementedError(
            "jax_cudnn was installed without its CUDA extension, or a checkout hides the installed package; "
            "reinstall it on Linux with a C++20 compiler, using pip install -v to see why a build fails"
        )
    try:
        native = importlib.import_module(_MODULE)
        native.load_driver()
    except (ImportError, RuntimeError) as error:
        raise NotImplementedError(f"the CUDA extension did not load ({error}); reinstall jax-cudnn") from error
    jax.ffi.register_ffi_target(LAUNCH, native.targets()[LAUNCH], platform="CUDA")
    return native


def driver_version() -> int:
    """The newest CUDA that the NVIDIA driver supports, such as 13000; 0 without a driver."""
    version = ctypes.c_int()
    try:
        ctypes.CDLL("libcuda.so.1").cuDriverGetVersion(ctypes.byref(version))
    except OSError:
        return 0
    return version.value


def _driver_obstacle() -> str | None:
    if 0 < (version := driver_version()) < 12000:
        return f"the NVIDIA driver supports only CUDA {version // 1000}; update it to 525 or later, for CUDA 12"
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
    if (capability := min(float(d.compute_capability) for d in device.client.local_devices())) < 7.5:
        return f"this GPU's compute capability is {capability}; native code needs 7.5 (Turing) or later"
    return _driver_obstacle()


def _mapped_files() -> list[str]:
    return re.findall(r"/.*", Path("/proc/self/maps").read_text())


@functools.cache
def cudnn_version() -> int:
    """Loads cuDNN: the wheel's if there is one, so that JAX and we share a copy. Raises RuntimeError."""
    return load().load_cudnn(in_wheels("cudnn/lib/libcudnn.so.9") or "libcudnn.so.9")


@functools.cache
def cudnn_obstacle() -> str | None:
    """Why cuDNN cannot be trusted in a process where the extension has loaded. If None, its handlers are registered."""
    try:
        version = cudnn_version()  # Also makes cuDNN load one of its parts, from wherever the search path leads.
    except RuntimeError as error:
        return f"cuDNN 9 is missing ({error}); {advice()}"
    folders = sorted({str(path.parent) for path in map(Path, _mapped_files()) if path.name.startswith("libcudnn")})
    if len(folders) > 1:
        return f"two cuDNNs are mixed, from {' and '.join(folders)}; take the one you don't want off LD_LIBRARY_PATH"
    if version < _OLDEST_CUDNN:
        return f"cuDNN is {version // 10000}.{version // 100 % 100}, and 9.19 or later is needed; {advice()}"
    for target, handler in load().targets().items():
        if target != LAUNCH:
            jax.ffi.register_ffi_target(target, handler, platform="CUDA")
    return None


def why_no_gpu() -> str:
    """Why JAX has no NVIDIA GPU here, and the fix."""
    if not driver_version():
        return "this machine has no NVIDIA driver; on one with a GPU, install driver 525 or later"
    if importlib.util.find_spec("jax_plugins") is None:
        return f"JAX was installed without CUDA; {advice()}"
    return _driver_obstacle() or "JAX finds no NVIDIA GPU; check nvidia-smi, CUDA_VISIBLE_DEVICES and JAX_PLATFORMS"
