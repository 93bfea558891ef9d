"""Which implementation the default takes. `benchmarks/sweep_rnn.py` holds it against measurements.

Neither rule looks at the rows, to which `vmap` may still add. `choice.py` does, when it knows them all.
"""

from jax_cudnn._rnn.problem import Problem


def why_not_fused(problem: Problem) -> str | None:
    if problem.steps == 1:
        return "it is slower for a single step"
    return None


def why_not_cudnn(problem: Problem) -> str | None:
    if problem.steps < 16:
        return "it is slower for a few steps"
    if problem.cell_clip is not None:
        return "it takes extra passes for cell_clip"
    return None
