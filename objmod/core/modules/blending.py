"""`blend`, for target networks."""

from typing import Any

import jax
import jax.core
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, Inexact

from objmod.core.base.errors import BadTypeError, BadValueError
from objmod.core.base.kinds import is_inexact
from objmod.core.graphs.filters import Filter, matching, warn_of_unused_globs
from objmod.core.graphs.graph import survey
from objmod.core.modules.state import arrays_to_write, placed_like
from objmod.core.trees.messages import describe, nothing_matched
from objmod.core.trees.tree import is_array


def blend(target: Any, online: Any, rate: float | Float[Array, ""], filter: Filter = ...) -> None:
    """Move `target` towards `online`, in place: `target += rate * (online - target)`.

    That is done for each floating array, be it a parameter, frozen or a running statistic, and
    the array keeps its dtype. Counters and random streams are left alone.

    Args:
        target: A module, or a pytree of modules.
        online: One with the same paths and shapes, or a dict from path to array.
        rate: One number, which may be traced. With 1, `target` becomes a copy.
        filter: Which arrays of `target` to move; see `om.state`.

    Examples:
        >>> target, online = om.Shared(1.0), om.Shared(5.0)
        >>> om.blend(target, online, 0.25)
        >>> print(target.value)
        2.0
    """
    is_number = isinstance(rate, int | float | np.number) or (is_array(rate) and not np.ndim(rate))
    if not is_number or jnp.iscomplexobj(rate):
        raise BadTypeError(
            f"om.blend takes one real number as its rate, not {describe(rate)}.\n"
            "For a rate for each member of a population, call it under om.filter_vmap."
        )
    flat = survey(target)
    given = arrays_to_write(flat, [online], "om.blend")
    floating = [i for i in flat.layout.order if i in given and is_inexact(flat.arrays[i])]
    moved = sorted({*floating} & {*matching(filter, flat)})
    if not moved and filter is not ...:
        raise nothing_matched("om.blend", filter, [*flat.by_path(floating)])
    warn_of_unused_globs(filter, flat)
    for index in moved:
        _refuse_stalling(flat.arrays[index], rate, flat.layout.paths[index])
    flat.write(
        {i: _between(flat.arrays[i], placed_like(given[i], flat.arrays[i]), rate) for i in moved}
    )


def _refuse_stalling(array: Any, rate: Any, path: str) -> None:
    """In half precision, the usual rates move an array by less than its rounding."""
    is_coarse = array.dtype.itemsize < 4 and not isinstance(rate, jax.core.Tracer)
    if is_coarse and 0 < abs(float(rate)) < float(jnp.finfo(array.dtype).eps):
        raise BadValueError(
            f"om.blend cannot move {path}, which is {array.dtype}, at the rate {float(rate):g}: "
            "rounding would undo the steps.\nKeep the target in float32: "
            "om.cast(target, jnp.float32)."
        )


@jax.jit
def _between(old: Inexact[Array, "..."], goal: Any, rate: Any) -> Inexact[Array, "..."]:
    wide = old.dtype if old.dtype.itemsize >= 4 else jnp.float32
    start, goal, rate = (jnp.asarray(x).astype(wide) for x in (old, goal, rate))
    gap = jnp.where(jnp.isinf(start) & (start == goal), 0, goal - start)  # as in an additive mask
    # From the nearer end, so that the rates 0 and 1 are exact.
    new = jnp.where(rate.real < 0.5, start + rate * gap, goal - (1 - rate) * gap)
    return new.astype(old.dtype)
