"""Sizes of axes. Under `jax.export` a size may be *symbolic*: known only when the program runs."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np


def is_symbolic(*sizes: Any) -> bool:
    return any(map(jax.export.is_symbolic_dim, sizes))


def numpy_for(*sizes: Any) -> Any:
    """The library to compute indices from `sizes` with: NumPy, unless one is symbolic."""
    return jnp if is_symbolic(*sizes) else np


def is_surely_less(size: Any, limit: Any) -> bool:
    try:
        return bool(size < limit)
    except jax.errors.InconclusiveDimensionOperation:
        return False
