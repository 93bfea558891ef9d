"""The stored form of a recurrent layer's weights: making them, and checking them."""

import math
from collections.abc import Sequence
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array
from jax.typing import DTypeLike

from jax_cudnn._core import checkpoints, checks, numerics
from jax_cudnn._rnn.cells import BY_OPERATION


class CellWeights(NamedTuple):
    """One layer and direction, laid out as in cuDNN and PyTorch.

    G is 4 for an LSTM (gates i, f, g, o), 3 for a GRU (r, z, n) and 1 for a plain RNN. P is the projection's size,
    or H without one.

    Attributes:
      w_ih: ``[G*H, I]``.
      w_hh: ``[G*H, P]``.
      b_ih: ``[G*H]``, or None.
      b_hh: ``[G*H]``, or None.
      w_hr: ``[P, H]`` for an LSTM with a projection, else None.
    """

    w_ih: Array
    w_hh: Array
    b_ih: Array | None = None
    b_hh: Array | None = None
    w_hr: Array | None = None


jax.export.register_namedtuple_serialization(CellWeights, serialized_name="jax_cudnn.CellWeights")


def init_weights(
    key: Array,
    cell: str,
    input_size: int,
    hidden_size: int,
    *,
    num_layers: int = 1,
    bidirectional: bool = False,
    projection_size: int | None = None,
    bias: bool = True,
    dtype: DTypeLike = jnp.float32,
) -> list[CellWeights]:
    """Draws weights uniformly from ``±1/sqrt(hidden_size)``, as PyTorch does.

    Args:
      key: A random key.
      cell: ``"lstm"``, ``"gru"`` or ``"rnn"``.
      input_size: The first layer's number of input features.
      hidden_size: H.
      num_layers: The depth of the stack.
      bidirectional: Whether each layer has a reverse direction too.
      projection_size: For an LSTM, the size that ``h`` is projected to.
      bias: Whether to make ``b_ih`` and ``b_hh``.
      dtype: A float type.

    Returns:
      One ``CellWeights`` for each layer and direction, layer by layer, forward before reverse.
    """
    op = "init_weights"
    if not isinstance(cell, str) or cell not in BY_OPERATION:
        raise ValueError(f"{op}: cell is {cell!r}; expected 'lstm', 'gru' or 'rnn'")
    if jnp.dtype(dtype) not in checks.FLOAT_TYPES:
        raise TypeError(f"{op}: dtype is {jnp.dtype(dtype)}; expected float16, bfloat16, float32 or float64")
    input_size = checks.static_int(op, "input_size", input_size, 0)
    output_size = hidden_size = checks.static_int(op, "hidden_size", hidden_size, 1)
    if projection_size is not None:
        if not BY_OPERATION[cell].may_project:
            raise ValueError(f"{op}: projection_size is {projection_size}; expected None, as only an LSTM projects")
        output_size = checks.static_int(op, "projection_size", projection_size, 1)
    directions = 1 + checks.static_bool(op, "bidirectional", bidirectional)
    count = checks.static_int(op, "num_layers", num_layers, 1) * directions
    rows, bound = BY_OPERATION[cell].gates * hidden_size, 1 / math.sqrt(hidden_size)
    bias = checks.static_bool(op, "bias", bias)

    def draw(key: Array, *shape: int) -> Array:
        # A 16-bit draw would have only a few hundred distinct values, and a negative mean.
        return jax.random.uniform(key, shape, numerics.accumulator(dtype), -bound, bound).astype(dtype)

    def one_direction(index: int, key: Array) -> CellWeights:
        keys = dict(zip(CellWeights._fields, jax.random.split(key, len(CellWeights._fields))))
        return CellWeights(
            w_ih=draw(keys["w_ih"], rows, input_size if index < directions else directions * output_size),
            w_hh=draw(keys["w_hh"], rows, output_size),
            b_ih=draw(keys["b_ih"], rows) if bias else None,
            b_hh=draw(keys["b_hh"], rows) if bias else None,
            w_hr=draw(keys["w_hr"], output_size, hidden_size) if projection_size else None,
        )

    return [one_direction(index, k) for index, k in enumerate(jax.random.split(key, count))]


def check_weights(
    op: str, weights: object, features: int, directions: int
) -> tuple[list[CellWeights], int, int | None]:
    """Checks a stack for the operation `op`. Returns it as arrays, with H and the projection's size."""
    weights = checkpoints.read_stack(op, weights, CellWeights, directions)
    stack = [_as_arrays(op, f"weights[{i}]", w) for i, w in enumerate(weights)]
    hidden, projection = _sizes(op, stack[0])
    gates, out = BY_OPERATION[op].gates, projection or hidden
    rows, p = f"{gates}*H" if gates > 1 else "H", "P" if projection else "H"
    for i, w in enumerate(stack):
        if (w.w_hr is None) != (projection is None):
            raise ValueError(f"{op}: only one of weights[0] and weights[{i}] has w_hr; expected all or none to")
        inputs = features if i < directions else directions * out
        source = f"{'x' if i < directions else 'the layer below'} has {inputs} features and "
        expectations = {
            "w_ih": ((gates * hidden, inputs), f"[{rows}, I]", source),
            "w_hh": ((gates * hidden, out), f"[{rows}, {p}]", ""),
            "b_ih": ((gates * hidden,), f"[{rows}]", ""),
            "b_hh": ((gates * hidden,), f"[{rows}]", ""),
            "w_hr": ((out, hidden), "[P, H]", ""),
        }
        for field, (shape, axes, cause) in expectations.items():
            if (array := getattr(w, field)) is not None:
                hint = f", as {cause}H is {hidden}" + _TRANSPOSED * (array.shape == shape[::-1])
                hint += _directions_hint(stack, directions) if field == "w_ih" and i else ""
                checks.shape(op, f"weights[{i}].{field}", array, shape, axes, hint)
    return stack, hidden, projection


_TRANSPOSED = ". It looks transposed; for Flax parameters, use jax_cudnn.interop.from_flax"


def _directions_hint(stack: Sequence[CellWeights], directions: int) -> str:
    """Names `bidirectional` if the second entry's input fits its other value."""
    if directions == 1 and len(stack) % 2 == 0 and stack[1].w_ih.shape == stack[0].w_ih.shape:
        return ". These look like two directions; pass bidirectional=True"
    if directions == 2 and stack[1].w_ih.shape == stack[0].w_hh.shape:
        return ". These look like stacked layers of one direction; pass bidirectional=False"
    return ""


def _as_arrays(op: str, name: str, w: CellWeights) -> CellWeights:
    present = {field: a for field, a in w._asdict().items() if a is not None or field in ("w_ih", "w_hh")}
    return CellWeights(**{field: checks.floats(op, f"{name}.{field}", a) for field, a in present.items()})


def _sizes(op: str, w: CellWeights) -> tuple[int, int | None]:
    """H and the projection's size, as a stack's first entry has them."""
    if w.w_hr is not None and not BY_OPERATION[op].may_project:
        raise ValueError(f"{op}: weights[0].w_hr is given; expected None, as only an LSTM projects")
    field, array = ("w_hh", w.w_hh) if w.w_hr is None else ("w_hr", w.w_hr)
    if array.ndim != 2 or not array.size:
        raise ValueError(f"{op}: weights[0].{field} has shape {array.shape}; expected two axes, neither empty")
    if w.w_hr is not None:
        return array.shape[1], array.shape[0]
    is_transposed = array.shape[1] == BY_OPERATION[op].gates * array.shape[0]
    return array.shape[0 if is_transposed else 1], None
