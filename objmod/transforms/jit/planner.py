"""Writing a *plan*: the code that one would write by hand to repeat a call on the same modules.

For a model with a mode and a counter, where `v0` is the dict of its fields, it comes to this:

    def plan(bare):
        try:
            if v0['training'] is not v1: return MISS
            outputs = v2(bare[0], v0['weight'], v0['calls'])
        except MISSES:
            return MISS
        v0['calls'] = outputs[-1]
        return outputs[0]

Static values are checked by identity, and JAX's own dispatch checks the arrays' types. The code is
generated because, on a small model, loops over the fields add a fifth to the time of a call.
"""

import builtins
import functools
import weakref
from collections.abc import Callable, Iterable
from operator import call as call_object
from operator import is_
from types import CellType, CodeType, FunctionType
from typing import Any, TypeAlias

import jax

from objmod.core.graph import GraphDef, Slot, unflatten
from objmod.core.node import Node
from objmod.core.scope import marks_written
from objmod.core.static import Refused, cell_value, changeable_within, stored_key
from objmod.core.tree import ARRAY, Leaves, build, is_array, is_immutable, open_container
from objmod.transforms.jit.entry import Call, Entry, Unchecked
from objmod.transforms.jit.routes import holds_modules

Plan: TypeAlias = Callable[[list[Any]], Any]  # takes the arrays that are outside any module

MISS = object()
_MISSES = Unchecked, Refused, TypeError, jax.errors.UnexpectedTracerError
# JAX's dispatch imports modules from C, which needs the calling frame's `__builtins__`.
_GLOBALS: dict[str, Any] = {"__name__": __name__, "__builtins__": builtins}
_GLOBALS |= {"MISS": MISS, "MISSES": _MISSES}
_MOST_UNROLLED = 256  # a longer list is checked by a loop, or the plan would be slow to compile
_TEMPLATE = """
def plan(bare):
    try:
        {checks}
        outputs = {jitted}({inputs})
    except MISSES:
        return MISS
    {writes}
    return {result}
"""


def _editable_parts(value: Any) -> list[Any] | None:
    """The lists, dicts and cells in `value`; `None` if it has arrays or other mutable trees."""
    opened = open_container(value)
    if opened is None:
        return None if is_array(value) else changeable_within(value)
    parts = [value] if type(value) in (list, dict) else []
    if not parts and not is_immutable(value):
        return None
    for child in opened[1]:
        if (inner := _editable_parts(child)) is None:
            return None
        parts += inner
    return parts


def _take_apart(value: Any, spec: Any, modules: list[Node]) -> Leaves | None:
    found = Leaves()
    is_same = found.add(value, stored_key) == spec and all(map(is_, found.modules, modules))
    return found if is_same else None


def _put_together(spec: Any, found: Leaves) -> Any:
    return build(spec, iter(found.arrays), iter(found.modules), iter(found.statics))


def _result(graph: GraphDef, kept: list[Any], outputs: list[Any]) -> Any:
    return unflatten(graph, outputs, [*map(call_object, kept)])[0]


class _Planner:
    """Collects a plan's lines, and the values that they name."""

    def __init__(self, written: Iterable[Slot]):
        self.namespace = _GLOBALS.copy()
        self.checks: list[str] = []
        self.editable: list[Any] = []
        self.places: dict[tuple[int, str], list[str]] = {}  # an expression for each of its arrays
        self.stores: list[str] = []  # a container that is written is replaced, not edited
        self._written = {slot.key[:2] for slot in written}
        self._names: dict[int, str] = {}

    def name(self, value: Any) -> str:
        name = self._names.setdefault(id(value), f"v{len(self._names)}")
        self.namespace[name] = value
        return name

    def miss_if(self, condition: str) -> None:
        self.checks.append(f"if {condition}: return MISS")

    def add_field(self, module: Node, name: str, spec: Any) -> None:
        fields, key = module._objmod_values, (id(module), name)
        field, value = f"{self.name(fields)}[{name!r}]", fields[name]
        if spec is ARRAY:
            self.places[key] = [field]
        elif (parts := [] if name in module._objmod_opaque else _editable_parts(value)) is not None:
            self.miss_if(f"{field} is not {self.name(value)}")
            self.editable += parts
        elif type(value) is dict and all(type(k) is str and is_array(value[k]) for k in value):
            self._add_table(key, field, value)
        else:
            self._add_tree(key, field, value)

    def _add_table(self, key: tuple[int, str], field: str, value: dict[str, Any]) -> None:
        """A dict of arrays by name, as an optimizer's large state is, needs no walk."""
        table = f"table{len(self.places)}"
        self.checks.append(f"{table} = {field}")
        self.miss_if(f"type({table}) is not dict or [*{table}] != {self.name([*value])}")
        self.places[key] = [f"{table}[{name!r}]" for name in value]
        if key in self._written:
            self.checks.append(f"{table} = {table}.copy()")
            self.stores.append(f"{field} = {table}")

    def _add_tree(self, key: tuple[int, str], field: str, value: Any) -> None:
        tree, found = f"tree{len(self.places)}", Leaves()
        spec, modules = self.name(found.add(value, stored_key)), self.name(found.modules)
        self.miss_if(f"({tree} := {self.name(_take_apart)}({field}, {spec}, {modules})) is None")
        self.places[key] = [f"{tree}.arrays[{index}]" for index in range(len(found.arrays))]
        if key in self._written:
            self.stores.append(f"{field} = {self.name(_put_together)}({spec}, {tree})")

    def check_editable(self) -> None:
        for part in {id(part): part for part in self.editable}.values():
            if isinstance(part, CellType):
                contents = self.name(cell_value(part))
                self.miss_if(f"{self.name(cell_value)}({self.name(part)}) is not {contents}")
            else:
                self._check_items(part)

    def _check_items(self, container: Any) -> None:
        items, expected = self.name(container), [*container]
        if isinstance(container, dict):
            self.checks.append(f"items = [*{items}, *{items}.values()]")
            items, expected = "items", [*container, *container.values()]
        self.miss_if(f"len({items}) != {len(expected)}")
        if len(expected) > _MOST_UNROLLED:
            self.miss_if(f"not all(map({self.name(is_)}, {items}, {self.name(expected)}))")
        else:
            for index, item in enumerate(expected):
                self.miss_if(f"{items}[{index}] is not {self.name(item)}")

    def place(self, slot: Slot) -> str:
        return self.places[slot.key[:2]][slot.position]


@functools.lru_cache(maxsize=64)
def _compiled(source: str) -> CodeType:
    namespace: dict[str, Any] = {}
    exec(compile(source, "<objmod plan>", "exec"), namespace)
    return namespace.pop("plan").__code__


def make_plan(entry: Entry, call: Call, donate: bool, named: list[Any], held: Any) -> Plan:
    """`named` are the values of the function's variables. `held` lives as long as the plan."""
    modules = call.modules
    outcome = entry.outcome.map_modules(modules.__getitem__)
    written = outcome.updated
    planner = _Planner(written)
    name = planner.name
    name(held)

    # A new mark adds a field, which no other check sees.
    planner.miss_if(f"{name(marks_written)}[0] is not {name(marks_written[0])}")
    nodes = call.arguments.graph.key[1] + call.captured.graph.key[1]
    for module, (_, fields, specs) in zip(modules, nodes, strict=True):
        for field, spec in zip(fields, specs, strict=True):
            planner.add_field(module, field, spec)
    for value in filter(holds_modules, named):
        planner.editable += _editable_parts(value) or ()
    planner.check_editable()

    bare = (f"bare[{index}]" for index in range(len(call.arrays)))
    arrays = [planner.place(slot) if slot else next(bare) for slot in call.slots()]
    if donate and entry.overwritten:  # an array that is held twice must not be donated
        planner.miss_if(f"len({{{', '.join(f'id({x})' for x in arrays)}}}) < {len(arrays)}")
    writes = [f"{planner.place(x)} = outputs[{n}]" for n, x in enumerate(written, -len(written))]
    result = "outputs[0]"
    if outcome.graph.key[0][1][0] is not ARRAY:
        kept = [*map(weakref.ref, outcome.kept)]
        result = f"{name(_result)}({name(outcome.graph)}, {name(kept)}, outputs)"
    source = _TEMPLATE.format(
        checks="\n        ".join(planner.checks),
        jitted=name(entry.jitted(donate)),
        inputs=", ".join(arrays[number] for number in entry.inputs),
        writes="\n    ".join(writes + planner.stores),
        result=result,
    )
    # A copy of the code, since Python specializes it for one namespace.
    return FunctionType(_compiled(source).replace(), planner.namespace)
