from jax_cudnn._conv import xla
from jax_cudnn._core.dispatch import Implementation

IMPLEMENTATION = Implementation(xla.data_grad, declines=lambda problem: "it is not built yet")
