"""Decides which unit holds each element of a row. Any layout is right; a good one needs few messages.

Elements that meet in a pointwise operation should share a unit, as an LSTM's four gates and its cell state do,
however the step slices them out of a product.
"""

from typing import NamedTuple

import numpy as np
from scipy import sparse

from jax_cudnn._scan import moves, pointwise
from jax_cudnn._scan.cycles import Cycle
from jax_cudnn._scan.jaxprs import Atom, reads
from jax_cudnn._scan.rows import Rows

_WIDEST_WITH_PRODUCTS, _WIDEST_CLUSTER = 1024, 4096  # In units. Past that, each unit holds several elements.


class Layout(NamedTuple):
    """Where a cycle's variables lie.

    Attributes:
      units: The unit of each element of each variable.
      held: Variables that only their own units compute, and send to the others. Any other is computed where it is read.
    """

    width: int
    units: dict[Atom, np.ndarray]
    held: tuple[Atom, ...] = ()

    def pieces(self, var: Atom) -> np.ndarray:
        """A variable's elements as `[pieces, width]`, with -1 where a unit has no more."""
        units = self.units[var]
        order = np.argsort(units, kind="stable")
        piece = np.arange(len(units)) - np.searchsorted(units[order], units[order])
        table = np.full((piece.max() + 1, self.width), -1)
        table[piece, units[order]] = order
        return table

    def thickness(self) -> int:
        """The most pieces that a variable has."""
        return max(int(np.bincount(units).max()) for units in self.units.values())


def candidates(cycle: Cycle, rows: Rows) -> list[Layout]:
    """Layouts that are worth comparing. The first computes nothing twice, and the others trade fewer messages."""
    carries = [carry.old for carry in cycle.carries]
    order = [*carries, *(var for eqn in cycle.eqns for var in eqn.outvars if var in cycle)]
    together = _number_within_variables(_components(cycle, rows, order))
    apart = {var: np.arange(rows.values[var].size) for var in order}
    widest = lambda units, among: int(max(units[var].max() for var in among)) + 1
    # A shift would double the work before it, and a running sum has many.
    readers = reads(cycle.eqns)
    choices = [Layout(widest(apart, carries), apart, tuple(var for var in order[len(carries) :] if readers[var] > 1))]
    choices += [Layout(widest(together, among), together) for among in (order, carries)]
    if widest(together, carries) < widest(apart, carries):  # Elements that shift along a row all meet in the end.
        choices.append(Layout(widest(apart, carries), apart))

    has_products = any(eqn.primitive.name == "dot_general" for eqn in cycle.eqns)
    layouts: dict[tuple, Layout] = {}
    is_wide = widest(together, carries) > _WIDEST_WITH_PRODUCTS  # Folding would pad its weights to a multiple of that.
    for width, units, held in choices:
        limits = [_WIDEST_WITH_PRODUCTS, *[width] * is_wide] if has_products else [_WIDEST_CLUSTER, width]
        for limited in [min(width, limit) for limit in limits]:
            layouts[id(units), limited, held] = Layout(limited, {var: units[var] % limited for var in order}, held)
    return list(layouts.values())


def _components(cycle: Cycle, rows: Rows, order: list[Atom]) -> dict[Atom, np.ndarray]:
    """A label for each element, which those that meet share. A broadcast joins nothing."""
    ends = np.cumsum([rows.values[var].size for var in order])
    numbers = dict(zip(order, np.split(np.arange(ends[-1]), ends[:-1])))
    edges = [(numbers[old], numbers[new]) for old, new in cycle.carries]
    for eqn in cycle.eqns:
        if eqn.primitive.name in moves.RULES or pointwise.describe(eqn):
            for result in filter(cycle.__contains__, eqn.outvars):
                for operand, origin in rows.values[result].origins(eqn):
                    read = origin[origin >= 0]
                    if operand.atom in cycle and np.bincount(read, minlength=1).max() == 1:
                        edges.append((numbers[result][origin >= 0], numbers[operand.atom][read]))
    pairs = np.hstack([np.stack(edge) for edge in edges])
    graph = sparse.coo_array((np.ones(pairs.shape[1], bool), pairs), shape=(ends[-1], ends[-1]))
    labels = sparse.csgraph.connected_components(graph, directed=False)[1]
    return {var: labels[numbers[var]] for var in order}


def _number_within_variables(labels: dict[Atom, np.ndarray]) -> dict[Atom, np.ndarray]:
    """The first variable that has some components numbers them from 0, so those of different kinds overlay."""
    numbers = np.full(max(each.max() for each in labels.values()) + 1, -1)
    for each in labels.values():
        fresh, first = np.unique(each[numbers[each] < 0], return_index=True)
        numbers[fresh[np.argsort(first)]] = np.arange(len(fresh))
    return {var: numbers[each] for var, each in labels.items()}
