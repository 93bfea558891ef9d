"""The parts of a jaxpr, as this compiler uses them.

The protocols are `Var | Literal`, `JaxprEqn` and `Jaxpr`, narrowed to arrays: JAX's own annotations have no shapes.
"""

import collections
import os
import site
from collections.abc import Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, Protocol, cast

from jax import Array
from jax.core import ParamDict, ShapedArray
from jax.extend import core, source_info_util

_LIBRARIES = (*site.getsitepackages(), site.getusersitepackages(), str(Path(__file__).parents[1]) + os.sep)


class Atom(Protocol):
    """A variable, or a literal. Only variables can be hashed."""

    aval: ShapedArray


class Equation(Protocol):
    primitive: core.Primitive
    params: ParamDict
    invars: Sequence[Atom]
    outvars: Sequence[Atom]
    effects: core.Effects
    source_info: source_info_util.SourceInfo
    ctx: Any  # JAX exports no name for its type.

    def replace(self, **fields: object) -> "Equation": ...


class Jaxpr(Protocol):
    constvars: Sequence[Atom]
    invars: Sequence[Atom]
    outvars: Sequence[Atom]
    eqns: Sequence[Equation]


class Unfusable(Exception):
    """Says why a scan cannot be fused."""

    @classmethod
    def at(cls, eqn: Equation, reason: str) -> "Unfusable":
        """Names the operation and the user's line: the innermost that is in no library, if there is one."""
        lines = source_info_util.summarize(eqn.source_info, num_frames=100).splitlines()[::-1]
        line = min(lines, key=lambda line: line.startswith(_LIBRARIES), default=None)
        return cls(f"{eqn.primitive.name.removeprefix('jax_cudnn_')}{f' at {line}' if line else ''} {reason}")


def equations(jaxpr: core.Jaxpr | core.ClosedJaxpr) -> list[Equation]:
    return cast(list[Equation], jaxpr.eqns)


def nested(eqn: Equation) -> Iterator[Equation]:
    """An equation, and those within it at any depth."""
    yield eqn
    for jaxpr in core.jaxprs_in_params(eqn.params):
        for each in equations(jaxpr):
            yield from nested(each)


def is_variable(atom: Atom) -> bool:
    return isinstance(atom, core.Var)


def variables(atoms: Iterable[Atom]) -> list[Atom]:
    return list(filter(is_variable, atoms))


def reads(eqns: Iterable[Equation]) -> collections.Counter[Atom]:
    """How often each variable is an operand."""
    return collections.Counter(var for eqn in eqns for var in variables(eqn.invars))


def value_of(atom: Atom, values: Mapping[Atom, Array]) -> Array:
    """A literal's own value, or a variable's among `values`."""
    return atom.val if isinstance(atom, core.Literal) else values[atom]


def bind(eqn: Equation, operands: Sequence[Array]) -> list[Array]:
    """Applies an equation to other operands."""
    with eqn.ctx.manager:
        out = eqn.primitive.bind(*operands, **eqn.primitive.get_bind_params(eqn.params))
    return out if eqn.primitive.multiple_results else [out]
