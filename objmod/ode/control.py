"""Choosing the steps of one lane. Nothing here is differentiated: steps count as given.

The rules are those of Hairer, Norsett and Wanner, "Solving Ordinary Differential Equations I",
section II.4. A step's *ratio* is its estimated error over the error that is allowed.
"""

import functools
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Float

from objmod.ode.inputs import Inputs
from objmod.ode.step import State, Step, Time
from objmod.ode.system import System, direction, least_step

_ORDER = 5
# A safety of 0.8 tries no more steps than the usual 0.9, since it rejects fewer, and errs less.
_SAFETY, _LEAST_FACTOR, _MOST_FACTOR = 0.8, 0.2, 10.0
_LEAST_SHARE = 1.5e-3  # of a jump in the slope, that the estimate of the error is sure to show
_STIFF = 1.5  # the step times the fastest rate; the method is stable up to 3.5


def norm(errors: State, scales: Sequence[Any], dtype: Any) -> Float[Array, ""]:
    """The root mean square of `errors / scales`, in the array where it is largest.

    So a scalar is not lost beside an image. No error is within any scale, even of zero.
    """
    largest = jnp.zeros((), dtype)
    for error, scale in zip(errors, scales, strict=True):
        total = jnp.sum(jnp.where(error == 0, 0, jnp.abs(error) / scale) ** 2).astype(dtype)
        largest = jnp.maximum(largest, total / jnp.maximum(jnp.asarray(error.size, dtype), 1))
    return jnp.sqrt(largest)


def allowed_errors(system: System, inputs: Inputs, sizes: State) -> State:
    def allowed(size: Array, atol: Array, aval: Any) -> Array:
        # Far below the dtype's precision, more steps only gather more rounding errors.
        rtol = jnp.maximum(given.astype(size.dtype), float(jnp.finfo(aval.dtype).eps) / 16)
        return atol.astype(size.dtype) + rtol * size

    given = jax.lax.stop_gradient(inputs.limits.rtol)
    return [*map(allowed, sizes, system.atols(inputs), system.state_types)]


def units(system: System, inputs: Inputs) -> list[Any]:
    """For each array of `y`, the size below which the tolerances take it for small."""
    rtol = jax.lax.stop_gradient(inputs.limits.rtol)
    return [jnp.where((rtol > 0) & (atol > 0), atol / rtol, 1) for atol in system.atols(inputs)]


def error_ratio(system: System, inputs: Inputs, step: Step, is_shortest: Bool[Array, ""]) -> Time:
    """The step's ratio, which is infinite if anything is not finite.

    Across a jump in the slope even the shortest step may miss a tight tolerance, since time is only
    so fine. It passes if half of its digits are right, which those at a singularity are not. A step
    of a smooth field gets no such allowance: its error is far less than its change in slope.
    """
    sizes = [jnp.maximum(jnp.abs(a), jnp.abs(b)) for a, b in zip(step.y0, step.y1, strict=True)]

    def scale(allowed: Array, size: Array, unit: Any, error: Array, first: Any, last: Any) -> Array:
        change = jnp.abs(step.t1 - step.t0).astype(size.dtype) * jnp.abs(last - first)
        is_jump = is_shortest & (jnp.abs(error) >= _LEAST_SHARE * change)
        half = (jnp.minimum(unit, 1).astype(size.dtype) + size) * float(
            jnp.finfo(size.dtype).eps
        ) ** 0.5
        return jnp.maximum(allowed, is_jump * half)

    allowed, slopes = allowed_errors(system, inputs, sizes), (step.first_slope, step.last_slope)
    scales = [*map(scale, allowed, sizes, units(system, inputs), step.error, *slopes)]
    errors = [e + 0 * size for e, size in zip(step.error, sizes, strict=True)]  # NaN if y overflows
    ratio = norm(errors, scales, step.t0.dtype)
    return jnp.where(jnp.isnan(ratio), jnp.inf, ratio)


def looks_stiff(step: Step) -> Bool[Array, ""]:
    """Whether the step is about as long as stability allows, by section IV.2 of volume II."""
    h = step.t1 - step.t0
    pairs = zip(step.slope_offset, step.offset, strict=True)
    excess = [abs(h.astype(k.dtype) * k) ** 2 - _STIFF**2 * abs(y) ** 2 for k, y in pairs]
    return sum((jnp.sum(x).astype(h.dtype) for x in excess), 0 * h) > 0


def shortest_step(ts: Float[Array, " times"], *times: Time) -> Time:
    """The shortest step that is sure to move each of `times`."""
    steps = [float(jnp.finfo(ts.dtype).eps) * jnp.abs(t) for t in times]
    return functools.reduce(jnp.maximum, steps, least_step(ts))


def aim(inputs: Inputs, t: Time, length: Time) -> Time:
    """Where a step from `t` of about that length ends.

    It never passes the last time. If it ends there, it has that time's derivative.
    """
    ts = jax.lax.stop_gradient(inputs.ts)
    length = jnp.maximum(jnp.minimum(length, inputs.limits.hmax), shortest_step(ts, t))
    return jnp.where(length < jnp.abs(ts[-1] - t), t + direction(ts) * length, inputs.ts[-1])


def next_length(length: Time, ratio: Time) -> Time:
    return length * jnp.clip(_SAFETY * ratio ** (-1 / _ORDER), _LEAST_FACTOR, _MOST_FACTOR)


def first_length(system: System, inputs: Inputs, slope: State) -> Time:
    """A guess from the slope and from how it changes, at the cost of one more evaluation."""
    y0, ts, dtype = inputs.y0, inputs.ts, inputs.ts.dtype
    scales = allowed_errors(system, inputs, [*map(jnp.abs, y0)])
    size, speed = norm(y0, scales, dtype), norm(slope, scales, dtype)
    trial = jnp.where((size > 1e-5) & (speed > 1e-5), 0.01 * size / speed, 1e-6)
    t = aim(inputs, ts[0], -system.largest(-trial))
    h = t - ts[0]
    moved = [y + h.astype(y.dtype) * k for y, k in zip(y0, slope, strict=True)]
    change = jax.tree.map(jnp.subtract, system.slope(moved, t, inputs.args), slope)
    rate = jnp.maximum(speed, norm(change, scales, dtype) / jnp.abs(h))
    # Five times the book's guess, since this method's errors are small. No more steps are rejected.
    length = jnp.minimum(100 * jnp.abs(h), 2 * rate ** (-1 / _ORDER))
    return -system.largest(-jnp.where(length > 0, length, 1e-6))
