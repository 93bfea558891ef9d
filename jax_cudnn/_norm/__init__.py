"""Divisive normalization and local response normalization."""

from jax_cudnn._norm.api import divisive_normalization as divisive_normalization
from jax_cudnn._norm.api import local_response_normalization as local_response_normalization
