"""One Runge-Kutta step of one lane, and the values between its ends.

The method is the 5(4) pair of Ch. Tsitouras, "Runge-Kutta pairs of order 5(4) satisfying only the
first column simplifying assumption" (2011). Its last slope is the first of the next step.
"""

import functools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, TypeAlias, TypeVar

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float, Inexact

State: TypeAlias = list[Inexact[Array, "..."]]
Time: TypeAlias = Float[Array, ""]
T = TypeVar("T")

NODES = (0.161, 0.327, 0.9, 0.9800255409045097, 1.0, 1.0)
# fmt: off
ROWS = (
    (0.161,),
    (-0.008480655492356989, 0.335480655492357),
    (2.8971530571054935, -6.359448489975075, 4.3622954328695815),
    (5.325864828439257, -11.748883564062828, 7.4955393428898365, -0.09249506636175525),
    (5.86145544294642, -12.92096931784711, 8.159367898576159, -0.071584973281401,
     -0.028269050394068383),
    (0.09646076681806523, 0.01, 0.4798896504144996, 1.379008574103742, -3.290069515436081,
     2.324710524099774),
)
# The solution of order five less that of order four.
ERROR = (-0.00178001105222577714, -0.0008164344596567469, 0.007880878010261995,
         -0.1447110071732629, 0.5823571654525552, -0.45808210592918697, 1 / 66)
# What lifts the cubic through a step's ends and end slopes to order four.
BULGE = (-1.0530884977290216, 0.1017, 2.490627285651253, -16.548102889244902, 47.37952196281928,
         -34.87065786149661, 2.5)
# fmt: on


class Step(NamedTuple):
    t0: Time
    t1: Time
    y0: State
    y1: State
    first_slope: State
    last_slope: State
    bulge: State
    error: State
    # How the last two stages differ, which are both at `t1`: in `y`, and in the slope.
    offset: State
    slope_offset: State
    slopes: Sequence[State]  # of its stages, or as many of them as the tape keeps


def unfused(values: T) -> T:
    """The same values, which XLA is to compute once and not copy into each kernel that reads them.

    Equal kernels are compiled once. So the forward pass, the steps taken again and the steps
    undone share theirs, wherever their inputs come from, and the first call is much quicker.
    """
    return jax.tree.map(jax.lax.optimization_barrier, values)  # one by one, so unused ones can go


def _scaled(weight: Any, array: Array) -> Array:
    # Here and below `lax` and not operators, which take twice as long to trace.
    is_number = isinstance(weight, float)
    return jax.lax.mul(array.dtype.type(weight) if is_number else weight.astype(array.dtype), array)


def _weighted_sum(weights: Sequence[Any], arrays: Sequence[Array]) -> Array:
    return functools.reduce(jax.lax.add, map(_scaled, weights, arrays))


def increments(h: Time, weights: Sequence[Any], slopes: Sequence[Sequence[Array]]) -> State:
    return [_scaled(h, _weighted_sum(weights, ks)) for ks in zip(*slopes, strict=True)]


@jax.custom_jvp
def _recalled(known: State, computed: State) -> State:
    """The value of `known` with the derivative of `computed`, whose own value goes unused."""
    return known


_recalled.defjvp(lambda primals, tangents: (primals[0], tangents[1]))
_recall = jax.jit(_recalled)  # so that its rules are traced once, and not for each stage


def take_step(
    slope: Callable[[State, Time], State],
    y0: State,
    t0: Time,
    t1: Time,
    first_slope: State,
    known: Sequence[State] = (),
    ends_only: bool = False,
) -> Step:
    """One step from `y0`.

    If it is taken again for a gradient, the slopes of its first stages may be `known`. Then no
    evaluation waits for another, and each stops short of its last layer. A step that is read at
    its `ends_only` needs no last slope, and interpolates as if both were zero.
    """
    y0, t0, t1, h, first_slope, known = unfused((y0, t0, t1, t1 - t0, first_slope, known))
    slopes, y, earlier = [first_slope], y0, y0
    for stage, (node, row) in enumerate(zip(NODES, ROWS, strict=True)):
        if stage < len(known):
            slopes[stage] = _recall(known[stage], slopes[stage])
        earlier, y = y, [*map(jax.lax.add, y0, increments(h, row, slopes))]
        if ends_only and row is ROWS[-1]:
            zeros = [*map(jnp.zeros_like, y0)]
            return Step(t0, t1, y0, y, zeros, zeros, zeros, [], [], [], [])
        slopes.append(slope(y, t1 if node == 1 else t0 + node * h))
    bulge, error = increments(h, BULGE, slopes), increments(h, ERROR, slopes)
    offsets = [*map(jax.lax.sub, y, earlier)], [*map(jax.lax.sub, slopes[-1], slopes[-2])]
    return Step(t0, t1, y0, y, first_slope, slopes[-1], bulge, error, *offsets, slopes)


def to_interpolate(step: Step) -> Step:
    """The step without what only its control and the tape read."""
    return step._replace(error=[], offset=[], slope_offset=[], slopes=[])


def interpolate(step: Step, t: Time) -> State:
    """The state at a time within the step, to order four. It is exact at both ends."""
    length = step.t1 - step.t0
    is_empty = length == 0
    fraction = jnp.where(is_empty, 1, (t - step.t0) / jnp.where(is_empty, 1, length))
    beyond = jnp.where(is_empty, t - step.t1, 0)  # zero, but it gives `t` its derivative

    return at_fraction(step, fraction, beyond)


def at_fraction(step: Step, fraction: Time, beyond: Time | float = 0.0) -> State:
    """The state after that fraction of the step, moved along the last slope by `beyond`."""
    s, rest, length = fraction, 1 - fraction, step.t1 - step.t0
    share = s * s * (3 - 2 * s)
    weights = 1 - share, share, length * s * rest**2, beyond - length * s**2 * rest, (s * rest) ** 2
    leaves = zip(step.y0, step.y1, step.first_slope, step.last_slope, step.bulge, strict=True)
    return [_weighted_sum(weights, parts) for parts in leaves]
