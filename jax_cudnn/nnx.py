"""Flax NNX layers."""

from collections.abc import Sequence
from functools import partial
from typing import Any, ClassVar

import jax.numpy as jnp
from jax import Array, lax
from jax.typing import ArrayLike, DTypeLike

import jax_cudnn as jc
from jax_cudnn import interop
from jax_cudnn._layers import conv, names, normalization, recurrent, require_flax
from jax_cudnn._layers.recurrent import Initializer

require_flax(__name__)

from flax import nnx  # noqa: E402

__all__ = ["GRU", "LSTM", "RNN", "ConvTranspose", "DivisiveNormalization", "LocalResponseNormalization"]


class _Recurrent(nnx.Module):
    cell: ClassVar[str]

    def __init__(
        self,
        in_features: int,
        hidden_features: int,
        *,
        num_layers: int = 1,
        bidirectional: bool = False,
        reverse: bool = False,
        dropout: float = 0.0,
        deterministic: bool = False,
        use_bias: bool = True,
        time_major: bool = False,
        dtype: DTypeLike | None = None,
        param_dtype: DTypeLike = jnp.float32,
        precision: lax.PrecisionLike = None,
        kernel_init: Initializer | None = None,
        recurrent_kernel_init: Initializer | None = None,
        bias_init: Initializer | None = None,
        implementation: str | None = None,
        rngs: nnx.Rngs,
    ) -> None:
        self.in_features, self.hidden_features, self.num_layers = in_features, hidden_features, num_layers
        self.bidirectional, self.reverse, self.time_major = bidirectional, reverse, time_major
        self.dropout, self.deterministic, self.use_bias = dropout, deterministic, use_bias
        self.dtype, self.param_dtype, self.precision = dtype, param_dtype, precision
        self.implementation = implementation
        # Initializers are not kept: as static attributes, they would make equal layers compile apart.
        parameters = recurrent.parameters(self, in_features, kernel_init, recurrent_kernel_init, bias_init)
        for name, (initializer, shape) in parameters.items():
            setattr(self, name, nnx.Param(initializer(rngs.params(), shape, param_dtype)))
        self.parameter_names = tuple(parameters)
        self.rngs = rngs.dropout.fork() if dropout and ("dropout" in rngs or "default" in rngs) else nnx.data(None)

    def __call__(
        self,
        x: ArrayLike,
        state: recurrent.State | None = None,
        *,
        lengths: ArrayLike | None = None,
        mask: ArrayLike | None = None,
        resets: ArrayLike | None = None,
        deterministic: bool | None = None,
        rngs: nnx.Rngs | None = None,
    ) -> tuple[Array, Any]:
        """Returns ``y`` and the final state. ``deterministic`` and ``rngs`` override the layer's own."""
        key = None
        if self.dropout and not (self.deterministic if deterministic is None else deterministic):
            if (stream := self.rngs if rngs is None else rngs.dropout) is None:
                raise ValueError(
                    f"{type(self).__name__}: dropout is {self.dropout}, but rngs had no 'dropout' stream; "
                    "pass rngs that have one, or call eval()"
                )
            key = stream()
        inputs = recurrent.as_input(self, x)
        return recurrent.apply(self, self._params(), inputs, state, key, lengths=lengths, mask=mask, resets=resets)

    def _params(self) -> dict[str, Array]:
        return {name: getattr(self, name)[...] for name in self.parameter_names}

    def get_weights(self) -> list[jc.CellWeights]:
        """The parameters, as the functions and ``jax_cudnn.interop`` take them."""
        return names.unflatten(self._params(), self.num_layers, self.bidirectional)

    def set_weights(self, weights: Sequence[jc.CellWeights]) -> None:
        """Replaces the parameters, casting to ``param_dtype``. Their names and shapes must be the layer's."""
        given, own = interop.to_params(weights, self.bidirectional), self._params()
        for name in own | given:
            has, needs = (f"shape {p[name].shape}" if name in p else "none" for p in (given, own))
            if has != needs:
                raise ValueError(f"set_weights: for {name}, weights have {has} and this layer has {needs}")
        for name, value in given.items():
            getattr(self, name)[...] = value.astype(self.param_dtype)

    def set_view(self, deterministic: bool | None = None) -> None:
        """Serves ``nnx.view``.

        Args:
          deterministic: Whether to turn dropout off.
        """
        if deterministic is not None:
            self.deterministic = deterministic


class LSTM(_Recurrent):
    """A stack of LSTM layers. Options not listed here are those of ``jax_cudnn.lstm``.

    The parameters have PyTorch's names and shapes: ``weight_ih_l0``, ``bias_hh_l1_reverse`` and so on.

    Args:
      in_features: I.
      hidden_features: H.
      projection_features: The size that ``h`` is projected to, if any.
      num_layers: The depth of the stack.
      deterministic: Whether dropout is off; ``train()`` and ``eval()`` set it.
      use_bias: Whether to have both biases.
      dtype: What ``x`` and the parameters are cast to; ``None`` promotes them. A given state keeps its dtype.
      param_dtype: The parameters' dtype.
      kernel_init: For ``weight_ih``. Like Flax's, it draws ``[inputs, outputs]``. ``None`` is as ``init_weights``.
      recurrent_kernel_init: Likewise, for ``weight_hh`` and ``weight_hr``.
      bias_init: For each of the two biases.
      rngs: The ``params`` stream, and the ``dropout`` stream if there is dropout.

    Example:
      >>> from flax import nnx
      >>> import jax_cudnn.nnx
      >>> layer = jax_cudnn.nnx.LSTM(3, 8, num_layers=2, rngs=nnx.Rngs(0))
      >>> y, (h, c) = layer(jnp.ones((4, 5, 3)))
      >>> y.shape, h.shape
      ((4, 5, 8), (2, 4, 8))
    """

    cell = "lstm"

    def __init__(
        self,
        in_features: int,
        hidden_features: int,
        *,
        projection_features: int | None = None,
        cell_clip: float | None = None,
        **options: Any,
    ) -> None:
        self.projection_features, self.cell_clip = projection_features, cell_clip
        super().__init__(in_features, hidden_features, **options)


class GRU(_Recurrent):
    """A stack of GRU layers, with ``LSTM``'s options except ``projection_features`` and ``cell_clip``."""

    cell = "gru"


class RNN(_Recurrent):
    """A stack of plain recurrent layers, with ``GRU``'s options and an ``activation``: ``"tanh"`` or ``"relu"``."""

    cell = "rnn"

    def __init__(self, in_features: int, hidden_features: int, *, activation: str = "tanh", **options: Any) -> None:
        self.activation = activation
        super().__init__(in_features, hidden_features, **options)


class ConvTranspose(nnx.ConvTranspose):
    """``flax.nnx.ConvTranspose``, with its arguments, parameters and output, run by ``jax_cudnn.conv_transpose``.

    Args:
      feature_group_count: Splits the input and output features into this many blocks, which do not mix. It divides the
        kernel's second-last axis.
      implementation: As in ``jax_cudnn.conv_transpose``.
    """

    def __init__(
        self,
        in_features: int,
        out_features: int,
        kernel_size: int | Sequence[int],
        strides: int | Sequence[int] | None = None,
        *,
        feature_group_count: int = 1,
        transpose_kernel: bool = False,
        kernel_init: Initializer = nnx.nn.linear.default_kernel_init,
        implementation: str | None = None,
        **options: Any,
    ) -> None:
        shape = conv.kernel_shape(kernel_size, in_features, out_features, feature_group_count, transpose_kernel)
        options.update(
            transpose_kernel=transpose_kernel, kernel_init=lambda key, _, dtype: kernel_init(key, shape, dtype)
        )
        super().__init__(in_features, out_features, kernel_size, strides, **options)
        self.kernel_shape, self.feature_group_count, self.implementation = shape, feature_group_count, implementation

    def __call__(self, inputs: ArrayLike) -> Array:
        """Maps ``[*batch, *size, in_features]`` to ``[*batch, *larger size, out_features]``."""
        arrays = (
            conv.as_array(inputs),
            conv.masked(self, self.kernel[...]),
            None if self.bias is None else self.bias[...],
        )
        return conv.apply(self, *self.promote_dtype(arrays, dtype=self.dtype))


class _Normalization(nnx.Module):
    def __init__(
        self,
        size: int | Sequence[int] = 5,
        *,
        alpha: ArrayLike = 1e-4,
        beta: ArrayLike = 0.75,
        k: ArrayLike = 2.0,
        learn: str | Sequence[str] = (),
        channels_first: bool = False,
        dtype: DTypeLike | None = None,
        param_dtype: DTypeLike = jnp.float32,
        implementation: str | None = None,
        rngs: nnx.Rngs | None = None,
    ) -> None:
        """Nothing is random: ``rngs`` only lets all layers be built alike."""
        self.size, self.channels_first = normalization.frozen(self, "size", size), channels_first
        self.dtype, self.implementation = dtype, implementation
        constants = {"alpha": alpha, "beta": beta, "k": k}
        parameters = normalization.initial_parameters(self, learn, constants)
        for name, value in constants.items():
            if normalization.PARAMETERS[name] not in parameters:
                setattr(self, name, normalization.frozen(self, name, value))
        for name, value in parameters.items():
            setattr(self, name, nnx.Param(jnp.asarray(value, param_dtype)))
        self.parameter_names = tuple(parameters)

    def _params(self) -> dict[str, Array]:
        return {name: getattr(self, name)[...] for name in self.parameter_names}


class DivisiveNormalization(_Normalization):
    """``jax_cudnn.divisive_normalization`` with its options, in ``dtype``.

    Args:
      learn: Which of ``"alpha"``, ``"beta"`` and ``"k"`` are parameters: ``log_alpha``, ``beta`` and ``log_k``. Each
        starts at the value given for it, and has that shape, scalar or ``[C]``.

    Example:
      >>> import jax_cudnn.nnx
      >>> layer = jax_cudnn.nnx.DivisiveNormalization(window=[0.25, 0.5, 0.25], k=jnp.ones(3), learn=("beta", "k"))
      >>> layer.beta.shape, layer.log_k.shape
      ((), (3,))
    """

    def __init__(
        self,
        size: int | Sequence[int] = 5,
        *,
        window: ArrayLike | Sequence[Any] | None = None,
        renormalize: bool = False,
        **options: Any,
    ) -> None:
        super().__init__(size, **options)
        self.window, self.renormalize = normalization.frozen(self, "window", window), renormalize

    def __call__(self, x: ArrayLike, means: ArrayLike | None = None) -> Array:
        normalize = partial(jc.divisive_normalization, window=self.window, renormalize=self.renormalize)
        return normalization.apply(self, normalize, self._params(), x=x, means=means)


class LocalResponseNormalization(_Normalization):
    """``jax_cudnn.local_response_normalization`` with its options, and ``DivisiveNormalization``'s ``learn``."""

    def __call__(self, x: ArrayLike) -> Array:
        return normalization.apply(self, jc.local_response_normalization, self._params(), x=x)
