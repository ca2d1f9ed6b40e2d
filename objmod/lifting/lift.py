"""The one way in which every transform is lifted from pytrees to modules.

A transform runs the user's function in a `Scope`, inside JAX's own transform. `finish` then
reduces all that happened to a static `Outcome` and a flat list of arrays. The arrays leave
JAX's transform as ordinary outputs, and `Outcome.commit` makes the writes and the result.

An *update* puts a new array in an existing slot. Any other change to a field is a *rewrite*,
and travels in a *patch*: a blank module of the same class that holds just those fields.
"""

import weakref
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

from objmod.core.errors import MutationError, StructureError
from objmod.core.graph import (
    Flat,
    GraphDef,
    Slot,
    add_field,
    describe,
    fill,
    flatten,
    slot_writes,
    storable,
    unflatten,
)
from objmod.core.node import NO_MARKS, Fields, Node, blank, label
from objmod.core.paths import (
    first_difference,
    layout_of,
    locate,
    outline,
    refuse_escaped,
    refuse_escaped_closures,
)
from objmod.core.scope import (
    Alias,
    Hidden,
    Overlay,
    Scope,
    here,
    refuse_escaped_fields,
    write_all,
)
from objmod.core.traces import any_escaped
from objmod.core.tree import Leaves, join, leaves_of


class Outcome(NamedTuple):
    """What a function did. Its arrays are those of `graph`, then one for each of `updated`."""

    graph: GraphDef  # of the result and the patches
    kept: list[Any]  # the modules from outside that `graph` refers to
    patched: list[Any]  # the module that each patch is for
    updated: list[Slot]

    def commit(self, arrays: Sequence[Any]) -> Any:
        refuse_escaped_closures(self.graph)
        result, writes = self.effects(arrays)
        write_all(writes)
        return result

    def effects(self, arrays: Sequence[Any]) -> tuple[Any, list[tuple[Node, str, Any]]]:
        """The result, and the writes to make. Raises if one would store an escaped tracer."""
        count = len(arrays) - len(self.updated)
        result, patches = unflatten(self.graph, arrays[:count], self.kept)
        writes = slot_writes(self.updated, arrays[count:])
        for module, patch in zip(self.patched, patches, strict=True):
            writes += [(module, name, value) for name, value in patch._objmod_values.items()]
        if any_escaped(arrays):
            for module, name, value in writes:
                refuse_escaped_fields(module, {name: value})
        return result, writes

    def map_modules(self, fn: Callable[[Any], Any]) -> "Outcome":
        updated = [Slot(fn(module), name, position) for module, name, position in self.updated]
        return Outcome(self.graph, [*map(fn, self.kept)], [*map(fn, self.patched)], updated)


class Finished(NamedTuple):
    """An outcome, with what is only valid inside the trace."""

    outcome: Outcome
    arrays: list[Any]
    flat: Flat
    patches: list[Node]

    def slots(self) -> list[Slot | None]:
        """The slot of each array: in a module from outside, in a new module, or in none."""
        targets = dict(zip(map(id, self.patches), self.outcome.patched, strict=True))
        slots = [
            slot and slot._replace(module=targets.get(id(slot.module), slot.module))
            for slot in self.flat.slots()
        ]
        return slots + self.outcome.updated


def is_outside(scope: Scope, module: Node) -> bool:
    return not scope.made(module) or id(module) in scope.overlays


def original(scope: Scope, module: Node) -> Node:
    overlay = scope.overlays.get(id(module))
    return module if overlay is None else overlay.module


def _identical(first: Sequence[Any], second: Sequence[Any]) -> bool:
    return len(first) == len(second) and all(a is b for a, b in zip(first, second, strict=True))


def _changes(overlay: Overlay) -> Iterator[tuple[str, dict[int, Any] | None]]:
    """Each changed field, with its new arrays by position, or `None` if it was rewritten."""
    module, fields, before = overlay
    for name in before | fields:
        if name not in before or name not in fields:
            yield name, None
        elif fields[name] is not before[name]:
            refuse_escaped_fields(module, {name: fields[name]})
            old, new = Leaves(), Leaves()
            same = add_field(old, module, before, name) == add_field(new, module, fields, name)
            if not same or not _identical(old.modules, new.modules):
                yield name, None
            elif not _identical(old.arrays, new.arrays):
                yield name, {i: x for i, x in enumerate(new.arrays) if x is not old.arrays[i]}


def changed_modules(scope: Scope) -> list[Node]:
    return [overlay.module for overlay in list(scope.overlays.values()) if any(_changes(overlay))]


def finish(scope: Scope, result: Any) -> Finished:
    """Describe what the function did. Call it last, inside the scope."""
    for field, shown, before in scope.lent:
        if not _identical(leaves_of(shown), leaves_of(before)):
            raise StructureError(
                f"{field} belongs to a differentiated or mapped argument, and was edited by a "
                "second route, such as a closure.\nEdit it through that argument."
            )
    patches, patched, updated, updates = [], [], [], []
    for overlay in list(scope.overlays.values()):
        rewritten: Fields = {}
        for name, arrays in _changes(overlay):
            if arrays is None:
                rewritten[name] = overlay.fields.get(name, NO_MARKS)
            else:
                updated += [Slot(overlay.module, name, position) for position in arrays]
                updates += map(storable, arrays.values())
        if rewritten:
            patched.append(overlay.module)
            patches.append(blank(type(overlay.module), here()))
            patches[-1]._objmod_values.update(rewritten)
    flat = flatten((result, patches), keep=lambda module: is_outside(scope, module))
    refuse_escaped(flat)
    outcome = Outcome(flat.graph, [original(scope, m) for m in flat.kept], patched, updated)
    return Finished(outcome, flat.arrays + updates, flat, patches)


def call_in(scope: Scope, fn: Callable[[], Any]) -> Any:
    """Run `fn` under no JAX transform; its writes are made together, or not at all."""
    with scope:
        finished = finish(scope, fn())
    return finished.outcome.commit(finished.arrays)


def stand_in(scope: Scope, flat: Flat, replaced: Mapping[int, Any], role: str) -> Any:
    """The root of `flat`, with some arrays replaced and stand-ins for the modules above them."""
    layout = layout_of(flat.graph)
    slots = flat.slots()
    hidden: dict[int, dict[str, Hidden]] = {}
    for index in replaced:
        if slot := slots[index]:
            where = f"{label(slot.module, slot.field)} (at {layout.paths[index]})"
            hidden.setdefault(layout.homes[index][0], {})[slot.field] = Hidden(where, role)
    home = here()
    above = {node: flat.modules[node] for node in sorted(layout.above(hidden))}
    copies = {n: blank(type(m), home._replace(original=weakref.ref(m))) for n, m in above.items()}
    modules = [copies.get(node, module) for node, module in enumerate(flat.modules)]
    targets = [
        copies[node]._objmod_values if node in copies else {} for node in range(len(modules))
    ]
    arrays = [replaced.get(index, array) for index, array in enumerate(flat.arrays)]
    root = fill(flat.graph, arrays, flat.kept, modules, targets)
    originals = {id(copy): flat.modules[node] for node, copy in copies.items()}
    for node, copy in copies.items():
        scope.track(copy, flat.modules[node], copy._objmod_values)
        scope.aliases[id(flat.modules[node])] = Alias(copy, hidden.get(node, {}), originals)
    return root


def where(scope: Scope, module: Node, name: str) -> str:
    """A field with its path, for a message."""
    roots = [overlay.module for overlay in scope.overlays.values()]
    return locate(module, name, roots)


def refuse_reshaping(scope: Scope, transform: str) -> None:
    """Raise if a module from outside has changed its structure, or an array its type."""
    for overlay in list(scope.overlays.values()):
        for name, arrays in _changes(overlay):
            sides = [side.get(name, NO_MARKS) for side in (overlay.before, overlay.fields)]
            old, new = (flatten(side, keep=lambda _: True) for side in sides)
            change = first_difference(outline(old), outline(new))
            if change is None and arrays is not None:
                continue
            path, was, now = change or ("", describe(sides[0]), "one of another type or order")
            raise StructureError(
                f"{where(scope, overlay.module, join(name, path))} changed from {was} to {now} "
                f"inside {transform}, which must keep structure, shapes and dtypes.\nHold what "
                "varies in an array of fixed shape and dtype (om.buffer()), and make other "
                "changes outside."
            )


def refuse_writes(scope: Scope, place: str, fix: str, allow: Callable[[Node], bool]) -> None:
    """Raise if a module from outside was changed, but for updates to those that `allow` names."""
    for overlay in list(scope.overlays.values()):
        for name, arrays in _changes(overlay):
            if arrays is None or not allow(overlay.module):
                raise MutationError(
                    f"{where(scope, overlay.module, name)} was written {place}.\n{fix}"
                )
