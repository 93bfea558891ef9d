"""The factory that makes a JAX primitive of a native kernel.

A kernel maps two trees, `weights` and `rows`, to `Results`. Each leaf of `rows` starts with a batch axis, and rows
never affect each other. `vmap` only adds leading axes, which all go to one launch: mapped weights add a *group* axis
to every array, and anything else adds a *row* axis. Nothing is reshaped until the lowering, so shardings survive.
"""

import dataclasses
import functools
import hashlib
import math
import operator
import os
from collections.abc import Callable, Sequence
from functools import partial
from pathlib import Path
from typing import Any, Final, NamedTuple, TypeVar, cast

import jax
from jax import Array, ShapeDtypeStruct, lax
from jax.core import ShapedArray
from jax.experimental.xla_metadata import set_xla_metadata
from jax.extend import core
from jax.extend.mlir import ir
from jax.interpreters import ad, batching, mlir
from jax.tree_util import PyTreeDef
from jax.typing import DTypeLike

from jax_cudnn._core import extension, sharding
from jax_cudnn._core.dispatch import BaseProblem
from jax_cudnn._core.sharding import Axes
from jax_cudnn._core.types import Tree

_PACKAGE = Path(__file__).parent.parent
ONE_BATCH = Axes()
MULTILINEAR: Final = None  # The reference of a kernel that is linear in each operand, and so is its own JVP.
Takes = Callable[[Any, int, int], bool]  # See `Kernel`. The first is an operation's own kind of `BaseProblem`.
_Operand = TypeVar("_Operand")
_Tangent = Array | ad.Zero


class Results(NamedTuple):
    """A kernel's results, each a tree."""

    sums: Tree = None  # Summed over the rows, as a weight gradient is.
    rows: Tree = None
    residuals: Tree = None  # By row, for kernels only: their tangents are zero, so plain JAX must not read them.


@dataclasses.dataclass(frozen=True)
class Call:
    """All that is static in one use of a kernel."""

    problem: BaseProblem  # Its repr names every field, and is the same in every process.
    operands: PyTreeDef  # The structure of (weights, rows).
    results: PyTreeDef  # The structure of Results.
    shapes: tuple[ShapeDtypeStruct, ...] = dataclasses.field(repr=False)  # Of the results, less their leading axes.
    axes: Axes

    @property
    def operand_has_rows(self) -> list[bool]:
        return _has_rows(self.operands)

    @property
    def result_has_rows(self) -> list[bool]:
        return _has_rows(self.results)

    def template(self, operands: Sequence[_Operand]) -> _Operand:
        """The first operand that has rows. The results take its leading axes, and its sharding of them."""
        return operands[self.operand_has_rows.index(True)]


def _has_rows(structure: PyTreeDef) -> list[bool]:
    """For each leaf. Only the first child, the weights or the sums, has no rows."""
    return [i >= structure.children()[0].num_leaves for i in range(structure.num_leaves)]


class Kernel:
    """A primitive named `jax_cudnn_<name>`, with its rules.

    Args:
      name: The primitive's name, less the prefix.
      shapes: `(problem, weights, rows) -> Results` on `ShapeDtypeStruct`s with one batch axis.
      launch: `(problem, weights, rows) -> Results` on one device's share, traced only while lowering for an NVIDIA
        GPU and never differentiated. Weights and sums are `[G, ...]` and the rest `[G, B, ...]`; a kernel with neither
        weights nor sums gets no `G`. Read G and B from the arrays: `problem` knows nothing of `vmap` or devices.
        With None, the reference runs.
      reference: `(problem, weights, rows) -> Results` in plain JAX for one batch, neither reading nor returning
        residuals. It defines the JVP, and so all higher derivatives. Or `MULTILINEAR`.
      transpose: `(problem, weights, rows, cotangents, axes) -> (weights' cotangents, rows' cotangents)`. The operands
        to transpose in arrive as `ad.UndefinedPrimal`; the other leaves' cotangents may be None.
      takes: `(problem, G, B) ->` whether one launch can take so many, now that `vmap` has added to them. If not, the
        groups or the rows are launched in parts.
      plain: What the default runs if the launch fails to compile, in the form of `reference`; by default, that.
      reads: The kernel whose residuals this one reads. For a problem in which the default has run plain JAX in place
        of that one, it does so for this one too.
    """

    def __init__(
        self,
        name: str,
        *,
        shapes: Callable[..., Results],
        launch: Callable[..., Results] | None,
        reference: Callable[..., Results] | None,
        transpose: Callable[..., tuple[Tree, Tree]] | None = None,
        takes: Takes | None = None,
        plain: Callable[..., Results] | None = None,
        reads: "Kernel | None" = None,
    ) -> None:
        self.shapes, self.launch, self.reference, self.transpose = shapes, launch, reference, transpose
        self.takes, self.plain, self.reads = takes, plain or reference, reads
        self.failures: dict[BaseProblem, extension.CompileError] = {}
        self.primitive = core.Primitive(f"jax_cudnn_{name}")
        self.primitive.multiple_results = True
        self._jitted = jax.jit(self._bind_in_jit, static_argnums=1)
        self.primitive.def_impl(self._eager)
        self.primitive.def_abstract_eval(self._abstract_eval)
        batching.primitive_batchers[self.primitive] = self._batch
        ad.primitive_jvps[self.primitive] = self._jvp
        if transpose:
            ad.primitive_transposes[self.primitive] = self._transpose
        mlir.register_lowering(self.primitive, self._lower)

    def __call__(self, problem: BaseProblem, weights: Tree, rows: Tree, axes: Axes = ONE_BATCH) -> Results:
        drop = lambda count: lambda a: ShapeDtypeStruct(a.shape[count:], a.dtype)
        one_batch = jax.tree.map(drop(axes.groups), weights), jax.tree.map(drop(axes.count(True) - 1), rows)
        shapes, results = jax.tree.flatten(self.shapes(problem, *one_batch))
        shapes = [drop(by_row)(s) for s, by_row in zip(shapes, _has_rows(results))]
        args, operands = jax.tree.flatten((weights, rows))
        return jax.tree.unflatten(results, self._bind(args, Call(problem, operands, results, tuple(shapes), axes)))

    def _bind(self, args: Sequence[Array], call: Call) -> list[Array]:
        """The parameter `marker` is for JAX alone, and every rule ignores it; see `sharding.NEEDS_DEVICES`."""
        is_auto = sharding.is_left_to_xla(jax.typeof(call.template(args)).sharding.mesh)
        return self.primitive.bind(*args, call=call, marker=sharding.NEEDS_DEVICES if is_auto else None)

    def _eager(self, *args: Array, call: Call, marker: object) -> list[Array]:
        """Operations are jitted, so only `disable_jit` and the second run of `debug_nans` get here."""
        with jax.disable_jit(False):
            return self._jitted(args, call)

    def _bind_in_jit(self, args: Sequence[Array], call: Call) -> list[Array]:
        if not isinstance(args[0], jax.core.Tracer):  # The jit found a bad value, and calls this to learn where.
            kinds = [kind for kind, flag in (("nan", jax.debug_nans), ("inf", jax.debug_infs)) if flag.value]
            raise FloatingPointError(f"invalid value ({' or '.join(kinds)}) encountered in {self.primitive.name}")
        return self._bind(args, call)

    def _abstract_eval(self, *args: ShapedArray, call: Call, marker: object) -> list[ShapedArray]:
        template = call.template(args)

        def result(shape: ShapeDtypeStruct, lead: int) -> ShapedArray:
            placement = sharding.leading(template.sharding, lead)
            full = template.shape[:lead] + shape.shape
            return template.update(shape=full, dtype=shape.dtype, sharding=placement, weak_type=False)

        return [result(s, call.axes.count(by_row)) for s, by_row in zip(call.shapes, call.result_has_rows)]

    def _batch(
        self, args: Sequence[Array], dims: Sequence[int | None], *, call: Call, marker: object
    ) -> tuple[list[Array], list[int]]:
        """Adds a row axis if all mapped values can share the weights and there are no sums, and else a group axis."""
        shared = call.operand_has_rows.index(True)  # So many operands are left as they are.
        if all(call.result_has_rows) and all(d is None for d in dims[:shared]):
            axis, axes = call.axes.groups, Axes(call.axes.groups, call.axes.rows + 1)
        else:
            shared, axis, axes = 0, 0, Axes(call.axes.groups + 1, call.axes.rows)
        moved = jax.vmap(lambda *a: a, tuple(dims[shared:]), axis)(*args[shared:])  # Moves or broadcasts.
        out = self._bind([*args[:shared], *moved], dataclasses.replace(call, axes=axes))
        return out, [axis] * len(out)

    def _run_plain(self, *args: Array, call: Call) -> list[Array]:
        def more_rows(fn: Callable[..., Results]) -> Callable[..., Results]:
            def mapped(weights: Tree, rows: Tree) -> Results:
                out = jax.vmap(fn, (None, 0))(weights, rows)
                return out._replace(sums=jax.tree.map(lambda s: s.sum(0), out.sums))

            return mapped

        assert self.plain is not None
        fn: Callable[..., Results] = partial(self.plain, call.problem)
        for wrap in [more_rows] * (call.axes.rows - 1) + [jax.vmap] * call.axes.groups:
            fn = wrap(fn)
        return jax.tree.leaves(fn(*call.operands.unflatten(args)))

    def _jvp(
        self, primals: Sequence[Array], tangents: Sequence[_Tangent], *, call: Call, marker: object
    ) -> tuple[list[Array], list[_Tangent]]:
        out = self._bind(primals, call)
        live = {i: t for i, t in enumerate(tangents) if not isinstance(t, ad.Zero)}
        replace = lambda new: [new.get(i, a) for i, a in enumerate(primals)]
        if self.reference is MULTILINEAR:
            terms = [self._bind(replace({i: t}), call) for i, t in live.items()]
            return out, [functools.reduce(operator.add, parts) for parts in zip(*terms)]
        at = {i: primals[i] for i in live}
        _, dots = jax.jvp(lambda new: self._run_plain(*replace(new), call=call), (at,), (live,))
        return out, [*dots, *(ad.Zero(jax.typeof(r).to_tangent_aval()) for r in out[len(dots) :])]

    def _transpose(
        self, cotangents: Sequence[_Tangent], *args: Array | ad.UndefinedPrimal, call: Call, marker: object
    ) -> list[Array | None]:
        assert self.transpose is not None
        given = call.results.unflatten(map(ad.instantiate_zeros, cotangents))
        out = self.transpose(call.problem, *call.operands.unflatten(args), given, call.axes)
        return [c if ad.is_undefined_primal(a) else None for a, c in zip(args, call.operands.flatten_up_to(out))]

    def _run_launch(self, *args: Array, call: Call) -> list[Array]:
        """Merges the leading axes into `[G, B]`, launches, and parts them again."""
        lead = call.template(args).shape[: call.axes.count(True)]
        shapes = [lead[: call.axes.count(r)] + s.shape for s, r in zip(call.shapes, call.result_has_rows)]
        if not math.prod(lead):
            return [jax.numpy.zeros(shape, s.dtype) for shape, s in zip(shapes, call.shapes)]
        has_groups = not all(call.operand_has_rows + call.result_has_rows)
        merged = (math.prod(lead[: call.axes.groups]), math.prod(lead[call.axes.groups :]))
        flat = [
            a.reshape(merged[1 - has_groups : 1 + by_row] + a.shape[call.axes.count(by_row) :])
            for a, by_row in zip(args, call.operand_has_rows)
        ]
        try:
            if self.reads and call.problem in self.reads.failures:
                raise self.reads.failures[call.problem]
            out = self._launch_in_parts(call, flat, *merged, row_axis=int(has_groups))
        except extension.CompileError as error:
            if not call.problem.by_default:
                raise
            self.failures[call.problem] = error
            extension.warn_once(str(error), topic="compiling")
            out = self._run_plain(*args, call=call)
            out += [_poison(shape, s.dtype) for shape, s in zip(shapes[len(out) :], call.shapes[len(out) :])]
        return [r.reshape(shape) for r, shape in zip(out, shapes, strict=True)]

    def _launch_in_parts(self, call: Call, args: list[Array], groups: int, rows: int, row_axis: int) -> list[Array]:
        """Halves the rows until a launch takes those of one group, and then the groups until it takes them all."""
        assert self.launch is not None
        if self.takes is None or self.takes(call.problem, groups, rows):
            return jax.tree.leaves(self.launch(call.problem, *call.operands.unflatten(args)))

        def of_groups(start: int, stop: int) -> list[Array]:
            return self._launch_in_parts(call, [a[start:stop] for a in args], stop - start, rows, row_axis)

        def of_rows(start: int, stop: int) -> list[Array]:
            cut = partial(lax.slice_in_dim, start_index=start, limit_index=stop, axis=row_axis)
            part = [cut(a) if by_row else a for a, by_row in zip(args, call.operand_has_rows)]
            return self._launch_in_parts(call, part, groups, stop - start, row_axis)

        if self.takes(call.problem, 1, rows):
            return [lax.concatenate(pair, 0) for pair in zip(of_groups(0, groups // 2), of_groups(groups // 2, groups))]
        if rows == 1:
            raise NotImplementedError(f"{self.primitive.name}: one row is too large; use implementation='xla'")
        halves = zip(of_rows(0, rows // 2), of_rows(rows // 2, rows), call.result_has_rows)
        return [lax.concatenate([a, b], row_axis) if by_row else a + b for a, b, by_row in halves]

    def _lower(
        self, ctx: mlir.LoweringRuleContext, *values: ir.Value, call: Call, marker: object
    ) -> Sequence[ir.Value]:
        if self.launch is None:
            return mlir.lower_fun(partial(self._run_plain, call=call))(ctx, *values)
        operands = cast(Sequence[ShapedArray], ctx.avals_in)
        placement = call.template(operands).sharding
        # Under shard_map, custom_partitioning gets no mesh for the remaining axes; XLA replicates over them.
        devices = getattr(ctx.module_context.axis_context, "num_devices", 1)
        is_split = devices > 1 and not placement.mesh.manual_axes
        is_auto = is_split and sharding.is_left_to_xla(placement.mesh)
        if reason := _why_not_lowered(ctx, operands, is_auto):
            raise NotImplementedError(f"{self.primitive.name}: {reason}")
        launch = partial(self._run_launch, call=call)
        if not is_split:
            return sharding.lower_on_device(launch, ctx, *values)
        describe = lambda avals, has_rows: [sharding.Layout(a.ndim, by_row) for a, by_row in zip(avals, has_rows)]
        layouts = describe(operands, call.operand_has_rows), describe(ctx.avals_out, call.result_has_rows)
        split = sharding.Split(launch, call.axes, *layouts)
        if not is_auto:
            return mlir.lower_fun(partial(split.like, placement))(ctx, *values)

        def partitioned(*args: Array) -> Sequence[Array]:
            with set_xla_metadata(jax_cudnn_call=self._fingerprint(call)):
                return split.as_xla_chooses(lambda *args: self._bind(args, call))(*args)

        return mlir.lower_fun(partitioned)(ctx, *values)

    def _fingerprint(self, call: Call) -> str:
        """Stands for a launch that `custom_partitioning` leaves out of the program, which keys the persistent cache."""
        gpu = extension.gpu()
        settings = sorted(item for item in os.environ.items() if item[0].startswith("JAX_CUDNN_"))
        facts = _source_digest(_PACKAGE), call, gpu and (gpu.device_kind, gpu.core_count), settings
        return f"{self.primitive.name}_{hashlib.sha256(repr(facts).encode()).hexdigest()}"


@functools.cache
def _source_digest(package: Path) -> str:
    """Changes with any plan or kernel, which the version need not do between two installs from git."""
    sources = sorted(path for path in package.rglob("*") if path.suffix in (".py", ".cuh"))
    return hashlib.sha256(b"".join(path.read_bytes() for path in sources)).hexdigest()


def _poison(shape: tuple[int, ...], dtype: DTypeLike) -> Array:
    """Stands for residuals that were never made. As floats its bits are NaN, so no reader can go wrong in silence."""
    return jax.numpy.full(shape, math.nan if jax.numpy.issubdtype(dtype, jax.numpy.floating) else -1, dtype)


def _why_not_lowered(ctx: mlir.LoweringRuleContext, operands: Sequence[ShapedArray], is_auto: bool) -> str | None:
    # A platform_dependent branch is told all of an export's platforms, not only its own.
    if extension.PLATFORM not in (platforms := ctx.module_context.platforms):
        return (
            f"implementations 'fused' and 'cudnn' need an NVIDIA GPU, and this call is for {', '.join(platforms)}; "
            "use implementation=None, or install jax-cudnn[cuda13] or [cuda12] on a machine with one"
        )
    if any(jax.export.is_symbolic_dim(size) for a in operands for size in a.shape):
        return (
            "native kernels need static shapes, and vmap maps an axis of symbolic size; "
            "make that axis the batch, or use implementation='xla'"
        )
    if is_auto and ctx.module_context.lowering_parameters.for_export:
        return (
            "jax.export cannot store the rule that splits a native kernel over Auto mesh axes; "
            "make them Explicit, call it inside jax.shard_map, or use implementation='xla'"
        )
    return None
