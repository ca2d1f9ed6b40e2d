"""Trees: nestings of containers whose leaves are arrays, modules and static values.

This differs from `jax.tree` in that dicts keep their order, modules are leaves, and partials
and the bound methods of modules are containers.

A container's *form* is all that is needed to rebuild it from its children. A tree's *spec* is
hashable: `ARRAY`, `MODULE`, `(None, key)` for a static value, or `(form, child specs)`.
"""

import dataclasses
import functools
from collections import defaultdict
from collections.abc import Callable, Hashable, Iterator, Sequence
from itertools import islice
from types import MethodType
from typing import Any, TypeAlias

import jax
import jax.core
import jax.tree_util as jtu
import numpy as np

from objmod.core.node import Node
from objmod.core.static import ATOMS, Keyed, argument_key, stored_key

Form: TypeAlias = tuple[Any, ...]
Spec: TypeAlias = Any

ARRAY = "array"
MODULE = "module"

# Filled as types are met: looking a type up here is far cheaper than `isinstance(x, jax.Array)`.
array_types: set[type] = set()


def is_array(value: Any) -> bool:
    if type(value) in array_types:
        return True
    if isinstance(value, np.ndarray):
        return value.dtype.kind not in "OSUTMm"
    if isinstance(value, jax.core.Tracer | jax.ShapeDtypeStruct | jax.Array):
        array_types.add(type(value))
        return True
    return False


def open_container(value: Any) -> tuple[Form, Sequence[Any]] | None:
    """The form and children of a container, or `None` for a leaf."""
    cls = type(value)
    if cls is list or cls is tuple:
        return (cls,), value
    if cls is dict:
        return (dict, tuple(value), tuple(map(type, value))), list(value.values())
    if cls in ATOMS or cls in array_types or isinstance(value, Node):
        return None
    if cls is defaultdict:  # JAX would sort its keys
        factory = Keyed(argument_key(value.default_factory), value.default_factory)
        return (dict, tuple(value), tuple(map(type, value)), factory), list(value.values())
    if cls is MethodType and isinstance(value.__self__, Node):
        return (MethodType, value.__func__), [value.__self__]
    if isinstance(value, functools.partial):
        form = (functools.partial, cls, tuple(value.keywords))
        return form, [value.func, *value.args, *value.keywords.values()]
    if jtu.is_tree_node(cls):
        pairs, treedef = jtu.tree_flatten_with_path(value, is_leaf=lambda x: x is not value)
        keys = tuple(jtu.keystr(path, simple=True) for path, _ in pairs)
        return (jtu.PyTreeDef, treedef, keys), [child for _, child in pairs]
    return None


def close_container(form: Form, children: list[Any]) -> Any:
    tag = form[0]
    if tag is list:
        return children
    if tag is tuple:
        return tuple(children)
    if tag is dict:
        items = zip(form[1], children, strict=True)
        return dict(items) if len(form) == 3 else defaultdict(form[3].value, items)
    if tag is MethodType:
        return MethodType(form[1], children[0])
    if tag is functools.partial:
        _, cls, names = form
        split = len(children) - len(names)
        return cls(*children[:split], **dict(zip(names, children[split:], strict=True)))
    return form[1].unflatten(children)


def child_keys(form: Form, count: int) -> Sequence[Any]:
    """What each child adds to a path. A wrapper around one child adds nothing."""
    tag = form[0]
    if tag is dict:
        return form[1]
    if tag is MethodType:
        return ("",)
    if tag is functools.partial:
        return ("func", *range(count - 1 - len(form[2])), *form[2])
    return form[2] if tag is jtu.PyTreeDef else range(count)


def join(path: str, key: Any) -> str:
    return f"{path}.{key}" if path and key != "" else path or str(key)


def is_immutable(container: Any) -> bool:
    params = getattr(type(container), "__dataclass_params__", None)
    return isinstance(container, tuple) or callable(container) or bool(params and params.frozen)


def _static_fields(container: Any, keys: Sequence[str]) -> list[Any]:
    """What a registered dataclass keeps in its treedef, where JAX takes 1 and 1.0 for equal."""
    fields = dataclasses.fields(container) if dataclasses.is_dataclass(container) else ()
    is_by_name = {field.name for field in fields}.issuperset(keys)
    return [getattr(container, f.name, None) for f in fields if is_by_name and f.name not in keys]


class Leaves:
    """The leaves of the trees given to `add`, sorted by what they are."""

    __slots__ = ("arrays", "modules", "statics")

    def __init__(self) -> None:
        self.arrays: list[Any] = []
        self.modules: list[Any] = []
        self.statics: list[Any] = []

    def add(self, tree: Any, key_of: Callable[[Any], Hashable]) -> Spec:
        if type(tree) in array_types:
            self.arrays.append(tree)
            return ARRAY
        if isinstance(tree, Node):
            self.modules.append(tree)
            return MODULE
        if opened := open_container(tree):
            form, children = opened
            if form[0] is jtu.PyTreeDef:
                form += tuple(map(key_of, _static_fields(tree, form[2])))
            if array_types.issuperset(map(type, children)):
                self.arrays += children
                return form, (ARRAY,) * len(children)
            return form, tuple([self.add(child, key_of) for child in children])
        # A NumPy scalar is data in an argument, but a setting such as `np.sqrt(d)` in a field.
        if is_array(tree) or (key_of is not stored_key and isinstance(tree, np.number | np.bool_)):
            self.arrays.append(tree)
            return ARRAY
        self.statics.append(tree)
        return None, key_of(tree)


def build(spec: Spec, arrays: Iterator[Any], modules: Iterator[Any], statics: Iterator[Any]) -> Any:
    """The inverse of `Leaves.add`."""
    if spec is ARRAY:
        return next(arrays)
    if spec is MODULE:
        return next(modules)
    form, children = spec
    if form is None:
        return next(statics)
    if children.count(ARRAY) == len(children):
        return close_container(form, list(islice(arrays, len(children))))
    return close_container(form, [build(child, arrays, modules, statics) for child in children])


def spec_leaves(spec: Spec, path: str) -> Iterator[tuple[str, Spec]]:
    if spec is ARRAY or spec is MODULE or spec[0] is None:
        yield path, spec
        return
    form, children = spec
    for key, child in zip(child_keys(form, len(children)), children, strict=True):
        yield from spec_leaves(child, join(path, key))


def map_leaves(fn: Callable[[Any], Any], tree: Any, stop: Any = ()) -> Any:
    """Map `fn` over the leaves, and over instances of `stop`. Mutable containers are copied."""
    opened = None if isinstance(tree, stop) else open_container(tree)
    if opened is None:
        return fn(tree)
    form, children = opened
    mapped = [map_leaves(fn, child, stop) for child in children]
    unchanged = all(new is old for new, old in zip(mapped, children, strict=True))
    return tree if unchanged and is_immutable(tree) else close_container(form, mapped)


def leaves_with_paths(tree: Any, path: str = "") -> Iterator[tuple[str, Any]]:
    if opened := open_container(tree):
        form, children = opened
        for key, child in zip(child_keys(form, len(children)), children, strict=True):
            yield from leaves_with_paths(child, join(path, key))
    else:
        yield path, tree


def leaves_of(tree: Any) -> list[Any]:
    opened = open_container(tree)
    if opened is None:
        return [tree]
    if all(cls in array_types or issubclass(cls, Node) for cls in set(map(type, opened[1]))):
        return list(opened[1])
    return [leaf for child in opened[1] for leaf in leaves_of(child)]


def copy_containers(tree: Any) -> Any:
    return map_leaves(lambda leaf: leaf, tree)


def with_arrays(tree: Any, arrays: Iterator[Any]) -> Any:
    return map_leaves(lambda leaf: next(arrays) if is_array(leaf) else leaf, tree)
