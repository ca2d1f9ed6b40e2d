"""Finding the user's functions and objects inside a trusted library's, as `jax.jit(f)` holds `f`.

The library's own state is not watched. Much of it is caches, which change without effect.
"""

import enum
import functools
import gc
import itertools
import weakref
from collections.abc import Iterator
from contextvars import ContextVar
from types import CodeType, FrameType, FunctionType, GeneratorType, ModuleType
from typing import Any, TypeAlias

import numpy as np

from objmod.core.base.node import Node
from objmod.core.closures import links
from objmod.core.closures.authors import is_trusted
from objmod.core.closures.callables import part_names
from objmod.core.closures.links import CONTAINERS, Link, is_data, namespace_source
from objmod.core.closures.values import is_jax_array, is_record

Chain: TypeAlias = tuple[Link, ...]

_MOST_SEARCHED = 5000
_DEAD_ENDS = (
    *(type(None), int, float, complex, str, bytes, enum.Enum, np.ndarray, np.generic, np.dtype),
    *(type, ModuleType, CodeType, FrameType, GeneratorType),
)
# These lead to the whole process, but to nothing that decides a result.
_MACHINERY = "logging", "threading", "_thread", "_io", "queue", "concurrent", "asyncio", "_abc"


@functools.cache
def _is_dead_end(cls: type) -> bool:
    is_machinery = str(cls.__module__).partition(".")[0] in _MACHINERY
    return is_machinery or is_jax_array(cls) or cls is object or issubclass(cls, _DEAD_ENDS)


def _steps_from(value: Any) -> list[Chain]:
    cls = type(value)
    if cls is FunctionType:
        cells = [Link(value, links.CELL, index) for index in range(len(value.__closure__ or ()))]
        return [(link,) for link in [*cells, Link(value, links.DEFAULTS, None)]]
    if hasattr(cls, "_objmod_parts"):  # but not its caches, which hold modules too
        return [(Link(value, links.PART, name),) for name in part_names(value)]
    if issubclass(cls, CONTAINERS):
        views = [] if is_data(value) else [Link(value, links.RAW_ITEMS, None)]
    elif issubclass(cls, weakref.ref | ContextVar):
        return [(Link(value, links.SETTING if cls is ContextVar else links.TARGET, None),)]
    else:
        source = namespace_source(value)
        own = [(Link(value, source, None),)] if source else []
        is_compiled = str(cls.__module__).startswith("jaxlib")  # it holds JAX's caches
        if own and (is_compiled or not hasattr(cls, "cache_info")):
            return own + [(Link(value, links.PART, name),) for name in part_names(value)]
        views = [] if is_compiled else [Link(value, links.REFERENTS, None)]
    return [
        (view, Link(view.value, links.ELEMENT, index))
        for view in views
        for index, item in enumerate(view.value)
        if not is_trusted(item) or not _is_dead_end(type(item))
    ]


def _is_users_container(found: Any, root: Any, link: Link) -> bool:
    """Whether it is a cached function's result, or numbers such as a schedule's boundaries."""
    if type(found) not in (list, dict, set) or link.source in links.NAMESPACES:
        return False
    if hasattr(type(root), "cache_info"):
        held = gc.get_referents(root)
        is_the_cache = any(
            a is found and b is root.__wrapped__ for a, b in itertools.pairwise(held)
        )
        return not is_the_cache and found is not vars(root) and not is_trusted(root.__wrapped__)
    is_numbers = bool(found) and {int, float}.issuperset(map(type, links.items_of(found)))
    return link.source is links.CELL and is_numbers


def users_parts(value: Any) -> Iterator[Chain]:
    """The links from `value` to each module, and each function or object of the user's, in it."""
    seen = {id(value)}
    pending: list[tuple[Any, Chain]] = [] if _is_dead_end(type(value)) else [(value, ())]
    for holder, chain in pending:
        for step in _steps_from(holder):
            found = step[-1].value
            if id(found) in seen or len(seen) > _MOST_SEARCHED or isinstance(found, type):
                continue
            seen.add(id(found))
            is_users = issubclass(type(found), Node) or not is_trusted(found) or is_record(found)
            if is_users or _is_users_container(found, value, step[-1]):
                yield chain + step
            elif not _is_dead_end(type(found)):
                pending.append((found, chain + step))
