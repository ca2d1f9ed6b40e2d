"""Where a value came from.

A *link* is one step from an object, its *holder*, to a value: a variable, an attribute or an item.
Its *source* says how to read it again. A *route* is a chain of links from a *root*. No source runs
any of the user's code.
"""

import array
import dataclasses
import functools
import gc
import operator
import sys
import threading
from collections import OrderedDict, deque
from collections.abc import Callable
from types import CellType, FunctionType
from typing import Any

import numpy as np

from objmod.core.base.node import Node

UNBOUND = object()  # the value of a link that leads nowhere, such as an absent attribute
CONTAINERS = tuple, list, dict, deque, set, frozenset
MOST_ITEMS = 1000  # a container with more is a *data set*, whose items are not watched
_LEAST_ROWS = 32  # fewer items need not be alike, so each is judged by itself
MOST_BYTES = 4096  # of a NumPy array whose values are watched


def cell_value(cell: CellType) -> Any:
    try:
        return cell.cell_contents
    except ValueError:
        return UNBOUND


def _slot_value(holder: Any, slot: Any) -> Any:
    try:
        return slot.__get__(holder)
    except AttributeError:
        return UNBOUND


def builtin_class(container: Any) -> Any:
    """The class to read it through, since a subclass's own methods are the user's code."""
    return next(cls for cls in (OrderedDict, *CONTAINERS) if issubclass(type(container), cls))


def _element(sequence: Any, index: int) -> Any:
    try:
        return builtin_class(sequence).__getitem__(sequence, index)
    except IndexError:
        return UNBOUND


def items_of(container: Any) -> Any:
    """An iterator over the items of a container, or the values of a dict."""
    cls = builtin_class(container)
    return iter(cls.values(container)) if issubclass(cls, dict) else cls.__iter__(container)


def is_data(container: Any) -> bool:
    """Whether a container is too large to look through on each call.

    It is if it has over 1,000 items, or is a table whose rows have that many together.
    """
    if not issubclass(type(container), CONTAINERS):
        return False
    count = builtin_class(container).__len__(container)
    if count > MOST_ITEMS:  # but modules are never data, however many they are
        return not issubclass(type(next(items_of(container))), Node)
    rows = {list, tuple} if issubclass(type(container), dict) else {list, tuple, dict}
    is_table = count >= _LEAST_ROWS and rows.issuperset(map(type, items_of(container)))
    return is_table and sum(map(len, items_of(container))) > MOST_ITEMS


def _setting(variable: Any) -> Any:
    try:
        return variable.get()
    except LookupError:
        return UNBOUND


def _proxied(proxy: Any) -> Any:
    try:
        return proxy.__repr__.__self__  # a weak proxy has no other way to give its target
    except ReferenceError:
        return UNBOUND


# What the sources' expressions may name.
HELPERS: dict[str, Any] = {
    "UNBOUND": UNBOUND,
    "builtin_class": builtin_class,
    "cell_value": cell_value,
    "element": _element,
    "get_referents": gc.get_referents,
    "items_of": items_of,
    "proxied": _proxied,
    "setting": _setting,
    "slot_value": _slot_value,
    "sys": sys,
}


@dataclasses.dataclass(frozen=True, eq=False)
class Source:
    """One way to read a link: an `expression`, which generated checks spell out."""

    expression: str
    spelling: str = ""  # what it adds to a route in a message
    is_view: bool = False  # its value is a new object at each read, equal if nothing has changed

    @functools.cached_property
    def read(self) -> Callable[[Any, Any], Any]:
        body = self.expression.format(holder="holder", key="key")
        return eval(f"lambda holder, key: {body}", dict(HELPERS))


CELL = Source("cell_value({holder}.__closure__[{key}])")
PART = Source("getattr({holder}, {key}, UNBOUND)")  # of a method, a partial or another wrapper
CODE = Source("{holder}.__code__")
DEFAULTS = Source("{holder}.__defaults__")
KEYWORD_DEFAULTS = Source("{holder}.__kwdefaults__")
PROXYS_PART = Source("{key}({holder})")  # by its slot's getter, as a proxy's `getattr` is slow
TYPE = Source("type({holder})")
BASE = Source("{holder}.__mro__[{key}]")
IMPORTED = Source("sys.modules.get({key}, UNBOUND)")
SLOT = Source("slot_value({holder}, {key})", ".{key.__name__}")
TARGET = Source("{holder}()")  # of a weak reference
PROXIED = Source("proxied({holder})")
SETTING = Source("setting({holder})")  # of a context variable
REFERENTS = Source("(*get_referents({holder}),)", is_view=True)  # what C code holds
SUBCLASSES = Source("(*type.__subclasses__({holder}),)", is_view=True)
OBJECTS = Source("(*{holder}.flat,)", is_view=True)  # in a NumPy array

# A *namespace* is the dict of an object's attributes, or of a function's globals.
GLOBALS = Source("{holder}.__globals__")
NAMESPACE = Source("{holder}.__dict__")
RAW_NAMESPACE = Source("object.__getattribute__({holder}, '__dict__')")
CLASS_NAMESPACE = Source("{holder}.__dict__", is_view=True)
NAMESPACES = GLOBALS, NAMESPACE, RAW_NAMESPACE, CLASS_NAMESPACE

ENTRY = Source("{holder}.get({key}, UNBOUND)", "[{key!r}]")
RAW_ENTRY = Source("dict.get({holder}, {key}, UNBOUND)", "[{key!r}]")
ELEMENT = Source("element({holder}, {key})", "[{key!r}]")
MEMBER = Source("{holder}[{key}]", "[{key!r}]")  # of a plain tuple or dict that is known to have it
HAS = Source("builtin_class({holder}).__contains__({holder}, {key})", "[{key!r}]")
LENGTH = Source("len({holder})")
RAW_LENGTH = Source("builtin_class({holder}).__len__({holder})")
ITERATED = Source("(*{holder},)", is_view=True)  # the items, or the keys of a dict
VALUES = Source("(*{holder}.values(),)", is_view=True)
RAW_KEYS = Source("(*builtin_class({holder}).keys({holder}),)", is_view=True)
RAW_ITEMS = Source("(*items_of({holder}),)", is_view=True)


def namespace_source(holder: Any) -> Source | None:
    cls = type(holder)
    if issubclass(cls, type):
        return CLASS_NAMESPACE
    is_overridden = type(cls.__getattribute__) is FunctionType
    source = RAW_NAMESPACE if is_overridden else NAMESPACE
    has_one = any("__dict__" in vars(base) for base in cls.__mro__) or issubclass(
        cls, threading.local
    )
    return source if has_one else None


def contents(buffer: Any) -> Any:
    values = np.asarray(buffer)
    return values.dtype, values.shape, values.tobytes()


def is_small_array(value: Any) -> bool:
    """Whether it is a NumPy array, or a buffer of Python's, whose values are watched."""
    if type(value) in (bytearray, array.array):
        return np.asarray(value).nbytes <= MOST_BYTES
    is_array = issubclass(type(value), np.ndarray)
    return is_array and value.nbytes <= MOST_BYTES and not value.dtype.hasobject


def _is_alike(old: Any, new: Any, depth: int = 4) -> bool:
    """Whether one will do for the other, as an equal number or another empty list will."""
    cls = type(old)
    if old is new or cls is not type(new):
        return old is new
    if cls in (list, tuple, dict) and depth and not is_data(old):
        olds, news = ([*x, *x.values()] if cls is dict else x for x in (old, new))
        pairs = zip(olds, news, strict=False)
        return len(old) == len(new) and all(_is_alike(*pair, depth - 1) for pair in pairs)
    if is_small_array(old):
        return contents(old) == contents(new)
    return cls in (int, float, str) and repr(old) == repr(new)


class Link:
    """`source.read(holder, key)` gave `value`."""

    __slots__ = ("contents", "holder", "is_watched", "is_written", "key", "source", "value")

    def __init__(self, holder: Any, source: Source, key: Any):
        self.holder, self.source, self.key = holder, source, key
        self.value = source.read(holder, key)
        self.contents = contents(self.value) if is_small_array(self.value) else None
        self.is_watched = False  # the code reads it, and does not just count in it or log to it
        self.is_written = False  # the code may assign it

    def read(self) -> Any:
        return self.source.read(self.holder, self.key)

    def has_changed(self) -> bool:
        old, new = self.value, self.read()
        if self.source is CLASS_NAMESPACE:
            return False
        if self.source.is_view:
            return len(old) != len(new) or not all(map(operator.is_, old, new))
        if old is new:
            return self.contents is not None and self.contents != contents(new)
        return not _is_alike(old, new)
