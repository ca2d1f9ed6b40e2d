"""The `Module` base class, and how its subclasses become dataclasses and pytrees."""

import abc
import dataclasses
import functools
import inspect
import threading
from collections.abc import Callable
from typing import TYPE_CHECKING, Any, NoReturn, Self, dataclass_transform

from objmod.core import copying, display, method_trees, pytree
from objmod.core.errors import BadTypeError
from objmod.core.fields import KIND, OPAQUE, FieldDescriptor, buffer, field, set_attribute
from objmod.core.methods import adopt_methods, as_attribute
from objmod.core.modes import set_training
from objmod.core.node import MARKS, Node, blank
from objmod.core.scope import fields_of, here


class _Constructing(threading.local):
    def __init__(self) -> None:
        self.awaiting_post_init: set[int] = set()


_constructing = _Constructing()


class _ModuleMeta(abc.ABCMeta):
    if not TYPE_CHECKING:  # type checkers would take this signature for every constructor's

        def __call__(cls, /, *args: Any, **kwargs: Any) -> Any:
            module = cls.__new__(cls, *args, **kwargs)
            _initialize(module, args, kwargs)
            return module

        def __setattr__(cls, name: str, value: Any) -> None:
            if name == "__dataclass_params__" and "_objmod_fields" in vars(cls):
                raise BadTypeError(f"{cls.__name__} is already a dataclass. Remove the decorator.")
            super().__setattr__(name, as_attribute(name, value))

    @property
    def __signature__(cls) -> inspect.Signature:
        signature = inspect.signature(cls.__init__)
        return signature.replace(parameters=list(signature.parameters.values())[1:])


@dataclass_transform(eq_default=False, field_specifiers=(field, buffer, dataclasses.field))
class Module(Node, metaclass=_ModuleMeta):
    """A mutable dataclass that is also a pytree. Subclass it and declare its fields.

    Fields hold arrays, modules, static Python values, and containers of those. Modules are
    compared by identity, and one module held in two places is shared.

    Example:
        >>> class Counter(om.Module):
        ...     weight: jax.Array
        ...     calls: jax.Array = om.buffer(default=0)
        ...     def __call__(self, x):
        ...         self.calls += 1
        ...         return self.weight * x
        >>> counter = Counter(jnp.array(2.0))
        >>> print(om.filter_jit(counter)(3.0), counter.calls)
        6.0 1
    """

    def __init_subclass__(cls, *, kw_only: bool = False, **options: Any):
        super().__init_subclass__(**options)
        _make_dataclass(cls, kw_only)
        adopt_methods(cls)
        pytree.register(cls)

    def __post_init__(self, *init_vars: Any) -> None:
        """Runs once after `__init__`. An override may call `super().__post_init__()`."""
        if following := getattr(super(), "__post_init__", None):
            following(*init_vars)

    if not TYPE_CHECKING:  # with these in sight, type checkers would accept a misspelt field

        def __new__(cls, /, *args: Any, **kwargs: Any) -> Self:
            return blank(cls, here())

        __setattr__ = set_attribute

        @property
        def __dict__(self) -> dict[str, Any]:
            return fields_of(
                self
            )  # through the scope, or a trace of `vars(m)` would keep old weights

    def __hash__(self) -> NoReturn:
        raise TypeError(
            f"{type(self).__name__} is mutable and so unhashable: JAX caches traces by hash, and "
            "would run old weights.\nUse om.filter_jit, om.filter_scan, om.filter_cond or another "
            "om.filter_*, or pass om.pure(module). For a dict key or a set, use id(module)."
        )

    def __repr__(self) -> str:
        return display.render(self)

    def __treescope_repr__(self, path: str | None, subtree_renderer: Any) -> Any:
        return display.render_treescope(self, path, subtree_renderer)

    def __reduce__(self) -> Any:
        return copying.reduce(self)

    def __copy__(self) -> Any:
        return copying.shallow_copy(self)

    def __deepcopy__(self, memo: dict[int, Any]) -> Any:
        return copying.deep_copy(self, memo)

    def train(self) -> Self:
        """Set `training` on this module and all below it, and clear Equinox's `inference`."""
        set_training(self, True)
        return self

    def eval(self) -> Self:
        """Clear `training` on this module and all below it, and set Equinox's `inference`."""
        set_training(self, False)
        return self


pytree.register(Module)
method_trees.register()


def _make_dataclass(cls: type[Any], kw_only: bool) -> None:
    annotated = inspect.get_annotations(cls)
    for base in cls.__mro__:
        for name, value in vars(base).items():
            if isinstance(value, functools.cached_property):
                raise BadTypeError(
                    f"{cls.__name__}.{name} is a cached_property, which would keep a tracer or a "
                    "stale value.\nUse @property, or declare a field and set it in __init__."
                )
    for name in annotated.keys() - vars(cls).keys():
        if isinstance(getattr(cls, name, None), property):
            setattr(cls, name, dataclasses.field())  # or the property would be its default
    if "__post_init__" in vars(cls):
        cls.__post_init__ = _noting_call(cls.__post_init__)
    generate_init = not _has_handwritten_init(cls)
    docstring = cls.__doc__
    dataclasses.dataclass(cls, init=generate_init, eq=False, repr=False, kw_only=kw_only)
    cls.__doc__ = docstring
    declared = {declaration.name: declaration for declaration in dataclasses.fields(cls)}
    for name, declaration in declared.items():
        if name not in annotated and name in vars(cls):
            raise BadTypeError(
                f"{cls.__name__}.{name} hides a field of a base class.\nTo change its default, "
                f"annotate it (`{name}: ... = value`); otherwise give it another name."
            )
        setattr(cls, name, FieldDescriptor(declaration))
    cls._objmod_generated_init = generate_init
    cls._objmod_kinds = {n: e.metadata[KIND] for n, e in declared.items() if e.metadata.get(KIND)}
    cls._objmod_kindless = frozenset(declared.keys() - cls._objmod_kinds.keys())
    cls._objmod_opaque = frozenset(n for n, e in declared.items() if e.metadata.get(OPAQUE))
    cls._objmod_fields = declared


def _has_handwritten_init(cls: type) -> bool:
    for base in cls.__mro__[:-1]:
        if "__init__" in vars(base) and base.__module__ != "typing":
            params = vars(base).get("__dataclass_params__")
            return not vars(base).get("_objmod_generated_init", params is not None and params.init)
    return False


def _noting_call(post_init: Callable[..., None]) -> Callable[..., None]:
    @functools.wraps(post_init)
    def noted(self: Module, *args: Any, **kwargs: Any) -> None:
        _constructing.awaiting_post_init.discard(id(self))
        post_init(self, *args, **kwargs)

    return noted


def _initialize(module: Any, args: Any, kwargs: Any) -> None:
    cls, awaiting = type(module), _constructing.awaiting_post_init
    awaiting.add(id(module))
    try:
        module.__init__(*args, **kwargs)
        # A generated `__init__` calls `__post_init__` itself; a hand-written one may not have.
        if id(module) in awaiting and not vars(cls).get("_objmod_generated_init"):
            module.__post_init__()
    finally:
        awaiting.discard(id(module))
    fields = module._objmod_values
    for name in cls._objmod_fields:
        # Reading sets a default or raises; inserting anew puts the fields in declaration order.
        getattr(module, name)
        fields[name] = fields.pop(name)
    if MARKS in fields:
        fields[MARKS] = fields.pop(MARKS)
