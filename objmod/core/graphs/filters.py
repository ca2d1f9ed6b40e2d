"""Filters select arrays. This is the one place where they are interpreted."""

import dataclasses
from collections.abc import Callable, Iterable
from fnmatch import fnmatchcase
from types import EllipsisType
from typing import Any, NoReturn, TypeAlias

from jaxtyping import Array, Shaped

from objmod.core.base.errors import BadTypeError, BadValueError
from objmod.core.base.kinds import Param, is_kind
from objmod.core.base.node import Node
from objmod.core.base.origins import warn_caller
from objmod.core.graphs.graph import Flat
from objmod.core.trees.messages import abridge, nothing_matched

Predicate: TypeAlias = Callable[[str, Shaped[Array, "..."]], Any]
Filter: TypeAlias = "type | str | Predicate | EllipsisType | All | Not | tuple[Filter, ...]"


def _refuse_call(filter: Any, *_: Any) -> NoReturn:
    """optax calls a mask that is callable. It would read any other filter as true of all arrays."""
    raise BadTypeError(
        f"{filter} is a filter, and not a mask or a function.\nGive optax om.mask(model, filter)."
    )


@dataclasses.dataclass(frozen=True, init=False)
class All:
    """A filter for the arrays that match every one of `filters`.

    Args:
        *filters: Any filters; see `om.state`.

    Examples:
        >>> model = nn.Linear(2, 3, key=jax.random.key(0))
        >>> list(om.state(model, om.All(om.Param, lambda path, array: array.ndim > 1)))
        ['weight']
    """

    filters: tuple[Filter, ...]
    __call__ = _refuse_call
    _objmod_is_filter = True

    def __init__(self, *filters: Filter):
        object.__setattr__(self, "filters", filters)


@dataclasses.dataclass(frozen=True)
class Not:
    """A filter for the arrays that do not match `filter`.

    Args:
        filter: Any filter; see `om.state`.

    Examples:
        >>> model = nn.Linear(2, 3, key=jax.random.key(0))
        >>> list(om.state(model, om.Not("bias")))
        ['weight']
    """

    filter: Filter
    __call__ = _refuse_call
    _objmod_is_filter = True


def _is_at_or_below(path: str, glob: str) -> bool:
    return fnmatchcase(path, glob) or fnmatchcase(path, f"{glob}.*")


def matcher(filter: Filter, flat: Flat) -> Callable[[int], bool]:
    """Whether `filter` matches the array at an index."""
    layout, arrays = flat.layout, flat.arrays
    if filter is ...:
        return lambda index: True
    if isinstance(filter, str):
        return lambda index: any(_is_at_or_below(x, filter) for x in layout.all_paths[index])
    if isinstance(filter, Not):
        inner = matcher(filter.filter, flat)
        return lambda index: not inner(index)
    if isinstance(filter, tuple | All):
        combine, parts = (any, filter) if isinstance(filter, tuple) else (all, filter.filters)
        tests = [matcher(part, flat) for part in parts]
        return lambda index: combine(test(index) for test in tests)
    if isinstance(filter, type):
        if is_kind(filter):
            return lambda index: issubclass(flat.kind(index), filter)
        if issubclass(filter, Node):
            nodes = layout.below(filter)
            return lambda index: layout.owners[index].node in nodes
    elif callable(filter) and not isinstance(filter, Node):
        return lambda index: any(filter(path, arrays[index]) for path in layout.all_paths[index])
    shown = f"A {type(filter).__name__} instance" if isinstance(filter, Node) else repr(filter)
    raise BadTypeError(
        f"{shown} is not a filter.\nUse a kind, a module class, a glob, a function "
        "(path, array) -> bool, `...`, a tuple of filters, om.All(...) or om.Not(...)."
    )


def matching(filter: Filter, flat: Flat) -> list[int]:
    """The indices of the arrays that match, depth first."""
    matches, order = matcher(filter, flat), flat.layout.order
    return order if filter is ... else [index for index in order if matches(index)]


def select(filter: Filter, flat: Flat) -> list[int]:
    """`matching`, with a warning for each glob that matches nothing."""
    indices = matching(filter, flat)
    warn_of_unused_globs(filter, flat)
    return indices


def parameters(wrt: Filter, flat: Flat) -> list[int]:
    """The matching arrays that are parameters or whose kind `wrt` names, depth first."""
    names = _namer(wrt, flat)
    return [i for i in matching(wrt, flat) if issubclass(flat.kind(i), Param) or names(i)]


def _namer(filter: Filter, flat: Flat) -> Callable[[int], bool]:
    """Whether `filter` matches the array at an index, and names its kind in doing so."""
    matches = matcher(filter, flat)
    if isinstance(filter, tuple | All):
        parts = [_namer(part, flat) for part in _parts(filter)]
        return lambda index: any(names(index) for names in parts) and matches(index)
    return matches if is_kind(filter) else lambda index: False


def _parts(filter: Any) -> tuple[Filter, ...]:
    if isinstance(filter, Not | All):
        return (filter.filter,) if isinstance(filter, Not) else filter.filters
    return filter if isinstance(filter, tuple) else ()


def unused_globs(filter: Filter, *flats: Flat) -> list[str]:
    """The globs in `filter` that match no array of any of `flats`."""
    if not isinstance(filter, str):
        return [glob for part in _parts(filter) for glob in unused_globs(part, *flats)]
    is_used = any(any(map(matcher(filter, flat), flat.layout.order)) for flat in flats)
    return [] if is_used else [filter]


def warn_of_unused_globs(filter: Filter, *flats: Flat) -> None:
    """A caller that raises when nothing is selected does that first."""
    for glob in unused_globs(filter, *flats):
        paths = [path for flat in flats for path in flat.layout.ordered_paths]
        warn_caller(str(nothing_matched("A filter", glob, paths)))


def first_matches(filters: Iterable[Filter], flat: Flat) -> list[int]:
    """For each array, the position of the first filter that matches it. Raises if none does."""
    chosen = [-1] * len(flat.arrays)
    unmatched = flat.layout.order
    for position, filter in enumerate(filters):
        matches = matcher(filter, flat)
        for index in unmatched:
            if matches(index):
                chosen[index] = position
        unmatched = [index for index in unmatched if chosen[index] < 0]
    if unmatched:
        shown = [f"{flat.layout.paths[i]} ({flat.kind(i).__name__})" for i in unmatched]
        raise BadValueError(
            f"No filter matches {abridge(shown)}.\nAdd `...` as the last filter to take the rest."
        )
    return chosen
