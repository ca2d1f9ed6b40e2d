"""Modules as JAX pytrees.

A module's children are its fields that hold arrays, modules or `None`; the rest is static.
A *place* is a position that JAX may fill with anything, and that must still be a leaf's
position afterwards.
"""

import dataclasses
import functools
import sys
from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple

import jax.tree_util as jtu

from objmod.core.base.node import (
    MARKS,
    NO_MARKS,
    Node,
    Settings,
    blank,
    label,
    set_settings,
)
from objmod.core.base.pickling import migrated, pickled_as
from objmod.core.closures.constants import Refused
from objmod.core.closures.fingerprints import Identity, Keyed, Policy, fingerprint, keyed
from objmod.core.graphs.graph import policy_for
from objmod.core.graphs.ties import Tie, refuse_choice, relink, searched, tied_fields
from objmod.core.jax_internals.tree_walks import notes_of_walk
from objmod.core.scopes import lost_updates
from objmod.core.scopes.scope import Hidden, fields_of, here
from objmod.core.trees.storable import cannot_hold
from objmod.core.trees.tree import (
    Form,
    array_types,
    close_container,
    identical,
    is_array,
    join,
    keyed_children,
    open_container,
)

# A field's *pattern* is one of these two, or a tuple of its children's patterns.
PLACE, STATIC = "place", "static"


@pickled_as("Meta")
class _Meta(NamedTuple):
    """What JAX keeps of a module beside its children."""

    names: tuple[str, ...]
    patterns: tuple[Any, ...]
    statics: tuple[Any, ...] = ()  # one for each `STATIC` pattern, then the marks if there are any
    is_tied: bool = False


@pickled_as("Names")
class _Names(tuple[str, ...]):
    """The names of a module's fields, which carry its settings where JAX does not compare them."""

    settings: Settings


@pickled_as("Shown")
@jtu.register_pytree_with_keys_class
class _Shown:
    """Shows JAX a static value, or a container that it would reorder or not look into."""

    def __init__(self, meta: Form | Keyed, children: Sequence[Any] = ()):
        self.meta = meta
        self.children = children

    def tree_flatten_with_keys(self) -> tuple[list[tuple[Any, Any]], Any]:
        if isinstance(self.meta, Keyed):
            return [], self.meta
        step = jtu.DictKey if self.meta.is_dict else _attribute_or_index
        return [(step(key), x) for key, x in keyed_children(self.meta, self.children)], self.meta

    def tree_flatten(self) -> tuple[Sequence[Any], Any]:
        return self.children, self.meta

    @classmethod
    def tree_unflatten(cls, meta: Form | Keyed, children: Sequence[Any]) -> Any:
        if isinstance(meta, Keyed):
            return meta.value
        return close_container(migrated(Form, meta), list(children))


def _attribute_or_index(key: Any) -> Any:
    return jtu.SequenceKey(key) if isinstance(key, int) else jtu.GetAttrKey(key or "__self__")


def _is_child(value: Any) -> bool:
    return value is None or isinstance(value, Node | Tie) or is_array(value)


def _show(value: Any, path: str, places: frozenset[str], policy: Policy) -> tuple[Any, Any]:
    """`value` as JAX should see it, and its pattern."""
    if _is_child(value) or path in places:
        return value, PLACE
    opened = open_container(value)
    if opened is None:
        if type(value) is Hidden:
            value.fail()
        return _Shown(Keyed(fingerprint(value, policy), value)), STATIC
    form, children = opened
    if all(map(_is_child, children)):
        shown, patterns = children, (PLACE,) * len(children)
    else:
        pairs = keyed_children(form, children)
        results = [_show(child, join(path, key), places, policy) for key, child in pairs]
        shown, patterns = zip(*results, strict=True)
    # `eqx.tree_at` finds a container by identity. If it gets a copy, it edits the items instead.
    is_known = form.tag in (list, tuple, jtu.PyTreeDef) or (form.is_dict and not children)
    if is_known and (shown is children or identical(shown, children)):
        return value, patterns
    return (form.tag(shown) if form.tag in (list, tuple) else _Shown(form, shown)), patterns


def _restore(value: Any, pattern: Any, path: str, places: set[str]) -> Any:
    """What JAX handed back as a field's value, noting each place that it filled."""
    if type(value) is _Shown:  # an `is_leaf` kept JAX from rebuilding it
        value = _Shown.tree_unflatten(value.meta, value.children)
    if pattern == STATIC or _is_child(value):
        return value
    opened = None if pattern == PLACE else open_container(value)
    if opened is None:
        places.add(path)
        return value
    form, children = opened
    if len(children) != len(pattern) or all(map(_is_child, children)):
        return close_container(form, list(children)) if form.tag is list or form.is_dict else value
    pairs = zip(keyed_children(form, children), pattern, strict=True)
    return close_container(form, [_restore(c, p, join(path, k), places) for (k, c), p in pairs])


@functools.lru_cache(maxsize=256)
def _meta_of_arrays(*names: str) -> _Meta:
    return _Meta(names, (PLACE,) * len(names))


def _flatten(module: Node, depth: int = 0) -> tuple[Iterable[Any], _Meta]:
    """`depth` is the number of our own frames between JAX's walk and this one."""
    fields = fields_of(module)
    if lost_updates.pending:
        lost_updates.note_handed_on([module])
    if searched and id(module) in searched:
        refuse_choice(module, notes_of_walk(sys._getframe(depth).f_back))
    values = fields.values()
    if array_types.issuperset(map(type, values)) and not module._objmod_opaque:
        return values, _meta_of_arrays(*fields)
    # Without notes, each module would search all that is below it for ties again.
    tied = tied_fields(module, notes_of_walk(sys._getframe(depth).f_back))
    fields = fields | tied
    marks, policy = fields.get(MARKS, NO_MARKS), policy_for(fields)
    children, patterns, statics = [], [], []
    for name, value in fields.items():
        if name == MARKS:
            continue
        if name in module._objmod_opaque:
            shown, pattern = _Shown(keyed(value, Identity)), STATIC
        else:
            try:
                shown, pattern = _show(value, name, marks.places, policy)
            except Refused as reason:
                raise cannot_hold(label(module, name), reason) from None
        patterns.append(pattern)
        if pattern == STATIC:
            statics.append(shown.meta)
        else:
            children.append(shown)
    names = tuple(name for name in fields if name != MARKS)
    if module._objmod_settings:
        names = _Names(names)
        names.settings = module._objmod_settings
    if marks.frozen or marks.kind or marks.specs:
        statics.append(dataclasses.replace(marks, places=frozenset()))
    return children, _Meta(names, tuple(patterns), tuple(statics), bool(tied))


def _flatten_with_keys(module: Node) -> tuple[list[tuple[Any, Any]], Any]:
    children, meta = _flatten(module, 1)
    pairs = zip(meta.names, meta.patterns, strict=True)
    names = [name for name, pattern in pairs if pattern != STATIC]
    return list(zip(map(jtu.GetAttrKey, names), children, strict=True)), meta


def _unflatten(cls: type[Node], meta: Any, children: Iterable[Any]) -> Node:
    names, patterns, statics, tied = meta
    module = blank(cls, here(True))
    fields = module._objmod_values
    if not statics and array_types.issuperset(map(type, children)):
        fields.update(zip(names, children))  # noqa: B905 (the keyword is slow)
        return module
    if type(names) is _Names:
        set_settings(module, names.settings)
    places: set[str] = set()
    remaining_children, remaining_statics = iter(children), iter(statics)
    for name, pattern in zip(names, patterns, strict=True):
        if pattern == STATIC:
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
