"""Modules as JAX pytrees.

A module's children are its fields that hold arrays, modules or `None`; the rest is static.
A *place* is a position that JAX may fill with anything, and that must still be a leaf's
position afterwards.
"""

import dataclasses
import functools
from collections.abc import Iterable, Sequence
from typing import Any

import jax.tree_util as jtu

from objmod.core import lost_updates
from objmod.core.graph import key_function, refusal
from objmod.core.node import MARKS, NO_MARKS, Node, blank, label
from objmod.core.scope import Hidden, fields_of, here
from objmod.core.static import Identity, Keyed, Refused
from objmod.core.ties import Tie, relink, untie
from objmod.core.tree import (
    Form,
    array_types,
    child_keys,
    close_container,
    is_array,
    join,
    open_container,
)

# A field's *pattern* is one of these two, or a tuple of its children's patterns.
PLACE, STATIC = "place", "static"


@jtu.register_pytree_with_keys_class
class _Shown:
    """Shows JAX a static value, or a container that it would reorder or not look into."""

    def __init__(self, meta: Form | Keyed, children: Sequence[Any] = ()):
        self.meta = meta
        self.children = children

    def tree_flatten_with_keys(self) -> tuple[list[tuple[Any, Any]], Any]:
        if isinstance(self.meta, Keyed):
            return [], self.meta
        keys = child_keys(self.meta, len(self.children))
        entry = jtu.DictKey if self.meta[0] is dict else _attribute_or_index
        return list(zip(map(entry, keys), self.children, strict=True)), self.meta

    def tree_flatten(self) -> tuple[Sequence[Any], Any]:
        return self.children, self.meta

    @classmethod
    def tree_unflatten(cls, meta: Form | Keyed, children: Sequence[Any]) -> Any:
        return meta.value if isinstance(meta, Keyed) else close_container(meta, list(children))


def _attribute_or_index(key: Any) -> Any:
    return jtu.SequenceKey(key) if isinstance(key, int) else jtu.GetAttrKey(key or "__self__")


def _is_child(value: Any) -> bool:
    return value is None or isinstance(value, Node | Tie) or is_array(value)


def _show(value: Any, path: str, places: frozenset[str], key_of: Any) -> tuple[Any, Any]:
    """`value` as JAX should see it, and its pattern."""
    if _is_child(value) or path in places:
        return value, PLACE
    opened = open_container(value)
    if opened is None:
        if type(value) is Hidden:
            value.fail()
        return _Shown(Keyed(key_of(value), value)), STATIC
    form, children = opened
    if all(map(_is_child, children)):
        shown, patterns = children, (PLACE,) * len(children)
    else:
        pairs = zip(child_keys(form, len(children)), children, strict=True)
        results = [_show(child, join(path, key), places, key_of) for key, child in pairs]
        shown, patterns = zip(*results, strict=True)
    if form[0] in (list, tuple):
        return (value if shown is children else form[0](shown)), patterns
    as_it_is = form[0] is jtu.PyTreeDef and all(
        a is b for a, b in zip(shown, children, strict=True)
    )
    return (value if as_it_is else _Shown(form, shown)), patterns


def _restore(value: Any, pattern: Any, path: str, places: set[str]) -> Any:
    """What JAX handed back as a field's value, noting each place that it filled."""
    if type(value) is _Shown:  # left standing by an `is_leaf`
        value = _Shown.tree_unflatten(value.meta, value.children)
    if pattern is STATIC or _is_child(value):
        return value
    opened = None if pattern is PLACE else open_container(value)
    if opened is None:
        places.add(path)
        return value
    form, children = opened
    if len(children) != len(pattern) or all(map(_is_child, children)):
        return close_container(form, list(children)) if form[0] in (list, dict) else value
    triples = zip(children, pattern, child_keys(form, len(children)), strict=True)
    return close_container(form, [_restore(c, p, join(path, k), places) for c, p, k in triples])


@functools.lru_cache(maxsize=256)
def _meta_of_arrays(*names: str) -> Any:
    return names, (PLACE,) * len(names), (), False


def _flatten(module: Node) -> tuple[Iterable[Any], Any]:
    fields = fields_of(module)
    if lost_updates.pending:
        lost_updates.note_handed_on([module])
    values = fields.values()
    if array_types.issuperset(map(type, values)) and not module._objmod_opaque:
        return values, _meta_of_arrays(*fields)
    fields, tied = untie(module)
    marks, key_of = fields.get(MARKS, NO_MARKS), key_function(fields)
    children, patterns, statics = [], [], []
    for name, value in fields.items():
        if name == MARKS:
            continue
        if name in module._objmod_opaque:
            shown, pattern = _Shown(Keyed(Identity(value), value)), STATIC
        else:
            try:
                shown, pattern = _show(value, name, marks.places, key_of)
            except Refused as reason:
                raise refusal(label(module, name), reason) from None
        patterns.append(pattern)
        if pattern is STATIC:
            statics.append(shown.meta)
        else:
            children.append(shown)
    names = tuple(name for name in fields if name != MARKS)
    if marks.frozen or marks.kind:
        statics.append(dataclasses.replace(marks, places=frozenset()))
    return children, (names, tuple(patterns), tuple(statics), tied)


def _flatten_with_keys(module: Node) -> tuple[list[tuple[Any, Any]], Any]:
    children, meta = _flatten(module)
    names = [name for name, pattern in zip(*meta[:2], strict=True) if pattern is not STATIC]
    return list(zip(map(jtu.GetAttrKey, names), children, strict=True)), meta


def _unflatten(cls: type[Node], meta: Any, children: Iterable[Any]) -> Node:
    names, patterns, statics, tied = meta
    module = blank(cls, here(True))
    fields = module._objmod_values
    if not statics and array_types.issuperset(map(type, children)):
        fields.update(zip(names, children))  # noqa: B905 (the keyword is slow)
        return module
    places: set[str] = set()
    remaining_children, remaining_statics = iter(children), iter(statics)
    for name, pattern in zip(names, patterns, strict=True):
        if pattern is STATIC:
            fields[name] = next(remaining_statics).value
        else:
            fields[name] = _restore(next(remaining_children), pattern, name, places)
    marks = next(remaining_statics, NO_MARKS)
    if places or marks is not NO_MARKS:
        fields[MARKS] = dataclasses.replace(marks, places=frozenset(places))
    if tied:
        relink(module)
    return module


def register(cls: type[Node]) -> None:
    jtu.register_pytree_with_keys(
        cls, _flatten_with_keys, functools.partial(_unflatten, cls), _flatten
    )
