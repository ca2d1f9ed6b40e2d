"""The traces of a jitted function: each wrapper's own, and those that its wrappers share."""

import threading
import weakref
from collections.abc import Hashable, Iterator
from typing import Any, Generic, TypeVar

from objmod.core.closures.fingerprints import Identity
from objmod.transforms.jit.entry import Entry
from objmod.transforms.jit.programs import Program
from objmod.transforms.jit.retraces import Retraces

T = TypeVar("T")

_MOST_ENTRIES = 256
_MOST_PROGRAMS = 32


class Cache(Generic[T]):
    """Entries by fingerprint. One is dropped when an object that it was made for dies."""

    def __init__(self, most: int = _MOST_ENTRIES) -> None:
        self._most = most
        self._entries: dict[Hashable, tuple[T, ...]] = {}
        self._filed: dict[int, tuple[Hashable, list[weakref.ref[Any]]]] = {}  # the oldest first
        self._lock = threading.RLock()  # the collector may drop an entry while one is added

    def get(self, fingerprint: Hashable) -> tuple[T, ...]:
        return self._entries.get(fingerprint, ())

    def add(self, fingerprint: Hashable, entry: T, needs: list[Any]) -> None:
        """`needs` has further fingerprints whose objects the entry cannot serve without."""
        cache, number = weakref.ref(self), id(entry)

        def drop(_: object) -> None:
            if alive := cache():
                alive.drop(number)

        needed = _weakly_held((fingerprint, needs))
        references = [weakref.ref(x, drop) for x in needed if x is not None]
        with self._lock:
            self.drop(number)
            if len(self._filed) >= self._most:
                self.drop(next(iter(self._filed)))
            self._filed[number] = fingerprint, references
            self._entries[fingerprint] = (entry, *self.get(fingerprint))

    def clear(self) -> None:
        with self._lock:
            self._entries, self._filed = {}, {}

    def drop(self, number: int) -> None:
        with self._lock:
            if filed := self._filed.pop(number, None):
                fingerprint, _ = filed
                others = tuple(x for x in self._entries.pop(fingerprint, ()) if id(x) != number)
                self._entries |= {fingerprint: others} if others else {}


def _weakly_held(fingerprint: Any) -> Iterator[Any]:
    for part in (pending := [fingerprint]):
        if isinstance(part, tuple | list):
            pending += part
        elif isinstance(part, Identity) and isinstance(part.get, weakref.ref):
            yield part.get()


class Shared:
    """What all the wrappers of one function share."""

    def __init__(self) -> None:
        self.entries: Cache[Entry] = Cache()  # which a new wrapper may adopt
        self.retraces = Retraces()
        self._programs: Cache[Program] = Cache(_MOST_PROGRAMS)

    def keep(self, program: Program, owners: list[Any]) -> None:
        """Keep a program for later traces, after its entry has gone, until one of `owners` dies."""
        self._programs.add(None, program, [*map(Identity, owners)])

    def clear(self) -> None:
        self.entries.clear()
        self._programs.clear()


_shared: weakref.WeakKeyDictionary[Any, Shared] = weakref.WeakKeyDictionary()


def shared_by(owner: Any) -> Shared:
    """It dies with `owner`, a function or a class."""
    return _shared.get(owner) or _shared.setdefault(owner, Shared())
