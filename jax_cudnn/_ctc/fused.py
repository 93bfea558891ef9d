"""CTC's fused implementation."""

from jax_cudnn._core.dispatch import Implementation
from jax_cudnn._ctc import xla

LOSS = Implementation(xla.loss, declines=lambda problem: "it is not written yet")
ALIGN = Implementation(xla.align, declines=lambda problem: "it is not written yet")
