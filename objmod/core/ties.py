"""Shared modules in a pytree, which cannot hold one node twice.

Below a root, each repeat is shown as a leafless `Tie`, and linked again when the root is rebuilt.
"""

import dataclasses
from collections.abc import Callable
from typing import Any, NoReturn

import jax.tree_util as jtu

from objmod.core import lost_updates
from objmod.core.errors import FieldError
from objmod.core.node import MARKS, NO_MARKS, Fields, Node, blank, open_fields
from objmod.core.scope import fields_of, here
from objmod.core.tree import array_types, join, leaves_of, map_children


@jtu.register_static
@dataclasses.dataclass(frozen=True)
class Tie:
    path: str

    def __getattr__(self, name: str) -> NoReturn:
        raise FieldError(
            f"This stands for the module shared with {self.__dict__.get('path')!r}, while JAX "
            "has the root taken apart.\nUse om.modules or om.replace to work on whole modules."
        )

    def __call__(self, *_: Any, **__: Any) -> NoReturn:
        # A tie may stand for a partial's function, which must be callable.
        self.__getattr__("__call__")


def _has_repeats(root: Node) -> bool:
    reached = [root]
    seen = {id(root)}
    for module in reached:
        fields = fields_of(module)
        if array_types.issuperset(map(type, fields.values())):
            continue
        places = fields.get(MARKS, NO_MARKS).places
        for name, value in fields.items():
            if name in module._objmod_opaque or name in places:
                continue
            for leaf in leaves_of(value):
                if isinstance(leaf, Node):
                    if id(leaf) in seen:
                        return True
                    seen.add(id(leaf))
                    reached.append(leaf)
    return False


def _swap_links(module: Node, path: str, swap: Callable[[Any, str], Any]) -> Fields:
    """The fields of `module` in which `swap` changed a child module or a tie."""

    def visit(value: Any, path: str) -> Any:
        if isinstance(value, Node | Tie):
            return swap(value, path)
        return map_children(lambda key, child: visit(child, join(path, key)), value)

    fields = open_fields(module, fields_of(module))
    new = {name: visit(value, join(path, name)) for name, value in fields.items()}
    return {name: value for name, value in new.items() if value is not fields[name]}


def _cut(root: Node, is_closed: Callable[[str], bool]) -> tuple[Fields, dict[str, str]]:
    """The fields of `root` with ties for repeats, and the first path by each repeat's path."""
    first_paths, ties = {id(root): ""}, {}

    def swap(child: Any, path: str) -> Any:
        if isinstance(child, Tie):
            return child
        if id(child) in first_paths:
            ties[path] = first_paths[id(child)]
            return Tie(ties[path])
        first_paths[id(child)] = path
        if is_closed(path) or not (changed := _swap_links(child, path, swap)):
            return child
        lost_updates.note_handed_on([child])
        copy = blank(type(child), here())
        copy._objmod_values.update(fields_of(child) | changed)
        return copy

    return fields_of(root) | _swap_links(root, "", swap), ties


def untie(root: Node) -> tuple[Fields, bool]:
    """The fields of `root` as a tree, and whether that took any tie."""
    if not _has_repeats(root):
        return fields_of(root), False
    _, every_tie = _cut(root, lambda _: False)

    # A child that shares nothing with the rest is left to cut its own ties, so that it has the same
    # tree structure here as alone. Solvers compare the two when they nest a module in a module.
    def is_closed(path: str) -> bool:
        inside = f"{path}."
        return all(
            f"{first}.".startswith(inside)
            if at.startswith(inside)
            else not first.startswith(inside)
            for at, first in every_tie.items()
        )

    fields, ties = _cut(root, is_closed)
    return fields, bool(ties)


def relink(root: Node) -> None:
    by_path, entered = {"": root}, set()

    def enter(module: Node, path: str) -> None:
        entered.add(id(module))
        # Only the copies made by `untie` hold ties, so no module of the user's is written.
        module._objmod_values.update(_swap_links(module, path, swap))

    def swap(child: Any, path: str) -> Any:
        if isinstance(child, Tie):
            return by_path.get(child.path, child)
        by_path[path] = child
        if id(child) not in entered:
            enter(child, path)
        return child

    enter(root, "")
