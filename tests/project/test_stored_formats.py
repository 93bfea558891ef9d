"""A program and weights from format version 1 give the results that they gave then."""

import jax
import numpy as np
from flax import serialization

from version1 import program


def test_the_program_gives_the_same_results():
    assert b"jax_cudnn._rnn.weights" in program.WEIGHTS.read_bytes()
    with jax.numpy_rank_promotion("allow"):
        actual, expected = program.run(), np.load(program.RESULTS)
    assert list(actual) == list(expected)
    for name, result in actual.items():
        np.testing.assert_allclose(result, expected[name], 1e-4, 1e-5, err_msg=name, strict=True)


def test_new_layers_have_the_stored_trees():
    describe = lambda tree: jax.tree.map(lambda a: (a.shape, a.dtype), tree)
    with jax.numpy_rank_promotion("allow"):
        fresh = {name: program.parameters(*pair) for name, *pair in program.layers()}
    assert describe(fresh) == describe(serialization.msgpack_restore(program.LAYERS.read_bytes()))
