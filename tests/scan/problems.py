"""Random steps, checked against `lax.scan` in float64.

A step is drawn for one row, as a chain of operations on what came before. `vmap` then lays rows and seeds on any axes.
"""

import contextlib
import dataclasses
from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax, nn

import jax_cudnn as jc
from scan.machines import jit
from support import assert_close
from support.stand_in import DEFAULT_EMITTERS


@jax.custom_vjp
def halved_gradient(a):
    return jnp.tanh(a)


halved_gradient.defvjp(lambda a: (jnp.tanh(a), a), lambda a, g: (g / (2 + a * a),))

SMOOTH = [jnp.tanh, jnp.sin, jnp.arctan, nn.sigmoid, nn.softplus, nn.silu, nn.gelu, nn.mish, nn.log_sigmoid, nn.elu]
SMOOTH += [nn.soft_sign, nn.squareplus, partial(nn.gelu, approximate=False), halved_gradient, jax.checkpoint(jnp.cos)]
KINKED = [
    nn.relu,
    nn.relu6,
    nn.leaky_relu,
    nn.hard_tanh,
    nn.hard_silu,
    nn.selu,
    jnp.abs,
    lambda a: jnp.clip(a, -1, 0.5),
]
UNFUSABLE = {"sort": jnp.sort, "cumlogsumexp": lax.cumlogsumexp, "scatter": lambda a: a.at[1:].set(0)}


class Draw:
    """Traces one row's step. The same seed gives the same step; the first trace also draws its weights."""

    def __init__(self, problem, weights):
        self.rng, self.problem, self.weights, self.used = np.random.default_rng(problem.seed), problem, weights, 0

    def pick(self, *choices):
        return choices[self.rng.integers(len(choices))]

    def weight(self, *shape):
        self.used += 1
        if self.used > len(self.weights):
            self.weights.append(shape)
            return jnp.zeros(shape, self.problem.dtype)
        return self.weights[self.used - 1]

    def fit(self, a, width):
        """Gives `a` another width."""
        if len(a) == width and self.pick(True, True, False):
            return a
        if self.problem.has_products and self.pick(True, True, False):
            return self.pick(lambda w: a @ w, lambda w: w.T @ a)(self.weight(len(a), width))
        start = self.pick(0, 0, self.rng.integers(len(a)))
        return jnp.tile(a, 2 + width // len(a))[start : start + width]

    def parts(self, a):
        return self.pick(*(count for count in (2, 3, 4, 1) if len(a) % count == 0))

    def operation(self, a, b, done, noise):
        units, parts = self.problem.units, self.parts(a)
        heads = a.reshape(parts, -1)
        centre = lambda v: (v - v.mean(-1, keepdims=True)) * lax.rsqrt(v.var(-1, keepdims=True) + 0.5)
        choices = [
            lambda: self.pick(*SMOOTH, *KINKED * self.problem.is_sharp)(a),
            lambda: self.pick(*SMOOTH)(a + self.weight(len(a))),
            lambda: self.pick(jnp.add, jnp.subtract, jnp.logaddexp)(a, self.fit(b, len(a))),
            lambda: a * nn.sigmoid(self.fit(b, self.pick(len(a), len(a), 1))),
            lambda: jnp.concatenate([a, b])[: 6 * units],
            lambda: self.pick(*jnp.split(a, parts)),
            lambda: self.pick(a[::-1], jnp.roll(a, 1), a[::2], heads.T.ravel(), jnp.pad(a, (1, 2)), jnp.repeat(a, 2)),
            lambda: self.pick(centre, nn.softmax, nn.log_softmax)(self.pick(a, heads, heads.T)).ravel(),
            lambda: a * lax.rsqrt(jnp.mean(a * a) + 0.5) * self.weight(len(a)),
            lambda: self.pick(jnp.mean, nn.logsumexp, *[jnp.max, jnp.min] * self.problem.is_sharp)(
                heads, self.pick(0, 1)
            ),
            lambda: self.pick(jnp.where, lambda *args: lax.cond(args[0], lambda: args[1], lambda: args[2]))(
                done, a / 2, a
            ),
            lambda: a * (1 + noise(a.shape)),
            lambda: self.pick(
                lambda: jnp.cumsum(nn.softmax(heads), 1).ravel(),
                lambda: heads.at[-1].set(jnp.sin(heads[0])).ravel(),
                lambda: lax.fori_loop(0, 2, lambda i, a: jnp.sin(a + i), a),
                lambda: a * nn.one_hot(a.argmax(), len(a), dtype=a.dtype) if self.problem.is_sharp else a,
            )(),
            lambda: a * jnp.tanh(a @ self.fit(b, len(a)) / len(a)),
            lambda: jnp.tanh(jnp.einsum("hk,h->k", heads, self.fit(b, parts))),
        ]
        products = [
            lambda: a @ self.weight(len(a), self.pick(units, units, 2 * units, 3)),
            lambda: jnp.concatenate([a, b]) @ self.weight(len(a) + len(b), self.pick(1, 2, 3) * units),
            lambda: jnp.einsum("hk,khn->hn", heads, self.weight(len(a) // parts, parts, len(a) // parts)).ravel(),
        ]
        return self.pick(*choices, *products * (2 * self.problem.has_products))()

    def step(self, carry, inputs):
        states, count, key, total = carry
        (x, done), keys, dtype = inputs, [key], self.problem.dtype

        def noise(shape):
            keys[0], own = jax.random.split(keys[0])
            return jax.random.bernoulli(own, np.float32(0.5), shape).astype(dtype) / 4

        values = [jnp.sin(count.astype(dtype) + x), *states]
        for _ in range(self.rng.integers(2, 9)):
            values.append(self.operation(self.pick(*values[-2:]), self.pick(*values), done, noise))
        kept = lambda state: self.pick(*states, state, state)
        mixed = [self.fit(self.pick(*values[-2:]), len(s)) + self.fit(kept(s), len(s)) / 2 for s in states]
        if self.problem.obstacle in UNFUSABLE:
            mixed[0] = UNFUSABLE[self.problem.obstacle](mixed[0] + states[0])
        new = [jnp.tanh(a + self.fit(values[0], len(a))) for a in mixed]
        outputs = self.pick(new[0], states[0]), self.pick(*values[1:]), self.fit(new[-1], 2)
        return (new, count + 1, keys[0], total + new[0].mean()), outputs


@dataclasses.dataclass(frozen=True)
class Problem:
    seed: int
    dtype: str
    units: int
    widths: tuple
    steps: int
    rows: tuple  # The size and the place of each mapped axis, innermost first.
    seeds: int  # How many sets of weights there are; 0 for no such axis.
    reverse: bool
    has_products: bool
    is_sharp: bool  # Whether rounding is fine enough that no kink is crossed.
    obstacle: str | None


def draw_problem(seed, dtype=None, largest=160):
    rng = np.random.default_rng([seed, 1])
    pick = lambda *choices: choices[rng.integers(len(choices))]
    dtype = dtype or pick("float32", "float32", "bfloat16", "float16")
    units, has_products = min(largest, pick(1, 4, 6, 12, 24, 40, 72, 160)), pick(True, True, False)
    widths = tuple(pick(units, units, 2 * units, 5) for _ in range(pick(1, 2, 2, 3)))
    rows = pick([], [(3, 0)], [(9, 0)], [(1, 0)], [(4, -1)], [(2, 0), (5, 0)], [(3, -1), (2, 0)], [(35, 0)])
    obstacle = pick(*[None] * 20, *UNFUSABLE, "mixes rows")
    if obstacle:
        units, widths, rows = 4, (4, *widths[1:]), [(3, 0)]
    is_sharp = dtype == "float64" or (dtype == "float32" and not has_products)
    options = pick(0, 0, 0, 2), pick(False, False, True), has_products, is_sharp, obstacle
    return Problem(seed, dtype, units, widths, pick(1, 2, 5, 7), tuple(rows), *options)


def make(problem):
    """`run(scan, floats)`, which gives results and gradients, and the floats to run it on."""
    rng, shapes = np.random.default_rng([problem.seed, 2]), []
    normal = lambda *shape: rng.normal(size=shape).astype(jnp.dtype(problem.dtype))
    states = [normal(width) for width in problem.widths]
    others = np.int32(0), jax.random.key(0), normal()
    jax.eval_shape(Draw(problem, shapes).step, (states, *others), (normal(3), False))

    def with_rows(*shape):
        for size, axis in problem.rows:
            shape = (size, *shape) if axis == 0 else (*shape, size)
        return shape

    seeds, rows = (problem.seeds,) * bool(problem.seeds), with_rows()
    weights = [(normal(*seeds, *shape) * shape[0] ** -0.5).astype(problem.dtype) for shape in shapes]
    floats = weights, [normal(*with_rows(width)) for width in problem.widths], normal(problem.steps, *with_rows(3))
    done, keys = rng.random((problem.steps, *rows)) < 0.3, jax.random.split(jax.random.key(1), rows)

    def forward(scan, weights, states, x):
        in_its_dtype = dataclasses.replace(problem, dtype=x.dtype.name)
        step = lambda carry, inputs: Draw(in_its_dtype, weights).step(carry, inputs)
        for _, axis in problem.rows:
            step = jax.vmap(step, ((axis, None, axis, axis), axis), ((axis, None, axis, axis), axis))

        def mixing(carry, inputs):
            (state, *rest), outputs = step(carry, inputs)
            mixed = jnp.tanh((carry[0][0] - carry[0][0].mean(0, keepdims=True)) @ jnp.eye(4, dtype=x.dtype) + state[0])
            return ([mixed, *state[1:]], *rest), outputs

        init = states, np.int32(0), keys, jnp.zeros(rows, x.dtype)
        body = mixing if problem.obstacle == "mixes rows" else step
        (states, count, key, total), outputs = scan(body, init, (x, done), reverse=problem.reverse)
        return (states, total, outputs), (count, jax.random.key_data(key))

    def run(scan, floats):
        fn = partial(forward, scan)
        if problem.seeds:
            fn = jax.vmap(fn, (0, None, None), axis_size=problem.seeds)
        out, pullback, exact = jax.vjp(fn, *floats, has_aux=True)
        flat = lambda tree: jnp.concatenate([a.ravel() for a in jax.tree.leaves(tree)])
        return (flat(out), flat(pullback(jax.tree.map(jnp.cos, out)))), exact

    return run, floats


def tolerance(problem):
    single = 5e-3 if problem.has_products else 2e-5
    return {"float64": 1e-10, "float32": single, "float16": 1e-2, "bfloat16": 6e-2}[problem.dtype]


def check(problem, implementation="fused"):
    """Returns False if the step was refused, as it must be where it holds an obstacle, and may be if it is large."""
    with jax.enable_x64() if problem.dtype == "float64" else contextlib.nullcontext():
        run, floats = make(problem)
        try:
            actual, exact = jit(partial(run, partial(jc.scan, implementation=implementation)))(floats)
        except NotImplementedError as error:
            reason = problem.obstacle or (problem.units > 72 and problem.has_products and "do not fit")
            assert reason, f"{problem}: {error}"
            assert reason in str(error) and "problems.py:" in str(error), f"{problem}: {error}"
            return False
    assert not (problem.obstacle and implementation == "fused"), f"{problem} was fused"
    with jax.enable_x64(), jax.default_device(jax.devices("cpu")[0]):
        # Fused by XLA, a maximum's operand may be computed twice and differ, which makes its gradient NaN.
        # Without fusion, only the default emitters get every gradient right.
        options = {"xla_disable_hlo_passes": "fusion", **DEFAULT_EMITTERS}
        oracle = jax.jit(partial(run, lax.scan), compiler_options=options)
        expected, expected_exact = oracle(jax.tree.map(lambda a: a.astype("d"), floats))
    try:
        np.testing.assert_equal(jax.device_get(exact), jax.device_get(expected_exact))
        assert_close(actual, expected, tolerance(problem))
    except AssertionError as error:
        raise AssertionError(f"{problem}: {error}") from error
    return True


def check_random_problem(seed, implementation):
    return implementation != "cudnn" and check(draw_problem(seed), implementation)
