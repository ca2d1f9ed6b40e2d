"""Which modules are running. While JAX traces, each one names the operations that it makes."""

import threading
from collections.abc import Callable
from typing import Any, NamedTuple

import jax

from objmod.core.node import Node, open_fields
from objmod.core.scope import Scope, local
from objmod.core.tree import leaves_with_paths


def source_of(module: Node) -> Node:
    """The user's own module, if `module` stands in for one."""
    while (original := module._objmod_home.original) and (found := original()) is not None:
        module = found
    return module


class _Call(NamedTuple):
    module: Node
    scope: Scope | None
    children: dict[int, str]  # their paths, once one is needed


class _Running(threading.local):
    call: _Call | None = None


_running = _Running()


def run_named(method: Any, call: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    """The hook on each traced call. A name reads `layers.0(Linear)`, or `Embedding.attend`."""
    __tracebackhide__ = True
    module, caller = method.__self__, _running.call
    if not isinstance(module, Node) or (caller is not None and caller.module is module):
        return call(*args, **kwargs)
    name, path = type(module).__name__, caller and _path_from(caller, module)
    name = f"{path}({name})" if path else name
    if (function := getattr(method.__func__, "__name__", "__call__")) != "__call__":
        name = f"{name}.{function}"
    try:
        _running.call = _Call(module, local.scope, {})
        with jax.named_scope(name):
            return call(*args, **kwargs)
    finally:
        _running.call = caller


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
