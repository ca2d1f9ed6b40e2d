"""Hearing which installed functions start to run on this thread."""

import contextlib
import sys
import threading
from collections.abc import Callable, Iterator
from types import CodeType, FrameType
from typing import Any, TypeAlias

from objmod.core.closures.authors import is_installed_code, is_trusted_name

Listener: TypeAlias = Callable[[CodeType], None]

_TOOL_IDS = 3, 4  # those that Python reserves for no kind of tool


class _Listeners(threading.local):
    active: tuple[Listener, ...] = ()


_listeners = _Listeners()
_lock = threading.Lock()
_tool_users: list[int] = []  # the tool's id, once for each thread that listens


def announce(code: CodeType) -> None:
    for listener in _listeners.active:
        listener(code)


def _hear(frame: FrameType) -> bool:
    """Gives whether the frame's code is of any interest."""
    namespace = frame.f_globals
    if is_trusted_name(namespace.get("__name__")) or not is_installed_code(namespace):
        return False
    announce(frame.f_code)
    return True


@contextlib.contextmanager
def _by_monitoring(monitoring: Any) -> Iterator[bool]:
    def on_start(*_: Any) -> Any:
        return None if _hear(sys._getframe(1)) else monitoring.DISABLE

    with _lock:
        free = _tool_users or [n for n in _TOOL_IDS if monitoring.get_tool(n) is None]
        if (tool := free[0] if free else None) is not None:
            if not _tool_users:
                monitoring.use_tool_id(tool, "objmod")
                monitoring.register_callback(tool, monitoring.events.PY_START, on_start)
                monitoring.set_events(tool, monitoring.events.PY_START)
            _tool_users.append(tool)
    try:
        yield tool is not None
    finally:
        with _lock:
            if tool is not None and _tool_users.pop() and not _tool_users:
                monitoring.set_events(tool, 0)
                monitoring.free_tool_id(tool)


@contextlib.contextmanager
def _by_hook() -> Iterator[bool]:
    """Python 3.11 has one hook for debuggers and one for profilers, so take one that is free."""

    def on_event(frame: FrameType, event: str, _: Any) -> None:
        if event == "call":
            _hear(frame)

    hooks = (sys.gettrace, sys.settrace), (sys.getprofile, sys.setprofile)
    get, install = next((pair for pair in hooks if pair[0]() is None), (None, None))
    try:
        if install:
            install(on_event)
        yield install is not None
    finally:
        if get and install and get() is on_event:  # a debugger may have taken it since
            install(None)


@contextlib.contextmanager
def hearing_starts(listener: Listener) -> Iterator[bool]:
    """Call `listener(code)` before each such function runs. Gives whether that is possible."""
    outer, monitoring = _listeners.active, getattr(sys, "monitoring", None)
    with contextlib.ExitStack() as stack:
        hook = _by_monitoring(monitoring) if monitoring else _by_hook()
        can_hear = bool(outer) or stack.enter_context(hook)
        try:
            _listeners.active = (*outer, listener) if can_hear else outer
            yield can_hear
        finally:
            _listeners.active = outer
