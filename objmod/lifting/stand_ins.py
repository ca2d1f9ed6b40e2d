"""Stand-ins: the copies that a function gets for a differentiated, mapped or scanned argument."""

import weakref
from collections.abc import Mapping
from typing import Any

from objmod.core.base.errors import StructureError
from objmod.core.base.node import blank, label, values_of
from objmod.core.graphs.graph import Flat, fill
from objmod.core.scopes.scope import Alias, Hidden, Scope, here
from objmod.core.trees.tree import identical, leaves_of


def stand_in(scope: Scope, flat: Flat, replaced: Mapping[int, Any], role: str) -> Any:
    """The root of `flat`, with some arrays replaced and stand-ins for the modules above them."""
    layout, home = flat.layout, here()
    hidden: dict[int, dict[str, Hidden]] = {}
    for index in replaced:
        if not (slot := flat.slots[index]).is_loose:
            where = f"{label(slot.module, slot.field)} (at {layout.paths[index]})"
            hidden.setdefault(layout.owners[index].node, {})[slot.field] = Hidden(where, role)
    above = {node: flat.modules[node] for node in sorted(layout.above(hidden))}
    copies = {n: blank(type(m), home._replace(original=weakref.ref(m))) for n, m in above.items()}
    modules = [copies.get(node, module) for node, module in enumerate(flat.modules)]
    # The other modules are passed as they are, so what `fill` makes for them is dropped.
    targets = [values_of(copies[node]) if node in copies else {} for node in range(len(modules))]
    arrays = [replaced.get(index, array) for index, array in enumerate(flat.arrays)]
    root = fill(flat.graph, arrays, flat.kept, modules, targets)
    originals = {id(copy): above[node] for node, copy in copies.items()}
    for node, copy in copies.items():
        scope.track(copy, above[node], copy._objmod_values)
        scope.aliases[id(above[node])] = Alias(copy, hidden.get(node, {}), originals)
    return root


def refuse_edits_through_aliases(scope: Scope) -> None:
    for message, shown, before in scope.lent:
        if not identical(leaves_of(shown), leaves_of(before)):
            raise StructureError(message)
