"""Which static values are *constant*: nothing in them can change without objmod seeing it.

A module may hold only those.
"""

import dataclasses
import enum
import logging
import numbers
from types import FunctionType, MethodType, ModuleType
from typing import Any

import jax
import numpy as np

from objmod.core.base.node import Node
from objmod.core.base.origins import is_library

_CHANGEABLE = (
    "which could change without objmod seeing it. Use a frozen dataclass, a tuple or an "
    "om.Module, or declare the field with om.field(opaque=True)"
)


class Refused(Exception):
    """A module cannot hold this value. The caller knows the path, and adds it."""


def is_frozen_dataclass(value: Any) -> bool:
    params = getattr(type(value), "__dataclass_params__", None)
    return params is not None and params.frozen


def field_values(value: Any) -> list[Any]:
    return [getattr(value, field.name, dataclasses.MISSING) for field in dataclasses.fields(value)]


def is_hashed_by_value(value: Any) -> bool:
    if isinstance(value, jax.P):  # JAX may intern specs, and then hashes them by identity
        return True
    if isinstance(value, type | Node | tuple) or type(value).__hash__ is object.__hash__:
        return False
    try:
        hash(value)
    except TypeError:
        return False
    return True


def refuse_changeable(value: Any) -> None:
    if isinstance(value, Node | jax.Array | np.ndarray):
        raise Refused(
            f"a static value with a {type(value).__name__} inside, where objmod cannot reach "
            "it. Give it a field of its own, or hold it in a list, tuple, dict or om.Module"
        )
    if isinstance(value, tuple | frozenset):
        parts = list(value)
    elif type(value) is slice:
        parts = [value.start, value.stop, value.step]
    elif is_frozen_dataclass(value):
        parts = field_values(value)
    elif isinstance(value, MethodType) and not is_library(type(value.__self__).__module__):
        parts = [value.__self__]
    elif _cannot_change(value):
        parts = []
    else:
        raise Refused(f"a {type(value).__name__}, {_CHANGEABLE}")
    for part in parts:
        refuse_changeable(part)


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
    if is_hashed_by_value(value):
        guards_itself = cls.__setattr__ is not object.__setattr__
        return from_library or guards_itself or not getattr(value, "__dict__", None)
    # Any other object is safe only if it has no attribute to change, like a sentinel.
    settings = [
        name
        for name in dir(cls)
        if not name.startswith("__") and name != "_abc_impl" and not callable(getattr(cls, name))
    ]
    return cls.__hash__ is not None and not settings and not getattr(value, "__dict__", None)
