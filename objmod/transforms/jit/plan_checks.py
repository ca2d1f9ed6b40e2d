"""The lines of a plan that check a call against an earlier one, and find its arrays.

What modules hold is checked by identity, and JAX's own dispatch checks the types of their arrays.
"""

import weakref
from collections.abc import Callable, Hashable, Iterable, Sequence
from operator import is_
from typing import Any

import jax

from objmod.core.base.node import FieldId, Node, values_of
from objmod.core.closures.fingerprints import (
    ATOMS,
    STORED,
    Identity,
    fingerprint,
)
from objmod.core.jax_internals.array_types import TYPE_ATTRIBUTE
from objmod.core.scopes.scope import marks_written
from objmod.core.scopes.slots import Slot
from objmod.core.trees.tree import (
    ARRAY,
    Leaves,
    Skeleton,
    is_array,
    is_immutable,
    keyed_children,
    leaves_of,
    open_container,
)
from objmod.transforms.jit.guards import Guards

_MOST_UNROLLED = 256  # a larger container is checked by a loop, or plans would be slow to compile


def _is_weak(value: Any) -> bool:
    return isinstance(Identity(value).get, weakref.ref)


def _is_plain_object(value: Any) -> bool:
    """Whether it is a static value that is compared by identity."""
    is_leaf = not is_array(value) and open_container(value) is None
    return is_leaf and not callable(value) and fingerprint(value) == (Identity(value),)


def signature(tree: Any, leaves: Leaves) -> Hashable:
    """What tells these arguments from others. Their leaves are put in `leaves`."""
    skeleton = leaves.add(tree)
    return skeleton, *map(id, leaves.modules), *[(x.shape, x.dtype) for x in leaves.arrays]


def editable_parts(value: Any) -> list[Any] | None:
    """The lists and dicts in `value`; `None` if it has arrays or other mutable trees."""
    opened = open_container(value)
    if opened is None:
        return None if is_array(value) else []
    parts = [value] if type(value) in (list, dict) else []
    if not parts and not is_immutable(value):
        return None
    for _, child in keyed_children(*opened):
        if (inner := editable_parts(child)) is None:
            return None
        parts += inner
    return parts


def _take_apart(value: Any, skeleton: Skeleton, modules: list[Node]) -> Leaves | None:
    found = Leaves()
    is_same = found.add(value, STORED) == skeleton and all(map(is_, found.modules, modules))
    return found if is_same else None


class Checks:
    """Collects a plan's lines, and the values that they name."""

    def __init__(self, written: Iterable[Slot], forget: Callable[[Any], None]):
        self.values: dict[str, Any] = {}
        self.quick: list[str] = []
        self.walks: list[str] = []  # slower checks, which come last so that most misses are quick
        self.guard_lines: list[str] = []
        self.editable: list[Any] = []
        self.rebuilds: list[str] = []
        self.stores: list[str] = []  # a container that is written is replaced, not edited
        self._arrays: dict[FieldId, list[str]] = {}  # an expression for each array of a field
        self._written = {(id(slot.module), slot.field) for slot in written}
        self._names: dict[int, str] = {}
        self._forget = forget
        self._anchors: set[int] = set()

    def name(self, value: Any) -> str:
        name = self._names.setdefault(id(value), f"v{len(self._names)}")
        self.values[name] = value
        return name

    def miss_if(self, condition: str, is_slow: bool = False) -> None:
        (self.walks if is_slow else self.quick).append(f"if {condition}: return MISS")

    def expect(self, code: str, value: Any) -> None:
        self.miss_if(f"{code} is not {self.name(value)}")

    def watch(self, value: Any) -> str:
        """The name of a weak reference that has the plan forgotten when `value` dies."""
        return self.name(weakref.ref(value, self._forget))

    def expect_weakly(self, code: str, value: Any, is_slow: bool = False) -> None:
        differs = f"{code} is not {self.name(value)}" if not _is_weak(value) else ""
        differs = differs or f"(alive := {self.watch(value)}()) is None or {code} is not alive"
        self.miss_if(differs, is_slow)

    def add_guards(self, guards: Guards, roots: Sequence[Any], own: int) -> None:
        """The plan reads links from these very roots, so an equal static value will not do.

        The first roots are the jitted function's `own`, which outlive the plan.
        """
        self._anchors = {id(roots[guard.key]) for guard in guards.guards if guard.is_root}

        def root(number: int) -> str:
            if number < own or not _is_weak(roots[number]):
                return self.name(roots[number])
            self.guard_lines.append(
                f"if (root{number} := {self.watch(roots[number])}()) is None: return MISS"
            )
            return f"root{number}"

        lines = guards.lines(root, self.name, "MISS", is_for_plan=True)
        self.guard_lines += lines

    def _check_anchors(self, tree: str, found: Leaves) -> None:
        for index, value in enumerate(found.statics):
            if id(value) in self._anchors:
                self.expect_weakly(f"{tree}.statics[{index}]", value, is_slow=True)

    def check_marks(self, modules: Iterable[Node]) -> None:
        """Freezing a module gives it one more field, and reloading its class may do more.

        The plan looks for that only after some module's marks or class have been written.
        """
        known = [(weakref.ref(x), type(x), [*x._objmod_values]) for x in modules]
        checked = [marks_written[0]]

        def has_changed(writes: int) -> bool:
            for get, cls, names in known:
                module = get()
                if module is None or type(module) is not cls or [*module._objmod_values] != names:
                    return True
            checked[0] = writes
            return False

        count, last = f"{self.name(marks_written)}[0]", f"{self.name(checked)}[0]"
        self.miss_if(f"{count} != {last} and {self.name(has_changed)}({count})")

    def _check_keys(self, variable: str, expected: dict[Any, Any], is_slow: bool = False) -> None:
        """Their classes count too, since a `StrEnum` equals its text."""
        if len(expected) > _MOST_UNROLLED:
            keys = self.name([*map(type, expected), *expected])
            self.miss_if(f"[*map(type, {variable}), *{variable}] != {keys}", is_slow)
            return
        found = {f"key{index}": key for index, key in enumerate(expected)}
        self.miss_if(f"len({variable}) != {len(found)}", is_slow)
        (self.walks if is_slow else self.quick).append(f"[{', '.join(found)}] = {variable}")
        for code, key in found.items():
            cls, value = self.name(type(key)), self.name(key)
            differs = f"type({code}) is not {cls} or {code} != {value}"
            self.miss_if(f"{code} is not {value} and ({differs})", is_slow)

    def add_items(self, variable: str, container: Any) -> list[str]:
        """Check the items of a tuple, list or dict. Gives an expression for each array."""
        if not container:
            self.miss_if(variable)
            return []
        if type(container) is dict:
            self._check_keys(variable, container)
            variable, container = f"{variable}.values()", container.values()
        else:
            self.miss_if(f"len({variable}) != {len(container)}")
        items = {f"item{len(self.quick)}_{index}": item for index, item in enumerate(container)}
        self.quick.append(f"[{', '.join(items)}] = {variable}")
        return [array for pair in items.items() for array in self._add_argument(*pair)]

    def _add_argument(self, variable: str, value: Any) -> list[str]:
        name, cls = self.name, type(value)
        if isinstance(value, Node) or _is_plain_object(value):
            self.expect_weakly(variable, value)
            return []
        self.miss_if(f"type({variable}) is not {name(cls)}")
        if cls in ATOMS:
            self.miss_if(f"{variable} != {name(value)}")
            return []
        if is_array(value):  # JAX checks types too, but takes far longer to report a miss
            for part in [TYPE_ATTRIBUTE] if isinstance(value, jax.Array) else ["shape", "dtype"]:
                found, expected = f"{variable}.{part}", name(getattr(value, part))
                self.miss_if(f"{found} is not {expected} and {found} != {expected}")
            return [variable]
        if cls in (tuple, list, dict) and len(leaves_of(value)) <= _MOST_UNROLLED:
            return self.add_items(variable, value)
        tree, found = f"tree{len(self.walks)}", Leaves()
        walk = f"{name(signature)}({variable}, {tree} := {name(Leaves)}())"
        self.miss_if(f"{walk} != {name(signature(value, found))}", is_slow=True)
        self._check_anchors(tree, found)
        return [f"{tree}.arrays[{index}]" for index in range(len(found.arrays))]

    def add_field(self, module: Node, name: str, skeleton: Skeleton) -> None:
        fields, field_id = module._objmod_values, (id(module), name)
        field, value = f"{self.name(fields)}[{name!r}]", fields[name]
        if skeleton is ARRAY:
            self._arrays[field_id] = [field]
            if not value.shape:  # JAX would take a static `False` for an array of the same type
                self.miss_if(f"type({field}) is not {self.name(type(value))}")
        elif (parts := [] if name in module._objmod_opaque else editable_parts(value)) is not None:
            self.expect(field, value)
            self.editable += parts
        elif type(value) is dict and all(type(k) is str and is_array(value[k]) for k in value):
            self._add_table(module, field_id, field, value)
        else:
            self._add_tree(field_id, field, value)

    def _add_table(self, module: Node, field_id: FieldId, field: str, value: Any) -> None:
        """A dict of arrays by name, as an optimizer's large state is, needs no walk."""
        table = f"table{len(self.walks)}"
        self.walks.append(f"{table} = {field}")
        self.miss_if(f"type({table}) is not dict", is_slow=True)
        self._check_keys(table, value, is_slow=True)
        self._arrays[field_id] = [f"{table}[{name!r}]" for name in value]
        for name, array in value.items():
            if not array.shape or "hyperparams." in name:
                # Reading an optimizer's fields makes an array of a number assigned to its state.
                differs = f"type({table}[{name!r}]) is not {self.name(type(array))}"
                settled = f"{self.name(values_of)}({self.watch(module)}())"
                self.miss_if(f"{differs} and {settled} and {differs}", is_slow=True)
        if field_id in self._written:
            self.walks.append(f"{table} = {table}.copy()")
            self.stores.append(f"{field} = {table}")

    def _add_tree(self, field_id: FieldId, field: str, value: Any) -> None:
        tree, found = f"tree{len(self.walks)}", Leaves()
        skeleton, modules = self.name(found.add(value, STORED)), self.name(found.modules)
        walk = f"{self.name(_take_apart)}({field}, {skeleton}, {modules})"
        self.miss_if(f"({tree} := {walk}) is None", is_slow=True)
        self._check_anchors(tree, found)
        self._arrays[field_id] = [f"{tree}.arrays[{index}]" for index in range(len(found.arrays))]
        if field_id in self._written:
            self.rebuilds.append(f"{tree}_built = {tree}.rebuild({skeleton})")
            self.stores.append(f"{field} = {tree}_built")

    def check_editable(self) -> None:
        for part in {id(part): part for part in self.editable}.values():
            self._check_items(part)

    def _check_items(self, container: Any) -> None:
        items, expected = self.name(container), [*container]
        if isinstance(container, dict):
            self.quick.append(f"items = [*{items}, *{items}.values()]")
            items, expected = "items", [*container, *container.values()]
        self.miss_if(f"len({items}) != {len(expected)}")
        if len(expected) > _MOST_UNROLLED:
            self.miss_if(f"not all(map({self.name(is_)}, {items}, {self.name(expected)}))")
        else:
            for index, item in enumerate(expected):
                self.expect(f"{items}[{index}]", item)

    def expression_for(self, slot: Slot) -> str:
        return self._arrays[id(slot.module), slot.field][slot.position]
