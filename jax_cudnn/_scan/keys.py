"""Within a step, a random key is its two words. Splitting one is then arithmetic that a kernel can do."""

from collections.abc import Callable, Sequence

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.core import ShapedArray
from jax.extend.random import threefry_prng_impl as threefry

from jax_cudnn._scan import moves
from jax_cudnn._scan.jaxprs import Equation, bind


def _is_key(aval: ShapedArray) -> bool:
    return hasattr(aval, "dtype") and jnp.issubdtype(aval.dtype, jax.dtypes.prng_key)


def is_threefry(aval: ShapedArray) -> bool:
    return _is_key(aval) and aval.dtype.name == "key<fry>"


def is_foreign(aval: ShapedArray) -> bool:
    """Whether it is a key of another generator."""
    return _is_key(aval) and not is_threefry(aval)


def words(value: Array) -> Array:
    """Turns keys into `[..., 2]` words, and leaves anything else."""
    return jax.random.key_data(value) if is_threefry(jax.typeof(value)) else value


def restore(value: Array, aval: ShapedArray) -> Array:
    """Undoes `words` on a value that had this type."""
    return jax.random.wrap_key_data(value, impl="threefry2x32") if is_threefry(aval) else value


def type_of_words(aval: ShapedArray) -> ShapedArray:
    return jax.make_jaxpr(words)(aval).out_avals[0] if is_threefry(aval) else aval


def apply(eqn: Equation, operands: Sequence[Array], inline: Callable[..., list[Array]]) -> list[Array]:
    """Evaluates an equation that takes or gives keys, on and to words. `inline(fn, *args)` calls with no nesting."""
    name = eqn.primitive.name
    if name in ("random_wrap", "random_unwrap", "random_clone"):
        return list(operands)
    if name == "random_split":
        return inline(_over(lambda key: threefry.split(key, eqn.params["shape"]), eqn.invars[0].aval.ndim), *operands)
    if name == "random_fold_in":
        shape = eqn.outvars[0].aval.shape
        key, data = jnp.broadcast_to(operands[0], (*shape, 2)), jnp.broadcast_to(operands[1], shape)
        return inline(_over(threefry.fold_in, len(shape)), key, data)
    if name == "select_n":
        return [lax.select_n(jnp.broadcast_to(jnp.asarray(operands[0])[..., None], operands[1].shape), *operands[1:])]
    if name in moves.RULES and all(is_threefry(atom.aval) for atom in eqn.invars):
        return jax.vmap(lambda *each_word: bind(eqn, each_word), -1, -1)(*operands)
    return [words(a) for a in bind(eqn, [restore(a, atom.aval) for a, atom in zip(operands, eqn.invars)])]


def _over(fn: Callable[..., Array], axes: int) -> Callable[..., Array]:
    return _over(jax.vmap(fn), axes - 1) if axes else fn
