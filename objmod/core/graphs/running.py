"""Which modules are running. While JAX traces, each one names the operations that it makes."""

import threading
import weakref
from collections.abc import Callable
from typing import Any, NamedTuple

import jax

from objmod.core.base.node import Node, open_fields
from objmod.core.graphs.graph import flatten_unchecked
from objmod.core.scopes.scope import Scope, local
from objmod.core.scopes.tokens import watch_notes
from objmod.core.trees.tree import leaves_with_paths


def source_of(module: Node) -> Node:
    """The user's own module, if `module` stands in for one."""
    while (original := module._objmod_home.original) and (found := original()) is not None:
        module = found
    return module


def stand_for(copy: Any, original: Any) -> None:
    """Make a watch take the modules of a short-lived `copy` for those of `original`."""
    if watch_notes():
        adopt_sources(flatten_unchecked(copy).modules, flatten_unchecked(original).modules)


def adopt_sources(copies: list[Node], sources: list[Node]) -> None:
    for copy, source in zip(copies, sources, strict=True):
        home = copy._objmod_home._replace(original=weakref.ref(source))
        object.__setattr__(copy, "_objmod_home", home)


class _Call(NamedTuple):
    module: Node
    scope: Scope | None
    children: dict[int, str]  # their paths, once one is needed


class _Running(threading.local):
    call: _Call | None = None


_running = _Running()


def run_named(method: Any, call: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    """The hook on each traced call."""
    module, caller = method.__self__, _running.call
    try:
        if not isinstance(module, Node) or (caller is not None and caller.module is module):
            return call(*args, **kwargs)
        _running.call = _Call(module, local.scope, {})
        with jax.named_scope(_name(method, caller)):
            return call(*args, **kwargs)
    except Exception as error:
        # Under objmod's transforms, `explain` reads this frame and then drops it.
        if local.scope is None and error.__traceback__ is not None:
            error.__traceback__ = error.__traceback__.tb_next
        raise
    finally:
        _running.call = caller


def _name(method: Any, caller: _Call | None) -> str:
    """Such as `layers.0(Linear)`, or `Embedding.attend` if the path is not known."""
    name, path = type(method.__self__).__name__, caller and _path_from(caller, method.__self__)
    name = f"{path}({name})" if path else name
    function = getattr(method.__func__, "__name__", "__call__")
    return name if function == "__call__" else f"{name}.{function}"


def _path_from(caller: _Call, module: Node) -> str | None:
    scope = local.scope
    while scope is not None and scope is not caller.scope:
        if scope.is_staging and id(caller.module) not in scope.touched:
            return None  # the trace does not depend on the caller, and may serve a sibling too
        scope = scope.parent
    if not caller.children:  # from its own dict, since a read through the scope counts as a use
        for name, value in open_fields(caller.module, caller.module._objmod_values).items():
            for path, leaf in leaves_with_paths(value, name):
                if isinstance(leaf, Node):
                    caller.children.setdefault(id(source_of(leaf)), path)
    return caller.children.get(id(source_of(module)))
