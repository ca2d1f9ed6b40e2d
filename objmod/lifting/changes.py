"""What a function changed in the modules from outside, and refusing what a transform cannot do."""

from collections.abc import Callable, Container, Iterator
from typing import Any, NamedTuple

from objmod.core.base.errors import MutationError, StructureError
from objmod.core.base.node import NO_MARKS, Node
from objmod.core.graphs.graph import add_field, flatten_loose
from objmod.core.graphs.outlines import Difference, first_difference, locate
from objmod.core.scopes.scope import Overlay, Scope, refuse_escaped_fields
from objmod.core.trees.messages import describe
from objmod.core.trees.tree import Leaves, identical, join


class Change(NamedTuple):
    overlay: Overlay
    name: str
    arrays: dict[int, Any] | None  # the new ones by position, or `None` for a rewrite


def changes(scope: Scope) -> Iterator[Change]:
    """Each field that is no longer as it was when its module was first touched."""
    for overlay in list(scope.overlays.values()):
        module, fields, before = overlay
        for name in before | fields:
            if name not in before or name not in fields:
                yield Change(overlay, name, None)
            elif fields[name] is not before[name]:
                refuse_escaped_fields(module, {name: fields[name]})
                old, new = Leaves(), Leaves()
                same = add_field(old, module, before, name) == add_field(new, module, fields, name)
                if not same or not identical(old.modules, new.modules):
                    yield Change(overlay, name, None)
                elif arrays := {i: x for i, x in enumerate(new.arrays) if x is not old.arrays[i]}:
                    yield Change(overlay, name, arrays)


def where(scope: Scope, module: Node, name: str) -> str:
    """A field with its path, for a message."""
    return locate(module, name, [overlay.module for overlay in scope.overlays.values()])


def _reshaping(change: Change) -> Difference | None:
    overlay, name, arrays = change
    old, new = overlay.before.get(name, NO_MARKS), overlay.fields.get(name, NO_MARKS)
    difference = first_difference(flatten_loose(old), flatten_loose(new))
    if difference is None and arrays is None:
        return Difference("", describe(old), "one of another type or order")
    return difference


def reshapings(scope: Scope) -> list[Change]:
    """The changes to the structure of a module from outside, or to the type of an array."""
    return [change for change in changes(scope) if _reshaping(change)]


def refuse_reshaping(
    scope: Scope, transform: str, *, is_later: bool = False, but: Container[int] = ()
) -> None:
    """Raise if there are `reshapings`, `but` for those of the modules with these ids.

    `is_later` is for the steps of a loop whose first step may make them.
    """
    for change in changes(scope):
        overlay, name, _ = change
        if id(overlay.module) not in but and (difference := _reshaping(change)):
            path, was, now = difference
            raise StructureError(
                f"{where(scope, overlay.module, join(name, path))} changed from {was} to {now} "
                f"inside {transform}, which must keep structure, shapes and dtypes"
                f"{' after its first step' * is_later}.\nHold what varies in an array of fixed "
                "shape and dtype (om.buffer()), and make other changes outside."
            )


def refuse_writes(scope: Scope, when: str, fix: str, allow: Callable[[Node], bool]) -> None:
    """Raise if a module from outside was changed, but for updates to those that `allow` names."""
    for overlay, name, arrays in changes(scope):
        if arrays is None or not allow(overlay.module):
            raise MutationError(f"{where(scope, overlay.module, name)} was written {when}.\n{fix}")
