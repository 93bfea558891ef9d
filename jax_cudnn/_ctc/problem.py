"""The canonical form of a CTC call, which every implementation takes."""

import dataclasses

import numpy as np

from jax_cudnn._core.dispatch import BaseProblem


@dataclasses.dataclass(frozen=True)
class Problem(BaseProblem):
    """All that is static in a call. Implementations get `[B, T, V]` logits, with T and L at least 1."""

    shape: tuple[int, int, int]  # (B, T, V), as the caller gave them.
    max_labels: int  # L
    dtype: np.dtype
    blank: int  # In 0..V-1.
    time_major: bool  # The logits are a transposed view, which a kernel may read in place.
    normalize: bool  # Whether each frame goes through a softmax.
    zero_infinity: bool = False

    def with_batch(self, batch: int) -> "Problem":
        return dataclasses.replace(self, shape=(batch, *self.shape[1:]))
