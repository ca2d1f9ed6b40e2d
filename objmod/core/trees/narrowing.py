"""Refusing numbers that JAX would silently wrap round or make infinite as it narrows them."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from objmod.core.base.errors import BadValueError
from objmod.core.trees.tree import leaves_with_paths


def is_narrowed(value: Any) -> bool:
    """Whether it is NumPy integers of a dtype that is wider than JAX's."""
    is_integer = isinstance(value, np.ndarray | np.generic) and value.dtype.kind in "iu"
    return is_integer and jax.dtypes.canonicalize_dtype(value.dtype) != value.dtype


def would_wrap(value: Any) -> bool:
    if not is_narrowed(value):
        return False
    # On a batch of labels, this is quicker than finding the least and the greatest.
    narrowed = value.astype(jax.dtypes.canonicalize_dtype(value.dtype))
    return bool(np.count_nonzero(narrowed != value))


def overflows(value: Any, dtype: Any) -> bool:
    """Whether a number or a NumPy array is finite, but too large for a floating `dtype`."""
    if not jnp.issubdtype(dtype, jnp.inexact):
        return False
    with np.errstate(all="ignore"):
        wide = np.asarray(value, np.result_type(value, np.float64))
        return bool(np.any(np.isfinite(wide) & ~np.isfinite(wide.astype(dtype))))


def wrapping_error(array: Any, opening: str) -> BadValueError:
    return BadValueError(
        f"{opening} values from {array.min()} to {array.max()}, which JAX would wrap round to fit "
        "32 bits.\nBring them into range, convert them to floats, or turn on jax_enable_x64."
    )


def refuse_wrapping(tree: Any, name: str) -> None:
    """Call this on what is about to be handed to JAX. `name` starts the path in the message."""
    for path, leaf in leaves_with_paths(tree, name):
        if would_wrap(leaf):
            raise wrapping_error(leaf, f"The NumPy {leaf.dtype} at {path} holds")
