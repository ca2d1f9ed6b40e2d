"""What objmod knows of the layers of Equinox and Flax NNX, which are containers to it."""

import sys
from typing import Any

import equinox as eqx
import jax.tree_util as jtu

from objmod.core.trees.tree import (
    Branch,
    Leaves,
    Skeleton,
    copy_containers,
    join,
    keyed_children,
    map_children,
    skeleton_leaves,
)


def _nnx() -> Any:
    return sys.modules.get("flax.nnx")  # if nobody has imported it, no value is of its classes


def class_of(skeleton: Skeleton) -> Any:
    """The class of a registered pytree, or else `None`."""
    is_registered = type(skeleton) is Branch and skeleton.form.tag is jtu.PyTreeDef
    node = skeleton.form.detail.node_data() if is_registered else None
    return node and node[0]


def untrained_by_nnx(skeleton: Skeleton, path: str) -> set[str]:
    """The paths of the leaves that are in an NNX layer or variable, but in no `nnx.Param`."""
    found: set[str] = set()
    pending = [(skeleton, path)] if (nnx := _nnx()) else []
    for part, at in pending:
        cls = class_of(part) or object
        if issubclass(cls, nnx.Param):
            found -= {leaf for leaf, _ in skeleton_leaves(part, at)}
        elif type(part) is Branch:
            if issubclass(cls, (nnx.Module, nnx.Variable)):
                found |= {leaf for leaf, _ in skeleton_leaves(part, at)}
            pending += [(x, join(at, key)) for key, x in keyed_children(part.form, part.children)]
    return found


def with_mode(tree: Any, training: bool) -> Any:
    """`tree` with its layers switched; the same object if none needs it."""
    is_equinox = isinstance(tree, eqx.Module)
    if (nnx := _nnx()) and isinstance(tree, nnx.Module):
        copy = copy_containers(tree)
        (copy.train if training else copy.eval)()
        tree = tree if Leaves().add(copy) == Leaves().add(tree) else copy

    def switch(key: Any, child: Any) -> Any:
        return not training if is_equinox and key == "inference" else with_mode(child, training)

    return map_children(switch, tree)
