"""Telling a module's settings from the plain numbers that are part of its state.

A *setting* is a number, a flag or `None` that a constructor left in a field, such as a stride. Any
other was *assigned* later, such as an epoch, and a checkpoint restores it. Each module keeps a
record of its settings, which its copies share. Comparing with the record also finds what no
assignment told of: an edit to a list or dict, and what a transform wrote back.
"""

import dataclasses
import threading
from collections.abc import Iterable, Iterator
from typing import Any

import numpy as np

from objmod.core.base.node import Fields, Node, set_settings
from objmod.core.closures.constants import is_frozen_dataclass
from objmod.core.scopes.scope import fields_of, local
from objmod.core.trees.tree import array_types, join, leaves_with_paths

_NUMBERS = float, int, complex, np.number, np.bool_
_MODES = "training", "inference"  # ours, and that of Equinox's layers


class _Constructing(threading.local):
    def __init__(self) -> None:
        # By the id of each module whose constructor is running: whether `__post_init__` has run.
        self.modules: dict[int, bool] = {}
        # Likewise, the values that `dataclasses.replace` passes on from the module it copies.
        self.carried: dict[int, Fields] = {}
        # Likewise, each list or dict that a field has a copy of, and a copy of its own.
        self.sources: dict[int, dict[str, tuple[Any, Any]]] = {}

    def is_carried(self, module: Node, name: str, value: Any) -> bool:
        carried = self.carried.get(id(module), {})
        return name in carried and carried[name] is value


constructing = _Constructing()


def is_number(value: Any) -> bool:
    return isinstance(value, _NUMBERS)


def _numbers_in(module: Node, name: str, value: Any) -> dict[str, Any]:
    if type(value) in array_types or name in module._objmod_opaque or name == "training":
        return {}
    if value is None or is_number(value):
        return {name: value}
    return {
        path: leaf
        for path, leaf in _leaves(value, name)
        if (leaf is None or is_number(leaf)) and path.rpartition(".")[2] not in _MODES
    }


def _leaves(tree: Any, path: str) -> Iterator[tuple[str, Any]]:
    """With the fields of a frozen dataclass, which is one static value to the rest of objmod."""
    for at, leaf in leaves_with_paths(tree, path):
        if is_frozen_dataclass(leaf) and not callable(leaf):
            for field in dataclasses.fields(leaf):
                yield from _leaves(getattr(leaf, field.name, None), join(at, field.name))
        else:
            yield at, leaf


def note_settings(module: Node, names: Iterable[str]) -> None:
    """Take the numbers that these fields now hold for settings."""
    fields, settings = module._objmod_values, dict(module._objmod_settings)
    for name in names:
        if type(value := fields[name]) not in array_types and (
            numbers := _numbers_in(module, name, value)
        ):
            settings[name] = {path: repr(number) for path, number in numbers.items()}
    if settings:
        set_settings(module, settings)


def note_assignment(module: Node, name: str) -> None:
    """`module.name` was just assigned, and so holds no setting, even if its value is the same.

    What a parent's constructor assigns to a child is a setting too.
    """
    if id(module) in constructing.modules or (local.scope and local.scope.is_outside(module)):
        return  # a transform may still fail, and then must have changed nothing
    if constructing.modules:
        note_settings(module, [name])
    elif name in (settings := module._objmod_settings):
        set_settings(module, {n: x for n, x in settings.items() if n != name})


def assigned_numbers(module: Node) -> dict[str, Any]:
    """The numbers, flags and `None`s that are no settings or modes, by path from `module`."""
    settings = module._objmod_settings
    return {
        path: number
        for name, value in fields_of(module).items()
        for path, number in _numbers_in(module, name, value).items()
        if settings.get(name, {}).get(path) != repr(number)
    }
