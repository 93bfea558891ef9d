"""Joins a native forward and backward pass into one function with derivatives of every order and mode.

`custom_vjp` defines the gradient. Its JVP is its transposed pullback, in which the backward kernel becomes a tangent
map that runs the plain-JAX reference. Reverse mode transposes that back, so a first gradient runs only kernels.
"""

from collections.abc import Callable
from functools import partial
from typing import NamedTuple

import jax
from jax.custom_derivatives import SymbolicZero

from jax_cudnn._core.dispatch import BaseProblem
from jax_cudnn._core.kernel import Kernel, Results, Takes
from jax_cudnn._core.sharding import Axes, align
from jax_cudnn._core.types import Tree


class _Rows(NamedTuple):
    """The rows of the forward kernels."""

    inputs: Tree
    indices: Tree


class _LinearRows(NamedTuple):
    """The rows of the backward kernel and of the tangent map."""

    inputs: Tree
    indices: Tree
    residuals: Tree
    linear: Tree  # The outputs' cotangents, or the inputs' tangents.

    def only(self, linear: Tree) -> "_LinearRows":
        """As cotangents: the other fields have none."""
        return _LinearRows(_blank(self.inputs), _blank(self.indices), _blank(self.residuals), linear)


class _LinearWeights(NamedTuple):
    """The weights of the tangent map."""

    values: Tree
    tangents: Tree


def _nothing(*_: object) -> None:
    return None


def _blank(tree: Tree) -> Tree:
    return jax.tree.map(_nothing, tree)


class Differentiable:
    """A function of `(problem, weights, inputs, indices)`, made of the primitives `<name>`, `_fwd` and `_bwd`.

    The last three are trees, and any may be None. `inputs` and `indices` are by row; `indices` have no gradient.
    Every callable below takes those four arguments first. `forward` and `backward` are a `Kernel`'s `launch`.

    Args:
      name: The primitives' name, less the prefix.
      reference: `-> outputs`, in plain JAX.
      shapes: `-> (outputs, residuals)`, as `ShapeDtypeStruct`s.
      forward: `(save) -> (outputs, residuals)`. Unless `save`, its residuals are dropped and need not be made.
      backward: `(residuals, cotangents) -> (weights' gradients, inputs' gradients)`.
      weight_gradient: `(outputs, inputs' gradients) -> weights' gradients`, in plain JAX on one batch and linear in
        the gradients. With it, `backward` returns None for the weights, and `vmap` and sharding are left to JAX.
      takes: As in `Kernel`.
    """

    def __init__(
        self,
        name: str,
        *,
        reference: Callable[..., Tree],
        shapes: Callable[..., tuple[Tree, Tree]],
        forward: Callable[..., tuple[Tree, Tree]],
        backward: Callable[..., tuple[Tree, Tree]],
        weight_gradient: Callable[..., Tree] | None = None,
        takes: Takes | None = None,
    ) -> None:
        self._reference, self._weight_gradient = reference, weight_gradient

        def forward_kernel(suffix: str, save: bool) -> Kernel:
            keep = lambda outputs, residuals: Results(None, outputs, residuals if save else None)
            return Kernel(
                name + suffix,
                shapes=lambda problem, weights, rows: keep(*shapes(problem, weights, *rows)),
                launch=lambda problem, weights, rows: keep(*forward(problem, weights, *rows, save)),
                reference=lambda problem, weights, rows: Results(rows=reference(problem, weights, *rows)),
                takes=takes,
            )

        self._infer, self._forward = forward_kernel("", save=False), forward_kernel("_fwd", save=True)
        self._backward = Kernel(
            f"{name}_bwd",
            shapes=lambda problem, weights, rows: Results(None if weight_gradient else weights, rows.inputs),
            launch=lambda problem, weights, rows: Results(*backward(problem, weights, *rows)),
            reference=self._pull_back,
            transpose=self._transpose_backward,
            reads=self._forward,
            takes=takes,
        )
        self._tangent = Kernel(
            f"{name}_jvp",
            shapes=lambda problem, weights, rows: Results(
                rows=shapes(problem, weights.values, rows.inputs, rows.indices)[0]
            ),
            launch=None,
            reference=self._push_forward,
            transpose=self._transpose_tangent,
        )

    def __call__(self, problem: BaseProblem, weights: Tree, inputs: Tree, indices: Tree = None) -> Tree:
        weights, (inputs, indices) = align(weights, (inputs, indices))
        fn = jax.custom_vjp(lambda weights, inputs, indices: self._infer(problem, weights, _Rows(inputs, indices)).rows)
        fn.defvjp(partial(self._vjp_forward, problem), partial(self._vjp_backward, problem))
        return _with_forward_mode(fn, weights, inputs, indices)

    def _vjp_forward(self, problem: BaseProblem, weights: Tree, inputs: Tree, indices: Tree) -> tuple[Tree, Tree]:
        _, outputs, residuals = self._forward(problem, weights, _Rows(inputs, indices))
        return outputs, (weights, inputs, indices, residuals, outputs if self._weight_gradient else None)

    def _vjp_backward(self, problem: BaseProblem, saved: Tree, cotangents: Tree) -> tuple[Tree, Tree, None]:
        weights, inputs, indices, residuals, outputs = saved
        d_weights, d_inputs, _ = self._backward(problem, weights, _LinearRows(inputs, indices, residuals, cotangents))
        if self._weight_gradient:
            d_weights = self._weight_gradient(problem, weights, inputs, indices, outputs, d_inputs)
        return d_weights, d_inputs, None

    def _restricted(
        self, problem: BaseProblem, weights: Tree, inputs: Tree, indices: Tree
    ) -> tuple[Tree, tuple[Tree, Tree]]:
        """The reference as a function of what the backward kernel differentiates, and those arguments."""
        if self._weight_gradient:
            return lambda _, inputs: self._reference(problem, weights, inputs, indices), (None, inputs)
        return lambda weights, inputs: self._reference(problem, weights, inputs, indices), (weights, inputs)

    def _pull_back(self, problem: BaseProblem, weights: Tree, rows: _LinearRows) -> Results:
        fn, at = self._restricted(problem, weights, rows.inputs, rows.indices)
        return Results(*jax.vjp(fn, *at)[1](rows.linear))

    def _push_forward(self, problem: BaseProblem, weights: _LinearWeights, rows: _LinearRows) -> Results:
        fn, at = self._restricted(problem, weights.values, rows.inputs, rows.indices)
        return Results(rows=jax.jvp(fn, at, (weights.tangents, rows.linear))[1])

    def _transpose_backward(
        self, problem: BaseProblem, weights: Tree, rows: _LinearRows, given: Results, axes: Axes
    ) -> tuple[Tree, _LinearRows]:
        out = self._tangent(problem, _LinearWeights(weights, given.sums), rows._replace(linear=given.rows), axes)
        return _blank(weights), rows.only(out.rows)

    def _transpose_tangent(
        self, problem: BaseProblem, weights: _LinearWeights, rows: _LinearRows, given: Results, axes: Axes
    ) -> tuple[_LinearWeights, _LinearRows]:
        out = self._backward(problem, weights.values, rows._replace(linear=given.rows), axes)
        return _LinearWeights(_blank(weights.values), out.sums), rows.only(out.rows)


def _with_forward_mode(fn: Callable[..., Tree], *args: Tree) -> Tree:
    """Calls a `custom_vjp` function, giving it the JVP that it lacks."""
    leaves, structure = jax.tree.flatten(args)
    flat = lambda *leaves: fn(*jax.tree.unflatten(structure, leaves))

    def jvp(primals: Tree, tangents: Tree) -> tuple[Tree, Tree]:
        live = {i: t for i, t in enumerate(tangents) if not isinstance(t, SymbolicZero)}
        restricted = lambda new: flat(*(new.get(i, a) for i, a in enumerate(primals)))
        out, pullback = jax.vjp(restricted, {i: primals[i] for i in live})
        return out, jax.linear_transpose(pullback, out)((live,))[0]

    wrapped = jax.custom_jvp(flat)
    wrapped.defjvp(jvp, symbolic_zeros=True)
    return wrapped(*leaves)
