"""When two static values are the same.

A value's *fingerprint* is hashable, and equal for values that trace alike. It refers weakly to
whatever it compares by identity, so a cache of fingerprints keeps no module alive.
"""

import dataclasses
import enum
import functools
import weakref
from collections.abc import Callable, Hashable
from types import CodeType, FunctionType, MethodType, ModuleType
from typing import Any, NamedTuple

import numpy as np

from objmod.core.base.node import Marks, Node
from objmod.core.base.origins import is_installed, is_library
from objmod.core.base.pickling import picklable, pickled_as
from objmod.core.closures import links
from objmod.core.closures.authors import is_trusted
from objmod.core.closures.bytecode import names_used
from objmod.core.closures.callables import part_names
from objmod.core.closures.constants import (
    Refused,
    field_values,
    is_frozen_dataclass,
    is_hashed_by_value,
    refuse_changeable,
)
from objmod.core.closures.links import CONTAINERS, cell_value, is_data
from objmod.core.closures.values import is_constant, is_leaf, is_record
from objmod.core.closures.walk import Walk

ATOMS = frozenset({type(None), bool, int, str, bytes, type(...), Marks})


class Policy(enum.Enum):
    """How `fingerprint` treats a value."""

    ARGUMENT = "Accept anything. Compare by content where that is known, or else by identity."
    STORED = "Likewise, but raise `Refused` for what a module may not hold."
    SHALLOW = "As for an argument, but do not look inside callables."


ARGUMENT, STORED, SHALLOW = Policy


class _Address(NamedTuple):
    id: int
    cls: type


@pickled_as("Identity")
class Identity:
    """A fingerprint that is equal only for one and the same object."""

    __slots__ = ("_hash", "get")

    def __init__(self, value: Any):
        self._hash = id(value)
        try:
            self.get = weakref.ref(value)
        except TypeError:
            # All that is read of a plain holder is watched, so its address and class are enough.
            is_holder = hasattr(type(value), "__slots__") and not isinstance(value, CONTAINERS)
            held = (
                _Address(id(value), type(value))
                if (is_holder and not is_trusted(value)) or is_record(value)
                else value
            )
            self.get = lambda: held

    def __hash__(self) -> int:
        return self._hash

    def __eq__(self, other: object) -> bool:
        if not isinstance(other, Identity) or self._hash != other._hash:
            return False
        value = self.get()
        if type(value) is _Address:
            return type(other.get()) is _Address and value == other.get()
        return value is other.get() and (value is not None or self._hash == id(None))


@pickled_as("Keyed")
@dataclasses.dataclass(frozen=True)
class Keyed:
    """Pytree metadata that carries a value, and is compared by `key`, which is `by(value)`."""

    key: Hashable
    value: Any = dataclasses.field(compare=False)
    by: Callable[[Any], Hashable] | None = dataclasses.field(default=None, compare=False)

    def __reduce__(self) -> Any:
        # A fingerprint may hold code and weak references, so it is made again from the value.
        return keyed, (picklable(self.value), self.by)


@pickled_as("keyed")
def keyed(value: Any, by: Callable[[Any], Hashable] | None = None) -> Keyed:
    """`value` as metadata that is compared by `by(value)`, or else by its fingerprint."""
    return Keyed((by or fingerprint)(value), value, by)


def fingerprint(value: Any, policy: Policy = ARGUMENT) -> Hashable:
    if policy is SHALLOW and callable(value) and not _is_filter(value):
        return Identity(value)
    if type(value) in ATOMS:
        return type(value), value
    if policy is STORED:
        refuse_changeable(value)
    return _by_content(value, policy, ())


def _by_content(value: Any, policy: Policy, parents: tuple[int, ...]) -> Hashable:
    cls, stored = type(value), policy is STORED
    if cls in ATOMS:
        return cls, value
    if isinstance(value, float | complex | np.inexact):
        return cls, repr(value)  # `==` would equate 0.0 with -0.0, and nan with nothing
    if stored and isinstance(value, Node):
        raise Refused(
            f"a function that closes over a module ({cls.__name__}), which would hide its "
            "parameters. Store the module itself, a bound method or functools.partial of it, "
            "or an objmod transform of it, such as om.filter_vmap(module)"
        )
    if id(value) in parents:
        return parents.index(id(value))
    tag, parts = _parts(value, stored)
    if policy is not SHALLOW and is_users_function(value):
        tag = tag, fingerprint_of_reads(Walk.of([value]))
    parents += (id(value),)
    if stored and callable(value):  # `jax.jit(layer)` and its like may hide a module
        for name in part_names(value)[:1]:
            _by_content(getattr(value, name), policy, parents)
    return tag, *[_by_content(part, policy, parents) for part in parts]


def _parts(value: Any, stored: bool) -> tuple[Hashable, list[Any]]:
    """A fingerprint of the value itself, and the values inside it that also count."""
    cls = type(value)
    if cls is FunctionType:
        parts = [value.__defaults__, tuple((value.__kwdefaults__ or {}).items())]
        parts += map(cell_value, value.__closure__ or ())
        if is_library(value.__globals__.get("__name__")):
            # optax's schedules turn their own ints into floats when they are first called.
            rebound = names_used(value.__code__, "STORE_DEREF") if value.__closure__ else ()
            for index, name in enumerate(value.__code__.co_freevars, 2):
                if name in rebound and type(parts[index]) is int:
                    parts[index] = float(parts[index])
        elif stored:
            named = map(value.__globals__.get, names_used(value.__code__, "LOAD_GLOBAL"))
            parts += [found for found in named if isinstance(found, Node)]
        return (value.__code__, id(value.__globals__)), parts
    if isinstance(value, MethodType | functools.partial):  # `isinstance` covers a module's method
        return cls, [getattr(value, name) for name in part_names(value)]
    if isinstance(value, tuple | list | dict) and not is_data(value):
        return cls, [*value, *value.values()] if isinstance(value, dict) else list(value)
    if isinstance(value, slice):  # not hashable before Python 3.12
        return cls, [value.start, value.stop, value.step]
    if isinstance(value, frozenset):
        return (cls, frozenset(map(fingerprint, value))), []
    if is_frozen_dataclass(value):
        return cls, field_values(value)
    if is_hashed_by_value(value):
        return (cls, value), []
    if str(cls.__module__).startswith("optax.") and hasattr(value, "__dict__"):
        return cls, [vars(value)]  # it wraps some schedules and transformations in plain objects
    return Identity(value), []


def is_users_function(value: Any) -> bool:
    return type(value) is FunctionType and not is_installed(value.__globals__.get("__name__"))


class Comparison(enum.Enum):
    """How a link's value is compared with the one that a walk found."""

    VALUE = "It is a constant, or a value of a library's. An equal one will do."
    CONTENTS = "It is a small NumPy array, which may be edited in place."
    CLASS = "Any object of its class will do, since all that is read of it has links of its own."
    IDENTITY = "Only the very same object will do."


def how_to_compare(value: Any, walk: Walk) -> Comparison:
    cls = type(value)
    if is_constant(value):
        return Comparison.VALUE
    if links.is_small_array(value):
        return Comparison.CONTENTS
    is_opaque = is_leaf(value) or issubclass(cls, (Node, type, ModuleType, enum.Enum, CodeType))
    if is_opaque or id(value) in walk.unseen:
        return Comparison.IDENTITY
    if id(value) not in walk.identified:
        return Comparison.CLASS
    is_value = is_frozen_dataclass(value) or (is_trusted(value) and not issubclass(cls, CONTAINERS))
    return Comparison.VALUE if is_value and not part_names(value) else Comparison.IDENTITY


def surface_by(comparison: Comparison, value: Any) -> Hashable:
    if comparison is Comparison.VALUE:
        return _by_content(value, SHALLOW, ())
    if comparison is Comparison.CONTENTS:
        return links.contents(value) if links.is_small_array(value) else None
    return type(value) if comparison is Comparison.CLASS else Identity(value)


def fingerprint_of_reads(walk: Walk) -> Hashable:
    """A fingerprint of all that the code of a walk reads: its globals, its helpers' too."""
    numbers: dict[int, int] = {}

    def describe(link: links.Link) -> Hashable:
        same = link.contents or surface_by(how_to_compare(link.value, walk), link.value)
        return numbers.setdefault(id(link.holder), len(numbers)), link.source, link.key, same

    return tuple(describe(link) for link in walk.links.values() if link.is_watched)


def parts_within(value: Any) -> list[Any]:
    """`value` and all that its fingerprint covers, such as the contents of a function's closure."""
    found = {id(value): value}
    pending = [value]
    for item in pending:
        new = {id(part): part for part in _parts(item, False)[1] if id(part) not in found}
        found |= new
        pending += new.values()
    return pending


def _is_filter(value: Any) -> bool:
    """`om.Not` and `om.All` are values, and callable only in order to refuse a call."""
    return hasattr(type(value), "_objmod_is_filter")
