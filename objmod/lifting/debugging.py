"""JAX's debugging modes, and finding the cause of two errors that JAX reports without one."""

import threading
import traceback
from collections.abc import Callable
from typing import Any

import jax

from objmod.lifting.lift import LiftedCall

_PAGE = 'See "Escaped tracers" in the manual, docs/debugging.md.'
_ESCAPED = (
    "Likely cause: a traced value was stored outside every module (in a global, a list or a plain "
    "object), or a plain JAX transform or solver closed over a module.\nKeep the value in a "
    "module's field or return it, and use the matching objmod transform (om.filter_scan, "
    f"om.filter_odeint, om.filter_custom_vjp, ...).\n{_PAGE}"
)
_ODEINT = (
    "Likely cause: jax.experimental.ode.odeint was given a module, or a function that uses one. "
    f"It handles only pure functions of floating arrays.\nUse om.filter_odeint.\n{_PAGE}"
)


class _Search(threading.local):
    is_on = False


_search = _Search()


def is_locating() -> bool:
    """Whether a call is being repeated only to find where it made a NaN."""
    return _search.is_on


def is_jit_disabled() -> bool:
    """Whether transforms must run their functions as plain Python, and compile nothing."""
    return _search.is_on or jax.config.jax_disable_jit  # pyright: ignore[reportAttributeAccessIssue]


def is_checking_numbers() -> bool:
    """If so, JAX may raise after it has run a program, and the old arrays must still be there."""
    return jax.debug_nans.value or jax.debug_infs.value


def diagnose(error: Exception, again: Callable[[], Any]) -> None:
    """Find the line that made a NaN, by calling `again()`, or say how a tracer escaped."""
    callers = [str(f.f_globals.get("__name__")) for f, _ in traceback.walk_tb(error.__traceback__)]
    notes = getattr(error, "__notes__", ())
    if isinstance(error, FloatingPointError):
        is_located = not all(name.startswith(("objmod.", "jax.", "contextlib")) for name in callers)
        if is_checking_numbers() and not _search.is_on and not is_located:
            _locate(error, again)
    elif _ESCAPED in notes or _ODEINT in notes:
        return
    elif "jax.experimental.ode" in callers:
        error.add_note(_ODEINT)
    elif isinstance(error, jax.errors.UnexpectedTracerError):
        error.add_note(_ESCAPED)


def _locate(error: FloatingPointError, again: Callable[[], Any]) -> None:
    """Run the Python again, dropping its writes, and give `error` the line where it stops."""
    try:
        _search.is_on = True
        LiftedCall(lambda _: again()).run()
    except FloatingPointError as found:
        error.args, error.__cause__ = found.args, found.__cause__
        error.with_traceback(found.__traceback__)
    except Exception as other:
        error.add_note(f"Running it again as plain Python, to find the line, raised {other!r}.")
    finally:
        _search.is_on = False
