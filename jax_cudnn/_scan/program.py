"""A recurrence as the scalar program of one unit of one row. A node is one value for each of `width` units.

Whatever differs between units is an array `[width]` in a node, in which -1 marks a unit whose value is never used.
Loads and stores name their array by its number in an `Operands` field, and their element by its place in a row.
"""

import dataclasses
import functools
import hashlib
from collections.abc import Iterable, Sequence
from typing import NamedTuple, TypeVar

import jax
import numpy as np
from jax import Array

from jax_cudnn._scan.pointwise import Option

T = TypeVar("T")


@dataclasses.dataclass(frozen=True, eq=False, repr=False)
class Node:
    """`level` is how many messages a step must trade, one after another, before it has this value."""

    dtype: np.dtype
    operands: tuple["Node", ...]
    level: int = dataclasses.field(init=False)

    def __post_init__(self) -> None:
        latest = max((operand.level for operand in self.operands), default=0)
        object.__setattr__(self, "level", latest + isinstance(self, Reduce | Product))


@dataclasses.dataclass(frozen=True, eq=False, repr=False)
class Constant(Node):
    value: np.ndarray  # A scalar, or booleans [width].


@dataclasses.dataclass(frozen=True, eq=False, repr=False)
class Load(Node):
    array: int
    index: np.ndarray

    def among(self, inits: Sequence[T], fixed: Sequence[T], streams: Sequence[T]) -> T:
        """Its own array."""
        return (inits if isinstance(self, Carried) else fixed if isinstance(self, Fixed) else streams)[self.array]


class Carried(Load):
    """Starts from `inits`, and takes a new value after each step."""


class Fixed(Load):
    """Is the same in every step."""


class Stream(Load):
    """Has a value for each step."""


@dataclasses.dataclass(frozen=True, eq=False, repr=False)
class Pointwise(Node):
    name: str  # In `pointwise.OPERATIONS`.
    option: Option = None


@dataclasses.dataclass(frozen=True, eq=False, repr=False)
class Reduce(Node):
    """Unit u gets the operand's values at the units whose segment is `wanted[u]`, combined. A move has one in each."""

    combine: str
    segments: np.ndarray
    wanted: np.ndarray


@dataclasses.dataclass(frozen=True, eq=False, repr=False)
class Product(Node):
    """Unit u gets the sum of `operands[i][k] * matrices[i][k, u]`, over all i and k where `heads[i, k]` is `wanted[u]`.

    The matrices are zero elsewhere. Their type is the one in which the factors are multiplied.
    """

    matrices: tuple[int, ...]
    heads: np.ndarray
    wanted: np.ndarray
    factor_dtype: np.dtype
    is_split: bool  # Whether float32 factors keep their accuracy, in three products of TF32.

    @property
    def head_count(self) -> int:
        return int(self.wanted.max()) + 1


class Store(NamedTuple):
    """Writes a node in every step, or adds it to a total."""

    array: int
    elements: np.ndarray
    node: Node


class Output(NamedTuple):
    """An array that has `size` elements for each row, at each step or as their sum over all steps."""

    size: int
    dtype: np.dtype
    is_total: bool

    def steps(self, length: int) -> int:
        return 1 if self.is_total else length


class Operands(NamedTuple):
    """A program's arrays that have rows. Within a row, each is `[N]`, or `[T, N]` for a stream."""

    inits: Sequence[Array]
    fixed: Sequence[Array]
    streams: Sequence[Array]


@dataclasses.dataclass(frozen=True, eq=False, repr=False)
class Program:
    """`updates` gives each carry's next value, and `outputs` are the arrays that `stores` fill."""

    width: int
    updates: dict[Carried, Node]
    stores: Sequence[Store] = ()
    outputs: Sequence[Output] = ()

    @functools.cached_property
    def nodes(self) -> list[Node]:
        """All that are used, each after its operands."""
        return _in_order([*self.updates, *self.updates.values(), *(store.node for store in self.stores)])

    @functools.cached_property
    def for_outputs_only(self) -> dict[Node, None]:
        """The pointwise nodes for which no message and no carry waits, in order."""
        awaited = set(_in_order([*self.updates.values(), *self.of_kind(Reduce, Product)]))
        return {node: None for node in self.of_kind(Pointwise) if node not in awaited}

    def of_kind(self, *kinds: type[T]) -> list[T]:
        return [node for node in self.nodes if isinstance(node, kinds)]

    def __repr__(self) -> str:
        """A digest that is the same in every process."""
        numbers = {node: number for number, node in enumerate(self.nodes)}
        fields = [[type(n).__name__, *(getattr(n, f.name) for f in dataclasses.fields(n))] for n in self.nodes]
        plain = lambda a: numbers[a] if isinstance(a, Node) else a.tobytes() if isinstance(a, np.ndarray) else a
        facts = jax.tree.map(plain, [self.width, fields, list(self.updates.items()), self.stores, self.outputs])
        return f"Program({hashlib.sha256(repr(facts).encode()).hexdigest()})"


def _in_order(roots: Iterable[Node]) -> list[Node]:
    done: dict[Node, None] = {}
    stack = list(roots)[::-1]
    while stack:
        waiting = [operand for operand in stack[-1].operands if operand not in done]
        if waiting:
            stack += waiting[::-1]
        else:
            done[stack.pop()] = None
    return list(done)


def members(segments: np.ndarray, wanted: np.ndarray) -> np.ndarray:
    """For each of `wanted`, the places in `segments` that equal it: `[most of them, len(wanted)]`, padded with -1."""
    order = np.argsort(segments, kind="stable")
    start, end = (np.searchsorted(segments[order], wanted, side) for side in ("left", "right"))
    count = np.where(wanted >= 0, end - start, 0)
    term = np.arange(count.max())[:, None]
    return np.where(term < count, order[np.minimum(start + term, len(order) - 1)], -1)
