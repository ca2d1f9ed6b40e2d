"""The dotted path and the kind of each array in a graph.

A module's *first path* is the one met first, depth first and in declaration order.
"""

import functools
import itertools
from collections.abc import Hashable, Iterable, Iterator, Sequence
from typing import Any, NamedTuple, TypeAlias

from objmod.core.errors import BadValueError, StructureError
from objmod.core.graph import Flat, GraphDef, describe, flatten
from objmod.core.kinds import Frozen, Kind, default_kind
from objmod.core.node import MARKS, NO_MARKS, Node, label
from objmod.core.scope import escaped_error
from objmod.core.static import parts_within
from objmod.core.traces import any_escaped
from objmod.core.tree import ARRAY, MODULE, join, spec_leaves

# By path, a key and a few words. It holds no values, so remembering it keeps nothing alive.
Outline: TypeAlias = dict[str, tuple[Hashable, str]]

ROOT = -1  # the tree around the modules, as a node index
_MOST_PATHS = 1_000_000


class Member(NamedTuple):
    """An array or a child module within one node."""

    path: str  # from the node
    target: int  # an index into the graph's arrays, or into its nodes
    is_array: bool
    kind: type[Kind] | None


class Layout:
    """Paths and declared kinds, which the structure alone decides. Lists are by array index."""

    def __init__(self, key: Any):
        root_spec, nodes, links = key
        self.classes: list[type[Node]] = [cls for cls, _, _ in nodes]
        self.members: dict[int, list[Member]] = {}
        self.homes: list[tuple[int, str]] = []  # the node, and the path from it
        self.frozen: set[int] = set()
        remaining_links = iter(links)
        for node, (cls, names, specs) in enumerate([(Node, ("",), (root_spec,)), *nodes], ROOT):
            self._add_node(node, cls, dict(zip(names, specs, strict=True)), remaining_links)
        self.module_paths: dict[int, str] = {}  # depth first
        self.order: list[int] = []  # array indices, depth first
        self.declared: list[list[tuple[type[Kind] | None, str]]] = [[] for _ in self.homes]
        self._walk()
        self.paths = [declared[0][1] for declared in self.declared]
        self.ordered_paths = [self.paths[index] for index in self.order]
        self.shared = [index for index, kinds in enumerate(self.declared) if len(kinds) > 1]
        self.index_of = {path: index for index, path in enumerate(self.paths)}

    def _add_node(self, node: int, cls: type[Node], specs: Any, links: Iterator[int]) -> None:
        marks = specs[MARKS][1][1] if MARKS in specs else NO_MARKS
        members = self.members[node] = []
        for name, spec in specs.items():
            kind = marks.kind or cls._objmod_kinds.get(name)
            for path, leaf in spec_leaves(spec, name):
                if leaf is ARRAY:
                    if path in marks.frozen:
                        self.frozen.add(len(self.homes))
                    members.append(Member(path, len(self.homes), True, kind))
                    self.homes.append((node, path))
                elif leaf is MODULE and (link := next(links)) >= 0:
                    members.append(Member(path, link, False, kind))

    def _walk(self) -> None:
        """Visit each node once for each kind that it inherits, never going back up a cycle."""
        self.children: dict[int, set[int]] = {node: set() for node in self.members}
        visited: set[tuple[int, Any]] = set()
        ancestors = {ROOT}
        stack: list[Any] = [(ROOT, "", None, iter(self.members[ROOT]))]
        while stack:
            node, prefix, inherited, members = stack[-1]
            for path, target, is_array, own in members:
                path, kind = join(prefix, path), own or inherited
                if is_array:
                    if not self.declared[target]:
                        self.order.append(target)
                    self.declared[target].append((kind, path))
                elif target not in ancestors:
                    self.children[node].add(target)
                    if (target, kind) not in visited:
                        visited.add((target, kind))
                        ancestors.add(target)
                        self.module_paths.setdefault(target, path)
                        stack.append((target, path, kind, iter(self.members[target])))
                        break
            else:
                ancestors.remove(stack.pop()[0])

    @functools.cached_property
    def all_paths(self) -> list[list[str]]:
        """Every path to each array that passes no module twice."""
        found: list[list[str]] = [[] for _ in self.homes]
        ancestors = {ROOT}
        stack = [(ROOT, "", iter(self.members[ROOT]))]
        for _ in range(_MOST_PATHS):
            if not stack:
                return found
            _, prefix, members = stack[-1]
            for path, target, is_array, _ in members:
                if is_array:
                    found[target].append(join(prefix, path))
                elif target not in ancestors:
                    ancestors.add(target)
                    stack.append((target, join(prefix, path), iter(self.members[target])))
                    break
            else:
                ancestors.remove(stack.pop()[0])
        raise StructureError(
            "These modules are shared along too many paths to list them all.\n"
            "Select by kind or by class, and name each array by its first path."
        )

    @functools.cached_property
    def _index_of_any(self) -> dict[str, int]:
        return {path: index for index, paths in enumerate(self.all_paths) for path in paths}

    def find(self, path: str) -> int | None:
        """The index of the array at `path`, which may be any of its paths."""
        index = self.index_of.get(path)
        return self._index_of_any.get(path) if index is None else index

    def below(self, cls: type) -> set[int]:
        """The nodes that are instances of `cls`, or below one."""
        instances = [node for node, found in enumerate(self.classes) if issubclass(found, cls)]
        return _reach(instances, self.children)

    def above(self, nodes: Iterable[int]) -> set[int]:
        """`nodes`, and the nodes that lead to one of them."""
        return _reach(nodes, self._parents)

    @functools.cached_property
    def _parents(self) -> dict[int, set[int]]:
        parents: dict[int, set[int]] = {node: set() for node in self.members}
        for node, members in self.members.items():
            for member in members:
                if node != ROOT and not member.is_array:
                    parents[member.target].add(node)
        return parents

    def unfrozen_kind(self, index: int, array: Any) -> type[Kind]:
        return self.declared[index][0][0] or default_kind(array)

    def kind(self, index: int, array: Any) -> type[Kind]:
        return Frozen if index in self.frozen else self.unfrozen_kind(index, array)

    def check(self, arrays: Sequence[Any]) -> None:
        """Raise unless each array has one kind and a path of its own."""
        if len(self.index_of) < len(self.paths):
            path = next(p for i, p in enumerate(self.paths) if self.index_of[p] != i)
            raise BadValueError(
                f"Two arrays have the path {path!r}.\n"
                "Rename a dict key: keys are joined by dots, and 1 and '1' read alike."
            )
        for index in self.shared:
            default = default_kind(arrays[index])
            paths = {kind or default: path for kind, path in reversed(self.declared[index])}
            if len(paths) > 1:
                kinds = " and ".join(f"a {kind.__name__} at {paths[kind]}" for kind in paths)
                raise StructureError(
                    f"One shared array is {kinds}.\n"
                    "Give both fields the same kind, or put an om.clone(module) in one of them."
                )


def _reach(starts: Iterable[int], edges: dict[int, set[int]]) -> set[int]:
    pending = list(starts)
    reached = set(pending)
    for node in pending:
        pending += edges[node] - reached
        reached |= edges[node]
    return reached


_layout_of_key = functools.lru_cache(maxsize=256)(Layout)


def layout_of(graph: GraphDef) -> Layout:
    if not graph.layout:
        object.__setattr__(graph, "layout", _layout_of_key(graph.key))
    return graph.layout


def refuse_escaped(flat: Flat) -> None:
    if not any_escaped(flat.arrays):
        return
    for index, slot in enumerate(flat.slots()):
        if slot is not None and any_escaped([flat.arrays[index]]):
            raise escaped_error(f"{layout_of(flat.graph).paths[index]} ({label(*slot[:2])})")


def refuse_escaped_closures(graph: GraphDef) -> None:
    """Raise if a module holds a function that closes over a tracer of a finished transform."""
    escaped = [callable(value) and any_escaped(parts_within(value)) for value in graph.statics]
    if not any(escaped):
        return
    root_spec, nodes, _ = graph.key
    fields = [(None, "", root_spec)]
    fields += [
        (cls, *field) for cls, names, specs in nodes for field in zip(names, specs, strict=True)
    ]
    leaves = [(cls, *leaf) for cls, name, spec in fields for leaf in spec_leaves(spec, name)]
    statics = [(cls, path) for cls, path, leaf in leaves if leaf not in (ARRAY, MODULE)]
    for cls, path in itertools.compress(statics, escaped):
        if cls is not None:
            raise StructureError(
                f"{cls.__name__}.{path} is a function that closes over a traced value, so it "
                "cannot leave the transform.\nHold the value in an array field; for an optimizer's "
                "settings, use optax.inject_hyperparams."
            )


def survey(obj: Any) -> tuple[Flat, Layout]:
    """Flatten `obj` for a caller that will use its arrays, paths and kinds."""
    flat = flatten(obj)
    flat.refuse_hidden()
    refuse_escaped(flat)
    layout = layout_of(flat.graph)
    layout.check(flat.arrays)
    return flat, layout


def leaves_by_path(flat: Flat) -> Iterator[tuple[str, Hashable, Any]]:
    """Each leaf and module of a graph: its path, a key to compare it by, and the value."""
    root_spec, nodes, links = flat.graph.key
    prefixes = {ROOT: "", **layout_of(flat.graph).module_paths}
    arrays, statics, remaining_links = iter(flat.arrays), iter(flat.graph.statics), iter(links)
    for node, (_, names, specs) in enumerate([(Node, ("",), (root_spec,)), *nodes], ROOT):
        for name, spec in zip(names, specs, strict=True):
            for path, leaf in spec_leaves(spec, join(prefixes[node], name)):
                if leaf is ARRAY:
                    array = next(arrays)
                    yield path, (array.shape, array.dtype), array
                elif leaf is not MODULE:
                    yield path, leaf, next(statics)
                elif (link := next(remaining_links)) < 0:
                    yield path, id(flat.kept[~link]), flat.kept[~link]
                else:
                    yield path, (nodes[link][0], prefixes[link]), nodes[link][0]


def outline(flat: Flat) -> Outline:
    return {path: (key, describe(value)) for path, key, value in leaves_by_path(flat)}


def first_difference(old: Outline, new: Outline) -> tuple[str, str, str] | None:
    """The first path at which two outlines differ, and what each has there."""
    absent = object(), "nothing"
    for path in old | new:
        (old_key, was), (new_key, now) = old.get(path, absent), new.get(path, absent)
        if old_key != new_key:
            return path, was, f"another {now}" if was == now else now
    return None


def locate(module: Node, name: str, roots: Sequence[Node]) -> str:
    """`module.name` for a message, with its path from the first of `roots` that holds it."""
    searched: set[int] = set()
    for root in roots:
        flat = flatten(root, keep=lambda found: id(found) in searched)
        searched.update(map(id, flat.modules))
        for node, found in enumerate(flat.modules):
            if found is module and node > 0:
                path = join(layout_of(flat.graph).module_paths[node], name)
                return f"{label(module, name)} (at {type(root).__name__}.{path})"
    return label(module, name)
