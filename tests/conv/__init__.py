"""The transposed convolution."""
