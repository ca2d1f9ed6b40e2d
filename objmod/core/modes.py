"""Switching between training and evaluation.

This may run around every jitted call, so it walks the modules itself: `flatten` costs far more.
"""

import operator
from itertools import chain, repeat
from typing import Any

import equinox as eqx

from objmod.core import stale
from objmod.core.jax_internals import EAGER, current_trace
from objmod.core.node import Node, values_of
from objmod.core.scope import fields_of, local, write_all
from objmod.core.static import ATOMS
from objmod.core.tree import array_types, map_children

_is_module = Node.__instancecheck__


def set_training(root: Node, training: bool) -> None:
    is_eager = local.scope is None and current_trace() is EAGER
    read = values_of if is_eager else fields_of
    modules, seen, with_mode, writes = [root], set(), [], []
    for module in modules:  # grows as children are found
        if id(module) in seen:
            continue
        seen.add(id(module))
        for name, value in read(module).items():
            cls = type(value)
            if name == "training":
                with_mode.append(module)
            elif cls in array_types or cls in ATOMS or name in module._objmod_opaque:
                continue
            elif cls is list and all(map(_is_module, value)):
                held = chain.from_iterable(map(dict.values, map(read, value)))
                modules += () if array_types.issuperset(map(type, held)) else value
            elif (switched := _with_inference(value, not training, modules)) is not value:
                writes.append((module, name, switched))
    if writes or not is_eager or stale.watched:
        write_all([*writes, *zip(with_mode, repeat("training"), repeat(training))])
    elif with_mode:  # a shortcut that, like `write_all`, gives Ctrl-C no opening
        list(map(operator.setitem, map(values_of, with_mode), repeat("training"), repeat(training)))


def _with_inference(tree: Any, inference: bool, modules: list[Node]) -> Any:
    """`tree` with its Equinox layers switched, or itself. Its modules are added to `modules`."""
    if isinstance(tree, Node):
        modules.append(tree)
        return tree

    def switch(key: Any, child: Any) -> Any:
        is_flag = key == "inference" and isinstance(tree, eqx.Module)
        return inference if is_flag else _with_inference(child, inference, modules)

    return map_children(switch, tree)
