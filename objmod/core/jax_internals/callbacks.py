"""The Python functions that a jaxpr keeps for later: callbacks and derivative rules."""

import functools
from types import FunctionType
from typing import Any, NamedTuple

import jax.extend.core as jex
from jax.extend.linear_util import WrappedFun

from objmod.core.closures.links import cell_value

# What JAX's wrappers hold for their own use: their trace, their results so far, and names.
_BOOKKEEPING = "DynamicJaxprTrace", "Store", "EqualStore", "DebugInfo", "object"
_MEMO = "cells"


class Kept(NamedTuple):
    """Functions, with the static arguments that JAX will give them."""

    callbacks: list[Any]
    rules: list[Any]


def kept_by(jaxpr: Any) -> Kept:
    """The callbacks that a jaxpr runs, and its derivative rules, out of JAX's wrappers.

    A wrapper that is not known here is listed itself, and so compared by identity: a new JAX can
    cost a compilation, but not give a wrong result.
    """
    kept, jaxprs, seen = Kept([], []), {id(jaxpr): jaxpr}, {}
    for inner in (pending := [jaxpr]):
        for eqn in inner.eqns:
            is_rule = eqn.primitive.name.startswith("custom_")
            for value in filter(_is_code, eqn.params.values()):
                _unwrap(value, kept.rules if is_rule else kept.callbacks, seen)
        new = {id(x): x for x in jex.subjaxprs(inner) if id(x) not in jaxprs}
        jaxprs |= new
        pending += new.values()
    return kept


def _is_code(parameter: Any) -> bool:
    return isinstance(parameter, WrappedFun) or callable(parameter)


def _unwrap(value: Any, found: list[Any], seen: dict[int, Any]) -> None:
    if type(value).__name__ in _BOOKKEEPING:
        return
    if (parts := _wrapped(value)) is None:
        found.append(value)
    elif id(value) not in seen:
        seen[id(value)] = value
        for part in parts:
            _unwrap(part, found, seen)


def _wrapped(value: Any) -> list[Any] | None:
    cls = type(value)
    if cls is WrappedFun:
        return [value.f, *[arguments for _, arguments in value.transforms], value.params]
    if cls in (tuple, list, dict):
        return [len(value), *(value.items() if cls is dict else value)]
    if cls is functools.partial:
        return [value.func, value.args, value.keywords]
    if cls is FunctionType and str(value.__globals__.get("__name__")).startswith("jax."):
        cells = zip(value.__code__.co_freevars, value.__closure__ or (), strict=True)
        return [
            value.__code__,
            value.__defaults__,
            *[cell_value(x) for n, x in cells if n != _MEMO],
        ]
    if cls.__name__ in ("Unhashable", "WrapHashably", "_HashableByObjectId"):
        return [value.val]
    if cls.__name__ == "_FlatCallback":
        return [getattr(value, name) for name in value.__dataclass_fields__]
    return None
