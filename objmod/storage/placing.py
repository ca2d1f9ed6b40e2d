"""Making the array that replaces one of a model's: read, arranged, cast and put on devices."""

import zlib
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import AbstractMesh, NamedSharding

from objmod.core.base.errors import CheckpointError
from objmod.sharding.placement import is_key, put
from objmod.storage.buffers import aligned_empty, copy_as, copy_into
from objmod.storage.format import StoredArray
from objmod.storage.refusals import refusal
from objmod.storage.sources import Source


def loaded(sources: list[Source], target: Any, path: str) -> Any:
    """What replaces `target`, in memory that nothing else will write to.

    It empties `sources`, so that what `convert` gave is freed before its copy is placed.
    """
    is_whole = not sources[0].way.block
    value = _whole(sources[0], target, path) if is_whole else _stacked(sources, target, path)
    sources.clear()
    if isinstance(target, np.ndarray | np.generic):
        return np.asarray(value) if isinstance(target, np.ndarray) else np.asarray(value)[()]
    if not is_key(value) and jax.dtypes.canonicalize_dtype(value.dtype) != value.dtype:
        raise refusal(
            f"{path} is {value.dtype}, which JAX would cut to 32 bits",
            "Turn on jax_enable_x64 first",
        )
    # Without waiting, the host would hold every array whose transfer is still queued.
    return jax.block_until_ready(_placed(value, target, path))


def seeded(target: Any, path: str) -> Any:
    """Keys for an abstract stream. They depend on its path, so that no two streams agree."""
    key = jax.random.fold_in(jax.random.key(0, dtype=target.dtype), zlib.crc32(path.encode()))
    return _placed(jax.random.split(key, target.shape), target, path)


def _whole(source: Source, target: Any, path: str) -> Any:
    value = source.read()
    is_private = isinstance(source.entry, StoredArray) and not source.way.steps
    if is_key(value) or value.dtype == target.dtype:
        if is_private:
            return value
        if isinstance(value, jax.Array):
            return jnp.copy(value)
    return copy_as(value, target.dtype, path)


def _stacked(sources: Sequence[Source], target: Any, path: str) -> Any:
    if is_key(target):
        return jnp.stack([source.read() for source in sources]).reshape(target.shape)
    stacked = aligned_empty(target.shape, target.dtype)
    for source in sources:
        copy_into(stacked[(*source.way.block, ...)], source.read(), path)
    return stacked


def _placed(value: Any, target: Any, path: str) -> Any:
    # An array that JAX was free to move stays so, or it could not be used with sharded ones.
    sharding = target.sharding
    if isinstance(target, jax.Array) and not target.committed and sharding.num_devices == 1:
        return _uncommitted(value, *sharding.device_set)
    if isinstance(sharding, NamedSharding) and isinstance(sharding.mesh, AbstractMesh):
        sharding = _on_current_mesh(sharding, path)
    return put(value, sharding)


def _uncommitted(value: Any, device: Any) -> Any:
    with jax.default_device(device):  # naming the device in `device_put` would commit the array
        if is_key(value):
            data = jax.device_put(np.asarray(jax.random.key_data(value)))
            return jax.random.wrap_key_data(data, impl=jax.random.key_impl(value))
        return jax.device_put(np.array(value) if isinstance(value, jax.Array) else value)


def _on_current_mesh(sharding: NamedSharding, path: str) -> NamedSharding | None:
    """`filter_eval_shape` keeps the axes of an Explicit mesh, but not its devices."""
    mesh = jax.sharding.get_mesh()
    if not mesh.empty and mesh.abstract_mesh == sharding.mesh:
        return NamedSharding(mesh, sharding.spec)
    if any(sharding.spec):
        raise CheckpointError(
            f"{path} is sharded as {sharding.spec}, but on no devices.\n"
            "Load under jax.set_mesh(mesh), or call om.shard first. Nothing was changed."
        )
    return None
