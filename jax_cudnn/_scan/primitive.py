"""A scan that may be fused. It has the operands and parameters of `lax.scan`'s own primitive.

Every transformation is that of `lax.scan`, after which the scans that came out are swapped for this again. So a
gradient is two more scans for the same compiler, and the choice to fuse is made last, on the true shapes.
"""

import dataclasses
from collections.abc import Callable, Sequence
from functools import lru_cache, partial
from typing import Any, TypeVar, cast

import jax
from jax import Array, lax
from jax.core import AbstractValue, ParamDict, ShapedArray
from jax.extend import core
from jax.extend.core.primitives import scan_p
from jax.interpreters import ad, batching, mlir
from jax.interpreters import partial_eval as pe

from jax_cudnn import _cuda as cuda
from jax_cudnn._core import explain, extension, sharding
from jax_cudnn._core.dispatch import BaseProblem, Implementation, Operation
from jax_cudnn._scan import heuristic, schedule
from jax_cudnn._scan.jaxprs import Unfusable
from jax_cudnn._scan.step import Loop

# Dicts as their items, which can be hashed.
_Params = tuple[tuple[str, object], ...]
_Types = tuple[tuple[int, AbstractValue], ...]
_OWN_PARAMS = "mode", "marker"  # Beside those of `lax.scan`.
T = TypeVar("T")


@dataclasses.dataclass(frozen=True)
class Mode:
    """How the user asked for a scan, and whether this one is a derivative of theirs."""

    implementation: str | None
    is_derivative: bool = False


@dataclasses.dataclass(frozen=True)
class _Problem(BaseProblem):
    loop: Loop


def _declines(problem: _Problem) -> str | None:
    try:
        schedule.of(problem.loop)
    except Unfusable as error:
        return str(error)
    return None


def _is_slower(problem: _Problem) -> str | None:
    return heuristic.why_slower(problem.loop, schedule.of(problem.loop))


def _run_plain(*operands: object, **params: object) -> list[Array]:
    return scan_p.bind(*operands, **params)


_FUSED = Implementation(schedule.Schedule.run, _declines, _is_slower, lacks=cuda.obstacle)
_OPERATION = Operation("scan", _run_plain, {"fused": _FUSED, "xla": Implementation(_run_plain)})


def _choose(
    operands: Sequence[AbstractValue], results: Sequence[AbstractValue], mode: Mode, params: ParamDict
) -> explain.Verdict:
    problem = _Problem(Loop.of(operands, results, params), by_default=mode.implementation is None)
    arrays = [aval for aval in (*operands, *results) if isinstance(aval, ShapedArray)]
    verdict = _OPERATION.choose(problem, arrays, mode.implementation)
    return verdict._replace(operation=explain.GRADIENT + "scan") if mode.is_derivative else verdict


def _verdict(eqn: core.JaxprEqn, mode: Mode) -> explain.Verdict:
    return _choose([a.aval for a in eqn.invars], [a.aval for a in eqn.outvars], mode, eqn.params)


def offer(eqn: core.JaxprEqn, implementation: str | None) -> core.JaxprEqn:
    """Swaps one of `lax.scan`'s equations for ours. If it is not to be fused, it only gains a note of the reason."""
    mode = Mode(implementation, explain.is_backward(eqn))
    if (verdict := _verdict(eqn, mode)).choice == "fused":
        return _swap(eqn, mode)
    noted = eqn.source_info.name_stack.extend(verdict.note())
    return eqn.replace(source_info=eqn.source_info.replace(name_stack=noted))


def _swap(eqn: core.JaxprEqn, mode: Mode) -> core.JaxprEqn:
    """The `marker` has JAX tell the lowering its devices, which splitting over Auto axes needs."""
    is_auto = all(sharding.is_left_to_xla(cast(ShapedArray, atom.aval).sharding.mesh) for atom in eqn.invars)
    ours = {"mode": mode, "marker": sharding.NEEDS_DEVICES if is_auto else None}
    return eqn.replace(primitive=_primitive, params=eqn.params | ours)


def _swapped(mode: Mode, fn: Callable[..., T], *args: object) -> T:
    """Calls a transformed scan, and swaps the scans that it has become."""
    closed, shapes = jax.make_jaxpr(lambda: fn(*args), return_shape=True)()
    eqns = [_swap(eqn, mode) if eqn.primitive is scan_p and not explain.is_noted(eqn) else eqn for eqn in closed.eqns]
    out = jax.core.eval_jaxpr(closed.jaxpr.replace(eqns=eqns), closed.consts)
    return jax.tree.unflatten(jax.tree.structure(shapes), out)


def _restricted(operands: Sequence[Array | None], params: ParamDict) -> Callable[[dict[int, Array]], list[Array]]:
    """The plain scan as a function of some of its operands, by their numbers."""
    return lambda some: _run_plain(*(some.get(i, a) for i, a in enumerate(operands)), **params)


def _jvp(
    primals: Sequence[Array], tangents: Sequence[Array | ad.Zero], *, mode: Mode, marker: object, **params: object
) -> tuple[list[Array], list[Array | ad.Zero]]:
    """Runs the scan and its linear part one after the other, so that reverse mode can transpose the second alone."""
    live = {i: tangent for i, tangent in enumerate(tangents) if not isinstance(tangent, ad.Zero)}
    with jax.disable_jit(False):
        out, dots = _linearized(primals, live, mode, tuple(params.items()))
    is_zero = lambda dot: dot.dtype == jax.dtypes.float0
    return out, [ad.Zero(jax.typeof(a).to_tangent_aval()) if is_zero(dot) else dot for a, dot in zip(out, dots)]


@partial(jax.jit, static_argnums=(2, 3), inline=True)
def _linearized(
    primals: Sequence[Array], live: dict[int, Array], mode: Mode, params: _Params
) -> tuple[list[Array], list[Array]]:
    """Under `jit` for its cache: in each eager call JAX 0.10 would make a new body, and so compile again."""
    out, linear = _swapped(mode, jax.linearize, _restricted(primals, dict(params)), {i: primals[i] for i in live})
    return out, _swapped(dataclasses.replace(mode, is_derivative=True), linear, live)


def _transpose(
    cotangents: Sequence[Array | ad.Zero],
    *operands: Array | ad.UndefinedPrimal,
    mode: Mode,
    marker: object,
    **params: object,
) -> list[Array | None]:
    known = [None if isinstance(a, ad.UndefinedPrimal) else a for a in operands]
    unknown = tuple((i, a.aval) for i, a in enumerate(operands) if isinstance(a, ad.UndefinedPrimal))
    live = {i: cotangent for i, cotangent in enumerate(cotangents) if not isinstance(cotangent, ad.Zero)}
    with jax.disable_jit(False):
        out = _transposed(known, live, unknown, mode, tuple(params.items()))
    return [out.get(i) for i in range(len(operands))]


@partial(jax.jit, static_argnums=(2, 3, 4), inline=True)
def _transposed(
    known: Sequence[Array | None], live: dict[int, Array], unknown: _Types, mode: Mode, params: _Params
) -> dict[int, Array]:
    """Under `jit` for the same reason as `_linearized`."""
    some_results = lambda some: {i: a for i, a in enumerate(_restricted(known, dict(params))(some)) if i in live}
    (out,) = _swapped(mode, jax.linear_transpose(some_results, dict(unknown)), live)
    return out


def _batch(
    axis: Any, operands: Sequence[Array], dims: Sequence[int | None], *, mode: Mode, marker: object, **params: object
) -> tuple[list[Array], list[int | None]]:
    """`axis` describes the mapped axis, in a type that JAX does not export."""
    if all(dim is None for dim in dims):
        out = _primitive.bind(*operands, mode=mode, marker=marker, **params)
        return out, [None] * len(out)
    mapped = jax.vmap(partial(_run_plain, **params), tuple(dims), spmd_axis_name=axis.spmd_name)
    out = _swapped(mode, mapped, *operands)
    return out, [0] * len(out)


def _prune(used: list[bool], eqn: core.JaxprEqn) -> tuple[list[bool], core.JaxprEqn | None]:
    """Drops the results that nothing reads, which a kernel would otherwise store."""
    params = {name: value for name, value in eqn.params.items() if name not in _OWN_PARAMS}
    needed, pruned = pe.dce_rules[scan_p](used, eqn.replace(primitive=scan_p, params=params))
    if pruned is None:
        return needed, None
    body = _closed(pruned.params["jaxpr"].jaxpr)
    return needed, _swap(pruned.replace(params=pruned.params | {"jaxpr": body}), eqn.params["mode"])


@lru_cache(maxsize=256)
def _closed(body: core.Jaxpr) -> core.ClosedJaxpr:
    """One object for each body, since `jit` knows a body by its identity. Its constants are the scan's operands."""
    return core.ClosedJaxpr(body, ())


def _lower(
    ctx: mlir.LoweringRuleContext, *values: mlir.ir.Value, mode: Mode, marker: object, **params: object
) -> Sequence[mlir.ir.Value]:
    plain, platforms = partial(_run_plain, **params), ctx.module_context.platforms
    by_default = mode.implementation is None
    if (
        (by_default and extension.PLATFORM not in platforms)
        or _choose(ctx.avals_in, ctx.avals_out, mode, params).choice == "xla"  # A derivative may yet be refused.
        or not params["length"]  # A schedule needs a last step.
    ):
        return mlir.lower_fun(plain)(ctx, *values)

    def fused(*operands: Array) -> list[Array]:
        results = cast(Sequence[ShapedArray], ctx.avals_out)
        with sharding.in_mesh_of(operands):
            return schedule.of(Loop.of(ctx.avals_in, ctx.avals_out, params)).run(operands, results, by_default)

    either = lambda *operands: lax.platform_dependent(*operands, default=plain, **{extension.PLATFORM: fused})
    return mlir.lower_fun(either if by_default and len(platforms) > 1 else fused)(ctx, *values)


def _eager(*operands: Array, **params: object) -> list[Array]:
    with jax.disable_jit(False):
        return _jitted(operands, tuple(params.items()))


@partial(jax.jit, static_argnums=1)
def _jitted(operands: Sequence[Array], params: _Params) -> list[Array]:
    if all(not isinstance(a, jax.core.Tracer) for a in operands) and operands:  # `debug_nans` asks where a NaN arose.
        return _run_plain(*operands, **{name: value for name, value in params if name not in _OWN_PARAMS})
    return _primitive.bind(*operands, **dict(params))


_primitive = core.Primitive("jax_cudnn_scan")
_primitive.multiple_results = True
_primitive.def_impl(_eager)
_primitive.def_effectful_abstract_eval(lambda *avals, mode, marker, **params: scan_p.abstract_eval(*avals, **params))
ad.primitive_jvps[_primitive] = _jvp
ad.primitive_transposes[_primitive] = _transpose
batching.fancy_primitive_batchers[_primitive] = _batch
pe.dce_rules[_primitive] = _prune
mlir.register_lowering(_primitive, _lower)
explain.LATE_VERDICTS[_primitive] = lambda eqn: _verdict(eqn, eqn.params["mode"])
