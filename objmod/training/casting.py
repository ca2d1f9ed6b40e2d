"""Changing the precision of a model's arrays."""

from typing import Any, TypeVar

import jax
import jax.numpy as jnp
from jax.typing import DTypeLike

from objmod.core.base.errors import BadValueError
from objmod.core.base.kinds import Param
from objmod.core.graphs.filters import Filter, select
from objmod.core.graphs.graph import survey
from objmod.core.trees.messages import abridge, describe, nothing_matched

T = TypeVar("T")


def cast(obj: T, dtype: DTypeLike, filter: Filter = Param) -> T:
    """Convert the matching floating arrays to `dtype`, in place, and return `obj`.

    Integers, keys and complex arrays stay as they are. Sharding is kept, and `obj` may be abstract.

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
    matched = select(filter, flat)
    if not matched:
        raise nothing_matched("om.cast", filter, flat.layout.ordered_paths)
    chosen = [index for index in matched if _is_floating(flat.arrays[index].dtype)]
    if loose := [flat.layout.paths[index] for index in chosen if flat.slots[index].is_loose]:
        raise BadValueError(
            f"{abridge(loose)} is not inside a module, so it cannot be cast in place.\n"
            "Hold it in an om.Shared, or leave it out with the filter."
        )
    flat.write({index: _converted(flat.arrays[index], dtype) for index in chosen})
    return obj


def _is_floating(dtype: Any) -> bool:
    try:
        return dtype is not None and jnp.issubdtype(dtype, jnp.floating)
    except TypeError:
        return False


def _converted(array: Any, dtype: DTypeLike) -> Any:
    if isinstance(array, jax.ShapeDtypeStruct):
        return array.update(dtype=jax.dtypes.canonicalize_dtype(dtype))
    return array.astype(dtype)
