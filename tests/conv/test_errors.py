"""Each bad argument of the convolution functions is named, with its cause."""

import jax
import numpy as np
import pytest

import jax_cudnn as jc

X, KERNEL = np.zeros((2, 5, 7, 8), np.float32), np.zeros((3, 3, 4, 8), np.float32)


@pytest.mark.parametrize(
    ("arguments", "error", "message"),
    [
        ({"x": X[0, 0]}, ValueError, r"x has shape \(7, 8\); expected \[N, \*size, K\] with 1, 2 or 3 spatial axes"),
        ({"x": X.astype(np.int32)}, TypeError, "x has dtype int32"),
        ({"kernel": KERNEL[0]}, ValueError, r"kernel has shape \(3, 4, 8\); expected 4 axes"),
        ({"kernel": KERNEL.swapaxes(2, 3)}, ValueError, "with K = 8.*channel axes look swapped"),
        ({"kernel": KERNEL.T}, ValueError, "looks like that of channels_first=True"),
        ({"x": X.transpose(0, 3, 1, 2), "channels_first": True}, ValueError, "like that of channels_first=False"),
        ({"kernel": KERNEL[:0]}, ValueError, "a window of at least 1"),
        ({"groups": 3}, ValueError, "groups is 3; expected a divisor of the 8 channels of x"),
        ({"groups": 0}, ValueError, "groups is 0; expected at least 1"),
        ({"strides": (2, 0)}, ValueError, "strides is 0; expected at least 1"),
        ({"strides": (2, 2, 2)}, ValueError, "expected one entry for each spatial axis, so 2"),
        ({"strides": 2.0}, TypeError, "strides is 2.0; expected a Python int"),
        ({"dilation": -1}, ValueError, "dilation is -1; expected at least 1"),
        ({"padding": "CIRCULAR"}, ValueError, "expected 'SAME', 'VALID' or numbers"),
        ({"padding": [(1, 2, 3), 0]}, ValueError, r"a \(low, high\) pair for each axis"),
        ({"padding": 4}, ValueError, r"padding is \(4, 4\) on spatial axis 0; expected to crop at most 7"),
        (
            {"output_padding": 2, "strides": 2},
            ValueError,
            "output_padding is 2 on spatial axis 0; expected less than 2",
        ),
        ({"output_padding": 1, "strides": 2, "padding": "SAME"}, ValueError, "expected 0, as padding is 'SAME'"),
        ({"output_padding": -1}, ValueError, "output_padding is -1; expected at least 0"),
        ({"flip": 1}, TypeError, "flip is 1; expected True or False"),
        ({"precision": "best"}, ValueError, "precision is 'best'"),
        ({"implementation": "cuda"}, ValueError, "implementation is 'cuda'"),
    ],
)
def test_bad_arguments(arguments, error, message):
    with pytest.raises(error, match=f"conv_transpose: .*{message}"):
        jc.conv_transpose(**{"x": X, "kernel": KERNEL} | arguments)


@pytest.mark.parametrize(
    ("input_size", "padding", "message"),
    [
        ((11, 17), 0, r"axis 1 the convolution maps 17 to 8, where dy has 7; expected one of \[15, 16\]"),
        ((11, 14), "SAME", r"axis 0 the convolution maps 11 to 6, where dy has 5; expected one of \[9, 10\]"),
        ((1, 1), 9, "no size can give it"),
        ((11, -1), 0, "input_size is -1; expected at least 0"),
        ((2, 11, 15, 4), 0, "expected one entry for each spatial axis, so 2"),
    ],
)
def test_bad_input_size(input_size, padding, message):
    with pytest.raises(ValueError, match=f"conv_data_grad: .*{message}"):
        jc.conv_data_grad(X, KERNEL, input_size, strides=2, padding=padding)


def test_traced_options():
    with pytest.raises(TypeError, match=r"(?s)strides is .* this option is static"):
        jax.jit(lambda strides: jc.conv_transpose(X, KERNEL, strides=strides))(2)


@pytest.mark.parametrize(
    "precision", ["high", "float32", ("default", "highest"), jax.lax.DotAlgorithmPreset.F32_F32_F32]
)
def test_precision_takes_what_dot_takes(precision):
    y = jc.conv_transpose(X + 1, KERNEL + 1, strides=3, precision=precision)
    np.testing.assert_array_equal(y, np.full((2, 15, 21, 4), 8))
