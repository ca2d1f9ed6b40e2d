"""Knowing a module again in its copies and pickles, which no reference leads to.

A *lineage* is a name that a module hands on to every copy. Only the modules that an optimizer or a
moving average has met have one. It is no field, so it never tells two traces apart.
"""

import functools
import os
import weakref
from collections.abc import Iterable
from typing import Any

from objmod.core.base.node import Node

_lineages: dict[int, tuple[weakref.ref[Node], Any]] = {}  # by the id of each module


def lineage_of(module: Node) -> Any:
    found = _lineages.get(id(module))
    return found and found[1]


def set_lineage(module: Node, lineage: Any) -> None:
    forget = functools.partial(_lineages.pop, id(module))
    _lineages[id(module)] = weakref.ref(module, forget), lineage


def named(module: Node) -> Any:
    """The module's lineage, which begins here if it has none."""
    if id(module) not in _lineages:
        set_lineage(module, os.urandom(8))  # random, since a pickle takes it to other processes
    return lineage_of(module)


def hand_on(modules: Iterable[Node], copies: Iterable[Node]) -> None:
    for module, copy in zip(modules, copies, strict=False) if _lineages else ():
        if found := _lineages.get(id(module)):
            set_lineage(copy, found[1])
