"""The public functions: they check their arguments and describe the problem."""

from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.typing import ArrayLike

from jax_cudnn._conv import cudnn, fused, xla
from jax_cudnn._conv.problem import Axis, Problem
from jax_cudnn._core import checks, dispatch, numerics, sharding

PerAxis = int | Sequence[int]
Padding = int | str | Sequence[int | Sequence[int]]


def conv_data_grad(
    dy: ArrayLike,
    kernel: ArrayLike,
    input_size: PerAxis,
    *,
    strides: PerAxis = 1,
    padding: Padding = 0,
    dilation: PerAxis = 1,
    groups: int = 1,
    flip: bool = False,
    channels_first: bool = False,
    precision: lax.PrecisionLike = None,
    implementation: str | None = None,
) -> Array:
    """The gradient of a convolution in its input: the transpose of ``lax.conv_general_dilated`` as a linear map.

    On each axis, ``dx[o*stride + w*dilation - low] += kernel[w] @ dy[o]``.

    Args:
      dy: ``[N, *out, K]``, the gradient of the convolution's result, with 1, 2 or 3 spatial axes.
      kernel: ``[*window, C/groups, K]``, the convolution's own.
      input_size: The spatial size of the convolution's input. With a stride, several sizes give the same ``out``.
      strides: An int, or one for each axis.
      padding: The convolution's: an int, one int or ``(low, high)`` pair for each axis, ``"SAME"`` or ``"VALID"``.
        Negative padding crops.
      dilation: The spacing of the window's taps: an int, or one for each axis.
      groups: Splits ``C`` and ``K`` into this many consecutive blocks, which do not mix.
      flip: Whether to reverse the window, as a true convolution does.
      channels_first: Whether data is ``[N, C, *size]`` and the kernel ``[K, C/groups, *window]``, as in PyTorch.
      precision: As in ``jnp.dot``. ``"highest"`` rules out TF32.
      implementation: ``"fused"``, ``"cudnn"``, ``"xla"``, or ``None`` for the fastest.

    Returns:
      ``dx``, ``[N, *input_size, C]``.

    Example:
      >>> dy, kernel = jnp.array([1.0, 2.0]).reshape(1, 2, 1), jnp.array([1.0, 10.0]).reshape(2, 1, 1)
      >>> jc.conv_data_grad(dy, kernel, (6,), strides=3).ravel().tolist()
      [1.0, 10.0, 0.0, 2.0, 20.0, 0.0]
    """
    name = "conv_data_grad"
    dy, kernel = _check_arrays(name, "dy", dy, kernel, groups, channels_first)
    given = _per_axis(name, "input_size", input_size, dy.ndim - 2)
    sizes: list[Any] = [
        n if jax.export.is_symbolic_dim(n) else checks.static_int(name, "input_size", n, 0) for n in given
    ]
    axes = []
    for i, (axis, pair) in enumerate(_axes(name, dy, kernel, strides, padding, dilation, channels_first)):
        axis = axis._replace(size=sizes[i])
        _check_input_size(i, axis, pair, input_size)
        axes.append(axis._replace(low=pair[0]) if pair else _pad_same(axis))
    problem = _describe(name, dy, kernel, axes, groups, flip, channels_first, precision)
    return _OPERATIONS[name](problem, dy, kernel, implementation=implementation)


def conv_transpose(
    x: ArrayLike,
    kernel: ArrayLike,
    *,
    strides: PerAxis = 1,
    padding: Padding = 0,
    output_padding: PerAxis = 0,
    dilation: PerAxis = 1,
    groups: int = 1,
    flip: bool = False,
    channels_first: bool = False,
    precision: lax.PrecisionLike = None,
    implementation: str | None = None,
) -> Array:
    """A transposed convolution: ``conv_data_grad``, with the result's size worked out as PyTorch does.

    An axis of ``n`` becomes ``(n-1)*stride - low - high + dilation*(window-1) + 1 + output_padding``, or ``n*stride``
    with ``"SAME"``.

    Args:
      x: ``[N, *size, K]``, with 1, 2 or 3 spatial axes.
      kernel: ``[*window, C/groups, K]``: the result's channels come before those of ``x``.
      strides: The factor of upsampling: an int, or one for each axis.
      padding: What to crop from the result: an int, one int or ``(low, high)`` pair for each axis, ``"SAME"`` or
        ``"VALID"``. Negative padding adds zeros.
      output_padding: Extends the high end. It is below the larger of stride and dilation, and 0 with ``"SAME"``.
      dilation: The spacing of the window's taps: an int, or one for each axis.
      groups: Splits ``C`` and ``K`` into this many consecutive blocks, which do not mix.
      flip: Whether to reverse the window. PyTorch does not; Flax does by default.
      channels_first: Whether data is ``[N, K, *size]`` and the kernel ``[K, C/groups, *window]``, as in PyTorch.
      precision: As in ``jnp.dot``. ``"highest"`` rules out TF32.
      implementation: ``"fused"``, ``"cudnn"``, ``"xla"``, or ``None`` for the fastest.

    Returns:
      ``[N, *larger size, C]``.

    Example:
      >>> x, kernel = jnp.array([1.0, 2.0, 3.0]).reshape(1, 3, 1), jnp.array([1.0, 10.0, 100.0]).reshape(3, 1, 1)
      >>> jc.conv_transpose(x, kernel, strides=2).ravel().tolist()
      [1.0, 10.0, 102.0, 20.0, 203.0, 30.0, 300.0]
    """
    name = "conv_transpose"
    x, kernel = _check_arrays(name, "x", x, kernel, groups, channels_first)
    extras = _ints(name, "output_padding", output_padding, x.ndim - 2, minimum=0)
    axes = []
    for i, (axis, pair) in enumerate(_axes(name, x, kernel, strides, padding, dilation, channels_first)):
        limit = max(axis.stride, axis.dilation) if pair else 1
        if extras[i] >= limit:
            expected = f"less than {limit}, the larger of stride and dilation" if pair else "0, as padding is 'SAME'"
            raise ValueError(f"{name}: output_padding is {extras[i]} on spatial axis {i}; expected {expected}")
        if pair is None:
            axes.append(_pad_same(axis._replace(size=axis.out * axis.stride)))
            continue
        full = (axis.out - 1) * axis.stride + axis.reach + extras[i]
        size = full - sum(pair)
        if not jax.export.is_symbolic_dim(size) and size < 0 < axis.out:
            raise ValueError(f"{name}: padding is {pair} on spatial axis {i}; expected to crop at most {full} in all")
        axes.append(axis._replace(size=size if axis.out != 0 else max(size, 0), low=pair[0]))
    problem = _describe(name, x, kernel, axes, groups, flip, channels_first, precision)
    return _OPERATIONS[name](problem, x, kernel, implementation=implementation)


def _check_arrays(
    name: str, role: str, data: ArrayLike, kernel: ArrayLike, groups: int, channels_first: bool
) -> tuple[Array, Array]:
    data, kernel = checks.floats(name, role, data), checks.floats(name, "kernel", kernel)
    first = checks.static_bool(name, "channels_first", channels_first)
    if data.ndim not in (3, 4, 5):
        layout = "[N, K, *size]" if first else "[N, *size, K]"
        raise ValueError(f"{name}: {role} has shape {data.shape}; expected {layout} with 1, 2 or 3 spatial axes")
    layout = "[K, C/groups, *window]" if first else "[*window, C/groups, K]"
    checks.rank(name, "kernel", kernel, data.ndim, layout)
    features = data.shape[1 if first else -1]
    if kernel.shape[0 if first else -1] != features:
        if kernel.shape[1 if first else -2] == features:
            hint = ". Its two channel axes look swapped"
        elif kernel.shape[-1 if first else 0] in (features, data.shape[-1 if first else 1]):
            hint = f". The layout looks like that of channels_first={not first}"
        else:
            hint = ""
        raise ValueError(
            f"{name}: kernel has shape {kernel.shape}; expected {layout} with K = {features}, the channels of {role} "
            f"{data.shape}{hint}"
        )
    if 0 in (kernel.shape[2:] if first else kernel.shape[:-2]):
        raise ValueError(f"{name}: kernel has shape {kernel.shape}; expected {layout} with a window of at least 1")
    if features % checks.static_int(name, "groups", groups, minimum=1) != 0:
        raise ValueError(f"{name}: groups is {groups}; expected a divisor of the {features} channels of {role}")
    return data, kernel


def _is_sequence(value: object) -> bool:
    return isinstance(value, list | tuple | range) or (isinstance(value, np.ndarray) and value.ndim > 0)


def _per_axis(name: str, option: str, value: Any, rank: int) -> tuple[Any, ...]:
    if not _is_sequence(value):
        return (value,) * rank
    if len(value) != rank:
        raise ValueError(f"{name}: {option} is {value!r}; expected one entry for each spatial axis, so {rank}")
    return tuple(value)


def _ints(name: str, option: str, value: PerAxis, rank: int, minimum: int) -> list[int]:
    return [checks.static_int(name, option, entry, minimum) for entry in _per_axis(name, option, value, rank)]


def _pairs(name: str, padding: Padding, rank: int) -> list[tuple[int, ...] | None]:
    """Each axis's `(low, high)`, or None for "SAME"."""
    if isinstance(padding, str):
        if padding.upper() not in ("SAME", "VALID"):
            raise ValueError(f"{name}: padding is {padding!r}; expected 'SAME', 'VALID' or numbers")
        return [None if padding.upper() == "SAME" else (0, 0)] * rank
    pairs = [entry if _is_sequence(entry) else (entry, entry) for entry in _per_axis(name, "padding", padding, rank)]
    if any(len(pair) != 2 for pair in pairs):
        raise ValueError(f"{name}: padding is {padding!r}; expected an int or a (low, high) pair for each axis")
    return [tuple(checks.static_int(name, "padding", side) for side in pair) for pair in pairs]


def _axes(
    name: str, data: Array, kernel: Array, strides: PerAxis, padding: Padding, dilation: PerAxis, channels_first: bool
) -> list[tuple[Axis, tuple[int, ...] | None]]:
    """Each axis, with its `size` and `low` yet to be set, and its padding."""
    rank = data.ndim - 2
    out, window = (data.shape[2:], kernel.shape[2:]) if channels_first else (data.shape[1:-1], kernel.shape[:-2])
    strides, dilation = _ints(name, "strides", strides, rank, 1), _ints(name, "dilation", dilation, rank, 1)
    axes = [Axis(0, n, w, s, d, 0) for n, w, s, d in zip(out, window, strides, dilation)]
    return list(zip(axes, _pairs(name, padding, rank)))


def _pad_same(axis: Axis) -> Axis:
    return axis._replace(low=jax.core.max_dim(axis.low + axis.high, 0) // 2)


def _check_input_size(index: int, axis: Axis, pair: tuple[int, ...] | None, input_size: PerAxis) -> None:
    least = (axis.out - 1) * axis.stride + (axis.reach - sum(pair) if pair else 1)
    gives = jax.core.max_dim((axis.size - least) // axis.stride + axis.out, 0)
    if gives == axis.out:
        return
    if jax.export.is_symbolic_dim(least):
        expected = f"a size from {least} to {least + axis.stride - 1}"
    elif sizes := range(max(least, 0) if axis.out else 0, least + axis.stride):
        expected = f"one of {list(sizes)}" if len(sizes) <= 32 else f"a size from {sizes[0]} to {sizes[-1]}"
    else:
        expected = "less padding: with this much, no size can give it"
    raise ValueError(
        f"conv_data_grad: input_size is {input_size}, and on spatial axis {index} the convolution maps {axis.size} to "
        f"{gives}, where dy has {axis.out}; expected {expected}"
    )


def _precision(name: str, value: lax.PrecisionLike) -> lax.Precision:
    """Convolutions know only three levels, where `jnp.dot` also takes pairs and algorithms."""
    value = checks.precision(name, value)
    if not numerics.allows_tf32(value):
        return lax.Precision.HIGHEST
    lowest = (None, "default", "fastest", "bfloat16", lax.Precision.DEFAULT)
    is_lowest = all(part in lowest for part in (value if isinstance(value, tuple) else [value]))
    return lax.Precision.DEFAULT if is_lowest else lax.Precision.HIGH


def _describe(
    name: str,
    data: Array,
    kernel: Array,
    axes: list[Axis],
    groups: int,
    flip: bool,
    channels_first: bool,
    precision: lax.PrecisionLike,
) -> Problem:
    return Problem(
        axes=tuple(axes),
        batch=data.shape[0],
        channels=kernel.shape[1 if channels_first else -2] * int(groups),
        features=data.shape[1 if channels_first else -1],
        groups=int(groups),
        flip=checks.static_bool(name, "flip", flip),
        channels_first=bool(channels_first),
        dtype=numerics.promote(data, kernel),
        precision=_precision(name, precision),
    )


def _body(run: Callable[..., Array], problem: Problem, dy: Array, kernel: Array) -> Array:
    kernel, dy = sharding.align(kernel.astype(problem.dtype), dy.astype(problem.dtype))
    if problem.flip:
        kernel = jnp.flip(kernel, range(2, kernel.ndim) if problem.channels_first else range(kernel.ndim - 2))
    shape = problem.x_shape(dy.shape[0])
    if 0 in shape or 0 in dy.shape:  # Sums of nothing, which keep the batch's sharding.
        return lax.broadcast_in_dim(dy[..., :0].sum(range(1, dy.ndim)), shape, (0,))
    return run(problem, dy, kernel)


_IMPLEMENTATIONS = {
    "fused": fused.IMPLEMENTATION,
    "cudnn": cudnn.IMPLEMENTATION,
    "xla": dispatch.Implementation(xla.data_grad),
}
_OPERATIONS = {name: dispatch.Operation(name, _body, _IMPLEMENTATIONS) for name in ("conv_data_grad", "conv_transpose")}
