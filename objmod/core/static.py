"""Static values: which ones a module may hold, and when two are the same.

A value's *fingerprint* is hashable, and equal for values that trace alike. It refers weakly to
whatever it compares by identity, so a cache of fingerprints keeps no module alive.
"""

import dataclasses
import dis
import enum
import functools
import logging
import numbers
import sys
import weakref
from collections.abc import Hashable, Iterator
from types import CellType, CodeType, FunctionType, MethodType, ModuleType
from typing import Any

import jax
import numpy as np

from objmod.core.node import Marks, Node

ATOMS = frozenset({type(None), bool, int, str, bytes, type(...), Marks})
UNBOUND = object()
_LIBRARIES = sys.stdlib_module_names - {"__main__", "test"} | {
    *("jax", "jaxlib", "numpy", "scipy", "ml_dtypes"),
    *("objmod", "equinox", "jaxtyping", "optax", "diffrax", "optimistix"),
}
# A longer container in a closure is data, not a setting, and too slow to compare on each call.
_LONGEST_COMPARED = 1000
_CHANGEABLE = (
    "which could change without objmod seeing it. Use a frozen dataclass, a tuple or an "
    "om.Module, or declare the field with om.field(opaque=True)"
)


class Policy(enum.Enum):
    """How `fingerprint` treats a value."""

    ARGUMENT = "Accept anything. Compare by content where that is known, or else by identity."
    STORED = "Likewise, but raise `Refused` for what a module may not hold."
    SHALLOW = "As for an argument, but do not look inside callables."
    IDENTITY = "Compare everything by identity."


ARGUMENT, STORED, SHALLOW, IDENTITY = Policy


class Refused(Exception):
    """A module cannot hold this value. The caller knows the path, and adds it."""


class Identity:
    """A fingerprint that is equal only for one and the same object."""

    __slots__ = ("_hash", "get")

    def __init__(self, value: Any):
        self._hash = id(value)
        try:
            self.get = weakref.ref(value)
        except TypeError:
            self.get = lambda: value

    def __hash__(self) -> int:
        return self._hash

    def __eq__(self, other: object) -> bool:
        if not isinstance(other, Identity) or self._hash != other._hash:
            return False
        value = self.get()
        return value is other.get() and (value is not None or self._hash == id(None))


@dataclasses.dataclass(frozen=True)
class Keyed:
    """Pytree metadata that carries a value, and is compared by its fingerprint, `key`."""

    key: Hashable
    value: Any = dataclasses.field(compare=False)


def is_library(module_name: Any) -> bool:
    return isinstance(module_name, str) and module_name.partition(".")[0] in _LIBRARIES


def cell_value(cell: CellType) -> Any:
    try:
        return cell.cell_contents
    except ValueError:
        return UNBOUND


def codes_in(code: CodeType) -> Iterator[CodeType]:
    yield code
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from codes_in(constant)


@functools.lru_cache(maxsize=4096)
def global_names(code: CodeType) -> tuple[str, ...]:
    """The globals that `code`, or a function written inside it, reads."""
    steps = (step for inner in codes_in(code) for step in dis.get_instructions(inner))
    return tuple({step.argval: None for step in steps if step.opname == "LOAD_GLOBAL"})


def fingerprint(value: Any, policy: Policy = ARGUMENT) -> Hashable:
    if policy is IDENTITY or (policy is SHALLOW and callable(value)):
        return Identity(value)
    if type(value) in ATOMS:
        return type(value), value
    if policy is STORED:
        _refuse_changeable(value)
    return _by_content(value, policy is STORED, ())


def _by_content(value: Any, stored: bool, parents: tuple[int, ...]) -> Hashable:
    cls = type(value)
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
    parents += (id(value),)
    if stored and callable(value):  # `jax.jit(layer)` and its like may hide a module
        _by_content(getattr(value, "__wrapped__", None), stored, parents)
    return tag, *[_by_content(part, stored, parents) for part in parts]


def _parts(value: Any, stored: bool) -> tuple[Hashable, list[Any]]:
    """A fingerprint of the value itself, and the values inside it that also count."""
    cls = type(value)
    if cls is FunctionType:
        parts = [value.__defaults__, value.__kwdefaults__]
        parts += map(cell_value, value.__closure__ or ())
        if stored and not is_library(value.__globals__.get("__name__")):
            named = map(value.__globals__.get, global_names(value.__code__))
            parts += [found for found in named if isinstance(found, Node)]
        return (value.__code__, id(value.__globals__)), parts
    if isinstance(value, MethodType):  # a module's method is one only by `isinstance`
        return cls, [value.__func__, value.__self__]
    if isinstance(value, functools.partial):
        return cls, [value.func, value.args, value.keywords]
    if isinstance(value, tuple | list | dict) and len(value) <= _LONGEST_COMPARED:
        return cls, [*value, *value.values()] if isinstance(value, dict) else list(value)
    if isinstance(value, slice):  # not hashable before Python 3.12
        return cls, [value.start, value.stop, value.step]
    if isinstance(value, frozenset):
        return (cls, frozenset(map(fingerprint, value))), []
    if _is_frozen_dataclass(value):
        return cls, _field_values(value)
    if _is_hashed_by_value(value):
        return (cls, value), []
    return Identity(value), []


def parts_within(value: Any) -> list[Any]:
    """`value` and all that its fingerprint covers, such as the contents of a function's closure."""
    found = {id(value): value}
    pending = [value]
    for item in pending:
        new = {id(part): part for part in _parts(item, False)[1] if id(part) not in found}
        found |= new
        pending += new.values()
    return pending


def changeable_within(value: Any) -> list[Any]:
    """The closure cells, lists and dicts that could change the fingerprint of `value`."""
    found: list[Any] = []
    for part in () if type(value) in ATOMS else parts_within(value):
        if isinstance(part, list | dict) and len(part) <= _LONGEST_COMPARED:
            found.append(part)
        elif type(part) is FunctionType and not is_library(part.__globals__.get("__name__")):
            found += part.__closure__ or ()
    return found


def _is_frozen_dataclass(value: Any) -> bool:
    params = getattr(type(value), "__dataclass_params__", None)
    return params is not None and params.frozen


def _field_values(value: Any) -> list[Any]:
    return [getattr(value, field.name, UNBOUND) for field in dataclasses.fields(value)]


def _is_hashed_by_value(value: Any) -> bool:
    if isinstance(value, jax.P):  # JAX may intern specs, and then hashes them by identity
        return True
    if isinstance(value, type | Node | tuple) or type(value).__hash__ is object.__hash__:
        return False
    try:
        hash(value)
    except TypeError:
        return False
    return True


def _refuse_changeable(value: Any) -> None:
    if isinstance(value, Node | jax.Array | np.ndarray):
        raise Refused(
            f"a static value with a {type(value).__name__} inside, where objmod cannot reach "
            "it. Give it a field of its own, or hold it in a list, tuple, dict or om.Module"
        )
    if isinstance(value, tuple | frozenset):
        parts = list(value)
    elif type(value) is slice or _is_frozen_dataclass(value):
        parts = _parts(value, True)[1]
    elif isinstance(value, MethodType) and not is_library(type(value.__self__).__module__):
        parts = [value.__self__]
    elif _cannot_change(value):
        parts = []
    else:
        raise Refused(f"a {type(value).__name__}, {_CHANGEABLE}")
    for part in parts:
        _refuse_changeable(part)


def _cannot_change(value: Any) -> bool:
    cls = type(value)
    ordinary = type | FunctionType | ModuleType | enum.Enum | numbers.Number | logging.Logger
    if cls is object or isinstance(value, (ordinary, jax.Device)):
        return True
    if dataclasses.is_dataclass(value):
        return False
    from_library = is_library(cls.__module__)
    if callable(value) and (from_library or hasattr(value, "__wrapped__")):
        return True
    if _is_hashed_by_value(value):
        guards_itself = cls.__setattr__ is not object.__setattr__
        return from_library or guards_itself or not getattr(value, "__dict__", None)
    # Any other object is safe only if it has no attribute to change, like a sentinel.
    settings = [
        name
        for name in dir(cls)
        if not name.startswith("__") and name != "_abc_impl" and not callable(getattr(cls, name))
    ]
    return cls.__hash__ is not None and not settings and not getattr(value, "__dict__", None)
