"""A jitted callable, taken apart: its arrays and modules count as one more argument."""

import functools
from collections.abc import Hashable
from types import FunctionType, MethodType
from typing import Any

from objmod.core.base.node import Node
from objmod.core.closures.authors import is_trusted
from objmod.core.closures.callables import layers_of
from objmod.core.closures.fingerprints import SHALLOW, Identity, fingerprint
from objmod.core.closures.links import is_data
from objmod.core.graphs.graph import Flat, flatten_unchecked
from objmod.core.trees.tree import Branch, Leaves, Skeleton, build, identical


class Callee:
    def __init__(self, fn: Any, options: dict[str, Any]):
        self.fn, self.options = fn, options
        self.name = getattr(fn, "__name__", type(fn).__name__)
        self.leaves = Leaves()
        # What the function itself closes over is checked by the guards of its entries.
        self.skeleton = self.leaves.add(fn, SHALLOW)
        self.held = self.leaves.arrays, self.leaves.modules
        self.key: Hashable = self.skeleton, fingerprint(options)  # equal for callables built alike
        parts = (fn.__func__, fn.__self__) if isinstance(fn, MethodType) else (fn,)
        self.identity_key: Hashable = self.key, *map(Identity, parts)
        can_change = _has_containers(self.skeleton)
        self.is_edited = (
            functools.partial(_is_edited, fn, self.skeleton, self.leaves) if can_change else None
        )

    def call(self, held: Any, args: Any, kwargs: Any) -> Any:
        arrays, modules = held
        fn = build(self.skeleton, iter(arrays), iter(modules), iter(self.leaves.statics))
        return fn(*args, **kwargs)

    def flatten(self, args: Any, kwargs: Any) -> Flat:
        """This does not look for escaped tracers."""
        return flatten_unchecked((self.held, args, kwargs))

    @property
    def owner(self) -> Any:
        """The function or class whose wrappers may share their traces."""
        for layer in layers_of(self.fn):
            if isinstance(layer, Node):
                return type(layer)
            if type(layer) is FunctionType and not is_trusted(layer):
                return layer
        return type(self.fn)


def _has_containers(skeleton: Skeleton) -> bool:
    """Whether a callable holds a list or a dict, as a partial may, that is not a data set."""
    if type(skeleton) is not Branch or is_data(skeleton.children):
        return False
    form, children, _ = skeleton
    return form.tag is list or form.is_dict or any(map(_has_containers, children))


def _is_edited(fn: Any, skeleton: Skeleton, leaves: Leaves) -> bool:
    now = Leaves()
    is_alike = now.add(fn, SHALLOW) == skeleton
    return not (is_alike and identical(now.arrays + now.modules, leaves.arrays + leaves.modules))
