"""Trains a transducer (RNN-T) to read lines of handwritten digits, with LSTMs as its encoder and predictor."""

import argparse
import time
from typing import NamedTuple

import handwriting
import jax
import jax.numpy as jnp
import optax
from flax import nnx
from handwriting import BLANK, COLUMNS, SIDE, Lines
from jax import Array

import jax_cudnn as jc
import jax_cudnn.nnx

ENCODER, PREDICTOR, JOINT, BATCH = 96, 16, 64, 32
State = tuple[Array, Array]  # The predictor's.


class Transducer(nnx.Module):
    """Scores the ten digits and the blank, from a frame and the digits read so far."""

    def __init__(self, rngs: nnx.Rngs) -> None:
        self.encoder = jax_cudnn.nnx.LSTM(COLUMNS * SIDE, ENCODER, bidirectional=True, rngs=rngs)
        self.predictor = jax_cudnn.nnx.LSTM(BLANK + 1, PREDICTOR, rngs=rngs)
        self.from_encoder = nnx.Linear(2 * ENCODER, JOINT, rngs=rngs)
        self.from_predictor = nnx.Linear(PREDICTOR, JOINT, rngs=rngs)
        self.scores = nnx.Linear(JOINT, BLANK + 1, rngs=rngs)

    def encode(self, lines: Lines) -> Array:
        y, _ = self.encoder(lines.frames, lengths=lines.frame_counts)
        return self.from_encoder(y)

    def predict(self, tokens: Array, state: State | None = None) -> tuple[Array, State]:
        y, state = self.predictor(jax.nn.one_hot(tokens, BLANK + 1), state)
        return self.from_predictor(y), state


def mean_loss(model: Transducer, lines: Lines) -> Array:
    predicted, _ = model.predict(jnp.pad(lines.digits, [(0, 0), (1, 0)], constant_values=BLANK))  # A blank starts it.
    return jc.rnnt_joint_loss(
        model.encode(lines),
        predicted,
        model.scores.kernel,
        model.scores.bias,
        lines.digits,
        logit_lengths=lines.frame_counts,
        label_lengths=lines.digit_counts,
        blank=BLANK,
    ).mean()


@nnx.jit
def train_step(model: Transducer, optimizer: nnx.Optimizer, lines: Lines) -> Array:
    loss, gradients = nnx.value_and_grad(mean_loss)(model, lines)
    optimizer.update(model, gradients)
    return loss


class Reading(NamedTuple):
    """How far greedy decoding has come in each line."""

    frame: Array
    count: Array
    digits: Array  # [B, T], padded with -1. So a line ends after as many digits as frames.
    predicted: Array  # [B, 1, JOINT]
    state: State


@nnx.jit
def read(model: Transducer, lines: Lines) -> Array:
    """Takes the likeliest move at each step: a blank goes to the next frame, and a digit feeds the predictor."""
    encoded = model.encode(lines)
    rows, frames = jnp.arange(len(encoded)), encoded.shape[1]
    is_reading = lambda now: (now.frame < lines.frame_counts) & (now.count < frames)

    def move(now: Reading) -> Reading:
        token = model.scores(jnp.tanh(encoded[rows, now.frame] + now.predicted[:, 0])).argmax(1)
        emits = is_reading(now) & (token != BLANK)
        predicted, state = model.predict(token[:, None], now.state)
        return Reading(
            frame=now.frame + ~emits,
            count=now.count + emits,
            digits=now.digits.at[rows, now.count].set(jnp.where(emits, token, -1)),
            predicted=jnp.where(emits[:, None, None], predicted, now.predicted),
            state=jax.tree.map(lambda new, old: jnp.where(emits[None, :, None], new, old), state, now.state),
        )

    zeros, nothing = jnp.zeros_like(rows), jnp.full((len(rows), frames), -1)
    start = Reading(zeros, zeros, nothing, *model.predict(jnp.full((len(rows), 1), BLANK)))
    return jax.lax.while_loop(lambda now: is_reading(now).any(), move, start).digits


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--steps", type=int, default=1000, help="training steps")
    args = parser.parse_args()
    if args.steps < 1:
        parser.error(f"--steps is {args.steps}; expected at least 1")

    write_lines, test = handwriting.load()
    model = Transducer(nnx.Rngs(0))
    schedule = optax.cosine_decay_schedule(1e-2, args.steps)
    optimizer = nnx.Optimizer(model, optax.chain(optax.clip_by_global_norm(1), optax.adam(schedule)), wrt=nnx.Param)

    print(jc.explain(mean_loss, model, write_lines(BATCH)))
    start = time.perf_counter()
    for step in range(1, args.steps + 1):
        loss = train_step(model, optimizer, write_lines(BATCH)).block_until_ready()
        if step % 100 == 0 or step in (1, args.steps):
            print(f"step {step:5}   loss {loss:7.3f}   {time.perf_counter() - start:5.1f} s", flush=True)
    print(f"Held-out character error rate: {handwriting.error_rate(read(model, test), test):.2%}")


if __name__ == "__main__":
    main()
