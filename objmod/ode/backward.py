"""The gradient of a solve: the steps are undone from the last to the first.

Steps that the tape has dropped are taken again from the latest record. They are told apart by
their times and not counted, so the result is still right if rounding makes them differ a little.
"""

import functools
from collections.abc import Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax.lax import stop_gradient
from jaxtyping import Array, Bool, Float, Int

from objmod.ode.failure import Report, Status
from objmod.ode.forward import Position, attempt
from objmod.ode.step import State, Step, interpolate, take_step
from objmod.ode.system import Inputs, System, choose, direction, has_interior, read_row, with_row
from objmod.ode.tape import Record, Tape, last_where
from objmod.ode.unreached import with_stand_ins


def _redo(system: System, inputs: Inputs, at: Position, is_running: Any, end: Any) -> Any:
    tried = attempt(system, inputs, at)
    overshoots = tried.accepted & (direction(inputs.ts) * (at.target - end) > 0)
    accepted = is_running & tried.accepted & ~overshoots
    following = choose(overshoots, at._replace(target=end), tried.following)
    has_arrived = accepted & (at.target == end)
    is_lost = is_running & tried.is_stuck & ~has_arrived
    record = Record(at.y, at.t, at.target, accepted)
    return choose(is_running, following, at), is_running & ~has_arrived & ~is_lost, is_lost, record


class _Remaining(NamedTuple):
    end: Float[Array, "*lanes"]  # the steps beyond this time are undone
    has_steps: Bool[Array, "*lanes"]


def _is_before(inputs: Inputs, t: Any, remaining: _Remaining) -> Any:
    """Whether a step from `t` is yet to be undone. A solve of no length has one such step."""
    is_earlier = direction(inputs.ts) * (t - remaining.end) < 0
    return remaining.has_steps & (is_earlier | (t == inputs.ts[0]))


def _last_step(system: System, inputs: Inputs, tape: Tape, remaining: _Remaining) -> Record:
    """In each lane, the record of the step to undo next. It is not `accepted` if it is missing.

    A lane takes it from any row, so that it spends no round on a step that was rejected.
    """

    def find(_: Inputs, rows: Record, remaining: _Remaining) -> Record:
        matches = in_use & rows.accepted & (rows.target == remaining.end) & remaining.has_steps
        row = last_where(matches, -1)
        record = jax.tree.map(lambda x: read_row(x, jnp.maximum(row, 0)), rows)
        return record._replace(accepted=row >= 0)

    in_use = tape.in_use()
    return system.map(find)(inputs, tape.rows, remaining)


def _refill(
    system: System, inputs: Inputs, tape: Tape, remaining: _Remaining, is_lost: Any
) -> tuple[Tape, Any]:
    """The tape with the steps from its top to the end, and the lanes that could not get there."""

    def one_round(carry: Any) -> Any:
        at, is_running, is_lost, tape = carry
        redo = system.map(functools.partial(_redo, system))
        at, is_running, is_lost_now, record = redo(inputs, at, is_running, remaining.end)
        tape = tape.with_top(record).pushed(system.any(record.accepted) & system.any(is_running))
        return at, is_running, is_lost | is_lost_now, tape

    top = tape.top()
    is_ahead = system.map(_is_before)(inputs, top.t, remaining)
    is_missing = is_ahead & ~_last_step(system, inputs, tape, remaining).accepted
    at = Position(top.y, top.t, top.target, None)
    start = at, system.any(is_missing) & is_ahead, is_lost, tape
    *_, is_lost, tape = jax.lax.while_loop(lambda carry: system.any(carry[1]), one_round, start)
    return tape, is_lost


def _covers(ts: Float[Array, " times"], record: Record, index: Int[Array, ""]) -> Bool[Array, ""]:
    """Whether the time at `index` was written by the record's step, or by a later one."""
    is_later = direction(ts) * (read_row(ts, index) - record.t) > 0
    return record.accepted & (index > 0) & (is_later | (record.t == ts[0]))


def _retake(system: System, inputs: Inputs, y: State, record: Record, is_used: Any) -> Step:
    """The record's step, or one of no length in a lane that has nothing to undo."""
    first, last = inputs.ts[0], inputs.ts[-1]
    t, target = stop_gradient((record.t, record.target))
    t0 = jnp.where(t == first, first, t)  # for the derivatives of the two times
    t1 = jnp.where(target == last, last, target)
    t0, t1 = choose(is_used, (t0, t1), (stop_gradient(jnp.nan_to_num(first)),) * 2)
    slope = functools.partial(system.slope, args=inputs.args, function=system.pulled)
    return take_step(slope, y, t0, t1, slope(y, t0))


def _read_outputs(
    system: System, inputs: Inputs, step: Step, record: Record, ys_bar: State, *carry: Any
) -> tuple[Int[Array, "*lanes"], Float[Array, "*lanes times"], Step]:
    """Pull the cotangents at the interior times within the step back to it, and to those times."""

    def read(
        inputs: Inputs, step: Step, record: Record, ys_bar: State, index: Any, *bars: Any
    ) -> Any:
        due = _covers(inputs.ts, record, index)
        t = jnp.where(due, read_row(inputs.ts, index), step.t1)
        cotangent = [jnp.where(due, read_row(y, index), 0) for y in ys_bar]
        more, t_bar = jax.vjp(interpolate, step, t)[1](cotangent)
        ts_bar = with_row(bars[0], t_bar, jnp.where(due, index, 0))
        return index - due, ts_bar, jax.tree.map(jnp.add, bars[1], more)

    def is_due(inputs: Inputs, record: Record, index: Any) -> Any:
        return _covers(inputs.ts, record, index)

    return jax.lax.while_loop(
        lambda carry: jnp.any(system.map(is_due)(inputs, record, carry[0])),
        lambda carry: system.map(read)(inputs, step, record, ys_bar, *carry),
        (*carry, jax.tree.map(jnp.zeros_like, step)),
    )


class _Undoing(NamedTuple):
    """Each `x_bar` is the gradient so far with respect to `x`."""

    tape: Tape
    remaining: _Remaining
    unread: Int[Array, "*lanes"]  # the index of the last interior time that is yet to be undone
    is_lost: Bool[Array, "*lanes"]
    y_bar: State
    ends_bar: Float[Array, "*lanes 2"]
    interior_bar: Float[Array, "*lanes times"]
    args_bar: dict[int, Any]


def gradient(
    system: System, inputs: Inputs, report: Report, tape: Tape, ys_bar: State, wanted: Sequence[int]
) -> Inputs:
    """The gradients of `y0`, of `ts`, and of the arguments at the positions `wanted`."""
    count = inputs.ts.shape[-1]

    def prepare(inputs: Inputs, record: Record, reached: Any) -> tuple[State, Any]:
        # An idle lane still meets the field, and must not add `0 * NaN` to a shared gradient.
        is_used = _covers(inputs.ts, record, jnp.maximum(reached - 1, 0))
        return choose(is_used, record.y, [*map(jnp.nan_to_num, inputs.y0)]), is_used

    def retake(y: State, ends: Any, chosen: dict[int, Any], record: Record, is_used: Any) -> Step:
        varied = inputs._replace(ts=ends).with_args(chosen)
        return system.map(functools.partial(_retake, system))(varied, y, record, is_used)

    def masked(_: Inputs, flag: Any, new: State, old: State) -> State:
        return choose(flag, new, old)

    def undo_round(was: _Undoing) -> _Undoing:
        tape, is_lost = _refill(system, inputs, was.tape, was.remaining, was.is_lost)
        record = _last_step(system, inputs, tape, was.remaining)
        y, is_used = system.map(prepare)(inputs, record, report.reached)
        take = functools.partial(retake, record=record, is_used=is_used)
        zeros = [*map(jnp.zeros_like, y)]
        y1_bar = system.map(masked)(inputs, is_used, was.y_bar, zeros)
        index, interior_bar = was.unread, was.interior_bar
        if has_interior(inputs.ts):
            step, pull_back = jax.vjp(take, y, ends, chosen)
            index, interior_bar, step_bar = _read_outputs(
                system, inputs, step, record, ys_bar, index, interior_bar
            )
            bars = pull_back(step_bar._replace(y1=jax.tree.map(jnp.add, step_bar.y1, y1_bar)))
        else:
            bars = jax.vjp(lambda *primals: take(*primals).y1, y, ends, chosen)[1](y1_bar)
        y_bar = system.map(masked)(inputs, is_used, bars[0], was.y_bar)
        ends_bar, args_bar = jax.tree.map(jnp.add, (was.ends_bar, was.args_bar), bars[1:])
        is_finished = is_lost | (record.accepted & (record.t == ends[..., 0]))
        end = jnp.where(record.accepted, stop_gradient(record.t), was.remaining.end)
        remaining = _Remaining(end, was.remaining.has_steps & ~is_finished)
        # After the loop, this would be one more kernel for each gradient.
        factor = jnp.where(system.any(is_lost), jnp.nan, 1)
        bars = y_bar, ends_bar, interior_bar, args_bar
        bars = jax.tree.map(lambda x: x * factor.astype(x.dtype), bars)
        tape = tape.trimmed(system.any(system.map(_is_before)(inputs, tape.rows.t, remaining)))
        return _Undoing(tape, remaining, index, is_lost, *bars)

    def seed(_: Inputs, status: Any, ys_bar: State) -> State:
        return [jnp.where(status == Status.OK, y[-1], 0) for y in ys_bar]

    def conclude(_: Inputs, y_bar: State, ends_bar: Any, interior_bar: Any, ys_bar: State) -> Any:
        is_first_its_own = jnp.asarray(count) > 1
        y0_bar = [a + jnp.where(is_first_its_own, b[0], 0) for a, b in zip(y_bar, ys_bar)]  # noqa: B905
        return y0_bar, interior_bar.at[0].set(ends_bar[0]).at[-1].add(ends_bar[1])

    def stand_ins(y0: State, ts: Any, chosen: dict[int, Any]) -> State:
        varied = inputs._replace(y0=y0, ts=ts).with_args(chosen)
        mapped = system.map(functools.partial(with_stand_ins, is_weighted=False))
        return mapped(varied, [*map(jnp.zeros_like, ys_bar)], report.reached)

    ends = jnp.stack([inputs.ts[..., 0], inputs.ts[..., -1]], -1)
    chosen = {position: inputs.args[position] for position in wanted}
    *by_stand_ins, args_bar = jax.vjp(stand_ins, inputs.y0, inputs.ts, chosen)[1](ys_bar)
    start = _Undoing(
        tape,
        _Remaining(report.time, report.steps > 0),
        jnp.clip(report.reached - 1, 0, jnp.maximum(count - 2, 0)).astype(jnp.int32),
        jnp.zeros_like(report.status, bool),
        system.map(seed)(inputs, report.status, ys_bar),
        jnp.zeros_like(ends),
        jnp.zeros_like(inputs.ts),
        args_bar,
    )
    done = jax.lax.while_loop(lambda was: system.any(was.remaining.has_steps), undo_round, start)
    by_steps = system.map(conclude)(inputs, done.y_bar, done.ends_bar, done.interior_bar, ys_bar)
    y0_bar, ts_bar = jax.tree.map(jnp.add, [*by_steps], by_stand_ins)
    args_bar = [done.args_bar.get(position) for position in range(len(inputs.args))]
    return Inputs(y0_bar, ts_bar, None, args_bar)  # pyright: ignore[reportArgumentType]
