"""Layouts that a model declares for its own arrays. They are kept in its modules' marks."""

import dataclasses
import warnings
from collections.abc import Iterable, Mapping
from typing import Any, TypeVar

from jax.sharding import PartitionSpec

from objmod.core.base.errors import BadTypeError, BadValueError
from objmod.core.base.node import MARKS, NO_MARKS, Marks
from objmod.core.base.origins import caller
from objmod.core.graphs.filters import first_matches, matching, unused_globs
from objmod.core.graphs.graph import Flat, survey
from objmod.core.graphs.layout import ROOT
from objmod.core.modules.shared import Shared
from objmod.core.scopes.scope import fields_of, write_all
from objmod.core.trees.messages import describe, listing, nothing_matched

T = TypeVar("T")


def annotate(obj: T, rules: Mapping[Any, PartitionSpec]) -> T:
    """Say how the arrays of `obj` are to be laid out on a mesh, and return `obj`.

    Call it at the end of `__init__`. Nothing moves until `om.shard` or `om.init_sharded`. An
    annotation stays when its array is assigned to, and an array that is stacked later, as in
    `nn.Stack`, is not divided along its new leading axes.

    Args:
        obj: A module, or a pytree of modules.
        rules: A `{filter: PartitionSpec}` dict, with paths from `obj`. The first match wins, and
            replaces an earlier annotation. A spec names mesh axes, or has logical names that
            `axes=` will turn into them. A rule that matches nothing warns.

    Examples:
        >>> model = nn.Linear(2, 8, key=jax.random.key(0))
        >>> model = om.annotate(model, {"weight": jax.P(None, "hidden")})
        >>> mesh = jax.make_mesh((1,), ("model",))
        >>> jax.typeof(om.shard(model, mesh, axes={"hidden": "model"}).weight).sharding.spec[1]
        'model'
    """
    check_rules("om.annotate", rules)
    flat = survey(obj)
    chosen, specs = first_matches([*rules, ...], flat), [*rules.values(), None]
    entries: dict[int, dict[str, tuple[str, int, PartitionSpec]]] = {}
    problems = []
    for index in flat.layout.order:
        array, spec = flat.arrays[index], specs[chosen[index]]
        if spec is None or not array.ndim:  # scalars are always replicated
            continue
        node, path = flat.layout.owners[index]
        if node == ROOT:
            problems.append(f"{path}: not inside a module. {flat.how_to_hold(path)}")
        elif len(spec) > array.ndim:
            problems.append(f"{flat.layout.paths[index]}: {spec} is too long for {describe(array)}")
        entries.setdefault(node, {})[path] = path, array.ndim, spec
    if problems:
        advice = "Give at most one entry for each axis of an array. Nothing was changed."
        raise BadValueError(listing("om.annotate cannot annotate:", problems, advice))
    warn(unused_rules("om.annotate", rules, flat))
    writes = []
    for node, new in entries.items():
        marks = _marks(flat.modules[node])
        kept = [entry for entry in marks.specs if entry[0] not in new]
        marks = dataclasses.replace(marks, specs=frozenset([*kept, *new.values()]))
        writes.append((flat.modules[node], MARKS, marks))
    write_all(writes)
    return obj


def annotations_of(flat: Flat) -> dict[int, PartitionSpec]:
    """The spec of each annotated array by index, for the axes that it has now."""
    entries = {
        (node, path): (rank, spec)
        for node, module in enumerate(flat.modules)
        for path, rank, spec in _marks(module).specs
    }
    # An `om.Shared` that is put in an annotated field stands for the array that was there.
    for node, members in flat.layout.members.items():
        for path, target, is_array, _ in members:
            if (
                (node, path) in entries
                and not is_array
                and isinstance(flat.modules[target], Shared)
            ):
                entries.setdefault((target, "value"), entries[node, path])
    return {
        index: _restacked(*entries[owner], flat.arrays[index].ndim)
        for index, owner in enumerate(flat.layout.owners)
        if owner in entries
    }


def _restacked(rank_then: int, spec: PartitionSpec, rank: int) -> PartitionSpec:
    """Stacking adds leading axes, and taking one block of a stack removes them."""
    added = rank - rank_then
    entries = [*[None] * added, *spec] if added >= 0 else [*spec][-added:]
    return spec.update(partitions=entries)


def _marks(module: Any) -> Marks:
    return fields_of(module).get(MARKS, NO_MARKS)


def check_rules(name: str, rules: Any) -> None:
    for spec in rules.values() if isinstance(rules, Mapping) else [rules]:
        if spec is rules or not isinstance(spec, PartitionSpec):
            raise BadTypeError(
                f"{name} takes a dict from filter to PartitionSpec, but found {describe(spec)}.\n"
                "Write, for example, {'*.weight': jax.P('data'), ...: jax.P()}."
            )


def unused_rules(name: str, filters: Iterable[Any], flat: Flat) -> list[str]:
    """A warning for each rule that matches nothing, or else for each such glob in it."""
    return [
        str(nothing_matched(f"A rule of {name}", unused, flat.layout.ordered_paths))
        for filter in filters
        if filter is not ...
        for unused in (unused_globs(filter, flat) if matching(filter, flat) else [filter])
    ]


def warn(messages: Iterable[str]) -> None:
    for message in messages:
        warnings.warn_explicit(message, UserWarning, *caller())
