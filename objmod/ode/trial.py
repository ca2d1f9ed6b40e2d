"""Trying the next step in each lane: the part of a round that evaluates the field."""

import functools
from collections.abc import Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float, Int

from objmod.ode import breaks, jumps, probe
from objmod.ode.busy import map_busy
from objmod.ode.crossings import Point, crossing_ratio, with_crossings
from objmod.ode.inputs import Inputs
from objmod.ode.jumps import Moment
from objmod.ode.step import State, Step, Time, take_step, to_interpolate
from objmod.ode.system import System


class Position(NamedTuple):
    y: State  # before the jumps at this time
    t: Float[Array, "*lanes"]
    target: Float[Array, "*lanes"]  # where the next step is to end
    slope: State | None  # `None` if the last step's will not do, or a checkpoint did not hold it


class Trial(NamedTuple):
    step: Step
    beyond: State | None  # the slope just after its end, if that may be a knot
    delay: Float[Array, "*lanes"]  # of an event at its start
    ratio: Float[Array, "*lanes"]  # by the checks that are made for derivatives and crossings
    probes: Int[Array, "*lanes"]  # the evaluations that those took

    @property
    def next_slope(self) -> State:
        return self.step.last_slope if self.beyond is None else self.beyond


def is_ended(system: System, at: Moment) -> Any:
    """Whether an event ends the solve here."""
    return system.equation.is_terminal and jnp.any(at.event_ts == at.t)


def end_of_step(system: System, inputs: Inputs, at: Moment, target: Time) -> Time:
    if not system.equation.has_jumps:
        return target
    return jnp.where(
        jnp.isinf(target), jnp.where(is_ended(system, at), at.t, inputs.ts[-1]), target
    )


def step_between(
    system: System,
    inputs: Inputs,
    y: State,
    t0: Time,
    t1: Time,
    first_slope: State | None = None,
    known: Sequence[State] = (),
    ends_only: bool = False,
) -> tuple[Step, list[Point]]:
    """A `take_step` with no jump in it, and the points at which it evaluated the field."""
    inside, points = breaks.keeping_inside(system, inputs, t0, t1), []

    def slope(y: State, t: Time) -> State:
        points.append(Point(y, inside(t)))
        return system.slope(y, points[-1].t, inputs.args)

    if first_slope is None:
        first_slope = slope(y, t0)
    else:
        points.append(Point(y, t0))
    step = take_step(slope, y, t0, t1, first_slope, known, ends_only)
    if ends_only:
        points.append(Point(step.y1, inside(t1)))
    if system.order and system.crossed:
        step = step._replace(y1=with_crossings(system, inputs, step.y1, points))
    return step._replace(slopes=step.slopes[: system.kept_slopes]), points


def _trial(system: System, inputs: Inputs, at: Position, event_ts: Any) -> Any:
    """Most of a `Trial`, and the first and the last time at which it evaluated the field."""
    moment = Moment(at.t, event_ts)
    y, delay = jumps.apply_all(system, inputs, at.y, moment)
    end = end_of_step(system, inputs, moment, at.target)
    step, (first, *_, last) = step_between(system, inputs, y, at.t, end, at.slope)
    ratio, beyond = jnp.zeros_like(at.t), None
    if system.equation.has_knots:  # here XLA shares with the last stage all that reads only `y`
        beyond = system.slope(step.y1, step.t1, inputs.args)
    if system.probed is not None:
        ratio = probe.growth_ratio(system, inputs, step, last.t)
    if system.crossed:
        ratio = jnp.maximum(ratio, crossing_ratio(system, inputs, step, [first, last]))
    return (step, beyond, delay, ratio), (first.t, last.t)


def trials(
    system: System, inputs: Inputs, at: Position, event_ts: Any, is_busy: Any, is_rare: bool = False
) -> Trial:
    """The next step in each lane. Where it is not busy, that is meaningless."""

    def hidden(inputs: Inputs, step: Step, is_busy: Any) -> Any:
        parts = [part & is_busy for part in probe.hidden_parts(system, inputs, step)]
        is_needed = (is_busy & probe.any_flagged(parts)).astype(jnp.int32)
        return parts, system.largest(is_needed)

    zero, none = jnp.zeros_like(at.t), jnp.zeros_like(inputs.limits.mxstep)
    states: list[Any] = [*[at.y] * 8, [at.y] * system.kept_slopes]
    blank = Step(at.t, at.t, *states)
    idle = (blank, at.y if system.equation.has_knots else None, zero, zero), (at.t, at.t)
    one, given = functools.partial(_trial, system), (at, event_ts)
    found, ends = map_busy(system, one, is_busy, inputs, given, idle, is_rare)
    step, beyond, delay, ratio = found
    if system.probed is None:
        return Trial(step, beyond, delay, ratio, none)
    parts, is_needed = system.map(hidden)(inputs, step, is_busy)
    check = functools.partial(probe.hidden_ratio, system)
    given = to_interpolate(step), ends, parts
    is_rare |= not system.switches.computes_with_time
    more = jax.lax.cond(
        system.any(is_needed > 0),
        lambda: map_busy(system, check, is_needed > 0, inputs, given, zero, is_rare),
        lambda: zero,
    )
    return Trial(step, beyond, delay, jnp.maximum(ratio, more), 1 + is_needed * probe.STAGES)
