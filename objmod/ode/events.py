"""`Event`, and finding where a step of one lane meets its condition.

Just after an event the condition is zero but for rounding, so its sign says nothing. A lane
therefore remembers which *side* of zero it is on, and takes that from the condition's rate there.
"""

import dataclasses
import numbers
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.lax import stop_gradient
from jaxtyping import Array, Bool, Float

from objmod.core.base.errors import BadTypeError, BadValueError
from objmod.core.trees.messages import describe
from objmod.ode.breaks import beside, bisected
from objmod.ode.inputs import Inputs
from objmod.ode.step import State, Step, Time, interpolate
from objmod.ode.system import System, direction, least_step

_PIECES = 8  # of a step, in each of which the condition is taken for a parabola
_FINEST = 1e-4  # of the span: no condition makes a step shorter than this


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Event:
    """What `om.filter_odeint` is to do where `condition(y, t)` crosses zero.

    Both functions may use modules, whose parameters get gradients through the event's time.

    Args:
        condition: Gives a real scalar. Starting at zero is no crossing.
        reset: `reset(y, t)` gives the state from which the solve goes on. Without it the solve
            ends at the first event, which is no failure.
        direction: 1 for only the crossings from below, -1 for only those from above, or 0 for both.
        max_events: The solve fails if it meets more events than this.

    Examples:
        >>> bounce = om.Event(lambda y, t: y[0], lambda y, t: (y[0], -0.5 * y[1]))
        >>> fall = lambda y, t: (y[1], -2.0)
        >>> _, stats = om.filter_odeint(fall, (1.0, 0.0), [0, 2.2], event=bounce, stats=True)
        >>> print(*[f"{t:.3f}" for t in stats.event_ts[:3]])
        1.000 2.000 nan
    """

    condition: Callable[[Any, Any], Any]
    reset: Callable[[Any, Any], Any] | None = None
    direction: int = dataclasses.field(default=0, metadata={"static": True})
    max_events: int = dataclasses.field(default=100, metadata={"static": True})

    def __post_init__(self) -> None:
        if not isinstance(self.direction, numbers.Real) or self.direction not in (-1, 0, 1):
            raise BadValueError(f"Event.direction is {self.direction!r}. Pass -1, 0 or 1.")
        if not isinstance(self.max_events, numbers.Integral) or self.max_events < 1:
            raise BadValueError(f"Event.max_events is {self.max_events!r}. Pass a count above 0.")


def check_functions(event: Event) -> None:
    """Not done when it is made, since JAX rebuilds a pytree with anything for its leaves."""
    if not callable(event.condition):
        raise BadTypeError(f"Event.condition is {describe(event.condition)}. Pass a function.")
    if event.reset is not None and not callable(event.reset):
        raise BadTypeError(f"Event.reset is {describe(event.reset)}. Pass a function, or None.")


class Watch(NamedTuple):
    side: Float[Array, "*lanes"]  # 1, -1, or 0 while the condition has been zero from the start
    blur: Float[Array, "*lanes"]  # how far from zero the condition may have been at the last event


class Sighting(NamedTuple):
    is_met: Bool[Array, "*lanes"]
    t: Float[Array, "*lanes"]  # of the event, or else the end of the step
    watch: Watch  # for the step that starts there
    ratio: Float[Array, "*lanes"]  # above 1 if the condition changes too fast for this step


def condition(system: System, inputs: Inputs, y: State, t: Time) -> Time:
    return system.call("condition", y, t, inputs.args)[0].astype(t.dtype)


def rate_of_condition(system: System, inputs: Inputs, y: State, t: Time, slope: State) -> Time:
    inputs, y, t, slope = stop_gradient((inputs, y, t, slope))
    return rate_along(lambda y, t: condition(system, inputs, y, t), y, t, [slope])[0]


def rate_along(fn: Callable[..., Any], y: State, t: Time, slopes: list[State]) -> list[Time]:
    """How fast the scalar `fn(y, t)` changes along each slope. It needs only reverse mode."""
    by_y, by_t = jax.grad(fn, (0, 1))(y, t)
    products = [[jnp.sum((a * b).real) for a, b in zip(by_y, k, strict=True)] for k in slopes]
    return [sum((x.astype(t.dtype) for x in each), by_t) for each in products]


def _with_vertices(values: Float[Array, " ends"]) -> Float[Array, " pieces"]:
    """In each piece, the share of the step at which the parabola turns, or else the middle."""
    bends = values[2:] - 2 * values[1:-1] + values[:-2]
    bends = (jnp.concatenate([bends[:1], bends]) + jnp.concatenate([bends, bends[-1:]])) / 2
    offsets = -(values[1:] - values[:-1]) / jnp.where(bends == 0, 1, bends)
    offsets = jnp.where((bends != 0) & (abs(offsets) < 0.49), offsets, 0)
    return (offsets + 0.5 + np.arange(_PIECES, dtype=values.dtype)) / _PIECES


def look(
    system: System, inputs: Inputs, step: Step, was: Watch, has_jumped: Any, is_at_event: Any
) -> Sighting:
    """Look for the first event in a step. `has_jumped` says if `y` was set at its start."""
    inputs, step = stop_gradient((inputs, step))
    ts, length = inputs.ts, step.t1 - step.t0

    def value(t: Time) -> Time:
        return condition(system, inputs, interpolate(step, t), t)

    shares = np.linspace(0, 1, _PIECES + 1, dtype=length.dtype)
    ends = jnp.where(shares == 1, step.t1, step.t0 + shares * length)
    at_ends = system.at_each(value, ends)
    between = step.t0 + _with_vertices(at_ends) * length
    times = jnp.stack([between, ends[1:]], 1).ravel()
    values = jnp.stack([system.at_each(value, between), at_ends[1:]], 1).ravel()

    first = at_ends[0]
    rate = direction(ts) * rate_of_condition(system, inputs, step.y0, step.t0, step.first_slope)
    is_blurred = abs(first) <= jnp.where(is_at_event, was.blur, 0)
    side = jnp.where(is_blurred, jnp.where(rate == 0, was.side, jnp.sign(rate)), jnp.sign(first))
    side = jnp.where(has_jumped | (was.side == 0), side, was.side)
    side = jnp.where(side == 0, jnp.sign(values[jnp.argmax(values != 0)]), side)

    # A lane that starts a little beyond zero crosses only by going further.
    floor = jnp.minimum(side * first, 0)
    has_left = side * values < floor
    leaving = (
        -system.equation.direction * jnp.ones_like(side) if system.equation.direction else side
    )
    is_back = (jnp.cumsum(has_left) > 0) & (side * values > 0)
    is_past = jnp.where(leaving == side, has_left, is_back) & (length != 0)
    floor = jnp.where(leaving == side, floor, 0)
    is_met, index = jnp.any(is_past), jnp.argmax(is_past)
    after = jnp.where(is_met, times[index], step.t1)
    before = jnp.where(is_met, jnp.where(index > 0, times[index - 1], step.t0), after)
    before, after = bisected(lambda t: leaving * value(t) < floor, before, after, least_step(ts))

    soonest, way = beside(ts, step.t0, 1), direction(ts)
    t = jnp.where(is_met, way * jnp.clip(way * before, way * soonest, way * step.t1), step.t1)
    # A bounce lower than rounding can seem to cross zero while it rises, and a reset would then
    # send it through the floor. So it counts as an event that time cannot tell from the last.
    is_rounding = is_met & is_at_event & (leaving * way * jax.grad(value)(t) > 0)
    t = jnp.where(is_rounding, soonest, t)
    *at_event, last = jnp.unstack(system.at_each(value, jnp.stack([t, after, step.t1])))
    has_crossed = side * last < jnp.minimum(side * first, 0)
    side = jnp.where(is_met, leaving, jnp.where(has_crossed, -side, side))
    watch = Watch(side, 4 * (abs(at_event[0]) + abs(at_event[1])))

    roughness = 10 * jnp.max(abs(jnp.diff(at_ends, 4))) / jnp.max(abs(at_ends) + (at_ends == 0))
    is_long = abs(length) > _FINEST * abs(ts[-1] - ts[0])
    ratio = jnp.where(is_long & jnp.isfinite(roughness), roughness, 0)
    return Sighting(is_met, t, watch, jnp.where(jnp.isnan(first), jnp.inf, ratio))
