"""The pointwise operations and reductions that a kernel can do: each in JAX, for the interpreter, and in CUDA."""

from collections.abc import Callable
from typing import NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.extend.random import threefry2x32_p
from jax.typing import DTypeLike

from jax_cudnn._cuda import ctype
from jax_cudnn._scan.jaxprs import Equation

Option = int | str | np.dtype | None  # What an operation takes beside its operands, such as an exponent.


class Operation(NamedTuple):
    """In `cuda`, numbers stand for the operands. An operation with an `option` gets it after them in `jax`."""

    jax: Callable[..., Array]
    cuda: str


def _convert(a: Array, dtype: np.dtype) -> Array:
    return a.astype(dtype)


CTYPES = {name: ctype(name) for name in ("float16", "bfloat16", "float32")}
CTYPES |= {"int32": "int", "uint32": "unsigned", "bool": "bool"}
_FROM_C = "exp exp2 expm1 log log1p sqrt rsqrt cbrt tanh sin cos tan asin acos atan sinh cosh asinh acosh atanh"
_FROM_C += " erf erfc floor ceil lgamma"
_COMPARISONS = {"eq": "==", "ne": "!=", "lt": "<", "le": "<=", "gt": ">", "ge": ">="}
OPERATIONS = {
    **{name: Operation(getattr(lax, name), name + "f({0})") for name in _FROM_C.split()},
    **{name: Operation(getattr(lax, name), f"{{0}} {sign} {{1}}") for name, sign in _COMPARISONS.items()},
    "add": Operation(lax.add, "Add({0}, {1})"),
    "sub": Operation(lax.sub, "Subtract({0}, {1})"),
    "mul": Operation(lax.mul, "Multiply({0}, {1})"),
    "div": Operation(lax.div, "Divide({0}, {1})"),
    "rem": Operation(lax.rem, "Remainder({0}, {1})"),
    "neg": Operation(lax.neg, "Negate({0})"),
    "abs": Operation(lax.abs, "Abs({0})"),
    "sign": Operation(lax.sign, "Sign({0})"),
    "max": Operation(lax.max, "Max({0}, {1})"),
    "min": Operation(lax.min, "Min({0}, {1})"),
    "clamp": Operation(lax.clamp, "Min(Max({0}, {1}), {2})"),
    "square": Operation(lax.square, "Multiply({0}, {0})"),
    "one_minus_square": Operation(lambda a: (1 + a) * (1 - a), "(1 + {0}) * (1 - {0})"),
    "integer_pow": Operation(lax.integer_pow, "Power<{option}>({0})"),
    "pow": Operation(lax.pow, "powf({0}, {1})"),
    "atan2": Operation(lax.atan2, "atan2f({0}, {1})"),
    "logistic": Operation(lax.logistic, "Divide(1.f, 1 + expf(-{0}))"),
    "is_finite": Operation(lax.is_finite, "fabsf({0}) < kInfinity"),
    "round": Operation(lambda a, to_even: lax.round(a, to_even), "{option} ? rintf({0}) : roundf({0})"),
    "and": Operation(lax.bitwise_and, "{0} & {1}"),
    "or": Operation(lax.bitwise_or, "{0} | {1}"),
    "xor": Operation(lax.bitwise_xor, "{0} ^ {1}"),
    "not": Operation(lax.bitwise_not, "Not({0})"),
    "shift_left": Operation(lax.shift_left, "ShiftLeft({0}, {1})"),
    "shift_right_logical": Operation(lax.shift_right_logical, "ShiftRight({0}, {1})"),
    "shift_right_arithmetic": Operation(lax.shift_right_arithmetic, "ShiftRightSigned({0}, {1})"),
    "select_n": Operation(lax.select_n, "{0} ? {2} : {1}"),
    "convert_element_type": Operation(_convert, "Convert<{option}>({0})"),
    "threefry2x32": Operation(
        lambda *args: threefry2x32_p.bind(*args[:4])["xy".index(args[4])], "Threefry({0}, {1}, {2}, {3}).{option}"
    ),
}
# Each reduction, and the operation that combines two of its terms.
REDUCTIONS = {f"reduce_{name}": name for name in ("max", "min", "and", "or")} | {"reduce_sum": "add"}
REDUCTIONS["reduce_prod"] = "mul"


def describe(eqn: Equation, result: int = 0) -> tuple[str, Option] | None:
    """An equation's name in `OPERATIONS` and its option, or None if it is not among them."""
    name, params, dtype = eqn.primitive.name, eqn.params, eqn.outvars[result].aval.dtype
    if params.get("accuracy") is not None or (name == "mul" and wide(dtype) != wide(eqn.invars[0].aval.dtype)):
        return None
    if name == "reduce_precision":  # `jax.checkpoint` rounds what it saves to its own type.
        is_own = (params["exponent_bits"], params["mantissa_bits"]) == (jnp.finfo(dtype).nexp, jnp.finfo(dtype).nmant)
        return ("convert_element_type", dtype) if is_own else None
    options = {
        "integer_pow": lambda: params["y"],
        "round": lambda: int(params["rounding_method"]),
        "convert_element_type": lambda: dtype,
        "threefry2x32": lambda: "xy"[result],
    }
    name = "add" if name == "add_any" else name
    return (name, options[name]() if name in options else None) if name in OPERATIONS else None


def wide(dtype: DTypeLike) -> np.dtype:
    """The type in which a kernel holds such a value. Floats of 16 bits are rounded only where they are stored."""
    return np.dtype(np.float32 if dtype in (jnp.float16, jnp.bfloat16) else dtype)


def is_native(dtype: np.dtype) -> bool:
    """Whether a kernel has this type."""
    return dtype.name in CTYPES


def identity(name: str, dtype: np.dtype) -> np.ndarray:
    """The value that changes no result of this operation."""
    if name in ("max", "min"):
        is_bool, is_float = dtype.kind == "b", dtype.kind == "f"
        ends = (0, 1) if is_bool else (-np.inf, np.inf) if is_float else (np.iinfo(dtype).min, np.iinfo(dtype).max)
        return np.array(ends[name == "min"], dtype)
    return np.array({"add": 0, "or": 0, "mul": 1, "and": -1}[name]).astype(dtype)
