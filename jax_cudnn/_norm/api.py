"""The public normalization functions."""

import math
import sys
from collections.abc import Callable, Sequence

import jax
import jax.numpy as jnp
from jax import Array
from jax.typing import ArrayLike

from jax_cudnn._core import checks, numerics, sharding
from jax_cudnn._core.dispatch import Implementation, Operation
from jax_cudnn._core.types import Checked
from jax_cudnn._norm import cudnn, fused, options, xla
from jax_cudnn._norm.problem import Constants, Problem


def divisive_normalization(
    x: ArrayLike,
    means: ArrayLike | None = None,
    *,
    size: int | Sequence[int] = options.DEFAULT_SIZE,
    window: ArrayLike | Sequence[ArrayLike | Sequence[float]] | None = None,
    renormalize: bool = False,
    alpha: ArrayLike = 1e-4,
    beta: ArrayLike = 0.75,
    k: ArrayLike = 2.0,
    channels_first: bool = False,
    implementation: str | None = None,
) -> Array:
    """Divides each value by the contrast around it, in each channel separately (Jarrett et al., 2009).

    With ``w`` the product of the axes' weights, and leaving out places outside the array::

        y[p] = x[p] / (k + alpha * sum(w(q - p) * (x[q] - means[p])**2 for q in window(p))) ** beta

    Args:
      x: ``[N, *spatial, C]``, with 1, 2 or 3 spatial axes.
      means: Broadcasts to the shape of ``x``; ``None`` means zeros. It enters only the denominator.
      size: A box of ``size`` weights of ``1/size``: an int, or one for each spatial axis.
      window: In place of ``size``: static, non-negative 1-D weights for every axis, or a tuple with one for each. A
        window of ``n`` weights reaches ``(n-1)//2`` back and ``n//2`` ahead.
      renormalize: Whether to divide the sum by the share of the window's weight that lies inside the array.
      alpha: The sum's weight, at least 0. Like ``beta`` and ``k``, it is a number or an array, scalar or ``[C]``.
      beta: The exponent.
      k: The denominator's offset, at least 0.
      channels_first: Whether the arrays are ``[N, C, *spatial]``.
      implementation: ``"fused"``, ``"cudnn"``, ``"xla"``, or ``None`` for the fastest.

    Returns:
      ``y``, shaped like ``x``, and differentiable in ``x``, ``means`` and the constants that are arrays.

    Example:
      >>> x = jnp.array([1.0, 2.0, 3.0, 4.0]).reshape(1, 4, 1)
      >>> y = jc.divisive_normalization(x, size=3, alpha=3.0, beta=1.0, k=1.0)
      >>> [round(v, 3) for v in y.ravel().tolist()]
      [0.167, 0.133, 0.1, 0.154]
    """
    given = {"alpha": alpha, "beta": beta, "k": k}
    x, problem, constants = _check(_DIVISIVE, x, size, given, channels_first, window, renormalize)
    means = None if means is None else _check_means(_DIVISIVE.name, means, x)
    return _call(_DIVISIVE, problem, x, means, constants, implementation)


def local_response_normalization(
    x: ArrayLike,
    *,
    size: int = options.DEFAULT_SIZE,
    alpha: ArrayLike = 1e-4,
    beta: ArrayLike = 0.75,
    k: ArrayLike = 2.0,
    channels_first: bool = False,
    implementation: str | None = None,
) -> Array:
    """Divides each value by the energy of the channels around it (Krizhevsky et al., 2012).

    At each place, and leaving out channels that do not exist::

        y[c] = x[c] / (k + alpha / size * sum(x[q]**2 for q in window(c))) ** beta

    This is cuDNN's and ONNX's definition. PyTorch mirrors even windows, and its default ``k`` is 1.

    Args:
      x: ``[N, *spatial, C]``, with 1, 2 or 3 spatial axes.
      size: The number of channels in the window. It reaches ``(size-1)//2`` back and ``size//2`` ahead.
      alpha: The sum's weight, at least 0. Like ``beta`` and ``k``, it is a number or an array, scalar or ``[C]``.
      beta: The exponent.
      k: The denominator's offset, at least 0.
      channels_first: Whether ``x`` is ``[N, C, *spatial]``.
      implementation: ``"fused"``, ``"cudnn"``, ``"xla"``, or ``None`` for the fastest.

    Returns:
      ``y``, shaped like ``x``.

    Example:
      >>> x = jnp.array([1.0, 2.0, 3.0, 4.0]).reshape(1, 1, 4)
      >>> y = jc.local_response_normalization(x, size=2, alpha=2.0, beta=1.0, k=1.0)
      >>> [round(v, 3) for v in y.ravel().tolist()]
      [0.167, 0.143, 0.115, 0.235]
    """
    x, problem, constants = _check(_LOCAL_RESPONSE, x, size, {"alpha": alpha, "beta": beta, "k": k}, channels_first)
    return _call(_LOCAL_RESPONSE, problem, x, None, constants, implementation)


def _check(
    operation: Operation,
    x: ArrayLike,
    size: object,
    constants: dict[str, ArrayLike],
    channels_first: bool,
    window: object = None,
    renormalize: bool = False,
) -> tuple[Checked, Problem, Constants]:
    """Returns `x`, the problem, and those of the constants that are arrays."""
    name = operation.name
    x = checks.floats(name, "x", x)
    channels_first = checks.static_bool(name, "channels_first", channels_first)
    if not 3 <= x.ndim <= 5:
        layout = "[N, C, *spatial]" if channels_first else "[N, *spatial, C]"
        raise ValueError(f"{name}: x has shape {x.shape}, of rank {x.ndim}; expected 3, 4 or 5 axes: {layout}")
    channel_axis = 1 if channels_first else x.ndim - 1
    across_channels = operation is _LOCAL_RESPONSE
    axes = tuple(axis for axis in range(1, x.ndim) if (axis == channel_axis) == across_channels)
    static, arrays = options.constants(name, constants, x.shape[channel_axis])
    problem = Problem(
        example=x.shape[1:],
        axes=axes,
        across_channels=across_channels,
        windows=(options.box(name, size),) if across_channels else options.windows(name, size, window, len(axes)),
        alpha=static.get("alpha", 1.0),
        beta=static.get("beta", 1.0),
        k=static.get("k", 1.0),
        arrays=tuple(arrays),
        renormalize=checks.static_bool(name, "renormalize", renormalize),
    )
    return x, problem, Constants(**arrays)


def _check_means(name: str, means: ArrayLike, x: Checked) -> Checked:
    if type(means) is int or type(means) is float:  # As in `jnp`, a Python number does not widen x.
        return jnp.asarray(checks.static_float(name, "means", means))
    means = checks.floats(name, "means", means)
    if means.ndim > x.ndim or any(n not in (1, full) for n, full in zip(means.shape[::-1], x.shape[::-1])):
        raise ValueError(f"{name}: means has shape {means.shape}; expected one that broadcasts to x's, {x.shape}")
    return means


def _call(
    operation: Operation,
    problem: Problem,
    x: Checked,
    means: ArrayLike | None,
    constants: Constants,
    implementation: str | None,
) -> Array:
    """Holds the constants that are numbers to the type that the arrays give."""
    dtype = numerics.promote(*jax.tree.leaves((x, means, constants)))
    places = math.prod(window.size for window in problem.windows)
    if problem.renormalize or places > sys.float_info.max:  # Only then must the number itself be held.
        checks.in_range(operation.name, "the number of places in the window", places, dtype)
    numbers = {"alpha times a weight of the window": problem.scale, "beta": problem.beta, "k": problem.k}
    for name, value in numbers.items():
        checks.in_range(operation.name, name, value, dtype)
    return operation(problem, x, means, constants, implementation=implementation)


def _body(run: Callable[..., Array], problem: Problem, x: Array, means: Array | None, constants: Constants) -> Array:
    """Gives `x` and `means` one shape and type. A broadcast is done wide, so that its gradient is summed that way."""
    if means is not None and means.shape != x.shape:
        dtype = numerics.promote(x, means, *jax.tree.leaves(constants))
        means = _broadcast(means.astype(numerics.accumulator(dtype)), x).astype(dtype)
    constants, inputs = sharding.align(constants, (x, means))
    dtype = numerics.promote(*jax.tree.leaves((inputs, constants)))
    x, means = jax.tree.map(lambda a: a.astype(dtype), inputs)
    return x if 0 in x.shape else run(problem, x, means, constants)


def _broadcast(means: Array, x: Array) -> Array:
    """Gives `means` the shape of `x`, and the sharding of its batch."""
    _, x = sharding.align(means, x)
    placement = jax.typeof(x).sharding
    return jnp.broadcast_to(means, x.shape, out_sharding=placement if placement.mesh.explicit_axes else None)


_IMPLEMENTATIONS = {"fused": fused.IMPLEMENTATION, "cudnn": cudnn.IMPLEMENTATION, "xla": Implementation(xla.normalize)}
_DIVISIVE, _LOCAL_RESPONSE = (
    Operation(name, _body, _IMPLEMENTATIONS) for name in ("divisive_normalization", "local_response_normalization")
)
