"""The traces of one jitted function, shared by every wrapper of it."""

import threading
import warnings
import weakref
from collections import Counter
from collections.abc import Hashable
from typing import Any

from objmod.core.errors import RecompileWarning
from objmod.core.graph import Flat
from objmod.core.lost_updates import caller
from objmod.core.outlines import first_difference
from objmod.transforms.jit.entry import Call, Entry

_MOST_ENTRIES = 256
_RETRACES_BEFORE_WARNING = 10


class Cache:
    def __init__(self) -> None:
        # Replaced, never edited, so that other threads may read it without the lock.
        self._entries: dict[Hashable, list[Entry]] = {}
        self._lock = threading.Lock()
        # Variables that the function itself rebinds, such as a count of traces. They are not
        # compared, or every trace would make itself stale.
        self.rebound: set[str] = set()
        self._subject: Hashable = None
        self._last: dict[str, tuple[Any, str]] = {}
        self._causes: Counter[str] = Counter()
        self._has_warned = False

    def find(self, fingerprint: Hashable, arguments: Flat) -> tuple[Entry, Call] | None:
        for entry in reversed(self._entries.get(fingerprint, ())):
            if call := entry.match(arguments):
                return entry, call
        return None

    def add(self, fingerprint: Hashable, entry: Entry) -> None:
        with self._lock:
            pairs = [(k, e) for k, found in self._entries.items() for e in found if not e.is_dead]
            entries: dict[Hashable, list[Entry]] = {}
            for k, kept in [*pairs[1 - _MOST_ENTRIES :], (fingerprint, entry)]:
                entries.setdefault(k, []).append(kept)
            self._entries = entries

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


_caches: weakref.WeakKeyDictionary[Any, dict[Hashable, Cache]] = weakref.WeakKeyDictionary()


def cache_for(owner: Any, wrapping: Hashable) -> Cache:
    """The cache for a function with the given wrapping and options. It dies with `owner`."""
    return _caches.setdefault(owner, {}).setdefault(wrapping, Cache())
