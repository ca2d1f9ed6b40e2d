"""The warning for an array that an optimizer counted steps for while it was frozen.

What has been frozen is noted beside the optimizer. In a field, it would change the optimizer's
structure on the first step after freezing, which a branch or a loop cannot do.
"""

import warnings
import weakref
from collections.abc import Callable, Iterable

from objmod.core.base.node import Node
from objmod.core.base.origins import caller
from objmod.core.trees.messages import abridge

# By an optimizer's id: each path that sat out a step, and whether that has been warned of.
_notes: dict[int, dict[str, bool]] = {}


def sat_out(optimizer: Node) -> dict[str, bool]:
    while (original := optimizer._objmod_home.original) and (found := original()) is not None:
        optimizer = found  # a mapped argument is a stand-in that lasts for one call
    if id(optimizer) not in _notes:
        weakref.finalize(optimizer, _notes.pop, id(optimizer))
    return _notes.setdefault(id(optimizer), {})


def note_step(
    optimizer: Node, active: Iterable[str], frozen: Iterable[str], counted: Callable[[], set[str]]
) -> None:
    """Warn once of each `active` path that sat out earlier, if it is among the `counted`."""
    notes = sat_out(optimizer)
    back = [path for path in active if notes.get(path) is False]
    if back and (late := sorted(counted().intersection(back))):
        message = (
            f"The optimizer counted steps while {abridge(late)} was frozen, so its first steps "
            "may be several times too large.\nAfter om.unfreeze, call optimizer.add(model, wrt) "
            "with a filter for those arrays, which starts their state and count afresh."
        )
        warnings.warn_explicit(message, UserWarning, *caller())
    notes |= dict.fromkeys(back, True) | {path: False for path in frozen if path not in notes}
