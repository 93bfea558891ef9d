"""Which implementation the default takes. `benchmarks/sweep_rnn.py` holds it against measurements."""

from jax_cudnn._rnn.problem import Problem


def why_not_fused(problem: Problem) -> str | None:
    if problem.steps == 1:
        return "it is slower for a single step"
    return None


def why_not_cudnn(problem: Problem) -> str | None:
    if problem.steps < 16:
        return "it is slower for a few steps"
    if not problem.cell.is_gated or (problem.hidden <= 1024 and problem.batch * problem.hidden < 2**15):
        return "it is slower with so little work in a step"
    if problem.dtype.itemsize == 2 and problem.batch >= 512:
        return "it widens 16-bit data, which is slower for a large batch"
    if problem.cell_clip is not None:
        return "it takes extra passes for cell_clip"
    return None
