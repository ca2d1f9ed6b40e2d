"""Finding the arguments that a field only adds to its slopes, as it does a last layer's bias.

The slopes' derivative in such an *offset* is the same everywhere, so it hides nothing from `y`.
"""

from collections.abc import Sequence
from typing import Any, NamedTuple

from objmod.core.jax_internals.interpreting import Operation, Surveyor, survey
from objmod.ode.switches import MOVES

_SUMS = MOVES | {"add", "add_any", "sub", "neg", "split", "unstack"}


class _Uses(NamedTuple):
    """The positions in `args` that a value depends on."""

    added: frozenset[int] = frozenset()
    others: frozenset[int] = frozenset()


class _Finder(Surveyor):
    constant = _Uses()

    def join(self, facts: Sequence[_Uses]) -> _Uses:
        return _Uses(others=frozenset().union(*[x.added | x.others for x in facts]))

    def apply(self, operation: Operation, facts: list[_Uses]) -> tuple[list[_Uses], None] | None:
        if operation.name == "jit":
            return None
        if operation.name in _SUMS:
            fact = _Uses(*[frozenset().union(*each) for each in zip(*facts, strict=True)])
        else:
            fact = self.join(facts)
        return [fact] * len(operation.out_types), None


def find_offsets(field: Any, size: int) -> frozenset[int]:
    """Those of a jaxpr that takes `size` arrays of `y`, the time, and then `args`."""
    positions = range(len(field.invars) - size - 1)
    facts = [_Uses()] * (size + 1) + [_Uses(frozenset([position])) for position in positions]
    slopes, _ = survey(field, facts, _Finder())
    return frozenset(positions).difference(*[slope.others for slope in slopes])
