"""Declaring, reading and assigning fields."""

import copy
import dataclasses
import difflib
import numbers
from collections.abc import Callable
from typing import Any

import jax.numpy as jnp
import numpy as np

from objmod.core.base.errors import BadTypeError, BadValueError, FieldError
from objmod.core.base.kinds import Buffer, Kind, is_kind
from objmod.core.base.node import MARKS, NO_MARKS, Fields, Node, label
from objmod.core.base.pickling import pickled_as
from objmod.core.closures.fingerprints import ATOMS
from objmod.core.jax_internals.traces import EAGER, current_trace
from objmod.core.modules import untrained
from objmod.core.modules.declarations import CONVERTER, KIND, OPAQUE
from objmod.core.scopes import shifts, stale
from objmod.core.scopes.scope import (
    Hidden,
    catch_up,
    fields_of,
    local,
    note_unscoped_read,
    read_listeners,
    writable_fields,
    write_all,
)
from objmod.core.scopes.settings import constructing, is_number, note_assignment
from objmod.core.scopes.slots import storable
from objmod.core.trees.narrowing import overflows
from objmod.core.trees.storable import refuse_unstorable
from objmod.core.trees.tree import (
    array_types,
    is_array,
    join,
    keyed_children,
    leaves_of,
    map_children,
    map_leaves,
    open_container,
)

_SIMPLE = ATOMS | {float}
_NOTEWORTHY = frozenset({Hidden, list, dict})


def field(
    *,
    kind: type[Kind] | None = None,
    opaque: bool = False,
    converter: Callable[[Any], Any] | None = None,
    **options: Any,
) -> Any:
    """Declare a field.

    Args:
        kind: The kind of every array below the field that declares none. A Python number assigned
            to such a field becomes an array.
        opaque: Accept any value, compare it by identity and never look inside it.
        converter: Applied to each value that is assigned to the field, the default included. It is
            not applied by `om.update`, `om.load` or copying, which move what a field already held.
        **options: Those of `dataclasses.field`, such as `default`.

    Examples:
        >>> class Scaled(om.Module):
        ...     scale: jax.Array = om.field(kind=om.Param, default=1.0)
        ...     axes: tuple = om.field(converter=tuple, default=())
        >>> Scaled(axes=range(2))
        Scaled(scale=Param(float32[]), axes=(0, 1))
    """
    check_kind(kind)
    if kind is not None and opaque:
        raise BadValueError("An opaque field shows no arrays, so it has no kind. Drop one option.")
    if converter is not None and not callable(converter):
        raise BadTypeError(
            f"converter={converter!r} is not callable. Pass one such as jnp.asarray."
        )
    if "static" in options:
        raise BadTypeError(
            "om.field has no `static`: whatever is not an array is static already.\n"
            "Drop the option. For an array that is not trained, use om.buffer()."
        )
    ours = {KIND: kind, OPAQUE: opaque, CONVERTER: converter}
    return dataclasses.field(metadata={**(options.pop("metadata", None) or {}), **ours}, **options)


def buffer(**options: Any) -> Any:
    """Declare a field whose arrays are not trained: `field(kind=Buffer, **options)`.

    Args:
        **options: Those of `om.field`, such as `default` and `converter`.

    Examples:
        >>> class Total(om.Module):
        ...     total: jax.Array = om.buffer(default=0.0)
        >>> Total()
        Total(total=Buffer(float32[]))
    """
    return field(kind=Buffer, **options)


def check_kind(kind: Any) -> None:
    if kind is not None and not is_kind(kind):
        raise BadTypeError(f"kind={kind!r} is not a kind. Pass a subclass of om.Kind: om.Buffer.")


@pickled_as("FieldDescriptor")
class FieldDescriptor:
    """Routes each read through the current scope."""

    __slots__ = ("declared", "name")

    def __init__(self, declared: dataclasses.Field[Any]):
        self.name = declared.name
        self.declared = declared

    def __get__(self, module: Node | None, cls: type | None = None) -> Any:
        if module is None:
            default = self.declared.default
            return self if default is dataclasses.MISSING else default
        scope = local.scope
        try:
            fields = module._objmod_values if scope is None else scope.read(module)
            value = fields[self.name]
        except KeyError:
            return self.set_default(module)
        if type(value) in _NOTEWORTHY:
            if type(value) is Hidden:
                value.fail()
            if shifts.followers or MARKS in fields:
                shifts.lend(module, fields, self.name)
        if scope is None:
            if read_listeners:
                note_unscoped_read(module)
            if (trace := current_trace()) is not EAGER:
                return stale.read(module, self.name, trace)
        return value

    def __set__(self, module: Node, value: Any) -> None:
        assign(module, self.name, value)

    def __delete__(self, module: Node) -> None:
        raise FieldError(f"{label(module, self.name)} cannot be deleted. Assign None to it.")

    def set_default(self, module: Node) -> Any:
        """Defaults are set late, so that they never decide the dtype of what `__init__` assigns."""
        if self.declared.default is not dataclasses.MISSING:
            self.__set__(module, self.declared.default)
        elif self.declared.default_factory is not dataclasses.MISSING:
            self.__set__(module, self.declared.default_factory())
        else:
            raise FieldError(
                f"{label(module, self.name)} is not set.\n"
                f"Add `self.{self.name} = ...` to __init__, or give the field a default."
            )
        return self.__get__(module)


def set_attribute(module: Node, name: str, value: Any) -> None:
    """`Module.__setattr__`."""
    if (
        type(value) in ATOMS
        and name in module._objmod_takes_atoms
        and name not in module._objmod_settings
        and local.scope is None
        and current_trace() is EAGER
        and not (stale.watched and (id(module), name) in stale.watched)
        and MARKS not in (fields := module._objmod_values)
        and type(fields.get(name)) in ATOMS
    ):
        fields[name] = value  # a shortcut, since a mode may be set before each jitted call
    elif name in module._objmod_fields:
        assign(module, name, value)
    elif hasattr(getattr(type(module), name, None), "__set__"):
        object.__setattr__(module, name, value)
    else:
        raise _undeclared(module, name, value)


def assign(module: Node, name: str, value: Any) -> None:
    fields = writable_fields(module, name)
    old = fields.get(name)
    if MARKS not in fields and (type(old) in array_types or type(old) in _SIMPLE):
        write_all([(module, name, _prepare(module, fields, name, value))])  # nothing can shift
    else:
        _assign_with_marks(module, fields, name, value)
    if isinstance(value, Node) and type(old) in array_types:
        shifts.note_tie(module, name, old, value)
    if name in module._objmod_settings or constructing.modules:
        note_assignment(module, name)
        if type(value) in (list, dict) and id(module) in constructing.modules:
            constructing.sources.setdefault(id(module), {})[name] = value, copy.copy(value)


def _assign_with_marks(module: Node, fields: Fields, name: str, value: Any) -> None:
    if local.scope is None:
        catch_up(module)
    marks = fields.get(MARKS, NO_MARKS)
    places = marks.places and {path for path in marks.places if path.partition(".")[0] == name}
    # In places a module may hold labels or axes, and those can be anything.
    if places and not all(map(is_array, leaves_of(value))):
        write_all([(module, name, value)])
        return
    old, new = fields.get(name), _prepare(module, fields, name, value)
    writes, moves = [(module, name, new)], {}
    is_array_over_array = type(old) in array_types and type(new) in array_types
    if places:
        writes.append((module, MARKS, dataclasses.replace(marks, places=marks.places - places)))
    elif not is_array_over_array and shifts.may_shift(module, fields, name):
        more, moves = shifts.shift(module, name, old, new, fields_of)
        writes += more
    write_all(writes)
    if moves and local.scope is None:
        shifts.tell_followers(module, name, moves)


def _prepare(module: Node, fields: Fields, name: str, value: Any) -> Any:
    """`value` as the field will hold it."""
    rule = module._objmod_rules[name]
    if rule.converter is not None:
        if rule.converts_last and id(module) in constructing.modules:
            return value
        if not constructing.is_carried(module, name, value):
            value = rule.converter(value)
    if name in module._objmod_opaque:
        return value
    if type(value) in array_types:
        return storable(value)
    if isinstance(value, Node):
        return value
    path = label(module, name)
    has_kind = rule.has_kind or fields.get(MARKS, NO_MARKS).kind is not None
    if has_kind and isinstance(value, numbers.Complex | np.bool_):
        return number_as_array(value, fields.get(name), path)
    if type(value) not in _SIMPLE:
        refuse_unstorable(value, path)
    if rule.is_unlike(value):
        value = _numbers_over_arrays(value, fields.get(name), path)
        if id(module) not in constructing.modules:  # `__post_init__` may yet convert a number
            untrained.refuse_numbers(module, name, value)
    if type(value) in _SIMPLE:
        return value
    return map_leaves(lambda x: storable(x) if is_array(x) else untrained.checked(x, path), value)


def _numbers_over_arrays(value: Any, old: Any, path: str) -> Any:
    """`value`, with an array for each number that takes the place of one in `old`."""
    if is_number(value):
        return number_as_array(value, old, path) if is_array(old) else value
    olds = dict(keyed_children(*opened)) if (opened := open_container(old)) else {}
    return map_children(lambda k, x: _numbers_over_arrays(x, olds.get(k), join(path, k)), value)


def number_as_array(number: Any, current: Any, path: str) -> Any:
    """`number` in the dtype of the array that it replaces, if that can hold it."""
    if not is_array(current):
        return storable(jnp.asarray(number))
    dtype = current.dtype
    if isinstance(number, complex | np.complexfloating):
        fits = jnp.issubdtype(dtype, jnp.complexfloating)
    elif jnp.issubdtype(dtype, jnp.integer):
        fits = jnp.iinfo(dtype).min <= number <= jnp.iinfo(dtype).max and number == int(number)
    else:
        fits = jnp.issubdtype(dtype, jnp.inexact) or (dtype == jnp.bool_ and number in (0, 1))
    if not fits or overflows(number, dtype):
        raise BadValueError(
            f"{path} has dtype {dtype}, which cannot hold {number!r}.\n"
            f"To change the dtype, assign an array: jnp.asarray({number!r})."
        )
    return jnp.asarray(number, dtype)


def _undeclared(module: Node, name: str, value: Any) -> FieldError:
    cls = type(module).__name__
    annotation = "jax.Array" if is_array(value) else type(value).__name__
    similar = difflib.get_close_matches(name, module._objmod_fields, n=1)
    return FieldError(
        f"{cls} has no field {name!r}."
        + (f" Did you mean {similar[0]!r}?" if similar else "")
        + f"\nTo declare it, add this line to class {cls}:\n    {name}: {annotation}"
    )
