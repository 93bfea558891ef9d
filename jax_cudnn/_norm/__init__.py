"""Divisive normalization and local response normalization."""

from jax_cudnn._norm.api import divisive_normalization, local_response_normalization

__all__ = ["divisive_normalization", "local_response_normalization"]
