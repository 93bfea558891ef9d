"""The definition: spread `dy` out by the stride, and slide the reversed kernel over it."""

import jax.numpy as jnp
from jax import Array, lax

from jax_cudnn._conv.problem import Problem


def data_grad(problem: Problem, dy: Array, kernel: Array) -> Array:
    axes, rank = problem.axes, len(problem.axes)
    if problem.groups > 1:  # [*window, C/groups, K] becomes [*window, C, K/groups].
        by_group = kernel.reshape(*kernel.shape[:-1], problem.groups, -1)
        kernel = by_group.swapaxes(-2, -3).reshape(*problem.window, problem.channels, -1)
    spatial = "DHW"[-rank:]
    return lax.conv_general_dilated(
        dy,
        jnp.flip(kernel, range(rank)),
        window_strides=(1,) * rank,
        padding=[(axis.reach - 1 - axis.low, axis.reach - 1 - axis.high) for axis in axes],
        lhs_dilation=[axis.stride for axis in axes],
        rhs_dilation=[axis.dilation for axis in axes],
        dimension_numbers=(f"N{spatial}C", f"{spatial}OI", f"N{spatial}C"),
        feature_group_count=problem.groups,
        precision=problem.precision,
    )
