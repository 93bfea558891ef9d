"""The records of GPUs that are not at hand, and a way to plan and compile for them."""

import contextlib
import dataclasses
from unittest import mock

import jax

from jax_cudnn._cuda import gpu
from jax_cudnn._cuda.gpu import H100, Gpu

KB = 1024
GPUS = {
    "T4": Gpu("T4", (7, 5), 40, 64 * KB, 64 * KB, 0),
    "A100": Gpu("A100", (8, 0), 108, 163 * KB, 164 * KB, 0),
    "RTX3090": Gpu("RTX 3090", (8, 6), 82, 99 * KB, 100 * KB, 0),
    "Orin": Gpu("Orin", (8, 7), 16, 163 * KB, 164 * KB, 0),
    "L4": Gpu("L4", (8, 9), 58, 99 * KB, 100 * KB, 0),
    "H100": H100,
    "H100-MIG": Gpu("a slice of an H100", (9, 0), 16, 227 * KB, 228 * KB, 8),
    "B200": Gpu("B200", (10, 0), 148, 227 * KB, 228 * KB, 16),
    "RTX5090": Gpu("RTX 5090", (12, 0), 170, 99 * KB, 100 * KB, 8),
}
# It holds one team at a time, so that a second one needs another wave.
SMALL = dataclasses.replace(GPUS["A100"], name="a small GPU", multiprocessors=2)


@contextlib.contextmanager
def planning_for(record):
    jax.clear_caches()
    with mock.patch.object(gpu, "present", lambda: [record]):
        try:
            yield
        finally:
            jax.clear_caches()
