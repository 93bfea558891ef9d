"""CTC with Optax's arguments."""

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.typing import ArrayLike

from jax_cudnn import ctc_loss
from jax_cudnn._core import checks, sharding


def optax_ctc_loss(
    logits: ArrayLike,
    logit_paddings: ArrayLike,
    labels: ArrayLike,
    label_paddings: ArrayLike,
    *,
    blank_id: int = 0,
    log_epsilon: float | None = None,
    implementation: str | None = None,
) -> Array:
    """``jax_cudnn.ctc_loss`` with the arguments of ``optax.ctc_loss``.

    A row with no alignment costs ``inf`` and has a zero gradient, so ``log_epsilon`` is not used. As in Optax, padded
    frames may lie anywhere and padded labels come last. Moving such frames to the end costs a copy of ``logits``,
    which ``ctc_loss`` with lengths avoids.
    """
    op = "optax_ctc_loss"
    scores, tokens = checks.floats(op, "logits", logits), checks.array(op, "labels", labels)
    checks.rank(op, "logits", scores, 3, "[B, T, V]")
    checks.rank(op, "labels", tokens, 2, "[B, L]")
    skipped = checks.array(op, "logit_paddings", logit_paddings) != 0
    unused = checks.array(op, "label_paddings", label_paddings) != 0
    checks.shape(op, "logit_paddings", skipped, scores.shape[:2], "[B, T]")
    checks.shape(op, "label_paddings", unused, tokens.shape, "[B, L]")
    return ctc_loss(
        _padding_last(scores, skipped),
        _as_integers(tokens, unused),
        logit_lengths=(~skipped).sum(1),
        label_lengths=(~unused).sum(1),
        blank=blank_id,
        implementation=implementation,
    )


@jax.jit
def _padding_last(logits: Array, skipped: Array) -> Array:
    _, (logits, skipped) = sharding.align(None, (logits, skipped))  # A sort needs its whole axis on each device.
    order = jnp.argsort(skipped, axis=1, stable=True)
    return jnp.take_along_axis(logits, order[..., None], 1, mode="promise_in_bounds")


def _as_integers(labels: Array | np.ndarray, unused: Array | np.ndarray) -> Array | np.ndarray:
    """Optax takes labels of a float type. A traced one that is not whole becomes -1, so its row is NaN."""
    if not jnp.issubdtype(labels.dtype, jnp.floating):
        return checks.integers("optax_ctc_loss", "labels", labels)
    known, padding = checks.concrete(labels), checks.concrete(unused)
    if known is not None and padding is not None:
        for row, j in np.argwhere(~padding & (known != np.round(known)))[:1]:
            raise ValueError(f"optax_ctc_loss: labels[{row}, {j}] is {known[row, j]}; expected a whole number")
    xp = jnp if isinstance(labels, Array) else np  # NumPy's values stay visible to ctc_loss's checks under jit.
    is_token = (labels == xp.round(labels)) & (xp.abs(labels.astype(np.float32)) < 2.0**31)
    return xp.where(is_token, labels, -1).astype(np.int32)
