"""The first layer of a walk: its links, and what code does to lists, dicts and their like."""

import weakref
from collections import deque
from types import MappingProxyType
from typing import Any

import numpy as np

from objmod.core.base.node import Node
from objmod.core.closures import links
from objmod.core.closures.flows import MODULE, UNKNOWN, Flow, Network
from objmod.core.closures.links import CONTAINERS, UNBOUND, Link, Source, is_data
from objmod.core.closures.values import (
    is_constant,
    is_container,
    is_key,
)

_PLAIN = frozenset({*CONTAINERS, MappingProxyType})


class Containers(Network):
    def __init__(self) -> None:
        super().__init__()
        self.links: dict[tuple[int, Source, Any], Link] = {}
        self.modules: dict[int, Node] = {}  # those to which a link leads
        self.logs: dict[int, Link] = {}  # the length of each container that the code appends to
        self.edited: set[int] = set()  # the containers that the code may change
        self.unseen: set[int] = set()  # the objects whose state no link covers
        self.unknown = self.only(UNKNOWN)
        self._read: dict[Link, Flow] = {}
        self._entries: dict[int, list[Flow]] = {}
        self._open: set[int] = set()
        self.passed = self.flow()  # add a value to this to pass it on

    def meet_module(self, module: Node) -> None:
        """Called with each module to which a link leads. A subclass may look inside."""

    def link(self, holder: Any, source: Source, key: Any = None) -> Link:
        """The link, which is not yet watched."""
        filed_as = id(holder), source, key
        return self.links.get(filed_as) or self.links.setdefault(
            filed_as, Link(holder, source, key)
        )

    def fresh_link(self, holder: Any, source: Source, key: Any) -> Link:
        """Likewise, but a view that is out of date is read again, as that of a filled cache is."""
        if source.is_view and self.link(holder, source, key).has_changed():
            del self.links[id(holder), source, key]
        return self.link(holder, source, key)

    def watch(self, holder: Any, source: Source, key: Any = None) -> Any:
        """The link's value."""
        link = self.link(holder, source, key)
        link.is_watched = True
        return link.value

    def read(self, link: Link) -> Flow:
        """Watch a link, and give what code may find there: its value, or one assigned later."""
        if link not in self._read:
            link.is_watched, value = True, link.value
            self._read[link] = flow = self.flow([UNKNOWN] if link.is_written else [])
            if issubclass(type(value), Node):
                self.modules[id(value)] = value
                self.meet_module(value)
                flow.add(MODULE)
            elif type(value) in weakref.ProxyTypes:
                self.read(self.link(value, links.PROXIED)).each(flow.add)
            elif value is not UNBOUND:
                flow.add(value)
        return self._read[link]

    def assign_link(self, link: Link, is_count: bool) -> None:
        """A link that the code assigns is watched, since a call that skipped the write would be
        wrong. The exception is a counter, which the code only adds to."""
        link.is_written = True
        if is_count and (
            type(link.value) in (int, float, list, tuple, str) or link.value is UNBOUND
        ):
            if link in self._read:
                self._read[link].add(UNKNOWN)
            if type(link.value) is list:
                self.log_to(link.value)
            return
        self.read(link).add(UNKNOWN)
        # A container may be replaced by one that is alike, so its items must be watched too.
        if is_count or is_container(link.value):
            self.read(link).each(self.passed.add)

    def log_to(self, container: Any) -> None:
        self.logs[id(container)] = self.length(container)
        self.edited.add(id(container))
        self.open(container)

    def edit(self, container: Any) -> None:
        """The code may assign any item. Unwatched links then show whether it left a tracer."""
        self.edited.add(id(container))
        self.views(container)

    def open(self, container: Any) -> None:
        """The container may come to hold values that the walk does not know."""
        self._open.add(id(container))
        for flow in self._entries.pop(id(container), ()):
            flow.add(UNKNOWN)

    def length(self, container: Any) -> Link:
        return self.link(container, links.LENGTH if type(container) in _PLAIN else links.RAW_LENGTH)

    def entry(self, container: Any, key: Any) -> Link | None:
        """The link to one item, or `None` if only the container as a whole can be watched."""
        cls = type(container)
        if not is_key(key):
            return None
        if cls is MappingProxyType or issubclass(cls, dict):
            return self.link(container, links.ENTRY if cls in _PLAIN else links.RAW_ENTRY, key)
        is_indexed = issubclass(cls, (tuple, list, deque)) and issubclass(
            type(key), (int, np.integer)
        )
        return self.link(container, links.ELEMENT, int(key)) if is_indexed else None

    def read_entry(self, link: Link) -> Flow:
        return self.from_container(link.holder, self.read(link))

    def from_container(self, container: Any, flow: Flow) -> Flow:
        """`flow` has items of a container, and so gets unknown ones too once that is open."""
        if id(container) in self._open:
            flow.add(UNKNOWN)
        else:
            self._entries.setdefault(id(container), []).append(flow)
        return flow

    def keys(self, mapping: Any) -> Link:
        return self.link(mapping, links.ITERATED if type(mapping) in _PLAIN else links.RAW_KEYS)

    def views(self, container: Any) -> list[Link]:
        """The links whose tuples hold all that is in a container: any keys, and then the items."""
        is_plain = type(container) in _PLAIN
        if issubclass(type(container), (dict, MappingProxyType)):
            values = self.link(container, links.VALUES if is_plain else links.RAW_ITEMS)
            return [self.keys(container), values]
        return [self.link(container, links.ITERATED if is_plain else links.RAW_ITEMS)]

    def members(self, view: tuple[Any, ...]) -> list[Flow]:
        """Watch each item of a plain tuple."""
        if is_constant(view):
            return [self.unknown]
        self.watch(view, links.LENGTH)
        return [self.read(self.link(view, links.MEMBER, index)) for index in range(len(view))]

    def everything_in(self, container: Any) -> list[Flow]:
        """Watch all that a container holds, or only the length of a data set."""
        if is_data(container):
            self.length(container).is_watched = True
            self.unseen.add(id(container))
            return [self.unknown]
        if type(container) is tuple:
            return self.members(container)
        for view in (views := self.views(container)):
            view.is_watched = True
        return [flow for view in views for flow in self.members(view.value)]
