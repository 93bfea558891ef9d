"""Reports dispatch's choices. They are left in the jaxpr as scope names, where no `jit` cache can hide them."""

import re
import sys
from collections.abc import Callable, Iterator
from contextlib import nullcontext
from typing import Any, NamedTuple

import jax
import numpy as np
from jax.extend import core
from jax.tree_util import Partial

from jax_cudnn._core import callables, extension
from jax_cudnn._core.types import Tree

_NOTE = re.compile(r"jax_cudnn\{([\w ]+)\|(\w+)\|(named|default)\|(.*?)\}")
_TRACED = jax.Array, np.ndarray, np.bool_, np.number, int, float, complex
GRADIENT = "gradient of "  # Starts the name of an operation's backward pass, which gets a line only if it is slower.
# Whether dispatch takes a working install for granted. It is in the key of JAX's caches, so real calls trace anew.
IMAGINES_GPU = jax.make_user_context(False)


class Verdict(NamedTuple):
    """An operation's implementation on NVIDIA GPUs. `mode` is "named" or "default"."""

    operation: str
    choice: str
    mode: str
    reasons: str

    @property
    def is_gradient(self) -> bool:
        return self.operation.startswith(GRADIENT)

    def note(self) -> str:
        """The name of a scope that records this."""
        return "jax_cudnn{" + "|".join(self).translate(str.maketrans("{}", "()")) + "}"

    def describe(self, platform: str) -> str:
        if self.mode == "named":
            return f"{self.operation}: {self.choice} (as asked)"
        if platform != extension.PLATFORM:
            reason = f"not fused or cudnn: they need an NVIDIA GPU, and this call is for {platform}"
            return f"{self.operation}: xla ({reason})"
        return f"{self.operation}: {self.choice}" + (f" ({self.reasons})" if self.reasons else "")


# Primitives that choose only while they are lowered, and what each would choose for an equation.
LATE_VERDICTS: dict[core.Primitive, Callable[[core.JaxprEqn], Verdict]] = {}


def is_noted(eqn: core.JaxprEqn) -> bool:
    """Whether an equation is part of an operation whose implementation has been chosen."""
    return bool(_NOTE.search(str(eqn.source_info.name_stack)))


def is_backward(eqn: core.JaxprEqn) -> bool:
    return "transpose(jvp" in str(eqn.source_info.name_stack)


class Explanation(list[str]):
    """A list of lines that prints as lines."""

    def __str__(self) -> str:
        return "\n".join(self)


def explain(fn: Callable[..., Any], *args: Any, platform: str | None = None, **kwargs: Any) -> Explanation:
    """Traces ``fn(*args, **kwargs)`` and says which implementation each operation in it gets, and why.

    Nothing is computed. NNX layers, as ``fn``, behind a bound method or among the arguments, are left unchanged.

    Args:
      fn: Any function or layer that JAX can trace.
      *args: Its arguments. Arrays and numbers are traced, as under ``jit``, and anything else is passed as it is. A
        ``jax.ShapeDtypeStruct`` may stand for an array.
      platform: ``"cuda"``, ``"cpu"``, ``"rocm"`` or ``"tpu"``. By default, where ``jit`` would run this call. On a
        machine with no NVIDIA GPU, ``"cuda"`` means an H100 with a working install.
      **kwargs: Its keyword arguments, which are passed as they are.

    Returns:
      One line for each operation: its name, the implementation, and why each faster one was passed over.
    """
    if platform not in (None, "cuda", "cpu", "rocm", "tpu"):
        raise ValueError(f"explain: platform is {platform!r}; expected None, 'cuda', 'cpu', 'rocm' or 'tpu'")
    call = Partial(callables.call, callables.as_tree(fn), kwargs)
    platform = platform or _platform_of((args, call))
    with IMAGINES_GPU(True) if platform == "cuda" and extension.gpu() is None else nullcontext():
        return Explanation(verdict.describe(platform) for verdict in _verdicts(_trace(call, args), backward=False))


def _trace(call: Partial, args: tuple[object, ...]) -> core.Jaxpr:
    """Traces `call(*args)` on a rebuilt copy of both trees, which takes any change of state."""
    leaves, structure = jax.tree.flatten((args, call))
    in_args = len(jax.tree.leaves(args))
    traced = {
        i: leaf
        for i, leaf in enumerate(leaves)
        if isinstance(leaf, jax.ShapeDtypeStruct) or (i < in_args and isinstance(leaf, _TRACED))
    }

    def run(tracers: dict[int, jax.Array]) -> None:
        args, call = jax.tree.unflatten(structure, [tracers.get(i, _copied(a)) for i, a in enumerate(leaves)])
        call(*args)

    return jax.make_jaxpr(run)(traced).jaxpr


def _copied(leaf: object) -> object:
    """An NNX layer declared with `pytree=False` is a leaf, so rebuilding a tree does not copy it."""
    nnx = sys.modules.get("flax.nnx")
    return nnx.clone(leaf) if nnx and isinstance(leaf, nnx.Module) else leaf


def _platform_of(tree: Tree) -> str:
    arrays = [a for a in jax.tree.leaves(tree) if isinstance(a, jax.Array) and not isinstance(a, jax.core.Tracer)]
    placed = [a for a in arrays if a.committed]
    device = next(iter(placed[0].devices())) if placed else jax.default_device.value or jax.default_backend()
    platform = getattr(device, "platform", device)
    return platform if platform != "gpu" else "rocm" if extension.gpu() is None else "cuda"


def _verdicts(jaxpr: core.Jaxpr, backward: bool) -> Iterator[Verdict]:
    """Differentiation adds a backward call, and casts or constants beside the forward one. Those get no line."""
    for eqn in jaxpr.eqns:
        notes = _NOTE.findall(str(eqn.source_info.name_stack))
        noted = Verdict(*notes[-1]) if notes else None
        is_operation = noted is not None and eqn.params.get("name") == "_run_body"  # The jit in `dispatch.py`.
        is_derived = backward or is_backward(eqn)
        if eqn.primitive in LATE_VERDICTS:
            verdict = LATE_VERDICTS[eqn.primitive](eqn)
            if verdict.choice == "xla" if verdict.is_gradient else not is_derived:
                yield verdict
        elif noted and (noted.is_gradient or not is_derived):
            is_unfused_scan = eqn.primitive.name == "scan" and noted.operation.endswith("scan")
            if is_operation or is_unfused_scan:
                yield noted
        if not is_operation:
            for inner in core.jaxprs_in_params(eqn.params):
                yield from _verdicts(inner, is_derived)
