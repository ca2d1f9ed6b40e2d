"""How a solve went, and how a failure is told: by a warning or an error, compiled or not."""

import enum
import functools
from typing import Any, NamedTuple

import jax
import jax.core
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Float, Int, Shaped

from objmod.core.base.errors import SolveError
from objmod.core.jax_internals.primitives import define_primitive, lanes_first


class Status(enum.IntEnum):
    """The values of `stats.reason`, which the manual lists."""

    RUNNING = -1
    OK = 0
    EVENT = 1
    TOO_MANY_STEPS = 2
    STUCK = 3
    NOT_FINITE = 4
    BAD_INPUT = 5
    BY_DIFFRAX = 6
    STIFF = 7
    TOO_MANY_EVENTS = 8


def succeeded(status: Any) -> Any:
    return (status == Status.OK) | (status == Status.EVENT)


_CAUSES = {
    Status.TOO_MANY_STEPS: (
        "it took mxstep steps without reaching the next time",
        "Raise mxstep or the tolerances. For a stiff system, pass solver=diffrax.Kvaerno5().",
    ),
    Status.STIFF: (
        "the system looks stiff, so its steps became too short or more than mxstep",
        "Pass an implicit solver, such as solver=diffrax.Kvaerno5().",
    ),
    Status.TOO_MANY_EVENTS: (
        "it met more than max_events events, or two that time cannot tell apart",
        "Raise max_events. If they never end, as bounces may, let the reset bring y to rest.",
    ),
    Status.STUCK: (
        "its step became too short to move the time",
        "The solution may blow up there. If not, start ts nearer to 0 or raise the tolerances.",
    ),
    Status.NOT_FINITE: (
        "y or its slope is not finite beyond that time",
        "Check the vector field, its parameters and y0 for NaN, infinity and overflow.",
    ),
    Status.BAD_INPUT: (
        "its times or limits cannot be used",
        "Give ts in one order, rtol and atol of at least 0 and not both 0, and hmax above 0.",
    ),
    Status.BY_DIFFRAX: (
        "Diffrax gave up",
        "Pass stats=True, and print stats.solution.result for its reason.",
    ),
}


class Report(NamedTuple):
    status: Int[Array, "*lanes"]
    time: Float[Array, "*lanes"]  # how far the solve got
    reached: Int[Array, "*lanes"]  # how many of the times
    steps: Int[Array, "*lanes"]
    rejected: Int[Array, "*lanes"]
    evaluations: Shaped[Array, "*lanes"]
    event_ts: Float[Array, "*lanes events"] | None = None  # padded with infinity


class SolveStats(NamedTuple):
    """What a solve with `stats=True` says of itself. Under a map, each array has a value a lane.

    Attributes:
        ok: Whether the solve succeeded.
        steps: The steps that it accepted.
        rejected: The steps that it tried and rejected.
        evaluations: How often it evaluated the field, not counting a backward pass. It is NaN
            for a Diffrax solver other than an explicit Runge-Kutta method, since Diffrax keeps no
            count.
        solution: Diffrax's `Solution` if a `solver` was given, and otherwise `None`.
        reason: Why it ended: 0 at the last time, 1 at an event, and more for each kind of
            [failure](neural-odes.md#when-a-solve-fails).
        t: The time at which it ended.
        y: The state at which it ended.
        event_ts: With an `om.Event`, the times of the events, padded with NaN to `max_events`.

    Examples:
        >>> _, stats = om.filter_odeint(lambda y, t: -y, 1.0, [0, 1], stats=True)
        >>> print(stats.ok, stats.evaluations > stats.steps)
        True True
    """

    ok: Bool[Array, "*lanes"]
    steps: Int[Array, "*lanes"]
    rejected: Int[Array, "*lanes"]
    evaluations: Shaped[Array, "*lanes"]
    solution: Any = None
    reason: Int[Array, "*lanes"] = None  # pyright: ignore[reportAssignmentType]
    t: Float[Array, "*lanes"] = None  # pyright: ignore[reportAssignmentType]
    y: Any = None
    event_ts: Float[Array, "*lanes events"] = None  # pyright: ignore[reportAssignmentType]


def are_in_order(ts: Float[Array, " times"]) -> Bool[Array, ""]:
    earlier, later = ts[:-1], ts[1:]
    return (jnp.all(earlier <= later) | jnp.all(earlier >= later)) & jnp.isfinite(ts[0])


def complaint(name: str, status: Any, time: Any) -> str | None:
    """What went wrong in the first lane that failed, if any did."""
    status, time = np.asarray(status), np.asarray(time)
    failed = np.argwhere(~succeeded(status))
    if not len(failed):
        return None
    lane = tuple(failed[0].tolist())
    cause, fix = _CAUSES[Status(int(status[lane]))]
    among = f" in {len(failed)} of {status.size} lanes, the first (at {[*lane]})" * bool(lane)
    return f"{name} failed{among} at t = {time[lane]:.7g}: {cause}.\n{fix}"


def _raise_now(name: str, status: Any, time: Any) -> Any:
    if message := complaint(name, status, time):
        raise SolveError(message)
    return np.int32(0)


def _check(status: Any, time: Any, *, name: str) -> list[Any]:
    if not isinstance(status, jax.core.Tracer):
        return [status + _raise_now(name, status, time)]

    def call_back() -> Any:
        zero = jax.ShapeDtypeStruct((), jnp.int32)
        return status + jax.pure_callback(functools.partial(_raise_now, name), zero, status, time)

    return [jax.lax.cond(jnp.any(~succeeded(status)), call_back, lambda: status)]


def batch_elementwise(primitive: Any, axis: Any, arrays: Any, dims: Any, **options: Any) -> Any:
    if all(dim is None for dim in dims):
        return primitive.bind(*arrays, **options), [None]
    return primitive.bind(*map(functools.partial(lanes_first, axis), arrays, dims), **options), [0]


# A primitive, since a mapped `cond` would call back to Python for every solve that succeeds.
_check_p = define_primitive(
    "objmod_check_solve",
    run=_check,
    types=lambda status, time, name: ([status], set()),
    batch=lambda *given, name: batch_elementwise(_check_p, *given, name=name),
)


def raise_if_failed(name: str, status: Any, time: Any, outputs: Any) -> Any:
    """`outputs`, made to depend on the check, so that no compiler drops it while they are used."""
    is_ok = succeeded(_check_p.bind(status, jax.lax.stop_gradient(time), name=name)[0])

    def tied(array: Any) -> Any:
        is_array = isinstance(array, jax.Array)  # Diffrax's solution holds other things too
        return jnp.where(is_ok, array, jnp.zeros_like(array)) if is_array else array

    return jax.tree.map(tied, outputs)
