"""Warn when a copy that a plain JAX transform made is written and then dropped."""

import inspect
import warnings
import weakref
from collections.abc import Iterable
from types import FrameType
from typing import Any

from objmod.core.errors import LostUpdateWarning
from objmod.core.node import Node, label
from objmod.core.static import is_library

pending: dict[int, weakref.finalize] = {}
_warned_traces: weakref.WeakKeyDictionary[Any, list[bool]] = weakref.WeakKeyDictionary()


def _is_users(frame: FrameType) -> bool:
    is_generated = (frame.f_code.co_filename, frame.f_code.co_name) == ("<string>", "__init__")
    return not is_generated and not is_library(frame.f_globals.get("__name__"))


def caller() -> tuple[str, int]:
    """The file and line of the nearest frame outside objmod, JAX and the libraries on JAX."""
    frame = inspect.currentframe()
    while frame and frame.f_back and not _is_users(frame):
        frame = frame.f_back
    return (frame.f_code.co_filename, frame.f_lineno) if frame else ("<unknown>", 0)


def note_write(module: Node, name: str) -> None:
    home = module._objmod_home
    if home.is_copy and id(module) not in pending and (trace := home.trace()) is not None:
        warned = _warned_traces.setdefault(trace, [])
        finalizer = weakref.finalize(
            module, _warn, id(module), label(module, name), caller(), warned
        )
        finalizer.atexit = False
        pending[id(module)] = finalizer


def note_handed_on(modules: Iterable[Node]) -> None:
    """The state of `modules` was taken out of them, so their writes are not lost."""
    if pending:
        for module in modules:
            if finalizer := pending.pop(id(module), None):
                finalizer.detach()


def _warn(module_id: int, field: str, where: tuple[str, int], warned: list[bool]) -> None:
    pending.pop(module_id, None)
    if not warned:
        warned.append(True)
        message = (
            f"{field} was written at {where[0]}:{where[1]} on a copy that a plain JAX transform "
            "made, and the copy was dropped.\nUse the matching objmod transform (om.filter_jit, "
            "om.filter_grad, om.filter_vmap, ...), or return the module."
        )
        warnings.warn_explicit(message, LostUpdateWarning, *where)
