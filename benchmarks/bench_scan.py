"""Scans over the cells of tests/scan/cells.py: the output and all gradients, beside `lax.scan`, rolled and unrolled."""

import dataclasses
import sys
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import measure
import numpy as np
from measure import jax
from row import Cost, Row, ours

import jax_cudnn as jc

sys.path.append(str(Path(__file__).parent.parent / "tests"))
from scan.cells import CELLS

jnp = jax.numpy
MEMORY_LIMIT = 1.25  # Times `lax.scan`'s peak.
# These cells magnify rounding until nothing agrees, so they are checked over a few steps, each with this tolerance.
CHAOTIC, FEW_STEPS = {"norm_lstm": 5e-3, "spiking": 0.3}, 4


class Data(NamedTuple):
    """A call's arguments, time first."""

    params: Any
    x: Any
    dy: Any
    done: Any


@dataclasses.dataclass(frozen=True)
class Shape:
    """A scan's problem. It has as many inputs as hidden units."""

    cell: str
    dtype: str = "float32"
    steps: int = 256
    batch: int = 32
    hidden: int = 256
    training: bool = True

    def __str__(self) -> str:
        traits = [self.dtype] * (self.dtype != "float32") + ["no gradients"] * (not self.training)
        return "; ".join([f"`{self.cell}`", f"{self.steps}, {self.batch}, {self.hidden}", *traits])

    def _cell(self) -> tuple[Any, Callable[..., Any], Callable[..., Any]]:
        """The same weights each time, and the cell's `init` and `step`."""
        rng = np.random.default_rng(0)
        draw = lambda *shape: (rng.standard_normal(shape, np.float32) * shape[0] ** -0.5).astype(jnp.dtype(self.dtype))
        return CELLS[self.cell](draw, self.hidden, self.hidden)

    def types(self) -> Data:
        params, init, step = self._cell()
        x = jax.ShapeDtypeStruct((self.steps, self.batch, self.hidden), self.dtype)
        done = jax.ShapeDtypeStruct((self.steps, self.batch), bool)
        y = jax.eval_shape(lambda p, *xs: jax.lax.scan(partial(step, p), init(self.batch), xs)[1], params, x, done)
        return Data(jax.eval_shape(lambda: params), x, y, done)

    def data(self) -> Data:
        types = self.types()
        done = np.random.default_rng(1).random(types.done.shape) < 0.02
        return jax.device_put(Data(self._cell()[0], measure.normal(types.x), measure.normal(types.dy), done))

    def call(self, scan: Callable[..., Any]) -> Callable[..., Any]:
        """A function of `*Data`, which gives the output and, in training, the gradients."""
        _, init, step = self._cell()

        def run(params: Any, x: Any, dy: Any, done: Any) -> Any:
            first = jax.tree.map(lambda a: a.astype(x.dtype), init(self.batch))
            forward = lambda params, x: scan(partial(step, params), first, (x, done))[1]
            if not self.training:
                return (forward(params, x),)
            y, pullback = jax.vjp(forward, params, x)
            return y, *pullback(dy)

        return run

    def ours(self, implementation: str | None = None, unroll: int = 1) -> Callable[..., Any]:
        return self.call(partial(jc.scan, unroll=unroll, implementation=implementation))

    def plain(self, unroll: int = 1) -> Callable[..., Any]:
        return self.call(partial(jax.lax.scan, unroll=unroll))

    def expected(self, data: Data) -> Any:
        """`lax.scan` in true float32."""
        with jax.default_matmul_precision("highest"):
            return jax.jit(self.plain())(*jax.tree.map(lambda a: a.astype("f") if a.dtype == self.dtype else a, data))


def error_over_few_steps(shape: Shape, actual: Any, expected: Any) -> float:
    """That of the timed output's first steps, or of the kernels' output and gradients on as short a problem."""
    short = dataclasses.replace(shape, steps=FEW_STEPS)
    data = short.data()
    return measure.relative_error(
        (actual[0][:FEW_STEPS], jax.jit(short.ours("fused"))(*data)), (expected[0][:FEW_STEPS], short.expected(data))
    )


def make_row(name: str) -> Row:
    shape, target = SHAPES[name]
    data = shape.data()
    own = dataclasses.replace(ours(shape.ours, *data, short=False, native=("fused",)), xla=[])  # That is `lax.scan`.
    rolled = measure.in_jax("lax.scan", shape.plain(), *data, comparable=False)
    unrolled = measure.in_jax("lax.scan ×16", shape.plain(16), *data, comparable=False)

    def costs(figures: dict[str, Any]) -> dict[str, Cost]:
        plain = rolled().megabytes
        return {"lax.scan MB": Cost(plain), "Memory ratio": Cost(figures["MB"] / plain, MEMORY_LIMIT)}

    tolerance = CHAOTIC.get(shape.cell, 5e-3 if shape.dtype == "float32" else 3e-2)
    error = partial(error_over_few_steps, shape) if shape.cell in CHAOTIC else measure.relative_error
    return Row(
        str(shape), target, own, [rolled, unrolled], partial(shape.expected, data), tolerance, error, costs=costs
    )


SHAPES = {
    "concat_lstm": (Shape("concat_lstm"), 6),
    "reset_gru": (Shape("reset_gru"), 8),
    "original_gru": (Shape("original_gru"), 5.5),
    "norm_lstm": (Shape("norm_lstm"), 7),
    "norm_gru": (Shape("norm_gru"), 6),
    "slstm": (Shape("slstm"), 6),
    "rate_network": (Shape("rate_network"), 7),
    "spiking": (Shape("spiking"), 7),
    "diagonal": (Shape("diagonal"), 7),
    "big_policy": (Shape("reset_gru", "bfloat16", 128, 256, 512), 3),
    "world": (Shape("norm_gru", "bfloat16", 64, 16, 1024), 2),
    "long": (Shape("diagonal", "bfloat16", 4096, 8, 1024), 10),
}
ROWS = {name: partial(make_row, name) for name in SHAPES}
