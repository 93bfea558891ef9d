"""Flax Linen layers."""

from collections.abc import Sequence
from functools import partial
from typing import Any, ClassVar

import jax.numpy as jnp
from jax import Array, lax
from jax.typing import ArrayLike, DTypeLike

import jax_cudnn as jc
from jax_cudnn._layers import conv, normalization, recurrent, require_flax
from jax_cudnn._layers.recurrent import Initializer

require_flax(__name__)

from flax import linen as nn  # noqa: E402

__all__ = ["GRU", "LSTM", "RNN", "ConvTranspose", "DivisiveNormalization", "LocalResponseNormalization"]


class _Recurrent(nn.Module):
    cell: ClassVar[str]

    hidden_features: int
    num_layers: int = 1
    bidirectional: bool = False
    reverse: bool = False
    dropout: float = 0.0
    deterministic: bool | None = None
    use_bias: bool = True
    time_major: bool = False
    dtype: DTypeLike | None = None
    param_dtype: DTypeLike = jnp.float32
    precision: lax.PrecisionLike = None
    kernel_init: Initializer | None = None
    recurrent_kernel_init: Initializer | None = None
    bias_init: Initializer | None = None
    implementation: str | None = None

    @nn.compact
    def __call__(
        self,
        x: ArrayLike,
        state: recurrent.State | None = None,
        *,
        lengths: ArrayLike | None = None,
        mask: ArrayLike | None = None,
        resets: ArrayLike | None = None,
        deterministic: bool | None = None,
    ) -> tuple[Array, Any]:
        """Returns ``y`` and the final state. With dropout, give ``deterministic`` here or to the constructor."""
        initializers = self.kernel_init, self.recurrent_kernel_init, self.bias_init
        inputs = recurrent.as_input(self, x)
        parameters = recurrent.parameters(self, inputs.shape[-1], *initializers)
        params = {name: self.param(name, init, shape, self.param_dtype) for name, (init, shape) in parameters.items()}
        drops = self.dropout and not nn.merge_param("deterministic", self.deterministic, deterministic)
        key = self.make_rng("dropout") if drops else None
        return recurrent.apply(self, params, inputs, state, key, lengths=lengths, mask=mask, resets=resets)


class LSTM(_Recurrent):
    """A stack of LSTM layers, with the options and parameters of ``jax_cudnn.nnx.LSTM``.

    It takes the number of input features from ``x``, and dropout's key from the ``"dropout"`` stream.

    Example:
      >>> import jax_cudnn.linen
      >>> variables = jax_cudnn.linen.LSTM(8, use_bias=False).init(jax.random.key(0), jnp.ones((4, 5, 3)))
      >>> jax.tree.map(jnp.shape, variables)
      {'params': {'weight_hh_l0': (32, 8), 'weight_ih_l0': (32, 3)}}
    """

    cell: ClassVar[str] = "lstm"

    projection_features: int | None = None
    cell_clip: float | None = None


class GRU(_Recurrent):
    """A stack of GRU layers, with ``LSTM``'s options except ``projection_features`` and ``cell_clip``."""

    cell: ClassVar[str] = "gru"


class RNN(_Recurrent):
    """A stack of plain recurrent layers, with ``GRU``'s options and an ``activation``: ``"tanh"`` or ``"relu"``."""

    cell: ClassVar[str] = "rnn"

    activation: str = "tanh"


class ConvTranspose(nn.ConvTranspose):
    """``flax.linen.ConvTranspose``, with its arguments, parameters and output, run by ``jax_cudnn.conv_transpose``.

    Attributes:
      feature_group_count: Splits the input and output features into this many blocks, which do not mix. It divides the
        kernel's second-last axis.
      implementation: As in ``jax_cudnn.conv_transpose``.
    """

    feature_group_count: int = 1
    implementation: str | None = None

    @nn.compact
    def __call__(self, inputs: ArrayLike) -> Array:
        """Maps ``[*batch, *size, any features]`` to ``[*batch, *larger size, features]``."""
        x = conv.as_array(inputs)
        sizes = self.kernel_size, x.shape[-1], self.features, self.feature_group_count
        kernel = self.param(
            "kernel", self.kernel_init, conv.kernel_shape(*sizes, self.transpose_kernel), self.param_dtype
        )
        bias = self.param("bias", self.bias_init, (self.features,), self.param_dtype) if self.use_bias else None
        arrays: Any = self.promote_dtype(x, conv.masked(self, kernel), bias, dtype=self.dtype)
        return conv.apply(self, *arrays)


class _Normalization(nn.Module):
    size: int | Sequence[int] = 5
    alpha: ArrayLike = 1e-4
    beta: ArrayLike = 0.75
    k: ArrayLike = 2.0
    channels_first: bool = False
    dtype: DTypeLike | None = None
    param_dtype: DTypeLike = jnp.float32
    implementation: str | None = None
    learn: str | Sequence[str] = ()

    def _params(self) -> dict[str, Array]:
        declare = lambda name, value: self.param(name, lambda key: jnp.asarray(value, self.param_dtype))
        parameters = normalization.initial_parameters(
            self, self.learn, {"alpha": self.alpha, "beta": self.beta, "k": self.k}
        )
        return {name: declare(name, value) for name, value in parameters.items()}


class DivisiveNormalization(_Normalization):
    """``jax_cudnn.divisive_normalization``, with the options and parameters of ``jax_cudnn.nnx``'s layer."""

    window: ArrayLike | Sequence[Any] | None = None
    renormalize: bool = False

    @nn.compact
    def __call__(self, x: ArrayLike, means: ArrayLike | None = None) -> Array:
        normalize = partial(jc.divisive_normalization, window=self.window, renormalize=self.renormalize)
        return normalization.apply(self, normalize, self._params(), x=x, means=means)


class LocalResponseNormalization(_Normalization):
    """``jax_cudnn.local_response_normalization``, with the options and parameters of ``jax_cudnn.nnx``'s layer."""

    @nn.compact
    def __call__(self, x: ArrayLike) -> Array:
        return normalization.apply(self, jc.local_response_normalization, self._params(), x=x)
