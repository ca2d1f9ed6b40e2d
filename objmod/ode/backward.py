"""The gradient of a solve: the steps are undone from the last to the first.

Steps that the tape has dropped are taken again from the latest record. They are told apart by
their times and not counted, so the result is still right if rounding makes them differ a little.
Events are not looked for again: steps end at the times that the forward pass found.
"""

import functools
from collections.abc import Sequence
from typing import Any, NamedTuple, TypeVar

import jax
import jax.numpy as jnp
from jax.lax import stop_gradient
from jaxtyping import Array, Bool, Float, Int

from objmod.ode import jumps
from objmod.ode.busy import sum_busy
from objmod.ode.crossings import Point
from objmod.ode.failure import Report, succeeded
from objmod.ode.forward import Solved, attempt, following
from objmod.ode.inputs import Inputs
from objmod.ode.jumps import Jump, Moment
from objmod.ode.step import State, Step, Time, interpolate, to_interpolate
from objmod.ode.system import System, choose, direction, has_interior, read_row, with_row
from objmod.ode.tape import Record, Tape, last_where
from objmod.ode.trial import Position, Trial, end_of_step, step_between, trials
from objmod.ode.unreached import with_stand_ins

T = TypeVar("T")


def _redo(
    system: System,
    inputs: Inputs,
    at: Position,
    trial: Trial,
    is_running: Any,
    end: Any,
    event_ts: Any,
) -> Any:
    step, tried = trial.step, attempt(system, inputs, at, trial, event_ts)
    overshoots = tried.accepted & (direction(inputs.ts) * (at.target - end) > 0)
    accepted = is_running & tried.accepted & ~overshoots
    moved = following(system, inputs, at, trial, tried, Point(step.y1, step.t1), event_ts)
    moved = choose(overshoots, at._replace(target=end), moved)
    has_arrived = accepted & (at.target == end)
    is_lost = is_running & tried.is_stuck & ~has_arrived
    record = Record(at.y, at.t, at.target, accepted, step.slopes)
    return choose(is_running, moved, at), has_arrived, is_lost, record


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


def _next_to_undo(
    system: System, inputs: Inputs, tape: Tape, remaining: _Remaining, is_lost: Any, event_ts: Any
) -> tuple[Record, Tape, Any]:
    """Each lane's `_last_step`. If any is missing, the steps from the tape's top are taken again.

    It also gives the tape with those steps, and the lanes that could not get to their end.
    """

    def one_round(carry: Any) -> Any:
        at, is_running, last, tape, is_lost = carry
        trial = trials(system, inputs, at, event_ts, is_running, is_rare=True)
        redo = system.map(functools.partial(_redo, system))
        at, has_arrived, is_stuck, record = redo(
            inputs, at, trial, is_running, remaining.end, event_ts
        )
        is_running &= ~has_arrived & ~is_stuck
        tape = tape.with_top(record).pushed(system.any(record.accepted) & system.any(is_running))
        last = _masked(system, inputs, has_arrived, record, last)
        return at, is_running, last, tape, is_lost | is_stuck

    top, last = tape.top(), _last_step(system, inputs, tape, remaining)
    is_ahead = system.map(_is_before)(inputs, top.t, remaining)
    at = Position(top.y, top.t, top.target, None)
    start = at, system.any(is_ahead & ~last.accepted) & is_ahead, last, tape, is_lost
    return jax.lax.while_loop(lambda carry: system.any(carry[1]), one_round, start)[2:]


def _covers(system: System, inputs: Inputs, record: Record, index: Int[Array, ""]) -> Any:
    """Whether the time at `index` was written by the record's step, or by a later one."""
    ts = inputs.ts
    ahead = direction(ts) * (read_row(ts, index) - record.t)
    is_later = ahead >= 0 if system.equation.has_jumps else ahead > 0
    return record.accepted & (index > 0) & (is_later | (record.t == ts[0]))


def _tied(ts: Float[Array, " times"], t: Time, ends: Sequence[int]) -> Time:
    """`t`, with the derivative of the last of those `ends` of `ts` that it equals."""
    t = stop_gradient(t)
    return functools.reduce(lambda t, end: jnp.where(t == ts[end], ts[end], t), ends, t)


def _start_of(system: System, inputs: Inputs, record: Record, event_ts: Any) -> Moment:
    ends = (-1, 0) if system.equation.has_jumps else (0,)
    return Moment(_tied(inputs.ts, record.t, ends), event_ts)


def _retake(
    system: System,
    ends_only: bool,
    inputs: Inputs,
    y: State,
    record: Record,
    is_used: Any,
    event_ts: Any,
) -> Step:
    """The record's step, or one of no length in a lane that has nothing to undo."""
    at = _start_of(system, inputs, record, event_ts)
    t1 = end_of_step(system, inputs, at, _tied(inputs.ts, record.target, (-1,)))
    t0, t1 = choose(is_used, (at.t, t1), (stop_gradient(jnp.nan_to_num(inputs.ts[0])),) * 2)
    return step_between(system.pulled(), inputs, y, t0, t1, None, record.slopes, ends_only)[0]


class _Varied(NamedTuple):
    """What the gradient is taken of, besides `y0` and the interior times; or that gradient."""

    ends: Float[Array, "*lanes 2"] | None  # only if it is asked for, as the field may have none
    args: dict[int, Any]

    def within(self, inputs: Inputs) -> Inputs:
        return (inputs if self.ends is None else inputs._replace(ts=self.ends)).with_args(self.args)


class _Jumps:
    """The jumps at the start of the records' steps, made again so that they can be undone."""

    def __init__(self, system: System, inputs: Inputs, record: Record, is_used: Any, event_ts: Any):
        self.system, self.inputs, self.is_used = system, inputs, is_used
        self.given = record._replace(y=[], slopes=[]), event_ts
        self.made: list[tuple[Jump, Jump, State, Any]] = []

    def _in_lanes(self, fn: Any, inputs: Inputs, *others: Any) -> Any:
        def in_lane(inputs: Inputs, given: Any, *others: Any) -> Any:
            return fn(inputs, _start_of(self.system, inputs, *given), *others)

        return self.system.map(in_lane)(inputs, self.given, *others)

    def _repeated(self, jump: Jump, y: State, count: Any) -> State:
        def in_lane(inputs: Inputs, at: Moment, y: State, count: Any) -> State:
            return jumps.repeated(self.system, jump, inputs, y, at, count)[0]

        return self._in_lanes(in_lane, self.inputs, y, count)

    def make(self, y: State) -> State:
        for jump, pulled in zip(
            *map(jumps.kinds, (self.system, self.system.pulled())), strict=True
        ):
            count = jnp.where(self.is_used, self._in_lanes(jump.due, self.inputs), 0)
            self.made.append((jump, pulled, y, count))
            y = self._repeated(jump, y, count)
        return y

    def undo(self, varied: _Varied, delays_bar: Any, bars: tuple[State, _Varied]) -> Any:
        """`bars`, the gradients of `y` and of `varied`, as they are before the jumps."""

        def delay_bar(_: Inputs, at: Moment, delays_bar: Any) -> Any:
            if delays_bar is None:
                return jnp.zeros_like(at.t)
            return jnp.sum(jnp.where(at.event_ts == at.t, delays_bar, 0))

        def undo_last(jump: Jump, pulled: Jump, first: State, carry: Any) -> Any:
            left, (y_bar, varied_bar) = carry
            is_due, number = left > 0, jnp.maximum(left - 1, 0)

            def in_lane(inputs: Inputs, at: Moment, y: State, number: Any, is_due: Any) -> Any:
                return choose(
                    is_due, pulled.apply(inputs, y, at, number), (y, jnp.zeros_like(at.t))
                )

            def apply(y: State, varied: _Varied) -> Any:
                return self._in_lanes(in_lane, varied.within(self.inputs), y, number, is_due)

            _, pull_back = jax.vjp(apply, self._repeated(jump, first, number), varied)
            by_y, more = pull_back((y_bar, self._in_lanes(delay_bar, self.inputs, delays_bar)))
            y_bar = _masked(self.system, self.inputs, is_due, by_y, y_bar)
            return number, (y_bar, jax.tree.map(jnp.add, varied_bar, more))

        for *kind, count in reversed(self.made):
            body = functools.partial(undo_last, *kind)
            _, bars = jax.lax.while_loop(lambda x: self.system.any(x[0] > 0), body, (count, bars))
        return bars


def _masked(system: System, inputs: Inputs, flags: Any, new: T, old: T) -> T:
    return system.map(lambda _, *given: choose(*given))(inputs, flags, new, old)


def _read_outputs(
    system: System, inputs: Inputs, step: Step, record: Record, ys_bar: State, *carry: Any
) -> tuple[Int[Array, "*lanes"], Float[Array, "*lanes times"] | None, Step]:
    """Pull the cotangents at the interior times within the step back to it, and to those times."""

    def read(
        inputs: Inputs, step: Step, record: Record, ys_bar: State, index: Any, *bars: Any
    ) -> Any:
        due = _covers(system, inputs, record, index)
        t = jnp.where(due, read_row(inputs.ts, index), step.t1)
        cotangent = [jnp.where(due, read_row(y, index), 0) for y in ys_bar]
        more, t_bar = jax.vjp(interpolate, step, t)[1](cotangent)
        ts_bar = None if bars[0] is None else with_row(bars[0], t_bar, jnp.where(due, index, 0))
        return index - due, ts_bar, jax.tree.map(jnp.add, bars[1], more)

    def is_due(inputs: Inputs, record: Record, index: Any) -> Any:
        return _covers(system, inputs, record, index)

    return jax.lax.while_loop(
        lambda carry: jnp.any(system.map(is_due)(inputs, record, carry[0])),
        lambda carry: system.map(read)(inputs, step, record, ys_bar, *carry),
        (*carry, jax.tree.map(jnp.zeros_like, step)),
    )


class _Bars(NamedTuple):
    """The gradients so far that each lane has of its own."""

    unread: Int[Array, "*lanes"]  # the index of the last interior time that is yet to be undone
    y: State
    # These two are `None` unless the times' gradient is asked for.
    interior: Float[Array, "*lanes times"] | None
    ends: Float[Array, "*lanes 2"] | None


class _ToUndo(NamedTuple):
    record: Record
    is_used: Bool[Array, "*lanes"]
    is_lost: Bool[Array, "*lanes"]  # its steps could not be taken again, so gradients are NaN
    event_ts: Float[Array, "*lanes events"] | None
    solved_bar: Solved


def _undo(
    system: System, inputs: Inputs, given: _ToUndo, was: _Bars, args_bar: dict[int, Any]
) -> tuple[_Bars, dict[int, Any]]:
    """The gradients as they are before the records' steps, and the jumps at their starts."""
    record, is_used, is_lost, event_ts, (ys_bar, delays_bar) = given
    ends = None if was.ends is None else _ends(inputs.ts)
    varied = _Varied(ends, {i: inputs.args[i] for i in args_bar})
    made = _Jumps(system, inputs, record, is_used, event_ts)
    y = made.make(record.y)

    is_at_knots = system.equation.has_knots and not system.moves_times  # which end steps
    ends_only = is_at_knots or not has_interior(inputs.ts)

    def take(y: State, varied: _Varied) -> Step:
        retake = system.map(functools.partial(_retake, system, ends_only))
        return retake(varied.within(inputs), y, record, is_used, event_ts)

    y1_bar = _masked(system, inputs, is_used, was.y, [*map(jnp.zeros_like, y)])
    index, interior_bar = was.unread, was.interior
    if has_interior(inputs.ts):
        step, pull_back = jax.vjp(lambda *x: to_interpolate(take(*x)), y, varied)
        index, interior_bar, step_bar = _read_outputs(
            system, inputs, step, record, ys_bar, index, interior_bar
        )
        bars = pull_back(step_bar._replace(y1=jax.tree.map(jnp.add, step_bar.y1, y1_bar)))
    else:
        bars = jax.vjp(lambda *x: take(*x).y1, y, varied)[1](y1_bar)
    y_bar = _masked(system, inputs, is_used, bars[0], was.y)
    varied_bar = jax.tree.map(jnp.add, _Varied(was.ends, args_bar), bars[1])
    y_bar, varied_bar = made.undo(varied, delays_bar, (y_bar, varied_bar))
    # After the loop, this would be one more kernel for each gradient.
    factor, bars = jnp.where(system.any(is_lost), jnp.nan, 1), (y_bar, interior_bar, varied_bar)
    y_bar, interior_bar, varied_bar = jax.tree.map(lambda x: x * factor.astype(x.dtype), bars)
    return _Bars(index, y_bar, interior_bar, varied_bar.ends), varied_bar.args


def _ends(ts: Float[Array, "*lanes times"]) -> Float[Array, "*lanes 2"]:
    return jnp.stack([ts[..., 0], ts[..., -1]], -1)


class _Undoing(NamedTuple):
    tape: Tape
    remaining: _Remaining
    is_lost: Bool[Array, "*lanes"]
    bars: _Bars
    args_bar: dict[int, Any]


def gradient(
    system: System,
    inputs: Inputs,
    report: Report,
    tape: Tape,
    solved_bar: Solved,
    wanted: Sequence[int],
    wants_times: bool,
) -> Inputs:
    """The gradients of `y0`, of `ts` if it is wanted, and of the arguments at `wanted`."""
    count, ys_bar, event_ts = inputs.ts.shape[-1], solved_bar.ys, report.event_ts

    def prepare(inputs: Inputs, record: Record, report: Report) -> tuple[Record, Any]:
        # An idle lane still meets the field, and must not add `0 * NaN` to a shared gradient.
        is_used = _covers(system, inputs, record, jnp.maximum(report.reached - 1, 0))
        if (times := report.event_ts) is not None:
            is_ahead = jnp.isfinite(times) & (direction(inputs.ts) * (times - record.t) >= 0)
            is_used |= record.accepted & (jnp.any(is_ahead) | succeeded(report.status))
        idle = [*map(jnp.nan_to_num, inputs.y0)], jax.tree.map(jnp.zeros_like, record.slopes)
        y, slopes = choose(is_used, (record.y, record.slopes), idle)
        return record._replace(y=y, slopes=slopes), is_used

    def undo_round(was: _Undoing) -> _Undoing:
        record, tape, is_lost = _next_to_undo(
            system, inputs, was.tape, was.remaining, was.is_lost, event_ts
        )
        record, is_used = system.map(prepare)(inputs, record, report)
        given = _ToUndo(record, is_used, is_lost, event_ts, solved_bar)
        undo = functools.partial(_undo, system)
        bars = sum_busy(system, undo, is_used | is_lost, inputs, given, was.bars, was.args_bar)
        is_finished = is_lost | (record.accepted & (record.t == inputs.ts[..., 0]))
        end = jnp.where(record.accepted, stop_gradient(record.t), was.remaining.end)
        remaining = _Remaining(end, was.remaining.has_steps & ~is_finished)
        tape = tape.trimmed(system.any(system.map(_is_before)(inputs, tape.rows.t, remaining)))
        return _Undoing(tape, remaining, is_lost, *bars)

    def seed(inputs: Inputs, report: Report, ys_bar: State) -> tuple[Any, State]:
        is_ok, end = succeeded(report.status), report.time
        if system.equation.has_jumps:
            end = jnp.where(is_ok, direction(inputs.ts) * jnp.inf, end)
        return end, [jnp.where(is_ok, y[-1], 0) for y in ys_bar]

    def conclude(inputs: Inputs, y_bar: State, ends_bar: Any, ts_bar: Any, ys_bar: State) -> Any:
        is_first_its_own = jnp.asarray(count) > 1
        pairs = zip(y_bar, ys_bar, strict=True)
        y0_bar = [a + jnp.where(is_first_its_own, b[0], 0) for a, b in pairs]
        if not wants_times:
            return y0_bar, jnp.zeros_like(inputs.ts)
        return y0_bar, ts_bar.at[0].set(ends_bar[0]).at[-1].add(ends_bar[1])

    def stand_ins(y0: State, ts: Any, chosen: dict[int, Any]) -> State:
        mapped = system.map(functools.partial(with_stand_ins, is_weighted=False))
        given = inputs._replace(y0=y0, ts=ts).with_args(chosen)
        return mapped(given, [*map(jnp.zeros_like, ys_bar)], report)

    chosen = {i: inputs.args[i] for i in wanted}
    *by_stand_ins, args_bar = jax.vjp(stand_ins, inputs.y0, inputs.ts, chosen)[1](ys_bar)
    end, y_bar = system.map(seed)(inputs, report, ys_bar)
    unread = jnp.clip(report.reached - 1, 0, jnp.maximum(count - 2, 0)).astype(jnp.int32)
    times_bars = [jnp.zeros_like(x) if wants_times else None for x in (inputs.ts, _ends(inputs.ts))]
    start = _Undoing(
        tape,
        _Remaining(end, report.steps > 0),
        jnp.zeros_like(report.status, bool),
        _Bars(unread, y_bar, *times_bars),
        args_bar,
    )
    *_, bars, args_bar = jax.lax.while_loop(
        lambda was: system.any(was.remaining.has_steps), undo_round, start
    )
    by_steps = system.map(conclude)(inputs, bars.y, bars.ends, bars.interior, ys_bar)
    y0_bar, ts_bar = jax.tree.map(jnp.add, [*by_steps], by_stand_ins)
    return Inputs(y0_bar, ts_bar, None, [*map(args_bar.get, range(len(inputs.args)))])  # pyright: ignore
