"""Warn when a module is written while a plain JAX transform holds a trace that read it.

JAX keeps what a function read by closure for as long as it keeps the function, and does not say
how long that is. So such a read gives a *twin* of each array, which nothing but the trace holds.
A weak reference to the twin then tells whether JAX could still run the old value.
"""

import functools
import gc
import warnings
import weakref
from collections.abc import Iterable
from typing import Any, NamedTuple, TypeAlias

import jax
import jax.core
import jax.numpy as jnp

from objmod.core.base.errors import StaleWarning
from objmod.core.base.node import FieldId, Fields, Node, label
from objmod.core.base.origins import caller
from objmod.core.jax_internals.traces import EAGER, staging_trace, twin_of
from objmod.core.trees.tree import arrays_of, is_array, with_arrays

Twins: TypeAlias = dict[int, weakref.ref[Any]]  # by their ids


class _Trace(NamedTuple):
    twins: Twins
    shown_as_is: set[FieldId]


class _Read(NamedTuple):
    module: weakref.ref[Node]  # ends the watch when the module dies
    where: tuple[str, int]
    twins: Twins  # of the field's arrays or, if it has none, all those of the trace
    trace: _Trace

    @property
    def is_held(self) -> bool:
        return any(twin() is not None for twin in [*self.twins.values()])


watched: dict[FieldId, _Read] = {}
_traces: weakref.WeakKeyDictionary[Any, _Trace] = weakref.WeakKeyDictionary()
# Each array and its twin, by the array's id. With one twin for all reads, a program holds it once.
_pairs: dict[int, tuple[weakref.ref[Any], weakref.ref[Any]]] = {}


def _twin(array: Any) -> Any:
    if not isinstance(array, jax.Array) or isinstance(array, jax.core.Tracer) or array.is_deleted():
        return array
    if id(array) not in _pairs or (twin := _pairs[id(array)][1]()) is None:
        twin, forget_pair = twin_of(array), functools.partial(_pairs.pop, id(array))
        _pairs[id(array)] = weakref.ref(array, forget_pair), weakref.ref(twin)
    return twin


def _plain_trace(module: Node, trace: Any) -> _Trace | None:
    """The notes on the trace that JAX may keep, if `module` is from outside every transform."""
    staging = staging_trace(trace) if module._objmod_home.trace() is EAGER else None
    return None if staging is None else _traces.setdefault(staging, _Trace({}, set()))


def _watch(module: Node, name: str, arrays: list[Any], trace: _Trace) -> list[Any]:
    """Watch a field, and give the twins of `arrays`, which are its own."""
    twins, field = [*map(_twin, arrays)], (id(module), name)
    own = {id(x): weakref.ref(x) for x, old in zip(twins, arrays, strict=True) if x is not old}
    if field not in watched or not watched[field].is_held:
        alive = weakref.ref(module, functools.partial(watched.pop, field))
        watched[field] = _Read(alive, caller(), own or trace.twins, trace)
    trace.twins.update(own)
    return twins


def _arrays_in(module: Node, name: str) -> list[Any]:
    return [] if name in module._objmod_opaque else arrays_of(module._objmod_values[name])


def read(module: Node, name: str, trace: Any) -> Any:
    """What to give for a field that is read under `trace`, outside every scope."""
    value, plain = module._objmod_values[name], _plain_trace(module, trace)
    if plain is None or (id(module), name) in plain.shown_as_is:
        return value
    twins = _watch(module, name, _arrays_in(module, name)[:1], plain)
    if twins and is_array(value):
        return twins[0]
    # An edit to a copy of a container would be lost. So the container itself is given, and the
    # trace is made to hold a twin by an operation that the compiler will drop.
    plain.shown_as_is.add((id(module), name))
    if twins and id(twins[0]) in plain.twins:
        jnp.copy(twins[0])
    return value


def read_all(module: Node, trace: Any) -> Fields:
    """Likewise for all the fields, for a caller that does not edit them."""
    if (plain := _plain_trace(module, trace)) is None:
        return module._objmod_values
    fields = dict(module._objmod_values)
    for name, value in fields.items():
        if twins := _watch(module, name, _arrays_in(module, name), plain):
            fields[name] = with_arrays(value, iter(twins))
    return fields


def forget(trace: Any) -> None:
    """`trace` is about to fail. JAX will not keep it, although a traceback may."""
    _forget(_traces.get(staging_trace(trace) or EAGER))


def _forget(trace: _Trace | None) -> None:
    for field in [field for field, found in [*watched.items()] if found.trace is trace]:
        watched.pop(field, None)


def note_writes(written: Iterable[tuple[Node, str]]) -> None:
    """Warn, once for each trace, if JAX still holds what one of these fields held."""
    for module, name in written:
        if (found := watched.pop((id(module), name), None)) and found.is_held:
            gc.collect()  # a trace that nothing can call again may linger in a cycle
            if found.is_held:
                _forget(found.trace)
                message = (
                    f"{label(module, name)} was written, but a plain JAX transform read it at "
                    f"{found.where[0]}:{found.where[1]} and will go on using the old value.\n"
                    "Use the matching objmod transform (om.filter_jit, om.filter_scan, ...), or "
                    "pass the module as an argument."
                )
                warnings.warn_explicit(message, StaleWarning, *caller())
