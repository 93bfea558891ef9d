"""Reads what is in Flax's boxes, or in the dicts of a checkpoint that was restored with no target."""

from collections.abc import Mapping, Sequence
from typing import Any


def unpack(value: object) -> Any:
    """Opens a box, and undoes a checkpoint's spelling of a box, `{"value": v}`, or of a list, `{"0": v}`."""
    if hasattr(value, "get_value"):  # An NNX variable.
        return unpack(value.get_value())
    if hasattr(value, "unbox"):  # A Linen parameter with metadata.
        return unpack(value.unbox())
    if not isinstance(value, Mapping):
        return value
    items, indices = {str(key): item for key, item in value.items()}, [str(i) for i in range(len(value))]
    if items.keys() == {"value"}:
        return unpack(items["value"])
    return [items[i] for i in indices] if items.keys() == set(indices) else value


def read_stack(op: str, weights: object, record: Any, directions: int) -> list[Any]:
    """Returns one of the named tuple `record` for each layer and direction."""
    weights, kind = unpack(weights), record.__name__
    if isinstance(weights, record) or not isinstance(weights, Sequence):
        raise TypeError(
            f"{op}: weights is a {type(weights).__name__}; expected a sequence of {kind}, one for each layer and "
            "direction. Put a single one in a list; for other libraries' weights, see jax_cudnn.interop"
        )
    if not weights or len(weights) % directions:
        expected = "two for each layer, as bidirectional is set" if directions == 2 else "at least one"
        raise ValueError(f"{op}: weights holds {len(weights)} {kind}; expected {expected}")
    return [_read_record(op, f"weights[{i}]", unpack(item), record) for i, item in enumerate(weights)]


def _read_record(op: str, name: str, value: object, record: Any) -> Any:
    if isinstance(value, Mapping):
        required = [field for field in record._fields if field not in record._field_defaults]
        if not set(required) <= set(value) <= set(record._fields):
            *optional, last = record._field_defaults
            raise ValueError(
                f"{op}: {name} has the keys {list(value)}; expected {', '.join(required)} and any of "
                f"{', '.join(optional)} and {last}. For other libraries' weights, see jax_cudnn.interop"
            )
        value = record(**value)
    if not isinstance(value, record):
        given = type(value).__name__
        raise TypeError(f"{op}: {name} is a {given}; expected a {record.__name__}, or a dict of its fields")
    return record(*map(unpack, value))
