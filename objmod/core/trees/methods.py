"""Bound methods of modules, and the one hook on their calls.

Python's own bound method cannot be made a pytree, so `module.method` gives a `Method` in its place.
That holds for `__call__`, and for each method whose name is not one of Python's special ones,
but not for `train` and `eval` as `Module` defines them, which must be quick.
"""

import contextlib
import copy
import functools
import threading
from collections.abc import Callable, Iterator
from types import MethodType
from typing import Any, TypeAlias

from objmod.core.base.errors import ObjmodError
from objmod.core.base.node import Node
from objmod.core.base.pickling import pickled_as
from objmod.core.jax_internals.traces import EAGER, current_trace

# Called as `hook(method, call, *args, **kwargs)`; `call(*args, **kwargs)` runs the method.
Hook: TypeAlias = Callable[..., Any]


class _Hooks(threading.local):
    active: tuple[Hook, ...] = ()


_hooks = _Hooks()
tracing_hooks: list[Hook] = []  # on every call that JAX traces; they are closest to the method
NO_MODULE = object()
_NOT_FORWARDED = frozenset(
    {"_target", "guarded", "__call__", "__get__", "__eq__", "__hash__"}
    | {"__reduce__", "__reduce_ex__", "__deepcopy__"}
)


@contextlib.contextmanager
def hooked(hook: Hook) -> Iterator[None]:
    """Send this thread's calls of modules' methods through `hook`, inside any earlier hook."""
    outer = _hooks.active
    try:
        _hooks.active = hook, *outer
        yield
    finally:
        _hooks.active = outer


class _Proxy:
    """Has the attributes of its target, even `__class__`, so that `inspect` takes it for that."""

    __slots__ = ("__weakref__", "_target")
    _target: Any

    def __getattribute__(self, name: str) -> Any:
        if name in _NOT_FORWARDED:
            return object.__getattribute__(self, name)
        return getattr(_target_of(self), name)

    def __setattr__(self, name: str, value: Any) -> None:
        try:
            setattr(self._target, name, value)
        except ValueError as error:  # IPython would go on to write to the proxy's own memory
            raise ObjmodError(f"The {name} of {self._target!r} cannot be replaced.") from error

    def __repr__(self) -> str:
        return repr(self._target)


def _accessors(cls: type, slot: str) -> tuple[Callable[[Any], Any], Callable[[Any, Any], None]]:
    """How to read and write a proxy's own attribute."""
    return vars(cls)[slot].__get__, vars(cls)[slot].__set__


_target_of, _set_target = _accessors(_Proxy, "_target")


@pickled_as("Method")
class Method(_Proxy):
    """A bound method. In another library's copy of one, `guarded` runs in place of `function`."""

    __slots__ = ("guarded",)
    _objmod_parts = "__func__", "__self__"

    def __init__(self, function: Any, module: Any, guarded: Any = None):
        # While JAX has a tree taken apart, `None` may stand for the module, and cannot be bound.
        _set_target(self, MethodType(function, NO_MODULE if module is None else module))
        _set_guarded(self, guarded)

    @property
    def __call__(self) -> Callable[..., Any]:
        # As a property, it adds no frame to an eager call, as between a warning and its caller.
        call, guarded = _target_of(self), _guarded_of(self)
        if guarded is not None:
            call = MethodType(guarded, call.__self__)
        if current_trace() is not EAGER:
            for hook in tracing_hooks:
                call = functools.partial(hook, self, call)
        for hook in _hooks.active:
            call = functools.partial(hook, self, call)
        return call

    def __eq__(self, other: object) -> bool:
        return self._target == (other._target if type(other) is Method else other)

    def __hash__(self) -> int:
        return hash(self._target)

    def __reduce__(self) -> Any:
        if "<" in getattr(self, "__qualname__", ""):  # it may have no name in its class
            return Method, (self.__func__, self.__self__)
        return self._target.__reduce__()

    def __deepcopy__(self, memo: dict[int, Any]) -> "Method":
        return Method(self.__func__, copy.deepcopy(self.__self__, memo))


_guarded_of, _set_guarded = _accessors(Method, "guarded")


@pickled_as("Unbound")
class _Unbound(_Proxy):
    """Stands for a function in a module's class, and binds it as a `Method`."""

    __slots__ = ("_bind", "_place")
    _objmod_parts = ("_target",)

    def __init__(self, function: Any, place: tuple[type, str] | None = None):
        _set_target(self, function)
        _set_place(self, place)  # the class and the name, if the function is a plain base class's
        _set_bind(self, functools.partial(_inherited, *place) if place else function.__get__)

    def __get__(self, module: Any, cls: Any = None) -> Any:
        found = _bind_of(self)(module, cls)
        if type(found) is not MethodType or found.__self__ is not module:
            return found
        method = _new(Method)  # every call comes here, and `__init__` would bind again
        _set_target(method, found)
        _set_guarded(method, None)
        return method

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        return self._target(*args, **kwargs)

    def __reduce__(self) -> Any:  # for cloudpickle, which stores a script's class by value
        return _Unbound, (_target_of(self), _place_of(self))


_place_of, _set_place = _accessors(_Unbound, "_place")
_bind_of, _set_bind = _accessors(_Unbound, "_bind")
_new = object.__new__


def _inherited(owner: type, name: str, module: Any, cls: Any) -> Any:
    """Looked up each time, since a subclass may put another base before the one that has it."""
    return getattr(super(owner, cls if module is None else module), name)


def _is_method(name: str, value: Any) -> bool:
    is_special = name.startswith("__") and name.endswith("__") and name != "__call__"
    binds = hasattr(type(value), "__get__") and not isinstance(value, staticmethod | _Unbound)
    return callable(value) and binds and not is_special and not hasattr(type(value), "__set__")


def _is_abstract(value: Any) -> bool:
    return getattr(value, "__isabstractmethod__", False)


def as_attribute(name: str, value: Any) -> Any:
    """`value` as a module's class should hold it."""
    return _Unbound(value) if _is_method(name, value) else value


def adopt_methods(cls: type[Node]) -> None:
    """Make the methods of `cls` bind as `Method`s, with those of its bases that are not modules."""
    nearest = {name: (base, x) for base in reversed(cls.__mro__) for name, x in vars(base).items()}
    for name, (base, value) in nearest.items():
        if _is_method(name, value) and base is cls:
            setattr(cls, name, _Unbound(value))
        elif _is_method(name, value) and not issubclass(base, Node) and not _is_abstract(value):
            setattr(cls, name, _Unbound(value, (cls, name)))
