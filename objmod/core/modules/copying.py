"""Pickling and copying modules without recursion, so that depth is no limit."""

import threading
import weakref
from collections.abc import Callable
from typing import Any

from objmod.core.base.lineages import hand_on, lineage_of, set_lineage
from objmod.core.base.node import Fields, Node, blank, open_fields, set_settings
from objmod.core.base.pickling import Recipe, migrated, picklable, pickled_as
from objmod.core.graphs.graph import fill_new, flatten
from objmod.core.modules.state import copy_array
from objmod.core.scopes.scope import here
from objmod.core.scopes.settings import note_settings
from objmod.core.scopes.threads import fields_at_once, undonated
from objmod.core.trees.tree import map_leaves

_SETTINGS, _LINEAGE = "__settings__", "__lineage__"  # stand among a module's fields in a pickle

# A module has one recipe for as long as a pickler remembers it, so ties hold even between roots
# that are pickled together.
_recipes: weakref.WeakValueDictionary[int, Recipe] = weakref.WeakValueDictionary()


def _recipe(leaf: Any) -> Any:
    if isinstance(leaf, Node):
        return _recipes.setdefault(id(leaf), Recipe(leaf, new_module, type(leaf)))
    return picklable(leaf)


@pickled_as("new_module")
def new_module(cls: type[Node]) -> Node:
    return blank(cls, here())


@pickled_as("same_module")
def same_module(module: Node, *_: Any) -> Node:
    return module


@pickled_as("fill_modules")
def fill_modules(root: Node, contents: list[tuple[Node, Fields]]) -> None:
    for module, fields in contents:
        settings = fields.pop(_SETTINGS, None)
        if lineage := fields.pop(_LINEAGE, None):
            set_lineage(module, lineage)
        module._objmod_values.update(migrated(type(module), fields))
        if settings is None:
            note_settings(module, module._objmod_values)
        else:
            set_settings(module, settings)


class _Later:
    """Calls `make()` when the pickler reaches it, and loads as the first item of that tuple."""

    def __init__(self, make: Callable[[], Any]):
        self.make = make

    def __reduce__(self) -> Any:
        return same_module, self.make()


class _Written:
    """The ids of the modules whose fields one pickler has written, which it need not write again.

    No pickler says which it is, but each reduces an object once. So if this is reduced a second
    time, another pickler has met it, and it is of no more use.
    """

    def __init__(self) -> None:
        self.ids: set[int] = set()
        self.picklers = 0

    def __reduce__(self) -> Any:
        self.picklers += 1
        return tuple, ()


class _Latest(threading.local):
    written: Callable[[], _Written | None] = type(None)  # weak, so that it ends with its pickler


_latest = _Latest()


def reduce(root: Node) -> Any:
    written = _latest.written()
    if written is None or written.picklers != 1:
        written = _Written()
        _latest.written = weakref.ref(written)

    def contents() -> tuple[list[Any], _Later]:
        done = written.ids if written.picklers == 1 else set()
        modules = flatten(root, keep=lambda module: id(module) in done).modules
        # They count as written only at the end, since an opaque field may need them whole to load.
        end = _Later(lambda: (done.update(map(id, modules)),))
        pairs = zip(modules, fields_at_once(modules), strict=True)
        return [(_recipe(module), _as_recipes(module, fields)) for module, fields in pairs], end

    return same_module, (_recipe(root), written), _Later(contents), None, None, fill_modules


def _as_recipes(module: Node, fields: Fields) -> Fields:
    recipes = map_leaves(_recipe, open_fields(module, fields))
    return fields | recipes | {_SETTINGS: module._objmod_settings, _LINEAGE: lineage_of(module)}


def shallow_copy(module: Node) -> Node:
    flat = flatten(module, keep=lambda found: found is not module)
    return flat.rebuild(flat.arrays)


@undonated()
def deep_copy(root: Node, memo: dict[int, Any]) -> Node:
    """A clone that shares with whatever else this `deepcopy` has met."""
    flat = flatten(root, keep=lambda module: id(module) in memo)
    copies = [new_module(type(module)) for module in flat.modules]
    memo.update(zip(map(id, flat.modules), copies, strict=True))
    hand_on(flat.modules, copies)
    kept = [memo[id(module)] for module in flat.kept]
    return fill_new(flat.graph, map(copy_array, flat.arrays), kept, copies)
