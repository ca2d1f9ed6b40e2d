"""Pickling and copying modules without recursion, so that depth is no limit."""

import contextlib
import functools
import pkgutil
import weakref
from collections.abc import Callable
from types import FunctionType
from typing import Any

from objmod.core.graph import fill, flatten, unflatten
from objmod.core.node import Fields, Node, blank, values_of
from objmod.core.scope import fields_of, here
from objmod.core.state import copy_array
from objmod.core.tree import map_leaves

_MOST_DECORATORS = 8


class _Shell:
    """Pickles as the result of a call."""

    def __init__(self, source: Any, make: Callable[..., Any], *arguments: Any):
        self.source = source  # kept alive, so that its id stays its own
        self.recipe = make, arguments

    def __reduce__(self) -> Any:
        return self.recipe

    def __call__(self) -> None:
        """A partial holds only callables."""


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
                return leaf if is_plain else _Shell(leaf, named_function, name, depth)
    return leaf


# Pickles name these four functions, so they must keep their names, module and arguments.
def named_function(name: str, depth: int) -> Any:
    return functools.reduce(getattr, ["__wrapped__"] * depth, pkgutil.resolve_name(name))


def new_module(cls: type[Node]) -> Node:
    return blank(cls, here())


def same_module(module: Node) -> Node:
    return module


def fill_modules(root: Node, contents: list[tuple[Node, Fields]]) -> None:
    for module, fields in contents:
        module._objmod_values.update(fields)


def reduce(root: Node) -> Any:
    flat = flatten(root)
    flat.refuse_hidden()
    contents = [(_shell(module), _in_shells(module)) for module in flat.modules]
    return same_module, (_shell(root),), contents, None, None, fill_modules


def _in_shells(module: Node) -> Fields:
    fields, opaque = fields_of(module), module._objmod_opaque
    return {n: v if n in opaque else map_leaves(_shell, v) for n, v in fields.items()}


def shallow_copy(module: Node) -> Node:
    flat = flatten(module, keep=lambda found: found is not module)
    flat.refuse_hidden()
    return unflatten(flat.graph, flat.arrays, flat.kept)


def deep_copy(root: Node, memo: dict[int, Any]) -> Node:
    """A clone that shares with whatever else this `deepcopy` has met."""
    flat = flatten(root, keep=lambda module: id(module) in memo)
    flat.refuse_hidden()
    copies = [new_module(type(module)) for module in flat.modules]
    memo.update(zip(map(id, flat.modules), copies, strict=True))
    kept = [memo[id(module)] for module in flat.kept]
    return fill(flat.graph, map(copy_array, flat.arrays), kept, copies, map(values_of, copies))
