"""Switching between training and evaluation.

This may run around every jitted call, so for most models it remembers what the walk found.
"""

import functools
import operator
import weakref
from itertools import repeat
from typing import Any, NamedTuple

from objmod.core.base.node import Fields, Node
from objmod.core.graphs.graph import flatten_unchecked
from objmod.core.jax_internals.traces import EAGER, current_trace
from objmod.core.scopes import stale
from objmod.core.scopes.scope import fields_of, local, mode_switch_cache, write_all
from objmod.core.trees.foreign import with_mode
from objmod.core.trees.tree import array_types, identical, open_container


class _Found(NamedTuple):
    root: weakref.ref[Node]  # drops this when the root dies
    with_mode: list[Fields]
    lists: list[tuple[Fields, str, list[Any]]]  # each with its items, since an edit is no write


def set_training(root: Node, training: bool) -> None:
    is_eager = local.scope is None and current_trace() is EAGER
    found = mode_switch_cache.get(id(root)) if is_eager else None
    if found and not (stale.watched and found.with_mode):
        for fields, name, items in found.lists:
            if not identical(fields[name], items):
                break
        else:  # like `write_all`, this gives Ctrl-C no opening
            list(map(operator.setitem, found.with_mode, repeat("training"), repeat(training)))
            return
    flat, writes = flatten_unchecked(root), []
    for module in flat.modules:
        for name, value in fields_of(module).items():
            if name == "training":
                writes.append((module, name, training))
            elif type(value) not in array_types and name not in module._objmod_opaque:
                switched = with_mode(value, training)
                if switched is not value:
                    writes.append((module, name, switched))
    if writes:
        write_all(writes)
    # With a link back to the root, what is remembered would keep it alive.
    if is_eager and flat.graph.structure.links.count(0) == 1:
        _remember(root, flat.modules)


def _remember(root: Node, modules: list[Node]) -> None:
    """Only if nothing but a write, or an edit to a flat list, can change what a walk finds."""
    found = _Found(weakref.ref(root, functools.partial(mode_switch_cache.pop, id(root))), [], [])
    for module in modules:
        fields = module._objmod_values
        for name, value in fields.items():
            items = value if type(value) in (list, tuple) else [value]
            if name in module._objmod_opaque or any(map(open_container, items)):
                return
            if name == "training":
                found.with_mode.append(fields)
            elif type(value) is list:
                found.lists.append((fields, name, [*value]))
    mode_switch_cache[id(root)] = found
