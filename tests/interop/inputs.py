"""What the converters' tests feed to both sides."""

import jax
import numpy as np

X = np.random.default_rng(0).normal(size=(2, 4, 3)).astype(np.float32)


def randomized(tree):
    rng = np.random.default_rng(1)
    return jax.tree.map(lambda a: rng.uniform(-1, 1, a.shape).astype(a.dtype), tree)
