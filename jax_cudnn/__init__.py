"""Recurrent layers, CTC, the convolution data gradient and divisive normalization as JAX primitives."""

from jax_cudnn._core.explain import explain as explain
