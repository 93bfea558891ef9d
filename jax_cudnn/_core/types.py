"""Names for the types that many modules pass around."""

from typing import Any, TypeAlias

import numpy as np
from jax import Array, ShapeDtypeStruct

Tree: TypeAlias = Any  # Of arrays or their shapes, in a structure that the caller chooses.
Shaped: TypeAlias = Array | ShapeDtypeStruct
Checked: TypeAlias = Array | np.ndarray  # An argument after `checks.array`. `jit` makes a JAX array of either.
