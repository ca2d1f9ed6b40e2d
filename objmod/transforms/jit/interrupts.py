"""Holding back Ctrl-C while the old arrays are donated and the new ones are not yet stored."""

import signal
import threading
from collections.abc import Callable
from typing import Any

_SIGNALS = [getattr(signal, x) for x in ("SIGTERM", "SIGALRM", "SIGINT") if hasattr(signal, x)]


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
            signal.signal(number, hold_back)
        return run()
    finally:
        is_ending = True
        try:
            for number, handler in handlers.items():
                signal.signal(number, handler)
        finally:  # if one of those handlers has raised, any that remain of ours must not hold back
            has_ended = True
        for number in pending:
            signal.raise_signal(number)
