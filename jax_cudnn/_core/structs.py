"""Sizes of the C++ structs that kernels keep in workspaces. Python owns them, and the compiler confirms them."""

from typing import NamedTuple


class Struct(NamedTuple):
    """A type's name within the namespace `jax_cudnn`, and the 32-bit words that a workspace has for each."""

    name: str
    words: int


NORMALIZER, WIDE = Struct("Normalizer", 2), Struct("Wide", 2)  # Of the softmax and the wavefront that losses share.


def assertions(*structs: Struct) -> str:
    """A launch's `source`, which compiles only if each struct has that size."""
    return "\n".join(f"static_assert(sizeof({name}) == 4 * {words});" for name, words in structs)
