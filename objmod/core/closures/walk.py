"""What code can reach other than through its arguments.

A *link* is one step: a closure variable, a global, an attribute or an item. A *route* is a chain
of links from a *root*. A `Walk` lists the links from some roots, each with the way to read it
again, and runs none of the user's code.
"""

import enum
import gc
import sys
import weakref
from collections import deque
from collections.abc import Callable, Iterable
from contextvars import ContextVar
from types import (
    CellType,
    CodeType,
    FrameType,
    FunctionType,
    GeneratorType,
    MemberDescriptorType,
    ModuleType,
    SimpleNamespace,
)
from typing import Any, NamedTuple

import jax
import jax.core
import numpy as np

from objmod.core.base.node import Node
from objmod.core.base.origins import is_installed, is_library
from objmod.core.closures.names import names_in

UNBOUND = object()
CONTAINERS = tuple, list, dict, deque, set

_MOST_ITEMS = 1000
_NEAR = 1000  # links, after which `Reach.ANY` enters no more of other people's code
_FAR = 10_000  # after which no wide walk enters their code or their objects
_DEAD_ENDS = (
    *(type(None), int, float, complex, str, bytes, enum.Enum, np.ndarray, np.generic, np.dtype),
    *(jax.Array, jax.core.Tracer, CodeType, FrameType, GeneratorType),
)
# Where methods, partials, properties, transforms and wrapped dicts keep what they stand for.
_WRAPPED = (
    *("__func__", "__self__", "__wrapped__", "func", "args", "keywords", "fget"),
    *("_target", "_fn", "_options", "fwd", "bwd", "jvp", "data", "maps"),
)
# These lead to the whole process, but not to modules.
_MACHINERY = "logging", "jaxlib", "threading", "_pytest", "IPython", "_abc"
_NOT_RUN_BY_CALLS = "__init__", "__post_init__", "__repr__", "__annotate_func__"


class Reach(enum.Enum):
    """How far a walk goes."""

    OWN = "The variables of the roots, which are functions, and the containers in those."
    READ = "All that the user's code names, but for what it writes to. Modules are not entered."
    NAMED = "All that the user's code names, and the fields of modules."
    ANY = "Every attribute, named or not, the roots' own packages, and the nearest of other ones."
    INSTALLED = "As ANY, but going ten times as far into other packages."


class Link(NamedTuple):
    """`read(links[holder].value, key)` gave `value`. A root has no holder."""

    holder: int | None
    read: Callable[[Any, Any], Any]
    key: Any
    value: Any


def cell_value(cell: CellType) -> Any:
    try:
        return cell.cell_contents
    except ValueError:
        return UNBOUND


def read_cell(function: Any, name: str) -> Any:
    return cell_value(cell_of(function, name))


def cell_of(function: Any, name: str) -> Any:
    return function.__closure__[function.__code__.co_freevars.index(name)]


def read_global(function: Any, name: str) -> Any:
    return function.__globals__.get(name, UNBOUND)


def read_attribute(holder: Any, name: str) -> Any:
    return _attributes(holder).get(name, UNBOUND)


def read_slot(holder: Any, slot: Any) -> Any:
    try:
        return slot.__get__(holder)
    except AttributeError:
        return UNBOUND


def read_item(container: Any, key: Any) -> Any:
    if isinstance(container, dict):
        return dict.get(container, key, UNBOUND)
    return container[key] if key < len(container) else UNBOUND


def read_keys(container: Any, _: None) -> Any:
    if not isinstance(container, dict | set) or len(container) > _MOST_ITEMS:
        return len(container)
    return *container, *map(type, container)  # 1 equals True


def read_with(holder: Any, getter: Callable[[Any], Any]) -> Any:
    return getter(holder)


def _read_wrapped(holder: Any, name: str) -> Any:
    return getattr(holder, name, None)


def _read_import(_: Any, name: str) -> Any:
    return sys.modules.get(name)


def _read_target(pointer: Any, _: None) -> Any:
    return pointer.get(None) if type(pointer) is ContextVar else pointer()


def _read_element(array: Any, index: int) -> Any:
    return array.item(index) if index < array.size else UNBOUND


def _read_referent(holder: Any, index: int) -> Any:
    return read_item(gc.get_referents(holder), index)


def _attributes(holder: Any) -> Any:
    cls: Any = type(holder)
    if issubclass(cls, Node):
        return holder._objmod_values
    try:
        return cls.__getattribute__(holder, "__dict__")
    except (AttributeError, ReferenceError, TypeError):
        return {}


def is_function(value: Any) -> bool:
    """A module's class holds its methods in descriptors that pass for functions."""
    cls = type(value)
    is_ours = hasattr(cls, "_objmod_parts")
    return cls is FunctionType or (is_ours and isinstance(value, FunctionType))


def _origin(namespace: Any) -> Any:
    """The name of the Python module that a class, or a Python module, comes from."""
    return _attributes(namespace).get(
        "__module__" if issubclass(type(namespace), type) else "__name__"
    )


def _package_of(root: Any) -> str:
    code = root if is_function(root) or issubclass(type(root), type) else type(root)
    return str(code.__module__).partition(".")[0]


def is_data(container: Any) -> bool:
    """Whether a container is too large to look through on each call, going by its first item."""
    size = 1
    while isinstance(container, CONTAINERS) and container and size <= _MOST_ITEMS:
        size *= len(container)
        if size < 32:  # a few items need not be alike, and each is judged when it is reached
            break
        container = next(iter(items_of(container)))
        size += 1  # so that a container that holds itself ends the loop
    return size > _MOST_ITEMS + 1


def items_of(container: Any) -> Iterable[Any]:
    return dict.values(container) if isinstance(container, dict) else container


class Walk:
    """The `links` from `roots`, which come first. Data sets are passed over unless asked for."""

    def __init__(self, roots: Iterable[Any], reach: Reach, with_data: bool = False):
        self.links = [Link(None, read_item, index, root) for index, root in enumerate(roots)]
        self.first: dict[int, int] = {}  # by the id of each object, the link that first gave it
        self.data: list[Any] = []
        self._reach, self._with_data = reach, with_data
        self._is_wide = reach in (Reach.ANY, Reach.INSTALLED)
        self._packages = {_package_of(x.value) for x in self.links} if self._is_wide else ()
        self._made: set[tuple[int, Any, Any]] = set()
        self._only_keys: dict[int, frozenset[str]] = {}
        self.names: set[str] = set()
        self._optional: set[str] = set()
        self._holders: list[int] = []
        done = 0
        while done < len(self.links):
            self._visit(done)
            done += 1
            if done == len(self.links):  # the code that was just found may name more attributes
                for holder in self._holders:
                    self._add_attributes(holder)

    @property
    def modules(self) -> dict[int, Node]:
        return {id(x.value): x.value for x in self.links if issubclass(type(x.value), Node)}

    def routes_to(self, ends: Iterable[int]) -> set[int]:
        """The links `ends`, and every link by which one of their holders can be reached."""
        sightings: dict[int, list[int]] = {}
        for index, link in enumerate(self.links):
            sightings.setdefault(id(link.value), []).append(index)
        found = list(ends)
        for index in found:
            if (holder := self.links[index].holder) is not None:
                found += sightings.pop(id(self.links[holder].value), ())
        return set(found)

    def path(self, index: int) -> str:
        """A route in the words of the code, from its last variable."""
        holder, read, key, value = self.links[index]
        if holder is None:
            return getattr(value, "__name__", "") if is_function(value) else type(value).__name__
        if read in (read_cell, read_global, _read_import):
            return key
        steps = {read_item: f"[{key!r}]", read_attribute: f".{key}"}
        return self.path(holder) + (
            f".{key.__name__}" if read is read_slot else steps.get(read, "")
        )

    def _add(self, holder: int, read: Callable[[Any, Any], Any], keys: Iterable[Any]) -> None:
        for key in keys:
            if (holder, read, key) not in self._made:
                self._made.add((holder, read, key))
                self.links.append(Link(holder, read, key, read(self.links[holder].value, key)))

    def _visit(self, index: int) -> None:
        value = self.links[index].value
        cls = type(value)
        holds_objects = cls is np.ndarray and value.dtype == object and value.size <= _MOST_ITEMS
        if cls is object or (issubclass(cls, _DEAD_ENDS) and not holds_objects):
            return
        first = self.first.setdefault(id(value), index)
        if issubclass(cls, CONTAINERS):
            self._add_items(first, self._only_keys.get(index))
        if first != index or cls in CONTAINERS:
            return
        if self._reach is Reach.OWN and self.links[index].holder is not None:
            return
        if is_function(value):
            self._add_variables(index)
        elif holds_objects:
            self._add(index, _read_element, range(value.size))
        elif issubclass(cls, weakref.ref | ContextVar):
            self._add(index, _read_target, [None])
        elif issubclass(cls, type | ModuleType):
            if self._is_users(_origin(value)):
                self._holders.append(index)
                self._add(index, getattr, ["__bases__"] if issubclass(cls, type) else [])
        elif not self._is_too_far(cls):
            self._add_parts(index)

    def _is_too_far(self, cls: type) -> bool:
        """Other people's objects may lead to the whole process."""
        is_far = self._is_wide and len(self.links) > _FAR and cls is not SimpleNamespace
        return is_far and is_installed(str(cls.__module__))

    def _is_users(self, module_name: Any) -> bool:
        if type(module_name) is not str:
            return False
        limit = _FAR if self._reach is Reach.INSTALLED else _NEAR
        is_near = self._is_wide and len(self.links) < limit
        if is_near or module_name.partition(".")[0] in self._packages:
            return not is_library(module_name)
        return not is_installed(module_name)

    def _add_items(self, index: int, only: frozenset[str] | None) -> None:
        container = self.links[index].value
        if only and isinstance(container, dict) and not self._is_wide:
            return self._add(index, read_item, sorted(only))
        self._add(index, read_keys, [None])
        if is_data(container) and not self._with_data:
            self.data.append(container)
        elif not isinstance(container, set):
            keys = [*container] if isinstance(container, dict) else range(len(container))
            self._add(index, read_item, keys)

    def _add_variables(self, index: int) -> None:
        function = self.links[index].value
        code = function.__code__
        if defaults := [n for n in ("__defaults__", "__kwdefaults__") if getattr(function, n)]:
            self._add(index, getattr, [] if self._reach is Reach.OWN else defaults)
        names, start = names_in(code), len(self.links)
        written = names.rebound | names.edited if self._reach is Reach.READ else ()
        self._add(index, read_cell, [name for name in code.co_freevars if name not in written])
        if self._reach is not Reach.OWN and not self._is_users(
            function.__globals__.get("__name__")
        ):
            return
        self._add(index, read_global, [name for name in names.globals if name not in written])
        for number, link in enumerate(self.links[start:], start):
            self._only_keys[number] = names.keys.get(link.key, frozenset())
        if self._reach is not Reach.OWN:
            self._add(index, _read_import, names.imports)
            self._add(index, getattr, ["__globals__"] if self._scans_globals(names.globals) else [])
            self.names |= names.attributes.difference(written)
            if self._reach is Reach.READ:  # a wider walk has too many holders to ask each
                self._optional |= names.optional.difference(written)
            self._holders += [index] if _attributes(function) else []

    def _scans_globals(self, names: tuple[str, ...]) -> bool:
        return self._is_wide and "globals" in names

    def _add_parts(self, index: int) -> None:
        value = self.links[index].value
        cls = type(value)
        is_machinery = str(cls.__module__).startswith(_MACHINERY) or hasattr(
            cls, "_objmod_is_cache"
        )
        if self._is_users(cls.__module__):
            self._add(index, read_with, [type])
        if issubclass(cls, Node):
            fields = _attributes(value) if self._reach is Reach.NAMED else ()
            return self._add(index, read_attribute, [*fields])
        present = [n for n in _WRAPPED if hasattr(cls, n) or n in _attributes(value)]
        if is_library(cls.__module__):
            self._add(index, _read_wrapped, present)
        else:
            self._add(index, read_attribute, {"__wrapped__"}.intersection(present))
        if not is_machinery:
            self._holders.append(index)
        if not is_machinery and self._is_wide and is_library(cls.__module__):
            parts = enumerate(gc.get_referents(value))  # what C code holds, as a cache does
            self._add(index, _read_referent, [n for n, x in parts if x is not _attributes(value)])

    def _add_attributes(self, index: int) -> None:
        holder = self.links[index].value
        cls, own = type(holder), _attributes(holder)
        if issubclass(cls, type | ModuleType) and not self._is_users(_origin(holder)):
            return  # the walk has gone too far for it since
        is_any = self._is_wide and not issubclass(cls, ModuleType)

        def is_wanted(name: Any, value: Any) -> bool:
            if type(name) is str and name.startswith("__"):  # Python calls these without a name
                return issubclass(cls, type) and name not in _NOT_RUN_BY_CALLS and callable(value)
            return is_any or name in self.names

        self._add(index, read_attribute, [n for n, x in list(own.items()) if is_wanted(n, x)])
        if not issubclass(cls, type | ModuleType | FunctionType):  # one may be added later
            self._add(index, read_attribute, sorted(self._optional))
        bases = holder.__mro__[1:] if issubclass(cls, type) else cls.__mro__
        for base in [base for base in bases if self._is_users(base.__module__)]:
            for name, value in vars(base).items():
                if type(value) is MemberDescriptorType and not issubclass(cls, type):
                    self._add(index, read_slot, [value] if is_wanted(name, None) else [])
                elif name in self.names and not hasattr(type(value), "__get__"):
                    self._add(index, read_attribute, [name])  # it may come to hide the class's
