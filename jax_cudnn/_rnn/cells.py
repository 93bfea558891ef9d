"""The built-in cells, each as one record. `kernels/cells.cuh` has the same steps for the fused kernels."""

import dataclasses
from collections.abc import Callable, Sequence
from functools import partial

import jax.numpy as jnp
from jax import Array
from jax.nn import relu, sigmoid

State = tuple[Array, ...]
Step = Callable[[Sequence[Array], State, float | None], State]


@dataclasses.dataclass(frozen=True, kw_only=True)
class Cell:
    """All that differs between recurrent layers.

    Attributes:
      operation: The public function that runs it.
      gates: How many blocks of H rows its matrices have.
      states: 1 for h alone, or 2 for h and c.
      splits_last_gate: Whether `step` takes that gate in two parts, x's and then h's.
      may_project: Whether its weights may have `w_hr`.
      step: Gives the next state from the gates before their activations, the state, and `cell_clip`.
      in_kernels: Its name in the enum `Cell`, in kernels/sweep.cuh.
      in_cudnn: Its `cudnnRNNMode_t`.
      reserve: How many values cuDNN saves for each unit and step.
    """

    operation: str
    gates: int
    states: int = 1
    splits_last_gate: bool = False
    may_project: bool = False
    step: Step = dataclasses.field(repr=False)
    in_kernels: str
    in_cudnn: int
    reserve: int = 1

    @property
    def is_gated(self) -> bool:
        return self.gates > 1


def clamp(c: Array, bound: float | None) -> Array:
    """Applies `cell_clip`. Unlike `jnp.clip`, it passes the whole gradient at the bound."""
    if bound is None or bound > float(jnp.finfo(c.dtype).max):
        return c
    return jnp.where(c > bound, bound, jnp.where(c < -bound, -bound, c))


def _lstm(gates: Sequence[Array], state: State, bound: float | None) -> State:
    (i, f, g, o), (_, c) = gates, state
    c = clamp(sigmoid(f) * c + sigmoid(i) * jnp.tanh(g), bound)
    return sigmoid(o) * jnp.tanh(c), c


def _gru(gates: Sequence[Array], state: State, _: float | None) -> State:
    (r, z, n_x, n_h), (h,) = gates, state
    n = jnp.tanh(n_x + sigmoid(r) * n_h)
    return (n + sigmoid(z) * (h - n),)


def _plain(activation: Callable[[Array], Array], gates: Sequence[Array], *_: object) -> State:
    return (activation(gates[0]),)


LSTM = Cell(
    operation="lstm", gates=4, states=2, may_project=True, step=_lstm, in_kernels="kLstm", in_cudnn=2, reserve=5
)
GRU = Cell(operation="gru", gates=3, splits_last_gate=True, step=_gru, in_kernels="kGru", in_cudnn=3, reserve=6)
BY_ACTIVATION = {
    "tanh": Cell(operation="rnn", gates=1, step=partial(_plain, jnp.tanh), in_kernels="kTanh", in_cudnn=1),
    "relu": Cell(operation="rnn", gates=1, step=partial(_plain, relu), in_kernels="kRelu", in_cudnn=0),
}
BY_OPERATION = {cell.operation: cell for cell in (LSTM, GRU, BY_ACTIVATION["tanh"])}
