"""Every operation, in every implementation, under every transformation.

Results are held against untransformed "xla" on the CPU, called in Python loops. Without a GPU, each kind of native
primitive runs on the stand-in. Transformations are nested where they can be, which also saves compilations.
"""

import contextlib
import functools
import itertools
from unittest import mock

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax
from jax.flatten_util import ravel_pytree

import jax_cudnn as jc
from all_operations.operations import KINDS, PAIRS, arguments, expected, function, loss, on_cpu, stack, train
from jax_cudnn._core import extension
from support import assert_close
from support.stand_in import cpu_as_gpu, native_kernels, quick_compiles

ON_GPU = extension.gpu() is not None
TOLERANCE = 5e-3 if ON_GPU else 2e-5  # A GPU multiplies float32 as TF32.


@pytest.fixture(scope="module", autouse=True)
def machine():
    with contextlib.nullcontext() if ON_GPU else cpu_as_gpu(), quick_compiles():
        yield


def eager_with_a_pullback_used_twice(fn, name):
    weights, inputs, indices = arguments(name)
    out, pullback = jax.vjp(lambda *floats: fn(*floats, indices), weights, inputs)
    actual = fn(weights, inputs, indices), [pullback(np.cos(out)) for _ in range(2)]
    out, gradients = expected(name)(weights, inputs, indices)
    return actual, (out, [gradients] * 2)


def grad_of_scan_of_cond_of_checkpoint_with_donation(fn, name):
    steps, taken = [arguments(name, seed) for seed in range(3)], np.array([True, False, True])
    weights = steps[0][0]

    def total(weights, inputs, indices, taken):
        step = lambda so_far, now: (so_far + lax.cond(now[0], jax.checkpoint(loss(fn)), skip, weights, *now[1:]), None)
        skip = lambda *_: jnp.float32(0)
        return lax.scan(step, jnp.float32(0), (taken, inputs, indices))[0]

    args = jax.tree.map(jnp.array, (weights, *stack(steps)[1:], taken))
    d_weights, d_inputs = jax.jit(jax.grad(total, (0, 1)), donate_argnums=(0, 1))(*args)
    each = stack([expected(name)(weights, *step[1:])[1] for step in steps])
    each = jax.tree.map(lambda g: (g.T * taken).T, each)
    return (d_weights, d_inputs), (jax.tree.map(lambda g: g.sum(0), each[0]), each[1])


def _grid(name):
    """Two versions of each argument, and `train` on each of their eight combinations: `[2, 2, 2, ...]`."""
    versions = list(zip(arguments(name, 0), arguments(name, 1)))
    results = stack([expected(name)(*args) for args in itertools.product(*versions)])
    return versions, jax.tree.map(lambda a: a.reshape(2, 2, 2, *a.shape[1:]), results)


def _map_one(fn, argument, axis, out_axis=0):
    return jax.vmap(fn, tuple(axis if i == argument else None for i in range(3)), out_axis, axis_size=2)


def per_example_gradients_in_nested_vmap(fn, name):
    versions, results = _grid(name)
    mapped = _map_one(_map_one(_map_one(train(fn), 2, 0), 1, 0), 0, 0)
    return jax.jit(mapped)(*map(stack, versions)), results


def an_ensemble_launched_in_parts(fn, name):
    members = [arguments(name, seed) for seed in range(2)]
    with contextlib.ExitStack() as stack_of_patches:
        for kernel in native_kernels():
            stack_of_patches.enter_context(mock.patch.object(kernel, "takes", lambda problem, groups, rows: rows < 3))
        return jax.jit(jax.vmap(train(fn)))(*stack(members)), stack([expected(name)(*args) for args in members])


def grad_of_nested_vmap_over_last_axes(fn, name):
    versions, (out, (d_weights, d_inputs)) = _grid(name)
    mapped = _map_one(_map_one(_map_one(fn, 0, -1), 1, -1, 1), 2, -1, 2)
    summed = lambda tree, axes: jax.tree.map(lambda g: np.moveaxis(g.sum(axes), 0, -1), tree)
    actual = jax.jit(train(mapped))(*(stack(pair, -1) for pair in versions))
    return actual, (out, (summed(d_weights, (1, 2)), summed(d_inputs, (0, 2))))


@functools.cache
def _directional(name):
    """A direction, and along it the derivatives of "xla"'s result and gradients."""
    (*floats, indices), direction = arguments(name), arguments(name, 1)[:2]
    step = lambda *floats: train(function(name, "xla"))(*floats, indices)
    return direction, on_cpu(lambda *floats: jax.jvp(step, floats, direction)[1])(*floats)


def _dot(a, b):
    return jnp.vdot(ravel_pytree(a)[0], ravel_pytree(b)[0])


def grad_of_grad(fn, name):
    direction, (_, second) = _directional(name)
    slope = lambda *args: _dot(jax.grad(loss(fn), (0, 1))(*args), direction)
    return jax.jit(jax.grad(slope, (0, 1)))(*arguments(name)), second


def jvp_and_jacrev(fn, name):
    direction, (first, _) = _directional(name)

    def both(weights, inputs, indices):
        restricted = lambda *floats: fn(*floats, indices)
        jacobian = jax.jacrev(restricted, (0, 1))(weights, inputs)
        return jax.jvp(restricted, (weights, inputs), direction)[1], jacobian

    forward, jacobian = jax.device_get(jax.jit(both)(*arguments(name)))
    reverse = sum(np.tensordot(j, d, d.ndim) for j, d in zip(*map(jax.tree.leaves, (jacobian, direction))))
    return (forward, reverse), (first, first)


def grad_of_an_export_round_trip(fn, name):
    exported = jax.export.export(jax.jit(fn), disabled_checks=jc.export_checks())(*arguments(name))
    restored = jax.export.deserialize(exported.serialize(vjp_order=1))
    return jax.jit(train(restored.call))(*arguments(name)), expected(name)(*arguments(name))


TRANSFORMATIONS = [
    eager_with_a_pullback_used_twice,
    grad_of_scan_of_cond_of_checkpoint_with_donation,
    per_example_gradients_in_nested_vmap,
    an_ensemble_launched_in_parts,
    grad_of_nested_vmap_over_last_axes,
    grad_of_grad,
    jvp_and_jacrev,
    grad_of_an_export_round_trip,
]


@pytest.mark.parametrize("transformation", TRANSFORMATIONS)
@pytest.mark.parametrize("name, implementation", PAIRS if ON_GPU else [p for p in PAIRS if p[1] == "xla"] + KINDS)
def test_table(request, name, implementation, transformation):
    assert ON_GPU or not request.config.getoption("--require-gpu"), "no NVIDIA GPU"
    assert_close(*transformation(function(name, implementation), name), TOLERANCE)
