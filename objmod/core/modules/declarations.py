"""What a class says about a field, by its annotation and by our `field` or Equinox's."""

import collections.abc
import contextlib
import dataclasses
import inspect
import numbers
import re
import sys
import types
import typing
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import equinox as eqx
import jax
import jaxtyping
import numpy as np

from objmod.core.base.kinds import Buffer, Kind
from objmod.core.base.node import Node
from objmod.core.base.pickling import pickled_as
from objmod.core.scopes.settings import is_number
from objmod.core.trees.tree import array_types, leaves_of

# Keys of a field's metadata. Equinox's are "converter" and "static".
KIND = "objmod.kind"
OPAQUE = "objmod.opaque"
CONVERTER = "objmod.converter"

# Options that let an annotation name what is not yet defined, such as the class being made.
UNEVALUATED: dict[str, Any] = {}
if sys.version_info >= (3, 14):
    from annotationlib import Format, get_annotations

    UNEVALUATED["format"] = Format.FORWARDREF
else:
    get_annotations = inspect.get_annotations

_PLAIN = numbers.Number, np.generic, str, bytes
_CONTAINERS = collections.abc.Sequence, collections.abc.Mapping
_MOST_NESTED = 8  # an alias or a class may name itself


@pickled_as("Rule")
class Rule(NamedTuple):
    """How one field treats a value that is assigned to it."""

    has_kind: bool  # so a number becomes an array
    converter: Callable[[Any], Any] | None
    converts_last: bool  # Equinox's converters wait for the end of the constructor
    is_unlike: Callable[[Any], bool]  # whether a value has a number where arrays are annotated


@pickled_as("is_number")
def _has_number(value: Any) -> bool:
    return type(value) not in array_types and any(map(is_number, leaves_of(value)))


@pickled_as("never")
def _never(_: Any) -> bool:
    return False


def kind_of(declared: dataclasses.Field[Any]) -> type[Kind] | None:
    """Equinox never trains the arrays of a static field, so those are buffers."""
    return declared.metadata.get(KIND) or (Buffer if declared.metadata.get("static") else None)


def rule_for(declared: dataclasses.Field[Any], owner: type) -> Rule:
    """The rule of a field that the class `owner` declared."""
    metadata, leaves = declared.metadata, _annotated_leaves(declared, owner)
    is_unlike = _has_number if leaves and all(map(_is_array_type, leaves)) else _never
    ours, theirs = metadata.get(CONVERTER), metadata.get("converter")
    return Rule(metadata.get(KIND) is not None, ours or theirs, bool(theirs), is_unlike)


def is_for_numbers(declared: dataclasses.Field[Any], owner: type) -> bool:
    """Whether the annotation is `float` or the like, or a container of those and of texts."""
    leaves = _annotated_leaves(declared, owner)
    is_plain = all(isinstance(x, type) and issubclass(x, _PLAIN) for x in leaves)
    return is_plain and any(issubclass(x, numbers.Number) for x in leaves)


def _annotated_leaves(declared: dataclasses.Field[Any], owner: type) -> list[Any]:
    """A declared kind overrules the annotation."""
    is_open = kind_of(declared) is None and not declared.metadata.get(OPAQUE)
    return _leaf_types(declared.type, owner) if is_open else []


def _leaf_types(annotation: Any, owner: type, depth: int = 0) -> list[Any]:
    """The types that an annotation allows inside its containers, other than `None`."""
    annotation = getattr(annotation, "__forward_arg__", annotation)
    if isinstance(annotation, str):  # as under `from __future__ import annotations`
        with contextlib.suppress(Exception):  # it may name anything, and is then not checked
            annotation = eval(annotation, vars(sys.modules[owner.__module__]))
    if annotation is None or annotation is types.NoneType or annotation is ...:
        return []
    parts = _parts(annotation) if depth < _MOST_NESTED else ()
    owner = annotation if isinstance(annotation, type) else owner
    found = [leaf for part in parts for leaf in _leaf_types(part, owner, depth + 1)]
    return found if parts else [annotation]


def _parts(annotation: Any) -> Sequence[Any]:
    """The annotations that this one is made of, if it is a union, an alias or a container."""
    origin, arguments = typing.get_origin(annotation), typing.get_args(annotation)
    if origin is typing.Annotated or origin is typing.Final:
        return arguments[:1]
    if origin is typing.Union or origin is types.UnionType:
        return arguments
    if origin is typing.Literal:
        return [*map(type, arguments)]
    if isinstance(origin, type) and issubclass(origin, _CONTAINERS):
        return arguments[-1:] if issubclass(origin, collections.abc.Mapping) else arguments
    if isinstance(annotation, type):  # a record annotates its items, but a layer is no container
        if dataclasses.is_dataclass(annotation) and not issubclass(annotation, (Node, eqx.Module)):
            return [field.type for field in dataclasses.fields(annotation)]
        is_record = issubclass(annotation, tuple | dict)  # a `NamedTuple` or a `TypedDict`
        return [*get_annotations(annotation, **UNEVALUATED).values()] if is_record else ()
    if type(annotation).__name__ == "TypeAliasType":  # which Python 3.11 lacks
        with contextlib.suppress(NameError):
            return [annotation.__value__]
    return [annotation.__supertype__] if isinstance(annotation, typing.NewType) else ()


def _is_array_type(option: Any) -> bool:
    return isinstance(option, type) and (
        option in (jax.Array, np.ndarray) or issubclass(option, jaxtyping.AbstractArray)
    )


def is_abstract_variable(annotation: Any) -> bool:
    """Whether it is Equinox's `AbstractVar[...]` or `AbstractClassVar[...]`, or the text of one."""
    text = annotation if isinstance(annotation, str) else repr(typing.get_origin(annotation))
    return re.match(r"(<class ')?(\w+\.)*Abstract(Class)?Var\b", text) is not None
