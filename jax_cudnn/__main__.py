"""`python -m jax_cudnn`: prints the versions, the device and the kernel cache, and checks each implementation."""

import importlib.metadata
import platform
import sys
from collections.abc import Callable
from functools import partial
from typing import NamedTuple

import jax
import numpy as np
from jax import Array

import jax_cudnn as jc
from jax_cudnn import _cuda as cuda
from jax_cudnn._core import extension
from jax_cudnn._cuda import cache, nvrtc

_RAMP = np.array([1, 2, 3, 4], "f").reshape(1, 4, 1)
_LSTM = jc.CellWeights(*map(jax.numpy.array, ([[0.1], [0.2], [0.3], [0.4]], [[0.5], [-0.6], [0.7], [-0.8]], [0.3] * 4)))
_LOGITS = np.array([[[0, 1, 2], [2, 0, 1], [1, 2, 0]]], "f")
_KERNEL = np.array([1, 10, 100], "f").reshape(3, 1, 1)
_NATIVE: dict[str, Callable[[], str | None]] = {"cudnn": extension.cudnn_obstacle, "fused": cuda.obstacle}


class _Check(NamedTuple):
    """An operation on a tiny input, and the right answers."""

    call: Callable[..., Array]
    x: np.ndarray
    value: float  # The sum of the result.
    gradient: float  # The sum of its gradient's magnitudes.


_CHECKS = {
    "lstm": _Check(lambda x, **how: jc.lstm(x, [_LSTM], **how)[0], _RAMP[:, :3], 1.252252, 0.361639),
    "ctc_loss": _Check(partial(jc.ctc_loss, labels=np.array([[1, 2]])), _LOGITS, 3.285548, 3.384150),
    "conv_transpose": _Check(partial(jc.conv_transpose, kernel=_KERNEL, strides=2), _RAMP[:, :3], 666, 333),
    "divisive_normalization": _Check(
        partial(jc.divisive_normalization, size=3, alpha=1, beta=1, k=1), _RAMP, 1.437763, 0.629965
    ),
}


def _run(check: _Check, implementation: str) -> str:
    call, x, value, gradient = check
    try:
        total, dx = jax.value_and_grad(lambda x: call(x, implementation=implementation).sum())(x)
    except extension.CompileError as error:
        return f"FAILED: {error}"
    except NotImplementedError as error:
        return f"declined ({error})"
    actual = float(total), float(abs(dx).sum())
    return "ok" if np.allclose(actual, (value, gradient), rtol=3e-3) else f"WRONG: {actual}, not {(value, gradient)}"


def main() -> int:
    """Returns 1 if a result is wrong, or if there is a GPU that native code cannot use."""
    versions = {"jax-cudnn": jc.__version__} | {name: importlib.metadata.version(name) for name in ("jax", "jaxlib")}
    print(*(f"{name} {version}" for name, version in versions.items()), f"Python {platform.python_version()}", sep=", ")
    print(f"device: {jax.devices()[0].device_kind}")
    print(f"extension: {extension.obstacle() or 'loaded'}")
    missing = {name: extension.obstacle() or lacks() for name, lacks in _NATIVE.items()}
    if not extension.obstacle():
        print(f"cuDNN: {missing['cudnn'] or extension.cudnn_version()}")
        print(f"compiler: {missing['fused'] or f'{nvrtc.load()}, {nvrtc.load().file}'}")
    print(f"kernel cache: {cache.folder()}")
    failed, names = False, ["xla"]
    if extension.gpu() is None:
        print(f"only 'xla' runs here: {extension.why_no_gpu()}")
    else:
        failed = any(missing.values())
        names += [name for name, reason in missing.items() if not reason]
    for operation, check in _CHECKS.items():
        results = {name: _run(check, name) for name in names}
        print(f"{operation}:", ", ".join(f"{name} {result}" for name, result in results.items()))
        failed |= any(result.startswith(("WRONG", "FAILED")) for result in results.values())
    return int(failed)


if __name__ == "__main__":
    sys.exit(main())
