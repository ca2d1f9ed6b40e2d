"""Which arrays *sat out* steps: they were frozen while their optimizer went on counting.

Adam corrects young moments by that count, so such an array would take steps that are far too large.
A step cannot note this in a field, since a branch or a loop must keep its structure, and a compiled
step runs no Python. So the trail has the optimizer's `step` from when each array was frozen.
"""

import functools
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import jax
import jax.core
import numpy as np

from objmod.core.base.node import Node
from objmod.core.scopes.scope import look_after
from objmod.training.following import Trail
from objmod.training.groups import Group
from objmod.training.optax_states import counted_parameters


def as_bits(paths: Iterable[str], groups: Sequence[Group]) -> int:
    """A set of paths as one number, which a checkpoint can keep."""
    chosen = set(paths)
    return sum(1 << bit for bit, path in enumerate(_all_paths(groups)) if path in chosen)


def as_paths(bits: int, groups: Sequence[Group]) -> set[str]:
    return {path for bit, path in enumerate(_all_paths(groups) if bits else ()) if bits >> bit & 1}


def _all_paths(groups: Sequence[Group]) -> list[str]:
    return [path for group in groups for path in group.paths]


def counted(groups: Sequence[Group], state: Mapping[str, Any]) -> set[str]:
    """The paths whose moments a count corrects."""
    trainer = {path: group.number for group in groups for path in group.paths}
    return {
        path
        for group in groups
        for path in counted_parameters(group.optax_state(state), group.paths)
        if trainer[path] == group.number
    }


def _count(step: Any) -> Any:
    """The number of steps of each replica that this process holds, if that is known."""
    is_known = isinstance(step, jax.Array) and not isinstance(step, jax.core.Tracer)
    if not is_known or step.is_deleted():
        return None
    return [np.asarray(shard.data).ravel().tolist() for shard in step.addressable_shards[:1]]


def watch_frozen(optimizer: Node, trail: Trail) -> None:
    """Begin to watch each array that is frozen, and stop for each that no longer is."""
    _note_steps(optimizer, trail)
    fields = optimizer._objmod_values
    frozen = trail.frozen() - as_paths(fields["_sat_out"], fields["_groups"])
    count = _count(fields["step"]) if frozen else None
    trail.frozen_at = {} if count is None else dict.fromkeys(frozen, count)
    if trail.frozen_at and not trail.is_watched:
        trail.is_watched = True
        look_after(optimizer, functools.partial(_note_steps, trail=trail))


def _note_steps(optimizer: Node, trail: Trail) -> None:
    """Put each watched array that has sat out a step in the optimizer's own fields."""
    fields = optimizer._objmod_values
    if trail.frozen_at and (count := _count(fields["step"])) is not None:
        late = {path for path, then in trail.frozen_at.items() if then != count}
        groups, state = fields["_groups"], fields["state"]
        if late and all(path in state for group in groups for path in group.entries()):
            fields["_sat_out"] |= as_bits(late & counted(groups, state), groups)
            trail.frozen_at = {p: then for p, then in trail.frozen_at.items() if p not in late}
