"""From a kernel's source to the GPU: Python plans, NVRTC compiles, one handler launches.

`gpu.py` describes the GPU to plan for. `launch.py` puts a launch into the traced program, with `parameters.py` to pack
its arguments, and `compiler.py`, `nvrtc.py` and `cache.py` to get its image. `kernels/` has the device code that
operations share. Where a header there needs planning, the Python file of the same name does it.
"""

from jax_cudnn._cuda.gpu import Gpu, obstacle, target
from jax_cudnn._cuda.launch import Grid, OutputArrays, launch
from jax_cudnn._cuda.limits import why_not_float32, why_too_large
from jax_cudnn._cuda.parameters import WAVE_START, WORD, Output, TensorMap, ctype, struct
from jax_cudnn._cuda.sizes import ceil_div, pad, round_up

__all__ = [
    "WAVE_START",
    "WORD",
    "Gpu",
    "Grid",
    "Output",
    "OutputArrays",
    "TensorMap",
    "ceil_div",
    "ctype",
    "launch",
    "obstacle",
    "pad",
    "round_up",
    "struct",
    "target",
    "why_not_float32",
    "why_too_large",
]
