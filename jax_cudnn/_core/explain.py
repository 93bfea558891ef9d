"""Reports dispatch's choices. They are left in the jaxpr as scope names, where no `jit` cache can hide them."""

import re
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager
from typing import Any

import jax
from jax.extend import core

from jax_cudnn._core import extension

_NOTE = re.compile(r"jax_cudnn\{(\w+)\|(\w+)\|(named|default)\|(.*?)\}")


def note(operation: str, choice: str, passed_over: dict[str, str], named: bool) -> AbstractContextManager[Any]:
    """A scope that records the choice for NVIDIA GPUs."""
    reasons = "; ".join(f"not {name}: {reason}" for name, reason in passed_over.items())
    return jax.named_scope(f"jax_cudnn{{{operation}|{choice}|{'named' if named else 'default'}|{reasons}}}")


class Explanation(list[str]):
    """A list of lines that prints as lines."""

    def __str__(self) -> str:
        return "\n".join(self)


def explain(fn: Callable[..., Any], *args: Any, platform: str | None = None) -> Explanation:
    """Traces ``fn(*args)`` and says which implementation each operation in it gets, and why.

    Args:
      fn: Any function that JAX can trace.
      *args: Its arguments: arrays, ``jax.ShapeDtypeStruct``s, or trees of them.
      platform: ``"cuda"``, ``"cpu"``, ``"rocm"`` or ``"tpu"``. By default, where ``jit`` would run this call.

    Returns:
      One line for each operation: its name, the implementation, and why each faster one was passed over.
    """
    if platform not in (None, "cuda", "cpu", "rocm", "tpu"):
        raise ValueError(f"explain: platform is {platform!r}; expected None, 'cuda', 'cpu', 'rocm' or 'tpu'")
    platform = platform or _platform_of(args)
    return Explanation(_describe(platform, *fields) for fields in _notes(jax.make_jaxpr(fn)(*args).jaxpr))


def _platform_of(args: Any) -> str:
    placed = [a for a in jax.tree.leaves(args) if not isinstance(a, jax.core.Tracer) and getattr(a, "committed", False)]
    device = next(iter(placed[0].devices())) if placed else jax.default_device.value or jax.default_backend()
    platform = getattr(device, "platform", device)
    return platform if platform != "gpu" else "rocm" if extension.gpu() is None else "cuda"


def _notes(jaxpr: core.Jaxpr) -> Iterator[tuple[str, ...]]:
    for eqn in jaxpr.eqns:
        scopes = str(eqn.source_info.name_stack)
        if found := _NOTE.search(scopes):
            # Differentiation adds a backward call, and casts or constants beside the forward one.
            if "transpose(jvp" not in scopes[: found.start()] and eqn.params.get("name") == "_run_body":
                yield found.groups()
        elif "transpose(jvp" not in scopes:
            for inner in core.jaxprs_in_params(eqn.params):
                yield from _notes(inner)


def _describe(platform: str, operation: str, choice: str, mode: str, reasons: str) -> str:
    if mode == "named":
        return f"{operation}: {choice} (as asked)"
    if platform != extension.PLATFORM:
        choice, reasons = "xla", f"not fused or cudnn: they need an NVIDIA GPU, and this call is for {platform}"
    return f"{operation}: {choice} ({reasons})" if reasons else f"{operation}: {choice}"
