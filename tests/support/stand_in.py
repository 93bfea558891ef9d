"""Lets CPU devices play the GPU. The native primitives and all their rules run; only each launch is replaced."""

import contextlib
import gc
from functools import partial
from unittest import mock

import jax
import jax.numpy as jnp

from jax_cudnn._conv import xla as conv
from jax_cudnn._core import extension
from jax_cudnn._core.kernel import Kernel, Results
from jax_cudnn._cuda import nvrtc

LAUNCHES = []  # The kernel's name and its number of rows, groups included, each time that a launch is traced.


def native_kernels():
    return [kernel for kernel in gc.get_objects() if type(kernel) is Kernel and kernel.launch]


@contextlib.contextmanager
def all_installed():
    """Tracing needs neither the extension nor NVIDIA's libraries."""
    libraries = mock.patch.multiple(extension, obstacle=lambda: None, cudnn_obstacle=lambda: None)
    with libraries, mock.patch.object(nvrtc, "obstacle", lambda: None):
        yield


@contextlib.contextmanager
def cpu_as_gpu():
    with contextlib.ExitStack() as stack:
        stack.callback(jax.clear_caches)
        stack.enter_context(all_installed())
        stack.enter_context(mock.patch.object(extension, "PLATFORM", "cpu"))
        stack.enter_context(mock.patch.object(extension, "load", lambda: mock.Mock(targets=dict)))
        stack.enter_context(jax.default_device(jax.devices("cpu")[0]))
        for kernel in native_kernels():
            stack.enter_context(mock.patch.object(kernel, "launch", partial(_launch, kernel)))
        jax.clear_caches()
        yield


# JAX 0.10 also has older CPU emitters, which compile much faster. Later versions reject the option.
DEFAULT_EMITTERS = {"xla_cpu_use_fusion_emitters": True} if jax.__version_info__ < (0, 11) else {}


@contextlib.contextmanager
def quick_compiles(enabled=True):
    """Programs are tiny and run once, so optimizing them would take most of the time."""
    before = jax.config.read("jax_disable_most_optimizations")
    jax.config.update("jax_disable_most_optimizations", enabled)
    yield
    jax.config.update("jax_disable_most_optimizations", before)


def _launch(kernel, problem, weights, rows):
    name, first = kernel.primitive.name, jax.tree.leaves(rows)[0]
    has_groups = bool(jax.tree.leaves(weights)) or name.endswith("filter_grad")
    LAUNCHES.append((name, len(first) * (first.shape[1] if has_groups else 1)))
    run = partial(_run_batch if kernel.reference else _run_convolution, kernel, problem)
    return (jax.vmap(run) if has_groups else run)(weights, rows)


def _run_batch(kernel, problem, weights, rows):
    """Residuals hold a mark of their row, and a backward pass that gets another row's returns NaN."""
    out, first = kernel.reference(problem, weights, rows), jax.tree.leaves(rows)[0]
    head = lambda a: a.reshape(len(a), -1)[:, 0]
    if kernel.primitive.name.endswith("_bwd"):
        saved = jax.tree.leaves(rows.residuals)
        agree = [jnp.allclose(head(r), head(first).astype(r.dtype), 1e-2, 1e-4) for r in saved]
        return jax.tree.map(lambda a: jnp.where(jnp.array(agree).all(), a, jnp.nan), out)
    mark = lambda like: jax.lax.broadcast_in_dim(head(first).astype(like.dtype), like.shape, (0,))
    shapes = jax.tree.map(lambda a: jax.ShapeDtypeStruct(a.shape, a.dtype), (weights, rows))
    return out._replace(residuals=jax.tree.map(mark, kernel.shapes(problem, *shapes).residuals))


def _run_convolution(kernel, problem, weights, rows):
    shapes, data_grad = kernel.shapes(problem, weights, rows), partial(conv.data_grad, problem)
    if kernel.primitive.name.endswith("data_grad"):
        return Results(rows=data_grad(rows, weights))
    if kernel.primitive.name.endswith("forward"):
        return Results(rows=jax.linear_transpose(lambda y: data_grad(y, weights), shapes.rows)(rows)[0])
    return Results(sums=jax.linear_transpose(partial(data_grad, rows[1]), shapes.sums)(rows[0])[0])
