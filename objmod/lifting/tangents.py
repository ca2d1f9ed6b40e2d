"""Gradients and tangents, which have the structure of the object that they belong to."""

import functools
from collections.abc import Mapping, Sequence
from typing import Any

import jax
import jax.numpy as jnp

from objmod.core.base.errors import BadValueError
from objmod.core.base.kinds import is_inexact
from objmod.core.base.node import Node
from objmod.core.base.pickling import pickled_as
from objmod.core.graphs.graph import GraphDef, flatten_unchecked, unflatten
from objmod.core.graphs.outlines import leaves_by_path
from objmod.core.jax_internals.array_types import varying_axes
from objmod.core.trees.messages import describe
from objmod.core.trees.tree import is_array, join, map_leaves
from objmod.lifting.values import NUMBERS, vary
from objmod.lifting.wrapper import Transformed


@pickled_as("Template")
class Template:
    """The structure of an object, from which its gradients and tangents are made."""

    def __init__(self, graph: GraphDef, arrays: Sequence[Any]):
        self.graph = graph
        self.count = len(arrays)
        pairs = zip(graph.layout.paths, arrays, strict=True)
        self.types = {path: jax.typeof(array) for path, array in pairs if is_inexact(array)}

    def filled(self, arrays: Mapping[int, Any]) -> Any:
        """The object with `arrays` by index, and `None` for other arrays and for bare statics."""
        root = unflatten(self.graph, [arrays.get(index) for index in range(self.count)])
        return map_leaves(_unless_static, root, stop=(functools.partial, Transformed))

    def read(self, tangent: Any, what: str) -> dict[int, Any]:
        """The arrays of a tangent of the object, by index."""
        layout, given = self.graph.layout, flatten_unchecked(tangent)
        found = {path: value for path, _, value in leaves_by_path(given)}
        for path in given.layout.paths:
            index = layout.find(path)
            if index is not None and layout.paths[index] != path:
                raise BadValueError(
                    f"{join(what, path)} belongs to the same shared array as "
                    f"{join(what, layout.paths[index])}.\nGive it once, there, and None here."
                )
        arrays = {}
        for path, aval in self.types.items():
            if path not in found and (index := given.layout.find(path)) is not None:
                found[path] = given.arrays[index]  # tied in the tangent, but not in the object
            if (array := _array_at(found, path, aval, what)) is not None:
                arrays[layout.index_of[path]] = array
        return arrays

    def with_zeros(self, arrays: dict[int, Any]) -> dict[int, Any]:
        """`arrays`, and zeros for every other inexact array."""
        index_of = self.graph.layout.index_of
        types = {index_of[path]: aval for path, aval in self.types.items()}
        return {i: arrays[i] if i in arrays else _zeros(aval) for i, aval in types.items()}


def _zeros(aval: Any) -> Any:
    return vary(jnp.zeros(aval.shape, aval.dtype), varying_axes(aval))


def _unless_static(leaf: Any) -> Any:
    holds_arrays = is_array(leaf) or isinstance(leaf, Node | functools.partial | Transformed)
    return leaf if holds_arrays else None


def _array_at(found: Mapping[str, Any], path: str, aval: Any, what: str) -> Any:
    """The array at `path`, or `None` if that stands there or above it."""
    keys = path.split(".")
    above = (".".join(keys[:count]) for count in range(len(keys)))
    if path not in found and all(found.get(prefix, ...) is not None for prefix in above):
        raise BadValueError(
            f"{join(what, path)} is missing.\nGive it the structure of what it belongs to, with "
            "None for any part that is zero."
        )
    value = found.get(path)
    value = jnp.asarray(value, aval.dtype) if isinstance(value, NUMBERS) else value
    if value is not None and (not is_array(value) or value.shape != aval.shape):
        raise BadValueError(
            f"{join(what, path)} is {describe(value)}, but must be {describe(aval)}."
        )
    return value
