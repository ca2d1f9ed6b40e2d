"""Giving each array of an argument or result its *placement*: an axis, a spec or a sharding.

Users give placements as a *prefix*, such as `in_axes`: a tree whose leaves each cover a subtree.
"""

import dataclasses
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import Any

from objmod.core.base.errors import BadTypeError, BadValueError, StructureError
from objmod.core.base.node import Node
from objmod.core.graphs.filters import Filter, first_matches, warn_of_unused_globs
from objmod.core.graphs.graph import Flat, Keep, flatten_loose, flatten_unchecked
from objmod.core.scopes.slots import Slot, SlotId
from objmod.core.trees.messages import describe
from objmod.core.trees.tree import join, keyed_children, leaves_with_paths, open_container


@dataclasses.dataclass(frozen=True, init=False)
class Axes:
    """An entry of `in_axes` or `out_axes` that gives arrays their axes by filter.

    The first match wins, and an array that no filter matches raises. Shardings and partition specs
    can be given in the same way.

    Args:
        rules: A dict from filter to axis, such as `{om.Param: 0, ...: None}`.

    Examples:
        >>> parts = [om.Shared(jnp.arange(3.0)), om.Shared(10)]
        >>> axes = om.Axes({om.Param: 0, ...: None})
        >>> print(om.filter_vmap(lambda p: p[0].value + p[1].value, axes)(parts))
        [10. 11. 12.]
    """

    rules: tuple[tuple[Filter, Any], ...]

    def __init__(self, rules: Mapping[Any, Any]):
        if not isinstance(rules, Mapping):
            raise BadTypeError("om.Axes takes a dict, as in om.Axes({om.Param: 0, ...: None}).")
        object.__setattr__(self, "rules", tuple(rules.items()))


def _axes_of(prefix: Node) -> Axes:
    """The rules that a module of axes, made with `jax.tree.map`, stands for."""
    flat = flatten_unchecked(prefix)
    found = {
        path: leaf
        for node, module in enumerate(flat.modules)
        for name, value in module._objmod_values.items()
        for path, leaf in leaves_with_paths(value, join(flat.layout.module_paths[node], name))
        if not isinstance(leaf, Node)
    }
    return Axes(
        {(lambda path, _, at=at: f"{path}.".startswith(f"{at}.")): found[at] for at in found}
    )


def _covered(prefix: Any, tree: Any, path: str) -> Iterator[tuple[Any, Any, str]]:
    """Each leaf of `prefix`, with the part of `tree` that it covers and that part's path."""
    if isinstance(prefix, Node):
        prefix = _axes_of(prefix)
    elif isinstance(prefix, dict) and isinstance(tree, Node):
        prefix = Axes(prefix)
    if (opened := open_container(prefix)) is None:
        yield prefix, tree, path
        return
    given = dict(keyed_children(*opened))
    parts = dict(keyed_children(*opened)) if (opened := open_container(tree)) else None
    if parts is None or parts.keys() != given.keys():
        found = describe(tree) if parts is None else f"the entries {list(parts)}"
        raise BadValueError(
            f"{path} has the entries {list(given)}, but the value there has {found}.\n"
            "Give one entry for each, or a single one for all."
        )
    for key, part in parts.items():
        yield from _covered(given[key], part, join(path, key))


def for_each_argument(prefix: Any, args: Sequence[Any]) -> Any:
    """One `Axes` for all the arguments applies to each, so that its paths start there."""
    return (prefix,) * len(args) if isinstance(prefix, Axes | Node) else prefix


class Placements:
    """The placements that prefixes give to arrays.

    Each of `parts` is a prefix, the tree that it describes, and its name for messages. Loose arrays
    are counted through all the trees, as in a graph whose root starts with them.
    """

    def __init__(
        self,
        parts: Iterable[tuple[Any, Any, str]],
        keep: Keep = None,
        convert: Callable[[Any], Any] = lambda given: given,
    ):
        self.by_slot: dict[SlotId, Any] = {}
        self.modules: set[int] = set()
        self._loose_count = 0
        self._paths: dict[SlotId, str] = {}
        self._mapped: dict[int, SlotId] = {}  # for a module's id, one mapped slot at or below it
        self._convert = convert
        self._filtered: dict[int, tuple[Axes, list[Flat]]] = {}  # one may cover several parts
        unmapped: dict[int, str] = {}
        for given, part, path in [found for each in parts for found in _covered(*each)]:
            if isinstance(given, Axes) or convert(given) is not None:
                self._add(given, part, path, keep)
            else:  # its modules are not entered, since one may be the parent of a mapped one
                flat = flatten_loose(part)
                self._loose_count += len(flat.arrays)
                unmapped |= dict.fromkeys(map(id, flat.kept), path)
        for module in unmapped.keys() & self._mapped.keys():
            raise self._conflict(self._mapped[module], None, unmapped[module])
        for axes, flats in self._filtered.values():
            warn_of_unused_globs(tuple(filter for filter, _ in axes.rules), *flats)
        self._filtered.clear()  # the flats may hold tracers

    def _add(self, given: Any, part: Any, path: str, keep: Keep) -> None:
        flat = flatten_unchecked(part, keep)
        placements = [given] * len(flat.arrays)
        if isinstance(given, Axes):
            chosen = first_matches([filter for filter, _ in given.rules], flat)
            self._filtered.setdefault(id(given), (given, []))[1].append(flat)
            choices = [choice for _, choice in given.rules]
            placements = [self._convert(choices[position]) for position in chosen]
        if any(placement is not None for placement in placements):
            flat.refuse_hidden()
        self.modules.update(map(id, flat.modules))
        for slot, placement, inner in zip(flat.slots, placements, flat.layout.paths, strict=True):
            if slot.is_loose:
                self.by_slot[slot._replace(position=self._loose_count).id] = placement
                self._loose_count += 1
            elif self.by_slot.setdefault(slot.id, placement) != placement:
                raise self._conflict(slot.id, placement, join(path, inner))
            else:
                self._paths.setdefault(slot.id, join(path, inner))
                if placement is not None:
                    self._mapped.setdefault(id(slot.module), slot.id)
                    self._mapped.setdefault(id(part), slot.id)

    def _conflict(self, slot: SlotId, placement: Any, path: str) -> StructureError:
        return StructureError(
            f"One module is given {self.by_slot[slot]!r} at {self._paths[slot]} and {placement!r} "
            f"at {path}.\nGive it the same in both places, or pass an om.clone(module) in one."
        )

    def of(self, slots: Iterable[Slot]) -> list[Any]:
        return [self.by_slot.get(slot.id) for slot in slots]
