"""Warn when a field's value will be trained, or not, against what its author seems to expect."""

import warnings
from typing import Any

import jax.tree_util as jtu

from objmod.core.base.kinds import is_inexact
from objmod.core.base.node import MARKS, NO_MARKS, Node, label
from objmod.core.base.origins import caller
from objmod.core.closures.callables import layers_of, part_names
from objmod.core.closures.fingerprints import is_users_function
from objmod.core.closures.walk import cell_value
from objmod.core.modules.declarations import is_number
from objmod.core.scopes.scope import fields_of
from objmod.core.trees.tree import arrays_of, is_array

_given: dict[str, dict[Any, Any]] = {}  # by file, for `warnings` to give each only once


def _warn(message: str) -> None:
    file, line = caller()
    warnings.warn_explicit(message, UserWarning, file, line, registry=_given.setdefault(file, {}))


def check_annotation(module: Node, name: str, value: Any, old: Any = None) -> None:
    """`value` is unlike the field's annotation. That is no news if the `old` one was too."""
    marks = fields_of(module).get(MARKS, NO_MARKS)
    if marks.kind is not None or name in marks.frozen or (old is not None and _alike(old, value)):
        return
    if is_number(value):
        _warn(
            f"{label(module, name)} is annotated as an array but holds a Python number, which is "
            "static: it is neither trained nor saved.\nAssign jnp.asarray(...), or declare it with "
            "om.field(kind=om.Param) or om.buffer(), which convert numbers."
        )
    else:
        _warn(
            f"{label(module, name)} is annotated as a number but holds a floating array, which is "
            "a Param: it will be trained.\nDeclare it with om.buffer() to keep it fixed, or "
            "annotate it as jax.Array to train it."
        )


def check_tie(module: Node, name: str, value: Node) -> None:
    """`value` replaces a frozen array. Freezing does not pass to an `om.Shared`."""
    marks = fields_of(value).get(MARKS, NO_MARKS)
    if value._objmod_is_shared_array and marks.kind is None and not marks.frozen:
        _warn(
            f"{label(module, name)} was frozen, but the om.Shared that replaces it is not.\n"
            "Assign om.freeze(om.Shared(array)), or call om.unfreeze first to train it."
        )


def _alike(first: Any, second: Any) -> bool:
    return is_number(first) if is_number(second) else is_array(first)


def checked(leaf: Any, path: str) -> Any:
    """`leaf`, after a warning if it is a function that hides another library's layer."""
    for function in layers_of(leaf) if callable(leaf) and not isinstance(leaf, Node) else ():
        cells = function.__closure__ or () if is_users_function(function) else ()
        parts = [getattr(function, name) for name in part_names(function)]
        for layer in filter(_has_parameters, [*parts, *map(cell_value, cells)]):
            _warn(
                f"{path} holds a function that hides a {type(layer).__name__}, whose arrays are "
                "neither trained nor saved.\nStore the layer itself and transform it in the call, "
                "or store a pytree such as om.filter_vmap(layer)."
            )
            return leaf
    return leaf


def _has_parameters(value: Any) -> bool:
    is_layer = callable(value) and jtu.is_tree_node(type(value))
    return is_layer and any(map(is_inexact, arrays_of(value)))
