"""Streams sequences through an LSTM in chunks, carrying its state and clearing it where an episode starts."""

import jax
import jax.numpy as jnp
import numpy as np

import jax_cudnn as jc

STREAMS, STEPS, CHUNK, FEATURES, HIDDEN, LAYERS = 4, 256, 32, 16, 64, 2

rng = np.random.default_rng(0)
observations = rng.normal(size=(STREAMS, STEPS, FEATURES)).astype(jnp.bfloat16)
starts = rng.random((STREAMS, STEPS)) < 0.02
weights = jc.init_weights(jax.random.key(0), "lstm", FEATURES, HIDDEN, num_layers=LAYERS, dtype=jnp.bfloat16)
lstm = jax.jit(jc.lstm)

# A final state has the dtype of the initial one: in float32, c crosses from chunk to chunk without rounding.
state = jnp.zeros((LAYERS, STREAMS, HIDDEN), jnp.bfloat16), jnp.zeros((LAYERS, STREAMS, HIDDEN), jnp.float32)
chunks = []
for first in range(0, STEPS, CHUNK):
    now = slice(first, first + CHUNK)
    y, state = lstm(observations[:, now], weights, state, resets=starts[:, now])
    chunks.append(y)
    print(f"steps {first:3} to {first + CHUNK - 1:3}: {starts[:, now].sum()} new episodes")

whole, _ = lstm(observations, weights, resets=starts)
difference = jnp.abs(jnp.concatenate(chunks, 1) - whole).max()
print(f"Largest difference from one call on all {STEPS} steps: {float(difference):.2g}")
