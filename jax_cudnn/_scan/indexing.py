"""Turns `a[..., i, ...]` and its updates into selects, for one index into one short axis."""

from typing import NamedTuple

import jax.numpy as jnp
from jax import Array, lax

from jax_cudnn._scan.jaxprs import Atom, Equation

_LONGEST_AXIS = 16
# Where each one's update is among its operands. The array comes first, and the others are indices.
_UPDATE_PLACES = {"gather": None, "dynamic_slice": None, "dynamic_update_slice": 1, "scatter": 2, "scatter-add": 2}


class Indexing(NamedTuple):
    eqn: Equation
    axis: int
    keeps_axis: bool  # Whether the part that is read or written has it, with size 1.
    clips: bool  # Otherwise an index that lies outside reads a fill value, and writes nothing.
    index_place: int  # Among the operands.

    @classmethod
    def of(cls, eqn: Equation) -> "Indexing | None":
        """None for any other equation."""
        if (name := eqn.primitive.name) not in _UPDATE_PLACES:
            return None
        whole, update = eqn.invars[0].aval.shape, _UPDATE_PLACES[name]
        part = (eqn.outvars[0] if update is None else eqn.invars[update]).aval.shape
        short = [axis for axis, size in enumerate(whole) if size <= _LONGEST_AXIS]
        kept = [axis for axis in short if part == (*whole[:axis], 1, *whole[axis + 1 :])]
        if name.startswith("dynamic_"):  # Its last operands are a start for each axis.
            first_start = len(eqn.invars) - len(whole)
            return cls(eqn, kept[0], keeps_axis=True, clips=True, index_place=first_start + kept[0]) if kept else None

        numbers, mode = eqn.params["dimension_numbers"], eqn.params["mode"]
        if name == "gather":
            indexed, dropped = numbers.start_index_map, numbers.collapsed_slice_dims
            clips = mode != lax.GatherScatterMode.FILL_OR_DROP
        else:
            indexed, dropped = numbers.scatter_dims_to_operand_dims, numbers.inserted_window_dims
            clips = mode == lax.GatherScatterMode.CLIP
        if eqn.invars[1].aval.shape != (1,) or (axis := indexed[0]) not in short:
            return None
        is_dropped = indexed == dropped and part == whole[:axis] + whole[axis + 1 :]
        return cls(eqn, axis, axis in kept, clips, index_place=1) if is_dropped or axis in kept else None

    @property
    def indices(self) -> list[Atom]:
        return [atom for place, atom in enumerate(self.eqn.invars) if place not in (0, self._update_place)]

    @property
    def _update_place(self) -> int | None:
        return _UPDATE_PLACES[self.eqn.primitive.name]

    def as_selects(self, *operands: Array) -> Array:
        """Evaluates the equation."""
        (a, *others), index = operands, operands[self.index_place]
        size, at = a.shape[self.axis], index[0] if index.ndim else index
        at = at.clip(0, size - 1) if self.clips else at
        mask = lax.broadcast_in_dim(jnp.arange(size, dtype=at.dtype) == at, a.shape, [self.axis])
        if self._update_place is not None:
            return self._write(a, mask, operands[self._update_place])
        return self._read(
            a, mask, fill=self.eqn.primitive.bind(jnp.zeros(a.shape, a.dtype), *others, **self.eqn.params)
        )

    def _read(self, a: Array, mask: Array, fill: Array) -> Array:
        picked = fill.squeeze(self.axis) if self.keeps_axis else fill
        for is_this, this in zip(jnp.unstack(mask, axis=self.axis), jnp.unstack(a, axis=self.axis)):
            picked = jnp.where(is_this, this, picked)
        return jnp.expand_dims(picked, self.axis) if self.keeps_axis else picked

    def _write(self, a: Array, mask: Array, update: Array) -> Array:
        update = update if self.keeps_axis else jnp.expand_dims(update, self.axis)
        return jnp.where(mask, a + update if self.eqn.primitive.name == "scatter-add" else update, a)
