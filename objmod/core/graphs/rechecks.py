"""Checks that depend on which modules a call has, and so cannot be made once for a whole trace.

A trace serves any modules of the same structure, without running its Python. Code that also cares
which module is where leaves a *recheck*. The trace then serves other modules only if that passes.
"""

import contextlib
import threading
from collections.abc import Callable, Iterator, Sequence
from typing import TypeAlias

from objmod.core.base.node import Node
from objmod.core.graphs.running import source_of

Check: TypeAlias = Callable[[list[Node]], bool]
Left: TypeAlias = list[tuple[Check, list[Node]]]


class _Tracing(threading.local):
    left: Left | None = None


_tracing = _Tracing()


@contextlib.contextmanager
def collecting_rechecks() -> Iterator[Left]:
    outer, left = _tracing.left, []
    try:
        _tracing.left = left
        yield left
    finally:
        _tracing.left = outer
    if outer is not None:
        outer += left


def recheck(check: Check, modules: Sequence[Node]) -> None:
    """Have a later call `check` the modules that it has in place of these. It must hold none."""
    if _tracing.left is not None:
        _tracing.left.append((check, [*map(source_of, modules)]))


class Rechecks:
    """Those of one trace, but for any of a module that the trace made itself."""

    def __init__(self, left: Left, modules: Sequence[Node]):
        number_of = {id(source_of(module)): number for number, module in enumerate(modules)}
        self._checks = {
            tuple(number_of[id(module)] for module in checked): check
            for check, checked in left
            if all(id(module) in number_of for module in checked)
        }

    def hold(self, modules: Sequence[Node]) -> bool:
        for numbers, check in self._checks.items():
            checked = [source_of(modules[number]) for number in numbers]
            if not check(checked):
                return False
            recheck(check, checked)  # for a trace around this one
        return True
