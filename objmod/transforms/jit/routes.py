"""What a jitted function can reach other than through its arguments."""

import gc
import sys
import weakref
from collections.abc import Callable, Hashable, Iterable
from contextvars import ContextVar
from types import CodeType, FrameType, FunctionType, GeneratorType, MethodType, ModuleType
from typing import Any

import numpy as np

from objmod.core.node import Node
from objmod.core.static import (
    ATOMS,
    UNBOUND,
    Identity,
    cell_value,
    codes_in,
    fingerprint,
    global_names,
    is_library,
)
from objmod.core.tree import array_types, leaves_of, open_container
from objmod.lifting.wrapper import Transformed

_DEAD_ENDS = ATOMS | {float, complex, np.ndarray, CodeType, FrameType, GeneratorType}


def _own_functions(fn: Any) -> list[FunctionType]:
    """The functions that `fn` is, behind partials, methods, decorators and transforms."""
    found: list[FunctionType] = []
    pending = [fn]
    for item in pending:
        if isinstance(item, Node):
            pending.append(getattr(type(item), "__call__", None))  # noqa: B004
        elif isinstance(item, MethodType):
            pending.append(item.__func__)
        elif callable(item) and (opened := open_container(item)) and opened[1]:
            _, (function, *_) = opened  # a partial's or a transform's first child
            pending.append(function)
        elif not any(x is getattr(item, "__wrapped__", item) for x in pending):
            pending.append(getattr(item, "__wrapped__", item))
        if isinstance(item, FunctionType) and not is_library(item.__globals__.get("__name__")):
            found.append(item)
    return found


class NamedVariables:
    """The closure variables and globals that a function itself names."""

    def __init__(self, fn: Any):
        functions = _own_functions(fn)
        cells = [cell for f in functions for cell in f.__closure__ or ()]
        pairs = [(f.__globals__, name) for f in functions for name in global_names(f.__code__)]
        self.names = [name for f in functions for name in f.__code__.co_freevars]
        self.names += [name for _, name in pairs]
        self.readers: list[tuple[Callable[[Any], Any], Any]] = [(cell_value, x) for x in cells]
        self.readers += [(namespace.get, name) for namespace, name in pairs]

    def values(self) -> list[Any]:
        return [read(source) for read, source in self.readers]


def variable_fingerprint(value: Any) -> Hashable:
    """Equal while a variable is not rebound, or is rebound to an equal constant."""
    if type(value) in ATOMS or isinstance(value, float | complex) or value is UNBOUND:
        return fingerprint(value)
    if type(value) is tuple:
        return tuple(map(variable_fingerprint, value))
    # A list or dict cannot be referred to weakly, and a cache must not keep modules alive.
    return fingerprint(value) if holds_modules(value) else Identity(value)


def holds_modules(value: Any) -> bool:
    return type(value) in (list, dict) and any(isinstance(x, Node) for x in leaves_of(value))


def reachable_modules(roots: Iterable[Any]) -> dict[int, Node]:
    """The modules that code among `roots` could reach: by closure, global or attribute.

    The body sees the caller's own objects, so a trace cannot tell an argument or a child from the
    same module reached in one of these ways. Such a trace is only reused for that very module.
    """
    found: dict[int, Node] = {}
    seen: dict[int, Any] = {}
    attributes: set[str] = set()
    namespaces: list[dict[str, Any]] = []
    pending = list(roots)
    while pending:
        item = pending.pop()
        cls = type(item)
        if _leads_on(cls) and id(item) not in seen:
            seen[id(item)] = item
            if issubclass(cls, Node):
                found[id(item)] = item
            pending += _neighbours(item, attributes, namespaces)
        if not pending:  # of a Python module, only what some code names can be reached
            named = (space[name] for space in namespaces for name in attributes & space.keys())
            pending += [x for x in named if id(x) not in seen and _leads_on(type(x))]
    return found


def _leads_on(cls: type) -> bool:
    return cls not in _DEAD_ENDS and cls not in array_types


def _neighbours(item: Any, attributes: set[str], namespaces: list[Any]) -> Iterable[Any]:
    cls = type(item)
    if cls is FunctionType:
        near = [*map(cell_value, item.__closure__ or ()), item.__defaults__, item.__kwdefaults__]
        if is_library(item.__globals__.get("__name__")):
            return near
        codes = list(codes_in(item.__code__))
        names = [name for code in codes for name in code.co_names]
        attributes.update(names, [x for code in codes for x in code.co_consts if type(x) is str])
        if "globals" in names:
            near.append(item.__globals__)
        near += map(sys.modules.get, names)  # an import inside the function
        return [*near, vars(item), *map(item.__globals__.get, global_names(item.__code__))]
    if issubclass(cls, weakref.ref):
        return [item()]
    if cls is ContextVar:
        return [item.get(None)]
    if issubclass(cls, ModuleType):
        if not is_library(vars(item).get("__name__")):
            namespaces.append(vars(item))
        return ()
    if issubclass(cls, type):
        own = [base for base in item.__mro__ if not is_library(base.__module__)]
        return [value for base in own for value in vars(base).values()]
    if issubclass(cls, Transformed):
        return item._fn, item._options
    if _is_machinery(cls):
        return [getattr(item, "__wrapped__", None)] if callable(item) else ()
    return [cls, *gc.get_referents(item)]


def _is_machinery(cls: type) -> bool:
    """Loggers, JAX's objects and their like lead to the whole process, but not to modules."""
    name = str(cls.__module__).partition(".")[0]
    return name in ("logging", "jaxlib", "threading", "_pytest", "IPython")
