"""The recurrent layers' parameters and call."""

import dataclasses
import functools
from collections.abc import Callable, Mapping, Sequence
from typing import Any, ClassVar, Protocol

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.sharding import NamedSharding, PartitionSpec
from jax.typing import ArrayLike, DTypeLike

import jax_cudnn as jc
from jax_cudnn._core import checks, numerics
from jax_cudnn._core.types import Tree
from jax_cudnn._layers import names

Initializer = Callable[..., Array]
State = ArrayLike | tuple[ArrayLike, ArrayLike]  # h, or an LSTM's (h, c).
_Axes = NamedSharding | PartitionSpec | Sequence[str | None]


class Layer(Protocol):
    """An LSTM also has `projection_features` and `cell_clip`, and a plain RNN `activation`."""

    cell: ClassVar[str]  # The name of its function.
    hidden_features: int
    num_layers: int
    bidirectional: bool
    reverse: bool
    dropout: float
    use_bias: bool
    time_major: bool
    dtype: DTypeLike | None
    precision: lax.PrecisionLike
    implementation: str | None


@functools.cache
def _shapes(cell: str, *sizes: int, **options: Any) -> dict[str, tuple[int, ...]]:
    weights = jax.eval_shape(lambda: jc.init_weights(jax.random.key(0), cell, *sizes, **options))
    return {name: array.shape for name, array in names.flatten(weights, options["bidirectional"]).items()}


def parameters(
    layer: Layer,
    in_features: int,
    kernel_init: Initializer | None,
    recurrent_kernel_init: Initializer | None,
    bias_init: Initializer | None,
) -> dict[str, tuple[Initializer, tuple[int, ...]]]:
    """Each parameter's initializer and shape, by name."""
    shapes = _shapes(
        layer.cell,
        in_features,
        layer.hidden_features,
        num_layers=layer.num_layers,
        bidirectional=layer.bidirectional,
        projection_size=getattr(layer, "projection_features", None),
        bias=layer.use_bias,
    )
    bound = layer.hidden_features**-0.5

    def uniform(key: Array, shape: tuple[int, ...], dtype: DTypeLike) -> Array:
        return jax.random.uniform(key, shape, numerics.promote(dtype, jnp.float32), -bound, bound).astype(dtype)

    def initializer(name: str) -> Initializer:
        for_weight = kernel_init if name.startswith("weight_ih") else recurrent_kernel_init
        given = bias_init if name.startswith("bias") else for_weight
        if given is None:
            return uniform
        # Flax's initializers take the first axis for the inputs, and here it is the outputs.
        return lambda key, shape, dtype: _transposed(given(key, shape[::-1], dtype), len(shape))

    return {name: (initializer(name), shape) for name, shape in shapes.items()}


def _transposed(drawn: Tree, rank: int) -> Tree:
    """Transposes what an initializer drew. Flax's `with_partitioning` puts it in a box, with the names of its axes."""

    def reverse(axes: _Axes) -> _Axes:
        if isinstance(axes, NamedSharding):
            return axes.update(spec=reverse(axes.spec))
        flipped = (*axes, *[None] * (rank - len(axes)))[::-1]
        return PartitionSpec(*flipped) if isinstance(axes, PartitionSpec) else flipped

    if hasattr(drawn, "raw_value"):  # NNX's box.
        keys = ("out_sharding", "sharding_names", "sharding")  # In different versions of Flax.
        flipped = {key: reverse(axes) for key, axes in drawn.metadata.items() if key in keys and axes}
        return dataclasses.replace(drawn, raw_value=drawn.raw_value.T, metadata={**drawn.metadata, **flipped})
    drawn = jax.tree.map(jnp.transpose, drawn)
    return drawn.replace(names=reverse(drawn.names)) if hasattr(drawn, "names") else drawn


def as_input(layer: Layer, inputs: ArrayLike) -> Array:
    """The inputs as an array that has steps and features."""
    x = checks.array(layer.cell, "x", inputs)
    if x.ndim < 2:
        raise ValueError(f"{layer.cell}: x has shape {x.shape}; expected at least 2 axes, for steps and features")
    return x


def apply(
    layer: Layer,
    params: Mapping[str, Array],
    x: Array,
    state: State | None,
    key: Array | None,
    **by_row: ArrayLike | None,
) -> tuple[Array, Tree]:
    """Runs the stack, with dropout if there is a `key`. The state keeps its dtype, whatever the layer's is."""
    dtype = numerics.promote(x, *params.values()) if layer.dtype is None else layer.dtype
    params = {name: value.astype(dtype) for name, value in params.items()}
    return getattr(jc, layer.cell)(
        jnp.asarray(x, dtype),
        names.unflatten(params, layer.num_layers, layer.bidirectional),
        state,
        bidirectional=layer.bidirectional,
        reverse=layer.reverse,
        dropout=0.0 if key is None else layer.dropout,
        key=key,
        time_major=layer.time_major,
        precision=layer.precision,
        implementation=layer.implementation,
        **{option: getattr(layer, option) for option in ("cell_clip", "activation") if hasattr(layer, option)},
        **by_row,
    )
