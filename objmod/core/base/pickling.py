"""The names that pickles hold.

A pickle names each class and function by its module. So that files can move, a public name says
that it lives in its package, such as `objmod.nn`, and any other name that a pickle may hold says
that it lives in `objmod.internal`. A name that was once in a pickle keeps its meaning and its
arguments for good.
"""

import contextlib
import functools
import pkgutil
import sys
import traceback
from collections.abc import Callable
from types import FunctionType, ModuleType
from typing import Any, TypeVar

T = TypeVar("T")

_MOST_DECORATORS = 8

internal_names: dict[str, Any] = {}
# Each takes a class and what a pickle stored for one of its instances, and brings that up to date.
migrations: list[Callable[[type, Any], Any]] = []


def _move(value: Any, package: str, name: str) -> None:
    """Methods move with their class, since a pickled tree structure may name one."""
    prefix = f"{value.__qualname__}."
    for member in vars(value).values() if isinstance(value, type) else ():
        if isinstance(member, FunctionType) and member.__qualname__.startswith(prefix):
            _move(member, package, f"{name}.{member.__name__}")
    value.__module__, value.__qualname__ = package, name


def publish(package_name: str) -> None:
    """Make each name in a package's `__all__` say that it lives in that package."""
    package = sys.modules[package_name]
    for name in package.__all__:
        if not isinstance(value := getattr(package, name), ModuleType):
            _move(value, package_name, name)


def pickled_as(name: str) -> Callable[[T], T]:
    """Decorates a class or function that is not public, but that a pickle may name."""

    def decorate(value: T) -> T:
        _move(value, "objmod.internal", name)
        internal_names[name] = value
        return value

    return decorate


def migrated(cls: type, stored: Any) -> Any:
    for migrate in migrations:
        stored = migrate(cls, stored)
    return stored


def is_pickled_by_value(module_name: Any) -> bool:
    """Whether cloudpickle is now storing a script's code, for a process that lacks its names."""
    frames = traceback.walk_stack(sys._getframe()) if module_name == "__main__" else ()
    return any("cloudpickle" in str(f.f_globals.get("__name__")).split(".") for f, _ in frames)


class Recipe:
    """Stands for `source` in a pickle, and is loaded as `make(*arguments)`."""

    def __init__(self, source: Any, make: Callable[..., Any], *arguments: Any):
        self.source = source  # keeps it alive, so that its id can serve as a key
        self.reduced = make, arguments

    def __reduce__(self) -> Any:
        return self.reduced

    def __call__(self) -> None:
        """Never called. A recipe may stand for a partial's function, which must be callable."""


@pickled_as("named_function")
def _named_function(name: str, depth: int) -> Any:
    return functools.reduce(getattr, ["__wrapped__"] * depth, pkgutil.resolve_name(name))


def picklable(value: Any) -> Any:
    """`value`, or a recipe for a decorated function such as `jax.nn.relu`, which pickle refuses."""
    name = f"{getattr(value, '__module__', '')}:{getattr(value, '__qualname__', '')}"
    with contextlib.suppress(ValueError, ImportError, AttributeError):
        for depth in range(_MOST_DECORATORS if callable(value) else 0):
            if _named_function(name, depth) is value:
                is_plain = depth == 0 and isinstance(value, FunctionType | type)
                as_it_is = is_plain or is_pickled_by_value(value.__module__)
                return value if as_it_is else Recipe(value, _named_function, name, depth)
    return value
