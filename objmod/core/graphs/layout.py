"""The structure of a graph, and the dotted path and kind that it gives each array.

A module's *first path* is the one met first, depth first and in declaration order.
"""

import functools
from collections.abc import Iterable, Iterator, Sequence
from typing import Any, NamedTuple

from objmod.core.base.errors import BadValueError, StructureError
from objmod.core.base.kinds import Buffer, Kind, Param, default_kind
from objmod.core.base.node import MARKS, NO_MARKS, Marks, Node
from objmod.core.trees.foreign import untrained_by_nnx
from objmod.core.trees.tree import ARRAY, MODULE, Skeleton, join, skeleton_leaves

ROOT = -1  # the tree around the modules, as a node index
_MOST_PATHS = 1_000_000


class NodeDef(NamedTuple):
    """One module of a graph: its class, and the name and skeleton of each field."""

    cls: type[Node]
    names: tuple[str, ...]
    skeletons: tuple[Skeleton, ...]

    @property
    def marks(self) -> Marks:
        if MARKS not in self.names:
            return NO_MARKS
        _, marks = self.skeletons[self.names.index(MARKS)].fingerprint
        return marks


class Structure(NamedTuple):
    """What two graphs must share to be equal. Static values are here as fingerprints."""

    root: Skeleton
    nodes: tuple[NodeDef, ...]
    links: tuple[int, ...]  # for each `MODULE` in the skeletons, its node, or `~index` if kept

    def fields(self) -> Iterator[tuple[int, str, Skeleton]]:
        """The node, name and skeleton of the root and of each field, in the order of the leaves."""
        yield ROOT, "", self.root
        for node, (_, names, skeletons) in enumerate(self.nodes):
            for name, skeleton in zip(names, skeletons, strict=True):
                yield node, name, skeleton


class Owner(NamedTuple):
    """The node that holds an array, and the array's path from it."""

    node: int
    path: str


class Member(NamedTuple):
    """An array or a child module within one node."""

    path: str  # from the node
    target: int  # an index into the graph's arrays, or into its nodes
    is_array: bool
    kind: type[Kind] | None


class Layout:
    """Paths and declared kinds, which the structure alone decides. Lists are by array index."""

    def __init__(self, structure: Structure):
        self.classes = [node.cls for node in structure.nodes]
        self.members: dict[int, list[Member]] = {}
        self.owners: list[Owner] = []
        self.frozen: set[int] = set()
        self.constants: set[int] = set()  # no parameters, going by an annotation or by NNX
        links, root = iter(structure.links), NodeDef(Node, ("",), (structure.root,))
        for node, definition in enumerate([root, *structure.nodes], ROOT):
            self._add_node(node, definition, links)
        self._add_shared_constants()
        self.module_paths: dict[int, str] = {}  # depth first
        self.order: list[int] = []  # array indices, depth first
        # A shared array may inherit several kinds. For each, the first path that gives it.
        self.declared: list[dict[type[Kind] | None, str]] = [{} for _ in self.owners]
        self._walk()
        self.paths = [next(iter(paths.values())) for paths in self.declared]
        self.ordered_paths = [self.paths[index] for index in self.order]
        self.shared = [index for index, kinds in enumerate(self.declared) if len(kinds) > 1]
        self.index_of = {path: index for index, path in enumerate(self.paths)}

    def _add_node(self, node: int, definition: NodeDef, links: Iterator[int]) -> None:
        marks = definition.marks
        members = self.members[node] = []
        for name, skeleton in zip(definition.names, definition.skeletons, strict=True):
            kind = marks.kind or definition.cls._objmod_kinds.get(name)
            is_for_numbers = name in definition.cls._objmod_for_numbers
            untrained = untrained_by_nnx(skeleton, name)
            for path, leaf in skeleton_leaves(skeleton, name):
                if leaf is ARRAY:
                    if is_for_numbers or path in untrained:
                        self.constants.add(len(self.owners))
                    if path in marks.frozen:
                        self.frozen.add(len(self.owners))
                    members.append(Member(path, len(self.owners), True, kind))
                    self.owners.append(Owner(node, path))
                elif leaf is MODULE and (link := next(links)) >= 0:
                    members.append(Member(path, link, False, kind))

    def _add_shared_constants(self) -> None:
        """An `om.Shared` stands for an array of the field that holds it."""
        for node, cls in enumerate(self.classes):
            for path, target, is_array, _ in self.members[node] if cls._objmod_for_numbers else ():
                is_shared = not is_array and self.classes[target]._objmod_is_shared_array
                if is_shared and path.partition(".")[0] in cls._objmod_for_numbers:
                    self.constants |= {x.target for x in self.members[target] if x.is_array}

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
                    self.declared[target].setdefault(kind, path)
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
    def all_paths(self) -> dict[int, list[str]]:
        return self._every_path(to_arrays=True)

    @functools.cached_property
    def all_module_paths(self) -> dict[int, list[str]]:
        return self._every_path(to_arrays=False)

    def _every_path(self, to_arrays: bool) -> dict[int, list[str]]:
        """For each array or each node, every path that passes no module twice, depth first."""
        found: dict[int, list[str]] = {}
        ancestors = {ROOT}
        stack = [(ROOT, "", iter(self.members[ROOT]))]
        for _ in range(_MOST_PATHS):
            if not stack:
                return found
            _, prefix, members = stack[-1]
            for path, target, is_array, _ in members:
                is_entered = not is_array and target not in ancestors
                if is_array if to_arrays else is_entered:
                    found.setdefault(target, []).append(join(prefix, path))
                if is_entered:
                    ancestors.add(target)
                    stack.append((target, join(prefix, path), iter(self.members[target])))
                    break
            else:
                ancestors.remove(stack.pop()[0])
        fix = "by kind or by class, and name each array by its first path"
        raise StructureError(
            "These modules are shared along too many paths to list them all.\n"
            f"Select {fix if to_arrays else 'them by class'}."
        )

    @functools.cached_property
    def _index_of_any(self) -> dict[str, int]:
        return {path: index for index, paths in self.all_paths.items() for path in paths}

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
        kind = next(iter(self.declared[index])) or default_kind(array)
        return Buffer if index in self.constants and issubclass(kind, Param) else kind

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
            paths = {kind or default: path for kind, path in reversed(self.declared[index].items())}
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


layout_for = functools.lru_cache(maxsize=256)(Layout)
