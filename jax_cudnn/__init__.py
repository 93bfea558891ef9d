"""Recurrent layers, CTC, the convolution data gradient and divisive normalization as JAX primitives."""

from jax_cudnn._core.explain import explain as explain
from jax_cudnn._conv import conv_data_grad as conv_data_grad
from jax_cudnn._conv import conv_transpose as conv_transpose
from jax_cudnn._norm import divisive_normalization as divisive_normalization
from jax_cudnn._norm import local_response_normalization as local_response_normalization
