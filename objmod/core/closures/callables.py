"""Looking inside *wrappers*: methods, partials, decorated functions and objmod's transforms.

A wrapper of ours lists its parts in the class attribute `_objmod_parts`.
"""

import functools
from collections.abc import Iterator
from types import MethodType
from typing import Any

from objmod.core.base.node import Node

_MOST_LAYERS = 32
_PARTS: dict[Any, tuple[str, ...]] = {
    MethodType: ("__func__", "__self__"),
    functools.partial: ("func", "args", "keywords"),
    functools.partialmethod: ("func", "args", "keywords"),
    functools.cached_property: ("func",),
    property: ("fget", "fset"),
    staticmethod: ("__func__",),
    classmethod: ("__func__",),
}


def part_names(value: Any) -> tuple[str, ...]:
    """The attributes in which a wrapper keeps what it stands for. It calls the first of them."""
    for base in type(value).__mro__:
        if names := _PARTS.get(base) or vars(base).get("_objmod_parts"):
            return names
    is_decorated = not isinstance(value, Node | type) and "__wrapped__" in _own_attributes(value)
    return ("__wrapped__",) if is_decorated else ()


def _own_attributes(value: Any) -> Any:
    """Without `__getattr__`, which is the user's code and may make up any attribute."""
    try:
        return object.__getattribute__(value, "__dict__")
    except (AttributeError, TypeError):
        return ()


def layers_of(fn: Any) -> Iterator[Any]:
    """`fn`, then the callable that it wraps, and so on inwards."""
    for _ in range(_MOST_LAYERS):
        yield fn
        if not (names := part_names(fn)):
            return
        fn = getattr(fn, names[0])
