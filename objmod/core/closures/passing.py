"""The fourth layer of a walk: what is watched of a value that the code passes on."""

import enum
import operator
import threading
import weakref
from collections.abc import Collection, Iterator, MappingView
from contextvars import ContextVar
from types import FunctionType, MappingProxyType, ModuleType
from typing import Any

import jax.tree_util as jtu
import numpy as np

from objmod.core.closures import links
from objmod.core.closures.authors import is_trusted, is_trusted_name
from objmod.core.closures.callables import part_names
from objmod.core.closures.crowds import Crowds
from objmod.core.closures.flows import (
    ANY_ARGUMENTS,
    MODULE,
    UNKNOWN,
    Rest,
    Super,
    is_token,
)
from objmod.core.closures.links import CONTAINERS, Link
from objmod.core.closures.searching import users_parts
from objmod.core.closures.values import has_state, is_leaf, is_numpy_object

_STREAMS = Iterator, np.random.Generator, np.random.RandomState
_READING_BY_NAME = getattr, hasattr, vars, id, operator.attrgetter, operator.methodcaller
_WORKER_MODULES = "concurrent", "multiprocessing", "asyncio", "queue"
_STATEFUL_MODULES = "os", "random", "time", "numpy.random"


class Passing(Crowds):
    def __init__(self) -> None:
        super().__init__()
        self.identified: set[int] = set()  # the objects for which one that is alike will not do
        self.searched: dict[int, Any] = {}  # the libraries' objects that were passed on
        self.uses_workers = False  # the code starts a thread, or hands work to one
        self.passed.each(self._pass_on)

    def _note_workers(self, value: Any) -> None:
        cls = value if issubclass(type(value), type) else type(value)
        origin = value.__module__ if type(value) is FunctionType else cls.__module__
        is_pool = str(origin).partition(".")[0] in _WORKER_MODULES
        self.uses_workers |= is_pool or issubclass(cls, threading.Thread)

    def is_unseen(self, link: Link) -> bool:
        """Whether a link leads to state that may change while every link stays as it is."""
        value = link.value
        if issubclass(type(value), ModuleType):
            return vars(value).get("__name__") in _STATEFUL_MODULES
        return id(value) in self.unseen and type(value) is not tuple

    def _pass_on(self, value: Any) -> None:
        cls = type(value)
        self._note_workers(value)
        if type(value) is Super:
            return self.passed.add(value.owner)
        if cls is Rest:
            for flow in value.flows:
                flow.each(self.passed.add)
            return
        if is_numpy_object(value):
            self.watch(value, links.TYPE)
            self.data_in(value).each(self.passed.add)
        if value is UNKNOWN or value is MODULE or is_leaf(value):
            is_large = issubclass(cls, np.ndarray) and not links.is_small_array(value)
            if is_large and value.flags.writeable:
                self.unseen.add(id(value))
            return
        if any(value is x or cls is x for x in _READING_BY_NAME):
            self.call(value, ANY_ARGUMENTS, self.passed)
        if is_token(value) or cls is FunctionType or part_names(value):
            self.call(value, ANY_ARGUMENTS, self.passed)
            has_attributes = cls is FunctionType and not is_trusted(value) and vars(value)
            if is_token(value) or (is_trusted(cls) and not has_attributes):
                return
        elif issubclass(cls, CONTAINERS) or cls is MappingProxyType:
            self._pass_container_on(value)
            if is_trusted(cls):
                return
        self._pass_object_on(value)

    def _pass_container_on(self, container: Any) -> None:
        self.open(container)
        for flow in self.everything_in(container):
            flow.each(self.passed.add)
        if isinstance(container, dict) and hasattr(type(container), "default_factory"):
            self.part(container, "default_factory").each(self.passed.add)

    def _pass_object_on(self, value: Any) -> None:
        cls = type(value)
        if cls is not FunctionType and not issubclass(cls, CONTAINERS):
            self.identified.add(id(value))
        if issubclass(cls, type):
            if not is_trusted(value):
                self.join(self.objects, value)
                self.call(value, ANY_ARGUMENTS, self.passed)
        elif issubclass(cls, ModuleType):
            if not is_trusted_name(vars(value).get("__name__")):
                self.join(self.objects, value)
        elif issubclass(cls, np.ndarray):
            self.passed.add(self.watch(value, links.OBJECTS))
        elif issubclass(cls, MappingView):
            self.passed.add(self.watch(value, links.REFERENTS))
        elif issubclass(cls, weakref.ref) or cls is ContextVar:
            source = links.SETTING if cls is ContextVar else links.TARGET
            self.read(self.link(value, source)).each(self.passed.add)
        else:
            self._pass_instance_on(value)

    def _pass_instance_on(self, value: Any) -> None:
        cls = type(value)
        if issubclass(cls, _STREAMS) or _is_native(cls):
            self.unseen.add(id(value))
        if has_state(value):
            self.join(self.objects, value)
        else:
            self.search(value)
        has_librarys_methods = any(is_trusted(x) and "__getitem__" in vars(x) for x in cls.__mro__)
        is_collection = issubclass(cls, Collection) and has_librarys_methods
        if issubclass(cls, enum.Enum):
            self.attribute(value, "_value_", self.passed)
        elif is_collection or (has_state(value) and jtu.is_tree_node(cls)):
            self.data_in(value).each(self.passed.add)

    def search(self, value: Any) -> None:
        """Pass on whatever of the user's a library's object holds."""
        if id(value) not in self.searched:
            self.identified.add(id(value))
            self._note_workers(value)
            self.searched[id(value)] = value
            self.search_again(value)

    def search_again(self, value: Any) -> None:
        for chain in users_parts(value):
            holder, link = value, None
            for step in chain:  # a view is a new tuple each time, so follow the walk's own
                link = self.fresh_link(holder, step.source, step.key)
                link.is_watched, holder = True, link.value
                if step.source is links.RAW_ITEMS and not hasattr(type(value), "cache_info"):
                    self.watch(holder, links.LENGTH)  # as another function may be registered
            assert isinstance(link, Link)
            self.read(link).each(self.passed.add)


def _is_native(cls: type) -> bool:
    """Whether it has state in C, as another package's array has."""
    return any(
        not is_trusted(base) and type(vars(base).get("__new__")) is type(object.__new__)
        for base in cls.__mro__
    )
