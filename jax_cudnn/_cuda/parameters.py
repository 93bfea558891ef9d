"""Lays a kernel's parameters out as C++ does, and has the compiler confirm every field's place and type.

| In Python                                  | In the kernel                                 |
| ------------------------------------------ | --------------------------------------------- |
| A JAX array, an `Output`, or None for null | A pointer                                     |
| `bool`, `int`, `float`                     | `bool`, `int` or an enum, `float`             |
| A NumPy scalar                             | Its own type, such as `int64_t` or `double`   |
| `WAVE_START`                               | An `int`: where this launch starts in y       |
| `TensorMap`                                | `TensorMap`                                   |
| A dict or a named tuple                    | A struct with those fields, in that order     |
| A list or a plain tuple                    | An array                                      |
"""

import dataclasses
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import Array, ShapeDtypeStruct
from jax.typing import DTypeLike

WAVE_START = object()
WORD = np.int32  # Of arrays for the kernels alone. They are left partly unwritten, so floats would trip `debug_nans`.
_CTYPES = {"float16": "Half", "bfloat16": "BFloat16", "float32": "float", "float64": "double"}


def ctype(dtype: DTypeLike, is_split: bool = False) -> str:
    """A float type's name in a kernel. The products of a float32 that `is_split` take three of TF32 each."""
    return "Single" if is_split else _CTYPES[jnp.dtype(dtype).name]


def struct(name: str, /, **fields: object) -> str:
    """A template's argument. Its fields are named, so one that the kernel lacks fails to compile."""
    spell = lambda value: str(value).lower() if isinstance(value, bool) else value
    return f"{name}{{{', '.join(f'.{field}={spell(value)}' for field, value in fields.items())}}}"


@dataclasses.dataclass(frozen=True, eq=False)
class Output:
    """An array that the kernel writes: a result, or a workspace.

    Attributes:
      over: An operand of the same shape and type, whose memory and values it takes over.
      zeroed: Whether it is filled with zeros before each wave.
    """

    shape: tuple[int, ...]
    dtype: DTypeLike
    over: Array | None = None
    zeroed: bool = False

    @classmethod
    def like(cls, model: Array | ShapeDtypeStruct, over: Array | None = None) -> "Output":
        return cls(model.shape, model.dtype, over)


@dataclasses.dataclass(frozen=True, eq=False)
class TensorMap:
    """Lets Hopper's tensor memory accelerator load boxes of an array, swizzled in lines of 128 bytes.

    `shape` views the array with at most five axes. It and `box` give the innermost axis first. What lies outside the
    array is zero, and float32 is rounded to TF32 on the way. With `element_strides`, a box takes every so many
    elements of each axis.
    """

    array: Array | Output
    shape: Sequence[int]
    box: Sequence[int]
    element_strides: Sequence[int] = ()


class Leaf(NamedTuple):
    """A pointer, number or tensor map among the parameters."""

    path: str  # Within its parameter, as in ".axes[1].size".
    offset: int
    value: object


class Layout(NamedTuple):
    """One value in memory."""

    size: int
    alignment: int
    leaves: list[Leaf]


def lay_out(value: object) -> Layout:
    """Gives every field its natural alignment."""
    if isinstance(value, tuple) and hasattr(value, "_asdict"):
        value = value._asdict()
    if isinstance(value, dict):
        return _join({f".{name}": lay_out(field) for name, field in value.items()})
    if isinstance(value, list | tuple):
        return _join({f"[{index}]": lay_out(element) for index, element in enumerate(value)})
    if type(value) in _NUMBERS:
        value = _NUMBERS[type(value)](value)
    size = _describe(value)[1]
    return Layout(size, min(size, 64), [Leaf("", 0, value)])


def pack(parameters: Sequence[Layout]) -> tuple[Layout, list[int]]:
    """All of a kernel's parameters as one value, and the offset of each."""
    packed = _join({f"{index}:": layout for index, layout in enumerate(parameters)})
    offsets = lambda index: (leaf.offset for leaf in packed.leaves if leaf.path.startswith(f"{index}:"))
    return packed, [next(offsets(index)) for index in range(len(parameters))]


def _join(parts: dict[str, Layout]) -> Layout:
    """Puts named parts one after another."""
    end, leaves = 0, []
    for name, part in parts.items():
        start = end + -end % part.alignment
        leaves += [Leaf(name + leaf.path, start + leaf.offset, leaf.value) for leaf in part.leaves]
        end = start + part.size
    alignment = max(part.alignment for part in parts.values())
    return Layout(end + -end % alignment, alignment, leaves)


_NUMBERS: dict[type, type[np.generic]] = {
    bool: np.bool_,
    int: np.int32,
    float: np.float32,
}  # A large int raises OverflowError.


def _describe(value: object) -> tuple[str, int]:
    """A leaf's `Kind` in `parameters.cuh`, and its bytes."""
    if isinstance(value, np.generic):
        return "kFloat" if value.dtype.kind == "f" else "kInteger", value.itemsize
    if value is WAVE_START:
        return "kInteger", 4
    if isinstance(value, TensorMap):
        return "kTensorMap", 128
    if value is None or isinstance(value, Array | Output):
        return "kPointer", 8
    raise TypeError(f"a kernel cannot take a {type(value).__name__}")


def checked_source(header: str, generated: str, kernel: str, parameters: Sequence[Layout]) -> str:
    """A kernel's whole source, which compiles only if the kernel declares these parameters."""
    includes = [f'#include "{name}"' for name in (header, "_cuda/kernels/parameters.cuh")]
    return "\n".join([*includes, "using namespace jax_cudnn;", generated, *_assertions(kernel, parameters), ""])


def _assertions(kernel: str, parameters: Sequence[Layout]) -> Iterator[str]:
    """They depend on no value, so that new values compile nothing."""
    yield f"using Signature = decltype(SignatureOf(&{kernel}));"
    yield f"static_assert(Signature::kCount == {len(parameters)});"
    for index, parameter in enumerate(parameters):
        yield f"CHECK_SIZE({index}, {parameter.size});"
        for leaf in parameter.leaves:
            yield "CHECK_FIELD({}, {}, {}, {}, {});".format(index, leaf.path, leaf.offset, *_describe(leaf.value))
