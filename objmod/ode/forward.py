"""The solve itself: one loop for all the lanes, in which each has its own time and steps.

A lane that has finished, or whose step was rejected, stays where it is for that round.
"""

import functools
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax.lax import stop_gradient
from jaxtyping import Array, Bool, Float, Int

from objmod.ode import control
from objmod.ode.failure import Report, Status, are_in_order
from objmod.ode.probe import probe_ratio
from objmod.ode.step import NODES, State, Step, interpolate, take_step
from objmod.ode.system import (
    Inputs,
    System,
    choose,
    copies,
    direction,
    has_interior,
    read_row,
    with_row,
)
from objmod.ode.tape import Record, Tape


class Position(NamedTuple):
    y: State
    t: Float[Array, "*lanes"]
    target: Float[Array, "*lanes"]  # where the next step is to end
    slope: State | None  # `None` when resuming from a checkpoint, which does not hold it


class Attempt(NamedTuple):
    step: Step
    accepted: Bool[Array, "*lanes"]
    is_finite: Bool[Array, "*lanes"]
    is_stuck: Bool[Array, "*lanes"]  # rejected, and no shorter step would move the time
    evaluations: Int[Array, "*lanes"] | int
    following: Position


def attempt(system: System, inputs: Inputs, at: Position) -> Attempt:
    """Try one step of one lane."""
    slope = functools.partial(system.slope, args=inputs.args)
    first_slope = slope(at.y, at.t) if at.slope is None else at.slope
    step = take_step(slope, at.y, at.t, at.target, first_slope)
    probed, probes = (0, 0) if system.probed is None else probe_ratio(system, inputs, step)

    given, t, target = stop_gradient((inputs._replace(args=[]), at.t, at.target))
    length, shortest = jnp.abs(target - t), control.shortest_step(given.ts, t, target)
    is_shortest = length <= 2 * shortest
    own_ratio = control.error_ratio(system, given.limits, stop_gradient(step), is_shortest)
    ratio = system.largest(jnp.maximum(own_ratio, probed))
    accepted = jnp.where(is_shortest, system.largest(own_ratio), ratio) <= 1
    proposed = control.next_length(length, ratio)
    proposed = jnp.where(accepted, proposed, jnp.minimum(proposed, length - shortest))
    following = Position(
        choose(accepted, step.y1, at.y),
        jnp.where(accepted, at.target, at.t),
        control.aim(inputs, jnp.where(accepted, target, t), proposed),
        None if at.slope is None else choose(accepted, step.last_slope, at.slope),
    )
    is_stuck = is_shortest & (~accepted | (given.limits.hmax < shortest) & (target != given.ts[-1]))
    return Attempt(
        step, accepted, jnp.isfinite(own_ratio), is_stuck, len(NODES) + probes, following
    )


class _Progress(NamedTuple):
    at: Position
    status: Int[Array, "*lanes"]
    steps: Int[Array, "*lanes"]
    rejected: Int[Array, "*lanes"]
    evaluations: Int[Array, "*lanes"]
    recent: Int[Array, "*lanes"]  # the steps tried since one of the times was last reached
    reached: Int[Array, "*lanes"]  # how many of the times


def _start(system: System, inputs: Inputs) -> tuple[_Progress, State]:
    y0, ts, limits = inputs.y0, inputs.ts, inputs.limits
    given = stop_gradient(inputs)
    slope = system.slope(y0, ts[0], inputs.args)
    length = control.first_length(system, given, stop_gradient(slope))
    is_valid = are_in_order(ts) & jnp.isfinite(ts[-1] - ts[0]) & (limits.hmax > 0)
    is_valid &= (limits.rtol >= 0) & (limits.atol >= 0) & (limits.rtol + limits.atol > 0)
    if system.coupled:
        is_valid &= jnp.all(system.largest(ts) == -system.largest(-ts))
    status = jnp.where(is_valid, Status.RUNNING, Status.BAD_INPUT).astype(jnp.int32)
    zero = jnp.zeros_like(status)
    at = Position(y0, ts[0], control.aim(inputs, given.ts[0], length), slope)
    ys = [copies(y, ts.shape[0]) for y in y0] if has_interior(ts) else []
    return _Progress(at, status, zero, zero, zero + 2, zero, is_valid.astype(jnp.int32)), ys


def _advance(system: System, inputs: Inputs, was: _Progress) -> tuple[_Progress, Step, Record]:
    tried = attempt(system, inputs, was.at)
    is_running = was.status == Status.RUNNING
    accepted = is_running & tried.accepted
    passes_a_time = accepted & _is_behind(inputs.ts, was.reached, was.at.target)
    recent = jnp.where(passes_a_time, 0, was.recent + 1)
    endings = {
        Status.OK: accepted & (was.at.target == inputs.ts[-1]),
        Status.NOT_FINITE: tried.is_stuck & ~tried.is_finite,
        Status.STUCK: tried.is_stuck,
        Status.TOO_MANY_STEPS: recent >= inputs.limits.mxstep,
    }
    status = was.status
    for ending, is_met in reversed(endings.items()):
        status = jnp.where(is_running & is_met, int(ending), status)
    at = choose(is_running, tried.following, was.at)
    steps, rejected = was.steps + accepted, was.rejected + (is_running & ~accepted)
    record = Record(was.at.y, was.at.t, was.at.target, accepted)
    evaluations = was.evaluations + jnp.where(is_running, tried.evaluations, 0)
    progress = _Progress(at, status, steps, rejected, evaluations, recent, was.reached)
    return progress, tried.step, record


def _is_behind(ts: Float[Array, " times"], index: Int[Array, ""], t: Float[Array, ""]) -> Any:
    return direction(ts) * (read_row(ts, index) - t) <= 0


def _write_outputs(
    system: System, inputs: Inputs, step: Step, accepted: Any, reached: Any, ys: State
) -> tuple[Int[Array, "*lanes"], State]:
    """Write the state at each interior time that the step has passed."""
    last = inputs.ts.shape[-1] - 1

    def is_due(inputs: Inputs, step: Step, accepted: Any, reached: Any) -> Any:
        return accepted & (reached < last) & _is_behind(inputs.ts, reached, step.t1)

    def write(inputs: Inputs, step: Step, accepted: Any, due: Any, reached: Any, ys: State) -> Any:
        row = jnp.where(due, reached, last)  # a lane with nothing due writes where the end will go
        values = interpolate(step, read_row(inputs.ts, row))
        ys = [with_row(a, b, row) for a, b in zip(ys, values, strict=True)]
        return is_due(inputs, step, accepted, reached + due), reached + due, ys

    return jax.lax.while_loop(
        lambda carry: jnp.any(carry[0]),
        lambda carry: system.map(write)(inputs, step, accepted, *carry),
        (system.map(is_due)(inputs, step, accepted, reached), reached, ys),
    )[1:]


def _conclude(system: System, inputs: Inputs, end: _Progress, ys: State) -> tuple[State, Report]:
    count = inputs.ts.shape[0]
    if has_interior(inputs.ts):
        ys = [with_row(rows, y, count - 1) for rows, y in zip(ys, end.at.y, strict=True)]
    else:
        ys = [jnp.stack(pair[-count:]) for pair in zip(inputs.y0, end.at.y, strict=True)]
    reached = jnp.where(end.status == Status.OK, count, end.reached).astype(jnp.int32)
    time = stop_gradient(end.at.t)
    return ys, Report(end.status, time, reached, end.steps, end.rejected, end.evaluations)


def solve(system: System, inputs: Inputs, checkpoints: int = 0) -> tuple[State, Report, Any]:
    """The states at the times, how it went, and a `Tape` if any checkpoints are asked for.

    The states at times that were not reached are meaningless.
    """

    def is_running(progress: _Progress) -> Bool[Array, ""]:
        return system.any(progress.status == Status.RUNNING)

    def one_round(carry: Any) -> Any:
        progress, ys, tape = carry
        progress, step, record = system.map(functools.partial(_advance, system))(inputs, progress)
        if has_interior(inputs.ts):
            reached, ys = _write_outputs(
                system, inputs, step, record.accepted, progress.reached, ys
            )
            progress = progress._replace(reached=reached)
        if tape is not None:
            tape = tape.with_top(record).pushed(system.any(record.accepted) & is_running(progress))
        return progress, ys, tape

    progress, ys = system.map(functools.partial(_start, system))(inputs)
    record = Record(
        progress.at.y, progress.at.t, progress.at.target, jnp.zeros_like(progress.status, bool)
    )
    tape = Tape.like(record, checkpoints) if checkpoints else None
    progress, ys, tape = jax.lax.while_loop(
        lambda carry: is_running(carry[0]), one_round, (progress, ys, tape)
    )
    return *system.map(functools.partial(_conclude, system))(inputs, progress, ys), tape
