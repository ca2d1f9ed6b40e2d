"""Pickling and copying modules without recursion, so that depth is no limit."""

import contextlib
import functools
import pkgutil
import threading
import weakref
from collections.abc import Callable
from types import FunctionType
from typing import Any

from objmod.core.graph import fill, flatten
from objmod.core.names import is_pickled_by_value
from objmod.core.node import Fields, Node, blank, open_fields, values_of
from objmod.core.scope import fields_of, here
from objmod.core.state import copy_array
from objmod.core.static import ATOMS
from objmod.core.tree import map_leaves

_MOST_DECORATORS = 8


class _Shell:
    """Stands for a module or function in a pickle, and is loaded as `make(*arguments)`."""

    def __init__(self, source: Any, make: Callable[..., Any], *arguments: Any):
        self.source = source  # or it could die, and another object take its id in `_shells`
        self.recipe = make, arguments

    def __reduce__(self) -> Any:
        return self.recipe

    def __call__(self) -> None:
        """Never called. A shell may stand for a partial's function, which must be callable."""


# A module has one shell for as long as a pickler remembers it, so ties hold even between roots
# that are pickled together.
_shells: weakref.WeakValueDictionary[int, _Shell] = weakref.WeakValueDictionary()


def _shell(leaf: Any) -> Any:
    if isinstance(leaf, Node):
        return _shells.setdefault(id(leaf), _Shell(leaf, new_module, type(leaf)))
    # Pickle cannot name a decorated function, such as `jax.nn.relu`, nor what it wraps.
    name = f"{getattr(leaf, '__module__', '')}:{getattr(leaf, '__qualname__', '')}"
    with contextlib.suppress(ValueError, ImportError, AttributeError):
        for depth in range(_MOST_DECORATORS if callable(leaf) else 0):
            if named_function(name, depth) is leaf:
                is_plain = depth == 0 and isinstance(leaf, FunctionType | type)
                as_it_is = is_plain or is_pickled_by_value(leaf.__module__)
                return leaf if as_it_is else _Shell(leaf, named_function, name, depth)
    return leaf


# Pickles name these four functions, so they must keep their names, module and arguments.
def named_function(name: str, depth: int) -> Any:
    return functools.reduce(getattr, ["__wrapped__"] * depth, pkgutil.resolve_name(name))


def new_module(cls: type[Node]) -> Node:
    return blank(cls, here())


def same_module(module: Node, *_: Any) -> Node:
    return module


def fill_modules(root: Node, contents: list[tuple[Node, Fields]]) -> None:
    for module, fields in contents:
        module._objmod_values.update(_with_later_fields(module, fields))


def _with_later_fields(module: Node, fields: Fields) -> Fields:
    """`fields` and the constant defaults of any added since, so that it matches a new module."""
    declared = module._objmod_fields
    added = {
        name: declared[name].default
        for name in module._objmod_kindless - fields.keys()
        if type(declared[name].default) in ATOMS
    }
    merged = fields | added
    return {name: merged[name] for name in declared if name in merged} | merged if added else fields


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
        return [(_shell(module), _in_shells(module)) for module in modules], end

    return same_module, (_shell(root), written), _Later(contents), None, None, fill_modules


def _in_shells(module: Node) -> Fields:
    fields = fields_of(module)
    return fields | map_leaves(_shell, open_fields(module, fields))


def shallow_copy(module: Node) -> Node:
    flat = flatten(module, keep=lambda found: found is not module)
    return flat.rebuild(flat.arrays)


def deep_copy(root: Node, memo: dict[int, Any]) -> Node:
    """A clone that shares with whatever else this `deepcopy` has met."""
    flat = flatten(root, keep=lambda module: id(module) in memo)
    copies = [new_module(type(module)) for module in flat.modules]
    memo.update(zip(map(id, flat.modules), copies, strict=True))
    kept = [memo[id(module)] for module in flat.kept]
    return fill(flat.graph, map(copy_array, flat.arrays), kept, copies, map(values_of, copies))
