"""The callable that a transform returns, and how errors leave it."""

import functools
import sys
from collections.abc import Callable
from types import MethodType
from typing import Any, Self

import jax.tree_util as jtu

from objmod.core.base.errors import BadTypeError
from objmod.core.base.pickling import is_pickled_by_value, picklable, pickled_as
from objmod.core.closures.fingerprints import Keyed, keyed
from objmod.lifting.tracebacks import explain


@pickled_as("Transformed")
class Transformed:
    """Calls `run(fn, args, kwargs, **options)`.

    It is a pytree around `fn`, so a module that stores it shows the arrays that `fn` holds.
    """

    _objmod_parts = "_fn", "_options"

    def __init__(self, run: Callable[..., Any], fn: Any, options: dict[str, Any]):
        functools.update_wrapper(self, fn, updated=())  # pyright: ignore[reportArgumentType]
        self._run = run
        self._fn = fn
        self._options = options

    def __init_subclass__(cls) -> None:
        super().__init_subclass__()
        _register(cls)

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        try:
            return self._run(self._fn, args, kwargs, **self._options)
        except Exception as error:
            explain(error, functools.partial(self, *args, **kwargs))
            raise

    def __get__(self, instance: Any, owner: type | None = None) -> Self | MethodType:
        return self if instance is None else MethodType(self, instance)

    def __reduce__(self) -> Any:
        name = getattr(self, "__qualname__", "")
        is_named = getattr(sys.modules.get(self.__module__), name, None) is self
        if is_named and not is_pickled_by_value(self.__module__):
            return name  # as a decorator it replaced its function, which pickle could not find
        return type(self), (self._run, picklable(self._fn), self._options)

    def __repr__(self) -> str:
        return f"filter{self._run.__name__}({self._fn!r})"


def _register(cls: type[Transformed]) -> None:
    def flatten(wrapper: Transformed) -> Any:
        settings = wrapper._run, wrapper._options
        return [(jtu.DictKey(""), wrapper._fn)], keyed(settings)

    def unflatten(settings: Keyed, children: Any) -> Transformed:
        run, options = settings.value
        return cls(run, children[0], options)

    jtu.register_pytree_with_keys(cls, flatten, unflatten)


_register(Transformed)


def wrap(
    run: Callable[..., Any], fn: Any, cls: type[Transformed] = Transformed, /, **options: Any
) -> Any:
    """`fn` transformed or, if there is no `fn` yet, a decorator that will do it."""
    if fn is None:
        return lambda fn: wrap(run, fn, cls, **options)
    if not callable(fn):
        raise BadTypeError(
            f"om.filter{run.__name__} takes a function or a callable module first, not "
            f"{type(fn).__name__}.\nAs a decorator, give it its options by keyword."
        )
    return cls(run, fn, options)
