"""`filter_odeint`."""

import functools
import math
import warnings
from collections.abc import Callable, Sequence
from typing import Any, Literal, NamedTuple, TypeVar, overload

import jax
import jax.numpy as jnp
from jaxtyping import ArrayLike

from objmod.core.base.errors import SolveWarning
from objmod.core.base.origins import caller
from objmod.core.jax_internals.jaxprs import input_and_output_types, pruned, replay
from objmod.core.jax_internals.traces import EAGER, current_trace
from objmod.core.modules.rng import Rng, fork
from objmod.lifting.programs import Environment, Linked, Program
from objmod.lifting.tracebacks import explained
from objmod.lifting.values import conform, vary
from objmod.ode import options, primitives
from objmod.ode.failure import SolveStats, Status, complaint, raise_if_failed
from objmod.ode.field import Field
from objmod.ode.system import NO_LIMIT, Inputs, Limits, default_promotion
from objmod.ode.unreached import mark_unreached

Y = TypeVar("Y")
Writes = Literal["raise", "discard", "once"]


class _Settings(NamedTuple):
    method: Callable[..., Any]  # gives the states, a `Report`, and Diffrax's solution if it has one
    mxstep: int
    axes: frozenset[Any]
    keeps_writes: bool


def _by_default(checkpoints: int, field: Any, inputs: Inputs) -> Any:
    return *primitives.solve(field, inputs, checkpoints), None


@functools.cache  # the same object each time, so that a repeated eager solve compiles nothing
def _default_method(checkpoints: int) -> Callable[..., Any]:
    return functools.partial(_by_default, checkpoints)


@default_promotion()
def _solve(
    programs: Sequence[Program], settings: _Settings, env: Environment, given: Inputs
) -> Any:
    (program,) = programs
    jaxpr, size = program.jaxpr, len(given.y0)
    values = [*given.y0, given.ts[0], *given.args, *[env[number] for number in program.inputs]]
    values = [*map(conform, values, input_and_output_types(jaxpr)[0])]
    field, is_used = pruned(jaxpr, outputs=size, inputs=size + 1)
    args = [x for x, used in zip(values, is_used, strict=True) if used][size + 1 :]
    wide = [y.astype(jnp.float32) if y.dtype.itemsize < 4 else y for y in values[:size]]
    ts = vary(given.ts, settings.axes)
    limits = [jax.lax.convert_element_type(limit, ts.dtype) for limit in given.limits[:3]]
    limits = [vary(x, settings.axes) for x in (*limits, jnp.int32(settings.mxstep))]
    ys, report, solution = settings.method(field, Inputs(wide, ts, Limits(*limits), args))

    is_reached = jnp.arange(ts.shape[0]) < report.reached
    at_start = (ts == ts[0]) & ~is_reached & (report.status != Status.BAD_INPUT)
    ys = [jnp.where(at_start.reshape(-1, *[1] * y.ndim), y, rows) for y, rows in zip(wide, ys)]  # noqa: B905
    ys = mark_unreached(ys, is_reached | at_start)
    ys = [y.astype(start.dtype) for y, start in zip(ys, given.y0, strict=True)]
    return ys, report, solution, replay(jaxpr, *values) if settings.keeps_writes else None


@overload
def filter_odeint(
    fn: Callable[..., Y], y0: Y, ts: Any, *args: Any, stats: Literal[True], **options: Any
) -> tuple[Y, SolveStats]: ...
@overload
def filter_odeint(
    fn: Callable[..., Y], y0: Y, ts: Any, *args: Any, stats: Literal[False] = ..., **options: Any
) -> Y: ...
@overload
def filter_odeint(
    fn: Callable[..., Y], y0: Y, ts: Any, *args: Any, stats: bool, **options: Any
) -> Any: ...
@explained
def filter_odeint(
    fn: Callable[..., Y],
    y0: Y,
    ts: ArrayLike | Sequence[float],
    *args: Any,
    rtol: ArrayLike = 1.4e-8,
    atol: ArrayLike = 1.4e-8,
    mxstep: float = math.inf,
    hmax: ArrayLike = math.inf,
    checkpoints: int = 32,
    writes: Writes = "raise",
    throw: bool = False,
    stats: bool = False,
    solver: Any = None,
    **diffrax_options: Any,
) -> Any:
    """Solve `dy/dt = fn(y, t, *args)` for a vector field that may use modules.

    Derivatives reach `y0`, `ts`, `args` and whatever `fn` captures, in reverse and forward mode.
    Noise drawn from an `Rng` is fixed for one solve and fresh for the next. Under a map, each lane
    takes its own steps.

    If the solve fails, `y` is NaN at each time that it did not reach, and so is any derivative of
    those values. Outside every transform, a `SolveWarning` also gives the cause and the time.

    Args:
        fn: The vector field. It returns the structure and shapes of `y`.
        y0: The state at `ts[0]`: an array, a number, or any pytree of them.
        ts: The times, all in one direction. They may repeat.
        *args: Passed on to `fn`.
        rtol: The error allowed in one step, relative to `y`.
        atol: The error allowed in one step besides, which matters where `y` is near zero.
        mxstep: The solve fails if it needs more steps than this between two of the times.
        hmax: The longest step. Set it if the field has brief features that a step could miss.
        checkpoints: How many states a gradient stores. It recomputes the others.
        writes: What a write to a module inside `fn` does: "raise"; "discard" it; or keep it "once",
            from one evaluation at `y0` and `ts[0]`. The solve always sees the state before it.
        throw: Raise `SolveError` if the solve fails. Compiled code raises when it runs.
        stats: Return a `SolveStats` too.
        solver: A Diffrax solver, to use in place of objmod's fifth-order Runge-Kutta method.
        **diffrax_options: With `solver`, further options of `diffrax.diffeqsolve`, such as
            `adjoint`, `event`, `dt0` and `stepsize_controller`.

    Returns:
        `y` at each of the times, along a new leading axis; with `stats=True`, `(ys, stats)`.

    Examples:
        >>> ys = om.filter_odeint(lambda y, t: -y, 1.0, [0, 1, 2], rtol=1e-5, atol=1e-5)
        >>> print(*[f"{y:.3f}" for y in ys])
        1.000 0.368 0.135
    """
    options.check_options(mxstep, hmax, checkpoints, writes, throw, solver, **diffrax_options)
    options.check_tolerances(rtol, atol)
    mxstep, checkpoints = math.ceil(min(float(mxstep), NO_LIMIT)), int(checkpoints)
    field = Field(fn, y0, args, writes)
    times = options.checked_times(ts, field.y0, may_be_endless="event" in diffrax_options)
    staged = field.stage(times[0], [rtol, atol, hmax])
    linked = Linked([staged])
    streams = {}
    for number, slot in linked.slots.items():
        if isinstance(slot.module, Rng) and slot.field == "key":
            streams[number], linked.env[number] = fork(linked.env[number])

    settings = _Settings(_default_method(checkpoints), mxstep, field.axes, writes == "once")
    given = Inputs(field.y0, times, Limits(rtol, atol, hmax, None), field.args.arrays)  # pyright: ignore
    if solver is None:
        ys, report, solution, evaluated = linked.run(_solve, settings, given)
    else:
        from objmod.ode import by_diffrax  # here, since Diffrax is an extra

        method = functools.partial(
            by_diffrax.solve,
            solver=solver,
            given=diffrax_options,
            checkpoints=checkpoints,
            mxstep=mxstep,
            field=field,
            program=linked.programs[0],
        )
        outputs = _solve(linked.programs, settings._replace(method=method), linked.env, given)
        ys, report, solution, evaluated = outputs

    counts = SolveStats(
        report.status == Status.OK, report.steps, report.rejected, report.evaluations, solution
    )
    if throw:
        ys, counts = raise_if_failed(report, (ys, counts))
    elif current_trace() is EAGER and (message := complaint(report.status, report.time)):
        warnings.warn_explicit(message, SolveWarning, *caller())
    if evaluated is None:
        linked.commit(streams)
    else:
        written = linked.programs[0].writes
        start = len(evaluated) - len(written)
        updates = [*map(streams.get, written, evaluated[start:])]
        staged.outcome.commit([*evaluated[:start], *updates])
    return (field.state.rebuild(ys), counts) if stats else field.state.rebuild(ys)
