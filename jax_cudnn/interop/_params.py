"""`CellWeights` as the parameters of our Flax layers."""

from collections.abc import Sequence

import jax.numpy as jnp
from jax import Array

from jax_cudnn import CellWeights
from jax_cudnn._core import checkpoints
from jax_cudnn._layers import names


def to_params(weights: Sequence[CellWeights], bidirectional: bool = False) -> dict[str, Array]:
    """The parameter tree of our Flax layers: JAX arrays under PyTorch's keys. Leading axes are kept.

    A layer has all its biases or none, so if there is any, the missing ones become zeros.
    """
    directions = 1 + bidirectional
    stack = checkpoints.read_stack("to_params", weights, CellWeights, directions)
    for i, w in enumerate(stack):
        inputs = stack[0].w_ih.shape[-1] if i < directions else directions * stack[0].w_hh.shape[-1]
        if w.w_ih.shape[-1] != inputs:
            raise ValueError(
                f"to_params: weights[{i}].w_ih has shape {w.w_ih.shape}; expected {inputs} input features. "
                f"Is bidirectional={bidirectional} right?"
            )
    if any(w.b_ih is not None or w.b_hh is not None for w in stack):
        fill = lambda w, bias: jnp.zeros_like(w.w_hh[..., 0]) if bias is None else bias
        stack = [w._replace(b_ih=fill(w, w.b_ih), b_hh=fill(w, w.b_hh)) for w in stack]
    return {name: jnp.asarray(value) for name, value in names.flatten(stack, bidirectional).items()}
