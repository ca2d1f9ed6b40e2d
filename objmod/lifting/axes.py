"""Giving each array of an argument or result its own axis or sharding."""

import dataclasses
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import Any

from objmod.core.errors import BadTypeError, BadValueError, StructureError
from objmod.core.filters import Filter, first_matches
from objmod.core.graph import SlotKey, describe, flatten
from objmod.core.node import Node
from objmod.core.paths import layout_of
from objmod.core.tree import child_keys, join, leaves_of, leaves_with_paths, open_container


@dataclasses.dataclass(frozen=True, init=False)
class Axes:
    """An entry of `in_axes` or `out_axes` that gives arrays their axes by filter.

    For example, `Axes({om.Param: 0, ...: None})`. The first match wins, and an array that no
    filter matches raises. Shardings and partition specs can be given in the same way.
    """

    rules: tuple[tuple[Filter, Any], ...]

    def __init__(self, rules: Mapping[Any, Any]):
        if not isinstance(rules, Mapping):
            raise BadTypeError("om.Axes takes a dict, as in om.Axes({om.Param: 0, ...: None}).")
        object.__setattr__(self, "rules", tuple(rules.items()))


def _axes_of(spec: Node) -> Axes:
    """The rules that a module of axes, made with `jax.tree.map`, stands for."""
    flat = flatten(spec)
    prefixes = layout_of(flat.graph).module_paths
    found = {
        path: leaf
        for node, module in enumerate(flat.modules)
        for name, value in module._objmod_values.items()
        for path, leaf in leaves_with_paths(value, join(prefixes[node], name))
        if not isinstance(leaf, Node)
    }
    return Axes(
        {(lambda path, _, at=at: f"{path}.".startswith(f"{at}.")): found[at] for at in found}
    )


def entries(spec: Any, tree: Any, path: str) -> Iterator[tuple[Any, Any, str]]:
    """Each entry of the prefix tree `spec`, with the part of `tree` that it covers."""
    if isinstance(spec, Node):
        spec = _axes_of(spec)
    elif isinstance(spec, dict) and isinstance(tree, Node):
        spec = Axes(spec)
    opened = open_container(spec)
    if opened is None:
        yield spec, tree, path
        return
    specs = dict(zip(child_keys(opened[0], len(opened[1])), opened[1], strict=True))
    form, children = open_container(tree) or (None, ())
    parts = dict(zip(child_keys(form, len(children)), children, strict=True)) if form else None
    if parts is None or parts.keys() != specs.keys():
        found = describe(tree) if parts is None else f"the entries {list(parts)}"
        raise BadValueError(
            f"{path} has the entries {list(specs)}, but the value there has {found}.\n"
            "Give one entry for each, or a single one for all."
        )
    for key, part in parts.items():
        yield from entries(specs[key], part, join(path, key))


def for_each_argument(spec: Any, args: Sequence[Any]) -> Any:
    """One `Axes` for all the arguments applies to each, so that its paths start there."""
    return (spec,) * len(args) if isinstance(spec, Axes | Node) else spec


class Assignment:
    """The axes or shardings that prefix trees give to arrays.

    Each of `parts` is a prefix tree, the tree that it describes, and its name for messages.
    """

    def __init__(
        self,
        parts: Iterable[tuple[Any, Any, str]],
        keep: Callable[[Node], bool] | None = None,
        convert: Callable[[Any], Any] = lambda entry: entry,
    ):
        self.loose: list[Any] = []  # for the arrays outside modules, in order
        self.by_slot: dict[SlotKey, Any] = {}
        self.modules: set[int] = set()
        self._paths: dict[SlotKey, str] = {}
        self._examples: dict[int, SlotKey] = {}  # for a module, a mapped slot at or below it
        self._convert = convert
        passed: dict[int, str] = {}
        for entry, part, path in [found for each in parts for found in entries(*each)]:
            if not isinstance(entry, Axes) and convert(entry) is None:
                # Not entered: the parent of a mapped module may be passed along unmapped.
                self.loose += [None] * len(flatten(part, keep=lambda _: True).arrays)
                passed |= {id(leaf): path for leaf in leaves_of(part) if isinstance(leaf, Node)}
            else:
                self._add(entry, part, path, keep)
        for module in passed.keys() & self._examples.keys():
            raise self._conflict(self._examples[module], None, passed[module])

    def _add(self, entry: Any, part: Any, path: str, keep: Any) -> None:
        flat = flatten(part, keep)
        layout = layout_of(flat.graph)
        values = [entry] * len(flat.arrays)
        if isinstance(entry, Axes):
            chosen = first_matches([rule[0] for rule in entry.rules], layout, flat.arrays)
            values = [self._convert(entry.rules[position][1]) for position in chosen]
        if any(value is not None for value in values):
            flat.refuse_hidden()
        self.modules.update(map(id, flat.modules))
        for slot, value, inner in zip(flat.slots(), values, layout.paths, strict=True):
            if slot is None:
                self.loose.append(value)
            elif self.by_slot.setdefault(slot.key, value) != value:
                raise self._conflict(slot.key, value, join(path, inner))
            else:
                self._paths.setdefault(slot.key, join(path, inner))
                if value is not None:
                    self._examples.setdefault(id(slot.module), slot.key)
                    self._examples.setdefault(id(part), slot.key)

    def _conflict(self, key: SlotKey, value: Any, path: str) -> StructureError:
        return StructureError(
            f"One module is given {self.by_slot[key]!r} at {self._paths[key]} and {value!r} at "
            f"{path}.\nGive it the same in both places, or pass an om.clone(module) in one."
        )

    def for_slots(self, slots: list[Any]) -> list[Any]:
        """The value for each array of a graph whose root starts with the trees."""
        loose = iter(self.loose)
        return [self.by_slot.get(slot.key) if slot else next(loose, None) for slot in slots]
