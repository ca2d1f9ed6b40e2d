"""`load`."""

import os
import warnings
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Any, TypeAlias, TypeVar

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import AbstractMesh, NamedSharding

from objmod.core.base.errors import BadTypeError, CheckpointError
from objmod.core.graphs.filters import Filter, select
from objmod.core.trees.messages import abridge, describe, listing
from objmod.core.trees.tree import is_array
from objmod.sharding.placement import is_key, put, refuse_unwritable, write_arrays
from objmod.storage.buffers import copy_as
from objmod.storage.checks import checked_path, checked_survey
from objmod.storage.entries import Entries
from objmod.storage.files import open_entries
from objmod.storage.format import StoredArray, header_limit
from objmod.storage.matching import match
from objmod.storage.refusals import refusal

T = TypeVar("T")
Convert: TypeAlias = Callable[[dict[str, Any]], Mapping[str, Any]]


def load(
    path: str | os.PathLike[str] | Iterable[str | os.PathLike[str]],
    obj: T,
    *,
    strict: bool = True,
    convert: Convert | None = None,
    cast: bool = False,
    keep: Filter = (),
) -> T:
    """Read a safetensors checkpoint into `obj`, in place, matching by path, and return `obj`.

    Each array is placed, or sharded, like the one that it replaces.

    Args:
        path: A file written by `om.save` or by any other tool. For a checkpoint in several files:
            their folder, their `*.index.json`, or a list of them.
        obj: A module or a pytree of modules. It may come from `om.filter_eval_shape`.
        strict: Raise unless the file and `obj` have the same paths, shapes and dtypes. If false,
            load what fits and warn of the rest, which must not be abstract.
        convert: Takes the file's entries, as a dict of NumPy arrays that are read when they are
            looked up, and returns those to load, by path. It may rename, transpose, split, stack,
            cast, add and drop them.
        cast: Give each array the dtype of the one that it replaces. Floats are rounded; any other
            change of value, such as an overflow, raises.
        keep: A filter for arrays that the file need not have. Those that it lacks keep their
            values, and those that it has are loaded.

    Raises:
        CheckpointError: If a file cannot be read, fails a checksum or does not fit. Nothing is
            changed. If nothing is at `path`, the error is also a `FileNotFoundError`.

    Examples:
        >>> def build(seed):
        ...     return nn.Linear(2, 3, key=jax.random.key(seed))
        >>> om.save("model.safetensors", build(0))
        >>> model = om.load("model.safetensors", om.filter_eval_shape(build, 1))
        >>> bool(jnp.all(model.weight == build(0).weight))
        True
    """
    given = list(path) if isinstance(path, list | tuple | Iterator) else [path]
    files = [checked_path("load", item) for item in given]
    flat = checked_survey("load", obj)
    if not files:
        raise refusal("om.load was given an empty list of files", "Pass at least one")
    refuse_unwritable("om.load", obj, flat)
    optional, paths = set(select(keep, flat)), flat.layout.paths
    entries: dict[str, Any] = open_entries(files, header_limit(len(paths)))
    if convert is not None:
        entries = _converted(convert, entries)
    names, problems = match(entries, flat, cast, optional)
    if problems:
        skipped = [array for index, array in enumerate(flat.arrays) if index not in names]
        _report(abridge(files, 3), problems, skipped, strict)
    entries = {name: entries[name] for name in names.values()}
    # One at a time, so that the host holds no more than one array that the devices also do.
    # The largest go first, while most of the model's memory is not yet taken.
    arrays = {
        index: _loaded(entries.pop(names[index]), flat.arrays[index], paths[index])
        for index in sorted(names, key=lambda index: -flat.arrays[index].size)
    }
    write_arrays(obj, flat, arrays)
    return obj


def _report(source: str, problems: list[str], skipped: list[Any], strict: bool) -> None:
    if strict:
        advice = "Nothing was changed. Use `convert`, `cast` or `keep`, or skip with strict=False."
    elif any(isinstance(array, jax.ShapeDtypeStruct) for array in skipped):
        advice = (
            "Nothing was changed. A skipped array would stay abstract: load into a built model."
        )
    else:
        message = listing(f"Skipped in {source}:", problems, "The rest is loaded.")
        warnings.warn(message, stacklevel=3)
        return
    raise CheckpointError(listing(f"{source} does not fit:", problems, advice))


def _converted(convert: Convert, stored: dict[str, StoredArray]) -> dict[str, Any]:
    if not callable(convert):
        raise BadTypeError(
            f"om.load's `convert` must be a function, not {describe(convert)}.\n"
            "To rename, write `lambda entries: {names[old]: x for old, x in entries.items()}`."
        )
    converted = convert(Entries(stored))
    if not isinstance(converted, Mapping):
        raise BadTypeError(
            f"om.load's `convert` returned {describe(converted)}.\n"
            "Return a dict from path to array. Nothing was changed."
        )
    converted = converted.unread() if isinstance(converted, Entries) else dict(converted)
    for name, value in converted.items():
        is_concrete = is_array(value) and not isinstance(value, jax.ShapeDtypeStruct)
        if not is_concrete and not isinstance(value, StoredArray | np.number | np.bool_):
            raise BadTypeError(
                f"om.load's `convert` gave {name} a {type(value).__name__}.\n"
                "Give each path a NumPy or JAX array. Nothing was changed."
            )
    return converted


def _loaded(value: Any, target: Any, path: str) -> Any:
    """What replaces `target`, in memory that nothing else will write to."""
    is_private = isinstance(value, StoredArray)
    if is_private:
        value = value.read()
    if not is_key(value) and value.dtype != target.dtype:
        value = copy_as(value, target.dtype, path)
    elif not is_private:
        is_jax = isinstance(value, jax.Array)
        value = jnp.copy(value) if is_jax else copy_as(value, value.dtype, path)
    if isinstance(target, np.ndarray | np.generic):
        return np.asarray(value) if isinstance(target, np.ndarray) else np.asarray(value)[()]
    if not is_key(value) and jax.dtypes.canonicalize_dtype(value.dtype) != value.dtype:
        raise refusal(
            f"{path} is {value.dtype}, which JAX would cut to 32 bits",
            "Turn on jax_enable_x64 first",
        )
    # Without waiting, the host would hold every array whose transfer is still queued.
    return jax.block_until_ready(_placed(value, target, path))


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
