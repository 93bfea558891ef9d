"""Which implementation the default takes. `benchmarks/sweep_conv.py` holds it against measurements."""

from jax_cudnn._conv.problem import Problem


def why_not_fused(problem: Problem) -> str | None:
    if problem.channels == problem.features == problem.groups > 1 and problem.phases > 1:
        return None
    if not problem.suits_phases:
        return "it is slower without tensor cores"
    if problem.channels > 32:
        return "it is slower with more than 32 channels"
    return None


def why_not_cudnn(problem: Problem) -> str | None:
    return None


def suits_cells(problem: Problem) -> bool:
    """Whether the fused path's gradients are faster as convolutions of stride 1."""
    is_awkward = problem.channels < 32 * problem.groups or any(axis.stride > 4 for axis in problem.axes)
    return problem.suits_phases and problem.phases > 1 and is_awkward
