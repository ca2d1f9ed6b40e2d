"""All that is static in an equation: its staged functions, and where their arrays lie."""

from typing import Any, Literal, NamedTuple, TypeAlias

Part: TypeAlias = Literal["field", "dose", "condition", "reset"]
PARTS: tuple[Part, ...] = "field", "dose", "condition", "reset"


class Equation(NamedTuple):
    """Each *part* is a jaxpr that takes the arrays of `y`, one scalar, and arrays of its own.

    The scalar is the time, or for a dose its index. The parts' own arrays stand in one list,
    `args`, in the order of `PARTS`. After them come the declared breaks and the arrays of `atol`,
    so that those too are mapped only where the user mapped them.
    """

    size: int  # how many arrays `y` has
    field: Any
    dose: Any = None
    condition: Any = None
    reset: Any = None
    direction: int = 0
    max_events: int = 0
    has_breaks: bool = False
    has_atols: bool = False
    # As in a CDE: the times are the field's only breaks, and at each its value is the later one.
    has_knots: bool = False

    @property
    def jaxprs(self) -> list[Any]:
        return [jaxpr for part in PARTS if (jaxpr := getattr(self, part)) is not None]

    @property
    def has_jumps(self) -> bool:
        """Whether `y` itself may jump, or the solve end early."""
        return self.dose is not None or self.condition is not None

    @property
    def is_terminal(self) -> bool:
        return self.condition is not None and self.reset is None

    def _count(self, part: Part) -> int:
        jaxpr = getattr(self, part)
        return 0 if jaxpr is None else len(jaxpr.invars) - self.size - 1

    def place_of(self, part: Part) -> slice:
        start = sum(map(self._count, PARTS[: PARTS.index(part)]))
        return slice(start, start + self._count(part))

    @property
    def place_of_breaks(self) -> int:
        return sum(map(self._count, PARTS))
