"""Graphs: a tree together with all the modules that it reaches, each of them once.

`flatten` takes a graph apart into a `Flat`, breadth first and without recursion. Modules that the
caller asks to *keep* are not entered, and come back as the same objects.
"""

import dataclasses
import functools
import itertools
import threading
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any, TypeAlias

import jax
import jax.core
import numpy as np

from objmod.core.base.errors import BadValueError
from objmod.core.base.kinds import Frozen, Kind
from objmod.core.base.lineages import hand_on
from objmod.core.base.node import (
    MARKS,
    Fields,
    Node,
    Settings,
    blank,
    label,
    set_settings,
    values_of,
)
from objmod.core.base.pickling import pickled_as
from objmod.core.closures.constants import Refused
from objmod.core.closures.fingerprints import ARGUMENT, STORED, Identity, Policy
from objmod.core.graphs.layout import ROOT, Layout, NodeDef, Structure, layout_for
from objmod.core.jax_internals.traces import EAGER, any_escaped, current_trace
from objmod.core.scopes.scope import Hidden, escaped_error, fields_of, here, local
from objmod.core.scopes.slots import Slot, write_slots
from objmod.core.scopes.threads import fields_at_once
from objmod.core.trees.foreign import class_of
from objmod.core.trees.messages import abridge
from objmod.core.trees.storable import cannot_hold
from objmod.core.trees.tree import (
    ARRAY,
    Branch,
    Leaves,
    Skeleton,
    Static,
    array_types,
    build,
    count_arrays,
    identical,
    join,
    keyed_children,
)

Keep: TypeAlias = Callable[[Node], bool] | None


@jax.tree_util.register_static
class GraphDef:
    """The structure of an object: its classes, static values and sharing, without its arrays.

    It is immutable and hashable, equal for equal structure, and a pytree with no leaves.

    Args:
        structure: Internal. Get a `GraphDef` from `om.split`, not from this constructor.
        statics: Likewise.
        settings: Likewise.

    Examples:
        >>> graph, _ = om.split(om.Shared(1.0))
        >>> graph == om.split(om.Shared(2.0))[0]
        True
    """

    __slots__ = ("_hash", "_layout", "settings", "statics", "structure")

    structure: Structure
    statics: tuple[Any, ...]
    settings: Sequence[tuple[int, Settings]]  # of the nodes whose copies need more than fields
    _layout: Layout | None
    _hash: int

    def __init__(
        self,
        structure: Structure,
        statics: tuple[Any, ...],
        settings: Sequence[tuple[int, Settings]] = (),
    ):
        object.__setattr__(self, "structure", structure)
        object.__setattr__(self, "statics", statics)
        object.__setattr__(self, "settings", settings)
        object.__setattr__(self, "_layout", None)
        object.__setattr__(self, "_hash", 0)

    @property
    def layout(self) -> Layout:
        if (layout := self._layout) is None:
            object.__setattr__(self, "_layout", layout := layout_for(self.structure))
        return layout

    def __setattr__(self, name: str, value: Any) -> None:
        raise AttributeError("A GraphDef is immutable. Merge it, edit the result, and split that.")

    def __hash__(self) -> int:
        if not self._hash:
            object.__setattr__(self, "_hash", hash(self.structure))
        return self._hash

    def __eq__(self, other: object) -> bool:
        return isinstance(other, GraphDef) and self.structure == other.structure

    def __repr__(self) -> str:
        nodes = self.structure.nodes
        return f"GraphDef({nodes[0].cls.__name__ + ', ' if nodes else ''}{len(nodes)} modules)"

    def __deepcopy__(self, memo: Any) -> "GraphDef":
        return self

    def __reduce__(self) -> Any:
        # Fingerprints hold code and weak references, so pickle an object with empty arrays instead.
        return _graph_of, (unflatten(self, itertools.repeat(np.zeros(0), len(self.layout.paths))),)


@pickled_as("graph_of")
def _graph_of(root: Any) -> GraphDef:
    return flatten_unchecked(root).graph


@dataclasses.dataclass(eq=False)
class Flat:
    """A graph taken apart. An *index* counts its arrays, and a *node* its modules."""

    graph: GraphDef
    arrays: list[Any]
    modules: list[Any]
    kept: list[Any]

    @property
    def layout(self) -> Layout:
        return self.graph.layout

    @functools.cached_property
    def slots(self) -> list[Slot]:
        """The slot of each array. The loose ones come first."""
        return [
            Slot(None if node == ROOT else self.modules[node], name, position)
            for node, name, skeleton in self.graph.structure.fields()
            for position in range(count_arrays(skeleton))
        ]

    def kind(self, index: int) -> type[Kind]:
        return Frozen if index in self.layout.frozen else self.unfrozen_kind(index)

    def unfrozen_kind(self, index: int) -> type[Kind]:
        return self.layout.unfrozen_kind(index, self.arrays[index])

    def by_path(self, indices: Iterable[int]) -> dict[str, Any]:
        paths = self.layout.paths
        return {paths[index]: self.arrays[index] for index in indices}

    def indices_of(self, parts: Iterable["Flat"]) -> list[list[int]]:
        """Where the arrays of the root's children, each flattened alone, are among ours."""
        held = {slot.id: index for index, slot in enumerate(self.slots)}
        loose = itertools.count()
        return [[next(loose) if s.is_loose else held[s.id] for s in part.slots] for part in parts]

    def is_like(self, other: "Flat") -> bool:
        """Whether the two differ at most in their arrays."""
        return self.graph == other.graph and identical(self.kept, other.kept)

    def with_arrays(self, arrays: Iterable[Any]) -> "Flat":
        return Flat(self.graph, list(arrays), self.modules, self.kept)

    def rebuild(self, arrays: Iterable[Any]) -> Any:
        """A new root around `arrays`, with new modules for those that were entered."""
        home = here()
        copies = [blank(node.cls, home) for node in self.graph.structure.nodes]
        hand_on(self.modules, copies)
        return fill_new(self.graph, arrays, self.kept, copies)

    def write(self, arrays: Mapping[int, Any]) -> None:
        """Put `arrays`, by index, in the modules that were entered."""
        write_slots((self.slots[index], array) for index, array in arrays.items())

    def refuse_loose(self, indices: Iterable[int], done: str) -> None:
        """Raise if one of these arrays is outside every module, and so cannot be `done`."""
        if loose := [self.layout.paths[i] for i in indices if self.slots[i].is_loose]:
            raise BadValueError(
                f"{abridge(loose)} is not inside a module, so it cannot be {done} in place.\n"
                + self.how_to_hold(loose[0])
            )

    def how_to_hold(self, path: str) -> str:
        """Advice for the loose array at `path`."""
        pending = [(self.graph.structure.root, "")]
        for part, at in pending:
            if type(part) is Branch and (not at or path.startswith(f"{at}.")):
                cls = class_of(part) or tuple
                if not issubclass(cls, tuple | dict):
                    return f"Put the {cls.__name__} in a field of an om.Module, and pass that."
                pending += [(x, join(at, k)) for k, x in keyed_children(part.form, part.children)]
        return "Hold it in an om.Shared or another module, or leave it out."

    def refuse_hidden(self) -> None:
        for value in self.graph.statics:
            if type(value) is Hidden:
                value.fail()

    def refuse_escaped(self) -> None:
        for index, slot in enumerate(self.slots if any_escaped(self.arrays) else ()):
            if not slot.is_loose and any_escaped([self.arrays[index]]):
                field = label(slot.module, slot.field)
                raise escaped_error(f"{self.layout.paths[index]} ({field})")


def flatten(root: Any, keep: Keep = None, *, allow_hidden: bool = False) -> Flat:
    """Take `root` apart. Raises if a module holds an escaped tracer, or has hidden arrays."""
    is_alone = threading.active_count() == 1 or local.scope is not None
    flat = flatten_unchecked(root, keep) if is_alone else _flatten_at_once(root, keep)
    if not allow_hidden:
        flat.refuse_hidden()
    flat.refuse_escaped()
    return flat


def _flatten_at_once(root: Any, keep: Keep) -> Flat:
    """With the arrays of one moment, although another thread may be writing to the modules."""
    seen: list[Fields] = []

    def read(module: Node) -> Fields:
        seen.append(fields := dict(fields_of(module)))
        return fields

    flat = flatten_unchecked(root, keep, read)
    is_whole = identical(_values(seen), _values([*map(values_of, flat.modules)]))
    while not is_whole and current_trace() is EAGER:
        seen.clear()
        modules = flat.modules
        copies = dict(zip(map(id, modules), fields_at_once(modules), strict=True))
        flat = flatten_unchecked(root, keep, lambda x, at=copies: at.get(id(x)) or read(x))
        is_whole = not any(seen)  # or else a new child with fields was read at another moment
    return flat


def _values(fields: Iterable[Fields]) -> list[Any]:
    """No other thread runs meanwhile, since no Python code does."""
    return [*itertools.chain.from_iterable(map(dict.values, fields))]


def survey(obj: Any) -> Flat:
    """`flatten` for a caller that names arrays, and so needs one path and one kind for each."""
    flat = flatten(obj)
    flat.layout.check(flat.arrays)
    return flat


def flatten_loose(root: Any) -> Flat:
    """Take out only the arrays that are outside modules, and keep every module."""
    return flatten_unchecked(root, keep=lambda _: True)


def flatten_unchecked(
    root: Any, keep: Keep = None, read: Callable[[Node], Fields] = fields_of
) -> Flat:
    """`flatten` for a caller that needs only the modules or the structure."""
    leaves = Leaves()
    root_skeleton = leaves.add(root)
    modules: list[Node] = []
    kept: list[Node] = []
    nodes: list[NodeDef] = []
    links: list[int] = []
    settings: list[tuple[int, Settings]] = []
    link_of: dict[int, int] = {}
    for module in leaves.modules:  # grows as fields are added
        link = link_of.get(id(module))
        if link is None and keep is not None and keep(module):
            link = link_of[id(module)] = ~len(kept)
            kept.append(module)
        elif link is None:
            link = link_of[id(module)] = len(modules)
            modules.append(module)
            fields = read(module)
            values = fields.values()
            if array_types.issuperset(map(type, values)) and not module._objmod_opaque:
                leaves.arrays += values
                nodes.append(_node_of_arrays(type(module), *fields))
            else:
                skeletons = tuple([add_field(leaves, module, fields, name) for name in fields])
                nodes.append(NodeDef(type(module), tuple(fields), skeletons))
                if module._objmod_settings or module._objmod_when_copied:
                    settings.append((link, module._objmod_settings))
        links.append(link)
    structure = Structure(root_skeleton, tuple(nodes), tuple(links))
    return Flat(GraphDef(structure, tuple(leaves.statics), settings), leaves.arrays, modules, kept)


@functools.lru_cache(maxsize=256)
def _node_of_arrays(cls: type[Node], *names: str) -> NodeDef:
    """Most modules hold only arrays. With one object for all alike, graphs compare quickly."""
    return NodeDef(cls, names, (ARRAY,) * len(names))


def policy_for(fields: Fields) -> Policy:
    # What `jax.tree.map` put in the place of an array can be anything, so it is not refused.
    return ARGUMENT if MARKS in fields and fields[MARKS].places else STORED


def add_field(leaves: Leaves, module: Node, fields: Fields, name: str) -> Skeleton:
    value = fields[name]
    if name in module._objmod_opaque or type(value) is Hidden:
        leaves.statics.append(value)
        return Static(Identity(value))
    try:
        return leaves.add(value, policy_for(fields))
    except (Refused, RecursionError) as reason:
        raise cannot_hold(label(module, name), reason) from None


def unflatten(graph: GraphDef, arrays: Iterable[Any], kept: Sequence[Node] = ()) -> Any:
    home = here()
    modules = [blank(node.cls, home) for node in graph.structure.nodes]
    return fill_new(graph, arrays, kept, modules)


def fill_new(
    graph: GraphDef, arrays: Iterable[Any], kept: Sequence[Node], modules: Sequence[Node]
) -> Any:
    """`fill` for modules that are all blank."""
    root = fill(graph, arrays, kept, modules, map(values_of, modules))
    for node, settings in graph.settings:
        set_settings(module := modules[node], settings)
        if module._objmod_when_copied:
            module._objmod_when_copied(module, graph.structure, modules)
    return root


def fill(
    graph: GraphDef,
    arrays: Iterable[Any],
    kept: Sequence[Node],
    modules: Sequence[Node],
    targets: Iterable[Any],
) -> Any:
    """Rebuild the root, and each node's fields in its dict of `targets`, linking to `modules`."""
    structure = graph.structure
    linked = [*modules, *reversed(kept)]  # so that the link `~index` finds `kept[index]`
    remaining = iter(arrays)
    sources = remaining, map(linked.__getitem__, structure.links), iter(graph.statics)
    root = build(structure.root, *sources)
    for fields, node in zip(targets, structure.nodes, strict=True):
        for name, skeleton in zip(node.names, node.skeletons):  # noqa: B905 (the keyword is slow)
            fields[name] = next(remaining) if skeleton is ARRAY else build(skeleton, *sources)
    return root
