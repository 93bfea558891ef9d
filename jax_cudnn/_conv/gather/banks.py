"""Orders a tile's rows and terms, and pads its patches, so that a warp's accesses meet few bank conflicts."""

import enum
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from jax_cudnn._conv.gather.contraction import Index, Role, indices_of
from jax_cudnn._conv.gather.patches import PIECE_BYTES, Patch
from jax_cudnn._conv.gather.tiling import Block
from jax_cudnn._cuda import ceil_div

_BANK_BYTES = 128  # Of all banks together.
_SAMPLE = 48  # The rows and terms that are looked at.


class Runs(enum.StrEnum):
    """`Runs`, in the kernel."""

    NONE = "kNone"
    OF_TERMS = "kOfTerms"
    OF_ROWS = "kOfRows"
    SWIZZLED = "kSwizzled"


class Placed(NamedTuple):
    """A patch in shared memory. The right factor's `rows` and the result's `terms` are the columns."""

    patch: Patch
    pitches: list[int]
    size: int
    rows: np.ndarray
    terms: np.ndarray
    runs: Runs
    cycles: float  # To move a fragment.


def place_all(block: Block, left: Patch, right: Patch, result: Patch) -> tuple[Placed, Placed, Placed]:
    """Rows and columns go in the order of their factor's memory. The terms go in that of either."""
    rows, columns = _order(left, Role.ROW), _order(right, Role.COLUMN)
    scattered = _place(result, rows, columns)
    if block.is_wgmma:
        terms = _order(right, Role.TERM)
        return _place(left, rows, terms), _swizzle(right, columns, terms, block.columns), scattered
    orders = dict.fromkeys(_order(factor, Role.TERM) for factor in (right, left))
    pairs = ((_place(left, rows, terms), _place(right, columns, terms)) for terms in orders)
    cost = lambda placed: placed.cycles + 4 * (placed.runs == Runs.NONE)  # Without runs it takes more instructions too.
    return *min(pairs, key=lambda pair: block.down * cost(pair[0]) + block.across * cost(pair[1])), scattered


def _order(patch: Patch, role: Role) -> tuple[Index, ...]:
    return tuple(index for index in indices_of(patch.view) if index.role == role)


def _place(patch: Patch, rows: Sequence[Index], terms: Sequence[Index]) -> Placed:
    """Tries each padding of each stack in turn."""

    def with_paddings(paddings: list[int]) -> Placed:
        pitches, size = patch.pitches(paddings)
        offsets = patch.offsets(rows, pitches), patch.offsets(terms, pitches)
        runs = _runs(patch, *offsets)
        cycles = _cycles(patch, runs, *offsets) if size <= patch.room else np.inf
        return Placed(patch, pitches, int(size), *offsets, runs, cycles)

    paddings = [0] * len(patch.stacks)
    best = with_paddings(paddings)
    for level in [level for level, stack in enumerate(patch.stacks) if stack.height > 1]:
        for padding in range(1, _BANK_BYTES // PIECE_BYTES):
            trial = [*paddings[:level], padding, *paddings[level + 1 :]]
            if (placed := with_paddings(trial)).cycles < 0.97 * best.cycles:
                paddings, best = trial, placed
    return best


def _swizzle(patch: Patch, columns: Sequence[Index], terms: Sequence[Index], width: int) -> Placed:
    """For wgmma, with so many columns."""
    pitches, size = patch.swizzled_pitches(width)
    offsets = patch.offsets(columns, pitches), patch.offsets(terms, pitches)
    return Placed(patch, pitches, int(size), *offsets, Runs.SWIZZLED, 0)


def _runs(patch: Patch, rows: np.ndarray, terms: np.ndarray) -> Runs:
    run = np.arange(0, PIECE_BYTES, patch.itemsize)
    is_in_runs = lambda a: len(a) % len(run) == 0 and (a.reshape(-1, len(run)) - run == a[:: len(run), None]).all()
    is_aligned = lambda *arrays: not any((a % PIECE_BYTES).any() for a in arrays)
    if patch.is_result or patch.misalignment:
        return Runs.NONE
    if is_in_runs(terms) and is_aligned(rows, terms[:: len(run)]):
        return Runs.OF_TERMS
    if patch.itemsize == 2 and is_in_runs(rows) and is_aligned(terms, rows[:: len(run)]):
        return Runs.OF_ROWS
    return Runs.NONE


def _cycles(patch: Patch, runs: Runs, rows: np.ndarray, terms: np.ndarray) -> float:
    """ldmatrix reads 8 runs at a time. Otherwise a warp's lanes take 8 rows by 4 terms."""
    if runs != Runs.NONE:
        return 4 * _conflicts(_in_groups(rows if runs == Runs.OF_TERMS else terms, 8), PIECE_BYTES)
    per_lane = 2 if patch.is_result else 4 // patch.itemsize
    lanes = _in_groups(rows, 8)[:, None, :, None] + _in_groups(terms[::per_lane], 4)[:, None]
    return 4 * per_lane * _conflicts(lanes.reshape(-1, 32), 4)


def _in_groups(offsets: np.ndarray, size: int) -> np.ndarray:
    sample = offsets[:_SAMPLE]
    return np.resize(sample, (ceil_div(len(sample), size), size))


def _conflicts(accesses: np.ndarray, width: int) -> float:
    """The mean number of turns that each row of addresses takes."""
    words, banks = np.sort(accesses // width), _BANK_BYTES // width
    is_new = np.diff(words, prepend=-1) > 0
    slots = np.arange(len(words))[:, None] * banks + words % banks
    return np.bincount(slots[is_new], minlength=len(words) * banks).reshape(-1, banks).max(1).mean()
