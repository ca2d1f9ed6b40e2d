"""Saying why a function was traced again: on request, and in a warning if it keeps happening."""

import logging
import warnings
from collections import Counter
from collections.abc import Hashable
from typing import NamedTuple

import jax

from objmod.core.base.errors import RecompileWarning
from objmod.core.base.origins import caller
from objmod.core.graphs.outlines import Difference, Outline, first_difference
from objmod.transforms.jit.tracing import Obstacle

_RETRACES_BEFORE_WARNING = 10
_CURE = (
    "Hold a changing number in an array (om.buffer() for a field), pad arrays to one shape, and "
    "pass what varies as an argument."
)

_logger = logging.getLogger("objmod")


class Seen(NamedTuple):
    """All that one trace depends on."""

    arguments: Outline  # and captured modules
    links: Outline


class Retraces:
    """The history of one function's traces."""

    def __init__(self) -> None:
        self._subject: Hashable = None
        self._last = Seen({}, {})
        self._obstacle: Obstacle | None = None
        self._causes: Counter[str] = Counter()
        self._has_warned = False

    def note(
        self, name: str, subject: Hashable, seen: Seen, obstacle: Obstacle | None, may_warn: bool
    ) -> None:
        """Note a new trace. Only those of one `subject` are compared."""
        is_first = subject != self._subject
        if is_first:
            self._subject, self._last, self._obstacle, self._causes = subject, seen, None, Counter()
        argument, link = map(_change, self._last, seen)
        # A function that is an argument changes with what it reads, which is the better clue.
        change, earlier = (
            link if link and link.path in self._last.links else argument or link,
            self._obstacle,
        )
        self._last, self._obstacle = seen, obstacle
        if jax.explain_cache_misses.value:
            _logger.warning(
                "om.filter_jit traced %s at %s:%d: %s.",
                name,
                *caller(),
                _why(is_first, change, earlier),
            )
        if not may_warn:
            return
        if earlier and obstacle and obstacle.cure:
            self._warn(
                f"{name} is traced again on every call, since {obstacle.cause}.\n{obstacle.cure}"
            )
        elif cause := (argument or change).path if change else earlier and earlier.cause:
            self._causes[cause] += 1
            if self._causes[cause] == _RETRACES_BEFORE_WARNING:
                if change:
                    cause = (
                        f"{change.path} keeps changing, this time from {change.was} to {change.now}"
                    )
                times = _RETRACES_BEFORE_WARNING
                self._warn(f"{name} has been traced again {times} times because {cause}.\n{_CURE}")

    def _warn(self, message: str) -> None:
        if not self._has_warned:
            self._has_warned = True
            warnings.warn_explicit(message, RecompileWarning, *caller())


def _change(old: Outline, new: Outline) -> Difference | None:
    """A path that both have is the better cause: the others may follow from it."""
    common = {path: found for path, found in new.items() if path in old}
    return first_difference({path: old[path] for path in common}, common) or first_difference(
        old, new
    )


def _why(is_first: bool, change: Difference | None, earlier: Obstacle | None) -> str:
    if change:
        return f"{change.path} changed from {change.was} to {change.now}"
    if earlier:
        return f"the last trace could not be kept, since {earlier.cause}"
    if is_first:
        return "this is its first call"
    return "JAX's settings, an array's sharding or weak type, or the sharing of modules changed"
