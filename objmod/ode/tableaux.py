"""The methods that take steps of a given length."""

from collections.abc import Callable
from typing import NamedTuple, TypeAlias

import jax

from objmod.ode.step import State, Time, increments

Slope: TypeAlias = Callable[[State, Time], State]


class Tableau(NamedTuple):
    order: int
    rows: tuple[tuple[float, ...], ...]  # the weights for each stage after the first, then the end


TABLEAUX = {
    "euler": Tableau(1, ((1.0,),)),
    "heun": Tableau(2, ((1.0,), (0.5, 0.5))),
    "rk4": Tableau(4, ((0.5,), (0.0, 0.5), (0.0, 0.0, 1.0), (1 / 6, 1 / 3, 1 / 3, 1 / 6))),
}
ODE_METHODS, SDE_METHODS = (*TABLEAUX, "leapfrog"), ("euler", "heun")


def _moved(y: State, h: Time, weights: tuple[float, ...], slopes: list[State]) -> State:
    used = [pair for pair in zip(weights, slopes, strict=True) if pair[0]]
    return [*map(jax.lax.add, y, increments(h, *zip(*used, strict=True)))]


def tableau_step(tableau: Tableau, slope: Slope, y: State, t: Time, h: Time) -> State:
    slopes = [slope(y, t)]
    for row in tableau.rows[:-1]:
        slopes.append(slope(_moved(y, h, row, slopes), t + sum(row) * h))
    return _moved(y, h, tableau.rows[-1], slopes)


def leapfrog_step(positions: int, slope: Slope, y: State, t: Time, h: Time) -> State:
    """Half a kick, a drift and half a kick. The first `positions` arrays of `y` are those of q."""

    def kicked(y: State, t: Time) -> State:
        return y[:positions] + _moved(y, h, (0.5,), [slope(y, t)])[positions:]

    y = kicked(y, t)
    y = _moved(y, h, (1.0,), [slope(y, t + h / 2)])[:positions] + y[positions:]
    return kicked(y, t + h)
