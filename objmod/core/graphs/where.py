"""A `where` selects modules and records by path or class, as a filter selects arrays."""

from collections.abc import Iterable, Sequence
from fnmatch import fnmatchcase
from types import EllipsisType, UnionType
from typing import Any, TypeAlias

from objmod.core.base.errors import BadTypeError
from objmod.core.base.kinds import is_kind
from objmod.core.base.node import Node
from objmod.core.base.origins import warn_caller
from objmod.core.graphs.filters import All, Not
from objmod.core.graphs.layout import Layout
from objmod.core.trees.messages import describe, nothing_matched

Where: TypeAlias = "str | type | UnionType | EllipsisType | All | Not | tuple[Where, ...]"


def parts_of(where: Any) -> list[Any]:
    """The globs and classes in `where`. Raises if it holds anything else."""
    if isinstance(where, Not):
        return parts_of(where.filter)
    if isinstance(where, tuple | All):
        parts = where if isinstance(where, tuple) else where.filters
        return [found for part in parts for found in parts_of(part)]
    if isinstance(where, str | type | UnionType | EllipsisType) and not is_kind(where):
        return [where]
    shown = f"A {describe(where)} instance" if isinstance(where, Node) else describe(where)
    raise BadTypeError(
        f"{shown} does not select modules.\nUse a glob such as 'blocks.*.mlp', a module class, "
        "or a tuple, om.All(...) or om.Not(...) of those."
    )


def name_if_selected(where: Any, paths: Sequence[str], module: Node | None) -> str | None:
    """The first of its `paths` by which `where` selects a module, or else a record."""
    if not _matches(where, paths, module):
        return None
    return next((path for path in paths if _matches(where, [path], module)), paths[0])


def _matches(where: Any, paths: Sequence[str], module: Node | None) -> bool:
    if isinstance(where, str):
        # For records, `*.loss` also finds the root's own `loss`.
        globs = [where, where.removeprefix("*.")] if module is None else [where]
        return any(fnmatchcase(path, glob) for path in paths for glob in globs)
    if isinstance(where, Not):
        return not _matches(where.filter, paths, module)
    if isinstance(where, tuple | All):
        combine, parts = (any, where) if isinstance(where, tuple) else (all, where.filters)
        return combine(_matches(part, paths, module) for part in parts)
    return where is ... or (module is not None and isinstance(module, where))


def paths_for(where: Any, layout: Layout) -> dict[int, list[str]]:
    """Each node's paths, depth first. Only a glob needs more than the first."""
    if any(isinstance(part, str) for part in parts_of(where)):
        return layout.all_module_paths
    return {node: [path] for node, path in layout.module_paths.items()}


def warn_of_unused_globs(
    what: str, where: Any, modules: Iterable[str], records: Sequence[str] = ()
) -> None:
    """Warn of each glob in `where` that matches none of the paths of `modules` and `records`."""
    modules = [*modules]
    for glob in dict.fromkeys(part for part in parts_of(where) if isinstance(part, str)):
        if not any(fnmatchcase(path, glob) for path in modules) and not _matches(
            glob, records, None
        ):
            warn_caller(str(nothing_matched(what, glob, [*records, *filter(None, modules)])))
