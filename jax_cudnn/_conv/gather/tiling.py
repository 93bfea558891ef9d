"""How `kernels/gather.cuh` divides a contraction among blocks and warps, for one tiling or for many at once."""

import dataclasses
import functools
import math
from typing import NamedTuple

import numpy as np

from jax_cudnn import _cuda as cuda
from jax_cudnn._conv.costs import Numbers
from jax_cudnn._conv.gather.contraction import Contraction, Role
from jax_cudnn._conv.gather.patches import Patch, Tile
from jax_cudnn._cuda import ceil_div
from jax_cudnn._cuda.hopper import LINE_BYTES, SWIZZLE_BYTES

FRAGMENT = 16  # Rows or columns.
FRAGMENT_BYTES = 32  # Of terms.
MOST_THREADS = 256
STATIC_BYTES = 3 * 1024  # Of shared memory.


class Block(NamedTuple):
    """A warp's fragments, and the block's warps."""

    down: Numbers
    across: Numbers
    warps_down: Numbers
    warps_across: Numbers
    is_wgmma: Numbers

    @property
    def warps(self) -> Numbers:
        return self.warps_down * self.warps_across

    @property
    def threads(self) -> Numbers:
        return 32 * self.warps

    @property
    def rows(self) -> Numbers:
        return FRAGMENT * self.down * self.warps_down

    @property
    def columns(self) -> Numbers:
        return FRAGMENT * self.across * self.warps_across

    @property
    def alignment(self) -> Numbers:
        """Of its stages in shared memory."""
        return np.where(self.is_wgmma, SWIZZLE_BYTES, LINE_BYTES)

    @property
    def least_blocks(self) -> Numbers:
        """How many blocks of `MOST_THREADS` a multiprocessor must have registers for."""
        fragments = self.down * self.across
        return 1 + (fragments <= 8) * 1 + (fragments <= 4)


class Patches(NamedTuple):
    left: Patch
    right: Patch
    result: Patch


@dataclasses.dataclass(frozen=True)
class Tiling:
    """One way to run a contraction.

    Attributes:
      tile: Each index's extent. Those of the terms make one step.
      ahead: How many steps are copied ahead.
      crowd: The blocks to aim at for each multiprocessor. More tiles than that are taken in rounds, and with fewer the
        steps are cut into parts. With 0, each tile gets one block.
    """

    contraction: Contraction
    gpu: cuda.Gpu
    block: Block
    tile: Tile
    ahead: Numbers
    crowd: Numbers

    def extent(self, role: Role) -> Numbers:
        return math.prod(extent for index, extent in self.tile.items() if index.role == role)

    def count(self, *roles: Role) -> Numbers:
        return math.prod(ceil_div(index.size, extent) for index, extent in self.tile.items() if index.role in roles)

    @functools.cached_property
    def tiles(self) -> Numbers:
        return self.count(Role.ROW, Role.COLUMN, Role.GROUP)

    @functools.cached_property
    def steps_per_part(self) -> Numbers:
        return ceil_div(self.count(Role.TERM), np.maximum(self.crowd * self.gpu.multiprocessors // self.tiles, 1))

    @functools.cached_property
    def parts(self) -> Numbers:
        return ceil_div(self.count(Role.TERM), self.steps_per_part)

    @functools.cached_property
    def rounds(self) -> Numbers:
        return np.where(self.crowd > 0, ceil_div(self.tiles, np.maximum(self.crowd, 1) * self.gpu.multiprocessors), 1)

    @property
    def blocks(self) -> Numbers:
        return ceil_div(self.tiles, self.rounds) * self.parts

    @property
    def stages(self) -> Numbers:
        return np.minimum(self.ahead + 1, self.rounds * self.steps_per_part)

    @functools.cached_property
    def patches(self) -> Patches:
        """The result's is that of a sum in one part."""
        patch = functools.partial(Patch, tile=self.tile, itemsize=self.contraction.dtype.itemsize)
        left, right, result = self.contraction.views
        return Patches(patch(left, is_result=False), patch(right, is_result=False), patch(result, is_result=True))

    @property
    def widening(self) -> Numbers:
        """Of the result's elements. Parts are stored in float32."""
        return np.where(self.parts > 1, 4 // self.contraction.dtype.itemsize, 1)

    @functools.cached_property
    def shared_bytes(self) -> Numbers:
        """The most that a block takes, however its patches are padded."""
        (left, right, result), block = self.patches, self.block
        factors = left.room + np.where(block.is_wgmma, right.swizzled_pitches(block.columns)[1], right.room)
        stages = self.stages * (factors + block.alignment)
        scattered = result.room * self.widening + 4 * block.threads
        offsets = block.rows + block.columns + self.extent(Role.TERM) + FRAGMENT_BYTES
        tables = 16 * (left.lines + right.lines + result.lines) + 8 * offsets + SWIZZLE_BYTES
        return STATIC_BYTES + tables + np.where(self.rounds > 1, stages + scattered, np.maximum(stages, scattered))

    @property
    def is_possible(self) -> Numbers:
        """Given enough shared memory."""
        left, right, result = self.patches
        is_countable = self.tiles * self.count(Role.TERM) < 2**30
        is_addressable = left.is_addressable & right.is_addressable & result.is_addressable
        return is_countable & is_addressable & np.where(self.block.is_wgmma, right.may_swizzle, True)
