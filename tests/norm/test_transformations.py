"""Normalization under JAX's transformations, what it lowers to, and the memory that it keeps."""

from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.sharding import AxisType, NamedSharding
from jax.sharding import PartitionSpec as P

import jax_cudnn as jc
from norm import oracle
from norm.problems import draw, normalize, value_and_gradients
from support import assert_close, implementations, kernels_in, lower_for_cuda

OPTIONS = {"size": 3, "alpha": 2.0, "beta": 0.75, "k": 0.5}
by_oracle = partial(oracle.normalize, **OPTIONS)


@implementations()
def test_vmap_over_x_with_shared_means(implementation, rng):
    xs, (means, *_), dys = draw(rng, (3, 2, 6, 5, 2))
    run = lambda x, dy: value_and_gradients(x, means, dy, **OPTIONS, implementation=implementation)
    expected = [np.stack(parts) for parts in zip(*(by_oracle(x, means, dy) for x, dy in zip(xs, dys)))]
    assert_close(jax.vmap(run)(xs, dys), expected, 1e-5)


@implementations()
def test_forward_mode_and_second_derivatives(implementation, rng):
    (x, means, dy), (vx, vmeans, _) = draw(rng, (2, 7, 2)), draw(rng, (2, 7, 2))
    run = partial(value_and_gradients, dy=dy, **OPTIONS, implementation=implementation)
    along = lambda x, means: sum(map(jnp.vdot, run(x, means)[1:], (vx, vmeans)))
    both = jax.jit(lambda *at: (jax.jvp(run, at, (vx, vmeans))[1], jax.grad(along, (0, 1))(*at)))
    moved = lambda h: np.stack(by_oracle(x + h * vx.astype(np.float64), means + h * vmeans.astype(np.float64), dy))
    expected = list((moved(1e-6) - moved(-1e-6)) / 2e-6)
    assert_close(both(x, means), (expected, expected[1:]), 1e-5)


@implementations(None, "fused", "cudnn")
def test_checkpoint_inside_scan(implementation, rng):
    x, means, dy = draw(rng, (2, 7, 2))
    layer = jax.checkpoint(partial(jc.divisive_normalization, **OPTIONS, implementation=implementation))
    loss = lambda x: jnp.vdot(dy, jax.lax.scan(lambda h, _: (layer(h, means), None), x, length=2)[0])
    hidden = by_oracle(x, means, dy)[0]
    assert_close(jax.jit(jax.grad(loss))(x), by_oracle(x, means, by_oracle(hidden, means, dy)[1])[1], 1e-5)


@pytest.mark.parametrize("mode", ["auto", "explicit", "shard_map"])
@pytest.mark.parametrize("has_means", [False, True])
def test_a_sharded_batch_stays_sharded(mode, has_means, rng):
    kind = AxisType.Explicit if mode == "explicit" else AxisType.Auto
    mesh = jax.make_mesh((4,), ("data",), (kind,), devices=jax.devices("cpu"))
    x, means, dy = draw(rng, (4, 6, 5, 2))
    arrays = x, means if has_means else None, dy
    run = partial(value_and_gradients, **OPTIONS)
    if mode == "shard_map":
        run = jax.shard_map(run, mesh=mesh, in_specs=P("data"), out_specs=P("data"))
    with jax.set_mesh(mesh):
        placed = jax.device_put(arrays, NamedSharding(mesh, P("data")))
        compiled = jax.jit(run).lower(*placed).compile()
        actual = compiled(*placed)
    assert "all-gather" not in compiled.as_text()
    assert all(a.sharding.shard_shape(a.shape)[0] == 1 for a in jax.tree.leaves(actual))
    assert_close(actual, by_oracle(*arrays), 1e-5)


@pytest.mark.parametrize("across_channels", [False, True])
def test_export_with_symbolic_shapes(across_channels, rng):
    spec = jax.ShapeDtypeStruct(jax.export.symbolic_shape("n, h, w, c"), jnp.float32)
    options = {**OPTIONS, "across_channels": across_channels}
    exported = jax.export.export(jax.jit(partial(value_and_gradients, **options)))(spec, spec, spec)
    x, means, dy = draw(rng, (2, 1, 5, 4))
    expected = oracle.normalize(x, None if across_channels else means, dy, **options)
    assert_close(exported.call(x, means, dy)[:2], expected[:2], 1e-5)


@pytest.mark.extension
@pytest.mark.parametrize(
    ("across_channels", "size", "kernels"),
    [
        (False, 4, ["TiledForward", "TiledBackward"]),
        (True, 5, ["TiledForward", "TiledBackward"]),
        (False, 19, ["AxisForward", "AxisForward", "SeedBackward", "AxisBackward", "AxisBackward"]),
    ],
)
def test_the_default_lowers_to_our_kernels(across_channels, size, kernels, rng):
    run = partial(value_and_gradients, size=size, across_channels=across_channels)
    text = lower_for_cuda(jax.vmap(run), *draw(rng, (2, 2, 12, 5, 7), "bfloat16"))
    assert sorted(name.partition("<")[0] for name in kernels_in(text)) == sorted(f"norm::{name}" for name in kernels)


@pytest.mark.extension
@pytest.mark.parametrize(("across_channels", "target"), [(False, "divisive"), (True, "lrn")])
@pytest.mark.parametrize("size", [4, 5])
def test_cudnn_lowers_to_its_targets(across_channels, target, size, rng):
    run = partial(value_and_gradients, size=size, across_channels=across_channels, implementation="cudnn")
    text = lower_for_cuda(jax.vmap(run), *draw(rng, (2, 2, 6, 5, 7), "bfloat16"))
    assert f"@jax_cudnn_{target}_forward" in text
    assert f"@jax_cudnn_{target}_backward" in text


@implementations(None, "xla", "cudnn", "fused")
def test_the_backward_pass_keeps_at_most_one_more_array(implementation, rng):
    x, means, _ = map(jnp.asarray, draw(rng, (2, 16, 16, 4)))
    _, pullback = jax.vjp(partial(normalize, implementation=implementation), x, means)
    distinct = {a.unsafe_buffer_pointer(): a for a in jax.tree.leaves(pullback) if isinstance(a, jax.Array)}
    assert 2 * x.nbytes <= sum(a.nbytes for a in distinct.values()) < 3.1 * x.nbytes


@pytest.mark.parametrize(("narrow", "wide"), [(5, 25), (37, 57)], ids=["written_out", "in_a_loop"])
def test_xla_memory_does_not_grow_with_the_window(narrow, wide):
    spec = jax.ShapeDtypeStruct((2, 256, 256, 2), jnp.float32)

    def temporary_bytes(size):
        run = jax.jit(partial(value_and_gradients, size=size, implementation="xla"))
        return run.lower(spec, spec, spec).compile().memory_analysis().temp_size_in_bytes

    assert temporary_bytes(wide) < 1.25 * temporary_bytes(narrow)
