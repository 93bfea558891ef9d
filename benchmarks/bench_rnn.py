"""Recurrent layers: the output and all gradients, beside PyTorch, Flax and jax.experimental.rnn."""

import dataclasses
from collections.abc import Callable
from functools import partial
from typing import Any

import flax.linen as nn
import jax
import jax.numpy as jnp
import measure
import numpy as np
import torch
from jax.experimental import rnn as experimental
from measure import Row
from torch.nn.utils.rnn import pack_padded_sequence, pad_packed_sequence

import jax_cudnn as jc

TORCH_TYPES = {"bfloat16": (torch.bfloat16, torch.float16), "float32": (torch.float32,)}


@dataclasses.dataclass(frozen=True)
class Shape:
    cell: str
    dtype: str
    steps: int
    batch: int
    features: int
    hidden: int
    layers: int = 1
    bidirectional: bool = False
    ragged: bool = False
    resets: bool = False
    training: bool = True
    precision: str | None = None

    @property
    def is_short(self) -> bool:
        return self.steps * (1 + self.training) <= 256

    def data(self) -> tuple[Any, ...]:
        """x, weights, dy, lengths and resets."""
        rng, directions = np.random.default_rng(0), 1 + self.bidirectional
        sizes = dict(num_layers=self.layers, bidirectional=self.bidirectional, dtype=self.dtype)
        shapes = jax.eval_shape(
            lambda: jc.init_weights(jax.random.key(0), self.cell, self.features, self.hidden, **sizes)
        )
        bound = self.hidden**-0.5
        weights = jax.tree.map(lambda s: rng.uniform(-bound, bound, s.shape).astype(s.dtype), shapes)
        normal = lambda n: rng.standard_normal((self.batch, self.steps, n), "f").astype(jnp.dtype(self.dtype))
        lengths = rng.integers(self.steps // 2, self.steps + 1, self.batch) if self.ragged else None
        resets = rng.random((self.batch, self.steps)) < 0.02 if self.resets else None
        return jax.device_put((normal(self.features), weights, normal(directions * self.hidden), lengths, resets))

    def with_gradients(self, forward: Callable[..., Any]) -> Callable[..., Any]:
        def run(x: Any, weights: Any, dy: Any, *indices: Any) -> Any:
            if not self.training:
                return forward(x, weights, *indices)
            y, pullback = jax.vjp(lambda x, weights: forward(x, weights, *indices), x, weights)
            return y, pullback(dy.astype(y.dtype))

        return run

    def ours(self, implementation: str | None) -> Callable[..., Any]:
        op = partial(getattr(jc, self.cell), bidirectional=self.bidirectional, precision=self.precision)
        op = partial(op, implementation=implementation)
        return self.with_gradients(lambda x, w, lengths, resets: op(x, w, lengths=lengths, resets=resets)[0])


def pytorch(
    shape: Shape, dtype: torch.dtype, data: Any
) -> tuple[Callable[[], Any], list[torch.Tensor], Callable[[], Any]]:
    """PyTorch at its best: time-major and packed beforehand. Returns the call, its inputs, and its results as ours."""
    x, weights, dy, lengths, _ = data
    tensor = lambda a: torch.tensor(np.asarray(a).astype("f"), device="cuda").to(dtype)
    kind = {"lstm": torch.nn.LSTM, "gru": torch.nn.GRU}[shape.cell]
    module = kind(
        shape.features, shape.hidden, shape.layers, bidirectional=shape.bidirectional, device="cuda", dtype=dtype
    )
    for parameter, value in zip(module.parameters(), jax.tree.leaves(weights), strict=True):
        parameter.data.copy_(tensor(value))
    x, dy = (tensor(a).transpose(0, 1).contiguous() for a in (x, dy))
    wrap, unwrap = (lambda t: t), (lambda t: t.transpose(0, 1))
    if shape.ragged:
        packed, packed_dy = (pack_padded_sequence(t, np.array(lengths), enforce_sorted=False) for t in (x, dy))
        x, dy, wrap = packed.data, packed_dy.data, lambda t: packed._replace(data=t)
        unwrap = lambda t: pad_packed_sequence(wrap(t), batch_first=True, total_length=shape.steps)[0]
    inputs = [x.requires_grad_(), *module.parameters()]

    def run() -> list[torch.Tensor]:
        with torch.set_grad_enabled(shape.training):
            y = module(wrap(x))[0]
        y = y.data if shape.ragged else y
        return [y, *torch.autograd.grad(y, inputs, dy)] if shape.training else [y]

    return run, [*inputs, dy], lambda: [unwrap(t) if i < 2 else t for i, t in enumerate(run())]


def time_flax(shape: Shape, data: Any) -> float:
    kind = {"lstm": nn.OptimizedLSTMCell, "gru": nn.GRUCell}[shape.cell]
    cell = partial(kind, shape.hidden, param_dtype=shape.dtype, recurrent_kernel_init=nn.initializers.zeros)

    class Stack(nn.Module):
        @nn.compact
        def __call__(self, x: Any, lengths: Any, resets: Any) -> Any:
            if resets is not None:
                step = lambda cell, h, now: cell(jnp.where(now[1][:, None], 0, h), now[0])
                scan = nn.scan(step, variable_broadcast="params", split_rngs={"params": False}, in_axes=1, out_axes=1)
                return scan(cell(), jnp.zeros((shape.batch, shape.hidden), x.dtype), (x, resets))[1]
            for _ in range(shape.layers):
                layer = nn.Bidirectional(nn.RNN(cell()), nn.RNN(cell())) if shape.bidirectional else nn.RNN(cell())
                x = layer(x, seq_lengths=lengths)
            return x

    x, _, dy, *indices = data
    shapes = jax.eval_shape(Stack().init, jax.random.key(0), x, *indices)
    rng = np.random.default_rng(0)
    params = jax.device_put(jax.tree.map(lambda s: rng.uniform(-0.05, 0.05, s.shape).astype(s.dtype), shapes))
    run = shape.with_gradients(lambda x, params, *indices: Stack().apply(params, x, *indices))
    return measure.time_jax(run, x, params, dy, *indices)[0]


def time_experimental(shape: Shape, data: Any) -> float:
    """It has only the LSTM, in float32."""
    x, _, dy, lengths, _ = data
    sizes = shape.features, shape.hidden, shape.layers
    weights = experimental.init_lstm_weight(jax.random.key(0), *sizes, shape.bidirectional)
    zeros = jnp.zeros((shape.layers * (1 + shape.bidirectional), shape.batch, shape.hidden))
    lengths = jnp.full(shape.batch, shape.steps, jnp.int32) if lengths is None else lengths
    forward = lambda x, w, n: experimental.lstm(x, zeros, zeros, w, n, *sizes, 0.0, shape.bidirectional)[0]
    return measure.time_jax(shape.with_gradients(forward), x.astype("f"), weights, dy.astype("f"), lengths)[0]


def measure_row(name: str, shape: Shape, target: float | None, everyone: bool = True) -> Row:
    data, row = shape.data(), Row(name, {}, {}, target)
    names = ["default", "fused", "cudnn", "xla"] if everyone else ["default"]
    if shape.resets:
        names.remove("cudnn")
        expected = jax.jit(shape.ours("xla"))(
            *jax.tree.map(lambda a: a.astype("f") if a.dtype == shape.dtype else a, data)
        )
    else:
        expected = pytorch(shape, torch.float64, data)[2]()
    for implementation in names:
        run = shape.ours(None if implementation == "default" else implementation)
        row.ours[implementation], peak, results = measure.time_jax(
            run, *data, short=shape.is_short and implementation in ("default", "fused")
        )
        error = measure.check(
            f"{name}, {implementation}", results, expected, 2e-3 if shape.dtype == "float32" else 2e-2
        )
        if implementation == "default":
            sweeps = shape.steps * shape.layers * (1 + shape.training)
            row.notes |= {"us/step": row.ours["default"] * 1e3 / sweeps, "error": error, "MB": peak}
    peaks = {}
    for dtype in () if shape.resets else TORCH_TYPES[shape.dtype]:
        run, inputs, _ = pytorch(shape, dtype, data)
        row.peers[str(dtype)], peaks[str(dtype)] = measure.time_torch(run, *inputs)
    if peaks:
        row.notes["torch MB"] = peaks[min(row.peers, key=row.peers.__getitem__)]
    if everyone:
        row.peers["flax"] = time_flax(shape, data)
        if shape.cell == "lstm":
            row.peers["jax.experimental"] = time_experimental(shape, data)
    return row


SHAPES = {
    "small": (Shape("lstm", "bfloat16", 100, 64, 128, 128), 5),
    "medium": (Shape("lstm", "bfloat16", 256, 32, 256, 256), 4),
    "large": (Shape("lstm", "bfloat16", 256, 32, 512, 512), 2.5),
    "speech": (Shape("lstm", "bfloat16", 400, 32, 80, 320, layers=3, bidirectional=True, ragged=True), 15),
    "gru": (Shape("gru", "bfloat16", 256, 32, 256, 256), 10),
    "float32": (Shape("lstm", "float32", 256, 32, 256, 256), 8),
    "wide": (Shape("lstm", "bfloat16", 256, 64, 1024, 1024), 1.2),
    "gru_resets": (Shape("gru", "float32", 256, 32, 256, 256, resets=True), None),
    "one_row_inference": (Shape("lstm", "bfloat16", 256, 1, 256, 256, training=False), None),
    "hidden200_batch21": (Shape("lstm", "bfloat16", 256, 21, 200, 200), None, False),
    "hidden384": (Shape("lstm", "bfloat16", 256, 32, 384, 384), None, False),
    "batch512": (Shape("lstm", "bfloat16", 256, 512, 256, 256), None, False),
}
ROWS = {name: partial(measure_row, name, *row) for name, row in SHAPES.items()}
