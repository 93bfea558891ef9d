"""`optax_ctc_loss`, against Optax itself."""

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from jax.sharding import AxisType, NamedSharding
from jax.sharding import PartitionSpec as P

from jax_cudnn import interop
from support import assert_close

pytestmark = pytest.mark.usefixtures("full_precision")


def test_optax_ctc_loss(rng):
    logits, labels = rng.normal(size=(4, 6, 4)).astype(np.float32), np.array([[0, 0, 1], [3, 1, 1]] * 2)
    frames = np.array([[0, 0, 0, 0, 0, 0], [0, 0, 0, 0, 1, 1], [1, 1, 0, 0, 0, 0], [0, 1, 0, 1, 0, 0]], np.float32)
    unused = np.array([[0, 0, 0], [0, 0, 1], [0, 0, 1], [1, 1, 1]], np.float32)

    def run(fn, *args):
        loss = lambda *args: (lambda rows: (rows.sum(), rows))(fn(*args, blank_id=2, log_epsilon=-1e5))
        return jax.jit(jax.grad(loss, has_aux=True))(*args)

    with jax.numpy_rank_promotion("allow"):
        expected = run(optax.ctc_loss, logits, frames, labels, unused)
    logits[frames == 1] = np.nan
    assert_close(run(interop.optax_ctc_loss, logits, frames, labels, unused), expected, 1e-5)
    assert jnp.isposinf(interop.optax_ctc_loss(logits, np.ones((4, 6)), labels, unused, blank_id=2)[:3]).all()
    with pytest.raises(ValueError, match=r"logit_paddings has shape \(4,\)"):
        interop.optax_ctc_loss(logits, frames.sum(1), labels, unused)


@pytest.mark.filterwarnings("ignore:jax.nn.one_hot input")
@pytest.mark.parametrize("dtype", [np.float32, np.float64, jnp.bfloat16])
def test_optax_ctc_loss_takes_float_labels(rng, dtype):
    logits, frames = rng.normal(size=(2, 6, 4)).astype(np.float32), np.zeros((2, 6), np.float32)
    labels, unused = np.array([[1, 3, 3], [2, 0.5, np.nan]], dtype), np.array([[0, 0, 0], [0, 1, 1]], np.float32)
    with jax.numpy_rank_promotion("allow"):
        expected = jax.jit(optax.ctc_loss)(logits, frames, labels, unused)
    for fn in interop.optax_ctc_loss, jax.jit(interop.optax_ctc_loss):
        assert_close(fn(logits, frames, labels, unused), expected, 1e-5)
    unused[1, 1] = 0
    with pytest.raises(ValueError, match=r"labels\[1, 1\] is 0.5; expected a whole number"):
        interop.optax_ctc_loss(logits, frames, labels, unused)
    assert np.isnan(jax.jit(interop.optax_ctc_loss)(logits, frames, labels, unused)).tolist() == [False, True]


@pytest.mark.parametrize(
    "axis_type, specs",
    [
        (AxisType.Auto, (P("b", "t"), P("b", "t"))),
        (AxisType.Explicit, (P("b", "t"), P("b", "t"))),
        (AxisType.Explicit, (P(None, "t"), P())),
    ],
)
def test_optax_ctc_loss_takes_a_sharded_time_axis(rng, axis_type, specs):
    logits, frames = rng.normal(size=(2, 6, 4)).astype(np.float32), np.eye(2, 6, 2, np.float32)
    labels = np.array([[1, 3], [2, 2]]), np.zeros((2, 2), np.float32)
    run = lambda fn: jax.jit(jax.value_and_grad(lambda *args: fn(*args, *labels).sum()))
    with jax.numpy_rank_promotion("allow"):
        expected = run(optax.ctc_loss)(logits, frames)
    mesh = jax.make_mesh((2, 2), ("b", "t"), (axis_type,) * 2, devices=jax.devices("cpu"))
    sharded = [jax.device_put(a, NamedSharding(mesh, spec)) for a, spec in zip((logits, frames), specs)]
    with jax.set_mesh(mesh):
        assert_close(run(interop.optax_ctc_loss)(*sharded), expected, 1e-5)
