"""Warn when a copy that a plain JAX transform made is written and then dropped."""

import warnings
import weakref
from collections.abc import Iterable
from typing import Any

from objmod.core.base.errors import LostUpdateWarning
from objmod.core.base.node import Node, label
from objmod.core.base.origins import caller

pending: dict[int, weakref.finalize] = {}
_warned_traces: weakref.WeakKeyDictionary[Any, list[bool]] = weakref.WeakKeyDictionary()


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
