"""`save`."""

import os
import warnings
from typing import Any

import jax
from safetensors import SafetensorError

from objmod.core.errors import CheckpointError
from objmod.core.messages import abridge, listing
from objmod.core.tree import join
from objmod.storage import format
from objmod.storage.atomic import replacing
from objmod.storage.checks import checked_survey


def save(path: str | os.PathLike[str], obj: Any) -> None:
    """Write the arrays of `obj` to one safetensors file, by path.

    Whatever happens, `path` holds either the old file or the new one, whole. The new one is on
    disk when this returns. Static values are not stored: the code that builds `obj` gives them.

    Args:
        path: The file to write. Missing folders are made.
        obj: A module or a pytree of modules, such as `{"model": model, "optimizer": optimizer}`.

    Raises:
        CheckpointError: If an array cannot be stored, or the file cannot be written.
    """
    flat = checked_survey("save", path, obj)
    arrays = flat.by_path(flat.layout.order)
    if spanning := [name for name, x in arrays.items() if _spans_processes(x)]:
        raise CheckpointError(
            f"om.save writes from one process, and these arrays span several: {abridge(spanning)}."
            "\nGive om.state(obj) to Orbax instead (objmod's `orbax` extra), and restore with "
            "om.update;\nthe Sharding page of the manual shows how."
        )
    reasons = {name: _why_empty(x) or format.why_unstorable(name, x) for name, x in arrays.items()}
    if problems := [f"{name}: {reason}" for name, reason in reasons.items() if reason]:
        raise CheckpointError(listing("om.save cannot store:", problems, "Nothing was written."))
    try:
        with replacing(path) as draft:
            format.write(draft, arrays)
    except (OSError, SafetensorError) as error:
        raise CheckpointError(
            f"om.save could not write {os.fspath(path)}: {error}.\n"
            "No file is left half written. Free some space or choose another path, and retry."
        ) from error
    if numbers := _loose_numbers(obj, ""):
        warnings.warn(
            f"om.save stores only arrays, and left out the Python numbers at {abridge(numbers)}.\n"
            "To store a number, pass jnp.asarray(number).",
            stacklevel=2,
        )


def _spans_processes(array: Any) -> bool:
    return isinstance(array, jax.Array) and not array.sharding.is_fully_addressable


def _why_empty(array: Any) -> str | None:
    if isinstance(array, jax.ShapeDtypeStruct):
        return "it is abstract and has no values; build or load it first"
    if isinstance(array, jax.Array) and array.is_deleted():
        return "it was donated or deleted; save the module itself, not an earlier state of it"
    return None


def _loose_numbers(tree: Any, path: str) -> list[str]:
    """The paths of numbers put beside the modules, like an epoch, which were meant to be kept."""
    if type(tree) in (int, float):
        return [path]
    if not isinstance(tree, dict | list | tuple):
        return []
    items = tree.items() if isinstance(tree, dict) else enumerate(tree)
    return [found for key, item in items for found in _loose_numbers(item, join(path, key))]
