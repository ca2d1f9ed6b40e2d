"""Refusing a value that its author would take to be trained, but that never would be."""

from typing import Any

import jax.tree_util as jtu

from objmod.core.base.errors import BadTypeError, BadValueError
from objmod.core.base.kinds import is_inexact
from objmod.core.base.node import Node, label
from objmod.core.closures.callables import layers_of, part_names
from objmod.core.closures.fingerprints import is_users_function
from objmod.core.closures.links import cell_value
from objmod.core.graphs.graph import Flat, flatten_unchecked
from objmod.core.scopes.scope import fields_of
from objmod.core.scopes.settings import is_number
from objmod.core.trees.messages import describe
from objmod.core.trees.tree import arrays_of, identical, is_array, leaves_of, leaves_with_paths


def refuse_numbers(module: Node, name: str, value: Any) -> None:
    """Raise if `value`, which is for a field that is annotated to hold arrays, has a number."""
    for path, leaf in leaves_with_paths(value, name):
        if is_number(leaf):
            raise BadTypeError(
                f"{label(module, path)} is annotated as an array, but was given the number "
                f"{leaf!r}, which would never be trained.\nTo train it, assign jnp.asarray(...) or "
                "declare om.field(kind=om.Param).\nTo keep it fixed, annotate it as "
                f"{type(leaf).__name__} or declare om.buffer()."
            )


def refuse_added_numbers(flat: Flat) -> None:
    """Likewise for a list or dict that was edited in place, which no assignment has checked."""
    for module in flat.modules:
        for name, value in fields_of(module).items():
            rule = module._objmod_rules.get(name)
            if rule and type(value) in (list, dict) and rule.is_unlike(value):
                refuse_numbers(module, name, value)


def refuse_left_behind(module: Node, name: str, source: Any, copy: Any) -> None:
    """Raise if a constructor added a layer to `source` after the field took a `copy` of it."""
    then, now = ([*x.values()] if type(x) is dict else x for x in (copy, source))
    if identical(then, now) or name in module._objmod_opaque:
        return
    flat = flatten_unchecked(module)
    held = set(map(id, [*flat.modules, *flat.arrays, *leaves_of(copy)]))
    for leaf in leaves_of(source):
        if (isinstance(leaf, Node) or is_array(leaf)) and id(leaf) not in held:
            kind = type(source).__name__
            raise BadValueError(
                f"{label(module, name)} holds a copy of the {kind} that was assigned to it, and so "
                f"lacks the {describe(leaf)} that was added later.\nAssign the {kind} once it is "
                f"complete, or edit self.{name} itself."
            )


def checked(leaf: Any, path: str) -> Any:
    """`leaf`, unless it is a function that hides another library's layer."""
    for function in layers_of(leaf) if callable(leaf) and not isinstance(leaf, Node) else ():
        cells = function.__closure__ or () if is_users_function(function) else ()
        parts = [getattr(function, name) for name in part_names(function)]
        for layer in filter(_has_parameters, [*parts, *map(cell_value, cells)]):
            raise BadTypeError(
                f"{path} cannot hold a function that hides a {type(layer).__name__}, whose arrays "
                "would be neither trained nor saved.\nStore the layer itself, or a pytree such as "
                "om.filter_vmap(layer). If it is a constant, declare om.field(opaque=True)."
            )
    return leaf


def _has_parameters(value: Any) -> bool:
    is_layer = callable(value) and jtu.is_tree_node(type(value))
    return is_layer and any(map(is_inexact, arrays_of(value)))
