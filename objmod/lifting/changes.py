"""What a function changed in the modules from outside, and refusing what a transform cannot do."""

from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

from objmod.core.errors import MutationError, StructureError
from objmod.core.graph import add_field, flatten_loose
from objmod.core.messages import describe
from objmod.core.node import NO_MARKS, Node
from objmod.core.outlines import first_difference, locate
from objmod.core.scope import Overlay, Scope, refuse_escaped_fields
from objmod.core.tree import Leaves, identical, join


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


def refuse_reshaping(scope: Scope, transform: str) -> None:
    """Raise if a module from outside has changed its structure, or an array its type."""
    for overlay, name, arrays in changes(scope):
        old, new = overlay.before.get(name, NO_MARKS), overlay.fields.get(name, NO_MARKS)
        difference = first_difference(flatten_loose(old), flatten_loose(new))
        if difference or arrays is None:
            path, was, now = difference or ("", describe(old), "one of another type or order")
            raise StructureError(
                f"{where(scope, overlay.module, join(name, path))} changed from {was} to {now} "
                f"inside {transform}, which must keep structure, shapes and dtypes.\nHold what "
                "varies in an array of fixed shape and dtype (om.buffer()), and make other "
                "changes outside."
            )


def refuse_writes(scope: Scope, when: str, fix: str, allow: Callable[[Node], bool]) -> None:
    """Raise if a module from outside was changed, but for updates to those that `allow` names."""
    for overlay, name, arrays in changes(scope):
        if arrays is None or not allow(overlay.module):
            raise MutationError(f"{where(scope, overlay.module, name)} was written {when}.\n{fix}")
