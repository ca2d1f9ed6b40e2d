"""`load`."""

import os
import warnings
from collections.abc import Callable, Mapping
from typing import Any, TypeAlias, TypeVar

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import AbstractMesh, NamedSharding

from objmod.core.errors import BadTypeError, CheckpointError
from objmod.core.graph import Flat
from objmod.core.messages import describe, listing
from objmod.core.tree import is_array
from objmod.sharding.placement import is_key, put, refuse_unwritable, write_arrays
from objmod.storage.checks import checked_survey
from objmod.storage.format import StoredArray, entries_of

T = TypeVar("T")
Convert: TypeAlias = Callable[[dict[str, Any]], Mapping[str, Any]]


class NoCheckpointError(CheckpointError, FileNotFoundError):
    """There is no file, which a run that may be starting afresh can tell from a bad one."""


def load(
    path: str | os.PathLike[str], obj: T, *, strict: bool = True, convert: Convert | None = None
) -> T:
    """Read a safetensors file into `obj`, in place, matching arrays by path, and return `obj`.

    Each array is placed, or sharded, like the one that it replaces. Nothing is cast.

    Args:
        path: A file written by `om.save` or by any other tool.
        obj: A module or a pytree of modules. It may come from `om.filter_eval_shape`.
        strict: Raise unless the file and `obj` have the same paths, shapes and dtypes. If false,
            load what fits and warn of the rest, which must not be abstract.
        convert: Takes the file's entries, as a dict of NumPy arrays, and returns those to load,
            by path. It may rename, transpose, split, stack, cast, add and drop them.

    Raises:
        CheckpointError: If the file cannot be read or does not fit. Nothing is changed. If there
            is no file, the error is also a `FileNotFoundError`.
    """
    flat = checked_survey("load", path, obj)
    paths = flat.layout.paths
    refuse_unwritable("om.load", obj, flat)
    with _open(path) as file:
        entries: dict[str, Any] = entries_of(file)
        if convert is not None:
            entries = _converted(convert, entries)
        names, problems = _match(entries, flat)
        if problems:
            skipped = [array for index, array in enumerate(flat.arrays) if index not in names]
            _report(file.name, problems, skipped, strict)
        # One at a time, so that the host holds no more than one array that the devices also do.
        arrays = {
            index: _placed(_value(entries.pop(name)), flat.arrays[index], paths[index])
            for index, name in names.items()
        }
    write_arrays(obj, flat, arrays)
    return obj


def _open(path: str | os.PathLike[str]) -> Any:
    try:
        return open(os.fspath(path), "rb")
    except OSError as error:
        cls = NoCheckpointError if isinstance(error, FileNotFoundError) else CheckpointError
        raise cls(
            f"om.load could not open {os.fspath(path)}: {error.strerror}.\n"
            "Pass the path of one safetensors file. Nothing was changed."
        ) from None


def _report(file: str, problems: list[str], skipped: list[Any], strict: bool) -> None:
    if strict:
        advice = "Nothing was changed. Rename with `convert`, or skip these with strict=False."
    elif any(isinstance(array, jax.ShapeDtypeStruct) for array in skipped):
        advice = (
            "Nothing was changed. A skipped array would stay abstract: load into a built model."
        )
    else:
        warnings.warn(listing(f"Skipped in {file}:", problems, "The rest is loaded."), stacklevel=3)
        return
    raise CheckpointError(listing(f"{file} does not fit:", problems, advice))


def _converted(convert: Convert, entries: dict[str, StoredArray]) -> dict[str, Any]:
    if not callable(convert):
        raise BadTypeError(
            f"om.load's `convert` must be a function, not {describe(convert)}.\n"
            "To rename, write `lambda entries: {names[old]: x for old, x in entries.items()}`."
        )
    converted = convert({name: entry.read() for name, entry in entries.items()})
    if not isinstance(converted, Mapping):
        raise BadTypeError(
            f"om.load's `convert` returned {describe(converted)}.\n"
            "Return a dict from path to array. Nothing was changed."
        )
    for name, value in converted.items():
        is_concrete = is_array(value) and not isinstance(value, jax.ShapeDtypeStruct)
        if not is_concrete and not isinstance(value, np.number | np.bool_):
            raise BadTypeError(
                f"om.load's `convert` gave {name} a {type(value).__name__}.\n"
                "Give each path a NumPy or JAX array. Nothing was changed."
            )
    return dict(converted)


def _value(entry: Any) -> Any:
    """An entry's array, in memory that nothing else will write to."""
    if isinstance(entry, StoredArray):
        return entry.read()
    return jnp.copy(entry) if isinstance(entry, jax.Array) else np.array(entry, order="C")


def _match(entries: dict[str, Any], flat: Flat) -> tuple[dict[int, str], list[str]]:
    """The name of the entry to load for each array index, and all that does not fit."""
    layout = flat.layout
    given: dict[int | None, list[str]] = {}
    for name in entries:
        given.setdefault(layout.find(name), []).append(name)
    names: dict[int, str] = {}
    problems: list[str] = []
    for index in layout.order:
        target, found = flat.arrays[index], given.get(index, [])
        wanted = _signature(target)
        if not found:
            problems.append(f"{layout.paths[index]}: missing from the file; expected {wanted}")
        elif wrong := [name for name in found if _signature(entries[name]) != wanted]:
            problems += [f"{x}: the file has {_signature(entries[x])}, not {wanted}" for x in wrong]
        elif len(found) > 1 and len({_bits(entries[name]) for name in found}) > 1:
            problems.append(f"{' and '.join(found)}: tied in the model, but differ in the file")
        else:
            names[index] = found[0]
    unexpected = given.get(None, [])
    return names, problems + [f"{name}: unexpected; no array has this path" for name in unexpected]


def _signature(array: Any) -> str:
    return f"{array.dtype}[{', '.join(map(str, array.shape))}]"


def _bits(entry: Any) -> bytes:
    value = _value(entry)
    return np.asarray(jax.random.key_data(value) if is_key(value) else value).tobytes()


def _placed(value: Any, target: Any, path: str) -> Any:
    if isinstance(target, np.ndarray | np.generic):
        return np.asarray(value) if isinstance(target, np.ndarray) else np.asarray(value)[()]
    if not is_key(value) and jax.dtypes.canonicalize_dtype(value.dtype) != value.dtype:
        raise CheckpointError(
            f"{path} is {value.dtype}, which JAX would cut to 32 bits.\n"
            "Turn on jax_enable_x64 first. Nothing was changed."
        )
    # An array that JAX was free to move stays so, or it could not be used with sharded ones.
    is_free = isinstance(target, jax.Array) and not target.committed
    sharding = None if is_free else target.sharding
    if isinstance(sharding, NamedSharding) and isinstance(sharding.mesh, AbstractMesh):
        sharding = _on_current_mesh(sharding, path)
    return put(value, sharding)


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
