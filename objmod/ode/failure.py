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
    OK = 0
    RUNNING = 1
    TOO_MANY_STEPS = 2
    STUCK = 3
    NOT_FINITE = 4
    BAD_INPUT = 5
    BY_DIFFRAX = 6


_CAUSES = {
    Status.TOO_MANY_STEPS: (
        "it took mxstep steps without reaching the next time",
        "Raise mxstep or the tolerances. For a stiff system, pass solver=diffrax.Kvaerno5().",
    ),
    Status.STUCK: (
        "its step became too short to move the time",
        "The solution may blow up there. If it does not, raise the tolerances or use float64.",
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


def are_in_order(ts: Float[Array, " times"]) -> Bool[Array, ""]:
    earlier, later = ts[:-1], ts[1:]
    return (jnp.all(earlier <= later) | jnp.all(earlier >= later)) & jnp.isfinite(ts[0])


def complaint(status: Any, time: Any) -> str | None:
    """What went wrong in the first lane that failed, if any did."""
    status, time = np.asarray(status), np.asarray(time)
    failed = np.argwhere(status != Status.OK)
    if not len(failed):
        return None
    lane = tuple(failed[0].tolist())
    cause, fix = _CAUSES[Status(int(status[lane]))]
    among = f" in {len(failed)} of {status.size} lanes, the first (at {[*lane]})" * bool(lane)
    return f"filter_odeint failed{among} at t = {time[lane]:.7g}: {cause}.\n{fix}"


def _raise_now(status: Any, time: Any) -> Any:
    if message := complaint(status, time):
        raise SolveError(message)
    return np.int32(0)


def _check(status: Any, time: Any) -> list[Any]:
    if not isinstance(status, jax.core.Tracer):
        return [status + _raise_now(status, time)]

    def call_back() -> Any:
        zero = jax.ShapeDtypeStruct((), jnp.int32)
        return status + jax.pure_callback(_raise_now, zero, status, time)

    return [jax.lax.cond(jnp.any(status != Status.OK), call_back, lambda: status)]


def batch_elementwise(primitive: Any, axis: Any, arrays: Any, dims: Any) -> Any:
    if all(dim is None for dim in dims):
        return primitive.bind(*arrays), [None]
    return primitive.bind(*map(functools.partial(lanes_first, axis), arrays, dims)), [0]


# A primitive, since a mapped `cond` would call back to Python for every solve that succeeds.
_check_p = define_primitive(
    "objmod_check_solve",
    run=_check,
    types=lambda status, time: ([status], set()),
    batch=lambda *given: batch_elementwise(_check_p, *given),
)


def raise_if_failed(report: Report, outputs: Any) -> Any:
    """`outputs`, made to depend on the check, so that no compiler drops it while they are used."""
    is_ok = _check_p.bind(report.status, jax.lax.stop_gradient(report.time))[0] == Status.OK

    def tied(array: Any) -> Any:
        is_array = isinstance(array, jax.Array)  # Diffrax's solution holds other things too
        return jnp.where(is_ok, array, jnp.zeros_like(array)) if is_array else array

    return jax.tree.map(tied, outputs)
