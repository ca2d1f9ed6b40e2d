"""A link's route in the words of the code, such as `trainer.config['beta']`, for messages."""

from types import FunctionType
from typing import Any

from objmod.core.closures import links
from objmod.core.closures.containers import Containers
from objmod.core.closures.links import Link

_BY_VALUE = links.VALUES, links.RAW_ITEMS


class Paths:
    def __init__(self, walk: Containers):
        self._walk = walk
        self._arrivals: dict[int, Link] = {}  # the link that first led to each object
        holders = set()
        for link in walk.links.values():
            holders.add(id(link.holder))
            if id(link.value) not in holders:  # or it is a root, to which a cycle leads back
                self._arrivals.setdefault(id(link.value), link)

    def of(self, link: Link) -> str:
        """The route from its last variable."""
        holder, source, key = link.holder, link.source, link.key
        arrival = self._arrivals.get(id(holder))
        if source is links.CELL:
            return holder.__code__.co_freevars[key]
        if source is links.IMPORTED:
            return key
        if arrival is not None and source.spelling and arrival.source in links.NAMESPACES:
            is_global = arrival.source is links.GLOBALS
            return str(key) if is_global else f"{self._name(arrival.holder)}.{key}"
        if arrival is not None and arrival.source in _BY_VALUE and isinstance(arrival.holder, dict):
            keys = self._walk.keys(arrival.holder).value
            key = keys[key] if source is links.MEMBER and key < len(keys) else key
        return self._name(holder) + source.spelling.format(key=key)

    def _name(self, value: Any) -> str:
        if isinstance(value, type):
            return value.__name__
        if arrival := self._arrivals.get(id(value)):
            return self.of(arrival)
        return value.__name__ if type(value) is FunctionType else type(value).__name__
