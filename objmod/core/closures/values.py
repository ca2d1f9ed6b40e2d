"""The sorts of value that a walk tells apart, always by class, so that no user's code runs."""

import argparse
import enum
import functools
import threading
from types import FunctionType, MappingProxyType, SimpleNamespace
from typing import Any

import jax
import jax.core
import numpy as np

from objmod.core.closures.authors import is_trusted
from objmod.core.closures.flows import is_token
from objmod.core.closures.links import CONTAINERS, MOST_ITEMS, UNBOUND, is_small_array

_CONSTANTS = frozenset({type(None), bool, int, float, complex, str, bytes, type(...)})
_NUMPYS = np.ndarray, np.poly1d, *np.polynomial.Polynomial.__bases__
_MOST_LISTED = 8  # a longer run of constants is compared as one value, which is quicker


def is_constant(value: Any) -> bool:
    """Whether it is compared by value, and has nothing inside that could change."""
    cls = type(value)
    if cls is tuple:
        is_long = _MOST_LISTED < len(value) <= MOST_ITEMS + 1
        return is_long and _CONSTANTS.issuperset(map(type, value))
    return cls in _CONSTANTS or value is UNBOUND or issubclass(cls, (np.number, np.bool_))


def is_key(value: Any) -> bool:
    """Whether an item can be looked up by it without running the user's code."""
    if type(value) is tuple:
        return all(map(is_key, value))
    return type(value) in _CONSTANTS or issubclass(type(value), (enum.Enum, np.integer))


def is_leaf(value: Any) -> bool:
    """Whether it is compared as a whole, and so needs no links."""
    if issubclass(type(value), np.ndarray):
        return not value.dtype.hasobject or value.size > MOST_ITEMS
    return is_constant(value) or is_jax_array(type(value)) or is_small_array(value)


def is_numpy_object(value: Any) -> bool:
    """Whether it is an array or a polynomial with attributes, as a masked array has its mask."""
    return issubclass(type(value), _NUMPYS) and type(value).__dictoffset__ != 0


@functools.cache
def is_jax_array(cls: type) -> bool:
    is_jaxs = str(cls.__module__).startswith("jax")
    return is_jaxs and (issubclass(cls, (jax.Array, jax.core.Tracer)) or "Array" in cls.__name__)


def is_container(value: Any) -> bool:
    return issubclass(type(value), (*CONTAINERS, MappingProxyType)) and not is_leaf(value)


def is_record(value: Any) -> bool:
    """Whether it is one of the standard library's plain holders of attributes."""
    return type(value) in (SimpleNamespace, argparse.Namespace, threading.local, threading.Event)


def has_state(value: Any) -> bool:
    """Whether it is an object whose attributes are the user's to change."""
    if is_token(value) or is_leaf(value) or issubclass(type(value), (type, FunctionType)):
        return False
    is_flaxs = str(type(value).__module__).startswith(
        "flax."
    )  # its variables are assigned in place
    return not is_trusted(value) or is_record(value) or is_flaxs
