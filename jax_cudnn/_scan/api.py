"""Any cell as one kernel."""

import functools
from collections.abc import Callable
from typing import Any, TypeVar

from jax import lax

from jax_cudnn._core import dispatch
from jax_cudnn._scan import rewrite, tracing

Carry = TypeVar("Carry")
Function = TypeVar("Function", bound=Callable[..., Any])


def scan(
    f: Callable[[Carry, Any], tuple[Carry, Any]],
    init: Carry,
    xs: Any = None,
    length: int | None = None,
    reverse: bool = False,
    unroll: int | bool = 1,
    *,
    implementation: str | None = None,
) -> tuple[Carry, Any]:
    """``lax.scan``, with the serial part of the loop as one kernel for each pass.

    A step may mix pointwise operations, products with weights that are fixed over time, sums and maxima over features,
    and reshapes, slices and joins. Whatever is not on the way from one carry to the next runs in XLA, for all steps at
    once. The default runs ``lax.scan`` where a step cannot be fused or would gain nothing; ``explain`` says why.

    Args:
      f: ``(carry, x) -> (carry, y)``. It may close over weights.
      init: The first carry, a tree of arrays.
      xs: A tree of arrays with the steps along their first axis, or None.
      length: The number of steps, if ``xs`` does not tell it.
      reverse: Whether to run from the last step to the first.
      unroll: Used where ``lax.scan`` runs.
      implementation: None, ``"fused"`` or ``"xla"``, which is ``lax.scan``.

    Returns:
      The last carry, and every step's ``y``, stacked.

    Example:
      >>> w = jnp.eye(3)
      >>> step = lambda h, x: (jnp.tanh(h @ w + x),) * 2
      >>> last, hs = jc.scan(step, jnp.zeros((2, 3)), jnp.ones((50, 2, 3)))
      >>> hs.shape
      (50, 2, 3)
    """
    _check("scan", implementation)
    return rewrite.run(lambda: lax.scan(f, init, xs, length, reverse, unroll), implementation, nested=False)


def fuse_scans(fn: Function | None = None, *, implementation: str | None = None) -> Any:
    """Gives ``fn`` with every ``lax.scan`` that it traces, at any depth, run as ``scan``. It is also a decorator.

    The model and its checkpoint need no change. Like ``jit``, this traces ``fn`` once for each signature, so what
    ``fn`` only closes over is a constant. Arguments that are not arrays, numbers included, are static. One that could
    change unseen, such as a Keras layer, has ``fn`` traced in every call.

    An NNX layer, as ``fn`` or among the arguments, keeps its changes of state. In the other libraries, wrap the pure
    function: ``apply`` in Linen and Haiku, and ``stateless_call`` or ``train_step`` in Keras. A function within a Linen
    or Haiku model may be wrapped if it changes no state; during ``init`` it runs as it is.

    Args:
      fn: Any function, method or layer that JAX can trace.
      implementation: As in ``scan``. With ``"fused"``, a scan that cannot be fused raises ``NotImplementedError``.

    Example:
      >>> import flax.linen as nn
      >>> model, x = nn.RNN(nn.GRUCell(16)), jnp.ones((2, 50, 8))
      >>> params = model.init(jax.random.key(0), x)
      >>> jax.jit(jc.fuse_scans(model.apply))(params, x).shape
      (2, 50, 16)
    """
    _check("fuse_scans", implementation)
    if fn is None:
        return functools.partial(fuse_scans, implementation=implementation)
    if not callable(fn):
        raise TypeError(f"fuse_scans: fn is a {type(fn).__name__}; expected a function or a layer")
    return tracing.transformed(fn, functools.partial(rewrite.run, implementation=implementation, nested=True))


def _check(operation: str, implementation: object) -> None:
    dispatch.check_name(operation, implementation)
    if implementation == "cudnn":
        raise NotImplementedError(f"{operation}: implementation='cudnn' cannot run this call: cuDNN has no scan")
