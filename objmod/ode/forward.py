"""The solve itself: one loop for all the lanes, in which each has its own time and steps.

A lane that has finished, or whose step was rejected, stays where it is for that round.

A step begins with the jumps that are due. So where `y` may jump, a solve ends with a *closing step*
of no length, which makes those at the last time. Its target is infinity, to tell it from the step
before.
"""

import functools
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax.lax import stop_gradient
from jaxtyping import Array, Bool, Float, Int

from objmod.ode import breaks, control, events
from objmod.ode.crossings import Point
from objmod.ode.failure import Report, Status, are_in_order
from objmod.ode.inputs import Inputs
from objmod.ode.jumps import Moment
from objmod.ode.step import NODES, State, Step, Time, interpolate
from objmod.ode.system import System, choose, copies, direction, has_interior, read_row, with_row
from objmod.ode.tape import Record, Tape
from objmod.ode.trial import Position, Trial, is_ended, trials


class Attempt(NamedTuple):
    """How a `Trial` is judged."""

    accepted: Bool[Array, "*lanes"]
    is_finite: Bool[Array, "*lanes"]
    is_stuck: Bool[Array, "*lanes"]  # rejected, and no shorter step would move the time
    looks_stiff: Bool[Array, "*lanes"]
    evaluations: Int[Array, "*lanes"] | int
    proposed: Float[Array, "*lanes"]  # the length of the next step
    sighting: events.Sighting | None


def aim(system: System, inputs: Inputs, at: Moment, length: Time) -> Time:
    """The target of a step of about that length. If it is the last time, it has its derivative."""
    ts, t = inputs.ts, stop_gradient(at.t)
    if system.has_breaks:  # so that the floats beside one end of a step are not those of the other
        length = jnp.maximum(length, 1.6 * control.shortest_step(stop_gradient(ts), t))
    target = control.aim(inputs, t, length)
    if system.has_breaks or at.event_ts is not None:
        target = breaks.clipped(system, inputs, t, target, at.event_ts)
        target = jnp.where(target == ts[-1], ts[-1], target)
    if not system.equation.has_jumps:
        return target
    return jnp.where((t == ts[-1]) | is_ended(system, at), direction(ts) * jnp.inf, target)


def attempt(
    system: System,
    inputs: Inputs,
    at: Position,
    trial: Trial,
    event_ts: Any,
    watch: events.Watch | None = None,
) -> Attempt:
    """Judge one step of one lane. It looks for a new event only if it is given a `watch`."""
    # The step must meet its own tolerance. The other checks give way where time is too coarse.
    step, moment, ratios, sighting = trial.step, Moment(at.t, event_ts), [trial.ratio], None
    if watch is not None:
        sighting = _look(system, inputs, step, moment, watch)
        ratios.append(sighting.ratio)
    ts, hmax, t, target = stop_gradient((inputs.ts, inputs.limits.hmax, at.t, step.t1))
    length, shortest = jnp.abs(target - t), control.shortest_step(ts, t, target)
    is_shortest = length <= 2 * shortest
    own_ratio = control.error_ratio(system, inputs, stop_gradient(step), is_shortest)
    if sighting is not None:
        own_ratio = jnp.where(jnp.isinf(sighting.ratio), jnp.inf, own_ratio)
    ratio = system.largest(functools.reduce(jnp.maximum, ratios, own_ratio))
    accepted = jnp.where(is_shortest, system.largest(own_ratio), ratio) <= 1
    proposed = control.next_length(length, ratio)
    proposed = jnp.where(accepted, proposed, jnp.minimum(proposed, length - shortest))
    is_cramped = (hmax < shortest) & (target != ts[-1]) & (length > 0)
    return Attempt(
        accepted,
        jnp.isfinite(own_ratio),
        is_shortest & (~accepted | is_cramped),
        control.looks_stiff(stop_gradient(step)),
        len(NODES) + (at.slope is None or system.equation.has_knots) + trial.probes,
        proposed,
        sighting,
    )


def _look(system: System, inputs: Inputs, step: Step, at: Moment, watch: Any) -> events.Sighting:
    is_at_event = jnp.any(at.event_ts == at.t)
    has_jumped = is_at_event
    if system.equation.dose is not None:
        has_jumped |= jnp.any(breaks.declared(system, inputs) == at.t)
    return events.look(system, inputs, step, watch, has_jumped, is_at_event)


def following(
    system: System,
    inputs: Inputs,
    at: Position,
    trial: Trial,
    tried: Attempt,
    end: Point,
    event_ts: Any,
) -> Position:
    """Where a lane is after a step that was to get it to `end`. A closing step leaves it be."""
    moves = tried.accepted
    if system.equation.has_jumps:
        moves &= jnp.isfinite(at.target)
    t = jnp.where(moves, end.t, at.t)
    return Position(
        choose(moves, end.y, at.y),
        t,
        aim(system, inputs, Moment(t, event_ts), tried.proposed),
        None if at.slope is None else choose(moves, trial.next_slope, at.slope),
    )


class _Events(NamedTuple):
    ts: Float[Array, "*lanes events"]
    delays: Float[Array, "*lanes events"]
    watch: events.Watch


class _Progress(NamedTuple):
    at: Position
    status: Int[Array, "*lanes"]
    steps: Int[Array, "*lanes"]
    rejected: Int[Array, "*lanes"]
    evaluations: Int[Array, "*lanes"]
    stiff: Int[Array, "*lanes"]  # the steps tried that looked stiff
    recent: Int[Array, "*lanes"]  # the steps tried since one of the times was last reached
    reached: Int[Array, "*lanes"]  # how many of the times
    closed: State | None  # the state after the closing step, if there is one
    events: _Events | None


def are_valid(system: System, inputs: Inputs) -> Bool[Array, ""]:
    ts, limits = inputs.ts, inputs.limits
    is_valid = are_in_order(ts) & (limits.hmax > 0)
    is_valid &= (limits.rtol >= 0) & (limits.atol >= 0) & (limits.rtol + limits.atol > 0)
    if system.coupled:
        is_valid &= jnp.all(system.largest(ts) == -system.largest(-ts))
    return is_valid


def start(system: System, inputs: Inputs) -> tuple[_Progress, State]:
    y0, ts, equation = inputs.y0, inputs.ts, system.equation
    slope = system.slope(y0, ts[0], inputs.args)
    length = control.first_length(system, *stop_gradient((inputs, slope)))
    is_valid = are_valid(system, inputs) & jnp.isfinite(ts[-1] - ts[0])
    status = jnp.where(is_valid, Status.RUNNING, Status.BAD_INPUT).astype(jnp.int32)
    zero, none_yet = jnp.zeros_like(status), None
    if equation.condition is not None:
        blank = jnp.zeros_like(ts[0])
        delays = copies(blank, equation.max_events)
        none_yet = _Events(delays + jnp.inf, delays, events.Watch(blank, blank))
    target = aim(system, inputs, Moment(ts[0], none_yet and none_yet.ts), length)
    is_carried = equation.has_knots or not (system.has_breaks or equation.has_jumps)
    at = Position(y0, ts[0], target, slope if is_carried else None)
    ys = [copies(y, ts.shape[0]) for y in y0] if has_interior(ts) else []
    counts = zero, zero, zero + 2, zero, zero, is_valid.astype(jnp.int32)
    return _Progress(at, status, *counts, y0 if equation.has_jumps else None, none_yet), ys


def _with_sighting(
    inputs: Inputs, was: _Events, trial: Trial, tried: Attempt, accepted: Any
) -> tuple[_Events, Point, Bool[Array, ""]]:
    """The events after a step, where it ends, and whether they have become too many."""
    step, sighting = trial.step, tried.sighting
    assert sighting is not None
    is_met, is_free = accepted & sighting.is_met, jnp.isinf(was.ts)
    # Bounces that time is too coarse to tell apart would go on for ever, or through the floor.
    is_crowded = abs(was.ts - sighting.t) <= 4 * control.shortest_step(inputs.ts, sighting.t)
    is_too_many = is_met & (~jnp.any(is_free) | jnp.any(is_crowded))
    is_next = is_met & ~is_too_many & is_free & (jnp.cumsum(is_free) == 1)
    found = _Events(
        jnp.where(is_next, sighting.t, was.ts),
        jnp.where(accepted & (was.ts == step.t0), trial.delay, was.delays),
        choose(accepted, sighting.watch, was.watch),
    )
    early = Point(interpolate(step, sighting.t), sighting.t)
    return found, choose(sighting.t == step.t1, Point(step.y1, step.t1), early), is_too_many


def next_trials(system: System, inputs: Inputs, progress: _Progress) -> Trial:
    event_ts, is_busy = progress.events and progress.events.ts, progress.status == Status.RUNNING
    return trials(system, inputs, progress.at, event_ts, is_busy)


def advance(
    system: System, inputs: Inputs, was: _Progress, trial: Trial
) -> tuple[_Progress, Record]:
    known, has_jumps = was.events, system.equation.has_jumps
    tried = attempt(system, inputs, was.at, trial, known and known.ts, known and known.watch)
    is_running = was.status == Status.RUNNING
    accepted = is_running & tried.accepted
    end, endings = Point(trial.step.y1, trial.step.t1), {}
    is_done = accepted & (jnp.isinf(was.at.target) if has_jumps else end.t == inputs.ts[-1])
    if known is not None:
        endings[Status.EVENT] = is_done & is_ended(system, Moment(was.at.t, known.ts))
        known, end, is_too_many = _with_sighting(inputs, known, trial, tried, accepted)
        endings[Status.TOO_MANY_EVENTS] = is_too_many
    passes_a_time = accepted & _is_behind(inputs.ts, was.reached, end.t)
    recent = jnp.where(passes_a_time, 0, was.recent + 1)
    endings |= {
        Status.OK: is_done,
        Status.NOT_FINITE: tried.is_stuck & ~tried.is_finite,
        Status.STUCK: tried.is_stuck,
        Status.TOO_MANY_STEPS: recent >= inputs.limits.mxstep,
    }
    status = was.status
    for ending, is_met in reversed(endings.items()):
        status = jnp.where(is_running & is_met, int(ending), status)
    at = following(system, inputs, was.at, trial, tried, end, known and known.ts)
    progress = _Progress(
        choose(is_running, at, was.at),
        status,
        was.steps + accepted,
        was.rejected + (is_running & ~accepted),
        was.evaluations + jnp.where(is_running, tried.evaluations, 0),
        was.stiff + (is_running & tried.looks_stiff),
        recent,
        was.reached,
        choose(accepted, end.y, was.closed) if has_jumps else None,
        known,
    )
    target = (
        was.at.target if known is None else jnp.where(accepted & ~is_done, end.t, was.at.target)
    )
    return progress, Record(was.at.y, was.at.t, target, accepted, trial.step.slopes)


def _is_behind(ts: Float[Array, " times"], index: Int[Array, ""], t: Float[Array, ""]) -> Any:
    return direction(ts) * (read_row(ts, index) - t) <= 0


def _write_outputs(
    system: System, inputs: Inputs, step: Step, record: Record, reached: Any, ys: State
) -> tuple[Int[Array, "*lanes"], State]:
    """Write the state at each interior time that the step has passed.

    Where `y` may jump, a time at the end of a step is left to the next, which makes the jumps.
    """
    last, record = inputs.ts.shape[-1] - 1, record._replace(y=[], slopes=[])

    def is_due(inputs: Inputs, step: Step, record: Record, reached: Any) -> Any:
        is_due = record.accepted & (reached < last) & _is_behind(inputs.ts, reached, step.t1)
        if system.equation.has_jumps:
            is_due &= direction(inputs.ts) * (read_row(inputs.ts, reached) - record.target) < 0
        return is_due

    def write(inputs: Inputs, step: Step, record: Record, due: Any, reached: Any, ys: State) -> Any:
        row = jnp.where(due, reached, last)  # a lane with nothing due writes where the end will go
        values = interpolate(step, read_row(inputs.ts, row))
        ys = [with_row(a, b, row) for a, b in zip(ys, values, strict=True)]
        return is_due(inputs, step, record, reached + due), reached + due, ys

    return jax.lax.while_loop(
        lambda carry: jnp.any(carry[0]),
        lambda carry: system.map(write)(inputs, step, record, *carry),
        (system.map(is_due)(inputs, step, record, reached), reached, ys),
    )[1:]


class Solved(NamedTuple):
    """The last of the states is that at which the solve ended, whenever that was."""

    ys: State
    delays: Float[Array, "*lanes events"] | None  # zeros with the derivatives of the events' times


def _conclude(system: System, inputs: Inputs, end: _Progress, ys: State) -> tuple[Solved, Report]:
    count, last = inputs.ts.shape[0], end.at.y if end.closed is None else end.closed
    if has_interior(inputs.ts):
        ys = [with_row(rows, y, count - 1) for rows, y in zip(ys, last, strict=True)]
    else:
        ys = [jnp.stack(pair[-count:]) for pair in zip(inputs.y0, last, strict=True)]
    reached = jnp.where(end.status == Status.OK, count, end.reached).astype(jnp.int32)
    has_run_out = (end.status == Status.TOO_MANY_STEPS) | (end.status == Status.STUCK)
    is_stiff = has_run_out & (2 * end.stiff > end.steps + end.rejected)
    status, time = jnp.where(is_stiff, int(Status.STIFF), end.status), stop_gradient(end.at.t)
    counts = end.steps, end.rejected, end.evaluations
    report = Report(status, time, reached, *counts, end.events and end.events.ts)
    return Solved(ys, end.events and end.events.delays), report


def solve(system: System, inputs: Inputs, checkpoints: int = 0) -> tuple[Solved, Report, Any]:
    """The states at the times, how it went, and a `Tape` if any checkpoints are asked for.

    The states at times that were not reached are meaningless.
    """

    def is_running(progress: _Progress) -> Bool[Array, ""]:
        return system.any(progress.status == Status.RUNNING)

    def one_round(carry: Any) -> Any:
        progress, ys, tape = carry
        trial = next_trials(system, inputs, progress)
        progress, record = system.map(functools.partial(advance, system))(inputs, progress, trial)
        if has_interior(inputs.ts):
            reached, ys = _write_outputs(system, inputs, trial.step, record, progress.reached, ys)
            progress = progress._replace(reached=reached)
        if tape is not None:
            tape = tape.with_top(record).pushed(system.any(record.accepted) & is_running(progress))
        return progress, ys, tape

    progress, ys = system.map(functools.partial(start, system))(inputs)
    y, t = progress.at.y, progress.at.t
    tape = Tape.blank(y, t, checkpoints, system.kept_slopes) if checkpoints else None
    progress, ys, tape = jax.lax.while_loop(
        lambda carry: is_running(carry[0]), one_round, (progress, ys, tape)
    )
    return *system.map(functools.partial(_conclude, system))(inputs, progress, ys), tape
