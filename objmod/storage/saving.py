"""`save`."""

import errno
import os
from collections.abc import Mapping
from typing import Any

import jax
from safetensors import SafetensorError

from objmod.core.base.errors import BadTypeError, BadValueError, CheckpointError
from objmod.core.graphs.graph import Flat
from objmod.core.scopes.threads import undonated
from objmod.core.trees.messages import abridge, describe, listing
from objmod.storage import format
from objmod.storage.atomic import replacing
from objmod.storage.checks import checked_path, checked_survey
from objmod.storage.numbers import note_checkpointed, numbers_of
from objmod.storage.refusals import code_of, shortage


def save(
    path: str | os.PathLike[str], obj: Any, *, metadata: Mapping[str, str] | None = None
) -> None:
    """Write the arrays of `obj` to one safetensors file, by path, each with a checksum.

    Whatever happens, `path` holds either the old file or the new one, whole. The new one is on
    disk when this returns. Plain numbers and flags go in the file's metadata. Text, functions and
    other static values are not stored: the code that builds `obj` gives them.

    Args:
        path: The local file to write. Missing folders are made, and `~` is the home folder.
        obj: A module or a pytree of modules, such as `{"model": model, "optimizer": optimizer}`.
        metadata: Strings to keep in the file's header, where `safetensors.safe_open` finds them.

    Raises:
        CheckpointError: If an array cannot be stored, or the file cannot be written.

    Examples:
        >>> model = nn.Linear(2, 3, key=jax.random.key(0))
        >>> om.save("model.safetensors", model, metadata={"data": "digits"})
        >>> from safetensors import safe_open
        >>> with safe_open("model.safetensors", "np") as file:
        ...     file.keys(), file.metadata()["data"]
        (['bias', 'weight'], 'digits')
    """
    path = checked_path("save", path)
    metadata = _checked_metadata({} if metadata is None else metadata)
    try:
        with undonated():  # another thread may be training
            flat = checked_survey("save", obj)
            numbers, arrays = numbers_of(obj, flat), format.fetched(_storable_arrays(flat))
        with replacing(path) as draft:
            format.write(draft, arrays, numbers, metadata)
    except (OSError, SafetensorError, UnicodeError, MemoryError) as error:
        raise _unwritten(path, error) from error
    note_checkpointed(flat)


def _storable_arrays(flat: Flat) -> dict[str, Any]:
    arrays = flat.by_path(flat.layout.order)
    if spanning := [name for name, x in arrays.items() if _spans_processes(x)]:
        raise CheckpointError(
            f"om.save writes from one process, and these arrays span several: {abridge(spanning)}."
            "\nGive om.state(obj) to Orbax instead (objmod's `orbax` extra), and restore with "
            "om.update;\nthe Checkpoints page of the manual shows how."
        )
    reasons = {name: _why_empty(x) or format.why_unstorable(name, x) for name, x in arrays.items()}
    if problems := [f"{name}: {reason}" for name, reason in reasons.items() if reason]:
        raise CheckpointError(listing("om.save cannot store:", problems, "Nothing was written."))
    return arrays


def _spans_processes(array: Any) -> bool:
    return isinstance(array, jax.Array) and not array.sharding.is_fully_addressable


def _why_empty(array: Any) -> str | None:
    if isinstance(array, jax.ShapeDtypeStruct):
        return "it is abstract and has no values; build or load it first"
    if isinstance(array, jax.Array) and array.is_deleted():
        return "it was donated or deleted; save the module itself, not an earlier state of it"
    return None


def _checked_metadata(metadata: Any) -> Mapping[str, str]:
    if not isinstance(metadata, Mapping):
        raise BadTypeError(
            f"om.save's `metadata` must be a dict of strings, not {describe(metadata)}.\n"
            'Write metadata={"step": str(step)}.'
        )
    for key, value in metadata.items():
        if not isinstance(key, str) or not isinstance(value, str):
            raise BadTypeError(
                f"om.save's `metadata` holds only strings, not {describe(key)}: {describe(value)}."
                "\nUse str() or json.dumps(). Nothing was written."
            )
        if key.startswith(format.RESERVED):
            raise BadValueError(
                f"The metadata key {key!r} is reserved, like all that start with "
                f"{format.RESERVED!r}.\nRename it or leave it out. Nothing was written."
            )
    return metadata


def _unwritten(path: str, error: Exception) -> CheckpointError:
    if refusal := shortage(f"writing {path}", error):
        return refusal
    code = code_of(error)
    if code in (errno.ENOSPC, errno.EDQUOT, errno.EFBIG):
        fix = "Free some space or choose another path, and retry"
    elif code in (errno.EACCES, errno.EPERM, errno.EROFS):
        fix = "Get permission to write in its folder, or choose another path"
    elif code == errno.EBUSY:
        fix = "Close the programs that have it open, or choose another path"
    elif code in (errno.ENOTDIR, errno.EEXIST):
        fix = "A file stands where a folder should be: choose another path"
    elif isinstance(error, OSError) or code:
        fix = "Pass the path of a file that can be written"
    else:
        fix = "Check the names of the arrays, and the metadata"
    cause = getattr(error, "strerror", None) or error  # without the name of the draft
    return CheckpointError(
        f"om.save could not write {path}: {cause}.\nNo file is left half written. {fix}."
    )
