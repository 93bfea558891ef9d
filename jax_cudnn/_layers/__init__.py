"""What the NNX and Linen layers share. Each function reads its options from the attributes of a `layer` of either."""

import importlib.util


def require_flax(module: str) -> None:
    """Names the extra to install if Flax is missing."""
    if importlib.util.find_spec("flax") is None:
        raise ModuleNotFoundError(f"{module} needs Flax; install it with: pip install 'jax-cudnn[flax]'", name="flax")
