"""Sizes the stages in which a program's units meet, and arranges their weights. `kernels/stages.cuh` runs them."""

import dataclasses
import functools
import math
from collections.abc import Hashable, Sequence
from typing import NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import Array

from jax_cudnn._cuda import ceil_div, pad
from jax_cudnn._cuda.team import BAND, CHUNK_BYTES, FRAGMENT_BYTES, FRAGMENT_REGISTERS, THREADS, WARPS, Link
from jax_cudnn._scan.program import Node, Product, Program, Reduce, members

_MASK_REGISTERS = 5  # For each chunk of a product with heads: its mask, and its number.


class Team(NamedTuple):
    """`Shape`, in kernels/sweep.cuh: the blocks that serve some rows, and how they trade messages."""

    width: int
    units: int
    rows: int
    link: Link

    @property
    def blocks(self) -> int:
        return ceil_div(self.width, self.units)

    def padded(self, by_unit: np.ndarray) -> np.ndarray:
        """Extends the last axis with -1, to whole blocks."""
        extra = self.blocks * self.units - self.width
        return np.pad(by_unit, [(0, 0)] * (by_unit.ndim - 1) + [(0, extra)], constant_values=-1)


@dataclasses.dataclass(frozen=True, eq=False)
class Stage:
    """One message in each step, from which `nodes` get their values."""

    team: Team
    nodes: Sequence[Node]

    @property
    def registers(self) -> int:
        """That a thread spends on weights."""
        return 0

    @property
    def level(self) -> int:
        return self.nodes[0].level

    @property
    def part_bytes(self) -> int:
        """What one block sends to another."""
        raise NotImplementedError

    @property
    def shared_bytes(self) -> int:
        """Of its `Memory`."""
        raise NotImplementedError

    @property
    def receivers(self) -> int:
        """How many different messages there are."""
        return 1

    def _inbox_bytes(self, capacity: int) -> int:
        return capacity * (2 if self.team.link == "Cluster" else 1)


class Slot(NamedTuple):
    """A value in a `Reduction`'s message: the totals of each `lanes` neighbouring units.

    They lie `stride` words apart, from word `first` of a part on.
    """

    operand: Node
    combine: str
    segments: np.ndarray
    lanes: int
    first: int
    stride: int


class Reduction(Stage):
    """All the reductions and moves of one level."""

    nodes: Sequence[Reduce]

    @functools.cached_property
    def slots(self) -> dict[Reduce, Slot]:
        """Nodes that differ only in what they want have the same one. Like sums lie side by side, for wide loads."""
        key = lambda node: (node.operands[0], node.combine, node.segments.tobytes())
        neighbours: dict[Hashable, list[Reduce]] = {}
        for name, node in {key(node): node for node in self.nodes}.items():
            lanes = self._lanes(self.team.padded(node.segments))
            neighbours.setdefault(lanes if lanes >= 8 else name, []).append(node)
        distinct: dict[tuple, Slot] = {}
        for nodes in neighbours.values():
            start = sum(map(self._words, distinct.values()))
            for first, node in enumerate(nodes, start):
                segments = self.team.padded(node.segments)
                distinct[key(node)] = Slot(
                    node.operands[0], node.combine, segments, self._lanes(segments), first, len(nodes)
                )
        return {node: distinct[key(node)] for node in self.nodes}

    def _lanes(self, segments: np.ndarray) -> int:
        """The longest aligned runs of units that each lie within one segment, so that shuffles can combine them."""

        def is_even(lanes: int) -> bool:
            runs = segments.reshape(-1, lanes)
            return bool(((runs < 0) | (runs == runs.max(1, keepdims=True))).all())

        return next(lanes for lanes in (32, 16, 8, 4, 2, 1) if lanes <= self.team.units and is_even(lanes))

    def _words(self, slot: Slot) -> int:
        return self.team.rows * self.team.units // slot.lanes

    def terms(self, node: Reduce) -> np.ndarray:
        """The words of the message that each unit of the first row combines: `[terms, width]`, padded with -1."""
        slot = self.slots[node]
        totals = members(slot.segments.reshape(-1, slot.lanes).max(1), node.wanted)
        block, within = np.divmod(totals, self.team.units // slot.lanes)
        return np.where(totals >= 0, block * self.part_bytes // 4 + slot.first + within * slot.stride, -1)

    @functools.cached_property
    def part_bytes(self) -> int:
        return 16 * ceil_div(sum({slot.first: self._words(slot) for slot in self.slots.values()}.values()), 4)

    @property
    def shared_bytes(self) -> int:
        return self._inbox_bytes(self.team.blocks * self.part_bytes) + 2 * self.part_bytes


@dataclasses.dataclass(frozen=True, eq=False)
class Multiplication(Stage):
    """Products of the same factors. `in_registers` is the share of their weights that is not in shared memory."""

    nodes: Sequence[Product]
    in_registers: float = 1

    @property
    def rounds(self) -> int:
        """How many products a block makes in a step: one for each of its heads."""
        return 1

    @property
    def fragments(self) -> int:
        """A warp's weights, in each round."""
        raise NotImplementedError

    @property
    def held(self) -> int:
        """Of those, in registers."""
        return int(self.fragments * self.in_registers)

    @property
    def registers(self) -> int:
        return self.rounds * self.held * FRAGMENT_REGISTERS

    @property
    def weight_bytes(self) -> int:
        """In shared memory."""
        return self.rounds * max((self.fragments - self.held) * THREADS * FRAGMENT_BYTES, 16)

    @property
    def is_split(self) -> bool:
        return self.nodes[0].is_split

    @property
    def dtype(self) -> np.dtype:
        return self.nodes[0].factor_dtype

    @property
    def factors(self) -> Sequence[Node]:
        return self.nodes[0].operands

    @property
    def heads(self) -> np.ndarray:
        """Of each unit's factors: `[factors, units]`."""
        return self.team.padded(self.nodes[0].heads)

    @property
    def sizes(self) -> dict[str, int]:
        """The fields of its `GatherSizes` or `ScatterSizes`, in order."""
        return {"factors": len(self.factors), "results": len(self.nodes), "held": self.held}

    def weights(self, matrices: Sequence[Array]) -> list[Array]:
        """The arrays that the kernel's stage takes, from the program's matrices `[G, width, width]`."""
        raise NotImplementedError

    def _joined(self, matrices: Sequence[Array]) -> Array:
        """One matrix `[G, outputs, depth]`, in which a unit's results lie side by side, and so do its factors."""
        each = jnp.stack([jnp.stack([matrices[number] for number in node.matrices], 2) for node in self.nodes], -1)
        units = self.team.blocks * self.team.units
        padded = pad(each, {1: units, 3: units})
        return padded.reshape(len(each), units * len(self.factors), -1).swapaxes(1, 2)


class GatherProduct(Multiplication):
    """Each block has the weights of its own results."""

    @functools.cached_property
    def _heads_of_blocks(self) -> list[np.ndarray]:
        wanted = self.team.padded(self.nodes[0].wanted).reshape(self.team.blocks, -1)
        return [np.unique(own[own >= 0]) for own in wanted]

    @property
    def has_heads(self) -> bool:
        return self.nodes[0].head_count > 1

    @property
    def rounds(self) -> int:
        return max(map(len, self._heads_of_blocks))

    def round_of_units(self) -> np.ndarray:
        """`[width]`, with -1 for a unit that has no result."""
        wanted = self.nodes[0].wanted
        found = [np.searchsorted(self._heads_of_blocks[u // self.team.units], head) for u, head in enumerate(wanted)]
        return np.where(wanted >= 0, found, -1) if self.has_heads else np.zeros_like(wanted)

    @property
    def bands(self) -> int:
        """Of a block."""
        return ceil_div(self.team.units * len(self.nodes), BAND)

    @property
    def slices(self) -> int:
        """Into which the warps divide the depth."""
        return WARPS // math.gcd(self.bands, 4)

    @functools.cached_property
    def _heads_in_chunks(self) -> np.ndarray:
        """The head of each factor in a row's message: `[chunks, elements]`."""
        elements, heads = CHUNK_BYTES // self.dtype.itemsize, self.heads.T.ravel()
        return np.pad(heads, (0, -len(heads) % elements), constant_values=-1).reshape(-1, elements)

    @functools.cached_property
    def _chunks_of_heads(self) -> list[np.ndarray]:
        """Without heads, the kernel has no list, and reads from the first chunk on."""
        if not self.has_heads:
            return [np.arange(np.flatnonzero(self._heads_in_chunks.max(1) >= 0)[-1] + 1)]
        return [np.flatnonzero((self._heads_in_chunks == h).any(1)) for h in range(self.nodes[0].head_count)]

    @property
    def chunks(self) -> int:
        """Of a warp, in each round."""
        return ceil_div(max(1, *map(len, self._chunks_of_heads)), self.slices)

    @property
    def fragments(self) -> int:
        return self.bands * self.slices // WARPS * self.chunks

    @property
    def registers(self) -> int:
        return super().registers + self.has_heads * self.rounds * self.chunks * _MASK_REGISTERS

    @property
    def part_bytes(self) -> int:
        return self.team.rows * self.team.units * len(self.factors) * self.dtype.itemsize

    @property
    def shared_bytes(self) -> int:
        sums = self.rounds * self.slices * self.team.rows * self._pitch * 4
        return self._inbox_bytes(self._capacity) + 2 * self.part_bytes + sums + self.weight_bytes

    @property
    def _capacity(self) -> int:
        return max(len(self._heads_in_chunks), self.slices * self.chunks) * CHUNK_BYTES * self.team.rows

    @property
    def _pitch(self) -> int:
        return BAND * self.bands + 4  # The padding spares bank conflicts.

    @property
    def sizes(self) -> dict[str, int]:
        product = {"bands": self.bands, "slices": self.slices, "chunks": self.chunks, "rounds": self.rounds}
        return super().sizes | product | {"capacity": self._capacity, "pitch": self._pitch, "has_heads": self.has_heads}

    def weights(self, matrices: Sequence[Array]) -> list[Array]:
        joined, (whole, elements) = self._joined(matrices), self._heads_in_chunks.shape
        groups, blocks, chunks = len(joined), self.team.blocks, self.slices * self.chunks
        by_block = joined.reshape(groups, blocks, -1, joined.shape[-1])
        by_block = pad(by_block, {2: BAND * self.bands, 3: max(whole, chunks) * elements})
        if not self.has_heads:
            return [by_block[..., : chunks * elements]]

        lists = np.zeros((blocks, self.rounds, chunks), np.int32)
        masks = np.zeros((*lists.shape, elements), bool)
        for block, heads in enumerate(self._heads_of_blocks):
            for number, head in enumerate(heads):
                own = self._chunks_of_heads[head]
                lists[block, number, : len(own)], masks[block, number, : len(own)] = (
                    own,
                    self._heads_in_chunks[own] == head,
                )
        in_chunks = by_block.reshape(*by_block.shape[:3], -1, elements).transpose(0, 1, 3, 2, 4)
        listed = in_chunks[:, np.arange(blocks)[:, None, None], lists]  # [G, blocks, rounds, chunks, outputs, elements]
        kept = jnp.where(masks[None, :, :, :, None], listed, 0).swapaxes(3, 4)
        return [kept, jnp.asarray(lists), jnp.asarray((-masks.astype(f"i{self.dtype.itemsize}")).view(np.int32))]


class ScatterProduct(Multiplication):
    """Each block has the weights of its own factors."""

    @functools.cached_property
    def span(self) -> int:
        """The blocks of one head, which trade only with each other."""
        return self.team.blocks // self.nodes[0].head_count

    @property
    def chunks(self) -> int:
        return ceil_div(self.team.units * len(self.factors) * self.dtype.itemsize, CHUNK_BYTES)

    @property
    def bands(self) -> int:
        """Of a warp."""
        return ceil_div(self.span * self.team.units * len(self.nodes), BAND * WARPS)

    @property
    def fragments(self) -> int:
        return self.bands * self.chunks

    @property
    def receivers(self) -> int:
        return self.team.blocks

    @property
    def part_bytes(self) -> int:
        return self.team.rows * self.team.units * len(self.nodes) * 4

    @property
    def shared_bytes(self) -> int:
        factors = 2 * self.chunks * CHUNK_BYTES * self.team.rows
        return self._inbox_bytes(self.span * self.part_bytes) + factors + self.weight_bytes

    @property
    def sizes(self) -> dict[str, int]:
        return super().sizes | {"bands": self.bands, "chunks": self.chunks, "span": self.span}

    def weights(self, matrices: Sequence[Array]) -> list[Array]:
        joined = self._joined(matrices)
        heads, outputs = self.team.blocks // self.span, self.span * self.team.units * len(self.nodes)
        by_heads = joined.reshape(len(joined), heads, outputs, heads, self.span, -1)
        own = jnp.concatenate([by_heads[:, head, :, head] for head in range(heads)], 2)
        by_block = own.swapaxes(1, 2)
        return [pad(by_block, {2: BAND * WARPS * self.bands, 3: self.chunks * CHUNK_BYTES // self.dtype.itemsize})]


def of(program: Program, team: Team) -> list[Stage]:
    """A program's stages, by level."""
    alike: dict[tuple, list[Node]] = {}
    for node in program.of_kind(Reduce, Product):
        if isinstance(node, Product):
            wanted = node.wanted.tobytes() if node.head_count > 1 else None
            key = node.operands, node.factor_dtype, node.is_split, node.heads.tobytes(), wanted
            alike.setdefault(key, []).append(node)
        else:
            alike.setdefault((node.level,), []).append(node)
    return sorted((_kind(team, nodes)(team, nodes) for nodes in alike.values()), key=lambda stage: stage.level)


def _kind(team: Team, nodes: Sequence[Node]) -> type[Stage]:
    if not isinstance(first := nodes[0], Product):
        return Reduction
    # Terms travel as float32. Narrow factors are all in the first few blocks, where gathering needs fewer weights.
    sends_less = len(nodes) * 4 <= len(first.operands) * first.factor_dtype.itemsize
    is_wide = (first.heads[:, first.heads.shape[1] // 2 :] >= 0).any()
    return ScatterProduct if sends_less and is_wide and _has_blocks_for_each_head(team, first) else GatherProduct


def _has_blocks_for_each_head(team: Team, product: Product) -> bool:
    """Whether the heads' factors and results lie in order, in equal runs of whole blocks."""
    span, left_over = divmod(team.blocks, product.head_count)
    if left_over:
        return False
    head_of_unit = np.arange(team.width) // (span * team.units)
    return all(((heads < 0) | (heads == head_of_unit)).all() for heads in (product.heads, product.wanted))
