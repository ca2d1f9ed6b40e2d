"""The dict that `convert` is given, whose arrays are read when they are looked up."""

import threading
import weakref
from collections.abc import Iterator, Mapping, MutableMapping
from typing import Any

import jax
import numpy as np

from objmod.storage.format import StoredArray


# The order of the bases makes `get`, `pop`, `items` and the rest go through `__getitem__`.
class Entries(MutableMapping[str, Any], dict[str, Any]):  # pyright: ignore[reportGeneralTypeIssues]
    """Behaves as a dict of arrays would, but holds only those that are in use or were edited.

    Underneath, a value is a `StoredArray` until something else is assigned.
    """

    def __init__(self, entries: Mapping[str, Any], reader: "Reader | None" = None):
        dict.__init__(self, entries)
        self.reader = reader or Reader()

    def __getitem__(self, name: str) -> Any:
        value = dict.__getitem__(self, name)
        return self.reader.read(value) if isinstance(value, StoredArray) else value

    def __iter__(self) -> Iterator[str]:
        # Without an `__iter__` of its own, `dict(entries)` would copy the values underneath.
        return dict.__iter__(self)

    __setitem__ = dict.__setitem__
    __delitem__ = dict.__delitem__
    __contains__ = dict.__contains__
    __len__ = dict.__len__
    __reversed__ = dict.__reversed__
    keys = dict.keys
    clear = dict.clear

    def popitem(self) -> tuple[str, Any]:
        name, value = dict.popitem(self)
        return name, self.reader.read(value) if isinstance(value, StoredArray) else value

    def copy(self) -> "Entries":
        return Entries(dict(dict.items(self)), self.reader)

    def __or__(self, other: Any) -> Any:
        merged = self.copy()
        merged.update(other)
        return merged

    def __reduce__(self) -> Any:
        return dict, (dict(self),)

    def __repr__(self) -> str:
        return f"Entries({list(self)})"

    def unread(self) -> dict[str, Any]:
        """A plain dict, in which all that is not in memory is still a `StoredArray`."""
        return {
            name: self[name] if self.reader.holds(value) else value
            for name, value in dict.items(self)
        }


jax.tree_util.register_pytree_with_keys(
    Entries,
    lambda self: ([(jax.tree_util.DictKey(x), self[x]) for x in sorted(self)], tuple(sorted(self))),
    lambda names, arrays: dict(zip(names, arrays, strict=True)),  # pyright: ignore[reportArgumentType]
)


class Reader:
    """Lends out arrays, and forgets each once it has come back unchanged.

    Forgetting every one would lose an edit in place, such as `entries["weight"][0] = 0`.
    """

    def __init__(self) -> None:
        self.names: set[str] = set()  # of the entries that were read
        self._bytes: dict[StoredArray, np.ndarray] = {}
        self._loans: dict[StoredArray, weakref.ref[np.ndarray]] = {}
        self._latest: StoredArray | None = None  # kept, or a loop over its rows would reread it
        self._lock = threading.Lock()

    def holds(self, value: Any) -> bool:
        return isinstance(value, StoredArray) and value in self._bytes

    def read(self, entry: StoredArray) -> Any:
        self.names.add(entry.name)
        if entry.key_impl is not None:
            return entry.read()  # a JAX array, which cannot be edited
        with self._lock:
            previous, self._latest = self._latest, entry
            self._forget_if_unneeded(previous)
            if entry not in self._bytes:
                self._bytes[entry] = entry.read().reshape(-1).view(np.uint8)
            loan = self._loans[entry]() if entry in self._loans else None
            if loan is None:
                # Through a memoryview, so that every view keeps `loan` alive and not its base.
                loan = np.frombuffer(self._bytes[entry].data, np.uint8)
                take_back = weakref.WeakMethod(self._take_back)  # a cycle would hold all the bytes
                self._loans[entry] = weakref.ref(loan, lambda _: (f := take_back()) and f(entry))
            return loan.view(entry.dtype).reshape(entry.shape)

    def _take_back(self, entry: StoredArray) -> None:
        # The collector may call this in the middle of a read, so it must never wait for one.
        if not entry.file.lock.locked() and self._lock.acquire(blocking=False):
            try:
                self._forget_if_unneeded(entry)
            finally:
                self._lock.release()

    def _forget_if_unneeded(self, entry: StoredArray | None) -> None:
        if entry is None or entry is self._latest or entry not in self._loans:
            return
        if self._loans[entry]() is None and entry.has_bytes(self._bytes[entry]):
            del self._bytes[entry], self._loans[entry]
