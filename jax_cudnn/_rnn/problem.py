"""The canonical form of a recurrent call.

An implementation runs one layer: `(problem, weights, x, state, lengths, clear) -> (y, state)`, with

  weights  `Weights`
  x        `[B, T, I]`, finite in padding
  state    `(h,)` or `(h, c)`, `[B, D, P]` and `[B, D, H]`, in at least float32
  lengths  `[B]` int32, within `0..T`
  clear    `[B, T, D]`, true where a direction enters a step with a zero state; or None
  y        `[B, T, D*P]`, 0 in padding

The final state of a row of length 0 is not used.
"""

import dataclasses
from typing import NamedTuple

import numpy as np
from jax import Array
from jax.lax import PrecisionLike

from jax_cudnn._core import numerics
from jax_cudnn._core.dispatch import BaseProblem
from jax_cudnn._rnn.cells import Cell


class Weights(NamedTuple):
    """One layer's `CellWeights`, stacked as `[D, ...]` arrays of `problem.dtype`. Absent biases are zeros."""

    w_ih: Array
    w_hh: Array
    b_ih: Array
    b_hh: Array
    w_hr: Array | None


@dataclasses.dataclass(frozen=True)
class Problem(BaseProblem):
    """What is static in a call."""

    cell: Cell
    batch: int  # The rows along all batch axes.
    steps: int
    hidden: int
    widest_input: int  # Of any layer.
    projection: int | None
    reverses: tuple[bool, ...]  # One for each direction.
    ragged: bool  # Whether rows may be shorter than `steps`, by lengths or a mask.
    has_resets: bool
    dropout: float
    cell_clip: float | None
    time_major: bool
    dtype: np.dtype
    precision: PrecisionLike
    allow_clusters: bool
    has_own_state_type: bool  # Whether an initial state, and so the final one, has another type than `dtype`.

    @property
    def is_tf32(self) -> bool:
        """Whether tensor cores may round the factors of its products to TF32."""
        return self.dtype == np.float32 and numerics.allows_tf32(self.precision)
