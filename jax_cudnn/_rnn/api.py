"""`lstm`, `gru` and `rnn`: their signatures and argument checks."""

import math
import os
from collections.abc import Sequence

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.lax import PrecisionLike
from jax.typing import ArrayLike

from jax_cudnn._core import checks, numerics
from jax_cudnn._core.checkpoints import unpack
from jax_cudnn._core.dispatch import Implementation, Operation
from jax_cudnn._rnn import cudnn, fused, xla
from jax_cudnn._rnn.cells import BY_ACTIVATION, BY_OPERATION, GRU, LSTM, Cell, State
from jax_cudnn._rnn.problem import Problem
from jax_cudnn._rnn.stack import run_stack
from jax_cudnn._rnn.weights import CellWeights, check_weights

_IMPLEMENTATIONS = {"fused": fused.IMPLEMENTATION, "cudnn": cudnn.IMPLEMENTATION, "xla": Implementation(xla.layer)}
_OPERATIONS = {op: Operation(op, run_stack, _IMPLEMENTATIONS) for op in BY_OPERATION}


def lstm(
    x: ArrayLike,
    weights: Sequence[CellWeights],
    state: tuple[ArrayLike, ArrayLike] | None = None,
    *,
    lengths: ArrayLike | Sequence[int] | None = None,
    mask: ArrayLike | None = None,
    bidirectional: bool = False,
    reverse: bool = False,
    resets: ArrayLike | None = None,
    dropout: float = 0.0,
    key: Array | None = None,
    cell_clip: float | None = None,
    time_major: bool = False,
    precision: PrecisionLike = None,
    implementation: str | None = None,
) -> tuple[Array, tuple[Array, Array]]:
    """Runs a stack of LSTM layers over a batch of sequences.

    Each step splits ``w_ih x + b_ih + w_hh h + b_hh`` into i, f, g and o, and computes
    ``c = sigmoid(f) * c + sigmoid(i) * tanh(g)`` and ``h = sigmoid(o) * tanh(c)``, then ``h = w_hr h`` if it projects.

    Args:
      x: ``[B, T, I]``. Here and below, B stands for any number of batch axes, or none.
      weights: ``layers * D`` ``CellWeights``, layer by layer, forward before reverse. D is 2 if ``bidirectional``.
      state: ``(h, c)``, ``[layers * D, B, P]`` and ``[layers * D, B, H]``; ``None`` means zeros.
      lengths: ``[B]`` real steps per row, in any order; ``None`` means ``T``. Padding is never read.
      mask: ``[B, T]``, false or 0 at steps to skip. The result is that of the row without them, and ``y`` is 0 there.
      bidirectional: Whether each layer also runs from each row's end to its start.
      reverse: Whether a one-direction stack runs from each row's end to its start. ``y`` stays in input order.
      resets: ``[B, T]``, true or nonzero where an episode starts. No state crosses from one episode to another.
      dropout: The share of outputs dropped between layers, in ``[0, 1)``.
      key: The random key that ``dropout`` needs.
      cell_clip: Clamps ``c`` to ``[-cell_clip, cell_clip]`` at every step, before it makes ``h``.
      time_major: Whether ``x``, ``mask``, ``resets`` and ``y`` start with ``[T, B]``.
      precision: As in ``jnp.dot``.
      implementation: ``"fused"``, ``"cudnn"``, ``"xla"``, or ``None`` for the fastest that takes the call.

    Returns:
      ``y``, ``[B, T, D * P]`` and 0 in padding, and the state after each row's last real step. A final state has
      the dtype of the initial one, so a float32 ``c`` carries a bfloat16 stream across calls without rounding.

    Example:
      >>> weights = jc.init_weights(jax.random.key(0), "lstm", 3, 8, bidirectional=True)
      >>> y, (h, c) = jc.lstm(jnp.ones((2, 5, 3)), weights, lengths=[5, 2], bidirectional=True)
      >>> y.shape, h.shape
      ((2, 5, 16), (2, 2, 8))
    """
    state = unpack(state)
    if state is not None and not (isinstance(state, tuple | list) and len(state) == 2):
        raise TypeError(f"lstm: state is a {type(state).__name__} that is no pair; expected (h, c) or None")
    if cell_clip is not None and not (cell_clip := checks.static_float("lstm", "cell_clip", cell_clip)) > 0:
        raise ValueError(f"lstm: cell_clip is {cell_clip}; expected a positive number or None")
    y, (h, c) = _run(
        LSTM,
        x,
        weights,
        state or (None, None),
        lengths=lengths,
        mask=mask,
        bidirectional=bidirectional,
        reverse=reverse,
        resets=resets,
        dropout=dropout,
        key=key,
        time_major=time_major,
        precision=precision,
        implementation=implementation,
        cell_clip=cell_clip,
    )
    return y, (h, c)


def gru(
    x: ArrayLike,
    weights: Sequence[CellWeights],
    state: ArrayLike | None = None,
    *,
    lengths: ArrayLike | Sequence[int] | None = None,
    mask: ArrayLike | None = None,
    bidirectional: bool = False,
    reverse: bool = False,
    resets: ArrayLike | None = None,
    dropout: float = 0.0,
    key: Array | None = None,
    time_major: bool = False,
    precision: PrecisionLike = None,
    implementation: str | None = None,
) -> tuple[Array, Array]:
    """Runs a stack of GRU layers, as cuDNN and PyTorch define them.

    With the sigmoid gates r and z, each step computes ``n = tanh(W_n x + b_in + r * (R_n h + b_hn))`` and
    ``h = (1 - z) * n + z * h``. Arguments and results are ``lstm``'s, but the state is ``h`` alone.
    """
    y, (h,) = _run(
        GRU,
        x,
        weights,
        (state,),
        lengths=lengths,
        mask=mask,
        bidirectional=bidirectional,
        reverse=reverse,
        resets=resets,
        dropout=dropout,
        key=key,
        time_major=time_major,
        precision=precision,
        implementation=implementation,
    )
    return y, h


def rnn(
    x: ArrayLike,
    weights: Sequence[CellWeights],
    state: ArrayLike | None = None,
    *,
    activation: str = "tanh",
    lengths: ArrayLike | Sequence[int] | None = None,
    mask: ArrayLike | None = None,
    bidirectional: bool = False,
    reverse: bool = False,
    resets: ArrayLike | None = None,
    dropout: float = 0.0,
    key: Array | None = None,
    time_major: bool = False,
    precision: PrecisionLike = None,
    implementation: str | None = None,
) -> tuple[Array, Array]:
    """Runs a stack of plain recurrent layers: ``h = activation(w_ih x + b_ih + w_hh h + b_hh)``.

    ``activation`` is ``"tanh"`` or ``"relu"``. The other arguments and the results are ``lstm``'s, but the state is
    ``h`` alone.
    """
    if not isinstance(activation, str) or activation not in BY_ACTIVATION:
        raise ValueError(f"rnn: activation is {activation!r}; expected 'tanh' or 'relu'")
    y, (h,) = _run(
        BY_ACTIVATION[activation],
        x,
        weights,
        (state,),
        lengths=lengths,
        mask=mask,
        bidirectional=bidirectional,
        reverse=reverse,
        resets=resets,
        dropout=dropout,
        key=key,
        time_major=time_major,
        precision=precision,
        implementation=implementation,
    )
    return y, h


def _run(
    cell: Cell,
    inputs: object,
    weights: object,
    state: Sequence[object],
    *,
    lengths: object,
    mask: object,
    bidirectional: bool,
    reverse: bool,
    resets: object,
    dropout: float,
    key: Array | None,
    time_major: bool,
    precision: PrecisionLike,
    implementation: str | None,
    cell_clip: float | None = None,
) -> tuple[Array, State]:
    """Checks the arguments, and hands the call to its operation."""
    op = cell.operation
    time_major = checks.static_bool(op, "time_major", time_major)
    axes = "T, *batch" if time_major else "*batch, T"
    x = checks.floats(op, "x", inputs)
    if x.ndim < 2:
        raise ValueError(f"{op}: x has shape {x.shape}; expected at least 2 axes, [{axes}, I]")
    batch, steps = (x.shape[1:-1], x.shape[0]) if time_major else (x.shape[:-2], x.shape[-2])
    reverses = _check_directions(op, bidirectional, reverse)
    stack, hidden, projection = check_weights(op, weights, x.shape[-1], len(reverses))
    sizes = {"h": projection or hidden, "c": hidden}
    first = [_check_state(op, name, unpack(s), (len(stack), *batch, sizes[name])) for name, s in zip(sizes, state)]
    lengths = _check_lengths(op, lengths, batch, steps)
    mask = _check_flags(op, "mask", mask, x.shape[:-1], axes)
    resets = _check_flags(op, "resets", resets, x.shape[:-1], axes)
    key = unpack(key)
    dropout = _check_dropout(op, dropout, key)
    dtype = numerics.promote(x, *jax.tree.leaves(stack))
    problem = Problem(
        cell=cell,
        batch=math.prod(batch),
        steps=steps,
        hidden=hidden,
        widest_input=max(w.w_ih.shape[1] for w in stack),
        projection=projection,
        reverses=reverses,
        ragged=lengths is not None or mask is not None,
        has_resets=resets is not None,
        dropout=dropout,
        cell_clip=cell_clip,
        time_major=time_major,
        dtype=dtype,
        precision=checks.precision(op, precision),
        allow_clusters=os.environ.get("JAX_CUDNN_CLUSTERS") != "0",
        has_own_state_type=any(s is not None and s.dtype != dtype for s in first),
    )
    arrays = x, stack, first, lengths, mask, resets, key if dropout else None
    return _OPERATIONS[op](problem, *arrays, implementation=implementation)


def _check_directions(op: str, bidirectional: bool, reverse: bool) -> tuple[bool, ...]:
    reverse = checks.static_bool(op, "reverse", reverse)
    if not checks.static_bool(op, "bidirectional", bidirectional):
        return (reverse,)
    if reverse:
        raise ValueError(f"{op}: reverse and bidirectional are both set; expected at most one of them")
    return (False, True)


def _check_state(op: str, name: str, value: object, shape: tuple[int, ...]) -> Array | np.ndarray | None:
    if value is None:
        return None
    if isinstance(value, tuple) and BY_OPERATION[op].states == 1:
        raise TypeError(f"{op}: state is a tuple; expected the array h, as only an LSTM's state is a pair")
    array = checks.floats(op, f"state {name}", value)
    checks.shape(op, f"state {name}", array, shape, "[layers*D, *batch, size]")
    return array


def _check_lengths(op: str, value: object, batch: tuple[int, ...], steps: int) -> Array | np.ndarray | None:
    if value is None:
        return None
    array = checks.integers(op, "lengths", value)
    checks.shape(op, "lengths", array, batch, "[*batch]")
    if (known := checks.concrete(array)) is not None and not jax.export.is_symbolic_dim(steps):
        for row in np.argwhere((known < 0) | (known > steps))[:1].tolist():
            raise ValueError(f"{op}: lengths{row or ''} is {known[*row]}; expected a length in 0..{steps}")
    return array


def _check_flags(op: str, name: str, value: object, shape: tuple[int, ...], axes: str) -> Array | np.ndarray | None:
    """Returns booleans, made before `jit` can narrow a 64-bit number to zero."""
    if value is None:
        return None
    array = checks.array(op, name, value)
    if not any(jnp.issubdtype(array.dtype, kind) for kind in (jnp.bool_, jnp.integer, jnp.floating)):
        raise TypeError(f"{op}: {name} has dtype {array.dtype}; expected booleans, integers or floats")
    checks.shape(op, name, array, shape, f"[{axes}]")
    return array.astype(bool)


def _check_dropout(op: str, dropout: float, key: Array | None) -> float:
    if not 0 <= (dropout := checks.static_float(op, "dropout", dropout)) < 1:
        raise ValueError(f"{op}: dropout is {dropout}; expected a share in [0, 1)")
    if not dropout:
        return dropout
    if key is None:
        raise ValueError(f"{op}: dropout is {dropout} but key is None; expected a key such as jax.random.key(0)")
    is_typed = hasattr(key, "dtype") and jnp.issubdtype(key.dtype, jax.dtypes.prng_key) and key.ndim == 0
    is_raw = hasattr(key, "dtype") and key.dtype == jnp.uint32 and key.ndim == 1
    if not (is_typed or is_raw):
        raise TypeError(f"{op}: key is {key!r}; expected one key such as jax.random.key(0)")
    return dropout
