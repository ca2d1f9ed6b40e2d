"""Holding back Ctrl-C while the old arrays are donated and the new ones are not yet stored."""

import contextlib
import ctypes
import os
import signal
import sys
import threading
from collections.abc import Callable
from typing import Any

_NAMES = "SIGTERM", "SIGALRM", "SIGUSR1", "SIGUSR2", "SIGHUP", "SIGINT"
_SIGNALS = [getattr(signal, name) for name in _NAMES if hasattr(signal, name)]
_sigaction = ctypes.CDLL(None).sigaction if os.name == "posix" else lambda *_: None
_Action = ctypes.c_char * 512  # more than any system's `struct sigaction`


def _set_pythons_handler(number: int, handler: Any) -> None:
    """`signal.signal` alone would wipe out a handler that C code set, as `jax.distributed` does."""
    action = _Action()
    _sigaction(int(number), None, action)
    try:
        signal.signal(number, handler)
    finally:
        _sigaction(int(number), action, None)


def uninterrupted(run: Callable[[], Any], must_finish: Callable[[], bool]) -> Any:
    """`run()`. A signal that arrives while `must_finish()` is handled when it has ended."""
    if threading.current_thread() is not threading.main_thread():  # where no handler runs
        return run()
    handlers: dict[int, Any] = {n: h for n in _SIGNALS if callable(h := signal.getsignal(n))}
    pending, is_ending, has_ended = [], False, False

    def hold_back(number: int, frame: Any) -> None:
        if not has_ended and (is_ending or must_finish()):
            pending.append(number)
        else:
            handlers[number](number, frame)

    try:
        for number in handlers:
            _set_pythons_handler(number, hold_back)
        return run()
    finally:
        is_ending = True
        try:
            for number, handler in handlers.items():
                _set_pythons_handler(number, handler)
        finally:  # if one of those handlers has raised, any that remain of ours must not hold back
            has_ended = True
        # The handlers are called directly. A signal raised again would reach an event loop twice.
        with contextlib.ExitStack() as each:
            for number in reversed(pending):
                each.callback(handlers[number], number, sys._getframe())
