"""The canonical form of a transducer call, which every implementation takes."""

import dataclasses
from typing import NamedTuple

import numpy as np
from jax import Array
from jax.lax import PrecisionLike

from jax_cudnn._core.dispatch import BaseProblem


@dataclasses.dataclass(frozen=True)
class Problem(BaseProblem):
    """All that is static in a call. Implementations get `[B, T, U+1, V]` logits with T at least 1, and `Targets`."""

    shape: tuple[int, int, int, int]  # (B, T, U+1, V), as the caller gave them.
    dtype: np.dtype
    blank: int  # In 0..V-1.
    zero_infinity: bool

    @property
    def max_frames(self) -> int:
        return self.shape[1]

    @property
    def columns(self) -> int:
        return self.shape[2]

    @property
    def vocabulary(self) -> int:
        return self.shape[3]


@dataclasses.dataclass(frozen=True)
class JointProblem(Problem):
    """Implementations get a `Projection`, `Features` and `Targets`. The floats all have the type `dtype`."""

    width: int  # D
    activation: str
    precision: PrecisionLike


class Projection(NamedTuple):
    """The joint network's weights."""

    kernel: Array  # [D, V]
    bias: Array | None  # [V]


class Features(NamedTuple):
    """The joint network's inputs."""

    encoder: Array  # [B, T, D]
    predictor: Array  # [B, U+1, D]
