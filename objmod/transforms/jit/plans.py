"""The warm path of `filter_jit`.

A *plan* serves repeated calls with the very same modules. It does not walk them. It *sweeps*
live views of their fields and containers into one list, checks the static entries by identity,
and picks out the arrays. JAX's own dispatch checks the arrays' types. Any doubt is a `MISS`,
and the call takes the slow path, which checks everything and makes a new plan.

A container that holds arrays is replaced when it is written, so it cannot be swept by view. Such
a field is *loose*, and is taken apart on each call.
"""

import functools
import gc
import itertools
import weakref
from collections.abc import Callable, Hashable, Iterable, Sequence
from operator import call as call_object
from operator import iadd, is_, itemgetter, setitem
from typing import Any, TypeAlias

import jax

from objmod.core.graph import count_arrays, unflatten
from objmod.core.node import Fields, Node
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


def _picker(positions: Sequence[int]) -> Picker:
    if len(positions) > 1:
        return itemgetter(*positions)
    return itemgetter(slice(positions[0], positions[0] + 1 or None) if positions else slice(0))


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


class _Nest:
    """A loose field."""

    def __init__(self, fields: Fields, name: str):
        self.fields, self.name = fields, name
        self.written: dict[int, int] = {}  # the output for each written array, by its position
        found = Leaves()
        self._spec, self._modules = found.add(fields[name], stored_key), found.modules

    def arrays(self) -> Iterable[Any] | None:
        """The field's arrays, or `None` if anything else in it has changed."""
        found = Leaves()
        same_spec = found.add(self.fields[self.name], stored_key) == self._spec
        return found.arrays if same_spec and all(map(is_, found.modules, self._modules)) else None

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

    def arrays(self) -> Iterable[Any] | None:
        table = self.fields[self.name]
        return table.values() if type(table) is dict and [*table] == self._keys else None

    def write(self, outputs: Sequence[Any]) -> None:
        keys, pick = self._writes
        table = self.fields[self.name] = self.fields[self.name].copy()
        table.update(zip(keys, pick(outputs)))  # noqa: B905


def _loose(fields: Fields, name: str) -> _Nest:
    value = fields[name]
    is_table = type(value) is dict and all(type(k) is str and is_array(value[k]) for k in value)
    return (_Table if is_table else _Nest)(fields, name)


class Plan:
    def __init__(self, key: Hashable, entry: Entry, call: Call, donate: bool, named: list[Any]):
        self._views: list[Any] = [module._objmod_values.values() for module in call.modules]
        self._views += [view for x in filter(holds_modules, named) for view in _views(x) or ()]
        self._loose: list[_Nest] = []
        self._settings: list[tuple[Fields, str, Any]] = []
        self._suspect: tuple[Fields, str, Any] = {}, "", None
        sources = self._plan_sweep(call)

        # After the sweep come the bare arguments, and then the arrays of the loose fields.
        bare = len(call.arrays) - len(sources)
        later = itertools.count(self._size + bare)
        positions = [*range(self._size, self._size + bare)]
        positions += [source if isinstance(source, int) else next(later) for source in sources]
        self._pick_inputs = _picker([positions[number] for number in entry.inputs])
        self._pick_arrays = _picker(positions) if donate and entry.overwritten else None
        self._jitted = entry.jitted(donate)
        self._plan_writes(entry, call.modules, [sources[number - bare] for number in entry.updated])

        # The key holds ids, which mean nothing once their objects have died.
        self._named = [value for value in named if not isinstance(value, Node)]
        mortal = [*call.modules, *[value for value in named if isinstance(value, Node)]]
        forget = functools.partial(plans.pop, key)
        self._watched = [weakref.ref(module, forget) for module in mortal]

    def _plan_sweep(self, call: Call) -> list[int | _Nest]:
        """Gives, for each array in a module, its position in the sweep or its loose field."""
        nodes = call.arguments.graph.key[1] + call.captured.graph.key[1]
        declared = [
            (module, name, spec)
            for module, (_, names, specs) in zip(call.modules, nodes, strict=True)
            for name, spec in zip(names, specs, strict=True)
        ]
        statics: list[int] = []
        sources: list[int | _Nest] = []
        for position, (module, name, spec) in enumerate(declared):
            fields, count = module._objmod_values, count_arrays(spec)
            views = None if count else [] if name in module._objmod_opaque else _views(fields[name])
            if spec is ARRAY:
                sources.append(position)
            elif views is None:
                self._loose.append(_loose(fields, name))
                sources += self._loose[-1:] * count
            else:
                statics.append(position)
                self._views += views
                self._settings.append((fields, name, fields[name]))
        swept = functools.reduce(iadd, self._views, [])
        self._size = len(swept)
        self._pick_statics = _picker([*statics, *range(len(declared), self._size)])
        self._statics = self._pick_statics(swept)
        return sources

    def _plan_writes(self, entry: Entry, modules: list[Node], sources: list[int | _Nest]) -> None:
        outcome = entry.outcome
        self._graph = outcome.graph
        self._kept: list[Any] = [weakref.ref(modules[number]) for number in outcome.kept]
        self._returns_array = outcome.graph.key[0][1][0] is ARRAY
        self._written_fields: list[Fields] = []
        self._written_names: list[str] = []
        direct = []
        pairs = zip(outcome.updated, sources, strict=True)
        for output, (slot, source) in enumerate(pairs, -len(sources)):  # the last outputs
            if isinstance(source, _Nest):
                source.written[slot.position] = output
            else:
                self._written_fields.append(modules[slot.module]._objmod_values)
                self._written_names.append(slot.field)
                direct.append(output)
        self._pick_written = _picker(direct)
        self._written_loose = [field for field in self._loose if field.written]

    def run(self, bare: list[Any]) -> Any:
        # Look first where it differed last time, so that a switch of mode wastes no sweep.
        fields, name, value = self._suspect
        if fields.get(name) is not value:
            return MISS
        swept = functools.reduce(iadd, self._views, [])
        if len(swept) != self._size or not all(map(is_, self._pick_statics(swept), self._statics)):
            changed = (each for each in self._settings if each[0].get(each[1]) is not each[2])
            self._suspect = next(changed, self._suspect)
            return MISS
        swept += bare
        try:
            for field in self._loose:
                if (arrays := field.arrays()) is None:
                    return MISS
                swept += arrays
            if self._pick_arrays:  # an array that is held twice must not be donated
                arrays = self._pick_arrays(swept)
                if len(set(map(id, arrays))) < len(arrays):
                    return MISS
            outputs = self._jitted(*self._pick_inputs(swept))
        except (Unchecked, Refused, TypeError, jax.errors.UnexpectedTracerError):
            return MISS
        if self._written_names:
            written = self._pick_written(outputs)
            any(map(setitem, self._written_fields, self._written_names, written))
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
