"""Changing the precision of a model's arrays."""

from typing import Any, TypeVar

import jax
import jax.core
import jax.numpy as jnp
from jax.typing import DTypeLike
from jaxtyping import Array, Bool, Float

from objmod.core.base.errors import BadValueError
from objmod.core.base.kinds import Param
from objmod.core.graphs.filters import Filter, matching, warn_of_unused_globs
from objmod.core.graphs.graph import survey
from objmod.core.trees.messages import abridge, describe, nothing_matched

T = TypeVar("T")


def cast(obj: T, dtype: DTypeLike, filter: Filter = Param) -> T:
    """Convert the matching floating arrays to `dtype`, in place, and return `obj`.

    Integers, keys and complex arrays stay as they are. Sharding is kept, and `obj` may be abstract.
    A value that overflows `dtype` raises or, under a transform, becomes NaN.

    Args:
        obj: A module, or a pytree of modules.
        dtype: A floating dtype.
        filter: Which arrays to convert; see `om.state`. One that matches nothing raises. Frozen
            parameters are not `om.Param`; `(om.Param, om.Frozen)` takes them too.

    Examples:
        >>> model = nn.Linear(2, 3, key=jax.random.key(0))
        >>> om.cast(model, jnp.bfloat16, "weight")
        Linear(weight=Param(bfloat16[2, 3]), bias=Param(float32[3]))
    """
    if not _is_floating(dtype):
        raise BadValueError(
            f"om.cast takes a floating dtype second, not {describe(dtype)}.\n"
            "Write om.cast(model, jnp.bfloat16)."
        )
    flat = survey(obj)
    matched = matching(filter, flat)
    if not matched:
        raise nothing_matched("om.cast", filter, flat.layout.ordered_paths)
    chosen = [index for index in matched if _is_floating(flat.arrays[index].dtype)]
    flat.refuse_loose(chosen, "cast")
    warn_of_unused_globs(filter, flat)
    converted = {index: _converted(flat.arrays[index], dtype) for index in chosen}
    if too_large := [i for i, x in converted.items() if _has_overflowed(flat.arrays[i], x)]:
        raise BadValueError(
            f"om.cast cannot convert {abridge([*flat.by_path(too_large)])}: {jnp.dtype(dtype)} "
            f"overflows above {float(jnp.finfo(dtype).max):g}.\nChoose a dtype with a wider range, "
            "such as jnp.bfloat16, or leave these out with the filter. Nothing was changed."
        )
    flat.write(converted)
    return obj


def _is_floating(dtype: Any) -> bool:
    try:
        return dtype is not None and jnp.issubdtype(dtype, jnp.floating)
    except TypeError:
        return False


def _converted(array: Any, dtype: DTypeLike) -> Any:
    if isinstance(array, jax.ShapeDtypeStruct):
        return array.update(dtype=jax.dtypes.canonicalize_dtype(dtype))
    new = array.astype(dtype)
    if isinstance(new, jax.core.Tracer) and jnp.finfo(dtype).maxexp < jnp.finfo(array.dtype).maxexp:
        with jax.debug_nans(False):  # which would stop at the NaN even where it is not chosen
            return jnp.where(_overflowed(array, new), jnp.nan, new)
    return new


def _overflowed(old: Float[Array, "*shape"], new: Float[Array, "*shape"]) -> Bool[Array, "*shape"]:
    return jnp.isfinite(old) & ~jnp.isfinite(new)


@jax.jit
def _any_overflowed(old: Float[Array, "*shape"], new: Float[Array, "*shape"]) -> Bool[Array, ""]:
    return _overflowed(old, new).any()


def _has_overflowed(old: Any, new: Any) -> bool:
    is_known = not isinstance(new, jax.ShapeDtypeStruct | jax.core.Tracer)
    is_narrower = float(jnp.finfo(new.dtype).max) < float(jnp.finfo(old.dtype).max)
    return is_known and is_narrower and bool(_any_overflowed(old, new))
