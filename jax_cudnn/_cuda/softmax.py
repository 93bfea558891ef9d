"""How `kernels/softmax.cuh` divides a softmax over tokens."""

import math
from typing import NamedTuple

import numpy as np
from jax.typing import DTypeLike

from jax_cudnn._cuda.launch import Grid
from jax_cudnn._cuda.sizes import ceil_div, fixed_by

BLOCK_THREADS = fixed_by("softmax.cuh", "kSoftmaxThreads")
MAX_VOCABULARY = 2**24
_WARP_VOCABULARY = 2048  # The most tokens that one warp takes; more get a block.


class Softmax(NamedTuple):
    """A kernel's constants for one vocabulary."""

    pack: int  # The logits that a thread moves at once: up to 16 bytes, as far as every vector is aligned to that.
    threads: int  # That share a vector. Below 32, each has at most one pack.

    @classmethod
    def of(cls, vocabulary: int, dtype: DTypeLike) -> "Softmax":
        pack = math.gcd(vocabulary, 16 // np.dtype(dtype).itemsize)
        lanes = min(1 << (vocabulary // pack - 1).bit_length(), 32)
        return cls(pack, lanes if vocabulary <= _WARP_VOCABULARY else BLOCK_THREADS)

    def grid(self, vectors: int, *more_axes: int) -> Grid:
        each = BLOCK_THREADS // self.threads
        return Grid((ceil_div(vectors, each), *more_axes), (self.threads, each))
