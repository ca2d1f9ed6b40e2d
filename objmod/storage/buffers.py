"""Host arrays that JAX can take over without a copy, and casting into them."""

import math
from typing import Any

import jax.numpy as jnp
import numpy as np

from objmod.storage.refusals import refusal

_ALIGNMENT = 64  # JAX's CPU backend adopts a buffer so aligned, and copies any other


def aligned_empty(shape: tuple[int, ...], dtype: Any) -> np.ndarray:
    size = math.prod(shape) * np.dtype(dtype).itemsize
    spare = np.empty(size + _ALIGNMENT, np.uint8)
    return spare[-spare.ctypes.data % _ALIGNMENT :][:size].view(dtype).reshape(shape)


def can_cast(source: Any, target: Any) -> bool:
    """Whether a cast makes sense for some values. `copy_into` checks the values themselves."""
    if not (isinstance(source, np.dtype) and isinstance(target, np.dtype)):  # typed keys
        return False
    if target == jnp.float4_e2m1fn:  # it has no infinity or NaN by which to notice an overflow
        return False
    return source.kind != "c" or target.kind == "c"


def copy_as(value: Any, dtype: Any, path: str) -> np.ndarray:
    return copy_into(aligned_empty(value.shape, dtype), value, path)


def copy_into(copy: np.ndarray, value: Any, path: str) -> np.ndarray:
    """`copy`, filled with `value`. Floats are rounded, and any other change of value raises."""
    value, dtype = np.asarray(value), copy.dtype
    source, is_float = value.dtype, jnp.issubdtype(dtype, jnp.inexact)
    if source == dtype:
        np.copyto(copy, value)
        return copy
    with np.errstate(all="ignore"):
        if not np.can_cast(source, dtype, "unsafe"):  # as between some of the 8-bit floats
            value = value.astype(np.float32)
        np.copyto(copy, value, "unsafe")
        if is_float and _is_finite(copy.reshape(-1)):
            return copy
        lost = np.isfinite(value) & ~np.isfinite(copy) if is_float else copy != value
    if lost.any():
        raise refusal(
            f"{path} is {source} in the file, and {dtype} cannot hold its value {value[lost][0]}",
            "Give the model a wider dtype, or clip or round with `convert`",
        )
    return copy


def _is_finite(vector: np.ndarray, step: int = 2**20) -> bool:
    """In parts, so as not to allocate a mask of the whole."""
    return all(np.isfinite(vector[at : at + step]).all() for at in range(0, vector.size, step))
