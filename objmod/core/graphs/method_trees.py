"""Bound methods as JAX pytrees, whose one child is the module.

A library that rebuilds such a tree has a copy of the module, and would drop whatever a call wrote
to it. So a call of the copy must write nothing.
"""

import dataclasses
import weakref
from collections.abc import Iterable
from typing import Any

import jax.tree_util as jtu

from objmod.core.base.errors import MutationError
from objmod.core.base.node import Node, label
from objmod.core.base.pickling import picklable, pickled_as
from objmod.core.closures.fingerprints import Keyed
from objmod.core.graphs.graph import Flat, flatten_unchecked
from objmod.core.graphs.outlines import first_difference
from objmod.core.graphs.running import run_named
from objmod.core.trees.methods import NO_MODULE, Method, tracing_hooks


@pickled_as("ReadOnly")
@dataclasses.dataclass(frozen=True)
class _ReadOnly:
    """Calls a function on a module that it must leave as it is."""

    __wrapped__: Any

    def __call__(self, module: Node, /, *args: Any, **kwargs: Any) -> Any:
        before = flatten_unchecked(module)
        scratch = before.rebuild(before.arrays)  # so that a refused call changes nothing
        result = self.__wrapped__(scratch, *args, **kwargs)
        if written := _first_write(before, flatten_unchecked(scratch)):
            name = label(module, getattr(self.__wrapped__, "__name__", "method"))
            raise MutationError(
                f"{written} was written by a copy of {name} that JAX or another library made, "
                "which would lose the update.\nUse the matching objmod transform (om.filter_jit, "
                "om.filter_scan, ...), or hand other libraries om.pure(module.method)."
            )
        return result


def _first_write(before: Flat, after: Flat) -> str | None:
    if before.graph != after.graph:
        difference = first_difference(before, after)
        return label(before.modules[0], difference.path) if difference else "A container"
    triples = zip(before.slots, before.arrays, after.arrays, strict=True)
    return next((label(s.module, s.field) for s, old, new in triples if old is not new), None)


@pickled_as("Binding")
class _Binding(Keyed):
    """A method's function as the key, and a weak reference to the module that it was bound to."""

    def __reduce__(self) -> Any:
        return _Binding, (picklable(self.key), None)


def _flatten(method: Method) -> tuple[list[tuple[Any, Any]], Keyed]:
    module = None if method.__self__ is NO_MODULE else method.__self__
    is_original = method.guarded is None and isinstance(module, Node)
    original = weakref.ref(module) if is_original else None
    return [(jtu.GetAttrKey("__self__"), module)], _Binding(method.__func__, original)


def _unflatten(meta: Keyed, children: Iterable[Any]) -> Method:
    (module,) = children
    is_original = meta.value is not None and meta.value() is module  # kept whole by an `is_leaf`
    return Method(meta.key, module, None if is_original else _ReadOnly(meta.key))


def register() -> None:
    jtu.register_pytree_with_keys(Method, _flatten, _unflatten)
    tracing_hooks.append(run_named)
