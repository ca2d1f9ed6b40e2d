"""What every solve does around its method: staging, noise, writes, and telling of failure."""

import contextlib
import warnings
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, TypeAlias

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float

from objmod.core.base.errors import SolveWarning
from objmod.core.base.origins import caller
from objmod.core.jax_internals.jaxprs import input_and_output_types, pruned, replay
from objmod.core.jax_internals.traces import EAGER, current_trace
from objmod.core.modules.rng import Rng, fork
from objmod.lifting.programs import Environment, Linked, Program
from objmod.lifting.values import conform, vary
from objmod.ode.equation import Equation, Part
from objmod.ode.failure import Report, SolveStats, Status, complaint, raise_if_failed, succeeded
from objmod.ode.field import Body, Stager
from objmod.ode.inputs import Inputs, Limits
from objmod.ode.step import State, Time
from objmod.ode.system import default_promotion
from objmod.ode.unreached import cause_of, mark_unreached, unknown_derivatives


class Result(NamedTuple):
    ys: State  # with stand-ins at the times that were not reached
    report: Report
    y: State  # where the solve ended
    t: Time
    event_ts: Float[Array, " events"] | None = None
    solution: Any = None


Method: TypeAlias = Callable[[Equation, Inputs], Result]


class Given(NamedTuple):
    """The arrays and numbers of a call, besides `y0` and `args`."""

    ts: Float[Array, " times"]
    # With fixed steps, these two only tell a jump in the slope from rounding.
    rtol: Any = 1e-6
    atol: Any = 1e-6
    hmax: Any = np.inf
    mxstep: int = 1
    breaks: Float[Array, " breaks"] | None = None
    atols: State | None = None
    key: Any = None


class _Settings(NamedTuple):
    method: Method
    blank: Equation  # all but its jaxprs
    parts: tuple[Part, ...]
    counts: tuple[int, ...]  # of each part's results
    streams: tuple[int, ...]  # their numbers in the environment
    axes: frozenset[Any]
    keeps_writes: bool
    has_stats: bool


def _part_inputs(
    settings: _Settings, number: int, program: Program, env: Environment, start: list[Any]
) -> list[Any]:
    def read(place: int) -> Any:  # parts that draw from one stream must not get the same keys
        return fork(env[place], number)[1] if number and place in settings.streams else env[place]

    values = [*start, *map(read, program.inputs)]
    return [*map(conform, values, input_and_output_types(program.jaxpr)[0])]


@default_promotion()
def _solve(
    programs: Sequence[Program],
    settings: _Settings,
    env: Environment,
    y0: State,
    field_args: list[Any],
    given: Given,
) -> Any:
    size, jaxprs, args, evaluated = len(y0), {}, [], None
    for number, (part, program) in enumerate(zip(settings.parts, programs, strict=True)):
        start = [*y0, np.int32(0) if part == "dose" else given.ts[0]]
        start += field_args if part == "field" else []
        values = _part_inputs(settings, number, program, env, start)
        jaxprs[part], is_used = pruned(program.jaxpr, settings.counts[number], inputs=size + 1)
        args += [x for x, used in zip(values, is_used, strict=True) if used][size + 1 :]
        if part == "field" and settings.keeps_writes:
            evaluated = replay(program.jaxpr, *values)
    equation = settings.blank._replace(**jaxprs)

    def varied(array: Any) -> Any:
        return vary(array, settings.axes)

    ts = varied(given.ts)
    args += jax.tree.map(varied, jax.tree.leaves((given.breaks, given.atols, given.key)))
    wide = [
        varied(y.astype(jnp.float32) if y.dtype.itemsize < 4 else y) for y in map(jnp.asarray, y0)
    ]
    limits = [
        jax.lax.convert_element_type(x, ts.dtype) for x in (given.rtol, given.atol, given.hmax)
    ]
    limits = Limits(*map(varied, [*limits, jnp.int32(given.mxstep)]))
    result = settings.method(equation, Inputs(wide, ts, limits, args))

    report, ys = result.report, result.ys
    is_reached = jnp.arange(ts.shape[0]) < report.reached
    if equation.dose is None:  # `y0` is known, even if the first step fails
        at_start = (ts == ts[0]) & ~is_reached & (report.status != Status.BAD_INPUT)
        ys = [jnp.where(at_start.reshape(-1, *[1] * y.ndim), y, x) for y, x in zip(wide, ys)]  # noqa: B905
        is_reached |= at_start
    ys = _narrowed(mark_unreached(ys, is_reached), y0)
    stats = _stats(result, y0) if settings.has_stats else None
    return ys, report.status, report.time, stats, evaluated


def _narrowed(arrays: State, y0: State) -> State:
    return [y.astype(start.dtype) for y, start in zip(arrays, y0, strict=True)]


def _stats(result: Result, y0: State) -> SolveStats:
    """Where a solve happens to fail has no derivative."""
    report, is_ok = result.report, succeeded(result.report.status)
    y = [x + unknown_derivatives(~is_ok, x) for x in result.y]
    cause = cause_of(result.y, 0 * report.time)
    t = result.t + unknown_derivatives(~is_ok, cause)
    counts = report.steps, report.rejected, report.evaluations
    ending = report.status, t, _narrowed(y, y0), result.event_ts
    return SolveStats(is_ok, *counts, result.solution, *ending)  # pyright: ignore[reportArgumentType]


def run(
    stager: Stager,
    bodies: dict[Part, Body],
    blank: Equation,
    given: Given,
    method: Method | Callable[[Program], Method],
    *,
    throw: bool,
    stats: bool,
    is_precise: bool = False,
    is_cached: bool = True,
) -> Any:
    """Solve the equation whose parts are `bodies`, and make its writes.

    If it `is_cached`, an eager solve is compiled once for each `method`, which must be comparable.
    If not, `method(program)` makes the method, from the field's program.
    """
    has_chosen = jax.default_matmul_precision.value is not None
    with (
        jax.default_matmul_precision("highest")
        if is_precise and not has_chosen
        else contextlib.nullcontext()
    ):
        stages = stager.stage(bodies, given.ts[0], jax.tree.leaves(given))
    linked, streams = Linked(stages), {}
    for number, slot in linked.slots.items():
        if isinstance(slot.module, Rng) and slot.field == "key":
            streams[number], linked.env[number] = fork(linked.env[number])

    counts = tuple(len(staged.outcome.result_skeleton.children) for staged in stages)  # pyright: ignore
    chosen: Any = method if is_cached else method(linked.programs[0])  # pyright: ignore
    flags = stager.writes == "once", bool(stats)
    settings = _Settings(chosen, blank, (*bodies,), counts, (*streams,), stager.axes, *flags)
    operands = stager.y0, stager.args.arrays, given
    if is_cached:
        ys, status, time, found, evaluated = linked.run(_solve, settings, *operands)
    else:
        ys, status, time, found, evaluated = _solve(
            linked.programs, settings, linked.env, *operands
        )

    if throw:
        ys, found = raise_if_failed(stager.name, status, time, (ys, found))
    elif current_trace() is EAGER and (message := complaint(stager.name, status, time)):
        warnings.warn_explicit(message, SolveWarning, *caller())
    if evaluated is not None:
        written = linked.programs[0].writes
        start = len(evaluated) - len(written)
        updates = [*map(streams.pop, written, evaluated[start:])]
        stages[0].outcome.commit([*evaluated[:start], *updates])
    linked.commit(streams)
    ys = stager.state.rebuild(ys)
    return (ys, found._replace(y=stager.state.rebuild(found.y))) if stats else ys
