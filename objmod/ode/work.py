"""How much *work* the field is in one lane: the values that it makes from `y` and the time.

It decides what is worth doing for speed. No result depends on it, but for rounding.
"""

from collections.abc import Sequence
from typing import Any, NamedTuple

from objmod.core.jax_internals.interpreting import Operation, Surveyor, survey
from objmod.core.jax_internals.jaxprs import input_and_output_types
from objmod.ode.equation import Equation


class Sizes(NamedTuple):
    work: int
    state: int


class _Counter(Surveyor):
    """Its fact is whether a value depends on `y` or the time."""

    constant = False

    def __init__(self) -> None:
        self.made: list[Any] = []

    def join(self, facts: Sequence[bool]) -> bool:
        return any(facts)

    def apply(self, operation: Operation, facts: list[bool]) -> tuple[list[bool], None] | None:
        if operation.bodies:
            return None
        if any(facts):
            self.made += [getattr(aval, "size", 0) for aval in operation.out_types]
        return [any(facts)] * len(operation.out_types), None


def sizes_of(equation: Equation) -> Sizes | None:
    """`None` if they are symbolic."""
    types, counter = input_and_output_types(equation.field)[0], _Counter()
    survey(equation.field, [place <= equation.size for place in range(len(types))], counter)
    sizes = Sizes(sum(counter.made), sum(aval.size for aval in types[: equation.size]))
    return sizes if all(isinstance(size, int) for size in sizes) else None
