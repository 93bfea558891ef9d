"""The convolution data gradient, and the transposed convolution that it computes."""

from jax_cudnn._conv.api import conv_data_grad, conv_transpose

__all__ = ["conv_data_grad", "conv_transpose"]
