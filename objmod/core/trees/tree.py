"""Trees: nestings of containers whose leaves are arrays, modules and static values.

This differs from `jax.tree` in that dicts keep their order, modules are leaves, and partials
and the bound methods of modules are containers.

A container's *form* is all that is needed to rebuild it from its children. A tree's *skeleton* is
the tree without its leaves, and is hashable: `ARRAY`, `MODULE`, a `Static` or a `Branch`.
"""

import dataclasses
import functools
import operator
from collections import defaultdict
from collections.abc import Callable, Hashable, Iterator, Sequence
from itertools import islice
from types import MethodType
from typing import Any, NamedTuple, TypeAlias

import equinox as eqx
import jax
import jax.core
import jax.tree_util as jtu
import numpy as np

from objmod.core.base.node import Node
from objmod.core.base.origins import is_library
from objmod.core.base.pickling import pickled_as
from objmod.core.closures.fingerprints import (
    ARGUMENT,
    ATOMS,
    STORED,
    Policy,
    fingerprint,
    keyed,
)
from objmod.core.trees.methods import Method


@pickled_as("Form")
class Form(NamedTuple):
    tag: Any  # list, tuple, dict, defaultdict, Method, functools.partial or PyTreeDef
    keys: tuple[Any, ...] = ()  # the names of the children, or of a partial's keywords
    detail: Any = None  # what else tells it from others of its tag; see `open_container`

    @property
    def is_dict(self) -> bool:
        return self.tag is dict or self.tag is defaultdict


class Static(NamedTuple):
    fingerprint: Hashable


class Branch(NamedTuple):
    form: Form
    children: tuple["Skeleton", ...]
    settings: tuple[Hashable, ...] = ()  # fingerprints of a registered dataclass's static fields


Skeleton: TypeAlias = Any

_LIST, _TUPLE = Form(list), Form(tuple)
ARRAY = "array"
MODULE = "module"
_EMPTY = {list: Branch(_LIST, ()), tuple: Branch(_TUPLE, ()), dict: Branch(Form(dict, (), ()), ())}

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
        return _LIST if cls is list else _TUPLE, value
    if cls is dict:  # the keys' classes count, since 1 equals True
        return Form(dict, tuple(value), tuple(map(type, value))), list(value.values())
    if cls in ATOMS or cls in array_types or isinstance(value, Node):
        return None
    if plain := getattr(cls, "_objmod_plain_type", None):  # a list or dict read from `stack[i]`
        return open_container(plain(value))
    if cls is defaultdict:  # JAX would sort its keys
        by = functools.partial(_factory_key, tuple(map(type, value)))
        detail = keyed(value.default_factory, by)
        return Form(cls, tuple(value), detail), list(value.values())
    if cls is Method or (cls is MethodType and isinstance(value.__self__, Node)):
        detail = value.__func__, value.guarded if cls is Method else None
        return Form(Method, ("",), detail), [value.__self__]  # "" adds nothing to a path
    if isinstance(value, functools.partial):
        form = Form(functools.partial, tuple(value.keywords), cls)
        return form, [value.func, *value.args, *value.keywords.values()]
    if jtu.is_tree_node(cls):
        pairs, treedef = jtu.tree_flatten_with_path(value, is_leaf=lambda x: x is not value)
        keys = tuple(jtu.keystr(path, simple=True) for path, _ in pairs)
        return Form(jtu.PyTreeDef, keys, treedef), [child for _, child in pairs]
    return None


@pickled_as("factory_key")
def _factory_key(key_classes: tuple[type, ...], factory: Any) -> Hashable:
    return fingerprint(factory), *key_classes


def close_container(form: Form, children: list[Any]) -> Any:
    tag, keys, detail = form
    if tag is list:
        return children
    if tag is tuple:
        return tuple(children)
    if tag is dict or tag is defaultdict:
        items = zip(keys, children, strict=True)
        return dict(items) if tag is dict else defaultdict(detail.value, items)
    if tag is Method:
        function, guarded = detail
        return Method(function, children[0], guarded)
    if tag is functools.partial:
        split = len(children) - len(keys)
        return detail(*children[:split], **dict(zip(keys, children[split:], strict=True)))
    return detail.unflatten(children)


def keyed_children(form: Form, children: Sequence[Any]) -> Iterator[tuple[Any, Any]]:
    """Each child, after what it adds to a path."""
    keys = form.keys or range(len(children))
    if form.tag is functools.partial:
        keys = "func", *range(len(children) - 1 - len(form.keys)), *form.keys
    return zip(keys, children, strict=True)


def identical(first: Sequence[Any], second: Sequence[Any]) -> bool:
    return len(first) == len(second) and all(map(operator.is_, first, second))


def map_children(fn: Callable[[Any, Any], Any], tree: Any, *, copy: bool = False) -> Any:
    """A container with `fn(key, child)` for each child.

    If no child changes, it is `tree` itself, unless `copy` asks for a mutable one to be copied.
    """
    if (opened := open_container(tree)) is None:
        return tree
    form, children = opened
    new = [fn(key, child) for key, child in keyed_children(form, children)]
    is_kept = identical(new, children) and (not copy or is_immutable(tree))
    return tree if is_kept else close_container(form, new)


def join(path: str, key: Any) -> str:
    return f"{path}.{key}" if path and key != "" else path or str(key)


def is_immutable(container: Any) -> bool:
    """Whether a container is known not to change. Being callable says nothing: layers are."""
    if isinstance(container, (tuple, functools.partial, eqx.Module)):
        return True
    if params := getattr(type(container), "__dataclass_params__", None):
        return params.frozen
    return callable(container) and is_library(type(container).__module__)  # a method or a transform


def static_fields(container: Any, keys: Sequence[str]) -> list[Any]:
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

    def add(self, tree: Any, policy: Policy = ARGUMENT) -> Skeleton:
        if (cls := type(tree)) in array_types:
            self.arrays.append(tree)
            return ARRAY
        if isinstance(tree, Node):
            self.modules.append(tree)
            return MODULE
        if cls in ATOMS:
            self.statics.append(tree)
            return Static(fingerprint(tree, policy))
        if cls in _EMPTY and not tree:  # as most calls' keywords are
            return _EMPTY[cls]
        if opened := open_container(tree):
            form, children = opened
            settings = ()
            if form.tag is jtu.PyTreeDef:
                settings = tuple(fingerprint(x, policy) for x in static_fields(tree, form.keys))
            if array_types.issuperset(map(type, children)):
                self.arrays += children
                return Branch(form, (ARRAY,) * len(children), settings)
            return Branch(form, tuple([self.add(child, policy) for child in children]), settings)
        # A NumPy scalar is data in an argument, but a setting such as `np.sqrt(d)` in a field.
        if is_array(tree) or (policy is not STORED and isinstance(tree, np.number | np.bool_)):
            self.arrays.append(tree)
            return ARRAY
        self.statics.append(tree)
        return Static(fingerprint(tree, policy))

    def rebuild(self, skeleton: Skeleton) -> Any:
        return build(skeleton, iter(self.arrays), iter(self.modules), iter(self.statics))


def build(skeleton: Skeleton, arrays: Iterator, modules: Iterator, statics: Iterator) -> Any:
    """The inverse of `Leaves.add`."""
    if type(skeleton) is not Branch:
        return next(arrays if skeleton is ARRAY else modules if skeleton is MODULE else statics)
    form, children, _ = skeleton
    if children.count(ARRAY) == len(children):
        return close_container(form, list(islice(arrays, len(children))))
    return close_container(form, [build(child, arrays, modules, statics) for child in children])


def skeleton_leaves(skeleton: Skeleton, path: str) -> Iterator[tuple[str, Skeleton]]:
    if type(skeleton) is Branch:
        for key, child in keyed_children(skeleton.form, skeleton.children):
            yield from skeleton_leaves(child, join(path, key))
    else:
        yield path, skeleton


def count_arrays(skeleton: Skeleton) -> int:
    is_branch = type(skeleton) is Branch
    return sum(map(count_arrays, skeleton.children)) if is_branch else int(skeleton is ARRAY)


def map_leaves(fn: Callable[[Any], Any], tree: Any, stop: Any = ()) -> Any:
    """Map `fn` over the leaves, and over instances of `stop`. Mutable containers are copied."""
    if isinstance(tree, stop) or open_container(tree) is None:
        return fn(tree)
    return map_children(lambda _, child: map_leaves(fn, child, stop), tree, copy=True)


def leaves_with_paths(tree: Any, path: str = "") -> Iterator[tuple[str, Any]]:
    if opened := open_container(tree):
        for key, child in keyed_children(*opened):
            yield from leaves_with_paths(child, join(path, key))
    else:
        yield path, tree


def leaves_of(tree: Any) -> list[Any]:
    if (opened := open_container(tree)) is None:
        return [tree]
    _, children = opened
    if all(cls in array_types or issubclass(cls, Node) for cls in set(map(type, children))):
        return list(children)
    return [leaf for child in children for leaf in leaves_of(child)]


def arrays_of(tree: Any) -> list[Any]:
    return [leaf for leaf in leaves_of(tree) if is_array(leaf)]


def copy_containers(tree: Any) -> Any:
    return map_leaves(lambda leaf: leaf, tree)


def with_arrays(tree: Any, arrays: Iterator[Any]) -> Any:
    return map_leaves(lambda leaf: next(arrays) if is_array(leaf) else leaf, tree)
