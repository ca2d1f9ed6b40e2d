"""Keeping JAX's trace caches from running old weights.

JAX caches a jaxpr by the identity of the traced function. A hit skips the function's Python, and so
its reads of a captured module. So objmod's transforms run under a *token*: a setting that JAX's
caches depend on, which is replaced as soon as a trace that JAX may cache has read such a module.

A hit would also skip the calls that `om.capture` and its like *watch*. So a watch has tokens of its
own, and counts each call of a module as a read.
"""

import contextlib
import itertools
import threading
import weakref
from collections.abc import Hashable, Iterator
from typing import Any

import jax
import jax.core

from objmod.core.closures.fingerprints import Identity
from objmod.core.jax_internals.traces import settings_fingerprint, staging_trace

_token_context = jax.make_user_context()
_serials = itertools.count()


class WatchNotes:
    """What must last as long as the outermost watch."""

    def __init__(self) -> None:
        self.jitted_calls: list[set[None]] = []
        self.snapshots: dict[int, Any] = {}  # what `om.pure` took apart, by the id of its graph


class _Tokens(threading.local):
    def __init__(self) -> None:
        self.current = next(_serials)
        self.retired_for: weakref.WeakSet[Any] = weakref.WeakSet()
        self.watch: WatchNotes | None = None


_tokens = _Tokens()


def _set_token(token: Hashable) -> None:
    # Entered and never left: with no earlier value to remember, Ctrl-C cannot make it lose one.
    _token_context(token).__enter__()


def enter_token() -> None:
    _set_token((_tokens.current, _tokens.watch is None))


def exit_token() -> None:
    _set_token(None)


def watch_notes() -> WatchNotes | None:
    return _tokens.watch


@contextlib.contextmanager
def unshared_traces() -> Iterator[None]:
    """Inside a scope: make jitted functions run their Python, and keep those traces from others."""
    outer = _tokens.watch
    try:
        _tokens.watch = outer or WatchNotes()
        enter_token()
        yield
    finally:
        _tokens.watch = outer
        enter_token()


def note_read(trace: Any, owner: Any) -> None:
    """Record that a module whose fields belong to the trace `owner` was read under `trace`."""
    staging = staging_trace(trace, owner)
    # JAX will cache this trace, and those around it, under the token that they began with. So one
    # new token for each trace is enough to keep later calls from finding them.
    if staging is not None and staging not in _tokens.retired_for:
        _tokens.retired_for.add(staging)
        _tokens.current = next(_serials)
        enter_token()


def context_fingerprint() -> Hashable:
    """JAX's settings, apart from the token. Under a watch, it equals no other."""
    if watch := _tokens.watch:
        watch.jitted_calls.append(call := set())
        return Identity(call)  # an entry that is filed under it goes when the watch ends
    with _token_context(None):
        return settings_fingerprint()
