"""Filters select arrays. This is the one place where they are turned into predicates."""

import dataclasses
from collections.abc import Callable, Iterable, Sequence
from fnmatch import fnmatchcase
from types import EllipsisType
from typing import Any, TypeAlias

from jaxtyping import Array, Shaped

from objmod.core.errors import BadTypeError, BadValueError
from objmod.core.kinds import is_kind
from objmod.core.node import Node
from objmod.core.paths import Layout

_Test: TypeAlias = Callable[[str, Shaped[Array, "..."]], Any]
Filter: TypeAlias = "type | str | _Test | EllipsisType | All | Not | tuple[Filter, ...]"


@dataclasses.dataclass(frozen=True, init=False)
class All:
    """A filter for the arrays that match every one of `filters`."""

    filters: tuple[Filter, ...]

    def __init__(self, *filters: Filter):
        object.__setattr__(self, "filters", filters)


@dataclasses.dataclass(frozen=True)
class Not:
    """A filter for the arrays that do not match `filter`."""

    filter: Filter


def predicate(filter: Filter, layout: Layout, arrays: Sequence[Any]) -> Callable[[int], bool]:
    """Whether `filter` matches the array at an index."""
    if filter is ...:
        return lambda index: True
    if isinstance(filter, str):
        return lambda index: any(fnmatchcase(path, filter) for path in layout.all_paths[index])
    if isinstance(filter, Not):
        inner = predicate(filter.filter, layout, arrays)
        return lambda index: not inner(index)
    if isinstance(filter, tuple | All):
        combine, parts = (any, filter) if isinstance(filter, tuple) else (all, filter.filters)
        tests = [predicate(part, layout, arrays) for part in parts]
        return lambda index: combine(test(index) for test in tests)
    if isinstance(filter, type):
        if is_kind(filter):
            return lambda index: issubclass(layout.kind(index, arrays[index]), filter)
        if issubclass(filter, Node):
            nodes = layout.below(filter)
            return lambda index: layout.homes[index][0] in nodes
    elif callable(filter) and not isinstance(filter, Node):
        return lambda index: any(filter(path, arrays[index]) for path in layout.all_paths[index])
    shown = f"A {type(filter).__name__} instance" if isinstance(filter, Node) else repr(filter)
    raise BadTypeError(
        f"{shown} is not a filter.\nUse a kind, a module class, a glob, a function "
        "(path, array) -> bool, `...`, a tuple of filters, om.All(...) or om.Not(...)."
    )


def select(filter: Filter, layout: Layout, arrays: Sequence[Any]) -> list[int]:
    """The indices of the arrays that match, depth first."""
    matches = predicate(filter, layout, arrays)
    return layout.order if filter is ... else [index for index in layout.order if matches(index)]


def first_matches(filters: Iterable[Filter], layout: Layout, arrays: Sequence[Any]) -> list[int]:
    """For each array, the position of the first filter that matches it. Raises if none does."""
    chosen = [-1] * len(arrays)
    unmatched = layout.order
    for position, filter in enumerate(filters):
        matches = predicate(filter, layout, arrays)
        for index in unmatched:
            if matches(index):
                chosen[index] = position
        unmatched = [index for index in unmatched if chosen[index] < 0]
    if unmatched:
        shown = [f"{layout.paths[i]} ({layout.kind(i, arrays[i]).__name__})" for i in unmatched]
        raise BadValueError(
            f"No filter matches {abridge(shown)}.\nAdd `...` as the last filter to take the rest."
        )
    return chosen


def abridge(items: Sequence[str], most: int = 8) -> str:
    more = f" and {len(items) - most} more" if len(items) > most else ""
    return (", ".join(items[:most]) or "none") + more


def nothing_matched(what: str, filter: Any, candidates: Sequence[str]) -> BadValueError:
    shown = filter.__name__ if isinstance(filter, type) else repr(filter)
    return BadValueError(
        f"{what}: {shown} matches nothing.\nChoose among: {abridge(candidates)}. "
        "A glob must match a whole path, as in 'encoder.*'."
    )
