"""`rnnt_joint_loss` through our own kernels, a tile of real nodes at a time. The matrix products are XLA's.

Arrays have a leading axis of groups, G, as in any launch with weights. A tile has `size` nodes of each group.
"""

from collections.abc import Callable, Mapping
from typing import NamedTuple, TypeVar

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jax_cudnn import _cuda as cuda
from jax_cudnn._core import numerics
from jax_cudnn._core.differentiable import Differentiable
from jax_cudnn._core.dispatch import Implementation
from jax_cudnn._core.transcripts import Targets
from jax_cudnn._cuda.softmax import Softmax
from jax_cudnn._rnnt import passes, xla
from jax_cudnn._rnnt.passes import Batch, Logits, Saved
from jax_cudnn._rnnt.problem import Features, JointProblem, Projection

# A tile has this share of the network's values, but within these bounds.
TILE_SHARE, SMALL_TILE, LARGE_TILE = 16, 2**22, 2**25
_ALIGNMENT = 8  # Of D, V and a tile's nodes, for the tensor cores.
_PRODUCT_BLOCK = 128 * 128  # The elements of the weights' gradient that keep one multiprocessor busy.
_PART_NODES = 1024  # The fewest in a part of that gradient's sum.
_FLOAT16_TOP = 14  # The exponent that the largest cotangent is scaled to.
Carry = TypeVar("Carry")


class _Tile(NamedTuple):
    nodes: Mapping[str, object]  # The struct `Tile`.
    hidden: Array  # [G, size, D]
    logits: Logits


class _Sums(NamedTuple):
    """The gradients of the tiles so far, in float32."""

    kernel: Array  # [G, parts, D, V]
    bias: Array
    features: Features


class _Network:
    """One device's share of a call, with D and V padded. A token of padding is forbidden."""

    def __init__(self, problem: JointProblem, projection: Projection, features: Features, targets: Targets) -> None:
        self.problem, self.batch = problem, Batch(problem, targets)
        self.groups, self.rows = targets.frames.shape
        self.width, vocabulary = (cuda.round_up(max(n, 1), _ALIGNMENT) for n in (problem.width, problem.vocabulary))
        self.kernel = cuda.pad(projection.kernel, {1: self.width, 2: vocabulary})
        self.features = Features(*(cuda.pad(a, {-1: self.width}) for a in features))
        bias = jnp.zeros((self.groups, problem.vocabulary)) if projection.bias is None else projection.bias
        padding = (0, 0), (0, vocabulary - problem.vocabulary)
        self.bias = jnp.pad(bias.astype(np.float32), padding, constant_values=-np.inf)
        # As in the struct `Tile`: the number of each row's first real node, and then their total.
        self.starts = jnp.pad(jnp.cumsum(targets.frames * (targets.counts + 1), 1, np.int32), [(0, 0), (1, 0)])

        self.most_nodes = self.rows * self.batch.max_frames * self.batch.columns
        per_node = self.groups * max(self.width, vocabulary)
        values = min(max(self.most_nodes * per_node // TILE_SHARE, SMALL_TILE), LARGE_TILE)
        size = min(max(values // per_node, 1), self.most_nodes)
        # Split-K: the weights' gradient is a small matrix and a long sum, so that is cut into parts that fill the GPU.
        spare = cuda.target().multiprocessors * _PRODUCT_BLOCK // self.kernel.size
        self.parts = max(min(spare, size // _PART_NODES), 1)
        self.size = cuda.round_up(size, self.parts * _ALIGNMENT)

    def fold(self, add: Callable[[_Tile, Carry], Carry], start: Carry) -> Carry:
        """Goes through the tiles that have real nodes."""
        if self.most_nodes <= self.size:
            return add(self._tile(0), start)
        count = (self.starts.max() + self.size - 1) // self.size  # XLA waits for the device to learn it.
        return lax.fori_loop(0, count, lambda index, carry: add(self._tile(index * self.size), carry), start)

    def multiply(self, subscripts: str, a: Array, b: Array) -> Array:
        return jnp.einsum(subscripts, a, b, precision=self.problem.precision, preferred_element_type=np.float32)

    def kernel_gradient(self, tile: _Tile, d_logits: Array) -> Array:
        """`[G, parts, D, V]`"""
        in_parts = lambda a: a.reshape(self.groups, self.parts, -1, a.shape[-1])
        return self.multiply("gpnd,gpnv->gpdv", in_parts(tile.hidden), in_parts(d_logits))

    def add_feature_gradients(self, tile: _Tile, d_logits: Array, sums: Features) -> Features:
        d_hidden = self.multiply("gnv,gdv->gnd", d_logits, self.kernel)
        threads = min(cuda.round_up(self.width // 4, 32), 128)
        blocks = min(cuda.ceil_div(16 * cuda.target().multiprocessors, self.groups), self.size)
        grid = cuda.Grid((self.groups * blocks, cuda.ceil_div(self.width // 4, threads)), threads)
        outputs = {name: cuda.Output.like(a, over=a) for name, a in sums._asdict().items()}
        out = self._launch("FeatureGradients", grid, tile.nodes, d_hidden, outputs)
        return Features(*(out[output] for output in outputs.values()))

    def _tile(self, first: int | Array) -> _Tile:
        sizes = {"size": self.groups * self.size, "size_in_group": self.size, "rows_in_group": self.rows}
        nodes = sizes | {"first": jnp.asarray(first, np.int32), "starts": self.starts}
        output = cuda.Output((self.groups, self.size, self.width), self.problem.dtype)
        grid = Softmax.of(self.width, self.problem.dtype).grid(sizes["size"])
        hidden = self._launch("Activate", grid, nodes, output)[output]
        products = self.multiply("gnd,gdv->gnv", hidden, self.kernel)
        fields = {"nodes": nodes, "products": products, "bias": self.bias, "vocabulary": products.shape[-1]}
        return _Tile(nodes, hidden, Logits("rnnt::TileLogits", fields, products.shape, products.dtype))

    def _launch(
        self, name: str, grid: cuda.Grid, nodes: Mapping[str, object], *more: object
    ) -> dict[cuda.Output | None, Array]:
        kernel = f"rnnt::{name}<{cuda.ctype(self.problem.dtype)}, rnnt::{self.problem.activation.title()}>"
        arguments = self.batch.fields, nodes, self.features, self.width, *more
        return cuda.launch("_rnnt/kernels/joint.cuh", kernel, grid, *arguments)


def _forward(
    problem: JointProblem, projection: Projection, features: Features, targets: Targets, save: bool
) -> tuple[Array, Saved]:
    network = _Network(problem, projection, features, targets)
    nothing = jax.tree.map(lambda like: jnp.zeros(like.shape, like.dtype), network.batch.found)
    found = network.fold(lambda tile, found: network.batch.find_moves(tile.logits, found), nothing)
    return network.batch.sweep(found, save)


def _scale(cotangents: Array, dtype: np.dtype) -> Array:
    """A power of two for each group, which keeps the logits' small gradients from vanishing in float16."""
    if dtype != np.float16:
        return jnp.ones(len(cotangents), np.float32)
    _, exponent = jnp.frexp(jnp.where(jnp.isfinite(cotangents), abs(cotangents), 0).max(1))
    return lax.bitcast_convert_type((127 + _FLOAT16_TOP - exponent.clip(-100, 100)) << 23, np.float32)


def _backward(
    problem: JointProblem, projection: Projection, features: Features, targets: Targets, saved: Saved, cotangents: Array
) -> tuple[Projection, Features]:
    network, scale = _Network(problem, projection, features, targets), _scale(cotangents, problem.dtype)
    scaled = cotangents * scale[:, None]

    def add(tile: _Tile, sums: _Sums) -> _Sums:
        d_logits = network.batch.gradient(tile.logits, saved, scaled)
        return _Sums(
            sums.kernel + network.kernel_gradient(tile, d_logits),
            sums.bias + d_logits.sum(1, np.float32),
            network.add_feature_gradients(tile, d_logits, sums.features),
        )

    def finish(total: Array, like: Array, is_bad: Array) -> Array:
        total = total[tuple(map(slice, like.shape))] / lax.expand_dims(scale, range(1, like.ndim))
        return jax.vmap(numerics.spoil)(total, is_bad).astype(like.dtype)

    zeros = lambda a: jnp.zeros(a.shape, np.float32)
    in_parts = jnp.zeros((network.groups, network.parts, *network.kernel.shape[1:]), np.float32)
    start = _Sums(in_parts, zeros(network.bias), jax.tree.map(zeros, network.features))
    d_kernel, d_bias, d_features = network.fold(add, start)
    d_projection, is_bad = Projection(d_kernel.sum(1), None if projection.bias is None else d_bias), targets.counts < 0
    return (
        jax.tree.map(lambda total, like: finish(total, like, is_bad.any(1, keepdims=True)), d_projection, projection),
        jax.tree.map(lambda total, like: finish(total, like, is_bad), d_features, features),
    )


_loss = Differentiable(
    "rnnt_joint_loss",
    reference=xla.joint_loss,
    shapes=passes.shapes,
    forward=_forward,
    backward=_backward,
    takes=passes.takes,
)

LOSS = Implementation(_loss, passes.declines, lacks=cuda.obstacle)
