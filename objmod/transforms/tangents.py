"""Gradients and tangents, which have the structure of the object that they belong to."""

import functools
from collections.abc import Mapping
from typing import Any

import jax
import jax.numpy as jnp

from objmod.core.errors import BadValueError
from objmod.core.graph import Flat, describe, flatten, unflatten
from objmod.core.kinds import is_inexact
from objmod.core.node import Node
from objmod.core.paths import layout_of, leaves_by_path
from objmod.core.tree import is_array, join, map_leaves
from objmod.transforms.values import NUMBERS, vary, varying_axes
from objmod.transforms.wrapper import Transformed


class Template:
    """The structure of an object, from which its gradients and tangents are made."""

    def __init__(self, flat: Flat):
        self.graph = flat.graph
        self.count = len(flat.arrays)
        pairs = zip(layout_of(flat.graph).paths, flat.arrays, strict=True)
        self.types = {path: jax.typeof(array) for path, array in pairs if is_inexact(array)}

    def filled(self, arrays: Mapping[int, Any]) -> Any:
        """The object with `arrays` by index, and `None` for other arrays and for bare statics."""
        root = unflatten(self.graph, [arrays.get(index) for index in range(self.count)])
        return map_leaves(_unless_static, root, stop=(functools.partial, Transformed))

    def read(self, tangent: Any, what: str) -> dict[int, Any]:
        """The arrays of a tangent of the object, by index."""
        index_of = layout_of(self.graph).index_of
        matched = _match(tangent, self.types, what)
        return {index_of[path]: array for path, array in matched.items()}

    def with_zeros(self, arrays: dict[int, Any]) -> dict[int, Any]:
        """`arrays`, and zeros for every other inexact array."""
        index_of = layout_of(self.graph).index_of
        types = {index_of[path]: aval for path, aval in self.types.items()}
        return {i: arrays[i] if i in arrays else _zeros(aval) for i, aval in types.items()}


def _zeros(aval: Any) -> Any:
    return vary(jnp.zeros(aval.shape, aval.dtype), varying_axes(aval))


def _unless_static(leaf: Any) -> Any:
    return (
        leaf if is_array(leaf) or isinstance(leaf, Node | functools.partial | Transformed) else None
    )


def _match(tangent: Any, types: Mapping[str, Any], what: str) -> dict[str, Any]:
    """The arrays of `tangent` for the paths of `types`. Where it holds `None`, there is none."""
    found = {path: value for path, _, value in leaves_by_path(flatten(tangent))}
    matched = {}
    for path, aval in types.items():
        value = found.get(path)
        if path not in found:
            keys = path.split(".")
            if not any(found.get(".".join(keys[:n]), ...) is None for n in range(len(keys))):
                raise BadValueError(
                    f"{join(what, path)} is missing.\nGive it the structure of what it belongs "
                    "to, with None for any part that is zero."
                )
        if isinstance(value, NUMBERS):
            value = jnp.asarray(value, aval.dtype)
        if value is not None:
            if not is_array(value) or value.shape != aval.shape:
                raise BadValueError(
                    f"{join(what, path)} is {describe(value)}, but must be {describe(aval)}."
                )
            matched[path] = value
    return matched
