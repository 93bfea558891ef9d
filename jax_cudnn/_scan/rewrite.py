"""Offers the scans that a function traces for fusing. It edits equations, so `jit` and the rest need no rules."""

import contextlib
import functools
from collections.abc import Callable, Sequence
from typing import TypeAlias, TypeVar

import jax
import jax.numpy as jnp
from jax import Array
from jax.core import ParamDict
from jax.extend import core, linear_util
from jax.extend.core.primitives import scan_p

from jax_cudnn._core import explain
from jax_cudnn._scan import primitive

T = TypeVar("T")
_AnyJaxpr: TypeAlias = core.Jaxpr | core.ClosedJaxpr
_KERNELS = {"pallas_call", "core_map", "mpmd_map"}  # Their loops are already on the device.


def run(fn: Callable[[], T], implementation: str | None, nested: bool) -> T:
    """Calls `fn`, whose result is a tree of arrays. Unless `nested`, only its own scans are offered."""
    # Under `disable_jit` a scan is a Python loop, which suits the default.
    with jax.disable_jit(False) if implementation == "fused" else contextlib.nullcontext():
        closed, shapes = jax.make_jaxpr(fn, return_shape=True)()
    editor = _Editor(implementation)
    eqns = list(map(editor.edit if nested else editor.offer, closed.eqns))
    out = jax.core.eval_jaxpr(closed.jaxpr.replace(eqns=eqns), closed.consts)
    return jax.tree.unflatten(jax.tree.structure(shapes), out)


class _Editor:
    """Whatever holds no scan stays the same object, and so in JAX's caches."""

    def __init__(self, implementation: str | None) -> None:
        self._implementation = implementation
        self._jaxpr = functools.cache(self._edit_jaxpr)  # A function that is called twice is still lowered once.

    def offer(self, eqn: core.JaxprEqn) -> core.JaxprEqn:
        return primitive.offer(eqn, self._implementation) if eqn.primitive is scan_p else eqn

    def edit(self, eqn: core.JaxprEqn) -> core.JaxprEqn:
        """Offers the scans at any depth. This package's own operations have made their choice already."""
        if eqn.primitive.name in _KERNELS or (explain.is_noted(eqn) and eqn.primitive is not scan_p):
            return eqn
        params = {name: self._within(value) for name, value in eqn.params.items()}
        if any(params[name] is not value for name, value in eqn.params.items()):
            eqn = eqn.replace(params=params | self._custom_rules(params))
        return eqn if explain.is_noted(eqn) else self.offer(eqn)

    def _within(self, value: object) -> object:
        """Edits the jaxprs that a value holds."""
        if isinstance(value, tuple):
            edited = [self._within(each) for each in value]
            rebuild = getattr(value, "_make", tuple)
            return value if all(new is old for new, old in zip(edited, value)) else rebuild(edited)
        return self._jaxpr(value) if isinstance(value, _AnyJaxpr) else value

    def _edit_jaxpr(self, jaxpr: _AnyJaxpr) -> _AnyJaxpr:
        if not isinstance(jaxpr, core.Jaxpr):  # JAX 0.10 wraps a jaxpr with its constants.
            return jaxpr if (new := self._jaxpr(jaxpr.jaxpr)) is jaxpr.jaxpr else jaxpr.replace(jaxpr=new)
        eqns = list(map(self.edit, jaxpr.eqns))
        return jaxpr if all(new is old for new, old in zip(eqns, jaxpr.eqns)) else jaxpr.replace(eqns=eqns)

    def _custom_rules(self, params: ParamDict) -> dict[str, linear_util.WrappedFun]:
        """JAX traces the rules of `custom_jvp` and `custom_vjp` only when a derivative is taken, which may be later."""

        def jvp(trace: Callable[..., tuple[core.Jaxpr, list[Array], list[bool]]], *zeros: bool) -> object:
            jaxpr, consts, out_zeros = trace(*zeros)
            apart = functools.partial(_primals_apart, jaxpr, consts, len(zeros), len(out_zeros))
            count = len(zeros) + zeros.count(False)  # JAX 0.11 lists the constants before the primals and tangents.
            closed = jax.make_jaxpr(apart)(*(var.aval for var in jaxpr.invars[len(jaxpr.invars) - count :]))
            return self._within(closed.jaxpr), closed.consts, out_zeros

        def fwd(trace: Callable[..., object], *zeros: bool) -> object:
            return self._within(trace(*zeros))

        def bwd(rule: Callable[..., T], *args: object) -> T:
            return run(lambda: rule(*args), self._implementation, nested=True)

        wrappers: dict[str, Callable[..., object]] = {"jvp_jaxpr_fun": jvp, "fwd_jaxpr_thunk": fwd, "bwd": bwd}
        return {name: linear_util.transformation2(wrappers[name])(params[name]) for name in wrappers.keys() & params}


def _primals_apart(rule: core.Jaxpr, consts: Sequence[Array], inputs: int, outputs: int, *args: Array) -> list[Array]:
    """Runs a JVP rule with its primals and its tangents in separate scans, since reverse mode cannot split ours."""
    tangents = {i: a for i, a in enumerate(args) if i >= inputs and a.dtype != jax.dtypes.float0}

    def evaluate(tangents: dict[int, Array]) -> tuple[list[Array], list[Array]]:
        out = jax.core.eval_jaxpr(rule, consts, *(tangents.get(i, a) for i, a in enumerate(args)))
        return out[outputs:], out[:outputs]

    _, linear, primals = jax.linearize(evaluate, jax.tree.map(jnp.zeros_like, tangents), has_aux=True)
    return [*primals, *linear(tangents)]
