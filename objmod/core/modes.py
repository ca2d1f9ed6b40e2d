"""Switching between training and evaluation."""

from typing import Any

import equinox as eqx

from objmod.core.graph import flatten_unchecked
from objmod.core.node import Node
from objmod.core.scope import fields_of, write_all
from objmod.core.tree import array_types, map_children


def set_training(root: Node, training: bool) -> None:
    writes = []
    for module in flatten_unchecked(root).modules:
        for name, value in fields_of(module).items():
            if name == "training":
                writes.append((module, name, training))
            elif type(value) not in array_types and name not in module._objmod_opaque:
                switched = _with_inference(value, not training)
                if switched is not value:
                    writes.append((module, name, switched))
    write_all(writes)


def _with_inference(tree: Any, inference: bool) -> Any:
    """`tree` with its Equinox layers switched; the same object if none needs it."""
    is_layer = isinstance(tree, eqx.Module)

    def switch(key: Any, child: Any) -> Any:
        return inference if is_layer and key == "inference" else _with_inference(child, inference)

    return map_children(switch, tree)
