"""Trains a recurrent agent with PPO (Schulman et al., 2017) to remember a cue, with and without `fuse_scans`.

An episode starts with one of four cues. After a blank wait of random length comes a prompt, and the agent earns 1 if
its action then names the cue. Without memory it earns 0.25.

This is plain Flax, but for one line in `main`. On an NVIDIA GPU, that line fuses the steps of each pass of the GRU
over a rollout into one kernel. Anywhere else it changes nothing.
"""

import argparse
import time
from collections.abc import Callable
from functools import partial
from typing import NamedTuple

import flax.linen as nn
import jax
import jax.numpy as jnp
import optax
from flax.training.train_state import TrainState
from jax import Array, lax

import jax_cudnn as jc

CUES, SHORTEST, LONGEST = 4, 4, 12  # The last two are the steps from a cue to its prompt.
GAMES, STEPS, HIDDEN = 32, 128, 64  # A rollout is this many games, played side by side for this many steps.
EPOCHS, MINIBATCHES = 4, 2
DISCOUNT, GAE_LAMBDA, CLIP, VALUE_WEIGHT, ENTROPY_WEIGHT = 0.95, 0.8, 0.2, 0.5, 0.01


class Games(NamedTuple):
    """The state of each game."""

    cue: Array
    wait: Array
    clock: Array

    @classmethod
    def start(cls, key: Array) -> "Games":
        cue, wait = jax.random.randint(key, (GAMES, 2), jnp.array([0, SHORTEST]), jnp.array([CUES, LONGEST + 1])).T
        return cls(cue, wait, jnp.zeros_like(cue))

    def observe(self) -> Array:
        """A light for each cue, and one for the prompt."""
        return jax.nn.one_hot(jnp.select([self.clock == 0, self.clock == self.wait], [self.cue, CUES], -1), CUES + 1)

    def step(self, action: Array, key: Array) -> tuple["Games", Array, Array]:
        """Also gives the rewards, and which episodes have ended. Those start anew."""
        ends = self.clock == self.wait
        games = jax.tree.map(partial(jnp.where, ends), Games.start(key), self._replace(clock=self.clock + 1))
        return games, jnp.float32(ends & (action == self.cue)), ends


class Memory(nn.Module):
    """A GRU over time, whose state is cleared where an episode starts."""

    @partial(nn.scan, variable_broadcast="params", split_rngs={"params": False})
    @nn.compact
    def __call__(self, h: Array, now: tuple[Array, Array]) -> tuple[Array, Array]:
        x, starts = now
        return nn.GRUCell(HIDDEN)(jnp.where(starts[:, None], 0, h), x)


class Agent(nn.Module):
    """Maps `[steps, games, ...]` observations to its next state, the actions' log-probabilities and the values."""

    @nn.compact
    def __call__(self, h: Array, seen: Array, starts: Array) -> tuple[Array, Array, Array]:
        h, y = Memory()(h, (nn.relu(nn.Dense(HIDDEN)(seen)), starts))
        return h, nn.log_softmax(nn.Dense(CUES)(y)), nn.Dense(1)(y)[..., 0]


class Rollout(NamedTuple):
    """Each field is `[steps, games, ...]`."""

    h: Array
    seen: Array
    starts: Array
    action: Array
    log_prob: Array
    value: Array
    reward: Array
    ends: Array


class Run(NamedTuple):
    """All that passes from one update to the next."""

    learner: TrainState
    games: Games
    h: Array


def chosen(log_probs: Array, action: Array) -> Array:
    return jnp.take_along_axis(log_probs, action[..., None], -1)[..., 0]


def look(run: Run) -> tuple[Array, Array, Array]:
    """One step of the agent."""
    h, log_probs, value = run.learner.apply_fn(
        run.learner.params, run.h, run.games.observe()[None], run.games.clock[None] == 0
    )
    return h, log_probs[0], value[0]


def play(run: Run, key: Array) -> tuple[Run, Rollout]:
    action_key, game_key = jax.random.split(key)
    h, log_probs, value = look(run)
    action = jax.random.categorical(action_key, log_probs)
    games, reward, ends = run.games.step(action, game_key)
    seen, starts = run.games.observe(), run.games.clock == 0
    log_prob = chosen(log_probs, action)
    return Run(run.learner, games, h), Rollout(run.h, seen, starts, action, log_prob, value, reward, ends)


def estimate_advantages(rollout: Rollout, last_value: Array) -> Array:
    """Generalized advantage estimation."""
    discounts = DISCOUNT * ~rollout.ends
    errors = rollout.reward + discounts * jnp.concatenate([rollout.value[1:], last_value[None]]) - rollout.value

    def step(later: Array, now: tuple[Array, Array]) -> tuple[Array, Array]:
        error, discount = now
        advantage = error + GAE_LAMBDA * discount * later
        return advantage, advantage

    return lax.scan(step, jnp.zeros(GAMES), (errors, discounts), reverse=True)[1]


def loss(params: optax.Params, rollout: Rollout, advantages: Array) -> Array:
    _, log_probs, value = Agent().apply(params, rollout.h[0], rollout.seen, rollout.starts)
    ratio, scaled = jnp.exp(chosen(log_probs, rollout.action) - rollout.log_prob), jax.nn.standardize(advantages, None)
    gain = jnp.minimum(ratio * scaled, ratio.clip(1 - CLIP, 1 + CLIP) * scaled)
    entropy = -(jnp.exp(log_probs) * log_probs).sum(-1)
    return jnp.mean(VALUE_WEIGHT * (value - rollout.value - advantages) ** 2 - gain - ENTROPY_WEIGHT * entropy)


def update(run: Run, key: Array) -> tuple[Run, Array]:
    """Plays a rollout and learns from it. Also gives the mean reward of its episodes."""
    play_key, order_key = jax.random.split(key)
    run, rollout = lax.scan(play, run, jax.random.split(play_key, STEPS))
    _, _, last_value = look(run)
    advantages = estimate_advantages(rollout, last_value)

    def learn(learner: TrainState, games: Array) -> tuple[TrainState, None]:
        minibatch = jax.tree.map(lambda a: a[:, games], (rollout, advantages))
        return learner.apply_gradients(grads=jax.grad(loss)(learner.params, *minibatch)), None

    orders = jax.random.permutation(order_key, jnp.tile(jnp.arange(GAMES), (EPOCHS, 1)), axis=1, independent=True)
    learner, _ = lax.scan(learn, run.learner, orders.reshape(EPOCHS * MINIBATCHES, -1))
    return run._replace(learner=learner), rollout.reward.sum() / rollout.ends.sum()


@jax.jit
def start(key: Array) -> Run:
    game_key, agent_key = jax.random.split(key)
    games, h = Games.start(game_key), jnp.zeros((GAMES, HIDDEN))
    params = Agent().init(agent_key, h, games.observe()[None], games.clock[None] == 0)
    optimizer = optax.chain(optax.clip_by_global_norm(0.5), optax.adam(2e-3))
    return Run(TrainState.create(apply_fn=Agent().apply, params=params, tx=optimizer), games, h)


def train(update: Callable[[Run, Array], tuple[Run, Array]], updates: int) -> str:
    """Shows its progress, and gives a line of results."""
    first_key, *keys = jax.random.split(jax.random.key(0), 1 + updates)
    run, began = start(first_key), time.perf_counter()
    compiled = jax.jit(update).lower(run, first_key).compile()
    compile_seconds, began = time.perf_counter() - began, time.perf_counter()
    for count, key in enumerate(keys, 1):
        run, reward = compiled(run, key)
        if count % 5 == 0 or count in (1, updates):
            print(f"  update {count:4}   reward {reward:.2f}   {time.perf_counter() - began:5.1f} s", flush=True)
    return f"{time.perf_counter() - began:.2f} s after {compile_seconds:.1f} s of compiling; last reward {reward:.2f}"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--updates", type=int, default=40, help="rollouts to play and learn from, in each run")
    args = parser.parse_args()
    if args.updates < 1:
        parser.error(f"--updates is {args.updates}; expected at least 1")

    runs = {"Without fuse_scans": update, "With fuse_scans": jc.fuse_scans(update)}
    results = {}
    for title, fn in runs.items():
        print(f"{title}, on {jax.devices()[0].device_kind}", flush=True)
        results[title] = train(fn, args.updates)
    for title, result in results.items():
        print(f"{title}: {result}")


if __name__ == "__main__":
    main()
