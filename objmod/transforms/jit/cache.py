"""The traces of a jitted function: each wrapper's own, and those that its wrappers share."""

import threading
import warnings
import weakref
from collections import Counter
from collections.abc import Hashable, Iterator
from typing import Any

from objmod.core.base.errors import RecompileWarning
from objmod.core.base.origins import caller
from objmod.core.closures.fingerprints import Identity
from objmod.core.graphs.outlines import first_difference
from objmod.transforms.jit.entry import Entry

_MOST_ENTRIES = 256
_RETRACES_BEFORE_WARNING = 10


class Cache:
    """Entries by fingerprint. One is dropped when an object that it was made for dies."""

    def __init__(self) -> None:
        self._entries: dict[Hashable, tuple[Entry, ...]] = {}
        self._filed: dict[int, tuple[Hashable, list[weakref.ref[Any]]]] = {}  # the oldest first
        self._lock = threading.RLock()  # the collector may drop an entry while one is added

    def get(self, fingerprint: Hashable) -> tuple[Entry, ...]:
        return self._entries.get(fingerprint, ())

    def add(self, fingerprint: Hashable, entry: Entry) -> None:
        cache, number = weakref.ref(self), id(entry)

        def drop(_: object) -> None:
            if alive := cache():
                alive.drop(number)

        needed = [*_weakly_held((fingerprint, *entry.guards, entry.variables)), *entry.modules]
        references = [weakref.ref(x, drop) for x in needed if x is not None]
        with self._lock:
            if len(self._filed) >= _MOST_ENTRIES:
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


class Shared(Cache):
    """What all the wrappers of one function have learnt, and the entries that they may adopt."""

    def __init__(self) -> None:
        super().__init__()
        self.written: set[tuple[str, bool]] = set()  # see `Variables.written`
        self.vacancies: set[str] = set()  # see `Routes.guards`
        self._subject: Hashable = None
        self._last: dict[str, tuple[Any, str]] = {}
        self._causes: Counter[str] = Counter()
        self._has_warned = False

    def note_trace(self, name: str, subject: Hashable, seen: dict[str, tuple[Any, str]]) -> None:
        """Warn, once, if one thing keeps differing between traces for the same `subject`."""
        if subject != self._subject:
            self._subject, self._last, self._causes = subject, seen, Counter()
        change, self._last = first_difference(self._last, seen), seen
        if change is None or self._has_warned:
            return
        path, was, now = change
        self._causes[path] += 1
        if self._causes[path] == _RETRACES_BEFORE_WARNING:
            self._has_warned = True
            message = (
                f"{name} has been traced again {self._causes[path]} times because {path} keeps "
                f"changing, this time from {was} to {now}.\nHold a changing number in an array "
                "(om.buffer() for a field), pad arrays to one shape, and pass what varies as an "
                "argument."
            )
            warnings.warn_explicit(message, RecompileWarning, *caller())


_shared: weakref.WeakKeyDictionary[Any, Shared] = weakref.WeakKeyDictionary()


def shared_by(owner: Any) -> Shared:
    """It dies with `owner`, a function or a class."""
    return _shared.get(owner) or _shared.setdefault(owner, Shared())
