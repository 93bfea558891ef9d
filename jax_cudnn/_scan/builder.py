"""Turns a cycle's equations into a `Program`.

A value is asked for by an `index [width]`: the element of one row that each unit needs. Reshapes, slices and joins only
rewrite that index, so no cell is ever matched as a pattern. What lies outside the cycle is loaded.
"""

import functools
import math
from collections.abc import Callable, Hashable, Iterable, Sequence
from typing import NamedTuple, cast

import jax.numpy as jnp
import numpy as np
from jax.typing import DTypeLike

from jax_cudnn._core import numerics
from jax_cudnn._scan import factoring, moves, pointwise
from jax_cudnn._scan.cycles import Cycle
from jax_cudnn._scan.jaxprs import Atom, Equation, Unfusable, is_variable, value_of
from jax_cudnn._scan.layout import Layout
from jax_cudnn._scan.products import Factor
from jax_cudnn._scan.program import (
    Carried,
    Constant,
    Fixed,
    Node,
    Output,
    Pointwise,
    Product,
    Program,
    Reduce,
    Store,
    Stream,
)
from jax_cudnn._scan.rows import Rows, Value
from jax_cudnn._scan.step import Step

MAX_SIZE = 4000  # Operations of a unit in a step.
_MOST_TOTALS = 24  # Of a unit. Each takes a register, and may take a stream.
_BOOL = np.dtype(bool)

Piece = tuple[np.ndarray, Node]  # An index, and the node that has those elements.


class Matrix(NamedTuple):
    """How to cut a `Product`'s matrix out of a weight, which is first arranged as `[batched * summed, free]`."""

    weight: Value
    factor: Factor
    depth: np.ndarray  # [width] along the first of those axes
    columns: np.ndarray  # [width] along the second
    heads: np.ndarray
    wanted: np.ndarray
    dtype: np.dtype


def _factor_dtype(eqn: Equation) -> np.dtype:
    left, right = (atom.aval.dtype for atom in eqn.invars)
    return left if left == right else max(pointwise.wide(left), pointwise.wide(right))


class Builder:
    """Builds the carries' program at once. `store` and `accumulate` add outputs to it.

    `fixed`, `streams`, `matrices` and `stored` say what the program's arrays are. It gives up on the carries once their
    `size` would pass `limit`.
    """

    def __init__(self, step: Step, cycle: Cycle, rows: Rows, layout: Layout, limit: int) -> None:
        self.step, self.cycle, self.rows, self._layout, self._limit = step, cycle, rows, layout, limit
        self.fixed: list[Value] = []
        self.streams: list[Value] = []
        self.matrices: list[Matrix] = []
        self.stored: list[Value] = []
        self._values = dict(rows.values)  # Also of the variables that `extend` adds.
        self._known: dict[Value, list[Piece]] = {}
        self._nodes: dict[Hashable, Node] = {}
        self._stores: list[Store] = []
        self._outputs: list[Output] = []
        self._held: dict[Atom, list[Piece]] = {}  # What other units get by a message.
        for number, (old, _) in enumerate(cycle.carries):
            self._held[old] = [(at, self._node(Carried, old.aval.dtype, (), number, at)) for at in layout.pieces(old)]
            self._known[rows.values[old]] = list(self._held[old])
        for var in layout.held:
            self._held[var] = [(at, self._get(rows.values[var], at)) for at in layout.pieces(var)]
        self._updates = {
            cast(Carried, node): self._get(rows.values[new], at)
            for old, new in cycle.carries
            for at, node in self._held[old]
        }
        self._limit = MAX_SIZE

    @property
    def size(self) -> int:
        """A unit's operations in a step, where each matrix of a product counts as one."""
        return len(self._nodes) + len(self.matrices)

    def program(self) -> Program:
        return Program(self._layout.width, self._updates, tuple(self._stores), tuple(self._outputs))

    def has(self, var: Atom) -> bool:
        """Whether the program computes all of a variable."""
        known = [index for index, _ in self._known.get(self._values[var], ())] if var in self._values else []
        return bool(known) and len(np.union1d(known, [-1])) - 1 == self._values[var].size

    def extend(self, var: Atom, depth: int = 8, may_load: bool = False) -> bool:
        """Computes a variable outside the cycle too, if it takes only a few pointwise operations. Says if it has it.

        With `may_load`, the last of them may also read the loop's inputs.
        """
        if var in self._values or not depth:
            return self.has(var)
        eqn = self.step.source.get(var)
        if eqn is None or not pointwise.describe(eqn):
            return False
        varying = [atom for atom in eqn.invars if self.step.varies(atom)]
        own = [atom for atom in varying if atom in self.step.serial or not may_load]
        is_held = lambda atom: atom.aval.shape == var.aval.shape and self.extend(atom, depth - 1)
        if not (own and all(map(is_held, own)) and len({self._values[atom].axes for atom in own}) == 1):
            return False
        if not all(pointwise.is_native(atom.aval.dtype) for atom in (var, *eqn.invars)):
            return False
        model = self._values[own[0]]
        self._values[var] = Value(var, model.axes)
        for index, _ in self._cover(model):
            self._get(self._values[var], index)
        return True

    def store(self, var: Atom) -> None:
        """Has the program write a variable that it `has`."""
        self._output(var, Output(self._values[var].size, var.aval.dtype, is_total=False))

    def accumulate(self, var: Atom) -> bool:
        """Has the program sum a variable over all steps, if it can do so cheaply."""
        totals = [self.stored[store.array].atom for store in self._stores if self._outputs[store.array].is_total]
        if var in totals or not (jnp.issubdtype(var.aval.dtype, jnp.floating) and self.extend(var, may_load=True)):
            return var in totals
        if len(totals) + len(self._cover(self._values[var])) > _MOST_TOTALS:
            return False
        self._output(var, Output(self._values[var].size, pointwise.wide(var.aval.dtype), is_total=True))
        return True

    def _output(self, var: Atom, output: Output) -> None:
        self._stores += [Store(len(self.stored), index, node) for index, node in self._cover(self._values[var])]
        self.stored.append(self._values[var])
        self._outputs.append(output)

    def _cover(self, value: Value) -> list[Piece]:
        """Nodes that hold each element once."""
        indices, nodes = zip(*self._known[value])
        elements, first = np.unique(indices, return_index=True)
        table = np.full(np.shape(indices), -1)
        table.flat[first] = elements
        return [(index, node) for index, node in zip(table, nodes) if index.max() >= 0]

    def _node(self, kind: Callable[..., Node], dtype: DTypeLike, operands: Iterable[Node], *fields: object) -> Node:
        """Equal nodes are made once."""
        operands = tuple(operands)
        key = kind, dtype, operands, *((f.shape, f.tobytes()) if isinstance(f, np.ndarray) else f for f in fields)
        if self.size >= self._limit:
            raise Unfusable(f"a unit would take more than {self._limit} operations in each step")
        return self._nodes.setdefault(key, kind(np.dtype(dtype), operands, *fields))

    def _constant(self, value: object, dtype: DTypeLike) -> Node:
        return self._node(Constant, dtype, (), np.asarray(value).astype(dtype).astype(pointwise.wide(dtype)))

    def _apply(self, name: str, *operands: Node) -> Node:
        return self._node(Pointwise, operands[-1].dtype, operands, name, None)

    def _merge(self, parts: Sequence[tuple[np.ndarray, Node]]) -> Node:
        """Takes each node at the units where its mask is true."""
        merged = parts[0][1]
        for mask, node in parts[1:]:
            merged = self._apply("select_n", self._constant(mask, _BOOL), merged, node)
        return merged

    def _get(self, value: Value, index: np.ndarray) -> Node:
        if not is_variable(value.atom):
            return self._constant(value_of(value.atom, {}), value.atom.aval.dtype)
        known, needed = self._known.setdefault(value, []), index >= 0
        for held, node in known:
            if np.array_equal(held[needed], index[needed]):
                return node
        known.append((index, node := self._make(value, index)))
        return node

    def _make(self, value: Value, index: np.ndarray) -> Node:
        var, eqn = value.atom, self.step.source.get(value.atom)
        if var in self._held:
            return self._moved(self._held[var], index)
        if eqn and eqn.primitive.name in moves.RULES and (var in self._values or _is_view(value, eqn)):
            asked = [(operand, _take(origin, index)) for operand, origin in value.origins(eqn)]
            return self._merge([(at >= 0, self._get(operand, at)) for operand, at in asked if at.max() >= 0])
        if eqn is None or self._values.get(var) != value:
            kind, arrays = (Stream, self.streams) if self.step.varies(var) else (Fixed, self.fixed)
            arrays += [] if value in arrays else [value]
            return self._node(kind, var.aval.dtype, (), arrays.index(value), index)
        if eqn.primitive.name == "dot_general":
            return self._product(value, eqn, index)
        if eqn.primitive.name in pointwise.REDUCTIONS:
            return self._reduction(value, eqn, index)
        operands = [self._get(operand, _take(origin, index)) for operand, origin in value.origins(eqn)]
        return self._pointwise(eqn, var, operands)

    def _pointwise(self, eqn: Equation, result: Atom, operands: list[Node]) -> Node:
        described = pointwise.describe(eqn, eqn.outvars.index(result))
        assert described is not None
        name, option = described
        if name == "add":
            return self._add(*operands)
        if name == "select_n" and (len(operands) != 3 or operands[0].dtype != _BOOL):
            which, chosen, *others = operands
            for case, other in enumerate(others, 1):
                is_past = self._node(Pointwise, _BOOL, (which, self._constant(case, which.dtype)), "ge", None)
                chosen = self._apply("select_n", is_past, chosen, other)
            return chosen
        return self._node(Pointwise, result.aval.dtype, operands, name, option)

    def _moved(self, pieces: Sequence[Piece], index: np.ndarray) -> Node:
        """Elements of a variable, from the units that hold them."""
        asked = [(node, own, np.where(np.isin(index, own), index, -1)) for own, node in pieces]
        return self._merge([(at >= 0, self._reduce("max", node, own, at)) for node, own, at in asked if at.max() >= 0])

    def _reduction(self, value: Value, eqn: Equation, index: np.ndarray) -> Node:
        combine, (operand,) = pointwise.REDUCTIONS[eqn.primitive.name], value.operands(eqn)
        if operand.size == value.size:  # As in the gradient of a broadcast along an axis of 1. It needs no message.
            return self._get(operand, index)
        segment_of = np.broadcast_to(np.expand_dims(value.positions(), tuple(eqn.params["axes"])), operand.shape)
        alike: dict[bytes, tuple[np.ndarray, list[Node]]] = {}  # A unit first combines its own terms of one segment.
        for piece in self._layout.pieces(operand.atom):
            segments = _take(segment_of.ravel(), piece)
            if np.isin(segments, index[index >= 0]).any():
                alike.setdefault(segments.tobytes(), (segments, []))[1].append(self._get(operand, piece))
        fold = functools.partial(functools.reduce, functools.partial(self._apply, combine))
        return fold([self._reduce(combine, fold(nodes), segments, index) for segments, nodes in alike.values()])

    def _reduce(self, combine: str, node: Node, segments: np.ndarray, wanted: np.ndarray) -> Node:
        needed = wanted >= 0
        is_own = needed & (segments == wanted)
        terms = np.bincount(segments[segments >= 0], minlength=wanted.max() + 1)[wanted]
        if not np.array_equal(terms[needed], is_own[needed]):
            if combine == "add" and (scaled := factoring.with_one_factor(node, segments, wanted)):
                return self._scaled_sum(scaled, segments, wanted)
            return self._node(Reduce, node.dtype, (node,), combine, segments, wanted)
        nothing = self._constant(pointwise.identity(combine, pointwise.wide(node.dtype)), node.dtype)
        return node if is_own[needed].all() else self._merge([(~is_own, nothing), (is_own, node)])

    def _scaled_sum(self, terms: Sequence[factoring.Term], segments: np.ndarray, wanted: np.ndarray) -> Node:
        """A second sum serves an infinite factor, which gives NaN unless all terms have one sign."""
        factor, add = terms[0].factor, functools.partial(self._apply, "add")
        rests = [self._apply("neg", term.rest) if term.is_negated else term.rest for term in terms]
        signs = [self._apply("mul", self._constant(np.inf, rest.dtype), rest) for rest in rests]
        sums = [self._reduce("add", functools.reduce(add, each), segments, wanted) for each in (signs, rests)]
        is_finite = self._node(Pointwise, _BOOL, (factor,), "is_finite", None)
        return self._apply("mul", factor, self._apply("select_n", is_finite, *sums))

    def _product(self, value: Value, eqn: Equation, index: np.ndarray) -> Node:
        """A head is one place along the moving factor's axes that are not summed."""
        side = int(eqn.invars[1] in self.cycle)
        operands, factors = value.operands(eqn), [Factor.of(eqn, each) for each in (0, 1)]
        moving, axes, dtype = operands[side], factors[side], _factor_dtype(eqn)
        size = lambda each, along: math.prod(operands[each].shape[axis] for axis in along)
        batches, heads, depth = size(side, axes.batched), size(side, axes.free), size(side, axes.summed)
        batch, *free = np.unravel_index(index.clip(0), (batches, *(size(s, factors[s].free) for s in (0, 1))))
        wanted = np.where(index >= 0, batch * heads + free[side], -1)
        arranged = np.argsort(moving.positions().transpose(axes.batched + axes.free + axes.summed).ravel())
        kinds = np.unique(wanted[wanted >= 0])
        number = lambda head: np.where(np.isin(head, kinds), np.searchsorted(kinds, head), -1)

        terms = []
        for piece in self._layout.pieces(moving.atom):
            head, at = np.divmod(arranged[piece], depth)
            own = number(np.where(piece >= 0, head, -1))
            if own.max() >= 0:
                cut = head // heads * depth + at, free[1 - side], own, number(wanted)
                terms.append((self._get(moving, piece), len(self.matrices), own))
                self.matrices.append(Matrix(operands[1 - side], factors[1 - side], *cut, dtype))
        nodes, matrices, owns = zip(*terms)
        is_split = dtype == jnp.float32 and not numerics.allows_tf32(eqn.params["precision"])
        fields = matrices, np.stack(owns), number(wanted), dtype, is_split
        return self._node(Product, value.atom.aval.dtype, nodes, *fields)

    def _add(self, a: Node, b: Node) -> Node:
        """Products that are added to each other become one, which needs one message."""
        (first, *rest), (second, *more) = _terms(a), _terms(b)
        if not (isinstance(first, Product) and isinstance(second, Product) and _can_join(first, second)):
            return self._apply("add", a, b)
        operands, matrices = first.operands + second.operands, first.matrices + second.matrices
        heads = np.concatenate([first.heads, second.heads])
        fields = matrices, heads, first.wanted, first.factor_dtype, first.is_split
        joined = self._node(Product, a.dtype, operands, *fields)
        return self._apply("add", joined, functools.reduce(self._add, rest + more)) if rest + more else joined


def _take(table: np.ndarray, index: np.ndarray) -> np.ndarray:
    return np.where(index >= 0, table[index], -1)


def _is_view(value: Value, eqn: Equation) -> bool:
    """Whether to load a move's operands in its place, which spares XLA a copy."""
    keeps_rows = lambda of: (
        not of.atom.aval.ndim or all((a is None) == (b is None) for a, b in zip(of.axes, value.axes))
    )
    operands, is_broadcast = value.operands(eqn), eqn.primitive.name == "broadcast_in_dim"
    return is_broadcast or all(keeps_rows(of) and of.size <= 16 * value.size for of in operands)


def _terms(node: Node) -> list[Node]:
    """A sum's two terms, with a product first if it has one; or the node alone."""
    is_sum = isinstance(node, Pointwise) and node.name == "add"
    return sorted(node.operands, key=lambda term: not isinstance(term, Product)) if is_sum else [node]


def _can_join(a: Product, b: Product) -> bool:
    kind = lambda product: (product.level, product.factor_dtype, product.is_split)
    return kind(a) == kind(b) and np.array_equal(a.wanted, b.wanted)
