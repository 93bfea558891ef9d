"""Which of cuDNN's algorithms runs a layer, and in which type. The limits are from measurements on an H100."""

from typing import NamedTuple

import jax.numpy as jnp
import numpy as np

from jax_cudnn import _cuda as cuda
from jax_cudnn._core import numerics
from jax_cudnn._rnn.problem import Problem

STANDARD, PERSIST_STATIC, PERSIST_STATIC_SMALL_H = 0, 1, 3  # `cudnnRNNAlgo_t`
_WIDEST_STATIC, _MOST_UNITS_OF_ALL_ROWS = 1024, 2**16
_FEWEST_MULTIPROCESSORS = 114  # A whole H100 has at least so many.


class Algorithm(NamedTuple):
    """`number` is cuDNN's own."""

    number: int
    dtype: np.dtype


def best(problem: Problem, rows: int) -> Algorithm:
    """An LSTM's and a GRU's state and its gradient need float32, and cuDNN keeps them in the data's type.

    So only a plain RNN runs in 16 bits. Every implementation rounds its state to that before each product.
    """
    wide, gpu, hidden = numerics.accumulator(problem.dtype), cuda.target(), problem.hidden
    if problem.ragged or problem.projection or wide == jnp.float64:
        return Algorithm(STANDARD, wide)
    is_native = not (problem.cell.is_gated or problem.has_own_state_type) and gpu.capability >= (8, 0)
    dtype, is_small = problem.dtype if is_native else wide, rows * hidden <= _MOST_UNITS_OF_ALL_ROWS
    if is_small and hidden <= (128 if problem.cell.is_gated else 256):
        return Algorithm(PERSIST_STATIC_SMALL_H, wide if dtype == jnp.bfloat16 else dtype)  # It has no bfloat16.
    is_hopper = gpu.capability == (9, 0) and gpu.multiprocessors >= _FEWEST_MULTIPROCESSORS
    suits_tensor_cores = dtype == jnp.float16 and hidden % 64 == 0 and rows % 8 == 0 and hidden <= _WIDEST_STATIC
    return Algorithm(PERSIST_STATIC if is_small and is_hopper and suits_tensor_cores else STANDARD, dtype)
