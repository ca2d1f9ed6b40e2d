"""`filter_odeint` and `filter_sdeint`."""

import functools
import math
from collections.abc import Callable, Sequence
from typing import Any, Literal, TypeVar, overload

import jax.numpy as jnp
from jaxtyping import Array, ArrayLike

from objmod.core.base.errors import BadValueError, StructureError
from objmod.core.graphs.graph import flatten
from objmod.core.modules.rng import KeySource, drawn, typed_key
from objmod.core.trees.messages import describe
from objmod.lifting.lift import atomically
from objmod.lifting.tracebacks import explained
from objmod.lifting.values import numbers_to_arrays
from objmod.ode import options as checks
from objmod.ode.adaptive import Adaptive
from objmod.ode.equation import Equation, Part
from objmod.ode.events import Event
from objmod.ode.failure import SolveStats
from objmod.ode.field import Body, Stager
from objmod.ode.fixed import Fixed
from objmod.ode.options import CHECKPOINTS, MXSTEP, NO_LIMIT, Options
from objmod.ode.running import Given, run
from objmod.ode.tableaux import SDE_METHODS

Y = TypeVar("Y")
Writes = Literal["raise", "discard", "once"]


# A number as `y0` gives an array.
@overload
def filter_odeint(
    fn: Callable[..., Any], y0: complex, ts: Any, *args: Any, stats: Literal[True], **options: Any
) -> tuple[Array, SolveStats]: ...
@overload
def filter_odeint(
    fn: Callable[..., Any],
    y0: complex,
    ts: Any,
    *args: Any,
    stats: Literal[False] = ...,
    **options: Any,
) -> Array: ...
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
    rtol: ArrayLike | None = None,
    atol: Any = None,
    mxstep: float = MXSTEP,
    hmax: ArrayLike = math.inf,
    checkpoints: int = CHECKPOINTS,
    writes: Writes = "raise",
    throw: bool = False,
    stats: bool = False,
    breaks: ArrayLike | Sequence[Any] = (),
    at_break: Callable[[Y, Any], Y] | None = None,
    event: Any = None,
    method: Literal["euler", "heun", "rk4", "leapfrog"] | None = None,
    steps: int | None = None,
    solver: Any = None,
    **diffrax_options: Any,
) -> Any:
    """Solve `dy/dt = fn(y, t, *args)` for a vector field that may use modules.

    Derivatives reach `y0`, `ts`, `args` and whatever `fn` captures, in reverse and forward mode.
    Noise drawn from an `Rng` is fixed for one solve and fresh for the next. Under a map, each lane
    takes its own steps. Where `fn` compares, rounds or looks up the time, the solver finds each
    change by itself, and ends a step there.

    If the solve fails, `y` is NaN at each time that it did not reach, and so is any derivative of
    those values. Outside every transform, a `SolveWarning` also gives the cause and the time.

    Args:
        fn: The vector field. It returns the structure and shapes of `y`.
        y0: The state at `ts[0]`: an array, a number, or any pytree of them.
        ts: The times, all in one direction. They may repeat.
        *args: Passed on to `fn`.
        rtol: The error allowed in one step, relative to `y`. By default both tolerances are about
            as fine as the dtype and the solver can meet.
        atol: The error allowed in one step besides, which matters where `y` is near zero. It may
            be an array, or a pytree like `y`.
        mxstep: The solve fails if it needs more steps than this between two of the times.
        hmax: The longest step.
        checkpoints: How many states a gradient stores. It recomputes the others.
        writes: What a write to a module inside `fn` does: "raise"; "discard" it; or keep it "once",
            from one evaluation at `y0` and `ts[0]`. The solve always sees the state before it.
        throw: Raise `SolveError` if the solve fails. Compiled code raises when it runs.
        stats: Return a `SolveStats` too.
        breaks: Further times at which a step must end. Those outside the span are ignored.
        at_break: `at_break(y, i)` gives the state after `breaks[i]`, as for a dose. An output at
            that very time is the state after it.
        event: An `om.Event`, or with `solver` a `diffrax.Event`.
        method: Take fixed steps, by "euler", "heun", "rk4", or "leapfrog" for `y = (q, p)`.
        steps: With `method`, the number of equal steps between each two of the times.
        solver: A Diffrax solver, to use in place of objmod's fifth-order Runge-Kutta method.
        **diffrax_options: With `solver`, further options of `diffrax.diffeqsolve`, such as
            `adjoint` and `stepsize_controller`. A `dt0` without tolerances means fixed steps.

    Returns:
        `y` at each of the times, along a new leading axis; with `stats=True`, `(ys, stats)`.

    Examples:
        >>> ys = om.filter_odeint(lambda y, t: -y, 1.0, [0, 1, 2])
        >>> print(*[f"{y:.3f}" for y in ys])
        1.000 0.368 0.135
    """
    limits = rtol, atol, mxstep, hmax, checkpoints
    options = Options(*limits, writes, throw, breaks, at_break, event, method, steps, solver)
    options.check(diffrax_options)
    stager = Stager("filter_odeint", y0, args, writes)
    times = checks.checked_times(ts, stager.y0, may_be_endless=bool(solver and event))
    bodies: dict[Part, Body] = {"field": stager.giving_state("field", fn)}
    solve = functools.partial(run, stager, bodies, throw=throw, stats=stats)
    blank, checkpoints = Equation(len(stager.y0), None), int(checkpoints)
    if method is not None and steps is not None:
        positions = _count_positions(y0) if method == "leapfrog" else 0
        return solve(blank, Given(times), Fixed(method, int(steps), checkpoints, positions))

    is_double = all(jnp.finfo(y.dtype).bits == 64 for y in stager.y0)
    defaults = checks.DOUBLE_TOLERANCES if is_double else checks.SINGLE_TOLERANCES
    mxstep = math.ceil(min(float(mxstep), NO_LIMIT))
    if solver is None:
        chosen: Any = Adaptive(checkpoints)
    else:
        from objmod.ode import by_diffrax  # here, since Diffrax is an extra

        theirs = diffrax_options | ({} if event is None else {"event": event})
        by_diffrax.check_solver(solver, theirs, options.chosen())
        defaults = by_diffrax.default_tolerances(solver, is_double)
        given = solver, theirs, options.chosen(), checkpoints, mxstep, stager
        chosen = functools.partial(by_diffrax.ByDiffrax, *given)
    rtol = defaults[0] if rtol is None else rtol
    atol, atols = checks.checked_tolerances(
        rtol, defaults[1] if atol is None else atol, stager.state
    )
    declared = times if breaks is checks.KNOTS else checks.checked_breaks(breaks, times.dtype)
    blank = blank._replace(has_breaks=declared is not None, has_atols=atols is not None)
    blank = blank._replace(has_knots=breaks is checks.KNOTS)
    if at_break is not None and declared is not None:
        bodies["dose"] = stager.giving_state("dose", at_break)
    elif at_break is not None and isinstance(breaks, tuple | None):
        raise BadValueError("at_break is given, but no breaks. Pass their times as breaks=.")
    if isinstance(event, Event):
        blank = blank._replace(direction=int(event.direction), max_events=int(event.max_events))
        bodies["condition"] = stager.giving_scalar(event.condition)
        if event.reset is not None:
            bodies["reset"] = stager.giving_state("reset", event.reset)
    given = Given(times, rtol, atol, hmax, mxstep, declared, atols)
    return solve(
        blank, given, chosen, is_precise=checks.is_precise(rtol, atol), is_cached=solver is None
    )


def _count_positions(y0: Any) -> int:
    if not isinstance(y0, tuple | list) or len(y0) != 2:
        raise StructureError(
            f'method="leapfrog" needs y0 to be a pair (q, p), but it is {describe(y0)}.\n'
            "Pass the positions and the momenta, and return their two slopes from the field."
        )
    return len(flatten(numbers_to_arrays(y0[0])).arrays)


# A number as `y0` gives an array.
@overload
def filter_sdeint(
    drift: Callable[..., Any],
    diffusion: Any,
    y0: complex,
    ts: Any,
    *args: Any,
    stats: Literal[True],
    **options: Any,
) -> tuple[Array, SolveStats]: ...
@overload
def filter_sdeint(
    drift: Callable[..., Any],
    diffusion: Any,
    y0: complex,
    ts: Any,
    *args: Any,
    stats: Literal[False] = ...,
    **options: Any,
) -> Array: ...
@overload
def filter_sdeint(
    drift: Callable[..., Y],
    diffusion: Any,
    y0: Y,
    ts: Any,
    *args: Any,
    stats: Literal[True],
    **options: Any,
) -> tuple[Y, SolveStats]: ...
@overload
def filter_sdeint(
    drift: Callable[..., Y],
    diffusion: Any,
    y0: Y,
    ts: Any,
    *args: Any,
    stats: Literal[False] = ...,
    **options: Any,
) -> Y: ...
@overload
def filter_sdeint(
    drift: Callable[..., Y], diffusion: Any, y0: Y, ts: Any, *args: Any, stats: bool, **options: Any
) -> Any: ...
@explained
def filter_sdeint(  # pyright: ignore[reportInconsistentOverload]
    drift: Callable[..., Y],
    diffusion: Callable[..., Any],
    y0: Y,
    ts: ArrayLike | Sequence[float],
    *args: Any,
    steps: int,
    key: KeySource,
    method: Literal["euler", "heun"] = "euler",
    checkpoints: int = CHECKPOINTS,
    writes: Writes = "raise",
    throw: bool = False,
    stats: bool = False,
) -> Any:
    """Solve `dy = drift(y, t, *args) dt + diffusion(y, t, *args) dW` with fixed steps.

    Modules, derivatives, writes and failure work as for `om.filter_odeint`. With one key, twice
    the `steps` refine the same Brownian path.

    Args:
        drift: It returns the structure and shapes of `y`.
        diffusion: It returns the same, and then each element has noise of its own. Or an array has
            one more last axis, and is multiplied by a vector of noises that all of `y` shares.
        y0: The state at `ts[0]`: an array, a number, or any pytree of them.
        ts: The times, all in one direction. They may repeat.
        *args: Passed on to both functions.
        steps: The number of equal steps between each two of the times.
        key: A key for the Brownian path, or an `om.Rng` to draw one from.
        method: "euler" solves Ito's equation, and "heun" Stratonovich's.
        checkpoints: About how many states a gradient stores. It recomputes the others.
        writes: What a write to a module inside either function does, as for `om.filter_odeint`.
        throw: Raise `SolveError` if `y` stops being finite, rather than give NaN.
        stats: Return a `SolveStats` too.

    Returns:
        `y` at each of the times, along a new leading axis; with `stats=True`, `(ys, stats)`.

    Examples:
        >>> drift, diffusion = lambda y, t: -y, lambda y, t: jnp.ones_like(y)
        >>> key = jax.random.key(0)
        >>> ys = om.filter_sdeint(drift, diffusion, jnp.zeros(5000), [0, 5], steps=200, key=key)
        >>> print(f"{ys[-1].var():.1f}")
        0.5
    """
    checks.check_common(checkpoints, writes, throw)
    checks.check_fixed(method, steps, SDE_METHODS)

    def solve() -> Any:
        stager = Stager("filter_sdeint", y0, args, writes)
        times = checks.checked_times(ts, stager.y0, may_be_endless=False)
        given = Given(times, key=typed_key(drawn(key), "filter_sdeint"))
        parts = stager.giving_state("field", drift, "the drift"), stager.giving_diffusion(diffusion)
        bodies: dict[Part, Body] = {"field": lambda *point: parts[0](*point) + parts[1](*point)}
        chosen = Fixed(method, int(steps), int(checkpoints), is_stochastic=True)
        blank = Equation(len(stager.y0), None)
        return run(stager, bodies, blank, given, chosen, throw=throw, stats=stats)

    return atomically(solve)  # so that an error leaves the stream as it was
