"""Forward-mode derivatives of Python floats, so that the reference owes nothing to JAX's."""

import dataclasses


@dataclasses.dataclass(frozen=True)
class Dual:
    """A value and its slopes by input. Both may be duals of a lower level."""

    level: int
    value: object
    slopes: dict

    def __add__(self, other):
        return _chain(self, other, lambda a, b: (a + b, 1.0, 1.0))

    def __mul__(self, other):
        return _chain(self, other, lambda a, b: (a * b, b, a))

    def __truediv__(self, other):
        return _chain(self, other, _quotient)

    def __rtruediv__(self, other):
        return _chain(other, self, _quotient)

    def __gt__(self, other):
        return float(self) > other

    def __float__(self):
        return float(self.value)

    __radd__, __rmul__ = __add__, __mul__


def parts(number, level):
    """The value and the slopes of `number` at the innermost level."""
    is_dual = isinstance(number, Dual) and number.level == level
    return (number.value, number.slopes) if is_dual else (number, {})


def _quotient(a, b):
    return a / b, 1 / b, -1 * a / (b * b)


def _chain(first, second, rule):
    level = max(number.level for number in (first, second) if isinstance(number, Dual))
    (a, a_slopes), (b, b_slopes) = parts(first, level), parts(second, level)
    value, by_a, by_b = rule(a, b)
    slopes = {
        n: a_slopes.get(n, 0.0) * by_a + b_slopes.get(n, 0.0) * by_b for n in a_slopes | b_slopes
    }
    return Dual(level, value, slopes)
