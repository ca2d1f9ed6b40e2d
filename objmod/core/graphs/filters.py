"""Filters select arrays. This is the one place where they are interpreted."""

import dataclasses
from collections.abc import Callable, Iterable
from fnmatch import fnmatchcase
from types import EllipsisType
from typing import Any, NoReturn, TypeAlias

from jaxtyping import Array, Shaped

from objmod.core.base.errors import BadTypeError, BadValueError
from objmod.core.base.kinds import is_kind
from objmod.core.base.node import Node
from objmod.core.graphs.graph import Flat
from objmod.core.trees.messages import abridge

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


def matcher(filter: Filter, flat: Flat) -> Callable[[int], bool]:
    """Whether `filter` matches the array at an index."""
    layout, arrays = flat.layout, flat.arrays
    if filter is ...:
        return lambda index: True
    if isinstance(filter, str):
        return lambda index: any(fnmatchcase(path, filter) for path in layout.all_paths[index])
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


def select(filter: Filter, flat: Flat) -> list[int]:
    """The indices of the arrays that match, depth first."""
    matches, order = matcher(filter, flat), flat.layout.order
    return order if filter is ... else [index for index in order if matches(index)]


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
