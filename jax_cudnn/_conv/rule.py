"""When the default passes over `"fused"`. `benchmarks/sample_conv.py` holds the outcome against its peers."""

from jax_cudnn import _cuda as cuda
from jax_cudnn._conv import choice, cudnn, cudnn_estimate
from jax_cudnn._conv.problem import Problem

_MOST_OVER_CUDNN = 1.5  # Its estimate is the less certain one, and with `"fused"` the gradients have more ways.


def why_not_fused(problem: Problem) -> str | None:
    gpu = cuda.target()
    if not problem.is_depthwise and not problem.tensor_cores:
        return "it is slower without tensor cores"
    if not problem.is_depthwise and gpu.capability < (8, 0):
        return "it is slower below compute capability 8.0, where it uses no tensor cores"
    if not (problem.x_bytes and problem.y_bytes):
        return None
    limit = _MOST_OVER_CUDNN * cudnn_estimate.way(cudnn.data_grad, problem, gpu).total
    is_quick = any(way.total <= limit for way in choice.ways_of_data_grad(problem, gpu))
    return None if is_quick else "its kernels are estimated to be slower than cuDNN's"
