"""Switching between training and evaluation."""

from typing import Any

import equinox as eqx

from objmod.core.graph import flatten
from objmod.core.node import Node
from objmod.core.scope import fields_of, write_all
from objmod.core.tree import array_types, close_container, open_container


def set_training(root: Node, training: bool) -> None:
    writes = []
    for module in flatten(root).modules:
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
    opened = open_container(tree)
    if opened is None:
        return tree
    form, children = opened
    new = [_with_inference(child, inference) for child in children]
    if isinstance(tree, eqx.Module) and "inference" in form[2]:
        new[form[2].index("inference")] = inference
    unchanged = all(a is b for a, b in zip(new, children, strict=True))
    return tree if unchanged else close_container(form, new)
