"""Reading and writing one array's members: its slices along the first axis."""

from typing import Any, TypeAlias

import jax
import jax.core
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Int, Shaped

from objmod.core.base.errors import BadTypeError, StructureError
from objmod.core.base.pickling import pickled_as
from objmod.core.scopes.slots import storable
from objmod.core.trees.messages import describe

# What `checked_index` gives: never negative, and out of range only if it is traced.
Index: TypeAlias = int | Int[Array | np.ndarray, "*chosen"]


@pickled_as("BadIndexError")
class BadIndexError(StructureError, IndexError):
    """An index is out of range."""


def checked_index(index: Any, size: int, taker: str) -> Index:
    """`index` among `size` members, where a negative one counts from the end."""
    if isinstance(index, slice):
        return np.arange(size)[index]
    if isinstance(index, tuple):  # NumPy would read it as one index for each of several axes
        raise BadTypeError(
            f"{taker} takes an integer or an array of integers as its index, not a tuple.\n"
            "For several members pass a list. For several axes, index one at a time."
        )
    is_traced = any(isinstance(leaf, jax.core.Tracer) for leaf in jax.tree.leaves(index))
    array = jnp.asarray(index) if is_traced else np.asarray(index)
    if array.dtype.kind not in "iu" and type(index) is not int and array.size:
        raise BadTypeError(
            f"{taker} takes an integer or an array of integers as its index, not "
            f"{describe(index)}.\nFor a mask, pass jnp.flatnonzero(mask, size=...)."
        )
    if is_traced:
        return _from_the_start(array, size)
    if (wrong := array[(array < -size) | (array >= size)]).size:
        raise BadIndexError(
            f"{taker} was given the index {wrong[0]}, but there are {size} members.\n"
            f"Pass one from {-size} to {size - 1}."
        )
    return array.astype(int) % size if array.ndim else int(array) % size


def _from_the_start(index: Any, size: int) -> Int[Array, "*chosen"]:
    if index.dtype.kind == "u":  # a large one would turn negative in a signed type
        index = jnp.minimum(index, index.dtype.type(min(size, jnp.iinfo(index.dtype).max)))
    index = index.astype(int)
    return jnp.where(index < -size, size, jnp.where(index < 0, index + size, index))


def without_repeats(index: Index, size: int) -> Index:
    """Put all but the last of equal indices out of range, since XLA may write them in any order."""
    if isinstance(index, int) or not index.ndim:
        return index
    order = jnp.arange(index.size).reshape(index.shape)
    last = jnp.zeros(size + 1, order.dtype).at[index].max(order)
    return jnp.where(last[index] == order, index, size)


def _explicit_sharding(array: Any) -> Any:
    sharding = jax.typeof(array).sharding
    return sharding if any(sharding.spec) else None


def members_of(array: Any, index: Index) -> Shaped[Array, "..."]:
    """`array[index]`. An index out of range gives NaN, or what `jnp.take` has in its place."""
    if isinstance(array, jax.ShapeDtypeStruct):  # of an abstract model
        return jax.eval_shape(lambda array: members_of(array, index), array)
    array = storable(array)
    if jnp.issubdtype(array.dtype, jax.dtypes.prng_key):  # JAX has no key to fill with
        data = members_of(jax.random.key_data(array), index)
        return jax.random.wrap_key_data(data, impl=jax.random.key_impl(array))
    if sharding := _explicit_sharding(array):
        sharding = sharding.update(spec=jax.P(*[None] * np.ndim(index), *sharding.spec[1:]))
    elif isinstance(index, int):
        return array[index]
    return array.at[index].get(mode="fill", out_sharding=sharding)


def with_members(array: Any, index: Index, new: Any) -> Shaped[Array, "size ..."]:
    """`array` with `new` at `index`. An index out of range writes nothing."""
    array = storable(array)
    if jnp.issubdtype(array.dtype, jax.dtypes.prng_key):
        data = with_members(jax.random.key_data(array), index, jax.random.key_data(new))
        return jax.random.wrap_key_data(data, impl=jax.random.key_impl(array))
    return array.at[index].set(new, mode="drop", out_sharding=_explicit_sharding(array))
