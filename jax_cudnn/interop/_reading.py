"""What the readers of all libraries share."""

import warnings
from collections.abc import Collection, Sequence

import jax.numpy as jnp
from jax import Array

from jax_cudnn import CellWeights
from jax_cudnn._core import checks
from jax_cudnn._core.checkpoints import unpack


def read_array(op: str, name: str, value: object) -> Array:
    """Copies a tensor or an array of floats."""
    if hasattr(value, "detach"):  # NumPy cannot read a tensor that is bfloat16, on a GPU, or in a graph.
        tensor = value.detach().cpu()
        value = tensor.float().numpy().astype(jnp.bfloat16) if "bfloat16" in str(tensor.dtype) else tensor.numpy()
    return jnp.asarray(checks.floats(op, name, unpack(value)).copy())


def check_keys(op: str, *, missing: Collection[str], unknown: Collection[str], hint: str = "") -> None:
    """Raises if there is a key of either kind."""
    faults = [f"{kind} keys {list(keys)}" for kind, keys in (("missing", missing), ("unknown", unknown)) if keys]
    if faults:
        raise ValueError(f"{op}: {' and '.join(faults)}{hint}")


def check_directions(op: str, weights: Sequence[CellWeights], found: bool, stated: bool | None) -> None:
    """Holds the caller's `bidirectional` to what was found. If unstated, warns where no later check can catch it.

    A list of arrays cannot say that it is bidirectional, so this is the last place that knows.
    """
    if stated is not None and checks.static_bool(op, "bidirectional", stated) != found:
        raise ValueError(f"{op}: bidirectional is {stated}; expected {found}, as in the layer that was read")
    if stated is None and found and all(w.w_ih.shape[-1:] == w.w_hh.shape[-1:] for w in weights[1:]):
        warnings.warn(
            f"{op}: this layer is bidirectional, but its shapes also fit two stacked layers, and it runs as those in "
            f"a call without bidirectional=True. Pass bidirectional=True to the call, and to {op} to end this warning",
            stacklevel=3,
        )
