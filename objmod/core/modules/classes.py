"""How a subclass of `Module` becomes a dataclass, and stays one.

cloudpickle sends a script's class by value: it makes an empty subclass of the same bases, and then
sets each attribute on it. So all that is put on a class here must pickle, and may be set again.
"""

import abc
import dataclasses
import functools
import types
from collections.abc import Callable
from typing import Any, NamedTuple

from objmod.core.base.errors import BadTypeError
from objmod.core.base.pickling import pickled_as
from objmod.core.modules import declarations
from objmod.core.modules.declarations import (
    OPAQUE,
    UNEVALUATED,
    get_annotations,
    is_abstract_variable,
)
from objmod.core.modules.fields import FieldDescriptor
from objmod.core.scopes.settings import constructing


@pickled_as("Params")
class _Params(types.SimpleNamespace):
    """A module's `__dataclass_params__`. Any other sort comes from a second `@dataclass`."""


@pickled_as("Constructor")
class _Constructor(NamedTuple):
    """A new object for each class, since cloudpickle omits what a class shares with its base."""

    is_generated: bool
    is_inherited: bool


def make_dataclass(cls: type[Any], kw_only: bool, init: bool) -> None:
    annotated = get_annotations(cls, **UNEVALUATED)
    for base in cls.__mro__:
        for name, value in vars(base).items():
            if isinstance(value, functools.cached_property):
                raise BadTypeError(
                    f"{cls.__name__}.{name} is a cached_property, which would keep a tracer or a "
                    "stale value.\nUse @property, or declare a field and set it in __init__."
                )
    abstract = {n for n, x in annotated.items() if n not in vars(cls) and is_abstract_variable(x)}
    for name in annotated.keys() - vars(cls).keys():
        if name in abstract:
            setattr(cls, name, property(_left_to_subclass))
        elif isinstance(getattr(cls, name, None), property | FieldDescriptor):
            setattr(cls, name, dataclasses.field())  # or that would be taken for its default
    if abstract:
        cls.__annotations__ = annotated = {n: x for n, x in annotated.items() if n not in abstract}
    if "__post_init__" in vars(cls):
        cls.__post_init__ = _noting_call(cls.__post_init__)
    generate_init = init and not _has_handwritten_init(cls)
    docstring, cls.__doc__ = cls.__doc__, cls.__name__  # or `dataclass` would write one
    dataclasses.dataclass(cls, init=generate_init, eq=False, repr=False, kw_only=kw_only)
    cls.__doc__ = docstring
    params = cls.__dataclass_params__
    cls.__dataclass_params__ = _Params(**{name: getattr(params, name) for name in params.__slots__})
    cls._objmod_constructor = _Constructor(generate_init, "__init__" not in vars(cls))
    _install_fields(cls, annotated)


@pickled_as("left_to_subclass")
@abc.abstractmethod
def _left_to_subclass(module: Any) -> Any:
    raise AttributeError


def _install_fields(cls: type[Any], annotated: dict[str, Any]) -> None:
    declared = {declaration.name: declaration for declaration in dataclasses.fields(cls)}
    rules, for_numbers = {}, set()
    for name, declaration in declared.items():
        if name not in annotated and name in vars(cls):
            raise BadTypeError(
                f"{cls.__name__}.{name} hides a field of a base class.\nTo change its default, "
                f"annotate it (`{name}: ... = value`); otherwise give it another name."
            )
        setattr(cls, name, FieldDescriptor(declaration))
        *_, owner = (
            base
            for base in cls.__mro__
            if vars(base).get("__dataclass_fields__", {}).get(name) is declaration
        )
        rules[name] = declarations.rule_for(declaration, owner)
        if declarations.is_for_numbers(declaration, owner):
            for_numbers.add(name)
    cls._objmod_for_numbers = frozenset(for_numbers)
    cls._objmod_rules = rules
    cls._objmod_kinds = {n: kind for n, e in declared.items() if (kind := declarations.kind_of(e))}
    cls._objmod_kindless = frozenset(n for n, r in rules.items() if not (r.has_kind or r.converter))
    cls._objmod_takes_atoms = frozenset(
        n for n in cls._objmod_kindless if not rules[n].is_unlike(0)
    )
    cls._objmod_opaque = frozenset(n for n, e in declared.items() if e.metadata.get(OPAQUE))
    cls._objmod_fields = declared


def has_generated_init(cls: type) -> bool:
    if constructor := vars(cls).get("_objmod_constructor"):
        return constructor.is_generated
    return getattr(vars(cls).get("__dataclass_params__"), "init", False)


def _has_handwritten_init(cls: type) -> bool:
    for base in cls.__mro__[:-1]:
        # `typing` gives each protocol an `__init__` that only passes the call on.
        if "__init__" in vars(base) and getattr(base.__init__, "__module__", "") != "typing":
            return not has_generated_init(base)
    return False


def _noting_call(post_init: Callable[..., None]) -> Callable[..., None]:
    @functools.wraps(post_init)
    def noted(self: Any, *args: Any, **kwargs: Any) -> None:
        note_post_init(self)
        vars(noted)["__wrapped__"](self, *args, **kwargs)  # which a reloader may have replaced

    return noted


@pickled_as("note_post_init")
def note_post_init(module: Any) -> None:
    """Apart from `noted`, which cloudpickle copies along with the globals that it names."""
    if id(module) in constructing.modules:
        constructing.modules[id(module)] = True


def before_setting(cls: type[Any], name: str, value: Any) -> None:
    """Refuse a class attribute that would break `cls`, and mend one that comes from a pickle."""
    if "_objmod_fields" not in vars(cls):
        return
    was_field, is_field = (type(x) is FieldDescriptor for x in (vars(cls).get(name), value))
    if was_field and not is_field:
        raise BadTypeError(
            f"{cls.__name__}.{name} is a field, and cannot be set or deleted on the class.\n"
            f"Assign it on an instance, or give a subclass a new default: `{name}: ... = value`."
        )
    if name == "__dataclass_params__" and type(value) is not _Params:
        raise BadTypeError(f"{cls.__name__} is already a dataclass. Remove the decorator.")
    if name == "__dataclass_fields__":  # a pickle has its own copy of the sentinel
        for declaration in (value or {}).values():
            for option in ("default", "default_factory", "kw_only"):
                if type(getattr(declaration, option)) is type(dataclasses.MISSING):
                    setattr(declaration, option, dataclasses.MISSING)
    if name == "_objmod_constructor" and value.is_inherited and "__init__" in vars(cls):
        del cls.__init__  # generated while the base that has the real one was still empty
