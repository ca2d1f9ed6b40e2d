"""The warm path of `filter_jit`: finding the *plan* that serves a repeated call.

Plans are filed under the identities of a call's modules. Any doubt is a `MISS`, and the call takes
the slow path, which checks everything and makes a new plan.
"""

import functools
import gc
import weakref
from collections.abc import Hashable, Sequence
from typing import Any

from objmod.core.node import Node
from objmod.core.static import argument_key
from objmod.core.tree import Leaves, array_types
from objmod.transforms.jit.entry import Call, Entry
from objmod.transforms.jit.planner import Plan, make_plan

_PLANS_PER_KEY = 4
_MOST_KEYS = 1024

plans: dict[Hashable, list[Plan]] = {}


def _forget_plans(phase: str, details: dict[str, int]) -> None:
    # A plan holds the fields of its modules, which would keep a cycle or a replaced child alive.
    if phase == "start" and details["generation"] == 2:
        plans.clear()


gc.callbacks.append(_forget_plans)


def signature(key: list[Any], arguments: Sequence[Any], arrays: list[Any]) -> Hashable:
    """`key` extended by what tells these arguments from others. Bare arrays go to `arrays`."""
    for argument in arguments:
        if type(argument) in array_types:
            arrays.append(argument)
            key += argument.shape, argument.dtype
        elif isinstance(argument, Node):
            key.append(id(argument))
        else:
            leaves = Leaves()
            key.append(leaves.add(argument, argument_key))
            key += map(id, leaves.modules)
            key += [(array.shape, array.dtype) for array in leaves.arrays]
            arrays += leaves.arrays
    return tuple(key)


def remember(key: Hashable, entry: Entry, call: Call, donate: bool, named: list[Any]) -> None:
    """Make a plan for a call that is about to run."""
    if entry.outcome.patched:  # the next call will find another structure
        return
    if len(plans) >= _MOST_KEYS:
        plans.clear()
    # The key holds ids, which mean nothing once their objects have died.
    forget = functools.partial(plans.pop, key)
    held = [weakref.ref(x, forget) if isinstance(x, Node) else x for x in [*call.modules, *named]]
    plan = make_plan(entry, call, donate, named, held)
    plans[key] = [plan, *plans.get(key, ())][:_PLANS_PER_KEY]
