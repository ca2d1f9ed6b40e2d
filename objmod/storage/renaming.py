"""`convert` and `rename`: what a caller does to the names and entries of a checkpoint."""

import re
from collections.abc import Callable, Collection, Mapping
from typing import Any, TypeAlias

import jax
import numpy as np

from objmod.core.base.errors import BadTypeError, BadValueError
from objmod.core.trees.messages import describe
from objmod.core.trees.tree import is_array
from objmod.storage.entries import Entries
from objmod.storage.format import StoredArray

Convert: TypeAlias = Callable[[dict[str, Any]], Mapping[str, Any]]
Rename: TypeAlias = Mapping[Any, str | Callable[[re.Match[str]], str] | None]
Renamer: TypeAlias = Callable[[str], str | None]  # gives `None` for a name that is dropped


def renamer(rename: Rename | None) -> Renamer:
    """Raises now, before any file is read, unless every rule is well formed."""
    example = 'Write rename={r"^encoder\\.": "body.", r"^pooler\\.": None}.'
    if rename is not None and not isinstance(rename, Mapping):
        raise BadTypeError(f"om.load's `rename` must be a dict, not {describe(rename)}.\n{example}")
    rules = []
    for pattern, replacement in (rename or {}).items():
        try:
            rules.append((re.compile(pattern), replacement))
            rules[-1][0].sub("" if replacement is None else replacement, "")
        except (re.error, TypeError, IndexError) as error:
            raise BadValueError(
                f"om.load's `rename` cannot use {pattern!r}: {replacement!r} ({error}).\n"
                f"It takes regular expressions, not globs. {example}"
            ) from None

    def renamed(name: str) -> str | None:
        for pattern, replacement in rules:
            if replacement is not None:
                name = pattern.sub(replacement, name)
            elif pattern.search(name):
                return None
        return name

    return renamed


def converted(
    convert: Convert, stored: dict[str, StoredArray]
) -> tuple[dict[str, Any], Renamer | None]:
    """What `convert` gives and, if it only moved one part of the file, what it did to names."""
    if not callable(convert):
        raise BadTypeError(
            f"om.load's `convert` must be a function, not {describe(convert)}.\n"
            "To rename, pass rename={pattern: replacement}."
        )
    result = convert(entries := Entries(stored))
    if not isinstance(result, Mapping):
        raise BadTypeError(
            f"om.load's `convert` returned {describe(result)}.\n"
            "Return a dict from path to array. Nothing was changed."
        )
    result = result.unread() if isinstance(result, Entries) else dict(result)
    for name, value in result.items():
        is_concrete = is_array(value) and not isinstance(value, jax.ShapeDtypeStruct)
        if not is_concrete and not isinstance(value, StoredArray | np.number | np.bool_):
            raise BadTypeError(
                f"om.load's `convert` gave {name} a {type(value).__name__}.\n"
                "Give each path a NumPy or JAX array. Nothing was changed."
            )
    result = {str(name): value for name, value in result.items()}
    used = entries.reader.names | {x.name for x in result.values() if isinstance(x, StoredArray)}
    return result, _move_between(used, result)


def _move_between(old: Collection[str], new: Collection[str]) -> Renamer | None:
    """The one change of a prefix that gives all of `new` from names in `old`, if there is one."""
    first = next(iter(new), "").split(".")
    for count in range(len(first)):
        after, end = "".join(f"{x}." for x in first[:count]), ".".join(first[count:])
        if not all(name.startswith(after) for name in new):
            break
        prefixes = [x.removesuffix(end) for x in old if f".{x}".endswith(f".{end}")]
        fitting = [x for x in prefixes if all(x + name[len(after) :] in old for name in new)]
        if len(fitting) == 1:
            (before,) = fitting
            return lambda name, a=after, b=before: (
                a + name[len(b) :] if name.startswith(b) else None
            )
    return None
