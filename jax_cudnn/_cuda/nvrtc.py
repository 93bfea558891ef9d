"""NVIDIA's run-time compiler: finding it, and calling it."""

import ctypes
import functools
import os
from collections.abc import Iterable, Mapping, Sequence
from ctypes import byref, c_char_p, c_int, c_size_t, c_void_p
from pathlib import Path
from typing import NamedTuple

from jax_cudnn._core import extension
from jax_cudnn._core.extension import CompileError

_OLDEST = (12, 4)


class Compiled(NamedTuple):
    """One kernel."""

    image: bytes  # A cubin, or PTX with a closing NUL.
    entry: str  # The kernel's name in the image.
    log: str = ""


class Nvrtc:
    """One copy of the library. Several threads may compile at once."""

    def __init__(self, file: str) -> None:
        path = Path(file)
        if path.is_absolute():  # NVRTC looks for this part of itself only on the search path, or among what is loaded.
            for builtins in path.parent.glob("libnvrtc-builtins.so.*"):
                ctypes.CDLL(str(builtins))
        self._library = ctypes.CDLL(file)
        self._library.nvrtcGetErrorString.restype = c_char_p
        major, minor, count = c_int(), c_int(), c_int()
        self._call("nvrtcVersion", byref(major), byref(minor))
        self._call("nvrtcGetNumSupportedArchs", byref(count))
        self._call("nvrtcGetSupportedArchs", architectures := (c_int * count.value)())
        self.file, self.version, self.architectures = file, (major.value, minor.value), tuple(architectures)
        # Patch releases report one version, and differ in size.
        self.identity = f"{self} {path.stat().st_size if path.is_absolute() else ''}"

    def __str__(self) -> str:
        return "NVRTC {}.{}".format(*self.version)

    def compile(self, source: str, headers: Mapping[str, str], kernel: str, options: Sequence[str]) -> Compiled:
        """Compiles the kernel that the C++ expression `kernel` names; to PTX if the architecture is a virtual one."""
        program, entry = c_void_p(), c_char_p()
        texts = source.encode(), b"main.cu", len(headers), _strings(headers.values()), _strings(headers)
        self._call("nvrtcCreateProgram", byref(program), *texts)
        try:
            self._call("nvrtcAddNameExpression", program, kernel.encode())
            failed = self._library.nvrtcCompileProgram(program, len(options), _strings(options))
            log = self._read(program, "ProgramLog").rstrip(b"\0").decode(errors="replace").strip()
            if failed:
                raise CompileError(
                    f"{self} ({self.file}) could not compile {kernel}. Reinstall NVRTC and jax-cudnn; if that does "
                    f"not help, report this, and use implementation='xla' meanwhile. The compiler says:\n{log}"
                )
            self._call("nvrtcGetLoweredName", program, kernel.encode(), byref(entry))
            assert entry.value is not None
            return Compiled(self._read(program, "CUBIN") or self._read(program, "PTX"), entry.value.decode(), log)
        finally:
            self._call("nvrtcDestroyProgram", byref(program))

    def _read(self, program: c_void_p, part: str) -> bytes:
        self._call(f"nvrtcGet{part}Size", program, byref(size := c_size_t()))
        if not size.value:
            return b""
        self._call(f"nvrtcGet{part}", program, buffer := ctypes.create_string_buffer(size.value))
        return buffer.raw

    def _call(self, function: str, *arguments: object) -> None:
        if status := getattr(self._library, function)(*arguments):
            raise CompileError(f"{function} failed: {self._library.nvrtcGetErrorString(status).decode()}")


def _strings(values: Iterable[str]) -> "ctypes.Array[c_char_p]":
    encoded = [value.encode() for value in values]
    return (c_char_p * len(encoded))(*encoded)


def _candidates() -> list[str]:
    """The wheels' before the system's, and none for a newer CUDA than the driver's."""
    if named := os.environ.get("JAX_CUDNN_NVRTC"):
        return [os.path.abspath(named)]
    places = {13: "cu13/lib/libnvrtc.so.13", 12: "cuda_nvrtc/lib/libnvrtc.so.12"}
    newest = extension.driver_version() // 1000 or max(places)
    usable = [place for major, place in places.items() if major <= newest]
    return [*filter(None, map(extension.in_wheels, usable)), *(Path(place).name for place in usable)]


@functools.cache
def _search() -> Nvrtc | str:
    faults = []
    for file in _candidates():
        try:
            found = Nvrtc(file)
        except (OSError, AttributeError, CompileError) as error:
            faults.append(str(error))
            continue
        if found.version >= _OLDEST:
            return found
        faults.append(f"{file} is {found}")
    return f"NVRTC 12.4 or later, which compiles the kernels, is missing ({'; '.join(faults)}); {extension.advice()}"


def obstacle() -> str | None:
    """Why there is no compiler, and the fix; or None."""
    return found if isinstance(found := _search(), str) else None


def load() -> Nvrtc:
    """The compiler, or a `CompileError`."""
    if isinstance(found := _search(), str):
        raise CompileError(found)
    return found
