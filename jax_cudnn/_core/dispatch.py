"""Picks one of an operation's implementations, and runs it under `jit`."""

import dataclasses
from collections.abc import Callable, Mapping
from functools import partial
from typing import Any

import jax
from jax import lax

from jax_cudnn._core import explain, extension, sharding
from jax_cudnn._core.types import Tree

NAMES = ("fused", "cudnn", "xla")
Objection = Callable[[Any], str | None]  # From an operation's own kind of `BaseProblem` to a reason, or None.


@dataclasses.dataclass(frozen=True)
class BaseProblem:
    """What is static in a call. Each operation adds its sizes and options."""

    # Set by dispatch. Only the default may run plain JAX in place of a kernel that fails to compile.
    by_default: bool = dataclasses.field(default=False, kw_only=True)


def _no_reason(*problem: object) -> None:
    return None


@dataclasses.dataclass(frozen=True, eq=False)
class Implementation:
    """One way to run an operation.

    Attributes:
      run: Maps the problem and the canonical arrays to the results.
      declines: Why it cannot take a problem, or None.
      is_slower: Why the default should pass it over for a problem that it can take, or None.
      lacks: Why it cannot run here although the extension has loaded, such as a missing compiler; or None.
      gradients_call_cudnn: Whether the default must be able to trust cuDNN to take it.
    """

    run: Callable[..., Tree]
    declines: Objection = _no_reason
    is_slower: Objection = _no_reason
    lacks: Callable[[], str | None] = _no_reason
    gradients_call_cudnn: bool = False


@dataclasses.dataclass(frozen=True, eq=False)
class Operation:
    """One public function over its implementations.

    Attributes:
      name: The public function's name.
      body: What all implementations share: `body(run, problem, *arrays)` brings the arrays to their canonical form,
        calls `run(problem, *canonical)`, and finishes the results. It is compiled once for each problem.
      implementations: Those that exist, in the default's order of preference. The last is `"xla"`, the definition,
        which takes every call.
      title: What the field calls the operation, if not `name`.
    """

    name: str
    body: Callable[..., Tree]
    implementations: Mapping[str, Implementation]
    title: str | None = None

    def __call__(self, problem: BaseProblem, *arrays: Tree, implementation: str | None) -> Tree:
        """Runs on checked arguments. `problem` describes the call, and holds every static option."""
        problem = dataclasses.replace(problem, by_default=implementation is None)
        verdict = self.choose(problem, arrays, implementation)
        with jax.named_scope(verdict.note()):
            return _run_body(self, verdict.choice, problem, *arrays)

    def choose(self, problem: BaseProblem, arrays: Tree, implementation: str | None) -> explain.Verdict:
        """Raises if the named implementation cannot run the call."""
        check_name(self.name, implementation)
        passed_over = []
        for choice in [implementation] if implementation else self.implementations:
            if choice == "xla" or not (reason := self._obstacle(choice, problem, arrays)):
                break
            if implementation:
                raise NotImplementedError(f"{self.name}: implementation={choice!r} cannot run this call: {reason}")
            passed_over.append(f"not {choice}: {reason}")
        return explain.Verdict(self.name, choice, "named" if implementation else "default", "; ".join(passed_over))

    def _obstacle(self, choice: str, problem: BaseProblem, arrays: Tree) -> str | None:
        if (native := self.implementations.get(choice)) is None:
            return f"{'cuDNN' if choice == 'cudnn' else 'jax_cudnn'} has no {self.title or f'kernel for {self.name}'}"
        if any(jax.export.is_symbolic_dim(size) for a in jax.tree.leaves(arrays) for size in a.shape):
            return "it needs static shapes"
        if reason := native.declines(problem):
            return reason
        calls_cudnn = choice == "cudnn" or (native.gradients_call_cudnn and problem.by_default)
        if not explain.IMAGINES_GPU.value and (reason := _why_unavailable(native, calls_cudnn)):
            if problem.by_default and extension.gpu() is not None:
                extension.warn_once(reason)
            return reason
        return native.is_slower(problem) if problem.by_default else None


def check_name(operation: str, implementation: object) -> None:
    """Checks the argument `implementation`."""
    if not (implementation is None or (isinstance(implementation, str) and implementation in NAMES)):
        raise ValueError(f"{operation}: implementation is {implementation!r}; expected None, 'fused', 'cudnn' or 'xla'")


def _why_unavailable(native: Implementation, calls_cudnn: bool) -> str | None:
    return extension.obstacle() or native.lacks() or (extension.cudnn_obstacle() if calls_cudnn else None)


@partial(jax.jit, static_argnums=(0, 1, 2))
def _run_body(operation: Operation, choice: str, problem: BaseProblem, *arrays: Tree) -> Tree:
    with sharding.in_mesh_of(arrays):
        return operation.body(partial(_run_choice, operation, choice), problem, *arrays)


@partial(jax.jit, static_argnums=(0, 1, 2))  # Layers of one shape are then traced once.
def _run_choice(operation: Operation, choice: str, problem: BaseProblem, *arrays: Tree) -> Tree:
    plain, chosen = (partial(operation.implementations[name].run, problem) for name in ("xla", choice))
    if choice == "xla" or not problem.by_default:
        return chosen(*arrays)
    # Outside the derivative rules, so that each branch keeps its own residuals.
    return lax.platform_dependent(*arrays, default=plain, **{extension.PLATFORM: chosen})
