"""What a function changed in the modules from outside, and refusing what a transform cannot do."""

import itertools
import weakref
from collections.abc import Callable, Container, Iterator, Sequence
from typing import Any, NamedTuple

from objmod.core.base.errors import MutationError, StructureError
from objmod.core.base.node import NO_MARKS, Node
from objmod.core.graphs.graph import add_field, flatten_loose
from objmod.core.graphs.outlines import Difference, first_difference, locate
from objmod.core.modules.views import address_of, as_view, live_views, uneven_error
from objmod.core.scopes.scope import Overlay, Scope, local, refuse_escaped_fields
from objmod.core.trees.messages import describe
from objmod.core.trees.tree import Leaves, identical, join

COPY_IN_PLACE = (
    "To copy a module's arrays, use om.update(target, online), or om.blend(target, online, rate) "
    "for a part of the way."
)

# The scopes of branches, and of loops in which not even the first step may change a structure.
rigid_scopes: weakref.WeakSet[Scope] = weakref.WeakSet()


class Change(NamedTuple):
    overlay: Overlay
    name: str
    arrays: dict[int, Any] | None  # the new ones by position, or `None` for a rewrite


def changes(scope: Scope) -> list[Change]:
    """Each field that is no longer as it was when its module was first touched."""
    scope.catch_up()
    found = [*_changes(scope)]
    if live_views:
        _check_views(scope, found)
    return found


def _check_views(scope: Scope, found: Sequence[Change]) -> None:
    """A block from outside and its stack get an overlay each, and miss each other's writes."""
    for change in found:
        if as_view(change.overlay.module) is not None and _reshaping(change):
            raise uneven_error(change.overlay.module, change.name)
    overlays = scope.overlays.items()
    altered = {id(change.overlay.module) for change in found}
    altered |= {id(overlay.module) for inside, overlay in overlays if inside != id(overlay.module)}
    routes: dict[int, list[tuple[Node, list[Any]]]] = {}
    for _, (module, _, _) in overlays:
        source, indices = address_of(module)
        routes.setdefault(id(source), []).append((module, indices))
    for group in routes.values():
        for (one, ours), (other, theirs) in itertools.combinations(group, 2):
            pairs = zip(ours, theirs, strict=False)
            are_apart = any(type(i) is type(j) is int and i != j for i, j in pairs)
            if one is not other and not are_apart and altered & {id(one), id(other)}:
                raise StructureError(
                    f"A {type(one).__name__} of a Stack is written, differentiated or mapped in a "
                    "transform that reaches it both through the stack and through a block that was "
                    "taken outside.\nIndex the stack inside the transformed function, or use a "
                    "copy: om.take(stack.blocks, i)."
                )


def _changes(scope: Scope) -> Iterator[Change]:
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


def may_reshape(module: Node) -> bool:
    """Whether the loops and branches that are running would let `module` change its structure."""
    scope = local.scope
    while scope is not None and scope.is_outside(module):
        if scope in rigid_scopes:
            return False
        scope = scope.parent
    return as_view(module) is None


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
            fix = (
                COPY_IN_PLACE
                if _replaces_child(change)
                else "Hold what varies in an array of fixed shape and dtype (om.buffer()), and "
                "make other changes outside."
            )
            raise StructureError(
                f"{where(scope, overlay.module, join(name, path))} changed from {was} to {now} "
                f"inside {transform}, which must keep structure, shapes and dtypes"
                f"{' after its first step' * is_later}.\n{fix}"
            )


def _replaces_child(change: Change) -> bool:
    (_, fields, before), name, _ = change
    old, new = (flatten_loose(side.get(name)).kept for side in (before, fields))
    return bool(old) and len(old) == len(new) and not identical(old, new)


def refuse_writes(scope: Scope, when: str, fix: str, allow: Callable[[Node], bool]) -> None:
    """Raise if a module from outside was changed, but for updates to those that `allow` names."""
    for overlay, name, arrays in changes(scope):
        if arrays is None or not allow(overlay.module):
            raise MutationError(f"{where(scope, overlay.module, name)} was written {when}.\n{fix}")
