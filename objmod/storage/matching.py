"""Which entry of a checkpoint goes to which array, and what does not fit."""

import hashlib
from collections.abc import Container, Mapping
from typing import Any

import jax
import numpy as np

from objmod.core.graphs.graph import Flat
from objmod.sharding.placement import is_key
from objmod.storage.buffers import can_cast
from objmod.storage.format import StoredArray
from objmod.storage.refusals import printable

_MOST_UNEXPECTED = 1000  # a file may have any number, and each takes a line


def match(
    entries: Mapping[str, Any], flat: Flat, cast: bool, optional: Container[int]
) -> tuple[dict[int, str], list[str]]:
    """The name of the entry to load for each array index, and all that does not fit."""
    layout = flat.layout
    given: dict[int | None, list[str]] = {}
    for name in entries:
        given.setdefault(layout.find(name), []).append(name)
    names: dict[int, str] = {}
    problems: list[str] = []
    for index in layout.order:
        target, found = flat.arrays[index], given.get(index, [])
        if not found:
            missing = f"{layout.paths[index]}: missing from the file"
            if index not in optional:
                problems.append(f"{missing}; expected {_signature(target)}")
            elif isinstance(target, jax.ShapeDtypeStruct):
                problems.append(f"{missing}, and abstract, so there is no value to keep")
        elif wrong := [name for name in found if not _fits(entries[name], target, cast)]:
            problems += [
                f"{printable(x)}: the file has {_signature(entries[x])}, not {_signature(target)}"
                for x in wrong
            ]
        elif len(found) > 1 and len({_digest(entries[name]) for name in found}) > 1:
            tied = " and ".join(map(printable, found))
            problems.append(f"{tied}: tied in the model, but differ in the file")
        else:
            names[index] = found[0]
    unexpected = given.get(None, [])
    shown, rest = unexpected[:_MOST_UNEXPECTED], unexpected[_MOST_UNEXPECTED:]
    problems += [f"{printable(str(name))}: unexpected; no array has this path" for name in shown]
    return names, [*problems, f"and {len(rest):,} more that are unexpected"] if rest else problems


def _fits(entry: Any, target: Any, cast: bool) -> bool:
    if entry.shape != target.shape:
        return False
    return str(entry.dtype) == str(target.dtype) or (cast and can_cast(entry.dtype, target.dtype))


def _signature(array: Any) -> str:
    return f"{array.dtype}[{', '.join(map(str, array.shape))}]"


def _digest(entry: Any) -> tuple[str, bytes]:
    """Tells arrays apart without holding two of them."""
    value = entry.read() if isinstance(entry, StoredArray) else entry
    data = np.ascontiguousarray(jax.random.key_data(value) if is_key(value) else value)
    return str(value.dtype), hashlib.sha256(data.reshape(-1).view(np.uint8).data).digest()
