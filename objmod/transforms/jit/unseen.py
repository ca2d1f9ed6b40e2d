"""State that code can read, and that may change while every guard on that code still holds.

JAX traces each new function afresh, and so sees such a change. A trace that names any must not be
given to another function that only looks alike.
"""

from collections.abc import Iterator
from types import ModuleType, SimpleNamespace
from typing import Any

import numpy as np

from objmod.core.base.node import Node
from objmod.core.base.origins import is_installed, is_library
from objmod.core.closures.fingerprints import MOST_BYTES
from objmod.core.closures.walk import CONTAINERS, Walk, is_data, is_function
from objmod.core.trees.tree import is_immutable

_STATEFUL_MODULES = "os", "random", "time", "numpy.random"
_STREAMS = Iterator, np.random.Generator, np.random.RandomState
# These read attributes that the code does not name, and that a walk therefore does not follow.
_BY_ANY_NAME = frozenset({"getattr", "vars", "__dict__", "asdict", "astuple"})


def unseen_state(walk: Walk) -> str | None:
    """The path of the first such state, if there is any."""
    names = walk.names | {link.key for link in walk.links if type(link.key) is str}
    is_blind = not _BY_ANY_NAME.isdisjoint(names) or any(_is_unread(x.value) for x in walk.links)
    found = (n for n, link in enumerate(walk.links) if _is_unseen(link.value, names, is_blind))
    return next(map(walk.path, found), None)


def _is_unread(value: Any) -> bool:
    """Whether it is another package's function, which may read any attribute of what it gets."""
    origin = value.__globals__.get("__name__") if is_function(value) else None
    return is_installed(origin) and not is_library(origin)


def _is_unseen(value: Any, names: set[str], is_blind: bool) -> bool:
    cls = type(value)
    if issubclass(cls, ModuleType):
        return value.__name__ in _STATEFUL_MODULES or (value is np and "random" in names)
    if issubclass(cls, np.ndarray):
        return value.nbytes > MOST_BYTES and value.flags.writeable
    if issubclass(cls, CONTAINERS):
        return is_data(value) and not issubclass(cls, tuple)
    if is_library(cls.__module__) and cls is not SimpleNamespace:
        return issubclass(cls, _STREAMS)
    if issubclass(cls, Node | type) or is_immutable(value):
        return False
    is_walked = cls is SimpleNamespace or not is_installed(cls.__module__)
    return is_blind or not is_walked
