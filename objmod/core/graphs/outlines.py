"""Finding the path that a message should name."""

from collections.abc import Hashable, Iterator, Sequence
from typing import Any, NamedTuple, TypeAlias

from objmod.core.base.node import Node, label
from objmod.core.graphs.graph import Flat, flatten_unchecked
from objmod.core.graphs.layout import ROOT
from objmod.core.trees.messages import describe
from objmod.core.trees.tree import ARRAY, MODULE, join, skeleton_leaves

# For each path, a fingerprint and a few words. It holds no values, so it keeps nothing alive.
Outline: TypeAlias = dict[str, tuple[Hashable, str]]


class Difference(NamedTuple):
    path: str = ""
    was: str = "one type"
    now: str = "another"


def leaves_by_path(flat: Flat) -> Iterator[tuple[str, Hashable, Any]]:
    """Each leaf and module of a graph: its path, a fingerprint, and the value."""
    structure, prefixes = flat.graph.structure, {ROOT: "", **flat.layout.module_paths}
    arrays, statics, links = iter(flat.arrays), iter(flat.graph.statics), iter(structure.links)
    for node, name, skeleton in structure.fields():
        for path, leaf in skeleton_leaves(skeleton, join(prefixes[node], name)):
            if leaf is ARRAY:
                array = next(arrays)
                yield path, (array.shape, array.dtype), array
            elif leaf is not MODULE:
                yield path, leaf, next(statics)
            elif (link := next(links)) < 0:
                yield path, id(flat.kept[~link]), flat.kept[~link]
            else:
                yield path, (structure.nodes[link].cls, prefixes[link]), structure.nodes[link].cls


def outline(flat: Flat) -> Outline:
    return {path: (same, describe(value)) for path, same, value in leaves_by_path(flat)}


def first_difference(old: Outline | Flat, new: Outline | Flat) -> Difference | None:
    """The first path at which two graphs differ, and what each has there."""
    old, new = (outline(side) if isinstance(side, Flat) else side for side in (old, new))
    absent = object(), "nothing"
    for path in old | new:
        (before, was), (after, now) = old.get(path, absent), new.get(path, absent)
        if before != after:
            return Difference(path, was, f"another {now}" if was == now else now)
    return None


def locate(module: Node, name: str, roots: Sequence[Node]) -> str:
    """`module.name` for a message, with its path from the first of `roots` that holds it."""
    searched: set[int] = set()
    for root in roots:
        flat = flatten_unchecked(root, keep=lambda found: id(found) in searched)
        searched.update(map(id, flat.modules))
        for node, found in enumerate(flat.modules):
            if found is module and node > 0:
                path = join(flat.layout.module_paths[node], name)
                return f"{label(module, name)} (at {type(root).__name__}.{path})"
    return label(module, name)
