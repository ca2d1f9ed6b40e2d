"""Logical names, such as "mlp" in a spec, and the mesh axes that `axes=` gives them."""

from collections.abc import Iterable, Mapping
from typing import Any, TypeAlias

import jax
from jax.sharding import Mesh, PartitionSpec

from objmod.core.base.errors import BadTypeError, BadValueError
from objmod.core.trees.messages import abridge, describe

AxisNames: TypeAlias = Mapping[str, str | tuple[str, ...] | None]


def _names(entries: Any) -> list[Any]:
    return [name for name in jax.tree.leaves(entries) if name is not PartitionSpec.UNCONSTRAINED]


def check_axes(name: str, mesh: Mesh, axes: Any) -> None:
    if not isinstance(axes, Mapping):
        raise BadTypeError(
            f"{name} takes a dict from logical name to mesh axis as `axes`, not {describe(axes)}.\n"
            "Write, for example, axes={'mlp': 'model'}."
        )
    for logical, given in axes.items():
        if unknown := [axis for axis in _names(given) if axis not in mesh.axis_names]:
            raise BadValueError(
                f"{name}: axes[{logical!r}] names {describe(unknown[0])}, which is not an axis of "
                f"the mesh.\nChoose among {mesh.axis_names}, or None to replicate."
            )


def on_mesh_axes(spec: PartitionSpec, axes: Mapping[str, Any]) -> PartitionSpec:
    """`spec` with mesh axes for the names that `axes` has."""

    def translated(entry: Any) -> Any:
        if not any(name in axes for name in _names(entry)):
            return entry
        return tuple(_names([axes.get(name, name) for name in _names(entry)])) or None

    return spec.update(partitions=[*map(translated, spec)])


def names_in(specs: Iterable[PartitionSpec]) -> set[str]:
    return set(_names([tuple(spec) for spec in specs]))


def unused_axes(name: str, axes: AxisNames, specs: Iterable[PartitionSpec]) -> list[str]:
    """A warning for each logical name that no spec has."""
    used = names_in(specs)
    return [
        f"{name}: {logical!r} in `axes` matches nothing in any annotation or rule.\n"
        f"Choose among: {abridge(sorted(map(repr, used)))}."
        for logical in axes
        if logical not in used
    ]
