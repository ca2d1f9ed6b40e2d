"""On Explicit mesh axes, JAX must be told how to shard a result that needs a collective.

The layers keep their input's batch axes sharded as they are. On other meshes this does nothing.
"""

from typing import Any

import jax
from jaxtyping import Array, Shaped


def is_explicit() -> bool:
    return bool(jax.sharding.get_abstract_mesh().explicit_axes)


def spec_of(x: Shaped[Array, "..."]) -> tuple[Any, ...]:
    """The Explicit mesh axes that each axis of `x` is sharded over."""
    return tuple(jax.typeof(x).sharding.spec) if is_explicit() else (None,) * x.ndim


def out_sharding(*entries: Any) -> jax.P | None:
    return jax.P(*entries) if is_explicit() else None


def sharded_like(
    x: Shaped[Array, "*shape"], other: Shaped[Array, "..."]
) -> Shaped[Array, "*shape"]:
    spec = spec_of(other)
    return x if spec_of(x) == spec else jax.sharding.reshard(x, jax.P(*spec))


def gathered(
    parameter: Shaped[Array, "*shape"], x: Shaped[Array, "..."], features: int = 0
) -> Shaped[Array, "*shape"]:
    """`parameter`, whole on the devices that divide the axes of `x` before its `features`."""
    if not is_explicit():
        return parameter
    taken = set(jax.tree.leaves(spec_of(x)[: x.ndim - features]))
    kept = [[a for a in jax.tree.leaves(axes) if a not in taken] for axes in spec_of(parameter)]
    return jax.sharding.reshard(parameter, jax.P(*map(tuple, kept)))
