"""What a class says about a field, by its annotation and by our `field` or Equinox's."""

import contextlib
import dataclasses
import inspect
import re
import sys
import types
import typing
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jaxtyping
import numpy as np

from objmod.core.base.kinds import Buffer, Kind, is_inexact
from objmod.core.base.pickling import pickled_as
from objmod.core.trees.tree import is_array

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

_NUMBERS = float, int, complex, np.number, np.bool_


@pickled_as("Rule")
class Rule(NamedTuple):
    """How one field treats a value that is assigned to it."""

    has_kind: bool  # so a number becomes an array
    converter: Callable[[Any], Any] | None
    converts_last: bool  # Equinox's converters wait for the end of the constructor
    is_unlike: Callable[[Any], bool]  # whether a value is a number for an array, or the reverse


@pickled_as("is_number")
def is_number(value: Any) -> bool:
    return isinstance(value, _NUMBERS)


@pickled_as("is_floating_array")
def _is_floating_array(value: Any) -> bool:
    return type(value) is not float and is_array(value) and is_inexact(value)


@pickled_as("never")
def _never(_: Any) -> bool:
    return False


def kind_of(declared: dataclasses.Field[Any]) -> type[Kind] | None:
    """Equinox never trains the arrays of a static field, so those are buffers."""
    return declared.metadata.get(KIND) or (Buffer if declared.metadata.get("static") else None)


def rule_for(declared: dataclasses.Field[Any], owner: type) -> Rule:
    """The rule of a field that the class `owner` declared."""
    metadata, is_unlike = declared.metadata, _never
    if kind_of(declared) is None and not metadata.get(OPAQUE):
        options = _options(declared.type, owner)
        if options and all(map(_is_array_type, options)):
            is_unlike = is_number
        elif options and all(x is float or x is complex or x is int for x in options):
            is_unlike = _never if options == [int] else _is_floating_array
    ours, theirs = metadata.get(CONVERTER), metadata.get("converter")
    return Rule(metadata.get(KIND) is not None, ours or theirs, bool(theirs), is_unlike)


def _options(annotation: Any, owner: type) -> list[Any]:
    """The types that an annotation allows, other than `None`."""
    if isinstance(annotation, str):  # as under `from __future__ import annotations`
        with contextlib.suppress(Exception):  # it may name anything, and is then not checked
            annotation = eval(annotation, vars(sys.modules[owner.__module__]))
    origin, parts = typing.get_origin(annotation), typing.get_args(annotation)
    if origin is typing.Annotated:
        return _options(parts[0], owner)
    if origin is typing.Union or origin is types.UnionType:
        return [option for part in parts for option in _options(part, owner)]
    return [] if annotation is types.NoneType else [annotation]


def _is_array_type(option: Any) -> bool:
    return isinstance(option, type) and (
        option in (jax.Array, np.ndarray) or issubclass(option, jaxtyping.AbstractArray)
    )


def is_abstract_variable(annotation: Any) -> bool:
    """Whether it is Equinox's `AbstractVar[...]` or `AbstractClassVar[...]`, or the text of one."""
    text = annotation if isinstance(annotation, str) else repr(typing.get_origin(annotation))
    return re.match(r"(<class ')?(\w+\.)*Abstract(Class)?Var\b", text) is not None
