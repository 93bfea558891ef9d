"""What the NNX and Linen layers share. In each file, `Layer` lists the options that it reads from either."""

import importlib.util


def require_flax(module: str) -> None:
    """Names the extra to install if Flax is missing."""
    if importlib.util.find_spec("flax") is None:
        raise ModuleNotFoundError(f"{module} needs Flax; install it with: pip install 'jax-cudnn[flax]'", name="flax")
