"""Fitting an optimizer's paths to a model that may have changed since it was made."""

from collections.abc import Sequence
from typing import Any

from objmod.core.base.errors import BadValueError
from objmod.core.base.kinds import is_inexact
from objmod.core.graphs.filters import Filter
from objmod.core.graphs.graph import Flat, flatten_unchecked
from objmod.core.modules.state import State
from objmod.core.scopes.shifts import Moves
from objmod.core.trees.messages import abridge, describe
from objmod.training.groups import Group
from objmod.training.masks import trainable

_FOR_STASHES = (
    "To look at a value, pass it to om.record and read it with om.capture. To keep it, declare "
    "its field with om.buffer()."
)


def arrays_to_add(
    flat: Flat, wrt: Filter, groups: Sequence[Group], late: set[str], has_moved: bool
) -> State:
    """Those that are new or `late`. Failing any, and any move, those that `wrt` restarts."""
    unfrozen = [i for i in trainable(wrt, flat) if i not in flat.layout.frozen]
    matched = flat.by_path(i for i in unfrozen if is_inexact(flat.arrays[i]))
    known = {path for group in groups for path in group.paths}
    new = {path: x for path, x in matched.items() if path not in known or path in late}
    if new or has_moved:
        return new
    training = known - flat.by_path(flat.layout.frozen).keys() - late
    # A filter such as `om.Param`, given once too often, must not wipe all that was learned.
    if not matched or (training and training <= matched.keys()):
        others = [path for path in flat.layout.ordered_paths if path not in training]
        raise BadValueError(
            f"optimizer.add: {describe(wrt)} matches nothing new that is not frozen.\n"
            f"Call om.unfreeze first, and name only the arrays to start: {abridge(others)}."
        )
    return matched


def present_paths(flat: Flat, known: set[str], moves: Moves) -> dict[str, str | None]:
    """Where the array of each `known` path is now, if anywhere."""
    layout, names, taken = flat.layout, {}, set()
    # An array that moved comes first, since whatever had its new path has gone or moved too.
    for old in sorted(known, key=lambda path: (path not in moves, path)):
        path = moves.get(old, old)
        if path is not None and path not in layout.index_of:
            tie = layout.find(f"{path}.value")
            path = None if tie is None else layout.paths[tie]
        names[old] = path if path in layout.index_of and path not in taken else None
        taken.add(path)
    return names


def active_arrays(flat: Flat, wrt: Filter, known: dict[str, int], grads: Any) -> dict[str, int]:
    """The index of each array that a step moves, by path."""
    layout = flat.layout
    active = {layout.paths[i]: i for i in trainable(wrt, flat) if i not in layout.frozen}
    new = [path for path, i in active.items() if path not in known and is_inexact(flat.arrays[i])]
    given = flatten_unchecked(grads).layout if new else layout
    if stashed := [path for path in new if given.find(path) is None]:
        raise BadValueError(
            f"{abridge(stashed)} is new to this optimizer and has no gradient, as if the forward "
            f"pass had stored it.\n{_FOR_STASHES}"
        )
    gone = [path for path in known if path not in layout.index_of]
    if new or gone:
        slots = [flat.slots[active[path]] for path in new]
        may_be_stash = any(_is_optional(slot.module, slot.field) for slot in slots)
        raise BadValueError(
            f"The model has changed since this optimizer was made. New: {abridge(new)}. "
            f"Gone: {abridge(gone)}.\nCall optimizer.add(model, wrt) to go on with the arrays as "
            "they are now. To start again, make a new om.Optimizer(model, tx)."
            + f"\nIf the forward pass stored it: {_FOR_STASHES}"
            * may_be_stash
        )
    flat.refuse_loose(active.values(), "updated")
    return active


def _is_optional(module: Any, name: str) -> bool:
    declared = module._objmod_fields.get(name) if module is not None else None
    return declared is not None and (declared.default is None or callable(declared.default_factory))


def reshaped(old: State, new: State) -> list[str]:
    return [path for path in old if path in new and old[path].shape != new[path].shape]


def refuse_reshaped(changed: Sequence[str]) -> None:
    if changed:
        raise BadValueError(
            f"A shape has changed since this optimizer was made: {abridge(changed)}.\n"
            "Call optimizer.add(model, optimizer.wrt) to start it afresh, or make a new "
            "om.Optimizer(model, tx).\nIf the forward pass stored it, see om.record."
        )
