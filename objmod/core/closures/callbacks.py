"""Functions that a trace keeps for later, such as callbacks, and the state that they share."""

from collections.abc import Container, Hashable, Iterable
from types import BuiltinFunctionType, CellType, FunctionType, MethodType
from typing import Any

from objmod.core.base.node import Node
from objmod.core.closures.authors import is_trusted
from objmod.core.closures.bytecode import names_used
from objmod.core.closures.callables import part_names
from objmod.core.closures.fingerprints import SHALLOW, Identity, fingerprint
from objmod.core.closures.links import CONTAINERS, cell_value, is_data, items_of


def _parts(value: Any) -> list[Any]:
    cls = type(value)
    if cls is FunctionType:
        cells = value.__closure__ or ()
        return [value.__defaults__, value.__kwdefaults__, *cells, *map(cell_value, cells)]
    if issubclass(cls, CONTAINERS):
        return [] if is_data(value) else [*items_of(value)]
    if cls is BuiltinFunctionType:
        return [value.__self__]
    return [getattr(value, name) for name in part_names(value)]


def reachable_from_callbacks(callbacks: Iterable[Any]) -> dict[int, Any]:
    """By id, the objects and the cells that these functions hold."""
    pending = list(callbacks)
    found = {id(value): value for value in pending}
    for value in pending:
        new = {id(part): part for part in _parts(value) if id(part) not in found}
        found |= new
        pending += new.values()
    return found


def callback_key(
    value: Any, live_cells: Container[int] = (), parents: tuple[int, ...] = ()
) -> Hashable:
    """Equal for callbacks that will always do the same, as they share all that can change.

    `live_cells` has the ids of the variables that code outside the callback may yet rebind.
    """
    cls = type(value)
    if id(value) in parents:
        return parents.index(id(value))
    if cls is FunctionType:
        rebound = () if is_trusted(value) else names_used(value.__code__, "STORE_DEREF")
        cells = zip(value.__code__.co_freevars, value.__closure__ or (), strict=True)
        parts = [x if n in rebound or id(x) in live_cells else cell_value(x) for n, x in cells]
        parts += value.__defaults__, (*(value.__kwdefaults__ or {}).items(),)
        if is_trusted(value):  # a library's lists and dicts are its own, and it does not edit them
            parts = [_frozen(part) for part in parts]
        tag = value.__code__, id(value.__globals__)
    elif cls is tuple or cls is BuiltinFunctionType:
        tag, parts = getattr(value, "__name__", cls), _parts(value)
    elif (names := part_names(value)) and names != ("__wrapped__",):
        is_method = isinstance(value, MethodType)
        tag, parts = cls, [part if is_method else _frozen(part) for part in _parts(value)]
    elif issubclass(cls, (list, dict, Node)) or cls is CellType:
        return Identity(value)
    else:
        return fingerprint(value, SHALLOW) if cls is not frozenset else fingerprint(value)
    return tag, *[callback_key(part, live_cells, (*parents, id(value))) for part in parts]


def _frozen(value: Any) -> Any:
    if type(value) is dict:
        return (*value.items(),)
    return tuple(value) if type(value) is list else value
