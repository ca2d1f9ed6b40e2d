"""What happens to one lane at a single time: an event, the flips of switches, and doses.

A step begins with the *jumps* that are due at its start, one after another. A flip leaves `y` as it
is, and matters only to derivatives.

The time of a jump may depend on what is differentiated, while the steps count as given. So the jump
is made after a *delay*, whose value is zero and whose derivatives are those of its time: `y`
follows the field for the delay, jumps, and follows the field back.
"""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax.lax import stop_gradient
from jaxtyping import Array, Bool, Float, Int

from objmod.core.base.errors import BadTypeError
from objmod.core.base.kinds import is_inexact
from objmod.ode.breaks import beside, declared
from objmod.ode.events import condition, rate_of_condition
from objmod.ode.inputs import Inputs
from objmod.ode.readings import Reader, Reading, flipped, joined
from objmod.ode.step import State, Time
from objmod.ode.system import System, choose
from objmod.ode.tableaux import TABLEAUX, Slope, tableau_step
from objmod.ode.unreached import cause_of, unknown_derivatives


class Moment(NamedTuple):
    t: Float[Array, "*lanes"]
    event_ts: Float[Array, "*lanes events"] | None  # those that are known, and then infinity


class Jump(NamedTuple):
    """One kind of jump. `due(inputs, moment)` counts those that are due.

    `apply(inputs, y, moment, number)` makes one, and gives `y` and an event's delay.
    """

    due: Callable[..., Int[Array, ""]]
    apply: Callable[..., tuple[State, Time]]


def _followed(system: System, slope: Slope, y: State, t: Time, delay: Time) -> State:
    """A method is exact in as many derivatives at a length of zero as its order says."""
    if system.order > 4 or system.coupled:
        what = (
            "no derivative, where lanes exchange values,"
            if system.coupled
            else "no fifth derivative"
        )
        raise BadTypeError(
            f"filter_odeint has {what} in the time of a break or an event.\n"
            "Apply jax.lax.stop_gradient to that time."
        )
    tableau = next(each for each in TABLEAUX.values() if each.order >= system.order)
    if system.order > 1:
        return tableau_step(tableau, slope, y, t, delay)
    # The slope's own derivative would only be multiplied by zero.
    return tableau_step(tableau, lambda *point: slope(*stop_gradient(point)), y, t, delay)


def _args(system: System, inputs: Inputs) -> list[Any]:
    """The arguments for a slope that is followed during a delay."""
    return stop_gradient(inputs.args) if system.order == 1 else inputs.args


def delay_until(level: Callable[[Time], Any], rate: Any, zero: Time, order: int) -> Time:
    """The delay that keeps `level(delay)` at its value. Each round gains one order."""
    # A level whose rate is unknown has NaN for its own derivatives, and need not spoil the others.
    delay, scale = zero, stop_gradient(1 / jnp.where(jnp.isnan(rate), 1, rate))
    for _ in range(order):
        found = level(delay)
        delay -= ((found - stop_gradient(found)) * scale).astype(zero.dtype)
    return delay


def _just_after(system: System, inputs: Inputs, t: Time) -> Time:
    """With the derivatives of `t`. At the last time there is no field beyond."""
    is_last = t == inputs.ts[-1]
    near = jnp.where(is_last, beside(inputs.ts, t, -1), beside(inputs.ts, t, 1))
    return t + stop_gradient(jnp.where(is_last & (t == inputs.ts[0]), t, near) - t)


def _count_doses(system: System, inputs: Inputs, at: Moment) -> Int[Array, ""]:
    return jnp.sum(declared(system, inputs) == at.t, dtype=jnp.int32)


def _dose(system: System, inputs: Inputs, y: State, at: Moment, number: Any) -> Any:
    breaks, zero = declared(system, inputs), jnp.zeros_like(at.t)
    is_due = breaks == at.t
    is_chosen = is_due & (jnp.cumsum(is_due) == number + 1)
    index = jnp.argmax(is_chosen).astype(jnp.int32)
    is_moving = system.moves_times or system.equation.place_of_breaks in (system.probed or ())
    if not (system.order and is_moving):
        return system.jumped("dose", y, index, inputs.args), zero
    delay = jnp.sum(jnp.where(is_chosen, breaks - at.t, 0))
    slope = functools.partial(system.slope, args=_args(system, inputs))
    t = _just_after(system, inputs, at.t)
    y = system.jumped("dose", _followed(system, slope, y, t, delay), index, inputs.args)
    return _followed(system, slope, y, t + delay, -delay), zero


def _count_events(system: System, inputs: Inputs, at: Moment) -> Int[Array, ""]:
    return jnp.any(at.event_ts == at.t).astype(jnp.int32)


def _unknown_if_it_leaps(
    system: System, inputs: Inputs, y: State, t: Time, rate: Time, is_due: Any
) -> Time:
    """Zero. Its derivatives are NaN if the condition jumps across zero, as `sign(y)` does.

    A continuous one is at zero by now, but for the error of a step.
    """
    span, limits = abs(inputs.ts[-1] - inputs.ts[0]), inputs.limits
    near = abs(rate) * span * jnp.maximum(1e-2, 10 * (limits.rtol + limits.atol))
    has_leapt = is_due & (abs(condition(system, *stop_gradient((inputs, y, t)))) > near)
    read = [*y, *filter(is_inexact, inputs.args[system.equation.place_of("condition")])]
    return unknown_derivatives(has_leapt, cause_of(read, t))


def _event(system: System, inputs: Inputs, y: State, at: Moment, _: Any) -> Any:
    zero, is_terminal = jnp.zeros_like(at.t), system.equation.is_terminal
    if not system.order:
        return y if is_terminal else system.jumped("reset", y, at.t, inputs.args), zero
    slope = functools.partial(system.slope, args=_args(system, inputs))
    before = at.t + stop_gradient(beside(inputs.ts, at.t, -1) - at.t)
    arriving = system.slope(*stop_gradient((y, before, inputs.args)))
    rate = rate_of_condition(system, inputs, y, at.t, arriving)

    def level(delay: Time) -> Any:
        moved = y if delay is zero else _followed(system, slope, y, before, delay)
        return condition(system, inputs, moved, at.t + delay)

    is_due = _count_events(system, inputs, at) > 0
    delay = delay_until(level, jnp.where(is_due, rate, 1), zero, system.order)
    delay += _unknown_if_it_leaps(system, inputs, y, at.t, rate, is_due)
    y = _followed(system, slope, y, before, delay)
    if not is_terminal:
        y = system.jumped("reset", y, at.t + delay, inputs.args)
        y = _followed(system, slope, y, _just_after(system, inputs, at.t) + delay, -delay)
    return y, delay + (at.t - stop_gradient(at.t))


class Flips(NamedTuple):
    """The values of some switches that flip at one time, of their own accord."""

    is_flipping: Bool[Array, " values"]
    earlier: list[Reading]
    rates: Float[Array, " values"]  # of their levels
    after: Time


def flips_at(system: System, reader: Reader, inputs: Inputs, t: Time) -> Flips:
    ts, t, args = stop_gradient((inputs.ts, t, inputs.args))
    after = beside(ts, t, 1)
    if system.equation.has_breaks:  # a step starts there too, and no flip may count twice
        after = jnp.where(jnp.any(declared(system, inputs) == after), t, after)

    def read(t: Time) -> tuple[Float[Array, " values"], list[Reading]]:
        readings = reader.readings(*system.field_inputs(None, t, args))
        return joined([reading.level for reading in readings]), readings

    levels, earlier = read(beside(ts, t, -1))
    later_levels, rates, later = jax.jvp(read, (after,), (jnp.ones_like(after),), has_aux=True)
    # `t % 24 < 1` also flips at 24, but its level leaps there, and the remainder is the cause.
    moment = 1024 * float(jnp.finfo(t.dtype).eps) * jnp.maximum(abs(t), abs(ts[-1] - ts[0]))
    has_leapt = abs(later_levels - levels) > abs(rates) * moment.astype(rates.dtype)
    is_flipping = flipped(earlier, later) & ~(has_leapt & reader.may_follow(later))
    return Flips(is_flipping, earlier, rates, after)


def _count_flips(system: System, inputs: Inputs, at: Moment) -> Int[Array, ""]:
    return jnp.sum(flips_at(system, system.moving, inputs, at.t).is_flipping, dtype=jnp.int32)


def _flip(system: System, inputs: Inputs, y: State, at: Moment, number: Any) -> Any:
    """Switches that flip together are taken one by one, since each time may move by itself."""
    flips, zero = flips_at(system, system.moving, inputs, at.t), jnp.zeros_like(at.t)
    rank = jnp.where(flips.is_flipping, jnp.cumsum(flips.is_flipping) - 1, -1)
    t, is_chosen = at.t + stop_gradient(flips.after - at.t), rank == number

    def level(delay: Time) -> Any:
        levels = system.moving.levels(*system.field_inputs(None, t + delay, inputs.args))
        return jnp.sum(jnp.where(is_chosen, levels, 0))

    def slope(is_held: Any, y: State, t: Time) -> State:
        given = system.field_inputs(y, t, _args(system, inputs))
        slopes = system.moving.holding(is_held, flips.earlier, *given)
        return [k.astype(x.dtype) for k, x in zip(slopes, y, strict=True)]

    rate = jnp.sum(jnp.where(is_chosen, flips.rates, 0)) + ~jnp.any(is_chosen)
    delay = delay_until(level, rate, zero, system.order)
    y = _followed(system, functools.partial(slope, rank >= number), y, t, delay)
    return _followed(system, functools.partial(slope, rank > number), y, t + delay, -delay), zero


def kinds(system: System) -> list[Jump]:
    """The kinds of jump that can matter to this solve, in the order in which they are made."""
    options = [
        (system.equation.condition is not None, _count_events, _event),
        (system.order and system.moving, _count_flips, _flip),
        (system.equation.dose is not None, _count_doses, _dose),
    ]
    return [
        Jump(functools.partial(count, system), functools.partial(apply, system))
        for is_needed, count, apply in options
        if is_needed
    ]


def repeated(
    system: System, jump: Jump, inputs: Inputs, y: State, at: Moment, count: Int[Array, ""]
) -> tuple[State, Time]:
    """`y` after the first `count` jumps of one kind, and the delay of the last."""

    def one(number: Any, was: Any) -> Any:
        return choose(number < count, jump.apply(inputs, was[0], at, number), was)

    start = y, jnp.zeros_like(at.t)
    return jax.lax.fori_loop(jnp.zeros_like(count), system.largest(count), one, start)


def apply_all(system: System, inputs: Inputs, y: State, at: Moment) -> tuple[State, Time]:
    """`y` after all the jumps that are due, and the delay of the event among them."""
    total = jnp.zeros_like(at.t)
    for jump in kinds(system):
        y, delay = repeated(system, jump, inputs, y, at, jump.due(inputs, at))
        total += delay
    return y, total
