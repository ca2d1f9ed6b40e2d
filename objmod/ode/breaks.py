"""Keeping the steps of one lane from crossing a break, whether it was declared or is found.

A break is one floating-point time. The field is evaluated one float away from it on either side,
so it does not matter to which side a comparison assigns the time itself.
"""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.lax import stop_gradient
from jaxtyping import Array, Bool, Float

from objmod.ode.inputs import Inputs
from objmod.ode.readings import differ
from objmod.ode.step import Time, unfused
from objmod.ode.system import System, direction, least_step

_SAMPLES = 16  # between two turns a value may still rise and fall, if it is a sum of others


def beside(ts: Float[Array, " times"], t: Time, side: int) -> Time:
    """The time just after `t` in the order of `ts`, or with a `side` of -1 just before it."""
    ts, t = stop_gradient((ts, t))
    way, least = side * direction(ts), least_step(ts)
    following = jnp.nextafter(t, jnp.where(way > 0, jnp.finfo(t.dtype).max, jnp.finfo(t.dtype).min))
    return jnp.where(abs(following - t) < least, t + way * least, following)


def bisected(
    is_past: Callable[[Any], Bool[Array, ""]], before: Any, after: Any, least: Any
) -> tuple[Any, Any]:
    """The two neighbouring floats, or two within `least`, between which `is_past` turns true."""

    def middle(ends: Any) -> Any:
        return ends[0] + (ends[1] - ends[0]) / 2

    def is_open(ends: Any) -> Any:
        return (
            (abs(ends[1] - ends[0]) > least) & (middle(ends) != ends[0]) & (middle(ends) != ends[1])
        )

    def halved(ends: Any) -> Any:
        flag = is_past(point := middle(ends))
        return jnp.where(flag, ends[0], point), jnp.where(flag, point, ends[1])

    return jax.lax.while_loop(is_open, halved, (before, after))


def declared(system: System, inputs: Inputs) -> Float[Array, " breaks"]:
    return inputs.args[system.equation.place_of_breaks]


def _modes(system: System, inputs: Inputs, t: Time) -> Any:
    ends = inputs.ts[0], inputs.ts[-1]
    t = jnp.clip(t, jnp.minimum(*ends), jnp.maximum(*ends))
    return system.timed.modes(*stop_gradient(system.field_inputs(None, t, inputs.args)))


def _first_found(system: System, inputs: Inputs, t: Time, target: Time) -> Time:
    start, stop = beside(inputs.ts, t, 1), beside(inputs.ts, target, -1)
    first = _modes(system, inputs, start)

    def has_changed(t: Time) -> Bool[Array, ""]:
        return differ(first, _modes(system, inputs, t))

    shares = np.linspace(0, 1, _SAMPLES + 1, dtype=t.dtype)
    points = jnp.where(shares == 1, stop, start + shares * (stop - start))
    is_past = system.at_each(has_changed, points[1:]) & (direction(inputs.ts) * (stop - start) > 0)
    places = np.arange(_SAMPLES + 1, dtype=np.int32)
    is_clear = places <= jnp.min(jnp.where(is_past, places[:-1], _SAMPLES))
    way, is_found = direction(inputs.ts), jnp.any(is_past)
    before = way * jnp.max(jnp.where(is_clear, way * points, way * start))
    after = way * jnp.min(jnp.where(is_clear, way * stop, way * points))
    _, after = bisected(
        has_changed, jnp.where(is_found, before, after), after, least_step(inputs.ts)
    )
    return jnp.where(is_found, after, target)


def clipped(system: System, inputs: Inputs, t: Time, target: Time, event_ts: Any = None) -> Time:
    """`target`, or the first break or known event that a step from `t` would meet before it."""
    inputs, t, target = inputs._replace(ts=stop_gradient(inputs.ts)), *stop_gradient((t, target))
    way, known = direction(inputs.ts), [] if event_ts is None else [event_ts]
    if system.equation.has_breaks:
        known.append(stop_gradient(declared(system, inputs)))
    for times in known:
        ahead = jnp.where(way * times > way * t, way * times, way * target)
        target = way * jnp.minimum(way * target, jnp.min(ahead))
    if system.timed:
        target = _first_found(system, inputs, t, target)
    return -way * system.largest(-way * target)


def is_break(system: System, inputs: Inputs, t: Time) -> Bool[Array, ""]:
    flag = jnp.zeros_like(t, bool)
    if system.equation.has_breaks:
        flag |= jnp.any(declared(system, inputs) == t)
    if system.timed:
        flag |= differ(*[_modes(system, inputs, beside(inputs.ts, t, side)) for side in (-1, 1)])
    return flag


def keeping_inside(system: System, inputs: Inputs, t0: Time, t1: Time) -> Callable[[Time], Time]:
    """A function that moves a time of the step inwards, if it lies on a break at either end."""
    if not system.has_breaks:
        return lambda t: t
    t0, t1 = stop_gradient((t0, t1))

    def moved(t: Time, side: int) -> Time:
        # Knots are not looked up: most steps end at one, and moving the others does no harm.
        is_moved = system.equation.has_knots or is_break(system, inputs, t)
        return jnp.where(is_moved & (t0 != t1), beside(inputs.ts, t, side), t)

    first, last = moved(t0, 1), moved(t1, -1)
    low, high = unfused((jnp.minimum(first, last), jnp.maximum(first, last)))
    return lambda t: t + stop_gradient(jnp.clip(t, low, high) - t)
