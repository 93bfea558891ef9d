"""Finds sums that wait for an earlier one only to be scaled by it, as in a layer normalization's gradient.

In `sum(factor * terms)`, the terms can travel with the earlier sum's message, which saves the step a message.
"""

from typing import NamedTuple

import numpy as np

from jax_cudnn._scan.program import Constant, Load, Node, Pointwise, Reduce

_NEGATES = {"add": (False, False), "sub": (False, True), "neg": (True,)}  # For each operand.
_MOST_TERMS = 64


class Term(NamedTuple):
    """`factor * rest`, or its negative."""

    factor: Node
    rest: Node
    is_negated: bool = False


def with_one_factor(summand: Node, segments: np.ndarray, wanted: np.ndarray) -> list[Term] | None:
    """A unit's terms, if their one factor is the same throughout each segment and is known later than their rests."""
    if summand.dtype.kind in "biu" or not ((wanted < 0) | (wanted == segments)).all():
        return None
    terms = _terms(summand, summand.level)
    if not terms or any(term.factor is not terms[0].factor for term in terms):
        return None
    return terms if _is_uniform(terms[0].factor, segments) else None


def _terms(node: Node, level: int, depth: int = _MOST_TERMS) -> list[Term] | None:
    if not isinstance(node, Pointwise) or not depth:
        return None
    if node.name == "mul":
        rest, factor = sorted(node.operands, key=lambda operand: operand.level)
        return [Term(factor, rest)] if rest.level < level == factor.level else None
    terms: list[Term] = []
    for operand, negates in zip(node.operands, _NEGATES.get(node.name, ())):
        if not (own := _terms(operand, level, depth - 1)) or len(terms) > _MOST_TERMS:
            return None
        terms += [term._replace(is_negated=term.is_negated != negates) for term in own]
    return terms


def _is_uniform(factor: Node, segments: np.ndarray) -> bool:
    """Whether all units of a segment have the same value."""
    inside = segments >= 0
    follows = lambda index: len(set(zip(segments[inside], index[inside]))) == len(set(segments[inside]))
    seen, unread = set(), [factor]
    while unread:
        if (node := unread.pop()) in seen:
            continue
        seen.add(node)
        match node:
            case Pointwise():
                unread += node.operands
            case Constant() if not node.value.ndim:
                pass
            case Load(index=index) | Reduce(wanted=index) if follows(index):
                pass
            case _:
                return False
    return True
