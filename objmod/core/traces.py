"""What objmod needs to know of JAX's traces and of its trace caches.

A *staging* trace records a jaxpr (jit, scan, cond, checkpoint), and JAX caches the result by
the function's identity. A cached trace skips the reads of a captured module, and would run old
weights. So objmod transforms run under a *token* that is part of JAX's cache keys, and that is
retired as soon as a staging trace of JAX's own has read a module from outside itself.
"""

import contextlib
import functools
import itertools
import threading
import weakref
from collections.abc import Hashable, Sequence
from typing import Any

import jax
import jax.core
from jax.extend.core import Primitive, find_top_trace

with jax.core.eval_context():
    EAGER = find_top_trace(())


def current_trace() -> Any:
    return find_top_trace(()) or EAGER  # there is none inside a primitive's own rules


_token_context = jax.make_user_context()
_serials = itertools.count()


class _Tokens(threading.local):
    def __init__(self) -> None:
        self.current = next(_serials)
        self.contexts = contextlib.ExitStack()
        self.retired_for: weakref.WeakSet[Any] = weakref.WeakSet()


_tokens = _Tokens()


def enter_token() -> None:
    _tokens.contexts.enter_context(_token_context(_tokens.current))


def exit_token() -> None:
    _tokens.contexts.close()


def note_read(trace: Any, owner: Any) -> None:
    """Record that a module whose fields belong to the trace `owner` was read under `trace`."""
    staging = staging_trace(trace, owner)
    # Once is enough for each trace: it and those around it are cached under older tokens.
    if staging is not None and staging not in _tokens.retired_for:
        _tokens.retired_for.add(staging)
        _tokens.current = next(_serials)
        enter_token()


@functools.cache
def _staging_type() -> type:
    found: list[type] = []
    jax.make_jaxpr(lambda: found.append(type(current_trace())))()
    return found[0]


def staging_trace(trace: Any, stop: Any = None) -> Any:
    """The nearest staging trace from `trace` outwards, short of `stop`, or `None`."""
    while trace is not stop and trace is not EAGER:
        parent = getattr(trace, "parent_trace", None)
        if parent is None or isinstance(trace, _staging_type()):
            return trace  # a trace that cannot be seen through is taken to be cached
        trace = parent
    return None


@jax.tree_util.register_static
class _Serial(int):
    pass


@jax.jit
def _new_serial() -> _Serial:
    return _Serial(next(_serials))


def context_key() -> Hashable:
    """A key for the settings that JAX traces under, such as x64, precision and axis names."""
    with _token_context(None):
        return _new_serial.eval_shape()


class _LivenessCheck(Primitive):
    """Computes nothing; binding any primitive makes JAX check its operands for dead tracers."""

    skip_canonicalization = True

    def bind_with_trace(self, *_: Any) -> None:
        return None


_liveness_check = _LivenessCheck("liveness_check")


def any_escaped(arrays: Sequence[Any]) -> bool:
    """Whether one of `arrays` is a tracer whose transform has ended.

    Under another transform this misses those that JAX itself only reports later.
    """
    if not any(issubclass(cls, jax.core.Tracer) for cls in set(map(type, arrays))):
        return False
    if current_trace() is EAGER:
        return True
    try:
        _liveness_check.bind(*[array for array in arrays if isinstance(array, jax.core.Tracer)])
    except jax.errors.UnexpectedTracerError:
        return True
    return False
