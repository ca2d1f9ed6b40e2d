"""The warm path of `filter_jit`.

A *plan* serves repeated calls with the very same modules. It does not walk them: it knows the dict
and name of each field, checks the static ones by identity, and fetches the arrays, all in loops
that run in C. Containers of static values and modules are *swept* into one list through live views.
JAX's own dispatch checks the arrays' types. Any doubt is a `MISS`, and the call takes the slow
path, which checks everything and makes a new plan.

A container that holds arrays is replaced when it is written, so it cannot be swept by view. Such
a field is *loose*, and is taken apart on each call.
"""

import functools
import gc
import weakref
from collections.abc import Callable, Hashable, Sequence
from operator import call as call_object
from operator import getitem, iadd, is_, itemgetter, setitem
from typing import Any, TypeAlias

import jax

from objmod.core.graph import Slot, unflatten
from objmod.core.node import Fields, Node
from objmod.core.scope import marks_written
from objmod.core.static import Refused, argument_key, stored_key
from objmod.core.tree import (
    ARRAY,
    Leaves,
    array_types,
    build,
    is_array,
    is_immutable,
    open_container,
)
from objmod.transforms.jit.entry import Call, Entry, Unchecked
from objmod.transforms.jit.routes import holds_modules
from objmod.transforms.lift import Outcome

Picker: TypeAlias = Callable[[Any], Sequence[Any]]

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


def _picker(positions: Sequence[int]) -> Picker:
    if len(positions) > 1:
        return itemgetter(*positions)
    return itemgetter(slice(positions[0], positions[0] + 1 or None) if positions else slice(0))


def _views(value: Any) -> list[Any] | None:
    """Live views of all that can change inside `value`, or `None` if it is loose."""
    opened = open_container(value)
    if opened is None:
        return None if is_array(value) else []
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


class _Nest:
    """A loose field."""

    def __init__(self, fields: Fields, name: str):
        self.fields, self.name = fields, name
        self.written: dict[int, int] = {}  # the output for each written array, by its position
        found = Leaves()
        self._spec, self._modules = found.add(fields[name], stored_key), found.modules

    def gather(self, arrays: list[Any]) -> bool:
        """Add the field's arrays to `arrays`. False if anything else in it has changed."""
        found = Leaves()
        spec = found.add(self.fields[self.name], stored_key)
        arrays += found.arrays
        return spec == self._spec and all(map(is_, found.modules, self._modules))

    def write(self, outputs: Sequence[Any]) -> None:
        found, written = Leaves(), self.written
        found.add(self.fields[self.name], stored_key)
        arrays = (outputs[written[i]] if i in written else x for i, x in enumerate(found.arrays))
        self.fields[self.name] = build(self._spec, arrays, iter(found.modules), iter(found.statics))


class _Table(_Nest):
    """A loose field that is a dict of arrays by name, as an optimizer's large state is."""

    @functools.cached_property
    def _keys(self) -> list[str]:
        return [*self._spec[0][1]]

    @functools.cached_property
    def _writes(self) -> tuple[list[str], Picker]:
        return [self._keys[position] for position in self.written], _picker(
            [*self.written.values()]
        )

    def gather(self, arrays: list[Any]) -> bool:
        table = self.fields[self.name]
        if is_same := type(table) is dict and [*table] == self._keys:
            arrays += table.values()
        return is_same

    def write(self, outputs: Sequence[Any]) -> None:
        keys, pick = self._writes
        table = self.fields[self.name] = self.fields[self.name].copy()
        table.update(zip(keys, pick(outputs)))  # noqa: B905


def _loose(fields: Fields, name: str) -> _Nest:
    value = fields[name]
    is_table = type(value) is dict and all(type(k) is str and is_array(value[k]) for k in value)
    return (_Table if is_table else _Nest)(fields, name)


class _Fields:
    """Some fields of some modules, as two lists that `map` can run over."""

    def __init__(self) -> None:
        self.dicts: list[Fields] = []
        self.names: list[str] = []

    def add(self, module: Node, name: str) -> None:
        self.dicts.append(module._objmod_values)
        self.names.append(name)


class Plan:
    def __init__(self, key: Hashable, entry: Entry, call: Call, donate: bool, named: list[Any]):
        self._marks_written = marks_written[0]  # a new mark adds a field, which nothing else sees
        self._views = [view for x in filter(holds_modules, named) for view in _views(x) or ()]
        self._statics, self._arrays, self._written = _Fields(), _Fields(), _Fields()
        self._loose: dict[tuple[int, str], _Nest] = {}
        self._sort_fields(call)
        self._expected = [*map(getitem, self._statics.dicts, self._statics.names)]
        self._expected = functools.reduce(iadd, self._views, self._expected)
        self._suspect: tuple[Fields, str, Any] = {}, "", None
        self._checks_repeats = donate and bool(entry.overwritten)
        self._jitted = entry.jitted(donate)
        self._plan_inputs(entry, call.slots())
        self._plan_writes(entry.outcome, call.modules)

        # The key holds ids, which mean nothing once their objects have died.
        self._named = [value for value in named if not isinstance(value, Node)]
        mortal = [*call.modules, *[value for value in named if isinstance(value, Node)]]
        forget = functools.partial(plans.pop, key)
        self._watched = [weakref.ref(module, forget) for module in mortal]

    def _sort_fields(self, call: Call) -> None:
        nodes = call.arguments.graph.key[1] + call.captured.graph.key[1]
        for module, (_, names, specs) in zip(call.modules, nodes, strict=True):
            for name, spec in zip(names, specs, strict=True):
                if spec is ARRAY:
                    continue
                fields = module._objmod_values
                views = [] if name in module._objmod_opaque else _views(fields[name])
                if views is None:
                    self._loose[id(module), name] = _loose(fields, name)
                else:
                    self._statics.add(module, name)
                    self._views += views

    def _plan_inputs(self, entry: Entry, slots: list[Slot | None]) -> None:
        """A call gathers the bare arguments, then whole fields, then the loose fields' arrays."""
        bare = [number for number, slot in enumerate(slots) if slot is None]
        loose = [n for n, slot in enumerate(slots) if slot and slot.key[:2] in self._loose]
        wanted = range(len(slots)) if self._checks_repeats else entry.inputs
        whole = {n: slot for n in wanted if (slot := slots[n]) and slot.key[:2] not in self._loose}
        for slot in whole.values():
            self._arrays.add(slot.module, slot.field)
        positions = {number: position for position, number in enumerate([*bare, *whole, *loose])}
        is_in_order = [*positions] == entry.inputs
        self._pick_inputs = None if is_in_order else _picker([positions[n] for n in entry.inputs])

    def _plan_writes(self, outcome: Outcome, modules: list[Node]) -> None:
        self._graph = outcome.graph
        self._kept: list[Any] = [weakref.ref(modules[number]) for number in outcome.kept]
        self._returns_array = outcome.graph.key[0][1][0] is ARRAY
        whole = []
        for output, slot in enumerate(outcome.updated, -len(outcome.updated)):  # the last outputs
            if loose := self._loose.get((id(modules[slot.module]), slot.field)):
                loose.written[slot.position] = output
            else:
                self._written.add(modules[slot.module], slot.field)
                whole.append(output)
        self._pick_written = _picker(whole)
        self._written_loose = [field for field in self._loose.values() if field.written]

    def run(self, bare: list[Any]) -> Any:
        # Look first where it differed last time, so that a switch of mode wastes no sweep.
        fields, name, value = self._suspect
        if fields.get(name) is not value or marks_written[0] != self._marks_written:
            return MISS
        statics, expected = self._statics, self._expected
        found = functools.reduce(iadd, self._views, [*map(getitem, statics.dicts, statics.names)])
        if len(found) != len(expected) or not all(map(is_, found, expected)):
            known = zip(statics.dicts, statics.names, expected, strict=False)
            self._suspect = next((x for x in known if x[0][x[1]] is not x[2]), self._suspect)
            return MISS
        arrays = [*bare, *map(getitem, self._arrays.dicts, self._arrays.names)]
        try:
            for field in self._loose.values():
                if not field.gather(arrays):
                    return MISS
            if self._checks_repeats and len(set(map(id, arrays))) < len(arrays):
                return MISS  # an array that is held twice must not be donated
            outputs = self._jitted(*(self._pick_inputs(arrays) if self._pick_inputs else arrays))
        except (Unchecked, Refused, TypeError, jax.errors.UnexpectedTracerError):
            return MISS
        if self._written.names:
            any(map(setitem, self._written.dicts, self._written.names, self._pick_written(outputs)))
        for field in self._written_loose:
            field.write(outputs)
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
