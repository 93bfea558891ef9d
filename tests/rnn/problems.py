"""Random recurrent problems, compared with the oracle in values and all gradients."""

import contextlib
import dataclasses
import random
from unittest import mock

import jax
import jax.numpy as jnp
import numpy as np

import jax_cudnn as jc
from jax_cudnn import _cuda as cuda
from jax_cudnn._rnn import choice, tiled
from jax_cudnn._rnn.cells import BY_ACTIVATION, GRU, LSTM
from jax_cudnn._rnn.problem import Problem
from rnn import oracle
from support import assert_close

CELLS = ("lstm", "gru", "tanh", "relu")
TOLERANCES = {"float64": 1e-12, "float32": 2e-5, "tf32": 3e-3, "float16": 4e-3, "bfloat16": 3e-2}


def fitting(sweep):
    """The plans of each kind. "streamed" has tiled ones for a GPU so small that modest layers do not fit it."""
    small = [dataclasses.replace(cuda.target(), multiprocessors=n, shared_bytes_per_block=48 * 1024) for n in (2, 3, 5)]
    plans = choice.fitting(sweep)
    fewer = [gpu for gpu in small if "tiled" in plans and gpu.multiprocessors <= cuda.target().multiprocessors]
    streamed = [plan for gpu in fewer for plan in tiled.plans(sweep, gpu) if plan.tiling.streamed]
    return plans | ({"streamed": streamed} if streamed else {})


def forcing(kind, seed=None):
    """Makes "fused" take a plan of this kind, or of "any" that fits: the quickest, or with a seed a random one."""

    def pick(sweep):
        by_kind = fitting(sweep)
        if kind not in (*by_kind, "any"):
            raise NotImplementedError(f"no {kind} plan fits")
        rng = random.Random(seed)
        plans = by_kind[rng.choice(list(by_kind)) if kind == "any" else kind]
        return min(plans, key=lambda plan: plan.microseconds) if seed is None else rng.choice(plans)

    return mock.patch.object(choice, "best", pick) if kind else contextlib.nullcontext()


def apply(cell, x, weights, state=None, **options):
    """Calls the public function for `cell`, with states as tuples."""
    if cell == "lstm":
        return jc.lstm(x, weights, state, **options)
    options |= {} if cell == "gru" else {"activation": cell}
    y, h = (jc.gru if cell == "gru" else jc.rnn)(x, weights, state and state[0], **options)
    return y, (h,)


@dataclasses.dataclass
class Case:
    cell: str = "lstm"
    dtype: str = "float32"
    batch: int = 5
    steps: int = 7
    features: int = 6
    hidden: int = 12
    layers: int = 1
    reverses: tuple = (False,)
    projection: int | None = None
    bias: bool = True
    ragged: bool = False
    masked: bool = False
    resets: bool = False
    flag_dtype: str = "bool"
    batch_shape: tuple | None = None  # How the call lays out the `batch` rows.
    bad_row: bool = False
    cell_clip: float | None = None
    time_major: bool = False
    precision: str | None = None
    cotangent_scale: float = 1.0
    seed: int = 0

    def is_taken_by(self, implementation):
        """The table of what each implementation supports."""
        if implementation == "cudnn":
            return not self.resets and (self.projection or 0) < self.hidden
        return True

    def data(self):
        rng, dtype, count = np.random.default_rng(self.seed), jnp.dtype(self.dtype), len(self.reverses)
        normal = lambda *shape, scale=1.0: (scale * rng.normal(size=shape)).astype(dtype)
        rows, out = {"lstm": 4, "gru": 3}.get(self.cell, 1) * self.hidden, self.projection or self.hidden
        matrix = lambda n, k: normal(n, k, scale=0.7 / np.sqrt(k))
        weights = [
            jc.CellWeights(
                matrix(rows, self.features if i < count else count * out),
                matrix(rows, out),
                *(normal(rows, scale=0.3) if self.bias else None for _ in range(2)),
                matrix(out, self.hidden) if self.projection else None,
            )
            for i in range(self.layers * count)
        ]
        sizes = (out, self.hidden)[: 1 + (self.cell == "lstm")]
        state, d_state = (
            tuple(normal(len(weights), self.batch, n, scale=s) for n in sizes) for s in (0.5, self.cotangent_scale)
        )
        x = normal(self.batch, self.steps, self.features)
        dy = normal(self.batch, self.steps, count * out, scale=self.cotangent_scale)
        lengths = rng.integers(0, self.steps + 1, self.batch) if self.ragged else None
        if self.ragged:
            padding = np.arange(self.steps) >= lengths[:, None]
            x[padding], dy[padding] = np.nan, np.nan
        resets = rng.random((self.batch, self.steps)) < 0.2 if self.resets else None
        mask = rng.random((self.batch, self.steps)) < rng.uniform(0.2, 1.2, (self.batch, 1)) if self.masked else None
        if self.masked:
            x[~mask], dy[~mask] = np.nan, np.nan
        typed = lambda flags: (flags * rng.choice([-2, 1, 3], flags.shape)).astype(jnp.dtype(self.flag_dtype))
        return (x, weights, state, dy, d_state), dict(
            lengths=lengths, **jax.tree.map(typed, dict(mask=mask, resets=resets))
        )

    def function(self, implementation):
        """Maps `data()` to the results and the gradients."""
        options = dict(bidirectional=len(self.reverses) == 2, reverse=self.reverses == (True,))
        options |= dict(time_major=self.time_major, precision=self.precision, implementation=implementation)
        options |= {"cell_clip": self.cell_clip} if self.cell_clip else {}
        batch = (self.batch,) if self.batch_shape is None else self.batch_shape

        def split(tree, axis=0):
            return jax.tree.map(lambda a: a.reshape(a.shape[:axis] + batch + a.shape[axis + 1 :]), tree)

        def merge(tree, axis=0):
            return jax.tree.map(lambda a: a.reshape(*a.shape[:axis], self.batch, *a.shape[axis + len(batch) :]), tree)

        def lay_out(tree):
            return jax.tree.map(lambda a: jnp.moveaxis(a, len(batch), 0) if self.time_major else a, split(tree))

        def run(x, weights, state, dy, d_state, lengths, mask, resets):
            def forward(x, weights, state):
                indices = dict(lengths=split(lengths), mask=lay_out(mask), resets=lay_out(resets))
                y, state = apply(self.cell, lay_out(x), weights, split(state, 1), **indices, **options)
                return merge(jnp.moveaxis(y, 0, -2) if self.time_major else y), merge(state, 1)

            out, pullback = jax.vjp(forward, x, weights, state)
            return out, pullback((dy, d_state))

        return jax.jit(run)

    def expected(self, arrays, indices):
        return oracle.run(self.cell, *arrays, **indices, reverses=self.reverses, cell_clip=self.cell_clip)

    def check(self, implementation):
        arrays, indices = self.data()
        bad = self.bad_row and self.ragged and self.batch > 0
        if bad:
            indices["lengths"][0] = 0
        expected = self.expected(arrays, indices)
        if bad:
            indices["lengths"][0] = (-1, self.steps + 1, 2**31 - 1, -(2**31))[self.seed % 4]
        with jax.enable_x64(self.dtype == "float64"):
            actual = jax.tree.map(np.array, self.function(implementation)(*arrays, **indices))
        assert {a.dtype.name for a in jax.tree.leaves(actual)} == {self.dtype}
        if bad:
            for got, wanted in zip(_first_rows(actual), _first_rows(expected)):
                assert np.isnan(got).all()
                got[...] = wanted[...] = 0
        coarse = self.dtype == "float32" and self.precision != "highest" and jax.default_backend() != "cpu"
        tolerance = TOLERANCES["tf32" if coarse else self.dtype]
        assert_close(actual[0], expected[0], tolerance)
        # Rounding can put a value on the other side of a kink, which changes its gradient wholly.
        has_kinks = (self.cell == "relu" or self.cell_clip) and tolerance > 1e-4
        assert_close(actual[1], expected[1], 1.5 * np.sqrt(tolerance) if has_kinks else tolerance)


def problem_of(case, clusters=True):
    """What a call with this case's options gives its implementation."""
    return Problem(
        cell={"lstm": LSTM, "gru": GRU, **BY_ACTIVATION}[case.cell],
        batch=case.batch,
        steps=case.steps,
        hidden=case.hidden,
        widest_input=case.features,
        projection=case.projection,
        reverses=case.reverses,
        ragged=case.ragged,
        has_resets=case.resets,
        dropout=0.0,
        cell_clip=case.cell_clip,
        time_major=False,
        dtype=jnp.dtype(case.dtype),
        precision=case.precision,
        allow_clusters=clusters,
        has_own_state_type=False,
    )


def _first_rows(results):
    (y, state), (dx, _, d_state) = results
    return [y[0], dx[0], *(s[:, 0] for s in (*state, *d_state))]


def draw(seed):
    rng = np.random.default_rng(seed)
    pick = lambda *options: options[rng.integers(len(options))]
    cell, dtype = pick("lstm", *CELLS), pick("float32", "float32", "bfloat16", "float16", "float64")
    # With very few units, cancellation in one sum can decide a whole leaf's relative error.
    hidden = int(pick(rng.integers(8, 40), rng.integers(8, 140), rng.integers(8, 600)))
    case = Case(
        cell=cell,
        dtype=dtype,
        batch=int(pick(0, 1, *rng.integers(2, 45, 10))),
        steps=int(pick(0, 1, *rng.integers(2, 12, 10))),
        features=int(rng.integers(3, 20)),
        hidden=hidden,
        layers=pick(1, 1, 1, 2),
        reverses=pick((False,), (True,), (False, True)),
        projection=pick(None, None, None, int(rng.integers(4, hidden + 3))) if cell == "lstm" else None,
        bias=pick(True, True, False),
        ragged=pick(True, True, False),
        resets=pick(True, False, False),
        bad_row=pick(True, False, False),
        cell_clip=pick(None, None, 0.625) if cell == "lstm" else None,  # cuDNN rounds it to float32.
        time_major=pick(True, False),
        precision=pick(None, None, "highest"),
        masked=pick(True, False),
        flag_dtype=pick("bool", "bool", "float32", "bfloat16", "int32", "uint8"),
        seed=seed,
    )
    first = pick(*(n for n in range(1, 5) if case.batch % n == 0))
    several = pick((first, case.batch // first), (case.batch // first, 1, first))
    return dataclasses.replace(case, batch_shape=pick(None, () if case.batch == 1 else None, several))


def check_random_problem(seed, implementation):
    """Returns False if the implementation refused the problem, as the table says it must."""
    case = draw(seed)
    try:
        with forcing("any" if seed % 3 == 1 else None, seed):
            case.check(implementation)
    except NotImplementedError:
        assert not case.is_taken_by(implementation), case
        return False
    except AssertionError as error:
        raise AssertionError(f"{case}: {error}") from error
    assert case.is_taken_by(implementation), case
    return True
