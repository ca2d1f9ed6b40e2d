"""The warm path of `filter_jit`.

A *plan* serves repeated calls with the very same modules. It does not walk them. It *sweeps*
live views of their fields and containers into one list, checks the static entries by identity,
and picks out the arrays. JAX's own dispatch checks the arrays' types. Any doubt is a `MISS`,
and the call takes the slow path, which checks everything and makes a new plan.

A container that holds arrays is replaced when it is written, so it cannot be swept by view. Such
a field is *loose*, and is flattened on each call.
"""

import functools
import gc
import weakref
from collections.abc import Callable, Hashable, Sequence
from operator import call as call_object
from operator import iadd, is_, itemgetter, setitem
from typing import Any

import jax

from objmod.core.graph import count_arrays, unflatten
from objmod.core.node import Node
from objmod.core.static import Refused, argument_key, stored_key
from objmod.core.tree import ARRAY, Leaves, array_types, build, is_immutable, open_container
from objmod.transforms.jit.entry import Call, Entry, Unchecked

MISS = object()
_END = (object(),)  # closes each swept container, so that no item can pass for a neighbour's
_PLANS_PER_KEY = 4
_MOST_KEYS = 1024

plans: dict[Hashable, list["Plan"]] = {}


def _forget_plans(phase: str, details: dict[str, int]) -> None:
    # A plan holds the fields of its modules, which would keep a cycle or a replaced child alive.
    if phase == "start" and details["generation"] == 2:
        plans.clear()


gc.callbacks.append(_forget_plans)


def signature(key: list[Any], arguments: Sequence[Any]) -> tuple[Hashable, list[Any]]:
    """`key` extended by what tells these arguments from others, and their bare arrays."""
    arrays = []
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
    return tuple(key), arrays


def _picker(positions: Sequence[int]) -> Callable[[list[Any]], Sequence[Any]]:
    if len(positions) > 1:
        return itemgetter(*positions)
    return itemgetter(slice(positions[0], positions[0] + 1) if positions else slice(0))


def _views(value: Any) -> list[Any] | None:
    """Live views of all that can change inside `value`, or `None` if something has no view."""
    opened = open_container(value)
    if opened is None:
        return []
    if type(value) is dict:
        views = [value.keys(), value.values(), _END]
    elif type(value) is list:
        views = [value, _END]
    elif is_immutable(value):
        views = []
    else:
        return None
    for child in opened[1]:
        if (inner := _views(child)) is None:
            return None
        views += inner
    return views


class Plan:
    def __init__(self, key: Hashable, entry: Entry, call: Call, donate: bool, named: list[Any]):
        modules = call.modules
        nodes = call.arguments.graph.key[1] + call.captured.graph.key[1]
        self._views: list[Any] = [vars(module).values() for module in modules]
        self._loose: list[tuple[int, Any, list[Node]]] = []
        statics: list[int] = []
        # For each array in a module, the position of its field, and whether the field is loose.
        sources: list[tuple[int, bool]] = []
        position = 0
        for module, (_, names, specs) in zip(modules, nodes, strict=True):
            for name, spec in zip(names, specs, strict=True):
                value, count = vars(module)[name], count_arrays(spec)
                views = None if count else [] if name in module._objmod_opaque else _views(value)
                if views is not None:
                    statics.append(position)
                    self._views += views
                elif spec is not ARRAY:
                    leaves = Leaves()
                    self._loose.append((position, leaves.add(value, stored_key), leaves.modules))
                sources += [(position, spec is not ARRAY)] * count
                position += 1
        swept = functools.reduce(iadd, self._views, [])
        self._size = len(swept)
        self._pick_statics = _picker([*statics, *range(position, self._size)])
        self._statics = self._pick_statics(swept)

        # After the sweep come the bare arguments, and then the arrays of the loose fields.
        bare = len(call.arrays) - len(sources)
        later = iter(range(self._size + bare, self._size + len(call.arrays)))
        positions = [*range(self._size, self._size + bare)]
        positions += [next(later) if is_loose else at for at, is_loose in sources]
        self._pick_inputs = _picker([positions[number] for number in entry.inputs])
        self._pick_arrays = _picker(positions) if donate and entry.overwritten else None
        self._jitted = entry.jitted(donate)
        self._plan_writes(entry, modules, [sources[number - bare] for number in entry.updated])

        def forget(_: Any) -> None:
            plans.pop(key, None)

        # The key holds ids, which mean nothing once their objects have died.
        self._named = [value for value in named if not isinstance(value, Node)]
        mortal = [*modules, *[value for value in named if isinstance(value, Node)]]
        self._watched = [weakref.ref(module, forget) for module in mortal]

    def _plan_writes(self, entry: Entry, modules: list[Node], sources: Sequence[Any]) -> None:
        outcome = entry.outcome
        self._graph = outcome.graph
        self._kept = [weakref.ref(modules[number]) for number in outcome.kept]
        self._returns_array = outcome.graph.key[0][1][0] is ARRAY
        first = sum(map(count_arrays, [outcome.graph.key[0]]))
        first += sum(count_arrays(spec) for _, _, specs in outcome.graph.key[1] for spec in specs)
        direct, loose = [], {}
        for output, (slot, (at, is_loose)) in enumerate(
            zip(outcome.updated, sources, strict=True), first
        ):
            fields = vars(modules[slot.module])
            if is_loose:
                loose.setdefault(at, (fields, slot.field, {}))[2][slot.position] = output
            else:
                direct.append((fields, slot.field, output))
        self._written_fields = [fields for fields, _, _ in direct]
        self._written_names = [name for _, name, _ in direct]
        self._pick_written = _picker([output for _, _, output in direct])
        self._loose_writes = [
            (number, spec, *loose[at][:2], [*loose[at][2]], _picker([*loose[at][2].values()]))
            for number, (at, spec, _) in enumerate(self._loose)
            if at in loose
        ]

    def run(self, bare: list[Any]) -> Any:
        swept = functools.reduce(iadd, self._views, [])
        if len(swept) != self._size or not all(map(is_, self._pick_statics(swept), self._statics)):
            return MISS
        swept += bare
        opened = []
        try:
            for position, spec, modules in self._loose:
                leaves = Leaves()
                if leaves.add(swept[position], stored_key) != spec or leaves.modules != modules:
                    return MISS
                swept += leaves.arrays
                opened.append(leaves)
            if self._pick_arrays:  # an array that is held twice must not be donated
                arrays = self._pick_arrays(swept)
                if len(set(map(id, arrays))) < len(arrays):
                    return MISS
            outputs = self._jitted(*self._pick_inputs(swept))
        except (Unchecked, Refused, TypeError, jax.errors.UnexpectedTracerError):
            return MISS
        if self._written_names:
            any(
                map(setitem, self._written_fields, self._written_names, self._pick_written(outputs))
            )
        for number, spec, fields, name, positions, pick in self._loose_writes:
            leaves, arrays = opened[number], pick(outputs)
            if len(positions) < len(leaves.arrays):
                any(map(leaves.arrays.__setitem__, positions, arrays))
                arrays = leaves.arrays
            fields[name] = build(spec, iter(arrays), iter(leaves.modules), iter(leaves.statics))
        if self._returns_array:
            return outputs[0]
        return unflatten(self._graph, outputs, [*map(call_object, self._kept)])[0]


def remember(key: Hashable, entry: Entry, call: Call, donate: bool, named: list[Any]) -> None:
    """Make a plan for a call that is about to run."""
    if entry.outcome.patched:  # the next call will find another structure
        return
    if len(plans) >= _MOST_KEYS:
        plans.clear()
    plan = Plan(key, entry, call, donate, named)
    plans[key] = [plan, *plans.get(key, ())][:_PLANS_PER_KEY]
