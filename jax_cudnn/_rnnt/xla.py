"""The transducer's losses in plain JAX, written for one row. Both reduce the logits to the lattice's moves."""

from functools import partial

import jax
import jax.numpy as jnp
from jax import Array, lax

from jax_cudnn._core import logspace, numerics
from jax_cudnn._core.transcripts import Targets, indices
from jax_cudnn._core.types import Tree
from jax_cudnn._rnnt import lattice
from jax_cudnn._rnnt.lattice import Moves
from jax_cudnn._rnnt.problem import Features, JointProblem, Problem, Projection

ACTIVATIONS = {"tanh": jnp.tanh, "relu": jax.nn.relu}
# A tile of the joint network has this share of its values, but within these bounds, and at least a node of each row.
TILE_SHARE, SMALL_TILE, LARGE_TILE = 32, 2**16, 2**23


@jax.custom_jvp
def _pick(logits: Array, tokens: Array) -> Array:
    """The logit of each column's token."""
    return jnp.take_along_axis(logits, tokens[None, :, None], 2, mode="promise_in_bounds")[..., 0]


@_pick.defjvp
def _pick_jvp(primals: tuple[Array, Array], tangents: tuple[Array, Array]) -> tuple[Array, Array]:
    """As a masked sum, whose transpose fuses with the softmax's gradient. A scatter would need an array of its own."""
    (logits, tokens), (change, _) = primals, tangents
    is_token = tokens[:, None] == indices(logits.shape[2])[None]
    return _pick(logits, tokens), jnp.where(is_token[None], change, 0).sum(2)


def _moves(problem: Problem, logits: Array, labels: Array, is_real: Array, is_bad: Array) -> Moves:
    """From `[t, u, V]` logits, each column's next label, which nodes are no padding, and whether the row is bad."""
    logits = numerics.spoil(logits.astype(numerics.accumulator(logits.dtype)), is_bad[None])  # For its gradient.
    logits = jnp.where(is_real[..., None], logits, 0)
    peak, log_sum = (a[..., 0] for a in logspace.normalizers(logits))
    return Moves(*(logspace.log_prob(a, peak, log_sum) for a in (logits[..., problem.blank], _pick(logits, labels))))


def _next_labels(problem: Problem, targets: Targets) -> Array:
    return jnp.pad(targets.labels, (0, 1), constant_values=problem.blank)[: problem.columns]


def _real_axes(problem: Problem, frames: int, targets: Targets) -> tuple[Array, Array]:
    """Which frames and which columns are no padding. A bad row has none."""
    return indices(frames) < targets.frames, indices(problem.columns) <= targets.counts


def loss(problem: Problem, logits: Array, targets: Targets) -> Array:
    """Each row's negative log-likelihood."""

    def row_moves(logits: Array, targets: Targets) -> Moves:
        frames, columns = _real_axes(problem, logits.shape[0], targets)
        is_real = frames[:, None] & columns[None]
        return _moves(problem, logits, _next_labels(problem, targets), is_real, targets.counts < 0)

    # The backward pass reads the logits again, rather than a copy of their softmax.
    return lattice.losses(jax.checkpoint(jax.vmap(row_moves))(logits, targets), targets)


def joint_loss(problem: JointProblem, projection: Projection, features: Features, targets: Targets) -> Array:
    """Each row's negative log-likelihood. Both passes make the logits a tile at a time."""
    # Widened out here, so that the tiles' gradients are summed in that type.
    wide = numerics.accumulator(problem.dtype)
    projection, features = jax.tree.map(lambda a: a.astype(wide), (projection, features))
    features = jax.tree.map(partial(numerics.spoil, bad=targets.counts < 0), features)
    return lattice.losses(jax.vmap(partial(_joint_moves, problem, projection))(features, targets), targets)


def _joint_moves(problem: JointProblem, projection: Projection, features: Features, targets: Targets) -> Moves:
    frames, columns = features.encoder.shape[0], features.predictor.shape[0]
    real_frames, real_columns = _real_axes(problem, frames, targets)
    real_columns &= targets.frames > 0
    encoder = jnp.where(real_frames[:, None], features.encoder, 0)
    predictor = jnp.where(real_columns[:, None], features.predictor, 0)
    height, breadth = tile_shape(problem)

    @partial(jax.checkpoint, prevent_cse=False)
    def tile(down: tuple[Array, Array], across: tuple[Array, Array, Array]) -> Moves:
        (encoder, real_frames), (predictor, real_columns, labels) = down, across
        logits = _joint_logits(problem, projection, encoder, predictor)
        return _moves(problem, logits, labels, real_frames[:, None] & real_columns[None], targets.counts < 0)

    bands = _cut((encoder, real_frames), height)
    strips = _cut((predictor, real_columns, _next_labels(problem, targets)), breadth)
    tiles = lax.map(lambda band: lax.map(partial(tile, band), strips), bands)
    join = lambda a: a.swapaxes(1, 2).reshape(a.shape[0] * height, a.shape[1] * breadth)[:frames, :columns]
    return jax.tree.map(join, tiles)


def _joint_logits(problem: JointProblem, projection: Projection, encoder: Array, predictor: Array) -> Array:
    hidden = ACTIVATIONS[problem.activation](encoder[:, None] + predictor[None])
    factors = hidden.astype(problem.dtype), projection.kernel.astype(problem.dtype)
    logits = jnp.dot(*factors, precision=problem.precision, preferred_element_type=hidden.dtype)
    return logits if projection.bias is None else logits + projection.bias[None, None]


def _cut(arrays: Tree, size: int) -> Tree:
    """Cuts each array's first axis into pieces of this size, and fills the last piece with zeros."""

    def cut(a: Array) -> Array:
        pieces = (a.shape[0] + size - 1) // size
        padding = [(0, pieces * size - a.shape[0])] + [(0, 0)] * (a.ndim - 1)
        return jnp.pad(a, padding).reshape(pieces, size, *a.shape[1:])

    return jax.tree.map(cut, arrays)


def tile_shape(problem: JointProblem) -> tuple[int, int]:
    """A tile's frames and columns. It spans the batch, which so stays sharded. A symbolic size counts as 1."""
    sizes = (*problem.shape, problem.width)
    batch, frames, columns, vocabulary, width = (1 if jax.export.is_symbolic_dim(n) else max(n, 1) for n in sizes)
    per_node = batch * max(vocabulary, width)
    nodes = min(max(frames * columns * per_node // TILE_SHARE, SMALL_TILE), LARGE_TILE) // per_node
    evenly = lambda size, most: -(-size // -(-size // max(most, 1)))  # So that the last piece is not mostly padding.
    return evenly(frames, nodes // columns), evenly(columns, nodes)
