"""The parts of a jaxpr, as this compiler uses them. JAX's own annotations leave out shapes and types."""

import collections
import os
import site
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Any, Protocol

from jax.extend import core, source_info_util

_LIBRARIES = (*site.getsitepackages(), site.getusersitepackages(), str(Path(__file__).parents[1]) + os.sep)


class Atom(Protocol):
    """A variable, or a literal. Only variables can be hashed."""

    aval: Any


class Equation(Protocol):
    primitive: core.Primitive
    params: dict[str, Any]
    invars: Sequence[Atom]
    outvars: Sequence[Atom]
    effects: Any
    source_info: Any
    ctx: Any

    def replace(self, **fields: Any) -> "Equation": ...


class Unfusable(Exception):
    """Says why a scan cannot be fused."""

    @classmethod
    def at(cls, eqn: Equation, reason: str) -> "Unfusable":
        """Names the operation and the user's line: the innermost that is in no library, if there is one."""
        lines = source_info_util.summarize(eqn.source_info, num_frames=100).splitlines()[::-1]
        line = min(lines, key=lambda line: line.startswith(_LIBRARIES), default=None)
        return cls(f"{eqn.primitive.name.removeprefix('jax_cudnn_')}{f' at {line}' if line else ''} {reason}")


def is_variable(atom: Atom) -> bool:
    return isinstance(atom, core.Var)


def variables(atoms: Iterable[Atom]) -> list[Atom]:
    return list(filter(is_variable, atoms))


def reads(eqns: Iterable[Equation]) -> collections.Counter[Atom]:
    """How often each variable is an operand."""
    return collections.Counter(var for eqn in eqns for var in variables(eqn.invars))


def value_of(atom: Any, values: dict[Atom, Any]) -> Any:
    """A literal's own value, or a variable's among `values`."""
    return values[atom] if is_variable(atom) else atom.val


def bind(eqn: Equation, operands: Sequence[Any]) -> list[Any]:
    """Applies an equation to other operands."""
    with eqn.ctx.manager:
        out = eqn.primitive.bind(*operands, **eqn.primitive.get_bind_params(eqn.params))
    return out if eqn.primitive.multiple_results else [out]
