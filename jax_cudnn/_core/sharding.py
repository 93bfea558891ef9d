"""Keeps a batch that is split over devices split: under `jit` with Auto or Explicit axes, and under `shard_map`."""

import dataclasses
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager, nullcontext
from typing import NamedTuple

import jax
from jax import Array, ShapeDtypeStruct, lax
from jax.experimental.custom_partitioning import custom_partitioning
from jax.extend.mlir import ir
from jax.interpreters import mlir
from jax.sharding import AbstractMesh, Mesh, NamedSharding, PartitionSpec

from jax_cudnn._core.types import Tree

# JAX tells a lowering its devices only if it finds a custom_partitioning in the jaxpr, and it does search
# parameters. Without this one among a primitive's, the custom_partitioning in its lowering fails an assertion.
_marker = custom_partitioning(lambda: ())
_marker.def_partition(None, sharding_rule="->")
NEEDS_DEVICES = jax.make_jaxpr(_marker)()
_NO_MESH = AbstractMesh((), ())
_Placed = Sequence[ShapeDtypeStruct]  # With the shardings that XLA proposes.


@dataclasses.dataclass(frozen=True)
class Axes:
    """A call's leading axes: `groups` that have weights of their own, then `rows` that share them."""

    groups: int = 0
    rows: int = 1

    def count(self, by_row: bool) -> int:
        """How many leading axes an array has: one with rows, or else a weight or a sum."""
        return self.groups + self.rows * by_row


def is_left_to_xla(mesh: AbstractMesh) -> bool:
    """Whether an array whose type names this mesh may be split in ways that only the compiler knows."""
    return not (mesh.manual_axes or mesh.are_all_axes_explicit)


def in_mesh_of(arrays: Tree) -> AbstractContextManager[object]:
    """Enters the Explicit mesh that the arrays' types name, if the caller has set none. Some of `lax` needs that."""
    meshes = [mesh for a in jax.tree.leaves(arrays) if (mesh := jax.typeof(a).sharding.mesh).explicit_axes]
    is_unset = jax.sharding.get_abstract_mesh().empty
    return jax.sharding.use_abstract_mesh(meshes[0]) if meshes and is_unset else nullcontext()


def leading(sharding: NamedSharding, axes: int) -> NamedSharding:
    """`sharding` on the first `axes` axes, and none on the others."""
    return NamedSharding(sharding.mesh, PartitionSpec(*tuple(sharding.spec)[:axes]))


def align(weights: Tree, rows: Tree, batch_axes: int = 1) -> tuple[Tree, Tree]:
    """Splits a tree of `[B, ...]` arrays like its first leaf's batch, replicates weights, and makes all vary alike.

    Only Explicit mesh axes and `shard_map` need this; elsewhere it changes nothing.
    """
    shardings = [jax.typeof(a).sharding for a in (*jax.tree.leaves(rows), *jax.tree.leaves(weights))]
    if explicit := [s for s in shardings if s.mesh.explicit_axes]:
        by_row = leading(explicit[0], batch_axes if explicit[0] is shardings[0] else 0)
        weights, rows = jax.sharding.reshard(weights, leading(by_row, 0)), jax.sharding.reshard(rows, by_row)
    varying = lambda a: jax.typeof(a).manual_axis_type.varying
    everywhere = frozenset().union(*map(varying, jax.tree.leaves((weights, rows))))
    vary = lambda a: lax.pcast(a, tuple(everywhere - varying(a)), to="varying")
    return jax.tree.map(vary, (weights, rows)) if everywhere else (weights, rows)


def lower_on_device(
    launch: Callable[..., Sequence[Array]], ctx: mlir.LoweringRuleContext, *values: ir.Value
) -> Sequence[ir.Value]:
    """Lowers `launch` on arrays whose types name no mesh, so that it never meets Explicit or varying axes."""
    with jax.sharding.use_abstract_mesh(_NO_MESH):
        plain = lambda avals: [jax.core.ShapedArray(a.shape, a.dtype) for a in avals]
        return mlir.lower_fun(launch)(
            ctx.replace(avals_in=plain(ctx.avals_in), avals_out=plain(ctx.avals_out)), *values
        )


class Layout(NamedTuple):
    """An operand or a result of a launch."""

    rank: int
    by_row: bool


@dataclasses.dataclass(frozen=True)
class Split:
    """Runs `launch` on each device's share of the leading axes, and sums over devices the results that have no rows."""

    launch: Callable[..., Sequence[Array]]
    axes: Axes
    operands: Sequence[Layout]
    results: Sequence[Layout]

    def like(self, template: NamedSharding, *args: Array) -> Sequence[Array]:
        """For Explicit axes, where `template` is the sharding in the type of an array with rows."""
        specs = lambda layouts: [placement.spec for placement in self._place(template, layouts)]
        # Without the jit, shard_map makes operands of the launch's constants, on which JAX 0.11.2's compiler crashes.
        on_device = jax.jit(lambda *args: self._on_device(template, *args))
        with jax.sharding.use_abstract_mesh(template.mesh.abstract_mesh):
            placed = jax.sharding.reshard(list(args), specs(self.operands))
            return jax.shard_map(on_device, out_specs=specs(self.results), check_vma=False)(*placed)

    def as_xla_chooses(self, whole: Callable[..., Sequence[Array]]) -> Callable[..., Sequence[Array]]:
        """For Auto axes. `whole` is traced only for the results' types."""
        layouts = [*self.operands, *self.results]
        first_with_rows = lambda arrays, layouts: next(a.sharding for a, of in zip(arrays, layouts) if of.by_row)

        def partition(mesh: Mesh, operands: _Placed, results: _Placed) -> tuple[object, ...]:
            template = first_with_rows([*results, *operands], [*self.results, *self.operands])

            def on_device(*args: Array) -> list[Array]:
                # Traced under the caller's mesh, this would emit constraints after XLA has resolved them all.
                with jax.sharding.use_abstract_mesh(_NO_MESH):
                    return self._on_device(template, *args)

            return mesh, on_device, self._place(template, self.results), tuple(self._place(template, self.operands))

        def infer(mesh: Mesh, operands: _Placed, results: _Placed) -> list[NamedSharding]:
            """GSPMD asks this, where Shardy reads the rule."""
            return self._place(first_with_rows(operands, self.operands), self.results)

        # The rule reads "s0 u0_1 u0_2, s0 s1 u1_2 -> ...": leading axes are sharded together, the others never.
        factors = [
            [f"s{d}" if d < self.axes.count(by_row) else f"u{i}_{d}" for d in range(rank)]
            for i, (rank, by_row) in enumerate(layouts)
        ]
        terms, count = [" ".join(term) for term in factors], len(self.operands)
        only_sums = not any(result.by_row for result in self.results)
        sharded = custom_partitioning(whole)
        sharded.def_partition(
            partition,
            infer_sharding_from_operands=infer,
            sharding_rule=f"{', '.join(terms[:count])} -> {', '.join(terms[count:])}",
            need_replication_factors=tuple(f for term in factors for f in term if f[0] == "u"),
            reduction_factors=tuple(f"s{d}" for d in range(self.axes.groups, self.axes.count(True)) if only_sums),
        )
        return sharded

    def _place(self, template: NamedSharding, layouts: Sequence[Layout]) -> list[NamedSharding]:
        return [leading(template, self.axes.count(layout.by_row)) for layout in layouts]

    def _on_device(self, template: NamedSharding, *args: Array) -> list[Array]:
        across = tuple(jax.tree.leaves(tuple(template.spec)[self.axes.groups : self.axes.count(True)]))
        return [r if layout.by_row else lax.psum(r, across) for r, layout in zip(self.launch(*args), self.results)]
